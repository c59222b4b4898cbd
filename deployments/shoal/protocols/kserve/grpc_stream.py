"""Serves ModelStreamInfer. Responses keep the order of their requests, except for those of decoupled models."""

from shoal.protocols.kserve import grpc_codec
from shoal.protocols.kserve.output_options import OutputOptions
from shoal.protocols.kserve.shared_memory import Regions
from shoal.protocols.metadata import apply_metadata
from shoal.transports.grpc_methods import StreamCall, failure_of
from shoal_cluster.core.reply import Reply
from shoal_cluster.core.request import Failure, Response, Result
from shoal_cluster.routing.gateway import Gateway
from shoal_cluster.routing.scope import Scope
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

    def write(self, result: Result) -> None:
        self.stream.respond(self, result)


class InferenceStream:
    """One ModelStreamInfer call, which submits each request that arrives and writes its responses."""

    def __init__(self, gateway: Gateway, regions: Regions, call: StreamCall) -> None:
        self._gateway = gateway
        self._regions = regions
        self._call = call
        self._errors_end_stream = (call.metadata("triton_grpc_error") or "").lower() == "true"
        self._replies: ReorderBuffer[bytes | Failure] = ReorderBuffer(self._send)
        self._open: set[_StreamReply] = set()
        self._half_closed = self._paused = False
        call.on_cancel = self._cancel_all

    def receive(self, payload: bytes) -> None:
        self._open.add(reply := _StreamReply(self))
        try:
            message, views = grpc_codec.parse(payload)
            reply.id = message.id
            served = self._gateway.resolve(message.model_name, message.model_version)
            request, reply.options = grpc_codec.decode(served.spec, message, views, self._regions)
            apply_metadata(request, self._call, keyed=False)
            if not served.spec.decoupled:
                reply.place = self._replies.reserve()
            elif _EMPTY_FINAL in message.parameters:
                reply.wants_empty_final = message.parameters[_EMPTY_FINAL].bool_param
            scope = Scope(bool(message.model_version), streamed=True)
            self._gateway.submit(served, request, reply, self._call.deadline, scope)
        except Exception as error:
            reply.place = reply.place or self._replies.reserve()
            self._end(reply, self._error(reply, failure_of(error), admitted=False))
        self._throttle()

    def half_close(self) -> None:
        self._half_closed = True
        if not self._open:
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
        return pb.StreamResponse(error_message=failure.message, infer_response=response).SerializeToString()

    def _end(self, reply: _StreamReply, message: bytes | Failure | None) -> None:
        self._open.discard(reply)
        if message and reply.place:
            self._replies.settle(reply.place, message)
        elif message:
            self._send(message)
        if self._half_closed and not self._open:
            self._call.finish()
        self._throttle()

    def _throttle(self) -> None:
        if self._paused != (max(len(self._open), len(self._replies)) >= MAX_UNANSWERED):
            self._paused = not self._paused
            self._call.set_reading(not self._paused)

    def _send(self, message: bytes | Failure) -> None:
        if isinstance(message, Failure):
            self._call.abort(message.code, message.message)
            self._cancel_all()
        else:
            self._call.send(message)

    def _cancel_all(self) -> None:
        while self._open:
            self._open.pop().cancel()
