"""The metrics that models define, as instances report them and as the controller sums them."""

from collections.abc import Iterable

import msgspec

MAX_SERIES = 1000
"""An instance exports at most this many."""


class Series(msgspec.Struct, array_like=True):
    """One metric with one set of labels."""

    name: str
    description: str
    kind: str
    labels: tuple[tuple[str, str], ...]
    edges: tuple[float, ...]
    counts: list[int]
    """A histogram's count for each edge, and for what is above them all."""
    value: float = 0
    """For a histogram, the sum of its observations."""

    @property
    def key(self) -> tuple[object, ...]:
        return self.name, self.labels


def total(parts: Iterable[Series]) -> list[Series]:
    """Adds up equal series. One that has the name of another but a different kind or buckets is left out."""
    sums: dict[tuple[object, ...], Series] = {}
    kinds: dict[str, str] = {}
    for part in parts:
        if kinds.setdefault(part.name, part.kind) != part.kind:
            continue
        if (known := sums.get(part.key)) is None:
            sums[part.key] = msgspec.structs.replace(part)
        elif known.edges == part.edges:
            known.value += part.value
            known.counts = [own + more for own, more in zip(known.counts, part.counts, strict=True)]
    return list(sums.values())
