"""Lets instances start in order of priority, as far as their nodes have turns and memory, and makes room for them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from shoal_cluster.controller.plan import placement
from shoal_cluster.controller.plan.memory import Memory, NodeMemory
from shoal_cluster.controller.plan.placement import Node
from shoal_cluster.controller.plan.state import ClusterState, InstanceRecord, Lifecycle, ModelVersion
from shoal_cluster.core.settings import Settings
from shoal_cluster.scheduling.routing_table import FOR_A_CALLER

_GUESS_S = 30  # For this long, a model of a kind that was never measured keeps others like it from starting.
_UNASKED = 2**64  # No request waits for it, so it comes after those of any priority.


class Admission(NamedTuple):
    """What one step has decided."""

    starts: list[tuple[InstanceRecord, Node]]
    too_large: list[tuple[InstanceRecord, str]]
    """The instances that can never fit, each with the reason."""
    stranded: list[InstanceRecord]
    """Those whose nodes have gone since they began to wait."""
    evicted: list[ModelVersion]
    crowded: set[str]
    """The nodes on which something waits for memory."""
    is_moving: bool
    """Whether any instance was starting."""


class Wakes:
    """The instances that wait to start. Each has a node that suits it."""

    def __init__(self, state: ClusterState, memory: Memory) -> None:
        self._state = state
        self._memory = memory
        self.waiting: dict[str, InstanceRecord] = {}
        self._unchecked: set[str] = set()
        self._priorities: dict[str, int] = {}
        """That of the most urgent request that waits for each revision."""

    def ask(self, revision: str, priority: int) -> None:
        self._priorities[revision] = min(priority, self._priorities.get(revision, _UNASKED))

    def add(self, instance: InstanceRecord) -> None:
        self.waiting[instance.name] = instance
        self._unchecked.add(instance.name)

    def admit(
        self,
        nodes: Sequence[Node],
        settings: Settings,
        rank: Callable[[InstanceRecord], list[Node]],
        idle: Iterator[ModelVersion],
        now: float,
    ) -> Admission:
        """`rank` gives an instance's nodes, the best first. `idle` is what may shrink, the longest unused first."""
        self.waiting = {name: i for name, i in self.waiting.items() if i.phase is Lifecycle.STARTING}
        step = _Step(self._state, self._memory, self._memory.accounts(nodes, settings.model_memory_bytes), idle, now)
        for name in self._unchecked & self.waiting.keys():
            if reason := step.why_too_large(self.waiting[name], nodes):
                step.admission.too_large.append((self.waiting.pop(name), reason))
        self._unchecked.clear()
        for instance in sorted(self.waiting.values(), key=lambda i: self._priorities.get(i.spec.revision, _UNASKED)):
            is_for_a_caller = self._priorities.get(instance.spec.revision) == FOR_A_CALLER
            if is_for_a_caller or step.has_a_turn(instance, settings.max_wakes):
                step.try_to_start(instance, rank(instance), settings.max_wakes, is_for_a_caller=is_for_a_caller)
        for node in nodes:
            step.make_room(node.id, 0)
        for instance in (*(instance for instance, _ in step.admission.starts), *step.admission.stranded):
            del self.waiting[instance.name]
        revisions = {instance.spec.revision for instance in self.waiting.values()}
        self._priorities = {key: priority for key, priority in self._priorities.items() if key in revisions}
        return step.admission

    def why_too_large(self, instance: InstanceRecord, nodes: Sequence[Node], settings: Settings) -> str:
        accounts = self._memory.accounts(nodes, settings.model_memory_bytes)
        return _Step(self._state, self._memory, accounts, iter(()), 0).why_too_large(instance, nodes)


def too_large(version: ModelVersion, needed_bytes: int, room_bytes: int) -> str:
    return (
        f"model {version.revision.model!r} needs at least {needed_bytes / 2**20:,.0f} MiB, and no node can ever give "
        f"it more than {max(room_bytes, 0) / 2**20:,.0f} MiB; raise --model-memory-bytes, or let other models sleep"
    )


class _Step:
    """The nodes' turns and memory, as one step gives them out."""

    def __init__(
        self,
        state: ClusterState,
        memory: Memory,
        accounts: dict[str, NodeMemory],
        idle: Iterator[ModelVersion],
        now: float,
    ) -> None:
        self._state = state
        self._memory = memory
        self._accounts = accounts
        self._unseen = idle
        self._idle: list[ModelVersion] = []
        self._fixed: dict[str, int] = {}
        self._open = set(accounts)
        """The nodes on which nothing more urgent waits."""
        starting = [i for account in accounts.values() for i in account.instances if i.phase is Lifecycle.STARTING]
        waking = [(i, version) for i in starting if (version := self._version_of(i)) and version.can_sleep]
        # Shared processes have turns of their own, because their models start a hundred times as fast.
        self._turns = Counter((i.node_id, i.is_shared) for i, _ in waking)
        recent = ((i, version) for i, version in waking if now < i.since + _GUESS_S)
        self._guessing = {i.node_id for i, v in recent if memory.is_unknown(v, is_shared=i.is_shared)}
        self.admission = Admission([], [], [], [], set(), is_moving=bool(starting))

    def has_a_turn(self, instance: InstanceRecord, limit: int) -> bool:
        return any(self._turns[node, instance.is_shared] < limit for node in self._open)

    def why_too_large(self, instance: InstanceRecord, nodes: Sequence[Node]) -> str:
        version = self._version_of(instance)
        rooms = [self._room_for(instance, node.id) for node in nodes if placement.suits(instance.spec, node)]
        if version and rooms and (needed_bytes := self._memory.least_bytes(version)) >= max(rooms):
            return too_large(version, needed_bytes, max(rooms))
        return ""

    def try_to_start(self, instance: InstanceRecord, nodes: list[Node], limit: int, *, is_for_a_caller: bool) -> None:
        """A model that calls another keeps its turn and its memory until it has an answer, so that one never waits."""
        if (version := self._version_of(instance)) is None:
            return
        if not nodes:
            self.admission.stranded.append(instance)
        is_unknown = self._memory.is_unknown(version, is_shared=instance.is_shared)
        likely_bytes = self._memory.likely_bytes(version, is_shared=instance.is_shared)
        nodes = [node for node in nodes if self._room_for(instance, node.id) > self._memory.least_bytes(version)]
        if not nodes:
            return
        if not is_for_a_caller:
            nodes = [n for n in nodes if n.id in self._open and self._turns[n.id, instance.is_shared] < limit]
            nodes = [node for node in nodes if not (is_unknown and node.id in self._guessing)]
        needs = {node.id: min(likely_bytes, self._room_for(instance, node.id)) for node in nodes}
        node = next((n for n in nodes if self._accounts[n.id].free_bytes >= needs[n.id]), None)
        starts = node is not None
        node = node or next((n for n in nodes if self.make_room(n.id, needs[n.id])), None)
        if node is None and is_for_a_caller:
            node, starts = nodes[0], True
        if not starts:
            self.admission.crowded.update(needs)
        if node is None:
            self._open -= needs.keys()
            return
        self._turns[node.id, instance.is_shared] += 1
        self._accounts[node.id].used_bytes += needs[node.id]
        if is_unknown:
            self._guessing.add(node.id)
        if starts:
            instance.node_id, instance.memory_bytes = node.id, needs[node.id]
            self.admission.starts.append((instance, node))

    def make_room(self, node: str, needed_bytes: int) -> bool:
        """Evicts idle models until so much will be free, and says whether it will be."""
        account = self._accounts[node]
        if account.free_bytes < needed_bytes and account.vacant_bytes:
            self.admission.crowded.add(node)
            account.leaving_bytes, account.vacant_bytes = account.leaving_bytes + account.vacant_bytes, 0
        for version in self._idle_versions() if account.free_bytes + account.leaving_bytes < needed_bytes else ():
            if version not in self.admission.evicted and self._spare_bytes(version, node):
                self.admission.evicted.append(version)
                for other, other_account in self._accounts.items():
                    other_account.leaving_bytes += self._spare_bytes(version, other)
                if account.free_bytes + account.leaving_bytes >= needed_bytes:
                    break
        return account.free_bytes + account.leaving_bytes >= needed_bytes

    def _idle_versions(self) -> Iterator[ModelVersion]:
        yield from list(self._idle)
        for version in self._unseen:
            self._idle.append(version)
            yield version

    def _spare_bytes(self, version: ModelVersion, node: str) -> int:
        own = (i for i in self._accounts[node].instances if i.spec.revision == version.revision.id)
        return int(sum(self._memory.taken_by(i) for i in own if i.phase is Lifecycle.READY) * _spare_share(version))

    def _room_for(self, instance: InstanceRecord, node: str) -> int:
        """Returns what a node could give an instance if every other model had as few instances as it may."""
        if node not in self._fixed:
            self._fixed[node] = sum(map(self._fixed_bytes, self._accounts[node].instances))
        own_bytes = self._fixed_bytes(instance) if instance.node_id == node else 0
        return self._accounts[node].budget_bytes - self._fixed[node] + own_bytes

    def _fixed_bytes(self, instance: InstanceRecord) -> int:
        if instance.is_shared or instance.replaced or instance.phase is not Lifecycle.READY:
            return 0
        version = self._version_of(instance)
        is_staying = version and instance.spec.revision not in self._state.retired
        return int(self._memory.taken_by(instance) * (1 - _spare_share(version))) if version and is_staying else 0

    def _version_of(self, instance: InstanceRecord) -> ModelVersion | None:
        return self._state.find_version(instance.spec.model, instance.spec.revision)


def _spare_share(version: ModelVersion) -> float:
    return 0 if version.min_scale is None else 1 - version.min_scale / max(version.scale, 1)
