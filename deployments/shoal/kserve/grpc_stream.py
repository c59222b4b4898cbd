"""ModelStreamInfer: many requests on one call, answered in the order in which they came."""

from functools import partial

from shoal.kserve import grpc_codec
from shoal.transports.grpc_methods import StreamCall, failure_of
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.request import Cancel, Failure, Result
from shoal_cluster.routing.gateway import Gateway
from shoal_cluster.routing.homes import Scope
from shoal_cluster.scheduling.ordering import InOrder, Place
from shoal_protos import kserve_pb2 as pb

MAX_UNANSWERED = 4096


class InferenceStream:
    def __init__(self, gateway: Gateway, call: StreamCall) -> None:
        self._gateway = gateway
        self._call = call
        self._errors_end_stream = (call.metadata("triton_grpc_error") or "").lower() == "true"
        self._replies: InOrder[bytes | Failure] = InOrder(self._send)
        self._running: dict[Place[bytes | Failure], Cancel] = {}
        self._half_closed = False
        call.on_cancel = self._cancel_all

    def receive(self, payload: bytes) -> None:
        place, echoed_id = self._replies.reserve(), ""
        try:
            message = pb.InferRequest.FromString(payload)
            echoed_id = message.id
            route = self._gateway.resolve(message.model_name, message.model_version)
            request, classes = grpc_codec.decode(route.spec, message)
            reply = partial(self._respond, place, route.spec, echoed_id, classes)
            cancel = self._gateway.submit(
                route, request, reply, self._call.deadline, Scope(bool(message.model_version))
            )
        except Exception as error:
            self._settle(place, self._error(echoed_id, failure_of(error)))
            return
        if not place.settled:
            self._running[place] = cancel
        if len(self._replies) >= MAX_UNANSWERED:
            self._call.set_reading(False)

    def half_close(self) -> None:
        self._half_closed = True
        if not self._replies:
            self._call.finish()

    def _respond(
        self, place: Place[bytes | Failure], spec: ModelSpec, echoed_id: str, classes: dict[str, int], result: Result
    ) -> None:
        self._running.pop(place, None)
        if not isinstance(result, Failure):
            try:
                message = pb.StreamResponse()
                response = message.infer_response
                response.id = echoed_id
                response.parameters["triton_final_response"].bool_param = True
                grpc_codec.encode(response, spec, result, classes)
                self._settle(place, message.SerializeToString())
                return
            except Exception as error:
                result = failure_of(error)
        self._settle(place, self._error(echoed_id, result))

    def _error(self, echoed_id: str, failure: Failure) -> bytes | Failure:
        if self._errors_end_stream:
            return failure
        response = pb.InferResponse(id=echoed_id)
        return pb.StreamResponse(error_message=failure.message, infer_response=response).SerializeToString()

    def _settle(self, place: Place[bytes | Failure], reply: bytes | Failure) -> None:
        was_full = len(self._replies) >= MAX_UNANSWERED
        self._replies.settle(place, reply)
        if self._half_closed and not self._replies:
            self._call.finish()
        elif was_full and len(self._replies) < MAX_UNANSWERED:
            self._call.set_reading(True)

    def _send(self, reply: bytes | Failure) -> None:
        if isinstance(reply, Failure):
            self._call.abort(reply.code, reply.message)
            self._cancel_all()
        else:
            self._call.send(reply)

    def _cancel_all(self) -> None:
        while self._running:
            self._running.popitem()[1]()
