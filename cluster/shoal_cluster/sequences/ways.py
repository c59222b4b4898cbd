"""Keeps a release from leading a step past the state that its sequence has.

A request with a correlation ID is checked before a stateless revision serves it. It is refused if its sequence began on
a stateful revision, or if its pipeline now leads to other sequences than its START did, as the journal has noted.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import msgspec

from shoal_cluster.core.errors import Applied, Code
from shoal_cluster.core.reply import CallbackReply, Reply
from shoal_cluster.core.request import Failure, Request, Response, Result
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
    needs_start=True,
)


class Way(msgspec.Struct, array_like=True, frozen=True):
    """What decides the sequences that a step reaches, besides its correlation ID. The journal stores it."""

    pin: int
    """The version that the step names, or 0."""
    version: int
    """The version that serves it."""
    members: dict[str, bool]
    """Whether each model of its steps may lead to a sequence. Each of them checks its own changes."""
    is_stateful: bool
    """Whether one of them is known to."""

    def leads_elsewhere_than(self, start: "Way") -> bool:
        both = start.members | self.members
        return any(both[name] for name in start.members.keys() ^ self.members.keys())

    def start_among(self, starts: "list[Way]") -> "Way | None":
        """Returns the way of its START. A step that names no version belongs to its own, or else to the latest."""
        own = next((way for way in starts if way.pin == self.pin), None)
        if own and (self.pin or own.is_stateful):
            return own
        return next((way for way in reversed(starts) if self.pin in (0, way.version)), None)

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
    followers: list[Callable[[], None]] = field(default_factory=list)
    """What waits for it to be noted, if it is a START."""
    _has_replaced: bool = False
    """Whether it has taken the ID from a sequence that went another way."""
    _closing: list[Note] = field(default_factory=list)
    _undoing: list[Note] = field(default_factory=list)
    """These two are written if it is applied, and if it is not."""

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
            self.run(self._stand_in() if self._has_replaced or self._closing or self._undoing else self.reply)
        followers, self.followers = self.followers, []
        for follower in followers:
            follower()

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
        elif is_astray and found.receipt:  # An earlier attempt may yet answer it, and has gone the other way.
            self.close(answers.REPLANNED)
        else:
            self._has_replaced |= is_astray
            changes = [*self._superseding(found.rows, row), *self._noting(noted.note, starts, start)]
            if is_astray or not self.is_counted:
                changes += progress.notes_of_uncounted(request, self.scope, way.pin, found)
            self._apply(changes)

    def _refusal(self, row: Row | None) -> Failure:
        if not row:
            return _OTHER_MEMBERS
        return (
            answers.no_sequence(self.model, self.request.sequence_id, row.reason) if row.reason else _STATEFUL_ELSEWHERE
        )

    def _superseding(self, rows: list[Row], replaced: Row | None) -> list[End | Note]:
        """A START leaves a row that is later than the stateful revisions' rows, so that its steps pass those."""
        pin = self.way.pin
        if not (self.request.start and rows and (replaced or latest_of(rows, pin).reason != SUPERSEDED)):
            return []
        self._has_replaced = True
        own = next((row for row in rows if row.pin == pin), Row(pin))
        return [End(self.scope, pin, own.token, own.position, SUPERSEDED)]

    def _noting(self, note: bytes, starts: list[Way], start: Way | None) -> list[Note]:
        """Returns the change that a START makes. That of an END waits until it has been applied."""
        request, way, scope = self.request, self.way, _PREFIX + self.scope
        others = [other for other in starts if other.pin != (way if request.start else start or way).pin]
        if request.end:
            self._closing = [Note(scope, note, encode(others) if others else b"")] if others != starts else []
            return []
        went_to_member = not start and way.is_stateful
        if (request.start or went_to_member) and starts[-1:] != [way]:
            return [Note(scope, note, encode([*others, way][-_MAX_WAYS:]))]
        return []

    def _apply(self, changes: list[End | Note]) -> None:
        results: list[Failure | bool] = []

        def applied(result: Failure | bool, now: float) -> None:
            results.append(result)
            if len(results) < len(changes):
                return
            if False in results:  # Another request has come between.
                self.start()
                return
            if not self._has_replaced:  # A first note stays, as a repeat may have relied on it.
                self._undoing = [change.undone() for change in changes if isinstance(change, Note) and change.expected]
            self.close(result if isinstance(result, Failure) else None)

        for change in changes:
            self.journal.call(change, applied)
        if not changes:
            self.close(None)

    def _stand_in(self) -> Reply:
        reply = self.reply
        own = CallbackReply(self._answer, sender=reply.sender, outer=reply, on_started=reply.on_started)
        reply.on_cancel = own.cancel
        return own

    def _answer(self, result: Result) -> None:
        if isinstance(result, Failure):
            notes = {Applied.YES: self._closing, Applied.NO: self._undoing}.get(result.applied, [])
        else:
            notes = self._closing if result.final else []
        for note in notes:
            self.journal.call(note)
        # A client that was told `no`, here or by a pipeline around it, could go on with the replaced sequence.
        if self._has_replaced and isinstance(result, Response):
            result.stepped = True
        elif self._has_replaced and isinstance(result, Failure) and result.applied is Applied.NO:
            result = result.marked(Applied.UNKNOWN)
        self.reply.send(result)
