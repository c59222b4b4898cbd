"""Passes the requests of each correlation ID through a model in order, and runs none after one that was not applied.

A step that is not applied takes with it the steps that its sender has already sent behind it. A stream's sender may
have more on their way, so the stream keeps a gap until the step is sent again under its key, or a START comes.
"""

import itertools
import math
from collections.abc import Callable, Hashable
from typing import TypeAlias

from shoal_cluster.core.errors import Applied, Code, ShoalError
from shoal_cluster.core.reply import Reply
from shoal_cluster.core.request import NOT_RUN, Failure, Request, Result, SequenceId
from shoal_cluster.core.tensors import size_of
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.queue import Entry, Phase, RequestQueue

MAX_GAPS = 16_384
"""A stream with this many steps that were not applied takes no more."""

_TOO_MANY_GAPS = Failure(Code.FAILED_PRECONDITION, "too many steps of this stream were not applied; open another")
_OVERHEAD_BYTES = 2048
_CAUSE_CHARACTERS = 300
_Identity: TypeAlias = Hashable
"""What a repeat has in common with its step, or None if the step cannot be repeated."""


class Turn(Reply, kw_only=True):
    """Stands between a step and its client's reply."""

    turns: "Turns"
    client: Reply
    sequence_id: SequenceId
    identity: _Identity
    starts: bool
    is_numbered: bool
    stream: Hashable
    order: int
    waiter: "_Waiter | None" = None

    def write(self, result: Result) -> None:
        if result.final:
            result = self.turns.end(self, result) or result
        self.client.send(result)

    def abandon(self) -> None:
        self.turns.end(self, None)
        self.cancel()


class _Waiter(Entry, kw_only=True):
    """A step that waits for the one before it."""

    turn: Turn
    request: Request
    start: Callable[[Reply], None]


class Turns:
    """The steps that one model has in one router."""

    def __init__(self, model: str, max_bytes: int, wake: Callable[[], None]) -> None:
        """`wake` must have `advance` called soon."""
        self._model = model
        self._wake = wake
        self._lines: dict[SequenceId, dict[Turn, None]] = {}
        self._queue: RequestQueue[_Waiter] = RequestQueue(BatchPolicy(), max_bytes)
        self._due: list[Turn] = []
        self._orders = itertools.count()
        self._gaps: dict[SequenceId, dict[Hashable, dict[_Identity, tuple[int, Failure]]]] = {}
        """The steps that each stream must repeat, with their places and what the steps behind them get."""
        self._gap_counts: dict[Hashable, int] = {}
        self._overflowed: set[Hashable] = set()

    @property
    def depths(self) -> dict[int, int]:
        return self._queue.depths

    def submit(
        self,
        request: Request,
        reply: Reply,
        stream: Hashable,
        start: Callable[[Reply], None],
        waiting: Entry | None,
    ) -> None:
        """Calls `start` when the step's turn has come. If that is now, it may raise, and then `missed` is due.

        `waiting` has the level, arrival and deadline for a wait here. It is None if the model keeps the order itself.
        """
        identity, is_numbered = _identity_of(request), request.number is not None
        turn = Turn(
            turns=self,
            client=reply,
            sequence_id=request.sequence_id,
            identity=identity,
            starts=request.start,
            is_numbered=is_numbered,
            stream=stream,
            order=next(self._orders),
            sender=reply.sender,
        )
        if (stream in self._gap_counts or stream in self._overflowed) and (refusal := self._refusal(turn)):
            self._add_gap(turn.sequence_id, stream, identity, turn.order, refusal)
            reply.send(refusal)
            return
        line = self._lines.setdefault(turn.sequence_id, {})
        line[turn] = None
        reply.on_cancel, turn.on_started = turn.abandon, lambda: self._leave(turn)
        if waiting is None or len(line) == 1:
            try:
                start(turn)
            except BaseException:
                self._leave(turn)
                reply.on_cancel = turn.on_started = None
                raise
            return
        size_bytes = size_of(request.inputs) + _OVERHEAD_BYTES
        if full := self._queue.refusal(waiting.level, size_bytes):
            turn.send(full)
            return
        turn.waiter = _Waiter(
            1,
            None,
            waiting.level,
            waiting.arrived,
            size_bytes,
            waiting.deadline,
            turn=turn,
            request=request,
            start=start,
        )
        self._queue.put(turn.waiter, request.timeout_us / 1e6, Phase.HELD)
        self._wake()

    def missed(self, request: Request, stream: Hashable, failure: Failure) -> None:
        """Notes a step of a stream that was refused before it had a turn."""
        identity = _identity_of(request)
        refusal = self._behind(request.sequence_id, identity, failure)
        self._add_gap(request.sequence_id, stream, identity, next(self._orders), refusal)

    def forget(self, stream: Hashable) -> None:
        """Drops the gaps of a stream that has ended."""
        self._overflowed.discard(stream)
        if stream in self._gap_counts:
            for sequence_id in list(self._gaps):
                self._fill(sequence_id, stream)

    def advance(self, now: float) -> float:
        for waiter, failure in self._queue.timed_out(now):
            waiter.turn.send(failure)
        due, self._due = self._due, []
        for turn in due:
            if waiter_due := self._stop_waiting(turn):
                if waiter_due.expires != math.inf:
                    waiter_due.request.timeout_us = max(int((waiter_due.expires - now) * 1e6), 1)
                try:
                    waiter_due.start(turn)
                except ShoalError as error:
                    turn.send(Failure.of(error))
        return self._queue.next_timeout()

    def close(self, failure: Failure) -> None:
        for turn in [turn for line in self._lines.values() for turn in reversed(line) if turn.waiter]:
            turn.send(failure)

    def end(self, turn: Turn, result: Result | None) -> Failure | None:
        """Takes a step's final result, or None if it was cancelled. Returns a failure that should replace it."""
        failure = result if isinstance(result, Failure) else None
        if result is not None and (failure is None or failure.applied is Applied.YES or failure.voids):
            self._leave(turn)
            if self._gaps and (turn.starts or turn.identity is not None):  # The repeat may have come another way.
                for stream in [other for other in self._gaps.get(turn.sequence_id, ()) if other != turn.stream]:
                    self._fill(turn.sequence_id, stream, None if turn.starts else turn.identity)
            return None
        self._refuse_followers(turn, self._behind(turn.sequence_id, turn.identity, failure))
        if failure and failure.applied is Applied.NO and failure.is_fault and failure.code not in NOT_RUN:
            return Failure(failure.code, f"{failure.message}; the step was not applied")
        return None

    def _refuse_followers(self, turn: Turn, refusal: Failure) -> None:
        behind = itertools.dropwhile(lambda other: other is not turn, self._lines.get(turn.sequence_id, ()))
        own = [other for other in behind if other is not turn and other.sender == turn.sender and turn.sender]
        self._leave(turn)
        followers = list(itertools.takewhile(lambda other: not other.starts, own))
        if turn.identity is not None and own and own[0].identity == turn.identity:
            return  # Its repeat is next.
        refused = [other for other in followers if not other.is_numbered]
        for other in refused:
            self._leave(other)
            other.cancel()
        for other in [turn, *refused] if len(followers) == len(own) else ():
            self._add_gap(other.sequence_id, other.stream, other.identity, other.order, refusal)
        for other in refused:
            other.client.send(refusal)

    def _behind(self, sequence_id: SequenceId, identity: _Identity, failure: Failure | None) -> Failure:
        cause = failure.message[:_CAUSE_CHARACTERS] if failure else "it was cancelled"
        what = f"inference request for sequence {sequence_id!r} to model {self._model!r}"
        if identity is None:
            remedy = "must specify the START flag on the first request of the sequence"
            return Failure(Code.INVALID_ARGUMENT, f"{what} {remedy} (one of its steps was refused: {cause})")
        return Failure(Code.FAILED_PRECONDITION, f"{what} follows a step that must be sent again first ({cause})")

    def _refusal(self, turn: Turn) -> Failure | None:
        """Fills the gap that a step repeats, if that is the stream's first."""
        gaps = self._gaps.get(turn.sequence_id, {}).get(turn.stream)
        if turn.stream in self._overflowed:
            return _TOO_MANY_GAPS
        if turn.starts:
            self._fill(turn.sequence_id, turn.stream)
        elif turn.is_numbered:  # Its number keeps it from running too early.
            self._fill(turn.sequence_id, turn.stream, turn.identity)
        elif gaps:
            first = min(gaps, key=lambda identity: gaps[identity][0])
            if first is None or first != turn.identity:
                return gaps[first][1]
            turn.order = gaps[first][0]
            self._fill(turn.sequence_id, turn.stream, first)
        return None

    def _add_gap(
        self, sequence_id: SequenceId, stream: Hashable, identity: _Identity, order: int, refusal: Failure
    ) -> None:
        if self._gap_counts.get(stream, 0) >= MAX_GAPS:
            self._overflowed.add(stream)
        elif stream is not None:
            gaps = self._gaps.setdefault(sequence_id, {}).setdefault(stream, {})
            if identity not in gaps:
                gaps[identity] = order, refusal
                self._gap_counts[stream] = self._gap_counts.get(stream, 0) + 1

    def _fill(self, sequence_id: SequenceId, stream: Hashable, identity: _Identity = None) -> None:
        """Removes one of a stream's gaps in a sequence, or without `identity` all of them."""
        streams = self._gaps.get(sequence_id, {})
        if (gaps := streams.get(stream)) is None:
            return
        for filled in list(gaps) if identity is None else gaps.keys() & {identity}:
            del gaps[filled]
            self._gap_counts[stream] -= 1
        if not gaps:
            del streams[stream]
        if not streams:
            del self._gaps[sequence_id]
        if not self._gap_counts[stream]:
            del self._gap_counts[stream]

    def _leave(self, turn: Turn) -> None:
        self._stop_waiting(turn)
        turn.on_started = None
        if turn in (line := self._lines.get(turn.sequence_id, {})):
            del line[turn]
            if not line:
                del self._lines[turn.sequence_id]
            elif (first := next(iter(line))).waiter:
                self._due.append(first)
                self._wake()

    def _stop_waiting(self, turn: Turn) -> _Waiter | None:
        waiter, turn.waiter = turn.waiter, None
        if waiter:
            self._queue.move(waiter, Phase.DONE)
        return waiter


def _identity_of(request: Request) -> _Identity:
    if request.is_repeatable:
        return request.request_id
    return None if request.number is None else (request.number,)
