"""Decides where instances start, and when they are replaced, drained and stopped."""

import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence

from shoal_cluster.controller.plan import placement
from shoal_cluster.controller.plan.actions import Action, Verb, describe_node
from shoal_cluster.controller.plan.placement import Node
from shoal_cluster.controller.plan.reconcile import Backoff, ready_specs, reconcile
from shoal_cluster.controller.plan.state import ClusterState, InstanceRecord, Phase
from shoal_cluster.instance.spec import Condition, Health, InstanceSpec

_SUSPECTED_S = 70  # Ray takes up to this long to declare a silent node dead.


class InstancePlanner:
    """Keeps one working actor for each wanted instance. Events about an actor that is stopping are ignored."""

    def __init__(self, state: ClusterState, emit: Callable[[Action], None]) -> None:
        self._state = state
        self._emit = emit
        self._nodes: Sequence[Node] = []
        self._suspected_until: dict[str, float] = {}
        self._backoff = Backoff()
        self._replacing: set[InstanceSpec] = set()
        self.failures: dict[InstanceSpec, str] = {}
        """Why the latest actor of each instance did not become ready."""
        self.settled = False
        """Whether every wanted instance was ready at the last step, and no other actor was left."""

    def reported(self, name: str, health: Health, now: float) -> None:
        if (instance := self._live(name)) is None:
            return
        instance.node_id, instance.pid = health.node_id, health.pid
        if not instance.replaced:
            instance.detail = health.detail
        if health.condition is Condition.FAILED:
            self._lose(instance, health.detail, now)
        elif health.address and health.loaded:
            instance.address, self._state.loaded[instance.spec.revision] = health.address, health.loaded
            if instance.phase is Phase.STARTING:
                self.failures.pop(instance.spec, None)
                instance.phase, instance.since = Phase.READY, now
            if health.condition is Condition.UNHEALTHY and instance.phase is Phase.READY and not instance.replaced:
                self._count_fault(instance, now)
                self._replace(instance, health.detail)
                if placement.reservations(instance.spec.policy):
                    self._drain(instance, "its successor may need the resources that it has reserved")
        elif health.detail:
            self._decide(Verb.REPORT_PROGRESS, instance, health.detail)

    def lost(self, name: str, reason: str, now: float) -> None:
        """Records that an actor died, or that Ray refused to start it."""
        if instance := self._live(name):
            self._lose(instance, reason, now)

    def unresponsive(self, name: str, now: float, *, node_answers: bool) -> None:
        """Records that an actor is silent, and that its process is paused or gone or its node is silent too."""
        if (instance := self._live(name)) is None:
            return
        if not node_answers:
            self._suspected_until[instance.node_id] = now + _SUSPECTED_S
        if not node_answers and instance.phase is Phase.STARTING:
            # A busy node is no fault of the model, so the load goes on, on a better node if there is one.
            if self._choose(instance.spec, only_trusted=True):
                self._replace(instance, f"{describe_node(instance.node_id)} does not answer")
                self._stop(instance, instance.detail)
        elif instance.pid:
            spec = instance.spec
            self._lose(instance, f"model {spec.model!r}: instance {spec.name} has stopped answering", now)

    def gone(self, name: str) -> None:
        """Forgets an actor that has been killed, or that a restarted controller did not find."""
        self._state.instances.pop(name, None)

    def forget_failures(self, specs: Iterable[InstanceSpec]) -> None:
        for spec in specs:
            self.failures.pop(spec, None)

    def review(self, nodes: Sequence[Node], placement_timeout_s: float, now: float) -> None:
        """Replaces the instances whose node is leaving, and looks for a node for those that have none."""
        self._nodes = nodes
        self._suspected_until = {node: until for node, until in self._suspected_until.items() if until > now}
        draining = {node.id: node.draining for node in nodes}
        for instance in self._state.instances.values():
            if instance.replaced or instance.phase not in (Phase.STARTING, Phase.READY):
                continue
            if not instance.node_id:
                self._place(instance)
                if not instance.node_id and now > instance.since + placement_timeout_s:
                    remedy = "add such a node or change the policy"
                    self._lose(instance, f"model {instance.spec.model!r}: {instance.detail}; {remedy}", now)
            elif draining.get(instance.node_id, True):
                fate = "is being drained" if instance.node_id in draining else "has left the cluster"
                self._replace(instance, f"{describe_node(instance.node_id)} {fate}")

    def reconcile(self, is_released: Callable[[str, int], bool], retired: Mapping[str, str], now: float) -> None:
        """`retired` says why each revision that has just been released is no longer wanted."""
        state = self._state
        wanted = dict.fromkeys(spec for version in state.wanted() for spec in version.instances)
        self._backoff.keep_only(wanted)
        self._replacing.intersection_update(wanted)
        self.failures = {spec: reason for spec, reason in self.failures.items() if spec in wanted}
        difference = reconcile(
            wanted,
            (spec for version in state.routable() for spec in version.instances),
            state.instances.values(),
            lambda spec: self._backoff.allows(spec, now),
            lambda instance: is_released(instance.name, instance.drain_serial),
        )
        for instance in difference.drain:
            surplus = "another instance has taken its place" if instance.replaced else "its model no longer needs it"
            self._drain(instance, retired.get(instance.spec.revision, surplus))
        for instance in difference.stop:
            self._stop(instance, "it is drained" if instance.phase is Phase.DRAINING else "it is no longer wanted")
        for spec in difference.start:
            name = f"{spec.name}/{spec.version}/{uuid.uuid4().hex[:8]}"
            state.instances[name] = InstanceRecord(name, spec, now)
            self._place(state.instances[name])
        self.settled = len(state.instances) == len(wanted) == len(ready_specs(state.instances.values()))

    def _live(self, name: str) -> InstanceRecord | None:
        instance = self._state.instances.get(name)
        return instance if instance and instance.phase is not Phase.STOPPING else None

    def _placed(self) -> list[InstanceRecord]:
        return [instance for instance in self._state.instances.values() if instance.node_id]

    def _choose(self, spec: InstanceSpec, *, only_trusted: bool = False) -> Node | None:
        trusted = [node for node in self._nodes if node.id not in self._suspected_until]
        choice = placement.choose_node(spec, trusted, self._placed())
        return choice if choice or only_trusted else placement.choose_node(spec, self._nodes, self._placed())

    def _place(self, instance: InstanceRecord) -> None:
        """An actor for which no node fits is started all the same, so that the autoscaler sees its demand."""
        spec = instance.spec
        if node := self._choose(spec):
            instance.node_id, instance.detail = node.id, ""
        elif (detail := placement.explain(spec, self._nodes, self._placed())) != instance.detail:
            instance.detail = detail
            self._decide(Verb.WAIT_FOR_NODE, instance, detail)
        if not instance.launched and (node or not placement.names_a_device(spec)):
            instance.launched = True
            where = describe_node(node.id) if node else "the first node that fits"
            self._emit(Action(Verb.START_INSTANCE, instance.name, f"{_describe(spec)} on {where}", self._why(spec)))
            self._replacing.discard(spec)

    def _why(self, spec: InstanceSpec) -> str:
        if spec in self._replacing:
            return "it takes the place of another"
        serves = any(v.revision.id == spec.revision for v in self._state.serving_versions(spec.model))
        return "its model has too few instances" if serves else "its version is loading"

    def _lose(self, instance: InstanceRecord, reason: str, now: float) -> None:
        if instance.phase is Phase.STARTING:
            self.failures[instance.spec] = reason
        if instance.phase in (Phase.STARTING, Phase.READY) and not instance.replaced:
            delay_s = self._count_fault(instance, now)
            # If it was starting for a load, the load fails instead, and that is what is reported.
            if instance.phase is Phase.READY or any(instance.spec in v.instances for v in self._state.routable()):
                self._replacing.add(instance.spec)
                self._decide(Verb.REPLACE, instance, f"{reason}; starting another in {delay_s:g} s")
        self._stop(instance, "it has failed")

    def _count_fault(self, instance: InstanceRecord, now: float) -> float:
        """Returns how long its successor must wait."""
        restarts, model = self._state.restarts, instance.spec.model
        restarts[model] = restarts.get(model, 0) + 1
        return self._backoff.crashed(instance, now)

    def _replace(self, instance: InstanceRecord, reason: str) -> None:
        instance.replaced, instance.detail = True, reason
        self._replacing.add(instance.spec)
        self._decide(Verb.REPLACE, instance, reason)

    def _drain(self, instance: InstanceRecord, reason: str) -> None:
        instance.phase, instance.drain_serial = Phase.DRAINING, self._state.serial
        self._decide(Verb.DRAIN, instance, reason)

    def _stop(self, instance: InstanceRecord, reason: str) -> None:
        instance.phase = Phase.STOPPING
        self._decide(Verb.STOP_INSTANCE, instance, reason)

    def _decide(self, verb: Verb, instance: InstanceRecord, reason: str) -> None:
        self._emit(Action(verb, instance.name, _describe(instance.spec), reason))


def _describe(spec: InstanceSpec) -> str:
    return f"instance {spec.name} of model {spec.model!r} version {spec.version}"
