"""Prometheus's text format. Its client library would end every counter's name in _total, which Triton's lack."""

import itertools
from collections.abc import Iterable, Mapping

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


class Exposition:
    """Collects samples by metric family, and renders them as one Prometheus page."""

    def __init__(self) -> None:
        self._families: dict[str, list[str]] = {}

    def counter(self, name: str, meaning: str, labels: Mapping[str, object], value: float) -> None:
        self._family(name, "counter", meaning).append(_sample(name, labels, value))

    def gauge(self, name: str, meaning: str, labels: Mapping[str, object], value: float) -> None:
        self._family(name, "gauge", meaning).append(_sample(name, labels, value))

    def histogram(
        self,
        name: str,
        meaning: str,
        labels: Mapping[str, object],
        edges: Iterable[float],
        counts: list[int],
        total: float,
    ) -> None:
        """Adds a histogram. `counts` has an entry for each bucket, and a last one for values above every edge."""
        buckets = zip((*map(_number, edges), "+Inf"), itertools.accumulate(counts), strict=True)
        lines = [_sample(f"{name}_bucket", {**labels, "le": edge}, count) for edge, count in buckets]
        lines += [_sample(f"{name}_sum", labels, total), _sample(f"{name}_count", labels, sum(counts))]
        self._family(name, "histogram", meaning).extend(lines)

    def names(self) -> set[str]:
        return set(self._families)

    def text(self) -> str:
        return "".join(f"{line}\n" for lines in self._families.values() for line in lines)

    def _family(self, name: str, kind: str, meaning: str) -> list[str]:
        escaped = meaning.replace("\\", r"\\").replace("\n", r"\n")
        return self._families.setdefault(name, [f"# HELP {name} {escaped}", f"# TYPE {name} {kind}"])


def _sample(name: str, labels: Mapping[str, object], value: float) -> str:
    pairs = ",".join(f'{key}="{str(text).translate(_ESCAPES)}"' for key, text in labels.items())
    return f"{name}{{{pairs}}} {_number(value)}" if pairs else f"{name} {_number(value)}"


def _number(value: float) -> str:
    """Triton writes 1.0 as 1, and a query names a bucket by that text."""
    return str(value).removesuffix(".0")
