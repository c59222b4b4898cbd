"""Chooses the node for an instance, or says what every node lacks."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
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


def may_share(spec: InstanceSpec) -> bool:
    """Ray's reservations and the rate limiter's permits belong to an actor, and a CUDA error to a whole process."""
    return spec.kind == "CPU" and not (reservations(spec.policy) or spec.rate_limiter)


def rank_nodes(
    spec: InstanceSpec, nodes: Sequence[Node], placed: Sequence[InstanceRecord], on_demand: Collection[str] = ()
) -> list[Node]:
    """Returns the fitting nodes, by how few instances they have of the revision, and then of any model.

    The nodes that came on demand are last.
    """
    # An instance that is leaving must not push its successor to a node that has another of its revision.
    own = (instance for instance in placed if instance.spec.revision == spec.revision)
    alike = Counter(i.node_id for i in own if i.phase in (Lifecycle.STARTING, Lifecycle.READY) and not i.replaced)
    every = Counter([instance.node_id for instance in placed])
    fitting = [node for node, missing in _lacking(spec, nodes, placed) if not missing]
    return sorted(fitting, key=lambda node: (node.id in on_demand, alike[node.id], every[node.id]))


def explain(spec: InstanceSpec, nodes: Sequence[Node], placed: Sequence[InstanceRecord]) -> str:
    nearest = min((missing for _, missing in _lacking(spec, nodes, placed)), key=len, default=["a node"])
    return (
        f"no node satisfies host policy {spec.policy_name!r} of instance {spec.name}: "
        f"the nearest lacks {' and '.join(nearest)}"
    )


def _lacking(
    spec: InstanceSpec, nodes: Sequence[Node], placed: Sequence[InstanceRecord]
) -> Iterator[tuple[Node, list[str]]]:
    wanted, taken = reservations(spec.policy), defaultdict[str, defaultdict[str, float]](lambda: defaultdict(float))
    for other in placed if wanted else ():
        for name, amount in reservations(other.spec.policy).items():
            taken[other.node_id][name] += amount
    return ((node, _lacks(spec, node, wanted, taken[node.id])) for node in nodes)


def _lacks(spec: InstanceSpec, node: Node, wanted: Mapping[str, float], ours: Mapping[str, float]) -> list[str]:
    missing = ["time, as it is being drained"] if node.draining else []
    for key, selector in label_selector(spec.policy).items():
        if not _matches(node.labels.get(key), selector):
            missing.append(f"the label {key}={selector}")
    for name, amount in wanted.items():
        # Ray's figure lags behind the actors that were just placed.
        free = min(node.available.get(name, 0), node.total.get(name, 0) - ours.get(name, 0))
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
