"""Runs a `shoal.Model` that streams: an `IterativeModel`, or one whose `infer` is a generator."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from functools import partial
from typing import Any

from shoal_cluster.backends.execution import Execution, failure_of
from shoal_cluster.backends.iterations import Iterations, Stream
from shoal_cluster.backends.model import IterativeModel, Model
from shoal_cluster.backends.python.backend import ModelBackend
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import ConfigError, ModelError
from shoal_cluster.core.request import Request, Result
from shoal_protos.model_config_pb2 import ModelConfig

_ENDED = object()


def is_streaming(model_class: type[Model], config: ModelConfig) -> bool:
    """A decorator may pass a generator on or collect it, so only the config can tell which."""
    is_decoupled = config.model_transaction_policy.decoupled
    return is_decoupled or issubclass(model_class, IterativeModel) or _is_generator(model_class.infer)


def _is_generator(function: object) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def _generator_in(function: Any) -> Any:
    return inspect.unwrap(function, stop=_is_generator)


class StreamingBackend(ModelBackend):
    """The backend of a `shoal.Model` that sends several responses to a request."""

    streams = opens_streams_at_once = True
    _generators: "AsyncGenerators | None" = None

    def complete(self, config: ModelConfig, default_max_batch_size: int) -> None:
        config.model_transaction_policy.decoupled = True

    def load(self, spec: ModelSpec) -> None:
        if not spec.decoupled:
            raise ConfigError("the model streams; add model_transaction_policy { decoupled: true }")
        super().load(spec)
        spec.overlaps_steps = False
        model = self._model
        if isinstance(model, IterativeModel):
            join, step, leave = (partial(self._async.call, method) for method in (model.join, model.step, model.leave))
            self.iterations = Iterations(spec, join, step, leave, max(spec.max_batch_size, 1))
        elif not inspect.isasyncgenfunction(_generator_in(model.infer)):
            self.iterations = Iterations(spec, self._start, _advance, lambda stream: stream.state.close())
        else:
            self._generators = AsyncGenerators(spec.name, lambda stream: model.infer(stream.inputs), self._async.loop)

    def run(self, requests: Sequence[Request], execution: Execution) -> Sequence[Result | None]:
        if self.iterations is not None:
            return self.iterations.add(requests, execution)
        assert self._generators
        for index, request in enumerate(requests):
            self._generators.add(Stream(self.spec, request, execution, index))
        return [None] * len(requests)

    def readers_changed(self) -> None:
        if self._generators:
            self._generators.wake()

    def _start(self, stream: Stream) -> None:
        stream.state = self._responses(self._async.call(self._model.infer, stream.inputs))

    def _responses(self, returned: Any) -> Generator[Any, None, None]:
        """Only what `infer` returns shows whether a decorator hides a generator, and of which kind."""
        if isinstance(returned, AsyncGenerator):
            try:
                while (outputs := self._async.call(anext, returned, _ENDED)) is not _ENDED:
                    yield outputs
            finally:
                self._async.call(returned.aclose)
        elif isinstance(returned, Iterator):
            yield from returned
        else:
            yield returned


class AsyncGenerators:
    """The open streams of a model that has an async generator for each. They run together on the model's event loop."""

    def __init__(self, model: str, infer: Callable[[Stream], Any], loop: asyncio.AbstractEventLoop) -> None:
        self._model = model
        self._infer = infer
        self._loop = loop
        self._open: dict[Stream, tuple[asyncio.Task[None], asyncio.Event]] = {}
        """The task of each, and the event for which that waits while the reader is behind."""
        self._is_waking = False

    def add(self, stream: Stream) -> None:
        self._loop.call_soon_threadsafe(self._start, stream)

    def wake(self) -> None:
        if not self._is_waking:
            self._is_waking = True
            self._loop.call_soon_threadsafe(self._attend)

    def _start(self, stream: Stream) -> None:
        if stream.execution.is_filler(stream.index) or stream.is_cancelled:
            stream.finish()
            return
        has_room = asyncio.Event()
        task = self._loop.create_task(self._relay(stream, has_room))
        task.add_done_callback(partial(self._finish, stream))
        self._open[stream] = task, has_room

    def _attend(self) -> None:
        """Cancels a generator where it waits, once its reader has left."""
        self._is_waking = False
        for stream, (task, has_room) in self._open.items():
            if stream.is_cancelled and not task.cancelling():
                task.cancel()
            elif stream.execution.has_room(stream.index):
                has_room.set()

    async def _relay(self, stream: Stream, has_room: asyncio.Event) -> None:
        try:
            async with contextlib.aclosing(self._infer(stream)) as generator:
                async for outputs in generator:
                    stream.send(outputs)
                    await asyncio.sleep(0)  # A generator that never awaits would keep the others waiting.
                    if stream.is_cancelled:
                        break
                    while not stream.execution.has_room(stream.index):
                        has_room.clear()
                        await has_room.wait()
        except (Exception, SystemExit) as error:
            stream.emit(failure_of(self._model, error))

    def _finish(self, stream: Stream, task: asyncio.Task[None]) -> None:
        del self._open[stream]
        if task.cancelled() and not stream.is_cancelled:
            stream.emit(failure_of(self._model, ModelError("something that the generator awaited was cancelled")))
        stream.finish()


def _advance(streams: list[Stream]) -> None:
    (stream,) = streams
    if (outputs := next(stream.state, _ENDED)) is _ENDED:
        stream.finish()
    else:
        stream.send(outputs)  # type: ignore[arg-type]
