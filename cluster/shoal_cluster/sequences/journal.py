"""The journal's interface: the operations that every engine implements, and their results.

A batch of operations concerns one model and is applied as a whole, in order. Each operation may be applied twice.
Times are in milliseconds of the model's own clock, which stands still while no server uses the model. A run that may
have called another model is dated by the server's clock, which runs whenever that of any of its models does. The
keys of such calls expire by that clock too, so that none outlasts its caller's key.
"""

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import msgspec

from shoal_cluster.scheduling.messages import Message

JOURNAL_FORMAT = 2
"""The version of what the engines store. A change needs a migration, and a new fixture in the tests."""
KEY_BYTES = 512
"""What a key counts toward --retry-bytes, besides its answer."""
KEPT_STEPS = 64
"""The keys of this many of an open sequence's latest steps outlast the retry window."""
MAX_TOMBSTONES = 20_000
MAX_NOTES = 200_000
MAX_CALLABLES = 1024
MAX_TICK_MS = 3000
"""A longer pause between two batches counts as downtime."""
MAX_BATCH_BYTES = 500 * 2**20
"""The most that the records and answers of one batch may have. Redis takes no argument above 512 MiB."""
SUPERSEDED = "superseded"
"""The reason of a row whose ID has had a START on a stateless revision, from which its age counts."""
TOO_LARGE = b"\xc1"
"""It stands for a record or an answer that was left out of its batch. No msgpack starts with this byte."""


class Holder(NamedTuple):
    """Says where a sequence runs. A session that has run no step has no instance."""

    deployment: str
    revision: str
    """The digest of the revision's content, which is the same on every cluster."""
    version: int
    instance: str = ""
    tenant: str = ""

    @classmethod
    def parse(cls, text: str) -> "Holder":
        deployment, revision, version, instance = text.split("/", 3) if text else ("", "", "0", "")
        version, _, tenant = version.partition("@")
        return cls(deployment, revision, int(version), instance, tenant)

    def __str__(self) -> str:
        tenant = self.tenant and f"@{self.tenant}"
        return f"{self.deployment}/{self.revision}/{self.version}{tenant}/{self.instance}"


class Row(msgspec.Struct, array_like=True, gc=False):
    """An open sequence or session, or the tombstone of one that has ended."""

    pin: int
    """The version that its START named, or 0. One correlation ID can have a sequence for each."""
    token: str = ""
    holder: str = ""
    position: int = 0
    """It rises with each write, and starts above any position that an earlier row of this name had."""
    started: bool = False
    recoverable: bool = True
    reason: str = "unknown"
    """Why it ended. It is empty while the sequence is open."""
    remaining_ms: int = 0
    steps: int = 0
    """The ordinal of its latest step. Like the position, it never falls, even from one sequence to the next."""
    start: int = 0
    """The ordinal of its START, or 0. A tombstone keeps it."""
    number: int = 0
    """The `sequence_step` of its latest step."""
    strikes: int = 0
    """How many replays have begun since one last finished."""
    calling_ms: int | None = None
    """How long ago, by the server's clock, a step that has not been committed first called another sequence."""
    calling_key: bytes = b""
    calling_fingerprint: bytes = b""
    start_position: int = 0
    """The position at which it was opened, or last had a START."""
    age_ms: int = 0
    """How long ago that was, by the wall's clock. No two rows of a scope have the same, unless both are migrated."""
    ended_ms: int = 0
    """How long ago it ended, by the same clock."""


def row_of_step(rows: list[Row], pin: int) -> Row:
    """Returns the row of a step that is no START: its pin's, unless another has begun since that one ended."""
    own = next((row for row in rows if row.pin == pin), None)
    others = [row for row in rows if row is not own and pin in (0, Holder.parse(row.holder).version)]
    latest = min(others, key=lambda row: (row.age_ms, -row.start_position), default=None)
    if not own or not latest:
        return own or latest or Row(pin)
    return latest if own.reason and latest.age_ms <= min(own.ended_ms, own.age_ms) else own


class Receipt(msgspec.Struct, array_like=True, tag=40, gc=False):
    """What the journal holds under a key."""

    fingerprint: bytes
    applied: bool
    answer: bytes
    """It is empty if the answer was evicted."""
    leased: bool = False
    """Whether a router is still running the request."""
    step: int = 0
    """The ordinal of the step that wrote it. For a `Keep`, it is the server's time at the key's first lease."""


class Lookup(Message, tag=41):
    """Reads the rows of a correlation ID or a session, and a key's receipt. Its result is `Found`."""

    scope: bytes
    key: bytes = b""
    touch: bool = True
    """Whether open rows start their time to live again."""
    pin: int = 0
    position: int = 0
    """The position that the row with this pin is known to have reached. A row that is behind it is lost."""
    callable: int = 0
    note: bool = False
    """Whether to read the scope's note too."""


class Found(Message, tag=42):
    """The result of a `Lookup`."""

    rows: list[Row]
    receipt: Receipt | None
    callable: bytes
    note: bytes = b""
    now_ms: int = 0
    server_ms: int = 0
    generation: int = 0
    """It changes whenever the store may have lost writes, which a SQLite file does not."""
    may_lack_keys: bool = False
    """Whether that happened within the retry window, so that a repeat may seem new."""


class Claim(Message, tag=43):
    """Takes a row whose token is `expected`. Its result is `Claimed`, or False."""

    scope: bytes
    pin: int
    expected: str
    position: int
    fresh: bool
    """Whether it opens a new sequence where none is open, rather than taking over an open one.

    After an `End` or a call the ordinals go on, so that a repeated START derives the same keys for its calls.
    """
    token: str
    holder: str
    ttl_ms: int
    """The row expires when it has been neither touched nor written for this long."""
    max_sessions: int = 0
    """It is set for a new session, which is refused if the model has this many."""
    generation: int = -1
    """If it is given, it must be the present one. A delayed START could otherwise reopen a row that was lost whole."""
    stays_calling: bool = False
    """Whether a fresh row takes over the `calling` fields of its tombstone."""


class Claimed(Message, tag=44):
    """All that a new owner needs in order to recover a sequence."""

    row: Row
    records: list[bytes]
    keys: list[bytes]


class Write(Message, tag=45):
    """Commits to an open row that still has this token and position. Its result says whether it did.

    It never fails for lack of room for its record. Logs are then dropped, the largest first, and its own may be one.
    A row whose log was dropped takes no record and is not recoverable, until a write with `truncate` fits.
    """

    scope: bytes
    pin: int
    token: str
    position: int
    recoverable: bool
    is_step: bool = False
    starts: bool = False
    truncate: bool = False
    """Whether the earlier records are deleted."""
    record: bytes = b""
    key: bytes = b""
    fingerprint: bytes = b""
    answer: bytes = b""
    counted: bool = False
    """Whether the key counts toward the limit on keys."""
    reason: str = ""
    """If it is given, the sequence ends."""
    number: int = 0
    """A step's write sets the row's `number` to it."""
    strikes: int = 0
    """Every write sets the row's `strikes` to it."""
    calls: bool = False
    """Whether the row is `calling` under this key from now on, unless it is already. A step's write stops that."""
    kept: bool = True
    """Whether the key outlasts the retry window while it is among the latest `KEPT_STEPS`."""


class End(Message, tag=46):
    """Ends a row that still has this token and position, or leaves a tombstone. Its result says whether it did.

    It raises the position, as a write does.
    """

    scope: bytes
    pin: int
    token: str
    position: int
    reason: str


class Keep(Message, tag=47):
    """Leases, renews, settles or releases the key of a stateless request.

    Its result is True, or the `Receipt` that stands in its way, or False if there is no room for a new key. A key whose
    lease has run out stays for the retry window, because its request may have called a sequence.
    """

    scope: bytes
    key: bytes
    fingerprint: bytes
    holder: str
    answer: bytes
    """An answer is accepted even under another's lease, and the first one stands."""
    lease_ms: int
    """While the lease lasts, its holder may replace the answer."""
    needs_lease: bool = False
    """Whether it changes nothing once another has had the key. That always holds for a release."""
    leased_ms: int = 0
    """When its run's key was first leased. If that key has expired since, it changes nothing."""


class SetCallable(Message, tag=48):
    """Stores a callable of an open session, or deletes it if `data` is empty. Its result says whether it could."""

    scope: bytes
    handle: int
    data: bytes


class Note(Message, tag=53):
    """Replaces a scope's note if that is still `expected`. Its result says whether the note now is `data`.

    An absent note is empty. Notes do not expire, but beyond MAX_NOTES the least recently written are deleted. One
    whose scope has a key stays, because it keeps a later sequence from deriving that key again.
    """

    scope: bytes
    expected: bytes
    data: bytes

    def undone(self) -> "Note":
        return Note(self.scope, self.data, self.expected)


class Census(Message, tag=49):
    """Counts the open rows of each holder. Its result is a `Population`."""

    unload: str = ""
    """The open rows of this deployment are ended first."""


class Population(Message, tag=50):
    """The result of a `Census`."""

    rows: dict[str, int]
    has_keys: bool


Operation: TypeAlias = Lookup | Claim | Write | End | Keep | SetCallable | Note | Census
Result: TypeAlias = Found | Claimed | Receipt | Population | bool


class Batch(Message, tag=51):
    """Operations on one model's part of the journal, with the limits that apply to it."""

    model: str
    number: int
    window_ms: int
    max_bytes: int
    operations: list[Operation]


class Results(Message, tag=52):
    """The journal's answer to a `Batch`."""

    model: str
    number: int
    results: list[Result]
    full: bool = False
    """Whether the model has no room for another key."""
    error: str = ""
    """If it is set, there are no results."""
    crowded: bool = False
    """Whether the journal is nearly full, so that no sequence or session should open."""


def payload_bytes(batch: Batch) -> int:
    """Returns the size of a batch's records and answers."""
    return sum(size for size, _, _ in _payloads(batch))


def trimmed(batch: Batch, limit_bytes: int) -> Batch:
    """Returns the batch without its largest records and answers, as far as they exceed the limit."""
    if (excess := payload_bytes(batch) - limit_bytes) <= 0:
        return batch
    operations = list(batch.operations)
    for size, index, field in sorted(_payloads(batch), reverse=True):
        if excess > 0 and size > KEY_BYTES:
            operations[index] = msgspec.structs.replace(operations[index], **{field: TOO_LARGE})
            excess -= size
    return msgspec.structs.replace(batch, operations=operations)


def _payloads(batch: Batch) -> Iterator[tuple[int, int, str]]:
    for index, operation in enumerate(batch.operations):
        if isinstance(operation, Write):
            yield len(operation.record), index, "record"
        if isinstance(operation, (Write, Keep)):
            yield len(operation.answer), index, "answer"
