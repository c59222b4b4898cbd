"""Keeps a release from leading a step past the state that its sequence has.

A request with a correlation ID is checked before a stateless revision serves it. It is refused if its sequence began on
a stateful revision, or if its pipeline now leads to other sequences than its START did. The journal has a note of each
START's way, and each member of an ensemble has notes of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

import msgspec

from shoal_cluster.core.errors import Applied, Code
from shoal_cluster.core.reply import CallbackReply, Reply
from shoal_cluster.core.request import VOID, Failure, KeyOrigin, Request, Response, Result
from shoal_cluster.sequences import answers, progress
from shoal_cluster.sequences.journal import SUPERSEDED, End, Found, Lookup, Note, Row, row_of_step
from shoal_cluster.sequences.journal_client import JournalClient
from shoal_cluster.sequences.keyed import doubt_from
from shoal_cluster.sequences.stored import encode

Leads: TypeAlias = dict[str, bool]
"""Whether each of some models may lead to a sequence."""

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
    members: dict[str, Leads]
    """The models that each output needs, and under "" all of them."""
    identity: bytes = b""
    """The fingerprint of a START whose number is its only key."""
    noted_ms: int = 0
    """When it began, or ended. It also keeps a late END from closing the note of the next START."""
    has_ended: bool = False
    """From then on it binds only the steps that are run again."""

    def leads_elsewhere_than(self, start: "Way") -> bool:
        pairs = ((start.members[output], self.members[output]) for output in start.members.keys() & self.members.keys())
        return any((before | after)[name] for before, after in pairs for name in before.keys() ^ after.keys())

    def start_among(self, starts: "list[Way]") -> "Way | None":
        """Returns the open way whose START named the same version, or else the latest that could be its own."""
        own = (way for way in starts if way.pin == self.pin and not way.has_ended)
        others = (way for way in reversed(starts) if self.pin in (0, way.pin, way.version))
        return next(own, None) or max(others, key=lambda way: way.noted_ms, default=None)

    def is_whole_for(self, outputs: tuple[str, ...]) -> bool:
        """Says whether a request for these outputs reaches every member that may lead to a sequence."""
        needed = {name for output in outputs or ("",) for name in self.members.get(output, self.members[""])}
        return all(name in needed for name, leads in self.members[""].items() if leads)


_decode = msgspec.msgpack.Decoder(list[Way]).decode


def lookup_of(scope: bytes) -> Lookup:
    return Lookup(_PREFIX + scope, touch=False, note=True)


def has_begun(noted: Found, identity: bytes, window_s: float) -> bool:
    """Says whether a stateless revision has lately taken an equal START whose number was its only key."""
    recent = (way for way in _starts_in(noted) if noted.server_ms < way.noted_ms + window_s * 1e3)
    return bool(identity) and any(way.identity == identity and not way.has_ended for way in recent)


def _starts_in(noted: Found) -> list[Way]:
    return _decode(noted.note) if noted.note else []


@dataclass(eq=False)
class WayCheck:
    """Holds one request until the journal has shown that it may run, or has noted its START."""

    journal: JournalClient
    model: str
    scope: bytes
    request: Request
    way: Way
    members_now: Callable[[], dict[str, Leads]]
    is_counted: bool
    """Whether a `Progress` will count it."""
    window_s: float
    reply: Reply
    run: Callable[[Reply], None]
    finished: "Callable[[WayCheck], object]"
    followers: list[Callable[[], None]] = field(default_factory=list)
    """What waits for it to be noted, if it is a START."""
    _has_replaced: bool = False
    """Whether it has taken the ID from a sequence that went another way."""
    _if_ended: list[Note] = field(default_factory=list)
    _if_stepped: list[Note] = field(default_factory=list)
    _if_refused: list[Note] = field(default_factory=list)
    """These three are written before its result is passed on."""
    _if_started: Callable[[], list[Note]] | None = None

    def start(self) -> None:
        request, found = self.request, []
        key = answers.key_of(request.request_id, request.key_origin) if request.is_repeatable else b""
        self.journal.call(Lookup(self.scope, key, touch=False, note=True), lambda result, now: found.append(result))
        self.journal.call(lookup_of(self.scope), partial(self._found, found))

    def close(self, failure: Failure | None) -> None:
        self.finished(self)
        is_watched = self._has_replaced or self._if_ended or self._if_stepped or self._if_refused or self._if_started
        if failure:
            self._answer(failure)
        elif not self.reply.done:
            self.run(self._stand_in() if is_watched else self.reply)
        followers, self.followers = self.followers, []
        for follower in followers:
            follower()

    def _found(self, first: list[Found], noted: Found | Failure, now: float) -> None:
        if isinstance(noted, Failure):
            self.close(noted)
            return
        found, request = first[0], self.request
        stateful_pins = {row.pin for row in found.rows if row.reason != SUPERSEDED}  # Their STARTs have come later.
        starts = [way for way in _starts_in(noted) if way.pin not in stateful_pins]
        has_own_key = request.is_repeatable and request.key_origin is KeyOrigin.CLIENT
        if has_own_key:  # The key may expire before it is read again.
            doubt_from(found, request, now)
        # A client's repeat gets its first answer. A pipeline's may run again, if that has been evicted.
        if self.reply.done or (has_own_key and found.receipt and found.receipt.applied):
            self.close(None)
            return
        is_late_end = request.end and not request.start and (request.is_repeatable or request.number is not None)
        may_be_rerun = request.doubted_since is not None or found.receipt or is_late_end
        start = self.way.start_among([way for way in starts if may_be_rerun or not way.has_ended])
        refusal = self._refusal(found, start)
        if refusal and not request.start:
            self.close(refusal)
        elif refusal and self._may_repeat_a_start(found, noted):  # An earlier attempt has gone the other way.
            self.close(answers.REPLANNED)
        else:
            endings = self._superseding(found.rows)
            if request.barred and (refusal or endings):
                self.close(VOID)
                return
            changes = [*endings, *self._noting(noted, starts, start)]
            if refusal or not self.is_counted:
                changes += progress.notes_of_uncounted(self.request, self.scope, self.way.pin, found)
            if refusal or endings:
                self._has_replaced = True
                self.reply.note_effect()
            self._apply(changes)

    def _may_repeat_a_start(self, found: Found, noted: Found) -> bool:
        row = row_of_step(found.rows, self.way.pin)
        is_recent = row.pin == self.way.pin and row.reason in ("", "lost") and row.age_ms < self.window_s * 1e3
        is_equal = self.way.identity and (is_recent or has_begun(noted, self.way.identity, self.window_s))
        return bool(found.receipt or is_equal)

    def _refusal(self, found: Found, start: Way | None) -> Failure | None:
        """Says why the ID's sequence cannot go on this way, if it cannot."""
        if not (row := row_of_step(found.rows, self.way.pin)).reason:
            return _STATEFUL_ELSEWHERE
        if row.position and row.reason != SUPERSEDED:
            return answers.no_sequence(self.model, self.request.sequence_id, row.reason)
        is_late_repeat = not self.is_counted and progress.has_counted(found.note, self.request.number)
        return _OTHER_MEMBERS if is_late_repeat or (start and self.way.leads_elsewhere_than(start)) else None

    def _superseding(self, rows: list[Row]) -> list[End | Note]:
        """A START leaves a row that is later than the stateful revisions' rows, so that its steps pass those."""
        pin = self.way.pin
        reasons = {row_of_step(rows, each).reason for each in (0, pin)}
        if not (self.request.start and rows) or reasons == {SUPERSEDED}:
            return []
        own = next((row for row in rows if row.pin == pin), Row(pin))
        return [End(self.scope, pin, own.token, own.position, SUPERSEDED)]

    def _noting(self, noted: Found, starts: list[Way], start: Way | None) -> list[Note]:
        """Returns the change that a START makes. Those of other steps wait for their results."""
        request, way = self.request, msgspec.structs.replace(self.way, noted_ms=noted.server_ms)

        def note(new: Way) -> list[Note]:
            if start and not request.start:
                ways = [new if other is start else other for other in starts]
            else:
                ways = [*(other for other in starts if other.pin != new.pin and other.version != new.version), new]
            return [Note(_PREFIX + self.scope, noted.note, encode(ways[-_MAX_WAYS:]))]

        if request.start and not request.end:
            if start and way.identity and way.identity == start.identity and not way.leads_elsewhere_than(start):
                way = msgspec.structs.replace(way, members=start.members)  # It may get the first one's answer.
            (first,) = note(way)
            self._if_started = lambda: [Note(first.scope, first.data, new.data) for new in note(self._risen(way))]
            return [first]
        # A request that is a whole sequence leaves no note of its own, as a generator makes an ID for each.
        is_closing = request.end and way.is_whole_for(request.outputs)
        if is_closing and (start or (not request.start and any(way.members[""].values()))):
            self._if_ended = note(
                msgspec.structs.replace(way if request.start else start or way, noted_ms=way.noted_ms, has_ended=True)
            )
        elif not (start or request.start) and any(
            way.members[""].values()
        ):  # Its START may have gone straight to a member.
            self._if_stepped = note(way)
        return []

    def _risen(self, way: Way) -> Way:
        """A member may have become stateful while the START was on its way to it."""
        now = self.members_now()[""]
        members = {
            output: {m: was or now.get(m, False) for m, was in leads.items()} for output, leads in way.members.items()
        }
        return msgspec.structs.replace(way, members=members)

    def _apply(self, changes: list[End | Note]) -> None:
        results: list[Failure | bool] = []

        def applied(result: Failure | bool, now: float) -> None:
            results.append(result)
            if len(results) < len(changes):
                return
            if False in results:  # Another request has come between.
                self.start()
                return
            if not self._has_replaced:
                self._if_refused = [change.undone() for change in changes if isinstance(change, Note)]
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
        is_refused = isinstance(result, Failure) and result.applied is Applied.NO
        if is_refused:
            self._write(self._if_refused)
        if result.applied is not Applied.NO:
            self._write(self._if_stepped)
            if result.final and self._if_started:
                self._write([note for note in self._if_started() if note.data != note.expected])
        if result.applied is Applied.YES or (isinstance(result, Response) and result.final):
            self._write(self._if_ended)
        # A client that was told `no`, here or by a calling model, could go on with the replaced sequence.
        if self._has_replaced and isinstance(result, Response):
            result.stepped = True
        elif self._has_replaced and is_refused and isinstance(result, Failure):
            result = result.marked(Applied.UNKNOWN)
        self.reply.send(result)

    def _write(self, notes: list[Note]) -> None:
        while notes:
            self.journal.call(notes.pop())
