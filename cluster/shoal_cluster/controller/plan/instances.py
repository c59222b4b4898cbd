"""Decides where instances start and when they are replaced, drained and stopped, and says why one died."""

import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from shoal_cluster.controller.plan import placement
from shoal_cluster.controller.plan.actions import Action, Verb, describe_node
from shoal_cluster.controller.plan.placement import Node
from shoal_cluster.controller.plan.reconcile import Backoff, ready_specs, reconcile
from shoal_cluster.controller.plan.state import ClusterState, Fault, FaultHistory, InstanceRecord, Lifecycle
from shoal_cluster.core.settings import Settings
from shoal_cluster.instance.spec import Condition, Death, Health, InstanceSpec

OUTDATED = "the deployment's code or settings have changed"

_SUSPECTED_S = 70  # Ray takes up to this long to declare a silent node dead.
_RAYS_GUESS = "connection error code"  # Ray says this of any process that ended without telling it.


class InstancePlanner:
    """Keeps one working actor for each wanted instance. Events about an actor that is stopping are ignored."""

    def __init__(self, state: ClusterState, emit: Callable[[Action], None]) -> None:
        self._state = state
        self._emit = emit
        self._nodes: Sequence[Node] = []
        self._suspected_until: dict[str, float] = {}
        self._backoff = Backoff()
        self._replacing: set[InstanceSpec] = set()
        self._waiting: list[InstanceSpec] = []
        """The instances that had no node at the last step."""
        self.generation = ""
        """The digest of the code and the settings that actors should have. While it is empty, none is outdated."""
        self.failures: dict[InstanceSpec, str] = {}
        """Why the latest actor of each instance did not become ready."""
        self.settled = False
        """Whether every wanted instance was ready at the last step, and no other actor was left."""

    def reported(self, name: str, health: Health, now: float) -> None:
        if (instance := self._live(name)) is None:
            return
        instance.node_id, instance.pid = health.node_id, health.pid
        instance.loading_since = instance.loading_since or now
        if not instance.replaced:
            instance.detail = health.detail
        if health.condition is Condition.FAILED:
            self._lose(instance, health.detail, now)
        elif health.address and health.loaded:
            instance.address, self._state.loaded[instance.spec.revision] = health.address, health.loaded
            if instance.phase is Lifecycle.STARTING:
                self.failures.pop(instance.spec, None)
                if (history := self._state.faults.get(instance.spec.key)) and history.at <= instance.since:
                    self._state.record(f"{_describe(instance.spec)} is ready again", now)
                instance.phase, instance.since = Lifecycle.READY, now
            if health.condition is Condition.UNHEALTHY and instance.phase is Lifecycle.READY and not instance.replaced:
                self._count_fault(instance, Fault(health.detail), now)
                self._replace(instance, health.detail)
                if placement.reservations(instance.spec.policy):
                    self._drain(instance, "its successor may need the resources that it has reserved")
        elif health.detail:
            self._decide(Verb.REPORT_PROGRESS, instance, health.detail)

    def lost(self, name: str, reason: str, now: float) -> None:
        """Records that Ray refused to start an actor."""
        if instance := self._live(name):
            self._lose(instance, reason, now)

    def withdraw(self, name: str) -> None:
        """Takes a dead actor out of the routing table while the cause of its death is being found."""
        if instance := self._live(name):
            instance.address = None

    def died(self, name: str, fault: Fault, now: float) -> None:
        if instance := self._live(name):
            spec = instance.spec
            self._lose(instance, f"model {spec.model!r}: instance {spec.name} died: {fault.cause}", now, fault)

    def renew(self, revision: str) -> None:
        """Has the instances of an unloaded revision replaced, although they have not stopped yet."""
        for instance in self._state.instances.values():
            instance.replaced |= instance.spec.revision == revision

    def on_their_way(self) -> set[InstanceSpec]:
        """Returns the wanted instances that do not serve, but have a node and have not failed to start."""
        serving = {i.spec for i in self._state.instances.values() if i.phase is Lifecycle.READY and i.address}
        wanted = {spec for version in self._state.routable() for spec in version.instances if not spec.passive}
        return wanted.difference(serving, self._waiting, self.failures)

    def unresponsive(self, name: str, now: float, *, node_answers: bool) -> None:
        """Records that an actor is silent, and that its process is paused or gone or its node is silent too."""
        if (instance := self._live(name)) is None:
            return
        if not node_answers:
            self._suspected_until[instance.node_id] = now + _SUSPECTED_S
        if not node_answers and instance.phase is Lifecycle.STARTING:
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

    def waiting_for_a_device(self) -> list[InstanceSpec]:
        """Returns the instances without a node whose demand Ray cannot see, as they have no actor yet."""
        return list(filter(placement.names_a_device, self._waiting))

    def review(self, nodes: Sequence[Node], with_routers: Collection[str], settings: Settings, now: float) -> None:
        """Replaces the instances whose node is leaving or that are outdated, and places those that have no node."""
        self._note_nodes(nodes, with_routers, now)
        self._suspected_until = {node: until for node, until in self._suspected_until.items() if until > now}
        draining = {node.id: node.draining for node in self._nodes}
        for instance in self._state.instances.values():
            if instance.replaced or instance.phase not in (Lifecycle.STARTING, Lifecycle.READY):
                continue
            if not instance.node_id:
                self._place(instance)
                if not instance.node_id and now > instance.since + settings.placement_timeout_secs:
                    remedy = "add such a node or change the policy"
                    self._lose(instance, f"model {instance.spec.model!r}: {instance.detail}; {remedy}", now)
            elif draining.get(instance.node_id, True):
                fate = "is being drained" if instance.node_id in draining else "has left the cluster"
                self._replace(instance, f"{describe_node(instance.node_id)} {fate}")
            elif instance.phase is Lifecycle.STARTING and 0 < instance.loading_since < now - settings.load_timeout_secs:
                limit = f"{settings.load_timeout_secs:g} s; correct it or raise --load-timeout-secs"
                self._lose(instance, f"model {instance.spec.model!r} did not load within {limit}", now)
        self._upgrade_next()
        self._spread_next()

    def reconcile(self, is_released: Callable[[str, int], bool], retired: Mapping[str, str], now: float) -> None:
        """`retired` says why each revision that has just been released is no longer wanted."""
        state = self._state
        wanted = dict.fromkeys(spec for version in state.wanted() for spec in version.instances)
        self._backoff.keep_only(wanted)
        self._replacing.intersection_update(wanted)
        state.faults = {spec.key: state.faults[spec.key] for spec in wanted if spec.key in state.faults}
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
            self._stop(instance, "it is drained" if instance.phase is Lifecycle.DRAINING else "it is no longer wanted")
        for spec in difference.start:
            name = f"{spec.name}/{spec.version}/{uuid.uuid4().hex[:8]}"
            state.instances[name] = InstanceRecord(name, spec, now, generation=self.generation)
            self._place(state.instances[name])
        self._waiting = [i.spec for i in state.instances.values() if i.phase is Lifecycle.STARTING and not i.node_id]
        complete = len(state.instances) == len(wanted) == len(ready_specs(state.instances.values()))
        self.settled = complete and not self._outdated() and not self._suspected_until

    def _note_nodes(self, nodes: Sequence[Node], with_routers: Collection[str], now: float) -> None:
        state, known = self._state, {node.id for node in self._nodes}
        came = {n.id for n in nodes if n.id not in known and any(placement.suits(s, n) for s in self._waiting)}
        state.on_demand = (state.on_demand | came).intersection(node.id for node in nodes).difference(with_routers)
        before, after = ({node.id: node.draining for node in group} for group in (self._nodes, nodes))
        for node in sorted(key for key in before | after if before and before.get(key) != after.get(key)):
            fate = "has left the cluster" if node not in after else "is being drained" if after[node] else "has joined"
            state.record(f"{describe_node(node)} {fate}", now, "info" if after.get(node) is False else "warning")
        self._nodes = list(nodes)

    def _outdated(self) -> list[InstanceRecord]:
        ready = (i for i in self._state.instances.values() if i.phase is Lifecycle.READY and not i.replaced)
        return [instance for instance in ready if self.generation not in ("", instance.generation)]

    def _upgrade_next(self) -> None:
        """Replaces one outdated instance at a time, so that code which cannot load a model stops at the first."""
        ready = [instance for instance in self._state.instances.values() if instance.phase is Lifecycle.READY]
        # A successor that waits for a node holds up only the instances of its own revision.
        stuck = {spec.revision for spec in self._waiting}
        serving = {spec for version in self._state.serving() for spec in version.instances}
        if any(spec.revision not in stuck for spec in serving - ready_specs(ready)):
            return
        candidates = (i for i in self._outdated() if i.spec in serving and i.spec.revision not in stuck)
        if instance := next(candidates, None):
            self._replace(instance, OUTDATED, Verb.UPGRADE)
            has_peer = sum(i.spec.revision == instance.spec.revision and not i.spec.passive for i in ready) > 1
            if has_peer and not self._choose(instance.spec):
                self._drain(instance, "its successor needs the resources that it has reserved")

    def _spread_next(self) -> None:
        """Moves one of several instances that share a node, as they do if they started before the other nodes came."""
        state, instances = self._state, list(self._state.instances.values())
        if any(i.phase is Lifecycle.STARTING or (i.replaced and i.phase is Lifecycle.READY) for i in instances):
            return
        ready = [instance for instance in instances if instance.phase is Lifecycle.READY]
        alike = Counter((instance.spec.revision, instance.node_id) for instance in ready)
        movable = {v.revision.id for v in state.serving() if not v.stateful or state.loaded[v.revision.id].movable}
        for instance in ready:
            revision = instance.spec.revision
            if revision not in movable or (here := alike[revision, instance.node_id]) < 2:
                continue
            node = self._choose(instance.spec, only_trusted=True)
            if node and node.id not in state.on_demand and alike[revision, node.id] <= here - 2:
                self._replace(instance, f"{describe_node(node.id)} has fewer of its version's instances", Verb.MOVE)
                return

    def _live(self, name: str) -> InstanceRecord | None:
        instance = self._state.instances.get(name)
        return instance if instance and instance.phase is not Lifecycle.STOPPING else None

    def _placed(self) -> list[InstanceRecord]:
        return [instance for instance in self._state.instances.values() if instance.node_id]

    def _choose(self, spec: InstanceSpec, *, only_trusted: bool = False) -> Node | None:
        trusted = [node for node in self._nodes if node.id not in self._suspected_until]
        others = self._placed(), self._state.on_demand
        choice = placement.choose_node(spec, trusted, *others)
        return choice if choice or only_trusted else placement.choose_node(spec, self._nodes, *others)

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

    def _lose(self, instance: InstanceRecord, reason: str, now: float, fault: Fault | None = None) -> None:
        if instance.phase is Lifecycle.STARTING:
            self.failures[instance.spec] = reason
        if instance.phase in (Lifecycle.STARTING, Lifecycle.READY) and not instance.replaced:
            delay_s = self._count_fault(instance, fault or Fault(reason), now)
            # If it was starting for a load, the load fails instead, and that is what is reported.
            if instance.phase is Lifecycle.READY or any(instance.spec in v.instances for v in self._state.routable()):
                self._replacing.add(instance.spec)
                stack = f"\n{fault.stack}" if fault and fault.stack else ""
                self._decide(Verb.REPLACE, instance, f"{reason}; starting another in {delay_s:g} s{stack}")
        self._stop(instance, "it has failed")

    def _count_fault(self, instance: InstanceRecord, fault: Fault, now: float) -> float:
        """Returns how long its successor must wait. A client must not be able to make that long."""
        state, spec = self._state, instance.spec
        state.restarts[spec.model] = state.restarts.get(spec.model, 0) + 1
        restarts = state.faults[spec.key].restarts if spec.key in state.faults else 0
        state.faults[spec.key] = FaultHistory(restarts + 1, fault, now)
        return 0 if fault.by_request and instance.phase is Lifecycle.READY else self._backoff.crashed(instance, now)

    def _replace(self, instance: InstanceRecord, reason: str, verb: Verb = Verb.REPLACE) -> None:
        instance.replaced, instance.detail = True, reason
        self._replacing.add(instance.spec)
        self._decide(verb, instance, reason)

    def _drain(self, instance: InstanceRecord, reason: str) -> None:
        instance.phase, instance.drain_serial = Lifecycle.DRAINING, self._state.serial
        self._decide(Verb.DRAIN, instance, reason)

    def _stop(self, instance: InstanceRecord, reason: str) -> None:
        instance.phase = Lifecycle.STOPPING
        self._decide(Verb.STOP_INSTANCE, instance, reason)

    def _decide(self, verb: Verb, instance: InstanceRecord, reason: str) -> None:
        self._emit(Action(verb, instance.name, _describe(instance.spec), reason))


def _describe(spec: InstanceSpec) -> str:
    return f"instance {spec.name} of model {spec.model!r} version {spec.version}"


def explain(death: Death | None, rays_cause: str, limit_s: float, limit_name: str) -> Fault:
    """`death` is None if the node had no record or did not answer."""
    if death is None:
        return Fault(rays_cause)
    by_model = True
    if death.timed_out:
        cause = f"it passed the time limit of {limit_s:g} s ({limit_name})"
    elif death.signal:
        cause = f"it crashed with {death.signal}"
    elif death.out_of_memory:
        cause = "the kernel killed it, as its node or container ran out of memory"
    elif "low on memory" in rays_cause:
        cause = "Ray killed it, as its node ran out of memory"
    elif death.exited and _RAYS_GUESS in rays_cause:
        cause = "it exited by itself"
    else:
        by_model = False
        cause = "it got SIGKILL, or its native code called _exit" if _RAYS_GUESS in rays_cause else rays_cause
    if death.requests:
        cause += f", while it ran {death.requests} request{'s' * (death.requests > 1)}"
        cause += f" (IDs: {', '.join(map(repr, death.request_ids))})" if death.request_ids else ""
    return Fault(cause, death.request_ids, death.requests > 0, by_model, death.stack)
