"""The records of one model that must survive a crash."""

import enum
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import msgspec

from shoal_cluster.core.request import SequenceId

_RECORD_BYTES = 100


class _Record(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The base of the ledger's records, which are immutable and are replaced as a whole."""


class SequenceRecord(_Record, frozen=True, tag=0):
    """An open sequence as of its latest committed step."""

    sequence_id: SequenceId
    session: str
    revision: str
    instance: str
    slot: int
    steps: int
    state: bytes | None
    """The saved state, or None if only the instance has it."""
    replicated: bool


class Receipt(_Record, frozen=True, tag=1):
    """The record that a key has been applied, with the answer that a retry gets."""

    fingerprint: bytes
    answer: bytes | None
    """The encoded answer, or None once it has been evicted."""


class Tombstone(_Record, frozen=True, tag=2):
    """The reason why a sequence or a session ended."""

    reason: str


class SessionRecord(_Record, frozen=True, tag=3):
    """An open session, with the revision that it is bound to."""

    revision: str


class CallableRecord(_Record, frozen=True, tag=4):
    """A session's callable, with the names of its feeds and fetches."""

    session: str
    handle: int
    feed: tuple[str, ...]
    fetch: tuple[str, ...]


class Table(enum.IntEnum):
    """Names one of the ledger's tables in a change."""

    SEQUENCES = 0
    RECEIPTS = 1
    TOMBSTONES = 2
    SESSIONS = 3
    CALLABLES = 4


Change: TypeAlias = tuple[Table, bytes, SequenceRecord | Receipt | Tombstone | SessionRecord | CallableRecord | None]

EVERYTHING = b""
"""The key of the tombstone that covers every sequence and session of an earlier ledger that lost both its copies."""


class Ledger:
    """One model's tables of records, and the changes that have not yet been sent to the backup."""

    def __init__(self) -> None:
        self.sequences: dict[bytes, SequenceRecord] = {}
        self.receipts: dict[bytes, Receipt] = {}
        self.tombstones: dict[bytes, Tombstone] = {}
        self.sessions: dict[bytes, SessionRecord] = {}
        self.callables: dict[bytes, CallableRecord] = {}
        self._tables: list[dict[bytes, Any]] = [
            self.sequences,
            self.receipts,
            self.tombstones,
            self.sessions,
            self.callables,
        ]
        self.unsent: list[Change] = []

    def write(self, change: Change, *, replicate: bool = True) -> None:
        table, key, record = change
        if record is None:
            self._tables[table].pop(key, None)
        else:
            self._tables[table][key] = record
        if replicate:
            self.unsent.append(change)

    def apply(self, changes: Iterable[Change]) -> None:
        for change in changes:
            self.write(change, replicate=False)

    def snapshot(self, chunk_bytes: int) -> Iterator[list[Change]]:
        """Yields every record in chunks of about `chunk_bytes`. There is always at least one chunk."""
        chunk: list[Change] = []
        size = 0
        for table in Table:
            for key, record in self._tables[table].items():
                chunk.append((table, key, record))
                size += _RECORD_BYTES + len(getattr(record, "state", None) or getattr(record, "answer", None) or b"")
                if size >= chunk_bytes:
                    yield chunk
                    chunk, size = [], 0
        yield chunk

    def in_use(self) -> set[str]:
        """Returns the revisions that records refer to, and the instances that hold the only copy of a state."""
        names = {record.revision for record in self.sessions.values()}
        for record in self.sequences.values():
            names.add(record.revision)
            if record.state is None:
                names.add(record.instance)
        return names
