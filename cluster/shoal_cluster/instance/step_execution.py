"""One running batch of steps: its streamed responses, its cancellations, and the calls that it makes."""

import math
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Protocol

from shoal_cluster.backends.calls import OutgoingCalls
from shoal_cluster.backends.execution import Execution
from shoal_cluster.backends.stepping import BatchRow
from shoal_cluster.core.errors import Applied, Code
from shoal_cluster.core.request import Failure, KeyOrigin, Response, Result
from shoal_cluster.core.settings import Settings
from shoal_cluster.core.tensors import copies_of
from shoal_cluster.instance.outlets import Outlet, Outlets, size_of
from shoal_cluster.sequences.answers import EVICTED, ROUTER_KEY, STEP_KEY, digest_of
from shoal_cluster.sequences.executor import Executor
from shoal_cluster.sequences.held import Pending
from shoal_cluster.sequences.tether import failed_later_run

_STOPPED = Failure(Code.CANCELLED, "this step was cancelled while it ran, so its responses are not all there")
_WITHHELD = Failure.unknown("the step has responded after a failed call, and those responses could not be passed on")


class StepHost(Protocol):
    """What a batch needs of the service that runs it."""

    settings: Settings
    executor: Executor
    has_hidden_state: bool
    """Whether a step can change more than the tensors that its response carries."""

    def take_state(self, row: BatchRow, response: Response) -> None: ...

    def stream_ended(self, pending: Pending, conclude: Callable[[], None]) -> None: ...

    def confirm(self, pending: Pending) -> bool:
        """Blocks until the journal has said whether the step may call a sequence."""

    def ask_to_confirm(self, pending: Pending, done: Callable[[bool], None]) -> None: ...

    def run_singly(self) -> None: ...


class StepExecution(Execution):
    """The execution of a batch of steps that each give one response."""

    def __init__(self, host: StepHost, rows: list[BatchRow]) -> None:
        self._host = host
        self._rows = rows
        self._steps = [(row.request, row.pending) for row in rows if row.pending]
        self._concluded: list[Pending] = []
        self._confirmed_at = self._asked_at = -math.inf
        self.is_alone = self._steps[0][1].alone

    def is_filler(self, index: int) -> bool:
        return self._rows[index].pending is None

    def conclude(self, row: BatchRow, result: Result, compute_s: float, *, spoiled: bool) -> None:
        """`spoiled` says that the model has raised in a batch of several steps."""
        if row.pending and not self._discards(row.pending, result, spoiled, self._host.has_hidden_state):
            if isinstance(result, Response):
                self._host.take_state(row, result)
            self._host.executor.conclude(row.pending, (result,), compute_s)

    def _discards(self, pending: Pending, result: Result, spoiled: bool, tainted: bool) -> bool:
        """A step commits nothing if another may have spoiled it, or if it fails for want of a step that it called."""
        failure, is_later_run = None, pending.doubted_since is not None and not pending.logged
        if self._host.has_hidden_state:  # It comes first, as a call may fail on another thread meanwhile.
            self._concluded.append(pending)
        if calls := self.calls:
            if calls.is_void or calls.effects.stepped:
                self._host.run_singly()
            hidden = calls.hidden_failure()  # A result need not show whether its calls have fared as before.
            spoiled |= calls.is_void or bool(hidden and pending.logged)
            pending.replayable &= calls.applied is Applied.NO and not (calls.effects.missed or hidden)
            if isinstance(result, Response):
                result.hides_failure, failure = bool(hidden), hidden if is_later_run else None
            elif calls.effects.missed or calls.applied is Applied.UNKNOWN or result is _WITHHELD:
                failure = result.marked(Applied.UNKNOWN if is_later_run else calls.applied)
        if is_later_run and isinstance(result, Failure):
            failure = failure or failed_later_run(result.message)
        if spoiled or failure:
            self._host.executor.discard(pending, None if spoiled else failure, tainted=tainted)
        return bool(spoiled or failure)

    def _new_calls(self) -> OutgoingCalls:
        calls = self._calls_of_steps()
        calls.on_failure = partial(_distrust_replays, self._concluded)
        return calls

    def _calls_of_steps(self) -> OutgoingCalls:
        """A replay is barred too, because no step that reached a sequence is ever logged."""
        request, pending = self._steps[0]
        if len(self._steps) > 1 or pending.logged:
            return OutgoingCalls(None)
        if not request.request_id:
            step = pending.step
            place = [pending.held.ordinal] if step.key.startswith(STEP_KEY) else []  # Numbers begin again at a START.
            request.request_id = digest_of(step.key, step.fingerprint, *place).hex()
            request.key_origin = KeyOrigin.DERIVED if place else KeyOrigin.MINTED
        # A repeat is answered from this step's own key. Those of its calls must not outlast its sequence.
        request.doubted_since, request.is_visitor = pending.doubted_since, True
        return OutgoingCalls(request, self._is_owner, self._owned_until)

    def _is_owner(self) -> bool:
        now, every_s = monotonic(), self._host.settings.retry_window_secs / 4
        if now >= self._confirmed_at + every_s:
            self._asked_at = now
            self._confirmed(now, self._host.confirm(self._steps[0][1]))
        return now < self._confirmed_at + every_s

    def _owned_until(self) -> float:
        window_s = self._host.settings.retry_window_secs
        if (now := monotonic()) > self._asked_at + window_s / 16:
            self._asked_at = now
            self._host.ask_to_confirm(self._steps[0][1], partial(self._confirmed, now))
        return self._confirmed_at + window_s / 2

    def _confirmed(self, asked_at: float, is_owner: bool) -> None:
        if is_owner:
            self._confirmed_at = max(self._confirmed_at, asked_at)


def _distrust_replays(concluded: list[Pending]) -> None:
    """A call that fails after its step's result may still change the state, and no replay would show it."""
    for pending in concluded:
        pending.held.log.recoverable = False
        pending.held.has_diverged |= pending.logged is not None


class StreamingSteps(StepExecution):
    """The execution of a decoupled model's steps. Responses leave at once, but the final one only after the commit."""

    def __init__(self, host: StepHost, rows: list[BatchRow], sender: Outlets, outlets: list[Outlet]) -> None:
        super().__init__(host, rows)
        self._sender = sender
        self._outlets = outlets
        self._began = monotonic()
        self._results: dict[int, list[Result]] = {index: [] for index in range(len(rows))}
        self._room_bytes = [host.settings.retry_bytes] * len(rows)
        self._cuts: dict[int, Failure] = {}
        self._unread_since: dict[int, float] = {}
        self._withheld: set[int] = set()
        self._strayed: set[Pending] = set()
        """The steps that the journal keeps from running again."""

    def is_cancelled(self, index: int) -> bool:
        """A step that has only lost its reader goes on for a while if a repeat could ask for its responses."""
        pending = self._rows[index].pending
        has_left = pending and pending.held.gone not in ("", "ended")  # The sequence may come back with a new state.
        if has_left or (self.calls and self.calls.is_void):
            return True
        if not self._outlets[index].unread or not pending or pending.logged:
            return False
        unread_s = monotonic() - self._unread_since.setdefault(index, monotonic())
        is_wanted = not pending.step.key.startswith(ROUTER_KEY) and unread_s < self._host.settings.retry_window_secs
        if is_wanted and not self._outlets[index].cancelled:
            return False
        self._cuts[index] = _STOPPED
        return True

    def has_room(self, index: int) -> bool:
        return self._outlets[index].has_room

    def emit(self, index: int, result: Result) -> None:
        row, results = self._rows[index], self._results.get(index)
        if results is None:
            return
        if (
            self.calls
            and not result.final
            and (index in self._withheld or not self._may_stream(row.pending, self.calls))
        ):
            self._withheld.add(index)
            return
        if isinstance(result, Response):
            self._host.take_state(row, result)
            result.hides_failure = bool(self.calls and self.calls.hidden_failure())
            # The model may reuse its arrays for the next response.
            result.outputs = copies_of(result.outputs)
        self._room_bytes[index] -= size_of(result)
        if self._room_bytes[index] < 0:
            self._cuts.setdefault(index, EVICTED)
            results.clear()
        results.append(result)
        if not result.final:
            self._sender.send(self._outlets[index], result)
            return
        self._end(index, partial(self._conclude_stream, index, results))

    def _may_stream(self, pending: Pending | None, calls: OutgoingCalls) -> bool:
        """A reader may act on a response that follows a failed call, so no other run may then make that call."""
        if calls.is_void or not pending or pending.logged or pending in self._strayed or not calls.hidden_failure():
            return not calls.is_void
        pending.has_strayed = pending.doubted_since is None  # A later run's final result will be UNKNOWN.
        if pending.has_strayed and self._host.confirm(pending):
            self._strayed.add(pending)
        return pending in self._strayed

    def refuse(self, index: int, failure: Failure) -> None:
        self._end(index, lambda pending: self._host.executor.refuse(pending, failure))

    def spoil(self, index: int, failure: Failure) -> None:
        self._end(index, lambda pending: self._host.executor.discard(pending, None, tainted=True))

    def _conclude_stream(self, index: int, results: list[Result], pending: Pending) -> None:
        last = results[-1]
        if index in self._withheld:
            last = _WITHHELD
        elif self._cuts.get(index) is _STOPPED and pending.doubted_since is not None:
            last = _STOPPED
        if not self._discards(pending, last, spoiled=False, tainted=True):
            self._host.executor.conclude(pending, results, monotonic() - self._began, self._cuts.get(index))

    def _end(self, index: int, conclude: Callable[[Pending], None]) -> None:
        if self._results.pop(index, None) is not None:
            self._sender.end(self._outlets[index])
            if pending := self._rows[index].pending:
                self._host.stream_ended(pending, partial(conclude, pending))
