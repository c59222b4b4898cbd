"""Serves `tensorflow.MasterService`. A session is either bound to a served model or runs the client's graph."""

import re
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any

from google.protobuf.message import Message

from shoal.protocols.context import ApiContext
from shoal.transports.access import Permission
from shoal.transports.api import Api
from shoal.transports.grpc_methods import Call, Methods, Rpc, bytes_handler, shorten
from shoal_cluster.core import tensor_proto
from shoal_cluster.core.errors import Aborted, InvalidRequest, ShoalError, Unavailable, Unsupported
from shoal_cluster.routing.graph_sessions import GraphSessionRouter, is_graph_session
from shoal_cluster.routing.sessions import SessionRouter, bound_to
from shoal_protos import tensorflow_pb2 as pb


class TfMasterApi(Api):
    """The gRPC methods for TensorFlow's sessions and callables."""

    def __init__(self, context: ApiContext) -> None:
        gateway = self._gateway = context.gateway
        self._access = context.access
        self._sessions = SessionRouter(gateway)
        self._graphs = GraphSessionRouter(gateway.settings)
        self._max_bytes = gateway.settings.grpc_max_input_size

    def methods(self) -> Methods:
        rpc, graph_only = self._session_rpc, self._only_for_graphs
        return Methods.of(
            "tensorflow.MasterService",
            Rpc(
                "CreateSession", pb.CreateSessionRequest, pb.CreateSessionResponse, bytes_handler(self._create_session)
            ),
            Rpc("CloseSession", pb.SessionRef, pb.Nothing, bytes_handler(self._close_session)),
            rpc("ExtendSession", pb.ExtendSessionRequest, pb.ExtendSessionResponse, "extend", graph_only),
            rpc("RunStep", pb.RunStepRequest, pb.RunStepResponse, "run_step", graph_only),
            rpc("ListDevices", pb.SessionRef, pb.ListDevicesResponse, "list_devices", graph_only),
            rpc("MakeCallable", pb.MakeCallableRequest, pb.MakeCallableResponse, "make_callable", self._make_callable),
            rpc("RunCallable", pb.RunCallableRequest, pb.RunCallableResponse, "run_callable", self._run_callable),
            rpc("ReleaseCallable", pb.ReleaseCallableRequest, pb.Nothing, "release_callable", self._release_callable),
        )

    def _session_rpc(
        self,
        name: str,
        kind: Any,
        response: type[Message],
        on_graph: str,
        on_model: Callable[[Call, Any], Awaitable[Message]],
    ) -> Rpc:
        """Declares a method that calls the graph session's method `on_graph`, or `on_model` for a served model."""

        async def answer(call: Call, payload: bytes) -> bytes:
            request = kind.FromString(payload)
            try:
                if is_graph_session(request.session_handle):
                    self._access.require(Permission.MANAGE, call.metadata("authorization"))
                    return await self._graphs.call(request.session_handle, on_graph, request)
                request.session_handle = _bound(call, request.session_handle)
                return (await on_model(call, request)).SerializeToString()
            except ShoalError as error:
                return _error_response(request, error)

        return Rpc(name, kind, response, bytes_handler(answer))

    async def _create_session(self, call: Call, payload: bytes) -> bytes:
        request = pb.CreateSessionRequest.FromString(payload)
        if not request.target.startswith("model:"):
            self._access.require(Permission.MANAGE, call.metadata("authorization"))
            handle = await self._graphs.open(request)
        elif match := re.fullmatch(r"model:([^/]+)(?:/([^/]+))?", request.target):
            model, version = match.groups("")
            tenant = call.gate.admit(self._gateway.resolve(model, version), monotonic()) if call.gate else None
            handle = await self._sessions.open(model, version, tenant)
        else:
            raise InvalidRequest("write the target of a session on a served model as model:NAME[/VERSION]")
        return pb.CreateSessionResponse(session_handle=handle).SerializeToString()

    async def _close_session(self, call: Call, payload: bytes) -> bytes:
        if is_graph_session(handle := pb.SessionRef.FromString(payload).session_handle):
            self._access.require(Permission.MANAGE, call.metadata("authorization"))
            await self._graphs.close(handle)
        else:
            await self._sessions.close(_bound(call, handle))
        return b""

    async def _only_for_graphs(self, call: Call, request: pb.SessionRef) -> pb.Nothing:
        await self._sessions.require(request.session_handle)
        raise Unsupported("a session on a served model has no graph; use MakeCallable and RunCallable")

    async def _make_callable(self, call: Call, request: pb.MakeCallableRequest) -> pb.MakeCallableResponse:
        options = request.options
        if options.target:
            raise InvalidRequest("a model has no operations to run as targets; name only feeds and fetches")
        handle = await self._sessions.make_callable(
            request.session_handle, options.feed, options.fetch, request.request_id
        )
        return pb.MakeCallableResponse(handle=handle)

    async def _run_callable(self, call: Call, request: pb.RunCallableRequest) -> pb.RunCallableResponse:
        named = ((f"feed {index}", feed) for index, feed in enumerate(request.feed))
        feeds = list(tensor_proto.decode_all(named, self._max_bytes))
        fetched = await self._sessions.run(request.session_handle, request.handle, feeds, request.request_id, call.gate)
        return pb.RunCallableResponse(fetch=map(tensor_proto.encode, fetched))

    async def _release_callable(self, call: Call, request: pb.ReleaseCallableRequest) -> pb.Nothing:
        await self._sessions.release_callable(request.session_handle, request.handle)
        return pb.Nothing()


def _bound(call: Call, handle: str) -> str:
    return bound_to(call.gate.rules.tenant if call.gate else None, handle)


def _error_response(request: Message, error: ShoalError) -> bytes:
    """Encodes the error as a response if the client asked for that, and otherwise raises it.

    UNAVAILABLE is always raised, because only a gRPC status makes the client retry.
    """
    if isinstance(request, pb.SessionRef) and isinstance(error, Aborted):
        raise InvalidRequest(str(error))  # TensorFlow's ListDevices uses this code for an unknown session.
    if not getattr(request, "store_errors_in_response_body", False) or isinstance(error, Unavailable):
        raise error
    return pb.RunStepResponse(status_code=error.code, status_error_message=shorten(str(error))).SerializeToString()
