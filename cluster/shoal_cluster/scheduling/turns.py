"""Passes the requests of each correlation ID through a model in order, and runs none after one that was not applied.

A step that is not applied takes with it the steps that its sender has already sent behind it. A stream's sender may
have more on their way, so the stream keeps a gap until the step is sent again under its key, or a START comes.
"""

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import NamedTuple, TypeAlias

from shoal_cluster.core.errors import Applied, Code, ShoalError
from shoal_cluster.core.reply import Reply
from shoal_cluster.core.request import NOT_RUN, Failure, Request, Response, Result, SequenceId
from shoal_cluster.core.tensors import size_of
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.queue import Entry, Phase, RequestQueue
from shoal_cluster.scheduling.vigil import Vigil

MAX_GAPS = 16_384
"""A stream with this many steps that were not applied takes no more."""

_TOO_MANY_GAPS = Failure(Code.FAILED_PRECONDITION, "too many steps of this stream were not applied; open another")
_OVERHEAD_BYTES = 2048
_CAUSE_CHARACTERS = 300
_NEARBY_STEPS = 64
_Identity: TypeAlias = Hashable
"""What a repeat has in common with its step, or None if the step cannot be repeated."""


class _Gap(NamedTuple):
    """A step that its stream must send again."""

    refusal: Failure
    """What the steps behind it get."""
    is_counted: bool
    """Whether the numbers of those steps are enough to keep them from running without it."""


class Turn(Reply, kw_only=True):
    """Stands between a step and its client's reply."""

    turns: "Turns"
    client: Reply
    sequence_id: SequenceId
    identity: _Identity
    starts: bool
    is_numbered: bool
    stream: Hashable
    arrived: float
    was_applied: bool = False
    """Whether it repeats a step that has been applied meanwhile."""
    waiter: "_Waiter | None" = None
    let_next_in: bool = False
    deserted: bool = False
    """Whether its client has left, and it runs only for the sake of the steps behind it."""
    lingering: int = 0
    """How many of its parts are running although it has been cancelled."""

    @property
    def is_counted(self) -> bool:
        """A number does not say which sequence it belongs to, so the numbers behind a START prove nothing."""
        return self.is_numbered and not self.starts

    def linger(self) -> Callable[[], object]:
        return self.turns.hold(self)

    def is_current(self, now: float) -> bool:
        is_fresh = self.identity is None or self.turns.vigil.has_watched_since(self.arrived, now)
        return is_fresh and self.client.is_current(now)

    def write(self, result: Result) -> None:
        if result.final:
            self.turns.end(self, result)
        elif self.deserted and isinstance(result, Response):
            result.acknowledge()
        else:
            self.client.send(result)


class _Waiter(Entry, kw_only=True):
    """A step that waits for the one before it."""

    turn: Turn
    request: Request
    start: Callable[[Reply], None]


class Turns:
    """The steps that one model has in one router."""

    def __init__(self, model: str, max_bytes: int, wake: Callable[[], None], vigil: Vigil) -> None:
        """`wake` must have `advance` called soon."""
        self.vigil = vigil
        self._model = model
        self._wake = wake
        self._lines: dict[SequenceId, dict[Turn, None]] = {}
        self._queue: RequestQueue[_Waiter] = RequestQueue(BatchPolicy(), max_bytes)
        self._due: list[Turn] = []
        self._gaps: dict[SequenceId, dict[Hashable, OrderedDict[_Identity, _Gap]]] = {}
        """The steps that each stream must repeat, in order."""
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
        now: float,
    ) -> None:
        """Calls `start` when the step's turn has come. If that is now, it may raise.

        `waiting` has the level, arrival and deadline for a wait here. It is None if the model keeps the order itself.
        """
        self.vigil.advance(now)
        identity, is_numbered = _identity_of(request), request.number is not None
        turn = Turn(
            turns=self,
            client=reply,
            sequence_id=request.sequence_id,
            identity=identity,
            starts=request.start,
            is_numbered=is_numbered,
            stream=stream,
            sender=reply.sender,
            arrived=now,
        )
        if (stream in self._gap_counts or stream in self._overflowed) and (refusal := self._refusal(turn)):
            self._add_gap(turn.sequence_id, stream, identity, _Gap(refusal, turn.is_counted))
            reply.send(refusal)
            return
        line = self._lines.setdefault(turn.sequence_id, {})
        line[turn] = None
        reply.on_cancel, turn.on_started = partial(self._abandon, turn), partial(self._let_next_in, turn)
        if waiting is None or len(line) == 1:
            try:
                start(turn)
            except BaseException as error:
                self._leave(turn)
                reply.on_cancel = turn.on_started = None
                if isinstance(error, ShoalError):  # It may have filled the first gap, and must have that place again.
                    self.missed(request, stream, Failure.of(error), is_first=True)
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

    def missed(self, request: Request, stream: Hashable, failure: Failure, *, is_first: bool = False) -> None:
        """Notes a step of a stream that was refused before it had a turn."""
        identity = _identity_of(request)
        gap = _Gap(
            self._behind(request.sequence_id, identity, failure), request.number is not None and not request.start
        )
        self._add_gap(request.sequence_id, stream, identity, gap, is_first=is_first)

    def hold(self, turn: Turn) -> Callable[[], object]:
        """Gives a cancelled step its turn back, so that no later one overtakes it. Returns what ends that."""

        def release() -> None:
            turn.lingering -= 1
            if not turn.lingering:
                self._leave(turn)

        if not turn.done:  # Only a part of it was cancelled.
            return lambda: None
        if not turn.let_next_in:
            self._lines[turn.sequence_id] = {turn: None} | self._lines.get(turn.sequence_id, {})
            self._due = [other for other in self._due if other.sequence_id != turn.sequence_id]
            turn.on_started = partial(self._let_next_in, turn)
        turn.lingering += 1
        return release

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

    def end(self, turn: Turn, result: Result | None) -> None:
        """Passes on a step's final result, which is None if it was cancelled."""
        if isinstance(result, Response) or (result and (result.applied is Applied.YES or result.voids)):
            self._leave(turn)
            self._note_applied(turn)
            turn.client.send(result)
            return
        refusal = self._behind(turn.sequence_id, turn.identity, result)
        followers = self._withdraw_followers(turn, refusal)
        if result and result.applied is Applied.NO and result.is_fault and result.code not in NOT_RUN:
            turn.client.send(Failure(result.code, f"{result.message}; the step was not applied"))
        elif result:
            turn.client.send(result)
        for follower in followers:
            follower.client.send(refusal)

    def _abandon(self, turn: Turn) -> None:
        """A call that its client gave up may have been repeated elsewhere, so its next steps are not refused for it."""
        if turn.stream is None and turn.identity is not None and any(not t.deserted for t in self._followers(turn)):
            turn.deserted = True
            return
        self.end(turn, None)
        turn.cancel()
        for other in list(self._lines.get(turn.sequence_id, ())) if turn.stream is None else ():
            if other.deserted and not other.done and other.sender == turn.sender:
                self._abandon(other)
                break

    def _followers(self, turn: Turn) -> Iterator[Turn]:
        behind = itertools.dropwhile(lambda other: other is not turn, self._lines.get(turn.sequence_id, ()))
        return (other for other in behind if other is not turn and turn.sender and other.sender == turn.sender)

    def _note_applied(self, turn: Turn) -> None:
        """The step may be a repeat that has come another way, or may have repeats behind it."""
        for stream in list(self._gaps.get(turn.sequence_id, ())):
            if turn.starts and turn.identity is None and stream != turn.stream:
                self._fill(turn.sequence_id, stream)
            elif turn.identity is not None:
                self._fill(turn.sequence_id, stream, turn.identity)
        if turn.identity is not None:
            for other in itertools.islice(self._lines.get(turn.sequence_id, ()), _NEARBY_STEPS):
                other.was_applied |= other.identity == turn.identity

    def _withdraw_followers(self, turn: Turn, refusal: Failure) -> list[Turn]:
        """Returns the steps that must not run now, and leaves gaps unless a START has come behind them."""
        own = list(self._followers(turn))
        self._leave(turn)
        is_repeated_next = turn.identity is not None and own and own[0].identity == turn.identity
        if turn.was_applied or is_repeated_next:
            return []
        in_sequence = list(itertools.takewhile(lambda other: not other.starts, own))
        followers = [other for other in in_sequence if not (other.is_numbered and turn.is_counted)]
        for follower in followers:
            self._leave(follower)
            follower.cancel()
        if len(in_sequence) == len(own):
            # These steps were let in, so they come before any that have been kept out.
            for missed in (other for other in (*reversed(followers), turn) if not other.was_applied):
                gap = _Gap(refusal, missed.is_counted)
                self._add_gap(missed.sequence_id, missed.stream, missed.identity, gap, is_first=True)
        return followers

    def _behind(self, sequence_id: SequenceId, identity: _Identity, failure: Failure | None) -> Failure:
        cause = failure.message[:_CAUSE_CHARACTERS] if failure else "it was cancelled"
        if failure and failure.applied is Applied.UNKNOWN:  # Its words must not be taken for this step's.
            cause = "its outcome is unknown"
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
        elif gaps:
            first, gap = next(iter(gaps.items()))
            if first is not None and first == turn.identity:
                self._fill(turn.sequence_id, turn.stream, first)
            elif turn.is_numbered and all(gap.is_counted for gap in gaps.values()):
                self._fill(turn.sequence_id, turn.stream, turn.identity)
            else:
                return gap.refusal
        return None

    def _add_gap(
        self,
        sequence_id: SequenceId,
        stream: Hashable,
        identity: _Identity,
        gap: _Gap,
        *,
        is_first: bool = False,
    ) -> None:
        if self._gap_counts.get(stream, 0) >= MAX_GAPS:
            self._overflowed.add(stream)
        elif stream is not None:
            gaps = self._gaps.setdefault(sequence_id, {}).setdefault(stream, OrderedDict())
            if identity not in gaps:
                gaps[identity] = gap
                self._gap_counts[stream] = self._gap_counts.get(stream, 0) + 1
            if is_first:
                gaps.move_to_end(identity, last=False)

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

    def _let_next_in(self, turn: Turn) -> None:
        turn.let_next_in = True
        self._leave(turn)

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
