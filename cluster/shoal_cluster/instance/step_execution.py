"""One running batch of steps: its streamed responses, its cancellations, and the calls that it makes."""

import threading
from collections.abc import Sequence
from time import monotonic
from typing import Protocol

from shoal_cluster.backends.execution import Execution
from shoal_cluster.backends.stepping import Row
from shoal_cluster.core.errors import Code, Unavailable
from shoal_cluster.core.request import Failure, KeyOrigin, Request, Response, Result
from shoal_cluster.core.settings import Settings
from shoal_cluster.core.tensors import Tensor
from shoal_cluster.instance.streams import Streams, size_of
from shoal_cluster.sequences.answers import EVICTED, ROUTER_KEY, digest_of
from shoal_cluster.sequences.executor import Pending

_STOPPED = Failure(Code.CANCELLED, "this step was cancelled while it ran, so its responses are not all there")


class Host(Protocol):
    """What a batch needs of the service that runs it."""

    settings: Settings

    def take_state(self, row: Row, response: Response) -> None: ...

    def stream_ended(self, pending: Pending, results: list[Result], compute_s: float, cut: Failure | None) -> None: ...

    def confirm(self, steps: list[Pending], shared: bool) -> bool:
        """Blocks until the journal has said whether the steps may call a sequence."""


class StepExecution(Execution):
    """The execution of a batch of steps that each give one response."""

    def __init__(self, host: Host, rows: list[Row]) -> None:
        self._host = host
        self._rows = rows
        self._confirmed: dict[bool, bool] = {}
        self._confirming = threading.Lock()
        self._as_parent: Request | None = None

    def is_filler(self, index: int) -> bool:
        return self._rows[index].pending is None

    def parent_of(self, call: Request, requests: Sequence[Request]) -> Request | None:
        """A call belongs to the only step, or to the one whose correlation ID it has, or else to the whole batch."""
        rows = [(row.request, row.pending) for row in self._rows if row.pending]
        with self._confirming:
            for request, pending in rows:
                pending.replayable = False
                if not request.request_id:
                    request.request_id = digest_of(pending.step.key, pending.step.fingerprint).hex()
                    request.key_origin = KeyOrigin.MINTED
            own = [request for request, _ in rows if len(rows) == 1 or request.sequence_id == call.sequence_id]
            if not call.sequence_id:
                return own[0] if own else None
            if (shared := not own) not in self._confirmed:
                self._confirmed[shared] = self._host.confirm([pending for _, pending in rows], shared)
            if not self._confirmed[shared]:
                raise Unavailable("the step that makes this call has ended, or its sequence has left this instance")
            if shared and not self._as_parent:
                key = digest_of([(request.sequence_id, request.request_id) for request, _ in rows]).hex()
                self._as_parent = Request({}, request_id=key, key_origin=KeyOrigin.MINTED)
            return own[0] if own else self._as_parent


class StreamingSteps(StepExecution):
    """The execution of a decoupled model's steps. Responses leave at once, but the final one only after the commit."""

    def __init__(self, host: Host, rows: list[Row], streams: Streams) -> None:
        super().__init__(host, rows)
        self._streams = streams
        self._began = monotonic()
        self._results: dict[int, list[Result]] = {index: [] for index in range(len(rows))}
        self._room_bytes = [host.settings.retry_bytes] * len(rows)
        self._cuts: dict[int, Failure] = {}
        self._unread_since: dict[int, float] = {}

    def is_cancelled(self, index: int) -> bool:
        """A step that has only lost its reader goes on for a while if a repeat could ask for its responses."""
        pending = self._rows[index].pending
        if index not in self._streams.unread or not pending or pending.logged:
            return False
        unread_s = monotonic() - self._unread_since.setdefault(index, monotonic())
        is_wanted = not pending.step.key.startswith(ROUTER_KEY) and unread_s < self._host.settings.retry_window_secs
        if is_wanted and index not in self._streams.cancelled:
            return False
        self._cuts[index] = _STOPPED
        return True

    def has_room(self, index: int) -> bool:
        return self._streams.has_room(index)

    def emit(self, index: int, result: Result) -> None:
        row, results = self._rows[index], self._results.get(index)
        if results is None:
            return
        if isinstance(result, Response):
            self._host.take_state(row, result)
            # The model may reuse its arrays for the next response.
            result.outputs = {name: Tensor(t.datatype, t.shape, bytes(t.data)) for name, t in result.outputs.items()}
        self._room_bytes[index] -= size_of(result)
        if self._room_bytes[index] < 0:
            self._cuts.setdefault(index, EVICTED)
            results.clear()
        results.append(result)
        if not result.final:
            self._streams.send(index, result)
            return
        del self._results[index]
        self._streams.end(index)
        if row.pending:
            self._host.stream_ended(row.pending, results, monotonic() - self._began, self._cuts.get(index))
