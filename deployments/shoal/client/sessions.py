"""The client's sessions and callables, which follow TensorFlow's."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from typing import Self

import numpy.typing as npt

from shoal.client.connection import Connection, naming_key, start, wait
from shoal_cluster.core.errors import Aborted, Applied, Code, error_for
from shoal_cluster.core.request import mint_request_id
from shoal_cluster.core.tensors import Array, to_tensor


class Callable:
    """Runs the session's model with fixed feeds and fetches. Made by `Session.make_callable`."""

    def __init__(self, connection: Connection, session: str, handle: int, datatypes: Sequence[str] = ()) -> None:
        self._datatypes = dict(enumerate(datatypes))
        self._connection = connection
        self._session = session
        self.handle = handle

    def __call__(self, *feeds: npt.ArrayLike, request_id: int | None = None, timeout_s: float = 0) -> list[Array]:
        """Returns the fetches in order. Calls with the same `request_id` are applied once; 0 turns that off."""
        return wait(self._run(feeds, request_id, timeout_s))

    async def call_async(
        self, *feeds: npt.ArrayLike, request_id: int | None = None, timeout_s: float = 0
    ) -> list[Array]:
        return await asyncio.wrap_future(start(self._run(feeds, request_id, timeout_s)))

    def release(self) -> None:
        """Frees the callable on the server. Releasing twice is harmless."""
        wait(self._connection.release_callable(self._session, self.handle))

    async def _run(self, feeds: Sequence[npt.ArrayLike], request_id: int | None, timeout_s: float) -> list[Array]:
        tensors = [to_tensor(f"feed {index}", feed, self._datatypes.get(index, "")) for index, feed in enumerate(feeds)]
        key = mint_request_id() if request_id is None else request_id
        try:
            async with asyncio.timeout(timeout_s or None):
                with naming_key(key):
                    fetched = await self._connection.run_callable(self._session, self.handle, tensors, key)
        except TimeoutError:
            message = f"no answer in {timeout_s} s; to learn the outcome, repeat it with request_id={key}"
            raise error_for(Code.DEADLINE_EXCEEDED, message, Applied.UNKNOWN) from None
        return [tensor.to_array() for tensor in fetched]


class Session:
    """A session on one version of a model, made by `Server.create_session`. On a stateful model it is a sequence."""

    def __init__(self, connection: Connection, handle: str, datatypes: Mapping[str, str] | None = None) -> None:
        self._datatypes = datatypes or {}
        self._connection = connection
        self.handle = handle

    def make_callable(self, feed: Sequence[str], fetch: Sequence[str]) -> Callable:
        handle = wait(self._connection.make_callable(self.handle, feed, fetch))
        return Callable(self._connection, self.handle, handle, [self._datatypes.get(name, "") for name in feed])

    def close(self) -> None:
        """Ends the session. Closing twice, or after the session has expired, is harmless."""
        with contextlib.suppress(Aborted):
            wait(self._connection.close_session(self.handle))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
