"""The metrics port: Triton's metrics under Triton's names, and Shoal's own.

It writes Prometheus's text format itself. The client library would end every counter's name in _total,
which Triton's lack.
"""

import bisect
import itertools
from collections.abc import Iterable, Mapping

import psutil

from shoal.transports.access import Permission
from shoal.transports.http import Exchange
from shoal.transports.http_routes import Route
from shoal_cluster.controller.client import ControllerClient
from shoal_cluster.controller.plan.metrics import EndpointMetrics, GpuReadings
from shoal_cluster.runtime.gpus import read_gpus
from shoal_cluster.runtime.process import spawn
from shoal_cluster.scheduling.statistics import LATENCY_EDGES_S, REASONS, Counts, TenantCounts

_BATCH_EDGES = [2**power for power in range(11)]
_TEXT = b"Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
_NODE_ID_CHARACTERS = 8
_GPU_GAUGES = {
    "memory_total_bytes": ("nv_gpu_memory_total_bytes", "The GPU's memory"),
    "memory_used_bytes": ("nv_gpu_memory_used_bytes", "The GPU's memory in use"),
    "utilization": ("nv_gpu_utilization", "Busy share"),
    "power_w": ("nv_gpu_power_usage", "Watts"),
    "power_limit_w": ("nv_gpu_power_limit", "Watts"),
}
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


class Metrics:
    """Answers Prometheus's scrapes of one router."""

    def __init__(self, controller: ControllerClient) -> None:
        self._controller = controller

    def routes(self) -> list[Route]:
        return [Route("GET", "/metrics", lambda exchange: spawn(self._answer(exchange)), Permission.NONE)]

    async def _answer(self, exchange: Exchange) -> None:
        try:
            exchange.respond(200, [render(await self._controller.metrics()).encode(errors="replace")], _TEXT)
        except Exception as error:
            exchange.fail_with(error)


def render(metrics: EndpointMetrics) -> str:
    page = Exposition()
    page.gauge("shoal_controller_up", "Whether the controller answered this router", {}, int(metrics.controller_up))
    for node, on_node in metrics.nodes.items():
        for model, versions in on_node.statistics.items():
            for version, counts in versions.items():
                labels = {"model": model, "version": version} | ({"node": node[:_NODE_ID_CHARACTERS]} if node else {})
                queued = on_node.queued.get((model, version)) or {0: 0}
                _as_triton(page, labels, counts, sum(queued.values()))
                _as_shoal(page, labels, counts)
                for tenant, own in counts.tenants.items():
                    _describe_tenant(page, labels | {"tenant": tenant}, own)
                if metrics.controller_up:  # Only the journal knows this figure.
                    sequences = on_node.sequences.get((model, version), 0)
                    page.gauge("shoal_open_sequences", "Open sequences", labels, sequences)
                for level, depth in sorted(queued.items()):
                    page.gauge(
                        "shoal_queue_depth", "Waiting requests, by priority", labels | {"priority": level}, depth
                    )
    for (model, version), seconds in metrics.load_s.items():
        labels = {"model": model, "version": version}
        page.gauge("nv_model_load_duration_secs", "Time that the latest instance took to load", labels, seconds)
    for (model, version), count in metrics.ready_instances.items():
        page.gauge("shoal_ready_instances", "Instances that take requests", {"model": model, "version": version}, count)
    for model, restarts in metrics.restarts.items():
        page.counter("shoal_instance_restarts_total", "Instances replaced after a fault", {"model": model}, restarts)
    if journal := metrics.journal:
        page.gauge("shoal_journal_up", "Whether the journal can be used", {}, int(not journal["error"]))
        page.gauge(
            "shoal_journal_bytes", "The size of the journal's files, or its server's memory", {}, journal["bytes"]
        )
    if metrics.nodes:
        describe_machine(page)
    for node, gpus in metrics.gpus.items():
        _describe_gpus(page, gpus, {"node": node[:_NODE_ID_CHARACTERS]})
    taken = page.names()
    for series in (series for series in metrics.custom if series.name not in taken):
        about = series.name, series.description, dict(series.labels)
        if series.kind == "histogram":
            page.histogram(*about, series.edges, series.counts, series.value)
        else:
            (page.counter if series.kind == "counter" else page.gauge)(*about, series.value)
    return page.text()


def _as_triton(page: Exposition, labels: dict[str, object], counts: Counts, queued: int) -> None:
    page.counter("nv_inference_request_success", "Requests answered", labels, counts.successes)
    for reason in REASONS:
        failures = counts.failures_by_reason.get(reason, 0)
        ordered = dict(sorted((labels | {"reason": reason}).items()))  # Clients match the text of Triton's order.
        page.counter("nv_inference_request_failure", "Requests that failed", ordered, failures)
    page.counter("nv_inference_count", "Rows computed", labels, counts.rows)
    page.counter("nv_inference_exec_count", "Batches computed", labels, counts.executions)
    for stage, total_ns in (
        ("request", counts.success_ns),
        ("queue", counts.queue_ns),
        ("compute_input", counts.input_ns),
        ("compute_infer", counts.infer_ns),
        ("compute_output", counts.output_ns),
    ):
        page.counter(
            f"nv_inference_{stage}_duration_us", "Microseconds, summed over requests", labels, total_ns // 1000
        )
    page.counter("nv_cache_num_hits_per_model", "Requests answered from the cache", labels, counts.cache_hits)
    page.counter("nv_cache_num_misses_per_model", "Responses added to the cache", labels, counts.cache_misses)
    for outcome, total_ns in (("hit", counts.cache_hit_ns), ("miss", counts.cache_miss_ns)):
        page.counter(f"nv_cache_{outcome}_duration_per_model", "Microseconds of lookups", labels, total_ns // 1000)
    page.gauge("nv_inference_pending_request_count", "Requests accepted and not yet running", labels, queued)


def _as_shoal(page: Exposition, labels: dict[str, object], counts: Counts) -> None:
    name, total_s = "shoal_request_duration_seconds", counts.success_ns / 1e9
    page.histogram(name, "From admission to answer", labels, LATENCY_EDGES_S, counts.latencies, total_s)
    sizes = [0] * (len(_BATCH_EDGES) + 1)
    for rows, batches in counts.batches.items():
        sizes[bisect.bisect_left(_BATCH_EDGES, rows)] += batches.count
    all_rows = sum(rows * batches.count for rows, batches in counts.batches.items())
    page.histogram("shoal_batch_size", "Rows in a batch", labels, _BATCH_EDGES, sizes, all_rows)
    page.counter("shoal_replayed_retries_total", "Repeats that were given the first reply", labels, counts.replays)
    page.counter("shoal_failovers_total", "Sequences recovered after their instance was lost", labels, counts.failovers)
    page.counter("shoal_moved_sequences_total", "Sequences moved to another instance", labels, counts.moves)


def _describe_tenant(page: Exposition, labels: dict[str, object], counts: TenantCounts) -> None:
    for outcome, count in (("success", counts.successes), ("failure", counts.failures), ("limited", counts.limited)):
        page.counter("shoal_tenant_requests_total", "A tenant's requests", labels | {"outcome": outcome}, count)
    page.counter("shoal_tenant_busy_seconds_total", "The model's time that it has had", labels, counts.busy_ns / 1e9)
    for kind, count in (("prompt", counts.prompt_tokens), ("completion", counts.completion_tokens)):
        page.counter("shoal_tenant_tokens_total", "The tokens of its requests", labels | {"kind": kind}, count)


def describe_machine(page: Exposition) -> None:
    memory = psutil.virtual_memory()
    page.gauge("nv_cpu_utilization", "Busy share of this node's cores", {}, psutil.cpu_percent() / 100)
    page.gauge("nv_cpu_memory_total_bytes", "This node's memory", {}, memory.total)
    page.gauge("nv_cpu_memory_used_bytes", "This node's memory in use", {}, memory.total - memory.available)
    _describe_gpus(page, read_gpus(), {})


def _describe_gpus(page: Exposition, gpus: GpuReadings, node_labels: dict[str, object]) -> None:
    for uuid, readings in gpus.items():
        labels = {"gpu_uuid": uuid} | node_labels
        for reading, (name, about) in _GPU_GAUGES.items():
            if reading in readings:
                page.gauge(name, about, labels, readings[reading])
        if "energy_j" in readings:
            page.counter("nv_energy_consumption", "Joules", labels, readings["energy_j"])
