"""Hands things on in the order in which they were asked for, whatever order they finish in."""

from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec

T = TypeVar("T")


class Place(msgspec.Struct, Generic[T], eq=False):
    items: tuple[T, ...] = ()
    settled: bool = False


class InOrder(Generic[T]):
    def __init__(self, release: Callable[[T], None]) -> None:
        self._release = release
        self._line: deque[Place[T]] = deque()

    def __len__(self) -> int:
        return len(self._line)

    def reserve(self) -> Place[T]:
        place: Place[T] = Place()
        self._line.append(place)
        return place

    def add(self, place: Place[T], item: T) -> None:
        """Gives a place one of several items, without settling it."""
        if self._line[0] is place and not place.items:
            self._release(item)
        else:
            place.items += (item,)

    def settle(self, place: Place[T], *items: T) -> None:
        """Fills a place. With no items, it gives the place up."""
        place.items, place.settled = place.items + items, True
        while self._line and ((first := self._line[0]).settled or first.items):
            if first.settled:
                self._line.popleft()
            items, first.items = first.items, ()
            for item in items:
                self._release(item)
