"""Keeps a release from leading a step past the state that its sequence has.

A request with a correlation ID is checked before a stateless revision serves it. It is refused if its sequence began on
a stateful revision, or if its pipeline now leads to other sequences than its START did, as the journal has noted.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import msgspec

from shoal_cluster.core.errors import Applied, Code
from shoal_cluster.core.reply import CallbackReply, Reply
from shoal_cluster.core.request import Failure, Request, Result
from shoal_cluster.sequences import answers, progress
from shoal_cluster.sequences.journal import SUPERSEDED, End, Found, Holder, Lookup, Note, Row, latest_of
from shoal_cluster.sequences.journal_client import JournalClient
from shoal_cluster.sequences.stored import encode

_PREFIX = b"\xc1"  # No msgpack starts with it, so this note's name is no correlation ID's.
_MAX_WAYS = 16
_OTHER_MEMBERS = Failure(
    Code.INVALID_ARGUMENT,
    "the pipeline's stateful models have changed since this sequence began, so the step must specify the START flag",
    needs_start=True,
)
_STATEFUL_ELSEWHERE = Failure(
    Code.FAILED_PRECONDITION,
    "the sequence runs on a stateful revision that is not loaded on this server, or that the step's tensors do not "
    "fit; load that revision, correct the step, or start again",
)


class Reach(enum.IntEnum):
    """Says whether a model leads to a sequence. An ensemble has the highest of its members'."""

    NONE = 0
    POSSIBLE = 1
    """It can call other models."""
    UNKNOWN = 2
    """It is not loaded, or only its replaced revisions are stateful."""
    CERTAIN = 3


class Way(msgspec.Struct, array_like=True, frozen=True):
    """What decides the sequences that a step reaches, besides its correlation ID. The journal stores it."""

    pin: int
    """The version that the step names, or 0."""
    version: int
    """The version that serves it."""
    members: dict[str, Reach]
    """The models of its steps that may lead to sequences. A nested ensemble checks its own."""

    def leads_elsewhere_than(self, start: "Way") -> bool:
        """A new member that can only call others is no change, as a sequence would refuse it without a START."""
        for name in start.members.keys() | self.members.keys():
            before, after = start.members.get(name, Reach.NONE), self.members.get(name, Reach.NONE)
            if Reach.UNKNOWN not in (before, after) and (after < before or before < after == Reach.CERTAIN):
                return True
        return False

    def start_among(self, starts: "list[Way]") -> "Way | None":
        """Returns the way of the START that named the same version, or else of the latest that could be its own."""
        own = [way for way in starts if way.pin == self.pin] or [way for way in starts if self.pin in (0, way.version)]
        return own[-1] if own else None

    def row_among(self, rows: list[Row]) -> Row | None:
        """Returns the row that its sequence has had on a stateful revision, unless a START has superseded that."""
        row = latest_of([row for row in rows if self.pin in (0, row.pin, Holder.parse(row.holder).version)], self.pin)
        return None if row.reason == SUPERSEDED or not row.position else row


_decode = msgspec.msgpack.Decoder(list[Way]).decode


@dataclass(eq=False)
class WayCheck:
    """Holds one request until the journal has shown that it may run, or has noted its START."""

    journal: JournalClient
    model: str
    scope: bytes
    request: Request
    way: Way
    is_counted: bool
    """Whether a `Progress` will count it."""
    reply: Reply
    run: Callable[[Reply], None]
    finished: "Callable[[WayCheck], object]"
    _has_replaced: bool = False
    """Whether it has taken the ID from a sequence that went another way."""

    def start(self) -> None:
        request, found = self.request, []
        key = answers.key_of(request.request_id, request.key_origin) if request.is_repeatable else b""
        self.journal.call(Lookup(self.scope, key, touch=False, note=True), lambda result, now: found.append(result))
        self.journal.call(Lookup(_PREFIX + self.scope, touch=False, note=True), partial(self._found, found))

    def close(self, failure: Failure | None) -> None:
        self.finished(self)
        if failure:
            self._answer(failure)
        elif not self.reply.done:
            self.run(self._stand_in() if self._has_replaced else self.reply)

    def _found(self, first: list[Found], noted: Found | Failure, now: float) -> None:
        if isinstance(noted, Failure):
            self.close(noted)
            return
        found, request, way = first[0], self.request, self.way
        if self.reply.done or (found.receipt and found.receipt.applied):  # A repeat gets its first answer.
            self.close(None)
            return
        starts = _decode(noted.note) if noted.note else []
        start, row = way.start_among(starts), way.row_among(found.rows)
        is_astray = bool(row or (start and way.leads_elsewhere_than(start)))
        if is_astray and not request.start:
            self.close(self._refusal(row))
            return
        self._has_replaced |= is_astray
        changes: list[End | Note] = []
        if row:
            own = next((other for other in found.rows if other.pin == way.pin), Row(way.pin))
            changes.append(End(self.scope, own.pin, own.token, own.position, SUPERSEDED))
        if self._is_worth_noting(starts, start):
            starts = [*(other for other in starts if other.pin != way.pin), way][-_MAX_WAYS:]
            changes.append(Note(_PREFIX + self.scope, noted.note, encode(starts)))
        count = None
        if is_astray or not self.is_counted:
            count = progress.note_of_uncounted(request, self.scope, way.pin, found)
        self._apply([*changes, count] if count else changes, None if self._has_replaced else count)

    def _refusal(self, row: Row | None) -> Failure:
        if not row:
            return _OTHER_MEMBERS
        return (
            answers.no_sequence(self.model, self.request.sequence_id, row.reason) if row.reason else _STATEFUL_ELSEWHERE
        )

    def _is_worth_noting(self, starts: list[Way], start: Way | None) -> bool:
        members = self.way.members
        if not self.request.start:  # Its START may have gone straight to a member.
            return not start and Reach.CERTAIN in members.values()
        return starts[-1] != self.way if starts else bool(members and not self.request.end)

    def _apply(self, changes: list[End | Note], count: Note | None) -> None:
        """`count` is the change that is taken back if the request is not applied."""
        results: list[Failure | bool] = []

        def applied(result: Failure | bool, now: float) -> None:
            results.append(result)
            if len(results) < len(changes):
                return
            if False in results:  # Another request has come between.
                self.start()
                return
            if count and self.reply.done:
                self.journal.call(count.undone())
            elif count:
                self.reply.on_final = partial(self._undo_if_refused, count, self.reply.on_final)
            self.close(result if isinstance(result, Failure) else None)

        for change in changes:
            self.journal.call(change, applied)
        if not changes:
            self.close(None)

    def _undo_if_refused(self, count: Note, then: Callable[[Result], object] | None, result: Result) -> None:
        if isinstance(result, Failure) and result.applied is Applied.NO:
            self.journal.call(count.undone())
        if then:
            then(result)

    def _stand_in(self) -> Reply:
        reply = self.reply
        own = CallbackReply(self._answer, sender=reply.sender, outer=reply, on_started=reply.on_started)
        reply.on_cancel = own.cancel
        return own

    def _answer(self, result: Result) -> None:
        """A client that was told `no` could go on with the sequence that has been replaced."""
        if self._has_replaced and isinstance(result, Failure) and result.applied is Applied.NO:
            result = result.marked(Applied.UNKNOWN)
        self.reply.send(result)
