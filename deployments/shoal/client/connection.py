"""The client's interface to a server, and the background event loop on which its calls run."""

import asyncio
import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from shoal.transports.tls import Tls
from shoal_cluster.config.spec import Capacity
from shoal_cluster.core.errors import OutcomeUnknown
from shoal_cluster.core.request import Request, Response
from shoal_cluster.core.tensors import Shape, Tensor
from shoal_protos.serving_pb2 import ModelSpec

T = TypeVar("T")

_starting_loop = threading.Lock()


@dataclass(frozen=True)
class Remote:
    """The addresses, credentials and retry time for reaching a server over gRPC."""

    addresses: tuple[str, ...]
    retry_for_s: float
    token: str = field(repr=False)
    tls: Tls | None


class Connection(Protocol):
    """The calls that the client makes on a server, either over gRPC or from inside the Ray cluster."""

    def responses(
        self, model: str, version: str, request: Request, release_inputs: Callable[[], None]
    ) -> AsyncGenerator[Response, None]:
        """Runs a request and yields its responses. It may call `release_inputs` early, once it has copied them."""

    async def predict(
        self, model_spec: ModelSpec, inputs: dict[str, Tensor], outputs: Sequence[str]
    ) -> dict[str, Tensor]: ...

    async def datatypes(self, model: str, version: str) -> dict[str, str]:
        """Returns the datatype of each of the model's inputs."""

    async def capacity(self, model: str, version: str) -> Capacity: ...

    async def refer_to(self, reference: Any, datatype: str, shape: Shape | None) -> Tensor: ...

    async def open_session(self, model: str, version: str) -> str: ...

    async def close_session(self, session: str) -> None: ...

    async def make_callable(self, session: str, feed: Sequence[str], fetch: Sequence[str]) -> int: ...

    async def run_callable(self, session: str, handle: int, feeds: list[Tensor], request_id: int) -> list[Tensor]: ...

    async def release_callable(self, session: str, handle: int) -> None: ...

    async def load(self, model: str) -> None: ...

    async def load_class(self, model: str, config: str, model_class: type) -> None: ...

    async def unload(self, model: str) -> None: ...

    async def split(self, model: str, weights: dict[str, float]) -> None: ...

    async def roll_back(self, model: str) -> None: ...

    async def status(self) -> Any: ...

    async def close(self) -> None: ...


@contextlib.contextmanager
def naming_key(request_id: int | str) -> Iterator[None]:
    """Adds the key to an unknown outcome, because the caller needs it for a repeat and may never have seen it."""
    try:
        yield
    except OutcomeUnknown as error:
        if request_id:
            error.request_id, error.args = request_id, (f"{error}, which is {request_id!r}",)
        raise


def background_loop() -> asyncio.AbstractEventLoop:
    """Returns the client's own event loop. With it, blocking calls also work where a loop is running, as in Jupyter."""
    with _starting_loop:  # The cache alone would let threads that arrive together each start a loop.
        return _start_loop()


@functools.cache
def _start_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="shoal-client", daemon=True).start()
    return loop


def start(work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    return asyncio.run_coroutine_threadsafe(work, background_loop())


def wait(work: Coroutine[Any, Any, T]) -> T:
    future = start(work)
    try:
        return future.result()
    finally:
        future.cancel()  # This stops the work if Ctrl-C interrupted the wait.
