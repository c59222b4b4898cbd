"""The methods of `tensorflow.MasterService`. A session is bound to a served model, or runs the client's graph."""

import re
from collections.abc import Awaitable, Callable
from typing import Any

from google.protobuf.message import Message

from shoal.transports.access import Access, Right
from shoal.transports.grpc_methods import Call, Methods, Unary, answering_bytes, shorten
from shoal_cluster.core import tensor_proto
from shoal_cluster.core.errors import Aborted, InvalidRequest, ShoalError, Unavailable, Unsupported
from shoal_cluster.routing.gateway import Gateway
from shoal_cluster.routing.graph_sessions import GraphSessionRouter, is_graph_session
from shoal_cluster.routing.sessions import SessionRouter
from shoal_protos import tensorflow_pb2 as pb

_SERVICE = "/tensorflow.MasterService/"


class MasterApi:
    def __init__(self, gateway: Gateway, access: Access) -> None:
        self._access = access
        self._sessions = SessionRouter(gateway)
        self._graphs = GraphSessionRouter(gateway.settings)
        self._max_bytes = gateway.settings.grpc_max_input_size

    def methods(self) -> Methods:
        unary = {
            "CreateSession": answering_bytes(self._create_session),
            "CloseSession": answering_bytes(self._close_session),
            "ExtendSession": self._either(pb.ExtendSessionRequest, "extend", self._only_for_graphs),
            "RunStep": self._either(pb.RunStepRequest, "run_step", self._only_for_graphs),
            "ListDevices": self._either(pb.SessionRef, "list_devices", self._only_for_graphs),
            "MakeCallable": self._either(pb.MakeCallableRequest, "make_callable", self._make_callable),
            "RunCallable": self._either(pb.RunCallableRequest, "run_callable", self._run_callable),
            "ReleaseCallable": self._either(pb.ReleaseCallableRequest, "release_callable", self._release_callable),
        }
        return Methods({_SERVICE + name: handler for name, handler in unary.items()})

    def _either(self, kind: Any, on_graph: str, on_model: Callable[[Any], Awaitable[Message]]) -> Unary:
        async def answer(call: Call, payload: bytes) -> bytes:
            request = kind.FromString(payload)
            try:
                if is_graph_session(request.session_handle):
                    self._access.require(Right.MANAGE, call.metadata("authorization"))
                    return await self._graphs.call(request.session_handle, on_graph, request)
                return (await on_model(request)).SerializeToString()
            except ShoalError as error:
                return _in_body(request, error)

        return answering_bytes(answer)

    async def _create_session(self, call: Call, payload: bytes) -> bytes:
        request = pb.CreateSessionRequest.FromString(payload)
        if not request.target.startswith("model:"):
            self._access.require(Right.MANAGE, call.metadata("authorization"))
            handle = await self._graphs.open(request)
        elif match := re.fullmatch(r"model:([^/]+)(?:/([^/]+))?", request.target):
            handle = await self._sessions.open(*match.groups(""))
        else:
            raise InvalidRequest("write the target of a session on a served model as model:NAME[/VERSION]")
        return pb.CreateSessionResponse(session_handle=handle).SerializeToString()

    async def _close_session(self, call: Call, payload: bytes) -> bytes:
        if is_graph_session(handle := pb.SessionRef.FromString(payload).session_handle):
            self._access.require(Right.MANAGE, call.metadata("authorization"))
            await self._graphs.close(handle)
        else:
            await self._sessions.close(handle)
        return b""

    async def _only_for_graphs(self, request: pb.SessionRef) -> pb.Nothing:
        await self._sessions.require(request.session_handle)
        raise Unsupported("a session on a served model has no graph; use MakeCallable and RunCallable")

    async def _make_callable(self, request: pb.MakeCallableRequest) -> pb.MakeCallableResponse:
        options = request.options
        if options.target:
            raise InvalidRequest("a model has no operations to run as targets; name only feeds and fetches")
        handle = await self._sessions.make_callable(
            request.session_handle, options.feed, options.fetch, request.request_id
        )
        return pb.MakeCallableResponse(handle=handle)

    async def _run_callable(self, request: pb.RunCallableRequest) -> pb.RunCallableResponse:
        named = ((f"feed {index}", feed) for index, feed in enumerate(request.feed))
        feeds = list(tensor_proto.decode_all(named, self._max_bytes))
        fetched = await self._sessions.run(request.session_handle, request.handle, feeds, request.request_id)
        return pb.RunCallableResponse(fetch=map(tensor_proto.encode, fetched))

    async def _release_callable(self, request: pb.ReleaseCallableRequest) -> pb.Nothing:
        await self._sessions.release_callable(request.session_handle, request.handle)
        return pb.Nothing()


def _in_body(request: Message, error: ShoalError) -> bytes:
    """The error as a reply, if the client asked for that. UNAVAILABLE stays a status, which makes the client retry."""
    if isinstance(request, pb.SessionRef) and isinstance(error, Aborted):
        raise InvalidRequest(str(error))  # As ListDevices does upstream.
    if not getattr(request, "store_errors_in_response_body", False) or isinstance(error, Unavailable):
        raise error
    return pb.RunStepResponse(status_code=error.code, status_error_message=shorten(str(error))).SerializeToString()
