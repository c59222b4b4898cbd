"""Decides where instances start and when they are replaced, drained and stopped."""

import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from shoal_cluster.controller.plan import placement
from shoal_cluster.controller.plan.actions import Action, Verb, describe_node
from shoal_cluster.controller.plan.memory import Memory
from shoal_cluster.controller.plan.placement import Node
from shoal_cluster.controller.plan.reconcile import Backoff, ready_specs, reconcile
from shoal_cluster.controller.plan.state import (
    ClusterState,
    Fault,
    FaultHistory,
    InstanceRecord,
    Lifecycle,
    ModelVersion,
)
from shoal_cluster.controller.plan.wakes import Wakes
from shoal_cluster.core.settings import Settings
from shoal_cluster.instance.spec import Condition, Health, InstanceSpec

OUTDATED = "the deployment's code or settings have changed"

_SUSPECTED_S = 70  # Ray takes up to this long to declare a silent node dead.
_IN_LINE = "it has waited for a turn to start and for memory, which busy models hold"


class InstancePlanner:
    """Keeps one working actor for each wanted instance. Events about an actor that is stopping are ignored."""

    def __init__(self, state: ClusterState, settings: Callable[[], Settings], emit: Callable[[Action], None]) -> None:
        self._state = state
        self._settings = settings
        self.memory = Memory(state)
        self.wakes = Wakes(state, self.memory)
        self._line_moved_at = 0.0
        self.crowded: set[str] = set()
        """The nodes on which an instance waited for memory at the last step."""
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
        self.hopeless: set[InstanceSpec] = set()
        """Those of them that can never fit, or whose model has failed to load twice. No request waits for these."""
        self._uneven: set[str] = set()
        """The models that have an instance which should move."""

    def reported(self, name: str, health: Health, now: float) -> None:
        if (instance := self._live(name)) is None:
            return
        instance.node_id, instance.pid = health.node_id, health.pid
        instance.loading_since = instance.loading_since or now
        if not instance.replaced:
            instance.detail = health.detail
        if health.condition is Condition.FAILED:
            if instance.spec in self.failures:
                self.hopeless.add(instance.spec)
            self._lose(instance, health.detail, now)
        elif health.address and health.loaded:
            instance.address = health.address
            self._state.models[instance.spec.model].loaded[instance.spec.revision] = health.loaded
            if instance.phase is Lifecycle.STARTING:
                self._started(instance, health, now)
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

    def displaced(self, name: str, fault: Fault, now: float, *, is_suspect: bool) -> None:
        """Records the end of a shared process. No load fails by that, and a suspect's revision shares no other."""
        if instance := self._live(name):
            is_suspect |= instance.is_successor and instance.phase is Lifecycle.STARTING  # It may never get further.
            if is_suspect:
                self._state.models[instance.spec.model].isolated.add(instance.spec.revision)
                self._count_fault(instance, fault, now)
            if instance.phase in (Lifecycle.STARTING, Lifecycle.READY) and not instance.replaced:
                self._replacing.add(instance.spec)
                remedy = "; it gets a process of its own" if is_suspect else ""
                reason = f"its shared process died: {fault.cause}{remedy}\n{fault.stack}".rstrip()
                self._decide(Verb.REPLACE, instance, reason, is_routine=not is_suspect)
            self._stop(instance, "it has failed")

    def renew(self, revision: str) -> None:
        """Has the instances of an unloaded revision replaced, although they have not stopped yet."""
        for instance in self._state.instances.values():
            instance.replaced |= instance.spec.revision == revision

    def on_their_way(self, part: ClusterState) -> set[InstanceSpec]:
        """Returns the wanted instances that do not serve, but have a node and have not failed to start."""
        serving = {i.spec for i in part.instances.values() if i.phase is Lifecycle.READY and i.address}
        wanted = {spec for version in part.routable() for spec in version.instances if not spec.passive}
        return {spec for spec in wanted.difference(serving, self._waiting) if spec not in self.failures}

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
        if instance := self._state.instances.pop(name, None):
            self._state.touched.add(instance.spec.model)

    def forget_failures(self, specs: Iterable[InstanceSpec]) -> None:
        for spec in specs:
            self.failures.pop(spec, None)
            self.hopeless.discard(spec)

    def waiting_for_a_device(self) -> list[InstanceSpec]:
        """Returns the instances without a node whose demand Ray cannot see, as they have no actor yet."""
        return list(filter(placement.names_a_device, self._waiting))

    def note_nodes(self, nodes: Sequence[Node], with_routers: Collection[str], now: float) -> None:
        """Any change to them touches every model."""
        state, known = self._state, {node.id for node in self._nodes}
        facts = state.on_demand, list(self._suspected_until)
        came = {n.id for n in nodes if n.id not in known and any(placement.suits(s, n) for s in self._waiting)}
        state.on_demand = (state.on_demand | came).intersection(node.id for node in nodes).difference(with_routers)
        self._suspected_until = {node: until for node, until in self._suspected_until.items() if until > now}
        before, after = ({node.id: node.draining for node in group} for group in (self._nodes, nodes))
        for node in sorted(key for key in before | after if before and before.get(key) != after.get(key)):
            fate = "has left the cluster" if node not in after else "is being drained" if after[node] else "has joined"
            state.record(f"{describe_node(node)} {fate}", now, "info" if after.get(node) is False else "warning")
        self._nodes = list(nodes)
        if before != after or facts != (state.on_demand, list(self._suspected_until)):
            state.touched.update(state.models)

    @property
    def suspects_a_node(self) -> bool:
        return bool(self._suspected_until)

    def review(self, part: ClusterState, now: float) -> None:
        """Replaces the instances whose node is leaving or that are outdated, and places those that have no node."""
        settings, draining = self._settings(), {node.id: node.draining for node in self._nodes}
        for instance in part.instances.values():
            if instance.replaced or instance.phase not in (Lifecycle.STARTING, Lifecycle.READY):
                continue
            if instance.name in self.wakes.waiting:
                if now > max(instance.since, self._line_moved_at) + settings.load_timeout_secs:
                    self._lose(instance, f"model {instance.spec.model!r}: {_IN_LINE}; raise --model-memory-bytes", now)
            elif not instance.node_id:
                self._place(instance)
                if self._lacks_a_node(instance) and now > instance.since + settings.placement_timeout_secs:
                    remedy = "add such a node or change the policy"
                    self._lose(instance, f"model {instance.spec.model!r}: {instance.detail}; {remedy}", now)
            elif draining.get(instance.node_id, True):
                fate = "is being drained" if instance.node_id in draining else "has left the cluster"
                self._replace(instance, f"{describe_node(instance.node_id)} {fate}")
            elif instance.phase is Lifecycle.STARTING and 0 < instance.loading_since < now - settings.load_timeout_secs:
                limit = f"{settings.load_timeout_secs:g} s; correct it or raise --load-timeout-secs"
                self._lose(instance, f"model {instance.spec.model!r} did not load within {limit}", now)
        self._upgrade_next()
        self._spread_next(part)

    def reconcile(self, is_released: Callable[[str, int], bool], retired: Mapping[str, str], now: float) -> None:
        """`retired` says why each revision that has just been released is no longer wanted."""
        state, part = self._state, self._state.of(self._state.touched)
        wanted = dict.fromkeys(spec for version in part.wanted() for spec in version.instances)
        self._forget_unwanted(part, wanted)
        difference = reconcile(
            wanted,
            (spec for version in part.routable() for spec in version.instances),
            part.instances.values(),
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
            state.instances[name].is_successor = spec in self._replacing
            self._place(state.instances[name])
        self._waiting = [i.spec for i in state.instances.values() if not i.node_id and self._lacks_a_node(i)]

    def admit(self, idle: Iterator[ModelVersion], now: float) -> list[ModelVersion]:
        """Starts the instances whose turn has come, and returns the idle versions that must make room."""
        admission = self.wakes.admit(self._nodes, self._settings(), lambda i: self._rank(i.spec), idle, now)
        for instance, node in admission.starts:
            instance.since = now
            self._launch(instance, node)
        if admission.starts or admission.is_moving:
            self._line_moved_at = now
        for instance, reason in admission.too_large:
            self._refuse(instance, reason, now)
        self._state.touched.update(instance.spec.model for instance in admission.stranded)
        self.crowded = admission.crowded
        return admission.evicted

    def unsettled(self, part: ClusterState) -> set[str]:
        """Returns the models that lack a ready instance, or have another actor, or one that must be replaced."""
        wanted, instances = {spec for v in part.wanted() for spec in v.instances}, part.instances.values()
        others = (i for i in instances if i.phase is not Lifecycle.READY or i.replaced or self._is_outdated(i))
        models = {spec.model for spec in wanted ^ ready_specs(instances)} | {i.spec.model for i in others}
        return models | (self._uneven & part.models.keys())

    def _forget_unwanted(self, part: ClusterState, wanted: Collection[InstanceSpec]) -> None:
        def is_wanted(spec: InstanceSpec) -> bool:
            return spec.model not in part.models or spec in wanted

        self._backoff.keep_only(is_wanted)
        self._replacing = set(filter(is_wanted, self._replacing))
        self.forget_failures([spec for spec in self.failures if not is_wanted(spec)])
        keys = {spec.key for spec in wanted}
        for model in part.models.values():
            model.faults = {key: history for key, history in model.faults.items() if key in keys}

    def _started(self, instance: InstanceRecord, health: Health, now: float) -> None:
        spec, expected_bytes = instance.spec, instance.memory_bytes
        if version := self._state.find_version(spec.model, spec.revision):
            self.memory.learn(instance, version, health.loaded_bytes, health.peak_bytes)
            is_doubtful = health.loaded_bytes > expected_bytes and self._is_budgeted(instance, version)
            if is_doubtful and (reason := self.wakes.why_too_large(instance, self._nodes, self._settings())):
                self._refuse(instance, reason, now)
                return
        self.forget_failures([spec])
        self._state.models[spec.model].failed_starts.pop(spec.revision, None)
        if (history := self._state.fault_history(spec)) and history.at <= instance.since:
            self._state.record(f"{_describe(spec)} is ready again", now)
        instance.phase, instance.since, instance.ready_serial = Lifecycle.READY, now, self._state.serial

    def _refuse(self, instance: InstanceRecord, reason: str, now: float) -> None:
        """After the first time, it only looks now and then whether there is room after all."""
        if instance.spec in self.hopeless:
            self._backoff.crashed(instance, now)
            self._stop(instance, reason)
        else:
            self._lose(instance, reason, now)
        self.failures[instance.spec] = reason
        self.hopeless.add(instance.spec)

    def _is_budgeted(self, instance: InstanceRecord, version: ModelVersion) -> bool:
        """A model that cannot sleep waits only under a budget that was given, and none waits to take its own place."""
        others = (other for other in self._state.instances.values() if other.replaced and other.spec == instance.spec)
        return bool(version.can_sleep or self._settings().model_memory_bytes) and not any(others)

    def _lacks_a_node(self, instance: InstanceRecord) -> bool:
        return instance.phase is Lifecycle.STARTING and not (instance.node_id or instance.name in self.wakes.waiting)

    def _outdated(self) -> list[InstanceRecord]:
        others = [i for i in self._state.instances.values() if i.generation != self.generation]
        return [i for i in others if self._is_outdated(i) and i.phase is Lifecycle.READY and not i.replaced]

    def _is_outdated(self, instance: InstanceRecord) -> bool:
        return self.generation not in ("", instance.generation)

    def _upgrade_next(self) -> None:
        """Replaces one outdated instance at a time, so that code which cannot load a model stops at the first."""
        if not (outdated := self._outdated()):
            return
        ready = [instance for instance in self._state.instances.values() if instance.phase is Lifecycle.READY]
        # A successor that waits for a node holds up only the instances of its own revision.
        stuck = {spec.revision for spec in self._waiting}
        serving = {spec for version in self._state.serving() for spec in version.instances}
        if any(spec.revision not in stuck for spec in serving - ready_specs(ready)):
            return
        candidates = (i for i in outdated if i.spec in serving and i.spec.revision not in stuck)
        if instance := next(candidates, None):
            self._replace(instance, OUTDATED, Verb.UPGRADE)
            has_peer = sum(i.spec.revision == instance.spec.revision and not i.spec.passive for i in ready) > 1
            if has_peer and not self._choose(instance.spec):
                self._drain(instance, "its successor needs the resources that it has reserved")

    def _spread_next(self, part: ClusterState) -> None:
        """Moves one of several instances that share a node, as they do if they started before the other nodes came."""
        state, moves = self._state, list(self._moves(part))
        self._uneven = (self._uneven - part.models.keys()) | {instance.spec.model for instance, _ in moves}
        busy = (
            i.phase is Lifecycle.STARTING or (i.replaced and i.phase is Lifecycle.READY)
            for i in state.instances.values()
        )
        if moves and not any(busy):
            instance, node = moves[0]
            self._replace(instance, f"{describe_node(node.id)} has fewer of its version's instances", Verb.MOVE)

    def _moves(self, part: ClusterState) -> Iterator[tuple[InstanceRecord, Node]]:
        ready = [instance for instance in part.instances.values() if instance.phase is Lifecycle.READY]
        alike = Counter((instance.spec.revision, instance.node_id) for instance in ready)
        movable = {v.revision.id for v in part.serving() if not v.stateful or part.loaded(v.revision).movable}
        best: dict[tuple[str, str, str, int], Node | None] = {}
        for instance in ready:
            spec = instance.spec
            if spec.revision not in movable or (here := alike[spec.revision, instance.node_id]) < 2:
                continue
            if (needs := (spec.revision, spec.policy_name, spec.kind, spec.device_id)) not in best:
                best[needs] = self._choose(spec, only_trusted=True)
            if (node := best[needs]) and node.id not in part.on_demand and alike[spec.revision, node.id] <= here - 2:
                yield instance, node

    def _live(self, name: str) -> InstanceRecord | None:
        """Returns an instance for the caller to change, unless it is stopping."""
        if (instance := self._state.instances.get(name)) is None or instance.phase is Lifecycle.STOPPING:
            return None
        self._state.touched.add(instance.spec.model)
        return instance

    def _placed(self) -> list[InstanceRecord]:
        return [instance for instance in self._state.instances.values() if instance.node_id]

    def _rank(self, spec: InstanceSpec, *, only_trusted: bool = False) -> list[Node]:
        ranked = placement.rank_nodes(spec, self._nodes, self._placed(), self._state.on_demand)
        trusted = [node for node in ranked if node.id not in self._suspected_until]
        return trusted if trusted or only_trusted else ranked

    def _choose(self, spec: InstanceSpec, *, only_trusted: bool = False) -> Node | None:
        return next(iter(self._rank(spec, only_trusted=only_trusted)), None)

    def _place(self, instance: InstanceRecord) -> None:
        """An actor for which no node fits is started all the same, so that the autoscaler sees its demand."""
        spec, node = instance.spec, self._choose(instance.spec)
        if node and not instance.launched and (version := self._state.find_version(spec.model, spec.revision)):
            is_isolated = spec.revision in self._state.models[spec.model].isolated
            instance.is_shared = version.may_share and not is_isolated and placement.may_share(spec)
            if self._is_budgeted(instance, version):
                self.wakes.add(instance)
                return
            instance.memory_bytes = self.memory.likely_bytes(version, is_shared=instance.is_shared)
        if not node and (detail := placement.explain(spec, self._nodes, self._placed())) != instance.detail:
            instance.detail = detail
            self._decide(Verb.WAIT_FOR_NODE, instance, detail)
        if node or not placement.names_a_device(spec):
            self._launch(instance, node)

    def _launch(self, instance: InstanceRecord, node: Node | None) -> None:
        spec = instance.spec
        self._state.touched.add(spec.model)
        if node:
            instance.node_id, instance.detail = node.id, ""
        if not instance.launched:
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
            self._state.models[instance.spec.model].failed_starts[instance.spec.revision] = reason
        if instance.phase in (Lifecycle.STARTING, Lifecycle.READY) and not instance.replaced:
            delay_s = self._count_fault(instance, fault or Fault(reason), now)
            # If it was starting for a load, the load fails instead, and that is what is reported.
            if instance.phase is Lifecycle.READY or self._is_routable(instance.spec):
                self._replacing.add(instance.spec)
                stack = f"\n{fault.stack}" if fault and fault.stack else ""
                self._decide(Verb.REPLACE, instance, f"{reason}; starting another in {delay_s:g} s{stack}")
        self._stop(instance, "it has failed")

    def _is_routable(self, spec: InstanceSpec) -> bool:
        return any(spec in version.instances for version in self._state.of([spec.model]).routable())

    def _count_fault(self, instance: InstanceRecord, fault: Fault, now: float) -> float:
        """Returns how long its successor must wait. A client must not be able to make that long."""
        model, key = self._state.models[instance.spec.model], instance.spec.key
        model.restarts += 1
        model.faults[key] = FaultHistory(model.faults[key].restarts + 1 if key in model.faults else 1, fault, now)
        return 0 if fault.by_request and instance.phase is Lifecycle.READY else self._backoff.crashed(instance, now)

    def _replace(self, instance: InstanceRecord, reason: str, verb: Verb = Verb.REPLACE) -> None:
        instance.replaced, instance.detail = True, reason
        self._replacing.add(instance.spec)
        self._decide(verb, instance, reason)

    def _drain(self, instance: InstanceRecord, reason: str) -> None:
        instance.phase, instance.drain_serial = Lifecycle.DRAINING, self._state.serial
        version = self._state.find_version(instance.spec.model, instance.spec.revision)
        self._decide(Verb.DRAIN, instance, reason, is_routine=bool(version and version.is_asleep))

    def _stop(self, instance: InstanceRecord, reason: str) -> None:
        instance.phase = Lifecycle.STOPPING
        self._decide(Verb.STOP_INSTANCE, instance, reason)

    def _decide(self, verb: Verb, instance: InstanceRecord, reason: str, *, is_routine: bool = False) -> None:
        self._state.touched.add(instance.spec.model)
        self._emit(Action(verb, instance.name, _describe(instance.spec), reason, is_routine))


def _describe(spec: InstanceSpec) -> str:
    return f"instance {spec.name} of model {spec.model!r} version {spec.version}"
