"""Deadlines for many items, most of which are cleared before they are due."""

import heapq
import itertools
import math
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Timers(Generic[T]):
    """A heap with at most one deadline for each item. It drops its reference to an item as soon as that is cleared."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int]] = []
        self._items: dict[int, T] = {}
        self._numbers: dict[T, int] = {}
        self._counter = itertools.count()

    def __len__(self) -> int:
        return len(self._items)

    def set(self, item: T, when: float) -> None:
        self.clear(item)
        if when != math.inf:
            number = self._numbers[item] = next(self._counter)
            self._items[number] = item
            heapq.heappush(self._heap, (when, number))

    def clear(self, item: T) -> None:
        if (number := self._numbers.pop(item, None)) is not None:
            del self._items[number]
            if len(self._heap) > 2 * len(self._items) + 64:
                self._heap = [entry for entry in self._heap if entry[1] in self._items]
                heapq.heapify(self._heap)

    def earliest(self) -> float:
        while self._heap and self._heap[0][1] not in self._items:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else math.inf

    def pop_due(self, now: float) -> Iterator[T]:
        while self.earliest() <= now:
            item = self._items.pop(heapq.heappop(self._heap)[1])
            del self._numbers[item]
            yield item
