"""The controller's state as others see it: routes, the repository index and the status."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from shoal_cluster.controller.catalog import Entry, Plan
from shoal_cluster.controller.checkpoint import Checkpoint
from shoal_cluster.controller.placement import Node
from shoal_cluster.controller.reconcile import Member, State
from shoal_cluster.core.address import Address
from shoal_cluster.instance.spec import InstanceSpec
from shoal_cluster.scheduling.routing_table import IndexEntry, Report, RevisionInfo
from shoal_cluster.scheduling.statistics import LATENCY_EDGES_S, Counts, Statistics
from shoal_protos.model_config_pb2 import ModelConfig


def revision_routes(state: Checkpoint, addresses: Mapping[str, Address]) -> dict[str, RevisionInfo]:
    routes = {}
    by_revision = _by_revision(state.members.values())
    for plan in state.catalog.routable():
        revision, loaded = plan.revision, state.catalog.loaded[plan.revision.id]
        members = [m for m in by_revision.get(revision.id, ()) if m.name in addresses and not m.seat.passive]
        routes[revision.id] = RevisionInfo(
            revision.model,
            revision.version,
            _with_current_counts(loaded.config, plan),
            revision.labels,
            loaded.recoverable,
            revision.id not in state.catalog.retired,
            {member.name: addresses[member.name] for member in members},
            frozenset(member.name for member in members if member.state is State.DRAINING),
            {member.name: member.seat.policy_name for member in members},
            frozenset(seat.policy_name for seat in plan.seats if not seat.passive),
            loaded.signatures,
            revision.version_labels,
        )
    return routes


def index(state: Checkpoint, failures: Mapping[InstanceSpec, str]) -> list[IndexEntry]:
    members = _by_revision(state.members.values())
    models = sorted(state.catalog.models.items())
    return [row for name, entry in models for row in _index_rows(name, entry, members, failures)]


def status(
    state: Checkpoint,
    entries: Iterable[IndexEntry],
    nodes: Sequence[Node],
    reports: Sequence[Report],
    statistics: Statistics,
) -> dict[str, Any]:
    versions = {plan.revision.id: (plan.revision.model, str(plan.revision.version)) for plan in state.catalog.wanted()}
    queues: dict[tuple[str, str] | None, Counter[int]] = {}
    sequences: Counter[tuple[str, str] | None] = Counter()
    for report in reports:
        for revision, depths in report.queues.items():
            queues.setdefault(versions.get(revision), Counter()).update(depths)
        for revision, count in report.sequences.items():
            sequences[versions.get(revision)] += count
    return {
        "name": state.deployment.settings.name,
        "models": [
            msgspec.structs.asdict(row)
            | {"queued": dict(queues.get(key, {})), "sequences": sequences[key]}
            | {name: getattr(counts, name) for name in ("successes", "failures", "latencies")}
            for row in entries
            for key, counts in [
                ((row.name, row.version), statistics.get(row.name, {}).get(int(row.version or -1), Counts()))
            ]
        ],
        "latency_edges_s": LATENCY_EDGES_S,
        "instances": [_describe(member) for member in state.members.values()],
        "routers": [report.about for report in reports if report.about.get("role") == "router"],
        "stores": [report.about for report in reports if report.about.get("role") == "store"],
        "nodes": [
            {"id": n.id, "address": n.address, "draining": n.draining, "labels": n.labels, "resources": n.total}
            for n in nodes
        ],
        "host_policies": msgspec.to_builtins(state.deployment.settings.host_policies),
    }


def _describe(member: Member) -> dict[str, Any]:
    seat = member.seat
    return {
        "id": member.name,
        "name": seat.name,
        "model": seat.model,
        "version": str(seat.version),
        "state": member.state.value,
        "host_policy": seat.policy_name,
        "node": member.node_id,
        "pid": member.pid,
        "detail": member.detail,
    }


def _by_revision(members: Iterable[Member]) -> dict[str, list[Member]]:
    grouped: dict[str, list[Member]] = {}
    for member in members:
        grouped.setdefault(member.seat.revision, []).append(member)
    return grouped


def _with_current_counts(completed: bytes, plan: Plan) -> bytes:
    """An instance reports the config that it was started with, whose counts may have changed since."""
    config, current = ModelConfig.FromString(completed), plan.revision.parsed_config()
    del config.instance_group[:]
    config.instance_group.extend(current.instance_group)
    config.version_policy.CopyFrom(current.version_policy)
    return config.SerializeToString(deterministic=True)


def _index_rows(
    name: str, entry: Entry, members: Mapping[str, list[Member]], failures: Mapping[InstanceSpec, str]
) -> Iterator[IndexEntry]:
    rows = dict.fromkeys(entry.unloaded_versions, ("UNAVAILABLE", "unloaded"))
    if entry.serving and entry.error:
        rows |= dict.fromkeys(entry.failed_versions, ("UNAVAILABLE", entry.error))
    for plan in entry.candidate:
        details = (m.detail for m in members.get(plan.revision.id, ()) if m.state is State.STARTING)
        rows[plan.revision.version] = ("LOADING", next(filter(None, details), ""))
    for plan in entry.serving:
        own = members.get(plan.revision.id, [])
        if not plan.seats or any(m.state is State.READY and not m.seat.passive for m in own):
            rows[plan.revision.version] = ("READY", entry.error and f"the last load failed: {entry.error}")
        else:
            reasons = (*(failures.get(seat) for seat in plan.seats), *(m.detail for m in own))
            rows[plan.revision.version] = ("UNAVAILABLE", next(filter(None, reasons), "it has no live instance"))
    if entry.error and not entry.serving and not entry.candidate:
        yield IndexEntry(name, str(max(entry.failed_versions, default="")), "UNAVAILABLE", entry.error)
    else:
        yield from (IndexEntry(name, str(version), *rows[version]) for version in sorted(rows))
