"""The requests that a model advances step by step, which join and leave its batch between steps."""

import itertools
import logging
import math
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import Any

from shoal_cluster.backends.execution import Execution, failure_of
from shoal_cluster.backends.joining import join, split
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import Code, ModelError
from shoal_cluster.core.request import Failure, Request, Response, Result
from shoal_cluster.core.tenants import Tenant
from shoal_cluster.core.tensors import Array, copies_of
from shoal_cluster.scheduling.failed_batches import failed_with_others
from shoal_cluster.scheduling.pace import NEGLIGIBLE_S, Pace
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
        self.level = 0
        self.state: Any = None
        """Whatever the model wants to keep from one step to the next."""
        self.done = False
        self.holds_final = False
        """Whether its final result waits until the model has let go of it."""
        self.next_text: str | None = None
        """The `text` of the next response that is sent."""
        self._final: Result | None = None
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
        self.emit(Response(tensors, final=final, text=self.next_text))

    def finish(self) -> None:
        self.emit(Response({}))

    def refuse(self, message: str) -> None:
        """Ends the request with InvalidRequest."""
        self.emit(Failure.from_text(Code.INVALID_ARGUMENT, message))

    def emit(self, result: Result) -> None:
        if self.done:
            return
        self.done = result.final
        if not (result.final and self.holds_final):
            self.execution.emit(self.index, result)
            return
        if isinstance(result, Response):  # The model may reuse its arrays meanwhile.
            result.outputs = copies_of(result.outputs)
        self._final = result

    def release(self) -> None:
        """Sends the final result, if it has been held back or there is none."""
        final, self._final, self.holds_final = self._final, None, False
        if final:
            self.execution.emit(self.index, final)
        self.finish()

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
        self.pace = Pace(self._policy)
        self._turns: dict[Stream, int] = {}
        """The number of each stream's latest step, where streams of several parties are stepped singly."""
        self._numbers = itertools.count(1)
        self._is_contested = False
        """Whether several parties have come since it was last idle."""
        self._spare_s = 0.0

    def __bool__(self) -> bool:
        return bool(self._urgency)

    def add(self, requests: Sequence[Request], execution: Execution) -> list[None]:
        for index, request in enumerate(requests):
            stream = Stream(self._spec, request, execution, index)
            if execution.is_filler(index):
                stream.finish()
            else:
                # A sequence's state is saved with the final result, and the model may store it as late as `leave`.
                stream.holds_final = self._spec.stateful and not self._spec.iterative
                stream.level = self._policy.level_of(request.priority)
                self._urgency[stream] = self._policy.urgency(stream.level, monotonic())
                self.pace.note(stream.level, request.tenant, monotonic())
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
        """Gives the streams a step, with each call of the model made by `call`. Returns the number of steps.

        Those that hold up more urgent ones get only the model's bound of time in one round. It never raises.
        """
        self._is_contested = self._is_contested or self.pace.is_contested(monotonic())
        self._spare_s, steps = self._policy.max_wait_s, 0
        for stream in batch:
            if stream not in self._entered and self._has_time(stream):
                self._call(call, partial(self._begin, stream), [stream])
        self._spare_s = max(self._spare_s, NEGLIGIBLE_S)
        for group in self._groups([stream for stream in batch if stream in self._entered and not stream.done]):
            self._call(call, partial(self._step, group), group)
            steps += 1
        for stream in batch:
            if stream.done and stream.holds_final:
                self._remove(stream)
        return steps

    def _begin(self, stream: Stream) -> None:
        self._enter(stream)
        self._entered.add(stream)

    def _call(
        self, call: Callable[[Callable[[], object]], object], work: Callable[[], object], group: list[Stream]
    ) -> None:
        """An error's message may quote an input, so it goes only to a stream that ran alone."""
        began = monotonic()
        try:
            call(work)
        except BaseException as error:
            failure = failure_of(self._spec.name, error)
            for stream in group:
                if len(group) == 1:
                    stream.emit(failure)
                else:
                    stream.give_up(stream.execution.spoil, failed_with_others(self._spec.name))
        if self._is_contested:
            seconds = monotonic() - began
            for stream in group:
                self.pace.charge((stream.level, stream.request.tenant), seconds / len(group))
            if all(self.pace.is_behind(stream.level, began) for stream in group):
                self._spare_s -= seconds

    def _has_time(self, stream: Stream) -> bool:
        return self._spare_s > 0 or not self.pace.is_behind(stream.level, monotonic())

    def _in_turns(self, batch: list[Stream]) -> Iterator[list[Stream]]:
        """Gives each level as many steps as it has streams, each to the tenant that is due."""
        for level, streams in itertools.groupby(batch, lambda stream: stream.level):
            lines: dict[Tenant | None, deque[Stream]] = {}
            for stream in (own := sorted(streams, key=lambda stream: self._turns.get(stream, 0))):
                lines.setdefault(stream.request.tenant, deque()).append(stream)
            for _ in own:
                if not (lines and self._has_time(own[0])):
                    break
                tenant = min(lines, key=partial(self.pace.shares.due, level))
                yield [stream := lines[tenant].popleft()]
                self._turns[stream] = next(self._numbers)
                if not (stream.done or stream.is_cancelled) and stream.execution.has_room(stream.index):
                    lines[tenant].append(stream)
                elif not lines[tenant]:
                    del lines[tenant]

    def _groups(self, batch: list[Stream]) -> Iterable[list[Stream]]:
        if self.max_rows == math.inf:
            return self._in_turns(batch) if self._is_contested else [[stream] for stream in batch]
        shared = [stream for stream in batch if not stream.execution.is_alone]
        return [[stream] for stream in batch if stream.execution.is_alone] + ([shared] if shared else [])

    def _remove(self, stream: Stream) -> None:
        if stream not in self._entered:
            stream.give_up(stream.execution.refuse, _CANCELLED)
        del self._urgency[stream]
        self._turns.pop(stream, None)
        self._is_contested &= bool(self._urgency)
        try:
            if stream in self._entered:
                self._entered.remove(stream)
                self._leave(stream)
        except BaseException:
            _log.exception("model %r failed as a stream left it", self._spec.name)
        stream.release()
