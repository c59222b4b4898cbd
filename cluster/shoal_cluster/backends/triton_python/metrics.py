"""The custom metrics of Triton's Python API."""

import bisect
import enum
import logging
import re
import threading
from collections.abc import Callable, Mapping, Sequence

import msgspec

from shoal_cluster.backends.triton_python.messages import TritonModelException
from shoal_cluster.core.custom_metrics import MAX_SERIES, Series

_MAX_LABEL_CHARACTERS = 1024
_MAX_BUCKETS = 100
_lock = threading.Lock()
_exported: dict[tuple[object, ...], Series] = {}
_log = logging.getLogger(__name__)

on_first_metric: Callable[[], object] = lambda: None  # noqa: E731
"""The instance sets this, so that the controller asks only those that have metrics."""


class MetricKind(enum.Enum):
    """The kinds of metric."""

    COUNTER = "counter"
    GAUGE = "gauge"
    HISTOGRAM = "histogram"


class Metric:
    """One series. Those with the same name and labels share their value."""

    def __init__(self, series: Series) -> None:
        self._series = series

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
        self._description = _clean(description)[:_MAX_LABEL_CHARACTERS]

    def Metric(self, labels: Mapping[str, object] | None = None, buckets: Sequence[float] | None = None) -> "Metric":
        pairs = tuple(sorted((name, _clean(value)) for name, value in (labels or {}).items()))
        edges = tuple(map(float, buckets or ()))
        if not all(re.fullmatch(r"(?!__|le$)[a-zA-Z_][a-zA-Z0-9_]*", name) for name, _ in pairs):
            raise TritonModelException("the name of a label must be of letters, digits and _, and cannot be le")
        if (buckets is None) == (self._kind == "histogram") or list(edges) != sorted(set(edges)):
            raise TritonModelException("a HISTOGRAM needs buckets in rising order, and no other kind takes any")
        series = Series(self._name, self._description, self._kind, pairs, edges, [0] * (len(edges) + 1))
        is_small = sum(len(name + value) for name, value in pairs) <= _MAX_LABEL_CHARACTERS
        with _lock:
            if series.key in _exported or (len(_exported) < MAX_SERIES and is_small and len(edges) <= _MAX_BUCKETS):
                if not _exported:
                    on_first_metric()
                return Metric(_exported.setdefault(series.key, series))
        if not self._warned:
            self._warned = True
            _log.warning(
                "some series of metric %s are not exported, as there are too many or they are too large", self._name
            )
        return Metric(series)


def snapshot() -> list[Series]:
    with _lock:
        return [msgspec.structs.replace(series, counts=list(series.counts)) for series in _exported.values()]


def _clean(value: object) -> str:
    return str(value).encode(errors="replace").decode()
