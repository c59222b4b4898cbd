"""Decides how many instances each version should have: by its load, by its idleness, and to make room for others."""

from collections.abc import Callable, Iterator, Sequence

from shoal_cluster.config.options import ModelOptions
from shoal_cluster.controller.plan import placement
from shoal_cluster.controller.plan.autoscale import Autoscaler
from shoal_cluster.controller.plan.instance_groups import expand
from shoal_cluster.controller.plan.instances import InstancePlanner
from shoal_cluster.controller.plan.models import ModelPlanner
from shoal_cluster.controller.plan.placement import Node
from shoal_cluster.controller.plan.reconcile import ready_specs
from shoal_cluster.controller.plan.sleep import Idleness
from shoal_cluster.controller.plan.state import ClusterState, Lifecycle, ModelVersion
from shoal_cluster.controller.plan.subscribers import Subscribers
from shoal_cluster.controller.plan.wakes import too_large
from shoal_cluster.core.settings import Settings

_REPORTS_AGE_S = 2  # What has happened since may not be in the routers' reports yet, or in the journal's.


class Scaling:
    """`in_use` is always the revisions that have requests or sequences."""

    def __init__(
        self,
        state: ClusterState,
        settings: Callable[[], Settings],
        subscribers: Subscribers,
        models: ModelPlanner,
        instances: InstancePlanner,
    ) -> None:
        self._state = state
        self._settings = settings
        self._subscribers = subscribers
        self._models = models
        self._instances = instances
        self._autoscalers: dict[str, dict[str, Autoscaler]] = {}
        self.idleness = Idleness()

    def why_it_could_never_wake(self, version: ModelVersion, nodes: Sequence[Node]) -> str:
        memory = self._instances.memory
        budgets = {node.id: memory.budget_of(node, self._settings().model_memory_bytes) for node in nodes}
        if memory.least_bytes(version) < min(budgets.values(), default=0):
            return ""
        awake = expand(version.revision, self._settings(), nodes, 1)
        rooms = [budgets[node.id] for node in nodes if placement.suits(awake.instances[0], node)]
        needed_bytes = memory.least_bytes(awake)
        return too_large(awake, needed_bytes, max(rooms)) if rooms and needed_bytes >= max(rooms) else ""

    def autoscale(self, part: ClusterState, nodes: Sequence[Node], now: float) -> set[str]:
        """Returns the models whose instance count may change without any further report."""
        known = {key: scaler for name in part.models for key, scaler in self._autoscalers.pop(name, {}).items()}
        may_change = {
            v.revision.model for v in part.serving() if v.is_autoscaled and v.scale > max(v.min_scale or 0, 1)
        }
        # The requests that have waited for a wake say nothing of how many instances are needed.
        settled = {i.spec.revision for i in part.instances.values() if i.address and now > i.since + _REPORTS_AGE_S}
        awake = (v for v in part.serving() if v.instances and (v.revision.id in settled or not v.can_sleep))
        if not (autoscaled := [version for version in awake if version.is_autoscaled]):
            return may_change
        reports, ready = self._subscribers.reports(), ready_specs(part.instances.values())
        in_use = {name for report in reports for name in report.in_use}
        occupied = {instance.spec for instance in part.instances.values() if instance.name in in_use}
        for version in autoscaled:
            revision, count = version.revision, len(version.instances)
            scaler = known.get(revision.id) or Autoscaler(ModelOptions.of(revision.parsed_config()))
            self._autoscalers.setdefault(revision.model, {})[revision.id] = scaler
            counts = self._subscribers.counts_of(revision.model, revision.version)
            waiting = sum(sum(report.queues.get(revision.id, {}).values()) for report in reports)
            if waiting:
                may_change.add(revision.model)
            usable = ready.intersection(version.instances)
            has_vacant = version.stateful and not usable <= occupied
            if change := scaler.wanted(counts, waiting, count, len(usable), now, has_vacant=has_vacant) - count:
                scaled = expand(revision, self._settings(), nodes, max(version.scale + change, 1))
                if scaled != version:
                    reason = "requests wait longer than the target" if change > 0 else "fewer would have been enough"
                    self._models.rescale(scaled, reason)
        return may_change

    def wake_what_is_used(self, part: ClusterState, nodes: Sequence[Node], in_use: set[str]) -> None:
        for version in part.routable():
            if version.is_asleep and version.revision.id in in_use:
                self._models.rescale(expand(version.revision, self._settings(), nodes, 1), "a request has come")

    def put_to_sleep(self, nodes: Sequence[Node], in_use: set[str], now: float) -> None:
        starting = (i for i in self._state.instances.values() if i.phase is Lifecycle.STARTING and i.pid)
        self.idleness.used(
            [*in_use, *(i.spec.revision for i in starting if i.spec not in self._instances.failures)], now
        )
        for version, idle_s in self.idleness.least_recent(now):
            if version.can_sleep and idle_s >= version.idle_s and self._serves(version):
                self._shrink(version, nodes, f"it has been idle for {version.idle_s:g} s")

    def admit(self, nodes: Sequence[Node], in_use: set[str], now: float) -> None:
        if evicted := self._instances.admit(self._evictable(in_use, now), now):
            for version in evicted:
                self._shrink(version, nodes, "it is idle, and its node needs the memory")
            self._instances.reconcile(self._subscribers.released, {}, now)

    def _evictable(self, in_use: set[str], now: float) -> Iterator[ModelVersion]:
        """An instance that has just woken counts as busy until every router has had the chance to use it."""
        seen = min((report.serial for report in self._subscribers.reports()), default=self._state.serial)
        instances = self._state.instances.values()
        new = {
            i.spec.revision for i in instances if i.ready_serial > seen or (i.phase is Lifecycle.STARTING and i.node_id)
        }
        for version, idle_s in self.idleness.least_recent(now):
            is_busy = version.revision.id in in_use or (version.stateful and idle_s < _REPORTS_AGE_S)
            if not is_busy and version.revision.id not in new:
                yield version

    def _shrink(self, version: ModelVersion, nodes: Sequence[Node], reason: str) -> None:
        self._models.rescale(expand(version.revision, self._settings(), nodes, 0), reason)

    def _serves(self, version: ModelVersion) -> bool:
        """A version that is being loaded does not sleep for being idle, as it may not have been opened yet."""
        model = self._state.models[version.revision.model]
        return version in model.serving and version not in model.loading
