"""Chooses the node for an instance, or says what every node lacks."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shoal_cluster.controller.plan.state import InstanceRecord
from shoal_cluster.core.host_policy import HostPolicy
from shoal_cluster.instance.spec import InstanceSpec

_ANY_NODE = HostPolicy()


@dataclass(frozen=True)
class Node:
    """A live node of the Ray cluster."""

    id: str
    address: str
    labels: dict[str, str]
    total: dict[str, float]
    available: dict[str, float]
    draining: bool = False


def gpu_count(nodes: Iterable[Node], policy: HostPolicy = _ANY_NODE) -> int:
    """Returns the most GPUs of any node that the policy selects.

    A policy that asks for GPUs counts as having one, because the autoscaler may yet add such a node.
    """
    selected = [
        node
        for node in nodes
        if all(_matches(node.labels.get(key), wanted) for key, wanted in label_selector(policy).items())
        and all(node.total.get(name, 0) >= amount for name, amount in reservations(policy).items())
    ]
    expected = 1 if policy.gpus or policy.accelerator_type else 0
    return int(max((node.total.get("GPU", 0) for node in selected), default=expected))


def reservations(policy: HostPolicy) -> dict[str, float]:
    amounts = {"CPU": policy.cpus, "GPU": policy.gpus, "memory": policy.memory_bytes(), **policy.resources}
    return {name: amount for name, amount in amounts.items() if amount}


def label_selector(policy: HostPolicy) -> dict[str, str]:
    return policy.labels | ({"ray.io/accelerator-type": policy.accelerator_type} if policy.accelerator_type else {})


def names_a_device(spec: InstanceSpec) -> bool:
    """Such an instance reserves no GPU, because Ray would then choose the device. Ray therefore cannot place it."""
    return spec.kind == "GPU" and not spec.policy.gpus


def choose_node(spec: InstanceSpec, nodes: Sequence[Node], placed: Sequence[InstanceRecord]) -> Node | None:
    """Returns the fitting node with the fewest instances of the revision, and then with the fewest of any model."""
    alike = Counter(instance.node_id for instance in placed if instance.spec.revision == spec.revision)
    every = Counter(instance.node_id for instance in placed)
    fitting = [node for node in nodes if not _lacks(spec, node, placed)]
    return min(fitting, key=lambda node: (alike[node.id], every[node.id]), default=None)


def explain(spec: InstanceSpec, nodes: Sequence[Node], placed: Sequence[InstanceRecord]) -> str:
    nearest = min((_lacks(spec, node, placed) for node in nodes), key=len, default=["a node"])
    return (
        f"no node satisfies host policy {spec.policy_name!r} of instance {spec.name}: "
        f"the nearest lacks {' and '.join(nearest)}"
    )


def _lacks(spec: InstanceSpec, node: Node, placed: Sequence[InstanceRecord]) -> list[str]:
    missing = ["time, as it is being drained"] if node.draining else []
    for key, wanted in label_selector(spec.policy).items():
        if not _matches(node.labels.get(key), wanted):
            missing.append(f"the label {key}={wanted}")
    for name, amount in reservations(spec.policy).items():
        # Ray's figure lags behind the actors that were just placed.
        ours = sum(reservations(other.spec.policy).get(name, 0) for other in placed if other.node_id == node.id)
        free = min(node.available.get(name, 0), node.total.get(name, 0) - ours)
        if free < amount - 1e-6:
            missing.append(f"{amount:g} of {name} (it has {max(free, 0):g} free)")
    if names_a_device(spec) and node.total.get("GPU", 0) <= spec.device_id:
        missing.append(f"GPU {spec.device_id} (kind: KIND_CPU needs none)")
    return missing


def _matches(value: str | None, selector: str) -> bool:
    """Applies one of Ray's label selectors: a, !a, in(a,b) or !in(a,b)."""
    listed = selector.removeprefix("!")
    choices = listed[3:-1].split(",") if listed.startswith("in(") else [listed]
    return (value in [choice.strip() for choice in choices]) != selector.startswith("!")
