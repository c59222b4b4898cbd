"""The rules that choose which queued requests form the next batch, and when."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.queue import Entry, PriorityQueue, RequestQueue

T = TypeVar("T", bound=Entry)


@dataclass(slots=True)
class Candidate(Generic[T]):
    """A batch that could be sent. Its entries are still in the queue."""

    entries: list[T]
    rows: int
    full: bool
    """Whether waiting could not make it larger."""


def next_batch(queue: PriorityQueue[T], head: T, now: float) -> Candidate[T] | float:
    """Returns the batch to run now, or else the time at which there will be one.

    `head`, the most urgent entry, picks the layout, so no layout starves. If its batch should wait to grow, the
    batch of another layout may go first.
    """
    policy = queue.policy
    if head.alone or not policy.max_rows:
        return Candidate([head], head.rows, full=True)
    choice = _gather(policy, queue.with_layout(head.layout), now)
    if not isinstance(choice, Candidate):
        for layout in queue.layouts():
            if layout != head.layout:
                other = _gather(policy, queue.with_layout(layout), now)
                if isinstance(other, Candidate):
                    return other
                choice = min(choice, other)
    return choice


def within(candidate: Candidate[T], room: Callable[[int], float]) -> Candidate[T] | None:
    """Returns the start of a batch, as far as it fits the rows that `room` gives for each priority level."""
    entries: list[T] = []
    rows = 0
    for entry in candidate.entries:
        if rows + entry.rows > room(entry.level):
            return Candidate(entries, rows, full=True) if entries else None
        entries.append(entry)
        rows += entry.rows
    return candidate


def batch_of_next_tenant(queue: PriorityQueue[T], head: T) -> Candidate[T] | None:
    if not (entries := queue.next_tenant_after(head)):
        return None
    if not queue.policy.max_rows:
        return Candidate([first := next(iter(entries))], first.rows, full=True)
    batch = _gather(queue.policy, entries, math.inf)
    return batch if isinstance(batch, Candidate) else None


def of_one_party(candidate: Candidate[T]) -> Candidate[T]:
    """Returns the part of a batch that has the level and the tenant of its first entry."""
    first = candidate.entries[0]
    entries = [entry for entry in candidate.entries if entry.level == first.level and entry.tenant == first.tenant]
    return Candidate(entries, sum(entry.rows for entry in entries), candidate.full)


def any_time_out(queue: RequestQueue[T], candidate: Candidate[T], by: float) -> bool:
    return queue.next_timeout() < by and not all(queue.survives(entry, by) for entry in candidate.entries)


def without_timeouts(queue: RequestQueue[T], candidate: Candidate[T], by: float) -> Candidate[T]:
    """Swaps the requests of the batch's least urgent level for ones that will not time out, if that fills a batch."""
    policy, level = queue.policy, candidate.entries[-1].level
    eligible = itertools.takewhile(lambda e: e.level <= level, queue.with_layout(candidate.entries[0].layout))
    lasting = (entry for entry in eligible if entry.level < level or queue.survives(entry, by))
    if not (entries := list(itertools.islice(lasting, policy.max_rows + 1))):
        return candidate
    other = _gather(policy, entries, math.inf) if policy.max_rows else Candidate(entries, entries[0].rows, full=True)
    return other if isinstance(other, Candidate) and other.full else candidate


def _gather(policy: BatchPolicy, entries: Iterable[T], now: float) -> Candidate[T] | float:
    """Applies Triton's rule: take a preferred size until the queue delay has passed, then everything that fits."""
    full_rows = policy.full_rows
    gathered: list[T] = []
    rows, oldest, overflowed = 0, math.inf, False
    best_count = best_rows = 0
    for entry in entries:
        if rows + entry.rows > policy.max_rows:
            overflowed = True
            break
        if not best_count and rows <= full_rows < rows + entry.rows:
            best_count, best_rows = len(gathered), rows
        gathered.append(entry)
        rows += entry.rows
        if rows in policy.preferred:
            best_count, best_rows = len(gathered), rows
        if entry.arrived < oldest:
            oldest = entry.arrived
    full = overflowed or rows >= full_rows or gathered[0].alone
    due = oldest + policy.max_delay_s
    if best_count and (not policy.max_delay_s or now < due):
        return Candidate(gathered[:best_count], best_rows, full)
    return Candidate(gathered, rows, full) if full or now >= due else due
