"""Sessions and callables."""

import contextlib
from collections.abc import Sequence
from typing import Self

import numpy.typing as npt

from shoal.client.channels import Channels, mint_request_id
from shoal.tensorflow import tensor_proto
from shoal_cluster.errors import Aborted
from shoal_cluster.tensors import Array, to_tensor
from shoal_protos import tensorflow_pb2 as pb

_SERVICE = "/tensorflow.MasterService/"
_MAX_FETCH_BYTES = 2**31


class Callable:
    """Runs the session's model with fixed feeds and fetches. Made by `Session.make_callable`."""

    def __init__(self, channels: Channels, session: str, handle: int) -> None:
        self._channels = channels
        self._session = session
        self.handle = handle

    def __call__(
        self, *feeds: npt.ArrayLike, request_id: int | None = None, timeout_s: float | None = None
    ) -> list[Array]:
        """Returns the fetches in order. Calls with the same `request_id` are applied once; 0 turns that off."""
        request = pb.RunCallableRequest(
            session_handle=self._session,
            handle=self.handle,
            feed=[tensor_proto.encode(to_tensor(f"feed {index}", feed)) for index, feed in enumerate(feeds)],
            request_id=mint_request_id() if request_id is None else request_id,
        )
        reply = self._channels.call(
            f"{_SERVICE}RunCallable", request, pb.RunCallableResponse, timeout_s, repeatable=request.request_id != 0
        )
        return [tensor_proto.decode("fetch", proto, _MAX_FETCH_BYTES).to_array() for proto in reply.fetch]

    def release(self) -> None:
        """Releasing twice is harmless."""
        request = pb.ReleaseCallableRequest(session_handle=self._session, handle=self.handle)
        self._channels.call(f"{_SERVICE}ReleaseCallable", request, pb.Nothing)


class Session:
    """One version of a model, and on a stateful model one sequence. Made by `Server.create_session`."""

    def __init__(self, channels: Channels, model: str, version: int | None) -> None:
        self._channels = channels
        request = pb.CreateSessionRequest(target=f"model:{model}" if version is None else f"model:{model}/{version}")
        self.handle = channels.call(f"{_SERVICE}CreateSession", request, pb.CreateSessionResponse).session_handle

    def make_callable(self, feed: Sequence[str], fetch: Sequence[str]) -> Callable:
        options = pb.CallableOptions(feed=feed, fetch=fetch)
        request = pb.MakeCallableRequest(session_handle=self.handle, options=options, request_id=mint_request_id())
        reply = self._channels.call(f"{_SERVICE}MakeCallable", request, pb.MakeCallableResponse)
        return Callable(self._channels, self.handle, reply.handle)

    def close(self) -> None:
        """Closing twice, or after the session has expired, is harmless."""
        with contextlib.suppress(Aborted):
            self._channels.call(
                f"{_SERVICE}CloseSession", pb.CloseSessionRequest(session_handle=self.handle), pb.Nothing
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
