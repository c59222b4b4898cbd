"""Serves ModelStreamInfer. Responses keep the order of their requests, except for those of decoupled models."""

import asyncio
import contextlib

from google.protobuf.message import DecodeError

from shoal.protocols.kserve import grpc_codec
from shoal.protocols.kserve.output_options import OutputOptions
from shoal.protocols.kserve.shared_memory import Regions
from shoal.protocols.parameters import apply_metadata, apply_parameters
from shoal.transports.grpc_methods import StreamCall, failure_of
from shoal.transports.offload import helpers
from shoal_cluster.core.errors import Applied, ShoalError
from shoal_cluster.core.reply import Reply
from shoal_cluster.core.request import Failure, Request, Response, Result
from shoal_cluster.routing.gateway import Gateway
from shoal_cluster.routing.scope import Scope
from shoal_cluster.runtime.process import spawn
from shoal_cluster.scheduling.ordering import ReorderBuffer, Reservation
from shoal_protos import kserve_pb2 as pb

MAX_UNANSWERED = 4096
_EMPTY_FINAL = "triton_enable_empty_final_response"


class _StreamReply(Reply):
    """Passes the results of one request to the stream on which it arrived."""

    stream: "InferenceStream"
    id: str = ""
    options: OutputOptions | None = None
    """It is None until the request has been decoded."""
    place: Reservation[bytes | Failure] | None = None
    """Its position among the stream's responses. The responses of a decoupled model have none."""
    wants_empty_final: bool = False
    counted: bool = False
    """Whether its reply draws on the stream's share. One that may depend on later requests cannot hold those up."""

    def write(self, result: Result) -> None:
        self.stream.respond(self, result)


class InferenceStream:
    """One ModelStreamInfer call, which submits each request that arrives and writes its responses."""

    def __init__(self, gateway: Gateway, regions: Regions, call: StreamCall) -> None:
        self._gateway = gateway
        self._regions = regions
        self._call = call
        self._errors_end_stream = (call.metadata("triton_grpc_error") or "").lower() == "true"
        self._replies: ReorderBuffer[bytes | Failure] = ReorderBuffer(self._send_in_turn)
        self._computing = 0
        self._decoding: asyncio.Task[None] | None = None
        self._open: set[_StreamReply] = set()
        self._half_closed = self._paused = False
        call.on_cancel = self._cancel_all
        call.on_writable = self._throttle
        call.is_between_requests = True

    def receive(self, payload: bytes) -> None:
        self._open.add(reply := _StreamReply(self, sender=self._call.sender))
        if grpc_codec.is_heavy(payload):
            self._decoding = spawn(self._simplify_and_submit(reply, payload))
        else:
            self._submit(reply, payload)
        self._throttle()

    async def _simplify_and_submit(self, reply: _StreamReply, payload: bytes) -> None:
        try:
            reply.id, simpler = await helpers.decode(len(payload), grpc_codec.with_raw_inputs, payload)
            if isinstance(simpler, Exception):
                raise simpler
            self._submit(reply, simpler)
        except Exception as error:
            self._refuse(reply, error, payload)
        self._decoding = None
        self._throttle()

    def _submit(self, reply: _StreamReply, payload: bytes) -> None:
        try:
            message, views = grpc_codec.parse(payload)
            reply.id = message.id
            served = self._gateway.resolve(message.model_name, message.model_version)
            request, reply.options = grpc_codec.decode(served.spec, message, views, self._regions)
            apply_metadata(request, self._call, served, keyed=False)
            if not served.spec.decoupled:
                reply.place, reply.counted = self._replies.reserve(), not request.sequence_id
                self._computing += reply.counted
            elif _EMPTY_FINAL in message.parameters:
                reply.wants_empty_final = message.parameters[_EMPTY_FINAL].bool_param
            scope = Scope(bool(message.model_version), stream=self)
            self._gateway.submit(served, request, reply, self._call.deadline, scope)
        except Exception as error:
            self._refuse(reply, error, payload)

    def _refuse(self, reply: _StreamReply, error: Exception, payload: bytes) -> None:
        failure = failure_of(error)
        with contextlib.suppress(DecodeError):
            message = grpc_codec.parse(payload)[0]
            step = _step_in(message)
            step.tenant = self._call.gate.rules.tenant if self._call.gate else None
            self._gateway.step_missed(message.model_name, message.model_version, step, self, failure)
        reply.place = reply.place or self._replies.reserve()
        self._end(reply, self._error(reply, failure, admitted=False))

    def half_close(self) -> None:
        self._half_closed = True
        if not self._open:
            self._finish()

    def _finish(self) -> None:
        self._gateway.stream_ended(self)
        self._call.finish()

    def respond(self, reply: _StreamReply, result: Result) -> None:
        if isinstance(result, Failure):
            self._end(reply, self._error(reply, result))
        elif result.final:
            self._end(reply, self._encode(reply, result))
        elif message := self._encode(reply, result):
            self._send(message)
            self._call.when_writable(result.acknowledge)

    def _encode(self, reply: _StreamReply, response: Response) -> bytes | None:
        assert reply.options
        if response.final and not response.outputs and reply.place is None and not reply.wants_empty_final:
            return None
        return grpc_codec.encode_for_stream(response, reply.options)

    def _error(self, reply: _StreamReply, failure: Failure, *, admitted: bool = True) -> bytes | Failure:
        if self._errors_end_stream:
            return failure
        response = pb.InferResponse(id=reply.id)
        if admitted:
            response.parameters["triton_final_response"].bool_param = True
        if failure.applied is not Applied.NO:
            response.parameters["shoal.applied"].string_param = str(failure.applied)
        return pb.StreamResponse(error_message=failure.message, infer_response=response).SerializeToString()

    def _end(self, reply: _StreamReply, message: bytes | Failure | None) -> None:
        self._open.discard(reply)
        self._computing, reply.counted = self._computing - reply.counted, False
        if message and reply.place:
            if isinstance(message, bytes):
                self._call.share.expected_bytes = len(message)
                self._call.share.hold(len(message))
            self._replies.settle(reply.place, message)
        elif message:
            self._send(message)
        if self._half_closed and not self._open:
            self._finish()
        self._throttle()

    def _throttle(self) -> None:
        self._call.is_between_requests = not self._open
        has_room = max(len(self._open), len(self._replies)) < MAX_UNANSWERED and not self._decoding
        if self._paused == (has_room and self._call.share.has_room(self._computing)):
            self._paused = not self._paused
            self._call.set_reading(not self._paused)

    def _send_in_turn(self, message: bytes | Failure) -> None:
        if isinstance(message, bytes):
            self._call.share.release(len(message))  # From here on the call counts it.
        self._send(message)

    def _send(self, message: bytes | Failure) -> None:
        if isinstance(message, Failure):
            self._call.abort(message)
            self._cancel_all()
        else:
            self._call.send(message)

    def _cancel_all(self) -> None:
        if self._decoding:
            self._decoding.cancel()
        while self._open:
            self._open.pop().cancel()
        self._gateway.stream_ended(self)


def _step_in(message: pb.InferRequest) -> Request:
    """Returns a request with as much as can be read of a refused one's place in its sequence."""
    request = Request({}, start="sequence_start" in message.parameters)
    for name in ("sequence_id", "request_id", "sequence_step", "sequence_start"):
        if name in message.parameters:
            with contextlib.suppress(ShoalError):
                apply_parameters(request, grpc_codec.values_of({name: message.parameters[name]}))
    return request
