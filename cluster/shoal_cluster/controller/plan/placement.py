"""Chooses the node for an instance, or says what every node lacks."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from shoal_cluster.controller.plan.state import InstanceRecord, Lifecycle
from shoal_cluster.core.host_policy import HostPolicy, parse_selector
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


def gpu_count(nodes: Iterable[Node], policy: HostPolicy = _ANY_NODE, on_demand: Collection[str] = ()) -> int:
    """Returns the most GPUs of any node that the policy selects. Nodes on demand count only if it selects no other.

    A policy that asks for GPUs counts as having one, because the autoscaler may yet add such a node.
    """
    selected = [node for node in nodes if _selects(policy, node)]
    counted = [node for node in selected if node.id not in on_demand] or selected
    expected = 1 if policy.gpus or policy.accelerator_type else 0
    return int(max((node.total.get("GPU", 0) for node in counted), default=expected))


def suits(spec: InstanceSpec, node: Node) -> bool:
    """Says whether the instance could run on the node if that were empty."""
    return _selects(spec.policy, node) and (not names_a_device(spec) or node.total.get("GPU", 0) > spec.device_id)


def reservations(policy: HostPolicy) -> dict[str, float]:
    amounts = {"CPU": policy.cpus, "GPU": policy.gpus, "memory": policy.memory_bytes(), **policy.resources}
    return {name: amount for name, amount in amounts.items() if amount}


def label_selector(policy: HostPolicy) -> dict[str, str]:
    return policy.labels | ({"ray.io/accelerator-type": policy.accelerator_type} if policy.accelerator_type else {})


def names_a_device(spec: InstanceSpec) -> bool:
    """Such an instance reserves no GPU, because Ray would then choose the device. Ray therefore cannot place it."""
    return spec.kind == "GPU" and not spec.policy.gpus


def choose_node(
    spec: InstanceSpec, nodes: Sequence[Node], placed: Sequence[InstanceRecord], on_demand: Collection[str] = ()
) -> Node | None:
    """Returns the fitting node with the fewest instances of the revision, and then with the fewest of any model.

    A node that came on demand is taken only if no other fits.
    """
    # An instance that is leaving must not push its successor to a node that has another of its revision.
    staying = (i for i in placed if i.phase in (Lifecycle.STARTING, Lifecycle.READY) and not i.replaced)
    alike = Counter(instance.node_id for instance in staying if instance.spec.revision == spec.revision)
    every = Counter(instance.node_id for instance in placed)
    fitting = [node for node in nodes if not _lacks(spec, node, placed)]
    return min(fitting, key=lambda node: (node.id in on_demand, alike[node.id], every[node.id]), default=None)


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


def _selects(policy: HostPolicy, node: Node) -> bool:
    labelled = all(_matches(node.labels.get(key), wanted) for key, wanted in label_selector(policy).items())
    return labelled and all(node.total.get(name, 0) >= amount for name, amount in reservations(policy).items())


def _matches(value: str | None, selector: str) -> bool:
    values, excluded = parse_selector(selector)
    return (value in values) != excluded
