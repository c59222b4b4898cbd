"""Keeps a release from leading a step past the state that its sequence has.

A request with a correlation ID is checked before a stateless revision serves it. It is refused if its sequence began on
a stateful revision, or if its pipeline now leads to other sequences than its START did.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from shoal_cluster.core.errors import Applied, Code
from shoal_cluster.core.reply import CallbackReply, Reply
from shoal_cluster.core.request import VOID, Failure, Request, Response, Result
from shoal_cluster.sequences import answers, progress
from shoal_cluster.sequences.journal import SUPERSEDED, End, Found, Lookup, Note, Row, row_of_step
from shoal_cluster.sequences.journal_client import JournalClient
from shoal_cluster.sequences.keyed import doubt_from
from shoal_cluster.sequences.ways import Leads, Way, Ways, lookup_of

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
    _ways: Ways = field(init=False)
    _has_replaced: bool = False
    """Whether it has taken the ID from a sequence that went another way."""
    _first_note: Note | None = None
    """The note of its way, if it is a START."""
    _if_ended: list[Note] = field(default_factory=list)
    _if_stepped: list[Note] = field(default_factory=list)
    _if_refused: list[Note] = field(default_factory=list)
    """These three are written before its result is passed on."""

    def start(self) -> None:
        request, found = self.request, []
        key = answers.key_of(request.request_id, request.key_origin) if request.is_repeatable else b""
        self.journal.call(Lookup(self.scope, key, touch=False, note=True), lambda result, now: found.append(result))
        self.journal.call(lookup_of(self.scope), partial(self._found, found))

    def close(self, failure: Failure | None) -> None:
        self.finished(self)
        is_watched = self._has_replaced or self._if_ended or self._if_stepped or self._if_refused or self._first_note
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
        if request.has_client_key:  # The key may expire before it is read again.
            doubt_from(found, request, now)
        # A client's repeat gets its first answer. A pipeline's may run again, if that has been evicted.
        if self.reply.done or (request.has_client_key and found.receipt and found.receipt.applied):
            self.close(None)
            return
        self._ways = Ways.read(self.scope, noted, found.rows)
        is_late_end = request.end and not request.start and (request.is_repeatable or request.number is not None)
        may_be_rerun = bool(request.doubted_since is not None or found.receipt or is_late_end)
        start = self._ways.start_of(self.way, may_be_rerun=may_be_rerun)
        refusal = self._refusal(found, start)
        endings = self._superseding(found.rows)
        if refusal and not request.start:
            self.close(refusal)
        elif refusal and self._may_repeat_a_start(found):  # An earlier attempt has gone the other way.
            self.close(answers.REPLANNED)
        elif request.barred and (refusal or endings):
            self.close(VOID)
        else:
            changes = [*endings, *self._noting(start)]
            if refusal or not self.is_counted:
                changes += progress.notes_of_uncounted(request, self.scope, self.way.pin, found)
            if refusal or endings:
                self._has_replaced = True
                self.reply.note_effect()
            self._apply(changes)

    def _may_repeat_a_start(self, found: Found) -> bool:
        row = row_of_step(found.rows, self.way.pin)
        is_recent = row.pin == self.way.pin and row.reason in ("", "lost") and row.age_ms < self.window_s * 1e3
        is_equal = self.way.identity and (is_recent or self._ways.has_begun(self.way.identity, self.window_s))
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

    def _noting(self, start: Way | None) -> list[Note]:
        """Returns the change that a START makes. Those of other steps wait for their results."""
        request, way, ways = self.request, self.way, self._ways
        if request.start and not request.end:
            if start and way.identity and way.identity == start.identity and not way.leads_elsewhere_than(start):
                self.way = replace(way, members=start.members)  # It may get the first one's answer.
            self._first_note = ways.adding(self.way)
            return [self._first_note]
        is_closing = request.end and way.is_whole_for(request.outputs)
        if start and is_closing:
            self._if_ended = [ways.adding(replace(way, has_ended=True)) if request.start else ways.ending(start)]
        elif start and way.may_step:
            self.journal.call(ways.renewal())
        elif not (start or request.start) and way.may_step:  # Its START may have gone straight to a member.
            self._if_stepped = [ways.adding(replace(way, has_ended=is_closing))]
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
            if result.final and (first := self._first_note):
                risen = self._ways.adding(self.way.risen_to(self.members_now()))
                if risen != first:
                    self.journal.call(replace(risen, expected=first.data))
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
