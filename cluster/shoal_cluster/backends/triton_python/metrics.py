"""The custom metrics of Triton's Python API."""

import bisect
import enum
import logging
import re
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec

from shoal_cluster.backends.triton_python.messages import TritonModelException
from shoal_cluster.core.custom_metrics import MAX_SERIES, Series

_MAX_LABEL_CHARACTERS = 1024
_MAX_BUCKETS = 100
_lock = threading.Lock()
_families: "weakref.WeakValueDictionary[str, _Family]" = weakref.WeakValueDictionary()
_log = logging.getLogger(__name__)

on_first_metric: Callable[[], object] = lambda: None  # noqa: E731
"""The instance sets this, so that the controller asks only those that have metrics."""


class MetricKind(enum.Enum):
    """The kinds of metric."""

    COUNTER = "counter"
    GAUGE = "gauge"
    HISTOGRAM = "histogram"


@dataclass
class _Family:
    """What the `MetricFamily` objects of one name share. As in Triton, it ends with the last of them."""

    kind: str
    description: str
    exported: dict[tuple[object, ...], Series] = field(default_factory=dict)


class Metric:
    """One series. Those with the same name and labels share their value."""

    def __init__(self, series: Series, family: _Family) -> None:
        self._series = series
        self._family = weakref.ref(family)

    def increment(self, value: float) -> None:
        self._require("increment", "counter", "gauge")
        if value < 0 and self._series.kind == "counter":
            raise TritonModelException("a COUNTER can only be incremented by values that are not negative")
        with _lock:
            self._series.value += float(value)

    def set(self, value: float) -> None:
        self._require("set", "gauge")
        self._series.value = float(value)

    def observe(self, value: float) -> None:
        self._require("observe", "histogram")
        with _lock:
            self._series.counts[bisect.bisect_left(self._series.edges, value)] += 1
            self._series.value += float(value)

    def value(self) -> float:
        """Returns this instance's own share."""
        self._require("value", "counter", "gauge")
        return self._series.value

    def _require(self, method: str, *kinds: str) -> None:
        if self._family() is None:
            raise TritonModelException(
                f"Failed to {method} metric value: Invalid metric operation as the corresponding 'MetricFamily' has "
                "been deleted. Keep it in an attribute of the model."
            )
        if self._series.kind not in kinds:
            raise TritonModelException(f"a {self._series.kind.upper()} does not support {method}")


class MetricFamily:
    """The name, meaning and kind that several metrics share."""

    COUNTER, GAUGE, HISTOGRAM = MetricKind
    _warned = False

    def __init__(self, name: str, description: str, kind: MetricKind) -> None:
        if not re.fullmatch(r"[a-zA-Z_:][a-zA-Z0-9_:]{0,255}", name):
            raise TritonModelException(f"{name!r} cannot name a metric; use letters, digits, _ and :")
        self._name, self._kind = name, MetricKind(kind).value
        with _lock:
            if not _families:
                on_first_metric()
            self._family = _families.setdefault(name, _Family(self._kind, _clean(description)[:_MAX_LABEL_CHARACTERS]))
        if self._family.kind != self._kind:
            raise TritonModelException(f"Error when creating MetricFamily: {name} already exists with different type")

    def Metric(self, labels: Mapping[str, object] | None = None, buckets: Sequence[float] | None = None) -> "Metric":
        pairs = tuple(sorted((name, _clean(value)) for name, value in (labels or {}).items()))
        edges = tuple(map(float, buckets or ()))
        if not all(re.fullmatch(r"(?!__|le$)[a-zA-Z_][a-zA-Z0-9_]*", name) for name, _ in pairs):
            raise TritonModelException("the name of a label must be of letters, digits and _, and cannot be le")
        if (buckets is None) == (self._kind == "histogram") or list(edges) != sorted(set(edges)):
            raise TritonModelException("a HISTOGRAM needs buckets in rising order, and no other kind takes any")
        series = Series(self._name, self._family.description, self._kind, pairs, edges, [0] * (len(edges) + 1))
        is_small = sum(len(name + value) for name, value in pairs) <= _MAX_LABEL_CHARACTERS
        with _lock:
            exported, count = self._family.exported, sum(len(family.exported) for family in _families.values())
            if series.key in exported or (count < MAX_SERIES and is_small and len(edges) <= _MAX_BUCKETS):
                return Metric(exported.setdefault(series.key, series), self._family)
        if not self._warned:
            self._warned = True
            _log.warning(
                "some series of metric %s are not exported, as there are too many or they are too large", self._name
            )
        return Metric(series, self._family)


def snapshot() -> list[Series]:
    with _lock:
        exported = [series for family in _families.values() for series in family.exported.values()]
        return [msgspec.structs.replace(series, counts=list(series.counts)) for series in exported]


def _clean(value: object) -> str:
    return str(value).encode(errors="replace").decode()
