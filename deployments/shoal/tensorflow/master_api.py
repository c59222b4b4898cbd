"""The session and callable methods of `tensorflow.MasterService`, for sessions that are bound to a served model."""

import re

from shoal.tensorflow import tensor_proto
from shoal.transports.grpc_methods import Methods, answering
from shoal_cluster.errors import InvalidRequest, Unsupported
from shoal_cluster.routing.gateway import Gateway
from shoal_cluster.routing.sessions import SessionRouter
from shoal_protos import tensorflow_pb2 as pb

_SERVICE = "/tensorflow.MasterService/"


class MasterApi:
    def __init__(self, gateway: Gateway) -> None:
        self._sessions = SessionRouter(gateway)
        self._max_bytes = gateway.settings.grpc_max_input_size

    def methods(self) -> Methods:
        unary = {
            "CreateSession": answering(pb.CreateSessionRequest, self._create_session),
            "CloseSession": answering(pb.CloseSessionRequest, self._close_session),
            "MakeCallable": answering(pb.MakeCallableRequest, self._make_callable),
            "RunCallable": answering(pb.RunCallableRequest, self._run_callable),
            "ReleaseCallable": answering(pb.ReleaseCallableRequest, self._release_callable),
        }
        return Methods({_SERVICE + name: handler for name, handler in unary.items()})

    async def _create_session(self, request: pb.CreateSessionRequest) -> pb.CreateSessionResponse:
        if not (match := re.fullmatch(r"model:([^/]+)(?:/([^/]+))?", request.target)):
            raise Unsupported("a session must be bound to a served model; set its target to model:NAME[/VERSION]")
        return pb.CreateSessionResponse(session_handle=await self._sessions.open(*match.groups("")))

    async def _close_session(self, request: pb.CloseSessionRequest) -> pb.Nothing:
        await self._sessions.close(request.session_handle)
        return pb.Nothing()

    async def _make_callable(self, request: pb.MakeCallableRequest) -> pb.MakeCallableResponse:
        options = request.options
        if options.target:
            raise InvalidRequest("a model has no operations to run as targets; name only feeds and fetches")
        handle = await self._sessions.make_callable(
            request.session_handle, options.feed, options.fetch, request.request_id
        )
        return pb.MakeCallableResponse(handle=handle)

    async def _run_callable(self, request: pb.RunCallableRequest) -> pb.RunCallableResponse:
        each = self._max_bytes // max(len(request.feed), 1)
        feeds = [tensor_proto.decode(f"feed {index}", feed, each) for index, feed in enumerate(request.feed)]
        fetched = await self._sessions.run(request.session_handle, request.handle, feeds, request.request_id)
        return pb.RunCallableResponse(fetch=map(tensor_proto.encode, fetched))

    async def _release_callable(self, request: pb.ReleaseCallableRequest) -> pb.Nothing:
        await self._sessions.release_callable(request.session_handle, request.handle)
        return pb.Nothing()
