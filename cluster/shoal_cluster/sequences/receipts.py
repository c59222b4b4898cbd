"""A table of keys for a process that applies its own calls, and whose state ends with it."""

from collections import OrderedDict, deque

from shoal_cluster.sequences.journal import KEY_BYTES, Receipt


class Receipts:
    """Keeps each key for the retry window. When it is full, it evicts the oldest answers, and then refuses keys."""

    def __init__(self, window_s: float, max_bytes: int) -> None:
        self._window_s = window_s
        self._max_bytes = max_bytes
        self._receipts: OrderedDict[bytes, tuple[Receipt, float]] = OrderedDict()
        self._answered: deque[Receipt] = deque()
        self._answer_bytes = 0

    def get(self, key: bytes, now: float) -> Receipt | None:
        while self._receipts and next(iter(self._receipts.values()))[1] <= now:
            oldest, _ = self._receipts.popitem(last=False)[1]
            if self._answered and self._answered[0] is oldest:
                self._evict()
        return self._receipts[key][0] if key in self._receipts else None

    def has_room(self, keys: int) -> bool:
        return (len(self._receipts) + keys) * KEY_BYTES <= self._max_bytes

    def keep(self, key: bytes, receipt: Receipt, now: float) -> None:
        self._receipts[key] = receipt, now + self._window_s
        self._answered.append(receipt)
        self._answer_bytes += len(receipt.answer)
        while self._answered and self._answer_bytes + len(self._receipts) * KEY_BYTES > self._max_bytes:
            self._evict()

    def _evict(self) -> None:
        receipt = self._answered.popleft()
        self._answer_bytes -= len(receipt.answer)
        receipt.answer = b""
