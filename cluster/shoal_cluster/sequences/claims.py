"""Keyed stateless requests. One router at a time holds the right to run each, through its own batcher.

Claims are not replicated: after a failover a request may run twice, but only one result is ever committed.
"""

from collections.abc import Callable

from shoal_cluster.sequences.duplicates import DuplicateTable, Waiter
from shoal_cluster.sequences.messages import GRANTED, Call


class Claims:
    def __init__(self, duplicates: DuplicateTable) -> None:
        self._duplicates = duplicates
        self._keys: set[bytes] = set()

    def __bool__(self) -> bool:
        return bool(self._keys)

    def claim(self, waiter: Waiter, key: bytes) -> None:
        """The first of a key's waiters is its holder. It may ask again, if the grant was lost on the way."""
        self._keys.add(key)
        if self._duplicates.waiters(key)[0] == waiter:
            self._duplicates.tell(waiter, GRANTED)

    def settle(self, call: Call, answer: bytes, now: float) -> None:
        self._keys.discard(call.key)
        self._duplicates.commit(call.key, call.fingerprint, answer, now)

    def withdrawn(self, key: bytes, was_holder: bool) -> None:
        if key not in self._keys:
            return
        if not (waiters := self._duplicates.waiters(key)):
            self._keys.remove(key)
            self._duplicates.dismiss(key, None)
        elif was_holder:
            self._duplicates.tell(waiters[0], GRANTED)

    def reassign(self, is_absent: Callable[[str], bool]) -> None:
        for key in sorted(self._keys):
            waiters = self._duplicates.waiters(key)
            if is_absent(waiters[0][0]):
                del waiters[0]
                self.withdrawn(key, was_holder=True)
