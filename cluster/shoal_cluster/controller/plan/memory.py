"""Keeps account of the memory that models take on each node, and learns what each of them needs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from shoal_cluster.controller.plan.placement import Node
from shoal_cluster.controller.plan.state import ClusterState, Footprint, InstanceRecord, Lifecycle, ModelVersion
from shoal_cluster.instance.spec import ProcessMemory

_MIB = 2**20
_PROCESS_BYTES = 100 * _MIB
_UNKNOWN_LIMIT_BYTES = 2**60
_MODELS_SHARE = 0.8  # Ray kills a worker when a node is 95% full.
_SERVER_BYTES = 1536 * _MIB  # Ray, the controller, and a router with its queues.


def default_budget(limit_bytes: int) -> int:
    return max(int(_MODELS_SHARE * limit_bytes) - _SERVER_BYTES, limit_bytes // 4)


@dataclass
class NodeMemory:
    """One node's account during one step."""

    budget_bytes: int
    used_bytes: int = 0
    leaving_bytes: int = 0
    """The part of that which is about to come free."""
    vacant_bytes: int = 0
    """The part that shared processes without an instance take, which go if the node is crowded."""
    instances: list[InstanceRecord] = field(default_factory=list)

    @property
    def free_bytes(self) -> int:
        return self.budget_bytes - self.used_bytes


class Memory:
    """Takes the measurements of the instances' processes."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._limits: dict[str, int] = {}
        self._processes: dict[str, tuple[str, int]] = {}
        """The node and the latest size of each process that has or has had a model, by its actor's name."""
        self._overheads: dict[tuple[str, bool], int] = {}
        """The most that a model has taken beyond its files, by its backend and by whether it shared a process."""

    def limit(self, node: str, limit_bytes: int) -> None:
        self._limits[node] = limit_bytes

    def measured(self, actor: str, node: str, memory: ProcessMemory) -> None:
        self._processes[actor], self._limits[node] = (node, memory.used_bytes), memory.limit_bytes

    def grew(self, instance: InstanceRecord) -> None:
        """Takes the latest size of an instance's own process, so that its next wake gets room for its batches too."""
        if footprint := self._state.models[instance.spec.model].footprints.get(instance.spec.revision):
            footprint.peak_bytes = max(footprint.peak_bytes, self.taken_by(instance))

    def ended(self, actor: str) -> None:
        self._processes.pop(actor, None)

    def learn(self, instance: InstanceRecord, version: ModelVersion, loaded_bytes: int, peak_bytes: int) -> None:
        instance.memory_bytes = loaded_bytes
        footprints = self._state.change(instance.spec.model).footprints
        footprints[instance.spec.revision] = Footprint(loaded_bytes, peak_bytes)
        kind = version.backend, instance.is_shared
        self._overheads[kind] = max(self._overheads.get(kind, 0), peak_bytes - 2 * version.file_bytes)

    def least_bytes(self, version: ModelVersion) -> int:
        """Returns what an instance is sure to need. A Python model's files, or a GPU's, need not end up in RAM."""
        if footprint := self._footprint(version):
            return footprint.loaded_bytes
        is_in_ram = version.backend != "python" and all(spec.kind == "CPU" for spec in version.instances)
        return version.file_bytes if is_in_ram else 0

    def likely_bytes(self, version: ModelVersion, *, is_shared: bool) -> int:
        """A runtime holds a file and what it makes of it at the same time."""
        if footprint := self._footprint(version):
            return footprint.peak_bytes
        return 2 * version.file_bytes + self._overheads.get((version.backend, is_shared), _PROCESS_BYTES)

    def is_unknown(self, version: ModelVersion, *, is_shared: bool) -> bool:
        """Says whether no model like it has been measured."""
        return not self._footprint(version) and (version.backend, is_shared) not in self._overheads

    def taken_by(self, instance: InstanceRecord) -> int:
        if instance.is_shared:
            return instance.memory_bytes
        return max(instance.memory_bytes, self._processes.get(instance.actor or instance.name, ("", 0))[1])

    def budget_of(self, node: Node, given_bytes: int) -> int:
        """Until a process on the node has read its limit, what Ray found there at its start stands in."""
        from_ray = int(node.total["memory"] + node.total.get("object_store_memory", 0)) if "memory" in node.total else 0
        return given_bytes or default_budget(self._limits.get(node.id) or from_ray or _UNKNOWN_LIMIT_BYTES)

    def accounts(self, nodes: Sequence[Node], given_bytes: int) -> dict[str, NodeMemory]:
        accounts = {node.id: NodeMemory(self.budget_of(node, given_bytes)) for node in nodes}
        self._limits = {node: limit for node, limit in self._limits.items() if node in accounts}
        attributed = Counter[str]()
        for instance in self._state.instances.values():
            if account := accounts.get(instance.node_id):
                account.instances.append(instance)
                account.used_bytes += (taken := self.taken_by(instance))
                attributed[instance.actor or instance.name] += taken
                if instance.phase in (Lifecycle.DRAINING, Lifecycle.STOPPING):
                    account.leaving_bytes += taken
        for actor, (node, used_bytes) in self._processes.items():
            if node in accounts:  # The rest of a shared process is its runtime, and what its models have grown by.
                accounts[node].used_bytes += max(used_bytes - attributed[actor], 0)
                accounts[node].vacant_bytes += 0 if actor in attributed else used_bytes
        return accounts

    def _footprint(self, version: ModelVersion) -> Footprint | None:
        return self._state.models[version.revision.model].footprints.get(version.revision.id)
