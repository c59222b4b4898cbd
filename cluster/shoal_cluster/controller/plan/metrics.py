"""Decides which metrics endpoint reports what, so that the sum over all endpoints counts everything once."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import msgspec

from shoal_cluster.controller.plan.placement import Node
from shoal_cluster.controller.plan.state import ClusterState, Lifecycle
from shoal_cluster.controller.plan.views import journal_status
from shoal_cluster.core.custom_metrics import Series
from shoal_cluster.scheduling.routing_table import Report, RoutingTable
from shoal_cluster.scheduling.statistics import Counts, Statistics, add_statistics

Version: TypeAlias = tuple[str, int]
GpuReadings: TypeAlias = dict[str, dict[str, float]]
"""What each of a node's GPUs measures, by its UUID."""


class NodeMetrics(msgspec.Struct):
    """The counts, the waiting requests and the open sequences of one node."""

    statistics: Statistics = {}
    queued: dict[Version, dict[int, int]] = {}
    sequences: dict[Version, int] = {}


class EndpointMetrics(msgspec.Struct):
    """Everything that one metrics endpoint reports."""

    nodes: dict[str, NodeMetrics] = {}
    """Its own node is under "", and other nodes are under their IDs."""
    ready_instances: dict[Version, int] = {}
    load_s: dict[Version, float] = {}
    restarts: dict[str, int] = {}
    controller_up: bool = True
    journal: dict[str, Any] | None = None
    gpus: dict[str, GpuReadings] = {}
    """The GPUs of nodes that have no endpoint."""
    is_first: bool = False
    """Whether this endpoint reports what belongs to the whole cluster."""
    custom: list[Series] = []


def endpoint_metrics(
    state: ClusterState, reports: Sequence[Report], node: str, address: str, without: str = ""
) -> EndpointMetrics:
    """Each node's first endpoint reports that node. The first of all also reports the rest of the cluster.

    The counts of the subscriber named by `without` are left out, for it to add with `with_own_counts`.
    """
    endpoints = {(node, address), *_endpoints(reports)}
    if (node, address) != min(endpoint for endpoint in endpoints if endpoint[0] == node):
        return EndpointMetrics()
    by_node, serving = _by_node(state, reports, without), [version.revision for version in state.serving()]
    metrics = EndpointMetrics({"": by_node.get(node, NodeMetrics())})
    for revision in serving:  # Prometheus sees the first increase only of a series that starts at zero.
        metrics.nodes[""].statistics.setdefault(revision.model, {}).setdefault(revision.version, Counts())
    if (node, address) == min(endpoints):
        reporting = {"", *(endpoint[0] for endpoint in endpoints)}
        metrics.nodes |= {other: counts for other, counts in by_node.items() if other not in reporting}
        metrics.is_first = True
        metrics.journal = journal_status(state, reports)
        ready = Counter(i.spec.revision for i in state.instances.values() if i.phase is Lifecycle.READY)
        for revision in serving:
            metrics.ready_instances[revision.model, revision.version] = ready[revision.id]
            metrics.load_s[revision.model, revision.version] = state.loaded(revision).load_s
            metrics.restarts[revision.model] = state.models[revision.model].restarts
    return metrics


def gpu_nodes_to_read(
    state: ClusterState, reports: Sequence[Report], nodes: Sequence[Node], node: str, address: str
) -> set[str]:
    """The first endpoint of all reports the GPUs of the nodes that have none.

    An empty node that came on demand is left alone, because reading it would keep it from going idle.
    """
    endpoints = {(node, address), *_endpoints(reports)}
    if (node, address) != min(endpoints):
        return set()
    idle = state.on_demand - {instance.node_id for instance in state.instances.values()}
    return {n.id for n in nodes if n.total.get("GPU")} - idle - {endpoint[0] for endpoint in endpoints}


def with_own_counts(metrics: EndpointMetrics, own: Statistics) -> EndpointMetrics:
    """Adds a router's counts to its node's, unless another endpoint reports that node."""
    if "" not in metrics.nodes:
        return metrics
    total = add_statistics(add_statistics({}, metrics.nodes[""].statistics), own)
    node = msgspec.structs.replace(metrics.nodes[""], statistics=total)
    return msgspec.structs.replace(metrics, nodes=metrics.nodes | {"": node})


def without_controller(last: EndpointMetrics | None, own: Report, table: RoutingTable) -> EndpointMetrics:
    """Returns what a router reports while the controller is down, given the controller's last answer to it.

    The counters of other processes stand still, since a lower value would read as a reset. Their gauges are dropped.
    """
    last = last or EndpointMetrics({"": NodeMetrics()})
    nodes = {node: NodeMetrics(metrics.statistics) for node, metrics in last.nodes.items()}
    if "" in nodes:
        _add_gauges(nodes[""], own, {key: (info.model, info.version) for key, info in table.revisions.items()})
    frozen = EndpointMetrics(nodes, load_s=last.load_s, restarts=last.restarts, controller_up=False)
    return with_own_counts(frozen, own.statistics)


def _endpoints(reports: Sequence[Report]) -> list[tuple[str, str]]:
    return [(report.about["node"], report.about["metrics"]) for report in reports if "metrics" in report.about]


def _by_node(state: ClusterState, reports: Sequence[Report], without: str) -> dict[str, NodeMetrics]:
    by_node: dict[str, NodeMetrics] = {}
    counted = (counts for subscriber, counts in state.counted.items() if subscriber != without)
    for node, statistics in (*state.departed.items(), *counted):
        add_statistics(by_node.setdefault(node, NodeMetrics()).statistics, statistics)
    versions = {v.revision.id: (v.revision.model, v.revision.version) for v in state.routable()}
    for report in reports:
        _add_gauges(by_node.setdefault(report.about.get("node", ""), NodeMetrics()), report, versions)
    return by_node


def _add_gauges(metrics: NodeMetrics, report: Report, versions: Mapping[str, Version]) -> None:
    for revision in report.queues.keys() & versions.keys():
        queued = metrics.queued.setdefault(versions[revision], {})
        for level, depth in report.queues[revision].items():
            queued[level] = queued.get(level, 0) + depth
    for revision in report.sequences.keys() & versions.keys():
        version = versions[revision]
        metrics.sequences[version] = metrics.sequences.get(version, 0) + report.sequences[revision]
