"""The stored answers that repeated calls get."""

import math
from collections import OrderedDict

from shoal_cluster.sequences.messages import MINTED
from shoal_cluster.sequences.replication.ledger import Ledger, Receipt, Table

KEY_BYTES = 512  # This is roughly the memory that one key takes in all the tables together.
_SWEEP_S = 1


class Receipts:
    """Keeps a ledger's receipts for the retry window, within a limit on memory.

    An answer may be evicted inside the window, but its key never is.
    """

    def __init__(self, ledger: Ledger, window_s: float, max_bytes: int, now: float) -> None:
        self._ledger = ledger
        self._window_s = window_s
        self._max_bytes = max_bytes
        self._expiries: OrderedDict[bytes, float] = OrderedDict()
        self._evictable: OrderedDict[bytes, int] = OrderedDict()
        self._keys = self._answer_bytes = 0
        self.get = ledger.receipts.get
        # Clocks differ between stores, so after a failover every window starts again.
        for key, receipt in ledger.receipts.items():
            self._track(key, receipt, now)

    def has_room(self, promised: int) -> bool:
        """Returns whether one more key fits, besides those kept and those `promised` to calls in progress."""
        return (self._keys + promised + 1) * KEY_BYTES <= self._max_bytes

    def keep(self, key: bytes, receipt: Receipt, now: float, *, replicate: bool) -> None:
        self._ledger.write((Table.RECEIPTS, key, receipt), replicate=replicate)
        self._track(key, receipt, now)
        while self._evictable and self._keys * KEY_BYTES + self._answer_bytes > self._max_bytes:
            oldest, size = self._evictable.popitem(last=False)
            self._answer_bytes -= size
            self._ledger.write((Table.RECEIPTS, oldest, Receipt(self._ledger.receipts[oldest].fingerprint, None)))

    def discard(self, key: bytes) -> None:
        if self._expiries.pop(key, None) is not None:
            self._keys -= not key.startswith(MINTED)
            self._answer_bytes -= self._evictable.pop(key, 0)
            self._ledger.write((Table.RECEIPTS, key, None))

    def advance(self, now: float) -> float:
        while self._expiries:
            key, expiry = next(iter(self._expiries.items()))
            if now < expiry:
                return expiry + _SWEEP_S  # Waking late lets one sweep discard many receipts.
            self.discard(key)
        return math.inf

    def _track(self, key: bytes, receipt: Receipt, now: float) -> None:
        self._expiries[key] = now + self._window_s
        # A minted key is discarded once its router has the answer, so the calls in flight bound their number.
        if not key.startswith(MINTED):
            self._keys += 1
            if receipt.answer is not None:
                self._evictable[key] = len(receipt.answer)
                self._answer_bytes += len(receipt.answer)
