"""The requests that a model advances step by step, which join and leave its batch between steps."""

import itertools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from typing import Any

from shoal_cluster.backends.execution import Execution
from shoal_cluster.backends.failures import failure_of
from shoal_cluster.backends.joining import join, split
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import Code, ModelError
from shoal_cluster.core.request import Failure, Request, Response, Result
from shoal_cluster.core.tensors import Array, size_of
from shoal_cluster.scheduling.failed_batches import failed_with_others
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.queue import STREAM_TIMED_OUT, STREAMS_FULL

MAX_STREAMS = 4096
_MAX_WAITING_BYTES = 256 * 2**20
_CANCELLED = Failure(Code.CANCELLED, "the request was cancelled before it had a place in the model's batch")
_log = logging.getLogger(__name__)


class Stream:
    """One request to a streaming model, from its arrival to its final response."""

    def __init__(self, spec: ModelSpec, request: Request, execution: Execution, index: int) -> None:
        self.request, self.execution, self.index, self._spec = request, execution, index, spec
        self.parameters = dict(request.parameters or {})
        self.sequence_id = request.sequence_id
        self.state: Any = None
        """Whatever the model wants to keep from one step to the next."""
        self.done = False
        self._inputs: dict[str, Array] | None = None

    @property
    def inputs(self) -> dict[str, Array]:
        """This request's arrays. They have the batch dimension if the model batches."""
        if self._inputs is None:
            self._inputs = join(self._spec, [self.request])
        return self._inputs

    def send(self, outputs: Mapping[str, Any], *, final: bool = False) -> None:
        """Sends a response with any of the config's outputs."""
        if not isinstance(outputs, Mapping):
            raise ModelError(f"a response was a {type(outputs).__name__}; give a dict from name to array")
        if unknown := [name for name in outputs if name not in self._spec.outputs | self._spec.state_outputs]:
            raise ModelError(f"a response has {unknown}, which the config does not list as outputs")
        tensors = {name: split(self._spec, [self.request], name, value)[0] for name, value in outputs.items()}
        self.emit(Response(tensors, final=final))

    def finish(self) -> None:
        self.emit(Response({}))

    def refuse(self, message: str) -> None:
        """Ends the request with InvalidRequest."""
        self.emit(Failure.from_text(Code.INVALID_ARGUMENT, message))

    def emit(self, result: Result) -> None:
        if not self.done:
            self.done = result.final
            self.execution.emit(self.index, result)

    def give_up(self, end: Callable[[int, Failure], None], failure: Failure) -> None:
        """Ends the request with its execution's `refuse` or `spoil`."""
        if not self.done:
            self.done = True
            end(self.index, failure)

    @property
    def is_cancelled(self) -> bool:
        return self.execution.is_cancelled(self.index)


class Iterations:
    """The open streams of one instance. The most urgent get each step, and among equals the oldest."""

    def __init__(
        self,
        spec: ModelSpec,
        enter: Callable[[Stream], object],
        step: Callable[[list[Stream]], object],
        leave: Callable[[Stream], object] = lambda stream: None,
        max_rows: float = math.inf,
    ) -> None:
        """A stream is entered just before its first step, so one that waits holds nothing of the model's."""
        self._spec, self._enter, self._step, self._leave, self._max_rows = spec, enter, step, leave, max_rows
        self._policy = BatchPolicy.of(spec)
        self._levels: dict[int, dict[Stream, None]] = {}
        self._entered: set[Stream] = set()
        self._waiting: dict[Stream, tuple[int, float]] = {}
        """The size of each stream that has not had a step, and when it times out."""
        self._count = self._waiting_bytes = 0

    def __bool__(self) -> bool:
        return bool(self._count)

    def add(self, requests: Sequence[Request], execution: Execution) -> list[None]:
        for index, request in enumerate(requests):
            stream = Stream(self._spec, request, execution, index)
            if execution.is_filler(index):
                stream.finish()
            elif self._count >= MAX_STREAMS or self._waiting_bytes > _MAX_WAITING_BYTES:
                stream.give_up(execution.refuse, STREAMS_FULL)
            else:
                expires = monotonic() + request.timeout_us / 1e6 if request.timeout_us else math.inf
                self._waiting[stream] = size_of(request.inputs), expires
                self._waiting_bytes += self._waiting[stream][0]
                self._levels.setdefault(self._policy.level_of(request.priority), {})[stream] = None
                self._count += 1
        return [None] * len(requests)

    def next_batch(self) -> list[Stream]:
        """Drops the streams that have ended, and passes over those whose readers are behind."""
        batch, rows = [], 0
        for stream in list(itertools.chain.from_iterable(self._levels[level] for level in sorted(self._levels))):
            if stream in self._waiting and self._waiting[stream][1] < monotonic():
                stream.give_up(stream.execution.refuse, STREAM_TIMED_OUT)
            if stream.done or stream.is_cancelled:
                self._remove(stream)
            elif rows < self._max_rows and stream.execution.has_room(stream.index):
                rows += self._spec.rows_in(stream.request)
                batch += [stream] if rows <= self._max_rows else []
        return batch

    def run(self, batch: list[Stream], before_each_call: Callable[[], object] = lambda: None) -> None:
        """Never raises. An error's message may quote an input, so it goes only to a stream that ran alone."""
        for stream in batch:
            if stream not in self._entered:
                self._stop_waiting(stream)
                before_each_call()
                try:
                    self._enter(stream)
                    self._entered.add(stream)
                except BaseException as error:
                    stream.emit(failure_of(self._spec.name, error))
        for group in self._groups([stream for stream in batch if not stream.done]):
            before_each_call()
            try:
                self._step(group)
            except BaseException as error:
                failure = failure_of(self._spec.name, error)
                if len(group) == 1:
                    group[0].emit(failure)
                    continue
                for stream in group:
                    stream.give_up(stream.execution.spoil, failed_with_others(self._spec.name))

    def _groups(self, batch: list[Stream]) -> list[list[Stream]]:
        if self._max_rows == math.inf:
            return [[stream] for stream in batch]
        shared = [stream for stream in batch if not stream.execution.is_alone]
        return [[stream] for stream in batch if stream.execution.is_alone] + ([shared] if shared else [])

    def _stop_waiting(self, stream: Stream) -> None:
        self._waiting_bytes -= self._waiting.pop(stream, (0, 0))[0]

    def _remove(self, stream: Stream) -> None:
        if stream in self._waiting:
            stream.give_up(stream.execution.refuse, _CANCELLED)
        self._stop_waiting(stream)
        level = self._policy.level_of(stream.request.priority)
        del self._levels[level][stream]
        if not self._levels[level]:
            del self._levels[level]
        self._count -= 1
        try:
            if stream in self._entered:
                self._entered.remove(stream)
                self._leave(stream)
        except BaseException:
            _log.exception("model %r failed as a stream left it", self._spec.name)
        stream.finish()
