"""Tickets in order of urgency, and the rule that cuts a batch from them."""

import heapq
import itertools
import math
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar

import msgspec

from shoal_cluster.scheduling.policy import BatchPolicy


class Queued(msgspec.Struct, eq=False):
    """What a queue needs to know. None of it may change while the thing is queued."""

    rows: int = 1
    layout: Hashable = None
    level: int = 0
    arrived: float = 0
    delayed: bool = False
    alone: bool = False
    """It cannot be batched, or was on an instance that died and must not take others with it."""


T = TypeVar("T", bound=Queued)
_Lines: TypeAlias = dict[int, OrderedDict[T, None]]


@dataclass(slots=True)
class Cut(Generic[T]):
    tickets: list[T]
    rows: int
    full: bool
    """Waiting could not make it larger."""


class TicketQueue(Generic[T]):
    """Each ticket stands in two lines: its level's, and its level's among tickets of the same layout.

    The most urgent ticket picks the layout, so looking past other layouts starves none, and costs nothing.
    """

    def __init__(self, policy: BatchPolicy) -> None:
        self._policy = policy
        self._full_rows = policy.full_rows
        self._all: _Lines[T] = {}
        self._by_layout: dict[Hashable, _Lines[T]] = {}
        self.rows = 0

    def add(self, ticket: T, *, front: bool = False) -> None:
        rank = 2 * ticket.level + ticket.delayed
        alike = self._by_layout.get(ticket.layout)
        if alike is None:
            alike = self._by_layout[ticket.layout] = {}
        for lines in (self._all, alike):
            line = lines.get(rank)
            if line is None:
                line = lines[rank] = OrderedDict()
            line[ticket] = None
            if front:
                line.move_to_end(ticket, last=False)
        self.rows += ticket.rows

    def remove(self, ticket: T) -> None:
        rank = 2 * ticket.level + ticket.delayed
        alike = self._by_layout[ticket.layout]
        for lines in (self._all, alike):
            line = lines[rank]
            del line[ticket]
            if not line:
                del lines[rank]
        if not alike:
            del self._by_layout[ticket.layout]
        self.rows -= ticket.rows

    def in_order(self) -> Iterable[T]:
        return self._in_order(self._all)

    def alike(self, ticket: T) -> Iterable[T]:
        return self._in_order(self._by_layout[ticket.layout])

    def most_urgent(self) -> T:
        return next(iter(self._in_order(self._all)))

    def least_urgent_first(self) -> Iterator[T]:
        return (ticket for rank in sorted(self._all, reverse=True) for ticket in reversed(self._all[rank]))

    def heads(self) -> list[T]:
        """The most urgent ticket of each layout, most urgent first."""
        heads = [next(iter(self._in_order(lines))) for lines in self._by_layout.values()]
        return sorted(heads, key=lambda t: self._policy.urgency(t.level, t.arrived, t.delayed))

    def next_batch(self, now: float, head: T | None = None) -> Cut[T] | float:
        """The batch to run now, whose tickets are still queued, or the time at which there will be one."""
        head = head or self.most_urgent()
        if head.alone or not self._policy.max_rows:
            return Cut([head], head.rows, full=True)
        choice = self._cut(self.alike(head), now)
        if not isinstance(choice, Cut):
            for layout, lines in self._by_layout.items():
                if layout != head.layout:
                    other = self._cut(self._in_order(lines), now)
                    if isinstance(other, Cut):
                        return other
                    choice = min(choice, other)
        return choice

    def full_batch(self, alike: Iterable[T]) -> Cut[T] | None:
        if not (tickets := list(itertools.islice(alike, self._policy.max_rows + 1))):
            return None
        cut = self._cut(tickets, math.inf) if self._policy.max_rows else Cut(tickets, tickets[0].rows, full=True)
        return cut if isinstance(cut, Cut) and cut.full else None

    def _in_order(self, lines: _Lines[T]) -> Iterable[T]:
        if len(lines) == 1:
            return next(iter(lines.values()))
        urgency = self._policy.urgency
        return heapq.merge(*lines.values(), key=lambda t: urgency(t.level, t.arrived, t.delayed))

    def _cut(self, tickets: Iterable[T], now: float) -> Cut[T] | float:
        """Triton's rule: a preferred size while there is time to be choosy, then everything that fits."""
        policy, full_rows = self._policy, self._full_rows
        gathered: list[T] = []
        rows, oldest, overflowed = 0, math.inf, False
        best_count = best_rows = 0
        for ticket in tickets:
            if rows + ticket.rows > policy.max_rows:
                overflowed = True
                break
            if not best_count and rows <= full_rows < rows + ticket.rows:
                best_count, best_rows = len(gathered), rows
            gathered.append(ticket)
            rows += ticket.rows
            if rows in policy.preferred:
                best_count, best_rows = len(gathered), rows
            if ticket.arrived < oldest:
                oldest = ticket.arrived
        full = overflowed or rows >= full_rows or gathered[0].alone
        due = oldest + policy.max_delay_s
        if best_count and (not policy.max_delay_s or now < due):
            return Cut(gathered[:best_count], best_rows, full)
        return Cut(gathered, rows, full) if full or now >= due else due
