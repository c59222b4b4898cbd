"""Remembers why recent sequences and sessions ended, so that a late step gets an accurate error."""

from collections import OrderedDict

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure, SequenceId
from shoal_cluster.sequences.messages import encode
from shoal_cluster.sequences.replication.ledger import EVERYTHING, Ledger, Table, Tombstone

MAX_TOMBSTONES = 20_000

_EXPLANATIONS = {
    "": "it was never started, or ended long ago",
    "ended": "it has ended",
    "closed": "it was closed",
    "expired": "it expired after being idle",
    "cancelled": "one of its steps was cancelled or timed out",
    "unloaded": "its model was unloaded",
    "lost": "sequence lost: its state did not survive a crash",
}


class Tombstones:
    """A bounded table of the reasons why sequences and sessions ended."""

    def __init__(self, model: str, ledger: Ledger) -> None:
        self._model = model
        self._ledger = ledger
        self._order = OrderedDict.fromkeys(ledger.tombstones)

    def record(self, sequence_id: SequenceId, session: str, reason: str) -> None:
        key = _key(sequence_id, session)
        self._ledger.write((Table.TOMBSTONES, key, Tombstone(reason)))
        self._order[key] = None
        self._order.move_to_end(key)
        if len(self._order) > MAX_TOMBSTONES:
            self._ledger.write((Table.TOMBSTONES, self._order.popitem(last=False)[0], None))

    def no_sequence(self, sequence_id: SequenceId) -> Failure:
        return Failure(
            Code.INVALID_ARGUMENT,
            f"inference request for sequence {sequence_id!r} to model {self._model!r} must specify the START flag "
            f"on the first request of the sequence ({self._explain(_key(sequence_id, ''))})",
        )

    def no_session(self, session: str) -> Failure:
        return Failure(Code.ABORTED, f"the session is not found ({self._explain(_key(0, session))}); create another")

    def _explain(self, key: bytes) -> str:
        tombstone = self._ledger.tombstones.get(key) or self._ledger.tombstones.get(EVERYTHING)
        return _EXPLANATIONS[tombstone.reason if tombstone else ""]


def _key(sequence_id: SequenceId, session: str) -> bytes:
    return encode([session] if session else sequence_id)
