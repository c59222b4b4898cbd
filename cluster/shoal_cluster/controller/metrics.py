"""Which metrics endpoint reports what, so that the sum over all endpoints counts everything once."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from shoal_cluster.controller.checkpoint import Checkpoint
from shoal_cluster.controller.reconcile import State
from shoal_cluster.scheduling.routing_table import Report
from shoal_cluster.scheduling.statistics import Counts, Statistics, add_statistics

Version = tuple[str, int]


@dataclass
class Tally:
    """What has happened on one node."""

    statistics: Statistics = field(default_factory=dict)
    queued: dict[Version, Counter[int]] = field(default_factory=dict)
    sequences: Counter[Version] = field(default_factory=Counter)


@dataclass
class Share:
    """All that one endpoint reports."""

    tallies: dict[str, Tally] = field(default_factory=dict)
    """Its own node's under "", and others' under their IDs."""
    instances: Counter[Version] = field(default_factory=Counter)
    load_s: dict[Version, float] = field(default_factory=dict)
    restarts: dict[str, int] = field(default_factory=dict)


def share_of(state: Checkpoint, reports: Sequence[Report], node: str, address: str) -> Share:
    """Each node's first endpoint reports that node. The first of all also reports the rest of the cluster."""
    endpoints = {(node, address), *((r.about["node"], r.about["metrics"]) for r in reports if "metrics" in r.about)}
    if (node, address) != min(endpoint for endpoint in endpoints if endpoint[0] == node):
        return Share()
    tallies, plans = _tallies(state, reports), state.catalog.serving()
    share = Share({"": tallies.get(node, Tally())})
    for plan in plans:  # A series that starts at zero shows its first increase.
        share.tallies[""].statistics.setdefault(plan.revision.model, {}).setdefault(plan.revision.version, Counts())
    if (node, address) == min(endpoints):
        reporting = {"", *(endpoint[0] for endpoint in endpoints)}
        share.tallies |= {other: tally for other, tally in tallies.items() if other not in reporting}
        ready = Counter(member.seat.revision for member in state.members.values() if member.state is State.READY)
        for revision in (plan.revision for plan in plans):
            share.instances[revision.model, revision.version] = ready[revision.id]
            share.load_s[revision.model, revision.version] = state.catalog.loaded[revision.id].load_s
            share.restarts[revision.model] = state.restarts.get(revision.model, 0)
    return share


def _tallies(state: Checkpoint, reports: Sequence[Report]) -> dict[str, Tally]:
    tallies: dict[str, Tally] = {}
    for node, statistics in (*state.departed.items(), *state.counted.values()):
        add_statistics(tallies.setdefault(node, Tally()).statistics, statistics)
    versions = {plan.revision.id: (plan.revision.model, plan.revision.version) for plan in state.catalog.routable()}
    for report in reports:
        tally = tallies.setdefault(report.about.get("node", ""), Tally())
        for revision in report.queues.keys() & versions.keys():
            tally.queued.setdefault(versions[revision], Counter()).update(report.queues[revision])
        for revision in report.sequences.keys() & versions.keys():
            tally.sequences[versions[revision]] += report.sequences[revision]
    return tallies
