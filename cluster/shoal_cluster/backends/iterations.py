"""The requests that a model advances step by step, which join and leave its batch between steps."""

import logging
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import Any

from shoal_cluster.backends.execution import Execution, failure_of
from shoal_cluster.backends.joining import join, split
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import Code, ModelError
from shoal_cluster.core.request import Failure, Request, Response, Result
from shoal_cluster.core.tensors import Array
from shoal_cluster.scheduling.failed_batches import failed_with_others
from shoal_cluster.scheduling.policy import BatchPolicy

_CANCELLED = Failure(Code.CANCELLED, "the request was cancelled before the model had seen it")
_log = logging.getLogger(__name__)


class Stream:
    """One request to a streaming model, from its arrival to its final response."""

    def __init__(self, spec: ModelSpec, request: Request, execution: Execution, index: int) -> None:
        self.request = request
        self.execution = execution
        self.index = index
        self._spec = spec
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
        """`step` gets up to `max_rows` rows at a time, or without a limit one stream at a time."""
        self.max_rows = max_rows
        self._spec = spec
        self._enter = enter
        self._step = step
        self._leave = leave
        self._policy = BatchPolicy.of(spec)
        self._urgency: dict[Stream, tuple[float, bool, float]] = {}
        """The open streams, most urgent first."""
        self._entered: set[Stream] = set()

    def __bool__(self) -> bool:
        return bool(self._urgency)

    def add(self, requests: Sequence[Request], execution: Execution) -> list[None]:
        for index, request in enumerate(requests):
            stream = Stream(self._spec, request, execution, index)
            if execution.is_filler(index):
                stream.finish()
            else:
                self._urgency[stream] = self._policy.urgency(self._policy.level_of(request.priority), monotonic())
        self._urgency = dict(sorted(self._urgency.items(), key=operator.itemgetter(1)))
        return [None] * len(requests)

    def next_batch(self) -> list[Stream]:
        """Drops the streams that have ended, and passes over those whose readers are behind."""
        batch, rows = [], 0
        for stream in list(self._urgency):
            if stream.done or stream.is_cancelled:
                self._remove(stream)
            elif rows < self.max_rows and stream.execution.has_room(stream.index):
                rows += self._spec.rows_in(stream.request)
                if rows <= self.max_rows:
                    batch.append(stream)
        return batch

    def run(self, batch: list[Stream], call: Callable[[Callable[[], object]], object] = operator.call) -> int:
        """Gives each stream a step, with each call of the model made by `call`. Returns the number of steps.

        It never raises. An error's message may quote an input, so it goes only to a stream that ran alone.
        """
        for stream in batch:
            if stream not in self._entered:
                try:
                    call(partial(self._enter, stream))
                    self._entered.add(stream)
                except BaseException as error:
                    stream.emit(failure_of(self._spec.name, error))
        groups = self._groups([stream for stream in batch if not stream.done])
        for group in groups:
            try:
                call(partial(self._step, group))
            except BaseException as error:
                failure = failure_of(self._spec.name, error)
                if len(group) == 1:
                    group[0].emit(failure)
                    continue
                for stream in group:
                    stream.give_up(stream.execution.spoil, failed_with_others(self._spec.name))
        return len(groups)

    def _groups(self, batch: list[Stream]) -> list[list[Stream]]:
        if self.max_rows == math.inf:
            return [[stream] for stream in batch]
        shared = [stream for stream in batch if not stream.execution.is_alone]
        return [[stream] for stream in batch if stream.execution.is_alone] + ([shared] if shared else [])

    def _remove(self, stream: Stream) -> None:
        if stream not in self._entered:
            stream.give_up(stream.execution.refuse, _CANCELLED)
        del self._urgency[stream]
        try:
            if stream in self._entered:
                self._entered.remove(stream)
                self._leave(stream)
        except BaseException:
            _log.exception("model %r failed as a stream left it", self._spec.name)
        stream.finish()
