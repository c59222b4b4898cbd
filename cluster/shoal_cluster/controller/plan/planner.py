"""One step of the controller: from the wanted and the observed state to actions and a routing table."""

import logging
from collections import Counter
from collections.abc import Sequence

import msgspec

from shoal_cluster.config.options import ModelOptions
from shoal_cluster.controller.plan import views
from shoal_cluster.controller.plan.actions import Action, Verb
from shoal_cluster.controller.plan.autoscale import Autoscaler
from shoal_cluster.controller.plan.instance_groups import expand
from shoal_cluster.controller.plan.instances import OUTDATED, InstancePlanner
from shoal_cluster.controller.plan.models import ModelPlanner
from shoal_cluster.controller.plan.placement import Node
from shoal_cluster.controller.plan.reconcile import ready_specs
from shoal_cluster.controller.plan.sleep import IdleClock
from shoal_cluster.controller.plan.state import ClusterState, Lifecycle, Load, ModelVersion
from shoal_cluster.controller.plan.subscribers import Subscribers
from shoal_cluster.core.live_settings import LiveSettings
from shoal_cluster.core.settings import Settings
from shoal_cluster.scheduling.replanning import replanned
from shoal_cluster.scheduling.routing_table import JOURNAL, RoutingTable
from shoal_cluster.scheduling.statistics import Counts

_STALE_SAMPLE_S = 5
_JOURNAL_START_S = 10
_JOURNAL_RESTART_S = 6
_JOURNAL_HUNG_S = 60  # A process that runs may be committing or migrating a great deal.


class Planner:
    """Owns the cluster's state. Its parts record events, and `plan` returns what to do about them."""

    def __init__(self, state: ClusterState, settings: Settings, now: float) -> None:
        self.state = state
        self.settings = settings
        self._actions: list[Action] = []
        self.subscribers = Subscribers(state, now)
        self.models = ModelPlanner(state, self._actions.append)
        self.instances = InstancePlanner(state, self._actions.append)
        self.routing_table: RoutingTable | None = None
        """The table of the last step. It stays the same object for as long as nothing in it changes."""
        self.settled = False
        """Whether the last step left nothing that depends on time, so that only an event calls for another."""
        self._autoscalers: dict[str, Autoscaler] = {}
        self._idle: dict[str, IdleClock] = {}
        self._woken: set[str] = set()
        self._failovers = self._count_failovers()
        self._planned_at = self._journal_due = now
        self._journal_missed_at: float | None = None

    def begin_load(self, name: str, load: Load, *, implicit: bool = False) -> None:
        """Raises ConfigError for an ensemble that does not fit the models of its steps."""
        self.instances.forget_failures(spec for version in load.versions for spec in version.instances)
        self.models.begin_load(name, load, implicit=implicit)
        for version in load.versions:
            if version.revision.id in self.state.retired and not self.state.serving_versions(name):
                self.instances.renew(version.revision.id)

    def set_live_settings(self, live_settings: LiveSettings) -> None:
        self.state.live_settings = live_settings

    def need_journal(self) -> None:
        self.state.needs_journal = True

    def wake(self, revision: str) -> None:
        self._woken.add(revision)

    def nodes_to_keep_warm(self, nodes: Sequence[Node]) -> set[str]:
        """A process would keep a node that came on demand from going again."""
        if not any(version.min_scale == 0 for version in self.state.serving()):
            return set()
        return {node.id for node in nodes if not node.draining} - self.state.on_demand

    def plan(self, nodes: Sequence[Node], now: float) -> list[Action]:
        """Returns the decisions made since the last call. Save the state before acting on them or publishing."""
        self.subscribers.merge_departed([node.id for node in nodes])
        routed = {r.about.get("node", "") for r in self.subscribers.reports() if r.about.get("role") == "router"}
        self.instances.review(nodes, routed, self.settings, now)
        self.models.conclude_loads(self._failure_of, self._is_ready)
        rolling_out = self.models.releases.review(self.subscribers.reports(), now)
        scaling = self._autoscale(nodes, now) | self._sleep_and_wake(nodes, now) | rolling_out
        retired = self.models.release_retired(self.subscribers.released)
        self.instances.reconcile(self.subscribers.released, retired, now)
        waits_for_journal = self._review_journal(now)
        self._update_routing_table(now)
        self.settled = self.instances.settled and not (waits_for_journal or scaling or self.state.retired)
        self._planned_at = now
        actions = self._actions.copy()
        self._record_events(actions, now)
        self._actions.clear()
        return actions

    def _review_journal(self, now: float) -> bool:
        """Returns whether the journal is outdated, or wanted and silent. Starting it again does no harm if it runs."""
        state, awaited = self.state, self.subscribers.awaited
        for name in list(awaited):
            if name not in state.retired and name not in state.instances:
                del awaited[name]
        missing = (state.needs_journal or bool(self.settings.journal)) and not self.subscribers.has_journal()
        outdated = state.journal is not None and self.instances.generation not in ("", state.journal.generation)
        if (missing or outdated) and now >= self._journal_due:
            self._journal_due = now + _JOURNAL_START_S
            verb, reason = (Verb.START_JOURNAL, "it is needed") if missing else (Verb.UPGRADE_JOURNAL, OUTDATED)
            self._actions.append(Action(verb, JOURNAL, "the journal", reason))
        self._watch_journal(missing, now)
        return missing or outdated

    def _watch_journal(self, missing: bool, now: float) -> None:
        """A journal that is only starting, or restarting after a crash, makes no model unready."""
        if not missing:
            self._journal_missed_at = None
            return
        self._journal_missed_at = self._journal_missed_at or now
        missed_s = now - self._journal_missed_at
        if missed_s >= (_JOURNAL_RESTART_S if self.state.journal else _JOURNAL_HUNG_S):
            self.state.journal_error = "has no process that answers"
        if missed_s >= _JOURNAL_HUNG_S and self.state.journal:
            self._journal_missed_at = now
            reason = f"it has not answered for {_JOURNAL_HUNG_S} s"
            self._actions.append(Action(Verb.KILL_JOURNAL, JOURNAL, "the journal's process", reason))

    def _failure_of(self, version: ModelVersion) -> str:
        return next(filter(None, map(self.instances.failures.get, version.instances)), "")

    def _is_ready(self, version: ModelVersion) -> bool:
        own = (i for i in self.state.instances.values() if i.spec.revision == version.revision.id)
        has_journal = self.state.journal is not None or not version.stateful
        return has_journal and ready_specs(own).issuperset(version.instances)

    def _autoscale(self, nodes: Sequence[Node], now: float) -> bool:
        """Returns whether an instance count may change without any further report."""
        # There are no steps while the server is idle, and a sample from before that would distort the averages.
        known = self._autoscalers if now < self._planned_at + _STALE_SAMPLE_S else {}
        self._autoscalers = {}
        if not (autoscaled := [v for v in self.state.serving() if v.min_scale is not None and v.instances]):
            return False
        statistics, reports = self.subscribers.statistics(), self.subscribers.reports()
        ready, may_change = ready_specs(self.state.instances.values()), False
        in_use = {name for report in reports for name in report.in_use}
        occupied = {instance.spec for instance in self.state.instances.values() if instance.name in in_use}
        for version in autoscaled:
            revision, count = version.revision, len(version.instances)
            scaler = known.get(revision.id) or Autoscaler(ModelOptions.of(revision.parsed_config()))
            self._autoscalers[revision.id] = scaler
            counts = statistics.get(revision.model, {}).get(revision.version, Counts())
            waiting = sum(sum(report.queues.get(revision.id, {}).values()) for report in reports)
            may_change |= waiting > 0 or version.scale != version.min_scale
            usable = ready.intersection(version.instances)
            has_vacant = version.stateful and not usable <= occupied
            if change := scaler.wanted(counts, waiting, count, len(usable), now, has_vacant=has_vacant) - count:
                scaled = expand(revision, self.settings.host_policies, nodes, max(version.scale + change, 1))
                if scaled != version:
                    reason = "requests wait longer than the target" if change > 0 else "fewer would have been enough"
                    self.models.rescale(scaled, reason)
        return may_change

    def _sleep_and_wake(self, nodes: Sequence[Node], now: float) -> bool:
        """Returns whether some model is awake and could go to sleep."""
        woken, self._woken, clocks, self._idle = self._woken, set(), self._idle, {}
        sleepers = [version for version in self.state.routable() if version.min_scale == 0]
        reports, policies = self.subscribers.reports(), self.settings.host_policies
        in_use = woken.union(*(r.in_use for r in reports), *(filter(r.sequences.get, r.sequences) for r in reports))
        loading = (i.spec for i in self.state.instances.values() if i.phase is Lifecycle.STARTING and i.pid)
        starting = {spec.revision for spec in loading if spec not in self.instances.failures}
        statistics = self.subscribers.statistics() if sleepers else {}
        for version in sleepers:
            revision = version.revision
            if not version.is_asleep and revision.id not in self.state.retired:
                counts = statistics.get(revision.model, {}).get(revision.version, Counts())
                clock = self._idle[revision.id] = clocks.get(revision.id) or IdleClock()
                idle_s = clock.idle_s(counts.successes + counts.failures, revision.id in in_use | starting, now)
                if idle_s >= (delay_s := ModelOptions.of(revision.parsed_config()).scale_down_delay_secs):
                    self.models.rescale(expand(revision, policies, nodes, 0), f"it has been idle for {delay_s:g} s")
            elif version.is_asleep and revision.id in in_use:
                self.models.rescale(expand(revision, policies, nodes, 1), "a request has come")
        return bool(self._idle)

    def _record_events(self, actions: list[Action], now: float) -> None:
        for action in (action for action in actions if action.is_event):
            self.state.record(str(action).partition("\n")[0], now, logging.getLevelName(action.log_level).lower())
        before, self._failovers = self._failovers, self._count_failovers()
        for model, count in (self._failovers - before).items():
            self.state.record(f"recovered {count} sequence{'s' * (count > 1)} of model {model!r}", now)

    def _count_failovers(self) -> Counter[str]:
        state, total = self.state, Counter[str]()
        for statistics in (*state.departed.values(), *(counted for _, counted in state.counted.values())):
            total.update({model: sum(c.failovers for c in counts.values()) for model, counts in statistics.items()})
        return total

    def _update_routing_table(self, now: float) -> None:
        state, previous = self.state, self.routing_table
        revisions = views.routable_revisions(
            state, self.instances.on_their_way(), self.subscribers.reports(), self.instances.failures
        )
        table = RoutingTable(
            serial=state.serial,
            revisions=revisions,
            index=views.index(state, self.instances.failures),
            failed=[name for name, model in state.models.items() if model.error and not model.serving],
            journal=state.journal,
            live_settings=state.live_settings,
            opened=state.opened,
            journal_error=state.journal_error,
            replanned=replanned(state.plans, revisions.values(), now, self.settings.retry_window_secs),
        )
        # A serial that a drain waits to see acknowledged must be published, even if nothing else differs.
        awaited = state.serial in (
            *(retired.serial for retired in state.retired.values()),
            *(instance.drain_serial for instance in state.instances.values()),
            *self.subscribers.awaited.values(),
        )
        if awaited or not previous or msgspec.structs.replace(previous, serial=state.serial) != table:
            self.routing_table = table
            state.serial += 1
