"""Which node a seat should go to, or what every node lacks."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shoal_cluster.controller.reconcile import Member
from shoal_cluster.instance.spec import InstanceSpec


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    labels: dict[str, str]
    total: dict[str, float]
    available: dict[str, float]
    draining: bool = False


def gpu_count(nodes: Iterable[Node]) -> int:
    return int(max((node.total.get("GPU", 0) for node in nodes), default=0))


def reservations(seat: InstanceSpec) -> dict[str, float]:
    policy = seat.policy
    amounts = {"CPU": policy.cpus, "GPU": policy.gpus, "memory": policy.memory_bytes(), **policy.resources}
    return {name: amount for name, amount in amounts.items() if amount}


def label_selector(seat: InstanceSpec) -> dict[str, str]:
    accelerator = seat.policy.accelerator_type
    return seat.policy.labels | ({"ray.io/accelerator-type": accelerator} if accelerator else {})


def names_a_device(seat: InstanceSpec) -> bool:
    """Such a seat reserves nothing, since Ray would then choose the device, so Ray cannot place it."""
    return seat.kind == "GPU" and not seat.policy.gpus


def choose_node(seat: InstanceSpec, nodes: Sequence[Node], members: Sequence[Member]) -> Node | None:
    """Of the nodes that fit, the one with the fewest instances of the revision, then of anything."""
    alike = Counter(member.node_id for member in members if member.seat.revision == seat.revision)
    every = Counter(member.node_id for member in members)
    fitting = [node for node in nodes if not _lacks(seat, node, members)]
    return min(fitting, key=lambda node: (alike[node.id], every[node.id]), default=None)


def explain(seat: InstanceSpec, nodes: Sequence[Node], members: Sequence[Member]) -> str:
    nearest = min((_lacks(seat, node, members) for node in nodes), key=len, default=["a node"])
    return (
        f"no node satisfies host policy {seat.policy_name!r} of instance {seat.name}: "
        f"the nearest lacks {' and '.join(nearest)}"
    )


def _lacks(seat: InstanceSpec, node: Node, members: Sequence[Member]) -> list[str]:
    missing = ["time, as it is being drained"] if node.draining else []
    for key, wanted in label_selector(seat).items():
        if not _matches(node.labels.get(key), wanted):
            missing.append(f"the label {key}={wanted}")
    for name, amount in reservations(seat).items():
        # Ray's figure lags behind the actors that were just placed.
        ours = sum(reservations(m.seat).get(name, 0) for m in members if m.node_id == node.id)
        free = min(node.available.get(name, 0), node.total.get(name, 0) - ours)
        if free < amount - 1e-6:
            missing.append(f"{amount:g} of {name} (it has {max(free, 0):g} free)")
    if names_a_device(seat) and node.total.get("GPU", 0) <= seat.device_id:
        missing.append(f"GPU {seat.device_id} (kind: KIND_CPU needs none)")
    return missing


def _matches(value: str | None, selector: str) -> bool:
    """Ray's selectors: a, !a, in(a,b) and !in(a,b)."""
    listed = selector.removeprefix("!")
    choices = listed[3:-1].split(",") if listed.startswith("in(") else [listed]
    return (value in [choice.strip() for choice in choices]) != selector.startswith("!")
