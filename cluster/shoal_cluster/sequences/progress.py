"""Numbers the steps that enter through a stateless model, such as an ensemble, whose sequence has no owner.

The journal keeps a note of how far each correlation ID has come, which is written together with each step's answer.
A step holds the correlation ID's turn, which is a lease, from before it reads the note until it has written it.
"""

import msgspec

from shoal_cluster.core.errors import Applied, Code
from shoal_cluster.core.request import Failure, KeyOrigin, Request
from shoal_cluster.sequences import answers
from shoal_cluster.sequences.answers import STEP_KEY
from shoal_cluster.sequences.journal import Found, Keep, Note
from shoal_cluster.sequences.stored import encode

_UNCOUNTED = -1
_NOT_BEGUN = Failure(Code.OUT_OF_RANGE, "no sequence with numbered steps is open under this ID; send its START first")
_OTHER_PIN = Failure(Code.OUT_OF_RANGE, "a numbered step of a pipeline must name the same version as the latest START")
_OWED = Failure(Code.FAILED_PRECONDITION, "an earlier step was applied in part; send it again first, or a START")
_BEGUN = Failure(Code.ALREADY_EXISTS, "this request_id began the sequence that is open; a new one needs a new key")
_USED = Failure.unknown("its key has expired and may be another sequence's by now, so its outcome cannot be checked")


class Reached(msgspec.Struct, array_like=True):
    """The note of one correlation ID. The journal stores it, so a new field goes at the end and has a default."""

    epoch: bytes
    """It tells the sequence apart from others under the same ID, which use the same numbers."""
    start: bytes
    """What a repeat of its START has in common with it."""
    began_ms: int
    """When its START was first leased. This and `next_ms` are on the server's clock."""
    number: int
    ended: bool
    key: bytes = b""
    """A digest of its latest step's key and fingerprint, which may outlast the step's receipt."""
    owed: bytes = b""
    """That digest of a step which some of the pipeline's sequences may have had, and others not."""
    started_ms: int = 0
    """When its START was answered."""
    next_ms: int = 0
    """When a run of the next number began that may have had effects. It outlasts that step's lease."""
    has_keyless: bool = False
    """Whether a step has taken its key from `epoch`."""
    pin: int = 0
    """The version that its START named. The steps that name another may be another sequence's."""
    attempts: int = 0
    """It rises with each, so that only the latest can withdraw what it has noted."""
    salt: bytes = b""
    """The `salt` of its steps. The first sequence under an ID has none, like all those of format 1."""
    running: bytes = b""
    """The digest of a step without a number that has begun, and has not been counted."""
    overtaken_ms: int = 0
    """When another step last began meanwhile. No step from before then can be completed."""
    ended_ms: int = 0
    """When the latest END began, which may be counted before a START that still streams."""


_decode = msgspec.msgpack.Decoder(Reached).decode


class Progress:
    """One step's place among those of its correlation ID."""

    def __init__(self, request: Request, lease: Keep, window_s: float, pin: int, arrived: float) -> None:
        self._undo: dict[str, object] = {}
        """The fields of the note as they were before its attempt."""
        self._pin = pin
        self.turn = msgspec.structs.replace(lease, key=STEP_KEY, fingerprint=b"")
        self._follows_an_attempt = False
        """Whether it has the next number, at which another attempt has begun."""
        self._request = request
        self._lease = lease
        self._is_keyless = lease.key.startswith(STEP_KEY)
        self._window_ms = window_s * 1e3
        self._arrived = arrived
        self._repeats_start = self._was_overtaken = False
        self.has_passed = False
        """Whether it is a START that has been counted before its result, so that it has replaced a sequence."""
        self._note = b""
        self._reached: Reached | None = None
        self._epoch = self._salt = b""
        self._own_note: bytes | None = None
        """The note as it last wrote it, if no other attempt at its number had begun."""
        self._since: dict[str, object] = {}
        """What other steps have noted of themselves while it ran, which the count of a START must keep."""
        self._offset_ms = 0.0
        """How far the journal's clock is ahead of this process's."""

    def read(self, found: Found, now: float) -> None:
        """Takes the note, and ties the step's calls to its sequence: by a salt, or by a key if it has none."""
        request = self._request
        self._take(found.note)
        self._follows_an_attempt = False
        self._offset_ms = found.now_ms - now * 1e3
        reached = self._reached
        self._epoch, self._salt = (reached.epoch, reached.salt) if reached else (b"", b"")
        cut_short = found.receipt if found.receipt and not (found.receipt.applied or self._is_keyless) else None
        self._was_overtaken = bool(reached and cut_short and self._is_overtaken(reached, cut_short.step))
        is_open = reached and not reached.ended
        arrived_ms = self._arrived * 1e3 + self._offset_ms
        is_repeatable = reached and is_open and self._is_keyless and arrived_ms < reached.started_ms + self._window_ms
        self._repeats_start = bool(reached and is_repeatable and reached.start == self._start)
        if request.start and not self._repeats_start:
            # The members know a late repeat. An END may have closed the sequence although it named another version.
            if not (reached and is_open and not reached.ended_ms and reached.start == self._digest):
                self._salt = self._epoch
            self._epoch = answers.digest_of(self._epoch, self._start)  # A failed attempt changes the rest of the note.
        if self._is_keyless:
            self._lease.key = STEP_KEY + encode((self._epoch, request.number))
            request.request_id, request.key_origin = self._lease.key.hex(), KeyOrigin.DERIVED
        else:
            request.salt = self._salt

    def _take(self, note: bytes) -> None:
        """An attempt can withdraw only from the very note that it has written."""
        if note != self._note:
            self._undo, self._own_note = {}, None
        self._note, self._reached = note, _decode(note) if note else None

    def note_of_attempt(self, found: Found, now: float) -> Note | None:
        """Returns what to write before a step runs, so that a repeat of its number can tell at any time that it has."""
        request, reached = self._request, self._reached
        if self.refusal() or (request.start and self._is_keyless):
            return None
        if request.start or request.number is None or not reached:
            return self._note_of_keyed_attempt(found)
        is_first = not reached.next_ms or self._note == self._own_note
        if not is_first:
            request.doubt(now - (found.server_ms - reached.next_ms) / 1e3)
        note = self._change(
            next_ms=reached.next_ms or found.server_ms,
            has_keyless=reached.has_keyless or self._is_keyless,
            attempts=reached.attempts + 1,
        )
        self._own_note, self._follows_an_attempt = self._note if is_first else None, not is_first
        return note

    def _note_of_keyed_attempt(self, found: Found) -> Note | None:
        """It makes a note if there is none, so that a START without a key finds one, and changes the salt."""
        reached = self._reached = self._reached or Reached(b"", b"", 0, _UNCOUNTED, True, pin=self._pin)
        changes: dict[str, object] = {}
        if not (reached.epoch or self._request.start):  # Only with an epoch does the next keyed START change it.
            changes = {"epoch": answers.digest_of(b""), "pin": self._pin}
        if not (found.receipt and found.receipt.applied):
            self._undo = {"running": reached.running, "overtaken_ms": reached.overtaken_ms}
            changes |= {"running": self._digest, "attempts": reached.attempts + 1}
            if reached.running not in (b"", self._digest):
                changes["overtaken_ms"] = found.server_ms
        return self._change(**changes) if changes else None

    def note_of_passage(self, leased_ms: int, now: float) -> Note | None:
        """Returns what to write before the next step is let in. A START is counted, so that step has its salt."""
        if not self._request.start or self.is_stale(leased_ms) or not (note := self.note(leased_ms, now)):
            return None
        self._undo, self.has_passed = {}, True
        return self._change(**msgspec.structs.asdict(_decode(note.data)) | {"running": self._digest})

    def was_passed(self, found: Found, leased_ms: int) -> bool:
        """Says whether another step has begun since this one did, which has no answer yet."""
        is_open = self._request.number is None and found.note and not (found.receipt and found.receipt.applied)
        return bool(is_open) and self._is_overtaken(_decode(found.note), leased_ms)

    def _is_overtaken(self, reached: Reached, leased_ms: int) -> bool:
        """While it is the step that runs, any overtaking was its own."""
        return leased_ms < reached.overtaken_ms and reached.running != self._digest

    def is_uncounted(self, leased_ms: int) -> bool:
        """Says whether the note lacks this step, although its key, first leased at this time, has an answer."""
        if not self._request.start:
            is_open = self._reached is not None and not self._reached.ended
            return self._follows_an_attempt or (self._request.end and self._request.number is None and is_open)
        return not self._repeats_start and (self._reached is None or leased_ms > self._reached.began_ms)

    def is_stale(self, leased_ms: int) -> bool:
        """Says whether a key that was first leased at this time belongs to an earlier sequence."""
        return self._reached is not None and leased_ms < self._reached.began_ms and not self._is_keyless

    def refusal(self) -> Failure | None:
        """Says why a step that is not a repeat must not run."""
        number, reached = self._request.number, self._reached
        if self._was_overtaken:
            return answers.WAS_OVERTAKEN
        if self._repeats_start:
            return answers.EVICTED
        if self._request.start:
            # Its members may still take it for a repeat, and would then apply those steps again under a new epoch.
            is_late = reached and not reached.ended and reached.has_keyless and reached.start == self._digest
            return _BEGUN if is_late else None
        if reached and not reached.ended and reached.key == self._digest:
            return _USED if number is None else answers.EVICTED
        owed = _OWED if reached and reached.owed not in (b"", self._digest) else None
        if number is None:
            return owed
        if reached is None or reached.ended:
            return _NOT_BEGUN
        return (answers.out_of_turn(number, reached.number) or owed) if reached.pin == self._pin else _OTHER_PIN

    def note(self, leased_ms: int, now: float) -> Note | None:
        """Returns what to write together with the step's answer."""
        request, reached, key = self._request, self._reached, self._digest
        if request.start and reached and (reached.epoch, reached.began_ms) == (self._epoch, leased_ms):
            pass  # Its passage has counted it, and later steps may have been counted since.
        elif request.start:
            number = 1 if request.number is None else request.number
            ended = request.end or bool(request.number is None and reached and reached.ended_ms > leased_ms)
            reached = Reached(self._epoch, self._start if self._is_keyless else key, leased_ms, number, ended, key)
            reached.started_ms = int(now * 1e3 + self._offset_ms)
            reached.pin = self._pin
            reached = msgspec.structs.replace(reached, salt=self._salt, **self._since)
        elif reached and reached.number != _UNCOUNTED and reached.pin == self._pin:
            reached = msgspec.structs.replace(reached, number=reached.number + 1, key=key)
            reached.ended |= request.end
            reached.next_ms = reached.attempts = 0
        if reached and request.end and not request.start:
            reached = msgspec.structs.replace(reached, ended_ms=leased_ms)
        if reached and reached.owed == key:
            reached = msgspec.structs.replace(reached, owed=b"")
        if reached and reached.running == key:
            reached = msgspec.structs.replace(reached, running=b"")
        return Note(self._lease.scope, self._note, encode(reached)) if reached else None

    def _read_again(self, found: Found) -> tuple[Reached | None, Reached | None]:
        """Takes a note that another run has changed meanwhile. Returns what it was, and what it is."""
        before = self._reached
        self._take(found.note)
        after = self._reached
        for name in ("owed", "running", "overtaken_ms") if before and after else ():
            if getattr(before, name) != getattr(after, name):
                self._since[name] = getattr(after, name)
        return before, after

    def is_still_running(self, found: Found) -> bool:
        """Takes a changed note, and says whether this step's failure must be added to it."""
        _, after = self._read_again(found)
        return after is not None and after.running == self._digest

    def is_still_due(self, found: Found, leased_ms: int) -> bool:
        """Takes a changed note, and says whether this step must be added to it."""
        before, after = self._read_again(found)
        if not (before and before.epoch) and after and after.number == _UNCOUNTED and not after.began_ms:
            return self._request.start  # The step behind a START that streams has found no note.
        if self._request.start and after and 0 < after.began_ms < leased_ms:
            return True  # An earlier START that streams has been counted meanwhile.
        if not (before and after and before.epoch == after.epoch):
            return False
        if self._request.start or self._request.number is None:  # An earlier step may have been counted meanwhile.
            return after.key != self._digest
        return (before.number, before.key) == (after.number, after.key)

    def note_of_failure(self, failure: Failure, *, has_effects: bool) -> Note | None:
        """Returns what to write for a step that has no answer."""
        changes = {"owed": self._digest} if failure.applied is Applied.UNKNOWN and has_effects else {}
        if failure.needs_start:  # A member's sequence has ended, so the same START must begin a new one.
            changes["start"] = b""
        return self._change(**changes) if changes else None

    def note_of_withdrawal(self, *, is_key_open: bool) -> Note | None:
        """Returns what to write if the attempt has had no effect. Another may have, or may yet, under an open key."""
        if self._undo:
            return None if is_key_open else self._change(**self._undo)
        return self._change(next_ms=0) if self._own_note else None

    def _change(self, **fields: object) -> Note | None:
        if not self._reached:
            return None
        self._reached = msgspec.structs.replace(self._reached, **fields)
        before, self._note = self._note, encode(self._reached)
        return Note(self._lease.scope, before, self._note)

    @property
    def _start(self) -> bytes:
        return answers.digest_of(self._lease.fingerprint, self._request.number)

    @property
    def _digest(self) -> bytes:
        return answers.digest_of(self._lease.key, self._lease.fingerprint)


def has_counted(note: bytes, number: int | None) -> bool:
    """Says whether the latest sequence under a note's ID has had a step with this number."""
    return bool(note) and number is not None and number <= _decode(note).number


def notes_of_uncounted(request: Request, scope: bytes, pin: int, found: Found) -> list[Note]:
    """Returns what to write before a step that is not counted. Its START or END closes the counted sequence."""
    reached = _decode(found.note) if found.note else None
    if reached and request.start:
        reached = _without_numbers(found.note, reached.epoch, found.server_ms)
        reached.pin = pin
    elif reached and (reached.running or request.end):
        if request.end and pin in (reached.pin, 0):
            reached.ended, reached.ended_ms = True, found.server_ms
        if reached.running:
            reached.running, reached.overtaken_ms = b"", found.server_ms
    else:
        return []
    return [Note(scope, found.note, encode(reached))]


def _without_numbers(earlier_note: bytes, salt: bytes, began_ms: int) -> Reached:
    return Reached(answers.digest_of(earlier_note), b"", began_ms, _UNCOUNTED, True, salt=salt)
