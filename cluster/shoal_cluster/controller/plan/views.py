"""The controller's state as others see it: the routing table's revisions, the repository index and the status."""

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

import msgspec

from shoal_cluster.config.options import TRAFFIC
from shoal_cluster.controller.plan.memory import NodeMemory
from shoal_cluster.controller.plan.placement import Node
from shoal_cluster.controller.plan.rollout import shares_of, trial_of
from shoal_cluster.controller.plan.state import ClusterState, InstanceRecord, Lifecycle, ModelRecord, ModelVersion
from shoal_cluster.core.settings import Settings
from shoal_cluster.instance.spec import InstanceSpec
from shoal_cluster.scheduling.routing_table import IndexEntry, Report, RevisionInfo
from shoal_cluster.scheduling.statistics import LATENCY_EDGES_S, Counts, Statistics, TenantCounts
from shoal_protos.model_config_pb2 import ModelConfig


def routable_revisions(
    state: ClusterState,
    on_their_way: Set[InstanceSpec],
    reports: Sequence[Report],
    failed: Mapping[InstanceSpec, str],
    hopeless: Collection[InstanceSpec],
) -> dict[str, RevisionInfo]:
    revisions = {}
    shares = {key: share for model in state.models.values() for key, share in shares_of(model).items()}
    by_revision = _by_revision(state.instances.values())
    for version in state.routable():
        revision, loaded = version.revision, state.loaded(version.revision)
        own = by_revision.get(revision.id, ())
        active = [i for i in own if i.phase in (Lifecycle.READY, Lifecycle.DRAINING) and not i.spec.passive]
        missing = [spec for spec in version.instances if spec in on_their_way]
        faults = [history.last for spec in missing if (history := state.fault_history(spec))]
        revisions[revision.id] = RevisionInfo(
            model=revision.model,
            version=revision.version,
            config=_with_current_groups(loaded.config, revision.config),
            labels=revision.labels,
            recoverable=loaded.recoverable,
            current=revision.id not in state.retired,
            instances={instance.name: instance.address for instance in active if instance.address},
            draining=frozenset(instance.name for instance in active if instance.phase is Lifecycle.DRAINING),
            policies={instance.name: instance.spec.policy_name for instance in active},
            wanted_policies=frozenset(spec.policy_name for spec in version.instances if not spec.passive),
            signatures=loaded.signatures,
            version_labels=revision.version_labels,
            stateful=version.stateful,
            movable=loaded.movable,
            content=loaded.content or revision.id,
            restarting=bool(missing),
            crashed=any(fault.by_model for fault in faults),
            is_investigating=not all(instance.address for instance in active),
            refused=frozenset(digest for report in reports for digest in report.refused.get(revision.id, ())),
            weight=shares.get(revision.id),
            trial=None if revision.id in state.retired else trial_of(state.models[revision.model], revision.id),
            dormant=_is_dormant(version, own, failed),
            can_sleep=version.can_sleep,
            refusal=next(
                (failed[s] for s in version.instances if s in hopeless and version.can_sleep and not active), ""
            ),
        )
    return revisions


def index(state: ClusterState, failures: Mapping[InstanceSpec, str]) -> list[IndexEntry]:
    instances = _by_revision(state.instances.values())
    models = sorted(state.models.items())
    return [row for name, model in models for row in _index_rows(name, model, instances, failures, state.journal_error)]


def status(
    state: ClusterState,
    settings: Settings,
    entries: Iterable[IndexEntry],
    nodes: Sequence[Node],
    reports: Sequence[Report],
    statistics: Statistics,
    memory: Mapping[str, NodeMemory],
) -> dict[str, Any]:
    versions = {v.revision.id: (v.revision.model, str(v.revision.version)) for v in state.wanted()}
    queues: dict[tuple[str, str] | None, Counter[int]] = {}
    sequences: Counter[tuple[str, str] | None] = Counter()
    for report in reports:
        for revision, depths in report.queues.items():
            queues.setdefault(versions.get(revision), Counter()).update(depths)
        for revision, count in report.sequences.items():
            sequences[versions.get(revision)] += count
    models = []
    for row in entries:
        key, counts = (row.name, row.version), statistics.get(row.name, {}).get(int(row.version or -1), Counts())
        models.append(
            msgspec.structs.asdict(row)
            | {"queued": dict(queues.get(key, {})), "sequences": sequences[key]}
            | {"recoveries": counts.failovers}
            | _release_of(state.models.get(row.name), row.version)
            | {"successes": counts.successes, "failures": counts.failures, "latencies": counts.latencies}
        )
    return {
        "name": settings.name,
        "models": models,
        "tenants": _tenants(statistics),
        "latency_edges_s": LATENCY_EDGES_S,
        "instances": [_describe(instance, state, reports) for instance in sorted(state.instances.values(), key=_order)],
        "events": msgspec.to_builtins(state.events),
        "routers": [report.about for report in reports if report.about.get("role") == "router"],
        "journal": journal_status(state, reports),
        "nodes": [
            {"id": n.id, "address": n.address, "draining": n.draining, "labels": n.labels, "resources": n.total}
            | {"memory_budget_bytes": memory[n.id].budget_bytes, "memory_used_bytes": memory[n.id].used_bytes}
            for n in nodes
        ],
        "host_policies": msgspec.to_builtins(settings.host_policies),
    }


def _tenants(statistics: Statistics) -> list[dict[str, Any]]:
    """Returns an entry for each tenant and each model that it has used."""
    totals: dict[tuple[str, str], TenantCounts] = {}
    for model, versions in statistics.items():
        for counts in versions.values():
            for name, own in counts.tenants.items():
                totals.setdefault((name, model), TenantCounts()).add(own)
    return [
        {"name": name, "model": model} | msgspec.structs.asdict(totals[name, model]) for name, model in sorted(totals)
    ]


def journal_status(state: ClusterState, reports: Sequence[Report]) -> dict[str, Any] | None:
    """Returns None while no journal is needed."""
    for report in reports:
        if report.journal:
            return {name: value for name, value in report.about.items() if name != "role"}
    absent = {"location": "", "bytes": 0, "survives": "a restart of its process, which is starting"}
    return (
        absent | {"error": state.journal_error, "node": "", "pid": None}
        if state.needs_journal or state.journal
        else None
    )


def _order(instance: InstanceRecord) -> tuple[str, int, int, str]:
    return instance.spec.model, instance.spec.version, len(instance.spec.name), instance.spec.name


def _describe(instance: InstanceRecord, state: ClusterState, reports: Sequence[Report]) -> dict[str, Any]:
    """Leaves out the address, which holds a secret."""
    spec, history = instance.spec, state.fault_history(instance.spec)
    return {
        "id": instance.name,
        "name": spec.name,
        "model": spec.model,
        "version": str(spec.version),
        "state": instance.phase.value,
        "host_policy": spec.policy_name,
        "node": instance.node_id,
        "pid": instance.pid,
        "shared": instance.is_shared,
        "memory_bytes": instance.memory_bytes,
        "detail": instance.detail,
        "restarts": history.restarts if history else 0,
        "last_fault": history
        and {"time": history.at, "cause": history.last.cause, "request_ids": history.last.request_ids},
        "running_s": max((report.running_s.get(instance.name, 0) for report in reports), default=0),
    }


def _is_dormant(version: ModelVersion, own: Iterable[InstanceRecord], failed: Collection[InstanceSpec]) -> bool:
    is_up = any(instance.phase is Lifecycle.READY and not instance.spec.passive for instance in own)
    return version.can_sleep and not is_up and not any(spec in failed for spec in version.instances)


def _release_of(model: ModelRecord | None, number: str) -> dict[str, Any]:
    """A version that was changed in place has two revisions during its rollout."""
    model = model or ModelRecord()
    own = {v.revision.id: v for v in model.serving if str(v.revision.version) == number}
    shares, rollout = shares_of(model), model.rollout
    return {
        "share": sum(shares.get(key, 0) for key in own) if shares and own else None,
        "rollout": shares[rollout.candidate] if rollout and rollout.candidate in own else None,
        "rolled_back": model.rolled_back if model.serving and model.serving[-1].revision.id in own else "",
        "asleep": bool(own) and all(version.is_asleep for version in own.values()),
    }


def _by_revision(instances: Iterable[InstanceRecord]) -> dict[str, list[InstanceRecord]]:
    grouped: dict[str, list[InstanceRecord]] = {}
    for instance in instances:
        grouped.setdefault(instance.spec.revision, []).append(instance)
    return grouped


@functools.lru_cache(maxsize=4096)
def _with_current_groups(completed: bytes, current: bytes) -> bytes:
    """An instance reports the config that it was started with, whose groups and version policy may have changed."""
    config, latest = ModelConfig.FromString(completed), ModelConfig.FromString(current)
    del config.instance_group[:]
    config.instance_group.extend(latest.instance_group)
    config.version_policy.CopyFrom(latest.version_policy)
    config.parameters.pop(TRAFFIC, None)
    if TRAFFIC in latest.parameters:
        config.parameters[TRAFFIC].CopyFrom(latest.parameters[TRAFFIC])
    return config.SerializeToString(deterministic=True)


def _index_rows(
    name: str,
    model: ModelRecord,
    instances: Mapping[str, list[InstanceRecord]],
    failures: Mapping[InstanceSpec, str],
    journal_error: str,
) -> Iterator[IndexEntry]:
    failed = {number: ("UNAVAILABLE", reason) for number, reason in model.failed_versions.items()}
    if model.error and not model.serving and not model.load:
        rows = failed
        if not rows:
            yield IndexEntry(name, "", "UNAVAILABLE", model.error)
    else:
        rows = dict.fromkeys(model.unloaded_versions, ("UNAVAILABLE", "unloaded")) | (failed if model.serving else {})
    if model.load:
        rows |= {number: ("UNAVAILABLE", reason) for number, reason in model.load.failures.items()}
    for version in model.loading:
        details = (i.detail for i in instances.get(version.revision.id, ()) if i.phase is Lifecycle.STARTING)
        rows[version.revision.version] = ("LOADING", next(filter(None, details), ""))
    for version in model.serving:
        own = instances.get(version.revision.id, [])
        if version.stateful and journal_error:
            rows[version.revision.version] = ("UNAVAILABLE", f"the journal {journal_error}")
        elif (
            not version.instances
            or _is_dormant(version, own, failures)
            or any(i.phase is Lifecycle.READY and not i.spec.passive for i in own)
        ):
            failed_wake = model.failed_starts.get(version.revision.id, "") if version.is_asleep else ""
            note = f"the last load failed: {model.error}" if model.error else ""
            rows[version.revision.version] = ("READY", note or (failed_wake and f"the last wake failed: {failed_wake}"))
        else:
            reasons = (*map(failures.get, version.instances), *(instance.detail for instance in own))
            rows[version.revision.version] = ("UNAVAILABLE", next(filter(None, reasons), "it has no live instance"))
    yield from (IndexEntry(name, str(number), *rows[number]) for number in sorted(rows))
