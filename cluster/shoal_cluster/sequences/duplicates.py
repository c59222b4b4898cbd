"""Duplicate detection. Every call enters a home through this table, and every answer leaves through it."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure
from shoal_cluster.sequences.messages import MINTED, Call, encode
from shoal_cluster.sequences.receipts import Receipts
from shoal_cluster.sequences.replication.ledger import Receipt

Waiter: TypeAlias = tuple[str, int]
"""The name of a router, and the number of its call."""
Post: TypeAlias = list[tuple[Waiter, bytes]]

_OTHER_PAYLOAD = encode(
    Failure(Code.INVALID_ARGUMENT, "this request_id was already used for a different request; use a new one for each")
)
_EVICTED = encode(
    Failure(Code.ALREADY_EXISTS, "this request_id was already applied, but its reply has expired; raise --retry-bytes")
)
_FULL = encode(
    Failure(Code.UNAVAILABLE, "too many request_ids are remembered; raise --retry-bytes or lower --retry-window-secs")
)


class Sighting(enum.Enum):
    """Says whether a call is new, repeats one that is in progress, or has just been given its answer."""

    NEW = enum.auto()
    IN_PROGRESS = enum.auto()
    ANSWERED = enum.auto()


@dataclass(slots=True)
class _Open:
    """A key whose call is in progress, with the callers that wait for its answer."""

    fingerprint: bytes
    waiters: list[Waiter]


class DuplicateTable:
    """Detects repeated calls by their keys, and holds answers until it is safe to send them."""

    def __init__(self, receipts: Receipts, replayed: Callable[[], None]) -> None:
        self._receipts = receipts
        self._replayed = replayed
        self._open: dict[bytes, _Open] = {}
        self.held: Post = []
        """The answers to send once all earlier writes are committed. Refusals and repeats wait here too."""
        self.free: Post = []
        """The answers that may be sent at once, because their model opted out of replication."""

    def see(self, waiter: Waiter, call: Call) -> Sighting:
        known = self._receipts.get(call.key) or self._open.get(call.key)
        if known is None:
            if call.key.startswith(MINTED) or self._receipts.has_room(len(self._open)):
                self._open[call.key] = _Open(call.fingerprint, [waiter])
                return Sighting.NEW
            self.tell(waiter, _FULL)
        elif known.fingerprint != call.fingerprint:
            self.tell(waiter, _OTHER_PAYLOAD)
        elif isinstance(known, Receipt):
            self._replayed()
            self.tell(waiter, known.answer or _EVICTED)
        else:
            if waiter not in known.waiters:
                self._replayed()
                known.waiters.append(waiter)
            return Sighting.IN_PROGRESS
        return Sighting.ANSWERED

    def tell(self, waiter: Waiter, answer: bytes) -> None:
        self.held.append((waiter, answer))

    def commit(self, key: bytes, fingerprint: bytes, answer: bytes, now: float, *, replicate: bool = True) -> None:
        self._receipts.keep(key, Receipt(fingerprint, answer), now, replicate=replicate)
        if entry := self._open.pop(key, None):
            answer = answer if entry.fingerprint == fingerprint else _OTHER_PAYLOAD
            for waiter in entry.waiters:
                (self.held if replicate else self.free).append((waiter, answer))

    def dismiss(self, key: bytes, answer: object) -> None:
        """Answers a call that changed nothing. No receipt is kept, so the key can be used again."""
        data = encode(answer)
        for waiter in self._open.pop(key).waiters:
            self.tell(waiter, data)

    def waiters(self, key: bytes) -> list[Waiter]:
        entry = self._open.get(key)
        return entry.waiters if entry else []
