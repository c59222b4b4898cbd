"""The client's responses, their output buffers, and the future that delivers them."""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from shoal.client.connection import background_loop, start, wait
from shoal_cluster.core import request as core
from shoal_cluster.core.errors import InvalidRequest, ShoalError
from shoal_cluster.core.tensors import DTYPES, Array, Tensor, show_shape
from shoal_cluster.core.trace import Trace

Allocator: TypeAlias = Callable[[str, np.dtype[Any], tuple[int, ...]], Any]
"""It is given an output's name, type and shape, and returns a writable array, buffer or DLPack tensor that fits it."""

_READ_AHEAD = 16


@dataclass(frozen=True)
class Response:
    """One response of a model, with its outputs as arrays."""

    model: str
    version: int
    id: str
    outputs: dict[str, Array]
    parameters: core.Parameters
    buffers: dict[str, Any]
    """These are the buffers that the request's allocator returned. The outputs are views of them."""
    trace: Trace | None
    final: bool

    def __getitem__(self, output: str) -> Array:
        return self.outputs[output]


def make_response(model: str, echoed_id: str, response: core.Response, allocator: Allocator | None) -> Response:
    outputs: dict[str, Array] = {}
    buffers: dict[str, Any] = {}
    for name, tensor in response.outputs.items():
        try:
            if allocator:
                buffers[name] = allocator(name, DTYPES[tensor.datatype], tensor.shape)
            outputs[name] = _copy_into(tensor, buffers[name]) if allocator else tensor.to_array()
        except Exception as cause:
            wanted = f"{tensor.datatype}{show_shape(tensor.shape)}"
            error = ShoalError(
                f"the allocator gave no writable, contiguous room for output {name!r}, {wanted}: {cause}"
            )
            error.buffers, error.applied = buffers, response.applied
            raise error from cause
    return Response(
        model, response.version, echoed_id, outputs, response.parameters or {}, buffers, response.trace, response.final
    )


def _copy_into(tensor: Tensor, buffer: Any) -> Array:
    if not isinstance(buffer, np.ndarray):
        buffer = np.from_dlpack(buffer) if hasattr(buffer, "__dlpack__") else np.frombuffer(buffer, np.uint8)
    dtype = DTYPES[tensor.datatype]
    if not buffer.flags.c_contiguous or (dtype.hasobject and not buffer.dtype.hasobject):
        raise ValueError("it is not contiguous, or cannot hold Python objects")
    source = tensor.to_array() if dtype.hasobject else np.frombuffer(tensor.data, dtype)
    flat = buffer.reshape(-1) if dtype.hasobject else buffer.reshape(-1).view(np.uint8)[: source.nbytes].view(dtype)
    target: Array = flat[: source.size].reshape(tensor.shape)
    target[...] = source.reshape(tensor.shape)
    return target


class Future(concurrent.futures.Future[Any]):
    """A future that can also be awaited."""

    def __await__(self) -> Generator[Any, None, Any]:
        return asyncio.wrap_future(self).__await__()


class ResponseFuture:
    """The pending result of a request.

    Call `result` or await it. If the model gives several responses, iterate over it with `for` or `async for`.
    """

    def __init__(
        self, responses: AsyncGenerator[Response, None], inputs_released: Future, release: Callable[[], None]
    ) -> None:
        self.inputs_released = inputs_released
        """Gives the request's input buffers back as soon as they may be reused, whatever becomes of the request."""
        self._first: concurrent.futures.Future[Response] = concurrent.futures.Future()
        self._queue: asyncio.Queue[Response | BaseException] = asyncio.Queue()
        self._read_ahead = asyncio.Semaphore(_READ_AHEAD)
        self._exhausted = False
        self._release = release
        background_loop().call_soon_threadsafe(self._start, responses)

    def result(self, timeout: float | None = None) -> Response:
        """Returns the response, or raises the request's error, TimeoutError or CancelledError.

        A timeout does not cancel the request.
        """
        return self._require_single(self._first.result(timeout))

    def done(self) -> bool:
        """Returns whether `result` would return at once."""
        return self._first.done()

    def cancel(self) -> None:
        """Drops the request if it still waits, and otherwise tells the model, which may or may not stop."""
        background_loop().call_soon_threadsafe(lambda: self._task.cancel())

    def __await__(self) -> Generator[Any, None, Response]:
        try:
            first = yield from asyncio.shield(asyncio.wrap_future(self._first)).__await__()
        except asyncio.CancelledError:
            self.cancel()
            raise
        return self._require_single(first)

    def __iter__(self) -> Iterator[Response]:
        """Yields each response. Leaving the loop early cancels the request."""
        try:
            while response := wait(self._next()):
                yield response
        finally:
            self.cancel()

    async def __aiter__(self) -> AsyncIterator[Response]:
        try:
            while response := await asyncio.wrap_future(start(self._next())):
                yield response
        finally:
            self.cancel()

    def _require_single(self, first: Response) -> Response:
        if not first.final:
            raise InvalidRequest(f"model {first.model!r} gives several responses; iterate over infer_async() instead")
        return first

    def _start(self, responses: AsyncGenerator[Response, None]) -> None:
        self._task = asyncio.create_task(self._receive(responses))
        self._task.add_done_callback(self._ended)

    async def _receive(self, responses: AsyncGenerator[Response, None]) -> None:
        async with contextlib.aclosing(responses):
            async for response in responses:
                if response.final:
                    self._release()
                if not self._first.done():
                    self._first.set_result(response)
                self._queue.put_nowait(response)
                if not response.final:
                    await self._read_ahead.acquire()

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._release()
        if error := concurrent.futures.CancelledError() if task.cancelled() else task.exception():
            self._queue.put_nowait(error)
            if not self._first.done():
                self._first.set_exception(error)

    async def _next(self) -> Response | None:
        if self._exhausted:
            return None
        item = await self._queue.get()
        self._read_ahead.release()
        self._exhausted = isinstance(item, BaseException) or item.final
        if isinstance(item, BaseException):
            raise item
        # A decoupled model often ends with an empty final response, which the caller does not need.
        return None if item.final and not item.outputs else item
