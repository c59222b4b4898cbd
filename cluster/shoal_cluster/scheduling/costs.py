"""Learns how long a model takes for a batch of a given size.

It keeps one point for each power of two, and draws straight lines between them. Beyond its points it is hopeful, so
that an untried size gets tried. Points expire, so one slow run rules out no size for good.
"""

import itertools
import math
from dataclasses import dataclass

ROW_BYTES = 64
"""A batch's size is the bytes of its inputs, and this much more for each row."""

_LIFETIME_S = 60
_NEW_PART = 0.3
_CHANGE_FACTOR = 2
_FLAT_FACTOR = 1.5
_RUNS_FOR_CERTAINTY = 3


@dataclass(slots=True)
class _Point:
    """The recent batches whose sizes have the same number of bits."""

    size: float
    seconds: float
    least_s: float
    at: float
    runs: int = 1
    was_odd: bool = False


class Costs:
    """The times of one model's batches. Without any point, every size takes no time and no size fits a time."""

    def __init__(self) -> None:
        self._points: dict[int, _Point] = {}
        """They are in order of size."""

    def __len__(self) -> int:
        return len(self._points)

    def knows(self, size: float) -> bool:
        return _bits(size) in self._points

    def is_sure_of(self, size: float) -> bool:
        """A model's first runs may be slow for reasons that pass."""
        return self.knows(size) and self._points[_bits(size)].runs >= _RUNS_FOR_CERTAINTY

    def record(self, size: float, seconds: float, now: float) -> None:
        if point := self._points.get(_bits(size)):
            is_odd = not 1 / _CHANGE_FACTOR < seconds / (point.seconds or math.inf) < _CHANGE_FACTOR
            if is_odd and point.was_odd:  # The work has changed, and the other points say nothing of it.
                self._points = {_bits(size): point}
                point.seconds = seconds
            point.was_odd = is_odd
            point.size += _NEW_PART * (size - point.size)
            point.seconds += _NEW_PART * (seconds - point.seconds)
            point.least_s = min(point.least_s, seconds)
            point.at = now
            point.runs += 1
        else:
            self._points[_bits(size)] = _Point(size, seconds, seconds, now)
            self._points = dict(sorted(self._points.items()))

    def expire(self, now: float) -> None:
        self._points = {bits: point for bits, point in self._points.items() if now < point.at + _LIFETIME_S}

    def seconds(self, size: float) -> float:
        line = self._line()
        for (small, quick), (large, slow) in itertools.pairwise(line):
            if size <= large:
                return quick + (slow - quick) * (size - small) / (large - small)
        largest, seconds = line[-1]
        if not largest:
            return 0
        return seconds * (size / largest if self.knows(size) else max(size / largest / 2, 1))

    def size_within(self, seconds: float) -> float:
        line = self._line()
        for (small, quick), (large, slow) in itertools.pairwise(line):
            if seconds < slow:
                return small + (large - small) * (seconds - quick) / (slow - quick)
        largest, taken_s = line[-1]
        return largest * max(seconds / max(taken_s, 1e-9), 2)

    def fixed_seconds(self) -> float:
        """Returns the most that the part of a batch's time can be which does not grow with its size."""
        if len(line := self._line()[1:]) < 2:
            return line[0][1] if line else 0
        (small, quick), (large, slow) = line[0], line[-1]
        return min(max(quick - small * (slow - quick) / (large - small), 0), self.quickest_seconds())

    def quickest_seconds(self) -> float:
        return min((point.least_s for point in self._points.values()), default=0)

    def is_flat(self) -> bool:
        """Says whether batches of several sizes have all taken about as long."""
        return len(self._points) > 1 and self.slowest_seconds() < _FLAT_FACTOR * self.quickest_seconds()

    def slowest_seconds(self) -> float:
        return max((point.seconds for point in self._points.values()), default=0)

    def least_seconds(self, size: float) -> float:
        """Returns a time that no batch of this size or more has beaten, or 0 if too few have run."""
        known = [b for b, point in self._points.items() if b <= _bits(size) and point.runs >= _RUNS_FOR_CERTAINTY]
        if not known:
            return 0
        return min(p.least_s * min(size / p.size, 1) for bits, p in self._points.items() if bits >= known[-1])

    def _line(self) -> list[tuple[float, float]]:
        return [(0, 0), *((point.size, point.seconds) for point in self._points.values())]


def _bits(size: float) -> int:
    return int(size).bit_length()
