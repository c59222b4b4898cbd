"""ModelStreamInfer: many requests on one call. Only decoupled models' responses may overtake others."""

from dataclasses import dataclass
from functools import partial

from shoal.kserve import grpc_codec
from shoal.kserve.shared_memory import Regions
from shoal.kserve.wishes import Wishes
from shoal.metadata import apply_metadata
from shoal.transports.grpc_methods import StreamCall, failure_of
from shoal_cluster.request import Cancel, Failure, Piece, Response, Result
from shoal_cluster.routing.gateway import Gateway
from shoal_cluster.routing.homes import Scope
from shoal_cluster.scheduling.ordering import InOrder, Place
from shoal_protos import kserve_pb2 as pb

MAX_UNANSWERED = 4096
_EMPTY_FINAL = "triton_enable_empty_final_response"


@dataclass(slots=True, eq=False)
class _Open:
    id: str = ""
    place: Place[bytes | Failure] | None = None
    wants_empty_final: bool = False
    cancel: Cancel | None = None


class InferenceStream:
    def __init__(self, gateway: Gateway, regions: Regions, call: StreamCall) -> None:
        self._gateway = gateway
        self._regions = regions
        self._call = call
        self._errors_end_stream = (call.metadata("triton_grpc_error") or "").lower() == "true"
        self._replies: InOrder[bytes | Failure] = InOrder(self._send)
        self._open: set[_Open] = set()
        self._half_closed = self._paused = False
        call.on_cancel = self._cancel_all

    def receive(self, payload: bytes) -> None:
        self._open.add(entry := _Open())
        try:
            message = pb.InferRequest.FromString(payload)
            entry.id = message.id
            route = self._gateway.resolve(message.model_name, message.model_version)
            request, wishes = grpc_codec.decode(route.spec, message, self._regions)
            apply_metadata(request, self._call, keyed=False)
            if not route.spec.decoupled:
                entry.place = self._replies.reserve()
            elif _EMPTY_FINAL in message.parameters:
                entry.wants_empty_final = message.parameters[_EMPTY_FINAL].bool_param
            reply, scope = partial(self._respond, entry, wishes), Scope(bool(message.model_version))
            entry.cancel = self._gateway.submit(route, request, reply, self._call.deadline, scope)
        except Exception as error:
            entry.place = entry.place or self._replies.reserve()
            self._end(entry, self._error(entry, failure_of(error), admitted=False))
        self._throttle()

    def half_close(self) -> None:
        self._half_closed = True
        if not self._open:
            self._call.finish()

    def _respond(self, entry: _Open, wishes: Wishes, result: Result) -> None:
        try:
            reply = self._error(entry, result) if isinstance(result, Failure) else self._encode(entry, wishes, result)
        except Exception as error:
            if entry.cancel:
                entry.cancel()
            self._end(entry, self._error(entry, failure_of(error)))
            return
        if not isinstance(result, Piece):
            self._end(entry, reply)
        elif reply:
            self._send(reply)
            self._call.when_writable(result.taken)

    def _encode(self, entry: _Open, wishes: Wishes, response: Response) -> bytes | None:
        final = not isinstance(response, Piece)
        if final and not response.outputs and entry.place is None and not entry.wants_empty_final:
            return None
        message = pb.StreamResponse()
        message.infer_response.parameters["triton_final_response"].bool_param = final
        grpc_codec.encode(message.infer_response, response, wishes)
        return message.SerializeToString()

    def _error(self, entry: _Open, failure: Failure, *, admitted: bool = True) -> bytes | Failure:
        if self._errors_end_stream:
            return failure
        response = pb.InferResponse(id=entry.id)
        if admitted:
            response.parameters["triton_final_response"].bool_param = True
        return pb.StreamResponse(error_message=failure.message, infer_response=response).SerializeToString()

    def _end(self, entry: _Open, reply: bytes | Failure | None) -> None:
        self._open.discard(entry)
        entry.cancel = None
        if reply and entry.place:
            self._replies.settle(entry.place, reply)
        elif reply:
            self._send(reply)
        if self._half_closed and not self._open:
            self._call.finish()
        self._throttle()

    def _throttle(self) -> None:
        if self._paused != (max(len(self._open), len(self._replies)) >= MAX_UNANSWERED):
            self._paused = not self._paused
            self._call.set_reading(not self._paused)

    def _send(self, reply: bytes | Failure) -> None:
        if isinstance(reply, Failure):
            self._call.abort(reply.code, reply.message)
            self._cancel_all()
        else:
            self._call.send(reply)

    def _cancel_all(self) -> None:
        while self._open:
            if cancel := self._open.pop().cancel:
                cancel()
