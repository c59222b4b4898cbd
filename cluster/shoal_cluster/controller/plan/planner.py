"""One step of the controller: from the wanted and the observed state to actions and a routing table.

A step looks only at the models that something has touched, and on the timer also at those that are not settled.
"""

import logging
from collections.abc import Sequence

import msgspec

from shoal_cluster.controller.plan import views
from shoal_cluster.controller.plan.actions import Action, Verb
from shoal_cluster.controller.plan.instances import OUTDATED, InstancePlanner
from shoal_cluster.controller.plan.models import ModelPlanner
from shoal_cluster.controller.plan.placement import Node
from shoal_cluster.controller.plan.reconcile import ready_specs
from shoal_cluster.controller.plan.scaling import Scaling
from shoal_cluster.controller.plan.state import ClusterState, Lifecycle, Load, ModelVersion
from shoal_cluster.controller.plan.subscribers import Subscribers
from shoal_cluster.controller.plan.tables import Tables
from shoal_cluster.core.live_settings import LiveSettings
from shoal_cluster.core.settings import Settings
from shoal_cluster.scheduling.replanning import outlines_of, replanned
from shoal_cluster.scheduling.routing_table import JOURNAL, RoutingTable, SyncRequest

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
        self.instances = InstancePlanner(state, lambda: self.settings, self._actions.append)
        self.tables = Tables()
        self.settled = False
        """Whether the last step left nothing that depends on time, so that only an event calls for another."""
        self.planned: set[str] = set()
        """The models that the last step has looked at."""
        self._ever_planned: set[str] = set()
        self._unsettled: set[str] = set()
        self._sleepers: set[str] = set()
        """The models that have a version which can sleep."""
        self._scaling = Scaling(state, lambda: self.settings, self.subscribers, self.models, self.instances)
        self._idleness = self._scaling.idleness
        self._woken: set[str] = set()
        self._facts: tuple[object, ...] = ()
        """What concerns every model, as it was at the last step."""
        self._journal_due = now
        self._journal_missed_at: float | None = None

    @property
    def routing_table(self) -> RoutingTable | None:
        """The table of the last step. It stays the same object for as long as nothing in it changes."""
        return self.tables.latest

    @property
    def waits_for_reports(self) -> bool:
        """Whether the next report may let an instance start."""
        return bool(self.instances.crowded)

    def take_planned(self) -> set[str]:
        """Returns the models that may have changed since the last call."""
        planned, self._ever_planned = self._ever_planned, set()
        return planned | self.state.touched

    def heard(self, request: SyncRequest, now: float) -> set[str]:
        """Takes a report, and returns the models that have had requests since the last, or still have some."""
        state, report = self.state, request.report
        news = self.subscribers.heard(request, now)
        revisions = self.routing_table.revisions if self.routing_table else {}
        in_use = {key: revisions[key] for key in report.in_use if key in revisions}
        counted = [
            version
            for model, number in (news.counted if news else ())
            for version in state.serving_versions(model)
            if version.revision.version == number
        ]
        self._idleness.used([*in_use, *(version.revision.id for version in counted)], now)
        state.touched.update(version.revision.model for version in counted if version.is_autoscaled)
        state.touched.update(
            i.model for key, i in in_use.items() if i.dormant or any(report.queues.get(key, {}).values())
        )
        if news and news.before.refused != report.refused:
            refusing = (news.before.refused | report.refused).keys() & revisions.keys()
            state.touched.update(revisions[key].model for key in refusing)
        return {*(info.model for info in in_use.values()), *(version.revision.model for version in counted)}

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

    def wake(self, model: str, revision: str, priority: int) -> None:
        if self.state.find_version(model, revision):
            self.state.touched.add(model)
            self._woken.add(revision)
            self.instances.wakes.ask(revision, priority)

    def nodes_to_keep_warm(self, nodes: Sequence[Node]) -> set[str]:
        """A process would keep a node that came on demand from going again."""
        return {node.id for node in nodes if not node.draining} - self.state.on_demand if self._sleepers else set()

    def plan(self, nodes: Sequence[Node], now: float, *, on_timer: bool = True) -> list[Action]:
        """Returns the decisions made since the last call. Save the state before acting on them or publishing."""
        state, reports = self.state, self.subscribers.reports()
        self.subscribers.merge_departed([node.id for node in nodes])
        routed = {report.about.get("node", "") for report in reports if report.about.get("role") == "router"}
        self.instances.note_nodes(nodes, routed, now)
        in_use = self._woken.union(
            *(r.in_use for r in reports), *(filter(r.sequences.get, r.sequences) for r in reports)
        )
        self._woken = set()
        waits_for_journal = self._review_journal(now)
        self._touch_what_is_due(on_timer=on_timer)
        if on_timer:
            self._scaling.put_to_sleep(nodes, in_use, now)
        self.instances.review(part := state.of(state.touched), now)
        self._conclude_loads(part, nodes)
        self.models.releases.review(part, reports, now)
        part = state.of(state.touched)
        scaling = self._scaling.autoscale(part, nodes, now)
        self._scaling.wake_what_is_used(part, nodes, in_use)
        self.instances.reconcile(self.subscribers.released, self.models.release_retired(self.subscribers.released), now)
        self._idleness.follow(state.of(state.touched), now)
        if on_timer or self.instances.wakes.waiting or self.instances.crowded:
            self._scaling.admit(nodes, in_use, now)
        self._conclude_step(scaling, now)
        is_timed = self._unsettled or self._idleness or self.instances.suspects_a_node
        self.settled = not (is_timed or waits_for_journal)
        actions = self._actions.copy()
        self._record_events(actions, now)
        self._actions.clear()
        return actions

    def _touch_what_is_due(self, *, on_timer: bool) -> None:
        state = self.state
        facts = self.settings, self.instances.generation, state.journal is None, state.journal_error
        if facts != self._facts:
            self._facts = facts
            state.touched.update(state.models)
        if on_timer:
            state.touched |= self._unsettled
        elif self.waits_for_reports:
            state.touched.update(i.spec.model for i in state.instances.values() if i.phase is Lifecycle.DRAINING)
        if any((load := state.models[name].load) and load.atomic for name in state.touched):
            state.touched.update(name for name, model in state.models.items() if model.load and model.load.atomic)

    def _conclude_step(self, scaling: set[str], now: float) -> None:
        state = self.state
        part, self.planned, state.touched = state.of(state.touched), state.touched, set()
        self._ever_planned |= self.planned
        self._idleness.follow(part, now)
        waiting = {name for name, model in part.models.items() if model.load or model.rollout}
        waiting.update(old.version.revision.model for old in part.retired.values())
        self._unsettled = (self._unsettled - self.planned) | waiting | scaling | self.instances.unsettled(part)
        self._sleepers -= self.planned
        self._sleepers.update(version.revision.model for version in part.serving() if version.can_sleep)
        self._update_routing_table(part, now)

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

    def _conclude_loads(self, part: ClusterState, nodes: Sequence[Node]) -> None:
        ready, failures = ready_specs(part.instances.values()), self.instances.failures

        def failure_of(version: ModelVersion) -> str:
            if version.is_asleep and version not in self.state.serving_versions(version.revision.model):
                return self._scaling.why_it_could_never_wake(version, nodes)
            return next(filter(None, map(failures.get, version.instances)), "")

        def is_ready(version: ModelVersion) -> bool:
            return (self.state.journal is not None or not version.stateful) and ready.issuperset(version.instances)

        self.models.conclude_loads(part, failure_of, is_ready)

    def _record_events(self, actions: list[Action], now: float) -> None:
        for action in (action for action in actions if action.is_event):
            self.state.record(str(action).partition("\n")[0], now, logging.getLevelName(action.log_level).lower())
        for model, count in (+self.subscribers.failovers).items():
            self.state.record(f"recovered {count} sequence{'s' * (count > 1)} of model {model!r}", now)
        self.subscribers.failovers.clear()

    def _update_routing_table(self, part: ClusterState, now: float) -> None:
        state, instances, previous = self.state, self.instances, self.routing_table or RoutingTable()
        facts = instances.on_their_way(part), self.subscribers.reports(), instances.failures, instances.hopeless
        own = RoutingTable(
            revisions=views.routable_revisions(part, *facts),
            index=views.index(part, instances.failures),
            failed=[name for name, model in part.models.items() if model.error and not model.serving],
        )
        # A digest that a router has refused must leave the table even if that router says no more.
        self._unsettled.update(info.model for info in own.revisions.values() if info.refused)
        changed = self.tables.differing(part.models, own)
        heading = RoutingTable(
            serial=previous.serial,
            journal=state.journal,
            live_settings=state.live_settings,
            opened=state.opened,
            journal_error=state.journal_error,
            replanned=self._replanned(previous, part, own, now),
        )
        # A serial that a drain waits to see acknowledged must be published, even if nothing else differs.
        awaited = state.serial in (
            *(retired.serial for retired in part.retired.values()),
            *(instance.drain_serial for instance in part.instances.values()),
            *self.subscribers.awaited.values(),
        )
        if awaited or changed or heading != self.tables.heading():
            self.tables.publish(msgspec.structs.replace(heading, serial=state.serial), changed)
            state.serial += 1

    def _replanned(self, previous: RoutingTable, part: ClusterState, own: RoutingTable, now: float) -> list[str]:
        before = [info for info in previous.revisions.values() if info.model in part.models]
        if previous.serial and not previous.replanned and outlines_of(before) == outlines_of(own.revisions.values()):
            return []
        revisions = previous.updated(part.models, own).revisions.values()
        return replanned(self.state.plans, revisions, now, self.settings.retry_window_secs)
