"""Passes the requests of each correlation ID through a model in order, and runs none after one that was not applied.

A step that is not applied takes with it the steps that its sender has already sent behind it. A stream's sender may
have more on their way, so the stream also keeps a gap.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import TypeAlias

import msgspec

from shoal_cluster.core.errors import Applied, Code, ShoalError
from shoal_cluster.core.reply import Reply
from shoal_cluster.core.request import NOT_RUN, OTHER_PAYLOAD, Failure, Request, Response, Result, SequenceId
from shoal_cluster.core.tensors import size_of
from shoal_cluster.scheduling.budget import RequestAccount
from shoal_cluster.scheduling.gaps import Gaps, Place
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.queue import MEMORY_FULL, Entry, Phase, RequestQueue
from shoal_cluster.scheduling.vigil import Vigil

_OVERHEAD_BYTES = 2048
_CAUSE_CHARACTERS = 300
_NEARBY_STEPS = 64
_ReadKey: TypeAlias = Callable[[Callable[[Failure | None], None]], None]


class _TurnReply(Reply, kw_only=True):
    """Stands between a step and its client's reply."""

    turns: "Turns"
    client: Reply
    place: Place
    arrived: float
    was_applied: bool = False
    """Whether it repeats a step that has been applied meanwhile."""
    is_in_order: bool = True
    """Whether it and the steps ahead of it went straight to a model that keeps their order."""
    waiter: "_Waiter | None" = None
    let_next_in: bool = False
    deserted: bool = False
    """Whether its client has left, and it runs only for the sake of the steps behind it."""
    is_withdrawn: bool = False
    """Whether a step before it was not applied. A part of it that runs on must then reach no sequence."""
    lingering: int = 0
    """How many of its parts are running although it has been cancelled."""

    @property
    def way(self) -> Hashable:
        return self.sender, self.place.stream, self.place.version

    def linger(self) -> Callable[[], object]:
        return self.turns.hold(self)

    def is_current(self, now: float) -> bool:
        is_fresh = self.place.identity is None or self.turns.vigil.has_watched_since(self.arrived, now)
        return is_fresh and not self.is_withdrawn and self.client.is_current(now)

    def write(self, result: Result) -> None:
        if result.final:
            self.turns.end(self, result)
        elif self.deserted and isinstance(result, Response):
            result.acknowledge()
        else:
            self.client.send(result)


class _Waiter(Entry, kw_only=True):
    """A step that waits for the one before it."""

    turn: _TurnReply
    request: Request
    start: Callable[[Reply], None]
    read_key: _ReadKey | None
    readings: int = 0
    """How many calls of `read_key` have not been answered."""

    @property
    def is_evictable(self) -> bool:
        return True

    def evict(self, now: float) -> None:
        self.turn.send(MEMORY_FULL)


class Turns:
    """The steps that one model has in one router."""

    def __init__(self, model: str, account: RequestAccount, wake: Callable[[], None], vigil: Vigil) -> None:
        """`wake` must have `advance` called soon."""
        self.vigil = vigil
        self.gaps = Gaps()
        self._model = model
        self._wake = wake
        self._lines: dict[SequenceId, dict[_TurnReply, None]] = {}
        self._open: dict[SequenceId, dict[_TurnReply, None]] = {}
        """The steps of streams that have let the next one in, and may still fail."""
        self._queue: RequestQueue[_Waiter] = RequestQueue(BatchPolicy(), account, _Waiter.evict)
        self._due: list[_TurnReply] = []
        self._next_reading = math.inf

    @property
    def depths(self) -> dict[int, int]:
        return self._queue.depths

    def submit(
        self,
        request: Request,
        reply: Reply,
        version: str,
        stream: Hashable,
        start: Callable[[Reply], None],
        waiting: Entry,
        now: float,
        *,
        keeps_order: bool = False,
        read_key: _ReadKey | None = None,
    ) -> None:
        """Calls `start` when the step's turn has come. If that is now, it may raise.

        `version` is the one that the step names, if any.
        `waiting` has the level, arrival and deadline for a wait here. With `keeps_order`, the model orders steps.
        While the step waits, `read_key` is called so often that no use of its key can come and expire unseen. The
        step starts only once those calls are answered, and fails if one does.
        """
        self.vigil.advance(now)
        waiting.size_bytes = size_of(request.inputs) + _OVERHEAD_BYTES
        waiting.sender, waiting.tenant = reply.sender, request.tenant
        if request.sequence_id in self._lines and not keeps_order:  # An eviction may leave a gap before it.
            self._queue.make_room(waiting, now)
        if refusal := self.gaps.admit(place := self.gaps.place_of(request, version, stream)):
            self.gaps.add(place, refusal)
            reply.send(refusal)
            return
        turn = _TurnReply(turns=self, client=reply, place=place, arrived=now, sender=reply.sender)
        line = self._lines.setdefault(place.sequence_id, {})
        turn.is_in_order = keeps_order and next(reversed(line), turn).is_in_order
        line[turn] = None
        reply.on_cancel, turn.on_started = partial(self._abandon, turn), partial(self._let_next_in, turn)
        if not turn.is_in_order and len(line) > 1:
            waiter = _Waiter(turn=turn, request=request, start=start, read_key=read_key)
            waiter.level, waiter.arrived, waiter.deadline = waiting.level, waiting.arrived, waiting.deadline
            waiter.size_bytes, waiter.sender, waiter.tenant = waiting.size_bytes, waiting.sender, waiting.tenant
            self._wait(waiter)
            return
        try:
            start(turn)
        except BaseException as error:
            self._leave(turn)
            reply.on_cancel = None
            if isinstance(error, ShoalError):  # It may have filled the first gap, and must have that place again.
                self.gaps.add(place, self._behind(place, Failure.of(error)), is_first=True)
            raise

    def missed(self, request: Request, version: str, stream: Hashable, failure: Failure) -> None:
        """Notes a step of a stream that was refused before it had a turn."""
        self.gaps.add(place := self.gaps.place_of(request, version, stream), self._behind(place, failure))

    def hold(self, turn: _TurnReply) -> Callable[[], object]:
        """Gives a cancelled step its turn back, so that no later one overtakes it. Returns what ends that."""

        def release() -> None:
            turn.lingering -= 1
            if not turn.lingering:
                self._leave(turn)

        if not turn.done:  # Only a part of it was cancelled.
            return lambda: None
        if not turn.let_next_in:
            sequence_id = turn.place.sequence_id
            self._lines[sequence_id] = {turn: None} | self._lines.get(sequence_id, {})
            self._due = [other for other in self._due if other.place.sequence_id != sequence_id]
            turn.on_started = partial(self._let_next_in, turn)
        turn.lingering += 1
        return release

    def advance(self, now: float) -> float:
        for waiter, failure in self._queue.timed_out(now):
            waiter.turn.send(failure)
        due, self._due = self._due, []
        for turn in due:
            if turn.waiter and not turn.waiter.readings and (waiter_due := self._stop_waiting(turn)):
                if waiter_due.expires != math.inf:
                    waiter_due.request.timeout_us = max(int((waiter_due.expires - now) * 1e6), 1)
                try:
                    waiter_due.start(turn)
                except ShoalError as error:
                    turn.send(Failure.of(error))
        if now >= self._next_reading:
            self._next_reading = math.inf
            for waiter in [turn.waiter for line in self._lines.values() for turn in line if turn.waiter]:
                self._read_key(waiter, now)
        return min(self._queue.next_timeout(), self._next_reading)

    def close(self, failure: Failure) -> None:
        for turn in [turn for line in self._lines.values() for turn in reversed(line) if turn.waiter]:
            turn.send(failure)

    def end(self, turn: _TurnReply, result: Result | None) -> None:
        """Passes on a step's final result, which is None if it was cancelled."""
        if isinstance(result, Response) or (result and (result.applied is Applied.YES or result.voids)):
            self._leave(turn)
            self._note_applied(turn.place)
            turn.client.send(result)
            return
        if result == OTHER_PAYLOAD:
            turn.place = turn.place._replace(is_taken=True)
        refusal = self._behind(turn.place, result)
        is_given_up = turn.deserted or (result and result.code is Code.DEADLINE_EXCEEDED)
        if is_given_up and turn.place.stream is None and turn.place.identity is not None:
            # Its client may have had the answer elsewhere, and then need only send the next step again.
            refusal = Failure(Code.UNAVAILABLE, refusal.message)
        if result is None:  # A step that has let the next one in goes on without its reader.
            self._close(turn)
        followers = self._withdraw_followers(turn, refusal)
        if result and result.applied is Applied.NO and result.is_fault and result.code not in NOT_RUN:
            turn.client.send(msgspec.structs.replace(result, message=f"{result.message}; the step was not applied"))
        elif result:
            turn.client.send(result)
        if result is None and turn.place.identity is None:  # Triton cancels the steps that wait behind a cancelled one.
            refusal = Failure(Code.CANCELLED, refusal.message)
        for follower in followers:
            follower.client.send(Failure.unknown(refusal.message) if turn.let_next_in else refusal)

    def _wait(self, waiter: _Waiter) -> None:
        if full := self._queue.refusal(waiter.level, waiter.size_bytes):
            waiter.turn.send(full)
            return
        waiter.turn.waiter = waiter
        self._queue.put(waiter, waiter.request.timeout_us / 1e6, Phase.HELD)
        self._read_key(waiter, waiter.arrived)
        self._wake()

    def _read_key(self, waiter: _Waiter, now: float) -> None:
        if waiter.read_key:
            waiter.readings += 1
            waiter.read_key(partial(self._key_read, waiter))
            self._next_reading = min(self._next_reading, now + self.vigil.limit_s / 2)

    def _key_read(self, waiter: _Waiter, failure: Failure | None) -> None:
        turn = waiter.turn
        waiter.readings -= 1
        if turn.waiter and failure:
            turn.send(failure)
        elif turn.waiter and next(iter(self._lines[turn.place.sequence_id])) is turn:
            self._due.append(turn)
            self._wake()

    def _abandon(self, turn: _TurnReply) -> None:
        """A call that its client gave up may have been repeated elsewhere, so its next steps are not refused for it."""
        is_call = turn.place.stream is None
        if is_call and turn.place.identity is not None and any(not other.deserted for other in self._followers(turn)):
            turn.deserted = True
            return
        self.end(turn, None)
        turn.cancel()
        if is_call:
            for other in list(self._lines.get(turn.place.sequence_id, ())):
                if other.deserted and not other.done and other.sender == turn.sender:
                    self._abandon(other)
                    break

    def _followers(self, turn: _TurnReply) -> Iterator[_TurnReply]:
        """Yields the later steps of its stream, or for a call of its own the later calls of its connection."""
        sequence_id = turn.place.sequence_id
        earlier = self._open.get(sequence_id, ()) if turn.let_next_in else ()
        steps = itertools.chain(earlier, self._lines.get(sequence_id, ()))
        behind = itertools.dropwhile(lambda other: other is not turn, steps)
        return (other for other in behind if other is not turn and turn.sender and other.way == turn.way)

    def _note_applied(self, place: Place) -> None:
        self.gaps.note_applied(place)
        if place.is_keyed:
            for other in itertools.islice(self._lines.get(place.sequence_id, ()), _NEARBY_STEPS):
                other.was_applied |= other.place.identity == place.identity

    def _withdraw_followers(self, turn: _TurnReply, refusal: Failure) -> list[_TurnReply]:
        """Returns the steps that must not run now, and leaves gaps unless a START has come behind them."""
        own, place = list(self._followers(turn)), turn.place
        self._leave(turn)
        is_repeated_next = place.identity is not None and own and own[0].place.identity == place.identity
        if turn.was_applied or is_repeated_next:
            return []
        in_sequence = list(itertools.takewhile(lambda other: not other.place.begins, own))
        followers = [other for other in in_sequence if not (other.place.is_numbered and place.is_counted)]
        for follower in followers:
            self._leave(follower)
            follower.is_withdrawn = True
            follower.cancel()
        if len(in_sequence) == len(own):
            # These steps were let in, so they come before any that have been kept out.
            for missed in (other for other in (*reversed(followers), turn) if not other.was_applied):
                self.gaps.add(missed.place, refusal, is_first=True)
        return followers

    def _behind(self, place: Place, failure: Failure | None) -> Failure:
        """Returns what the steps behind a missing one get."""
        cause = failure.message[:_CAUSE_CHARACTERS] if failure else "it was cancelled"
        if failure and failure.applied is Applied.UNKNOWN:  # Its words must not be taken for this step's.
            cause = "its outcome is unknown"
        what = f"inference request for sequence {place.sequence_id!r} to model {self._model!r}"
        if place.identity is None:
            remedy = "must specify the START flag on the first request of the sequence"
            return Failure(Code.INVALID_ARGUMENT, f"{what} {remedy} (one of its steps was refused: {cause})")
        return Failure(Code.FAILED_PRECONDITION, f"{what} follows a step that must be sent again first ({cause})")

    def _let_next_in(self, turn: _TurnReply) -> None:
        self._leave(turn)
        turn.let_next_in = True
        if turn.place.stream is not None and not turn.done:
            self._open.setdefault(turn.place.sequence_id, {})[turn] = None

    def _close(self, turn: _TurnReply) -> None:
        if turn.let_next_in and turn in (steps := self._open.get(turn.place.sequence_id, {})):
            del steps[turn]
            if not steps:
                del self._open[turn.place.sequence_id]

    def _leave(self, turn: _TurnReply) -> None:
        self._stop_waiting(turn)
        self._close(turn)
        turn.on_started = None
        if turn in (line := self._lines.get(turn.place.sequence_id, {})):
            del line[turn]
            if not line:
                del self._lines[turn.place.sequence_id]
            elif (first := next(iter(line))).waiter:
                self._due.append(first)
                self._wake()

    def _stop_waiting(self, turn: _TurnReply) -> _Waiter | None:
        waiter, turn.waiter = turn.waiter, None
        if waiter:
            self._queue.move(waiter, Phase.DONE)
        return waiter
