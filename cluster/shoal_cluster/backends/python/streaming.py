"""Runs a `shoal.Model` that streams: an `IterativeModel`, or one whose `infer` is a generator."""

import asyncio
import contextlib
import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

from shoal_cluster.backends.execution import Execution
from shoal_cluster.backends.failures import failure_of
from shoal_cluster.backends.iterations import MAX_STREAMS, Iterations, Stream
from shoal_cluster.backends.model import IterativeModel, Model
from shoal_cluster.backends.python.backend import ModelBackend
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import ConfigError, ModelError
from shoal_cluster.core.request import Request, Result
from shoal_cluster.scheduling.queue import STREAMS_FULL
from shoal_protos.model_config_pb2 import ModelConfig

_WATCH_S = 0.02
_ENDED = object()


def is_streaming(model_class: type[Model], config: ModelConfig) -> bool:
    """A decorator may pass a generator on or collect it, so only the config can tell which."""
    infer = _generator_in(model_class.infer) if config.model_transaction_policy.decoupled else model_class.infer
    return issubclass(model_class, IterativeModel) or _is_generator(infer)


def _is_generator(function: object) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def _generator_in(function: Any) -> Any:
    return inspect.unwrap(function, stop=_is_generator)


class StreamingBackend(ModelBackend):
    """The backend of a `shoal.Model` that sends several responses to a request."""

    streams = True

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
        elif inspect.isgeneratorfunction(_generator_in(model.infer)):
            self.iterations = Iterations(spec, self._start, _advance, lambda stream: stream.state.close())
        else:
            self._relays: set[asyncio.Task[None]] = set()

    def run(self, requests: Sequence[Request], execution: Execution) -> Sequence[Result | None]:
        if self.iterations is not None:
            return self.iterations.add(requests, execution)
        for index, request in enumerate(requests):
            asyncio.run_coroutine_threadsafe(
                self._serve(Stream(self.spec, request, execution, index)), self._async.loop
            )
        return [None] * len(requests)

    def _start(self, stream: Stream) -> None:
        stream.state = self._model.infer(stream.inputs)

    async def _serve(self, stream: Stream) -> None:
        """Cancels the generator where it waits, once its reader has left."""
        if len(self._relays) >= MAX_STREAMS:
            stream.give_up(stream.execution.refuse, STREAMS_FULL)
        elif not stream.execution.is_filler(stream.index):
            self._relays.add(relay := asyncio.create_task(self._relay(stream)))
            relay.add_done_callback(self._relays.remove)
            while not (await asyncio.wait([relay], timeout=_WATCH_S))[0]:
                if stream.is_cancelled and not relay.cancelling():
                    relay.cancel()
            if relay.cancelled() and not stream.is_cancelled:
                stream.emit(
                    failure_of(self.spec.name, ModelError("something that the generator awaited was cancelled"))
                )
        stream.finish()

    async def _relay(self, stream: Stream) -> None:
        try:
            generator: Any = self._model.infer(stream.inputs)
            async with contextlib.aclosing(generator):
                async for outputs in generator:
                    stream.send(outputs)
                    await asyncio.sleep(0)  # A generator that never awaits would keep the others waiting.
                    while not stream.execution.has_room(stream.index):
                        await asyncio.sleep(_WATCH_S)
        except (Exception, SystemExit) as error:
            stream.emit(failure_of(self.spec.name, error))


def _advance(streams: list[Stream]) -> None:
    (stream,) = streams
    if (outputs := next(stream.state, _ENDED)) is _ENDED:
        stream.finish()
    else:
        stream.send(outputs)  # type: ignore[arg-type]
