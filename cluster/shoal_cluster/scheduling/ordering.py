"""Releases results in the order of their requests, whatever order they finish in."""

from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec

T = TypeVar("T")


class Reservation(msgspec.Struct, Generic[T], eq=False):
    """A reserved position in a `ReorderBuffer`, with the items that wait there for their turn."""

    items: tuple[T, ...] = ()
    settled: bool = False


class ReorderBuffer(Generic[T]):
    """Releases items in the order in which their places were reserved."""

    def __init__(self, release: Callable[[T], None]) -> None:
        self._release = release
        self._places: deque[Reservation[T]] = deque()

    def __len__(self) -> int:
        return len(self._places)

    def reserve(self) -> Reservation[T]:
        place: Reservation[T] = Reservation()
        self._places.append(place)
        return place

    def add(self, place: Reservation[T], item: T) -> None:
        """Adds an item to a place, and leaves the place open for more."""
        if self._places[0] is place and not place.items:
            self._release(item)
        else:
            place.items += (item,)

    def settle(self, place: Reservation[T], *items: T) -> None:
        """Adds the last items to a place, if there are any, and lets the places behind it be released."""
        if len(items) == 1 == len(self._places) and self._places[0] is place and not place.items:
            self._places.clear()
            self._release(items[0])
            return
        place.items, place.settled = place.items + items, True
        while self._places and ((first := self._places[0]).settled or first.items):
            if first.settled:
                self._places.popleft()
            items, first.items = first.items, ()
            for item in items:
                self._release(item)
