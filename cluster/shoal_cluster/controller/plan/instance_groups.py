"""Expands a config's instance groups into the specs of single instances."""

from collections.abc import Iterator, Mapping, Sequence

from shoal_cluster.config.ensemble import steps_of
from shoal_cluster.config.options import ModelOptions
from shoal_cluster.controller.plan import placement
from shoal_cluster.controller.plan.placement import Node
from shoal_cluster.controller.plan.state import ModelVersion
from shoal_cluster.core.host_policy import HostPolicy
from shoal_cluster.instance.spec import InstanceSpec
from shoal_cluster.repository.revision import Revision
from shoal_protos.model_config_pb2 import InstanceGroup


def expand(
    revision: Revision, policies: Mapping[str, HostPolicy], nodes: Sequence[Node], scale: int | None = None
) -> ModelVersion:
    """`scale` replaces the count of the first group, within its limits, if the model is autoscaled."""
    config = revision.parsed_config()
    options = ModelOptions.of(config)
    weight = options.traffic.get(revision.version, 0) if options.traffic else None
    if not config.instance_group:
        members = list(dict.fromkeys(step.model for step in steps_of(config)))
        return ModelVersion(revision, composing_models=members, weight=weight)
    first, min_scale = config.instance_group[0], None
    if options.max_instances or options.min_instances == 0:
        min_scale = 1 if options.min_instances is None else options.min_instances
        first.count = min(max(first.count if scale is None else scale, min_scale), options.max_instances or first.count)
    groups = config.instance_group if first.count else ()
    specs = [spec for group in groups for spec in _specs(revision, group, policies, nodes)]
    return ModelVersion(revision, specs, first.count, min_scale, config.HasField("sequence_batching"), weight=weight)


def _specs(
    revision: Revision, group: InstanceGroup, policies: Mapping[str, HostPolicy], nodes: Sequence[Node]
) -> Iterator[InstanceSpec]:
    kind = InstanceGroup.Kind.Name(group.kind).removeprefix("KIND_")
    named_policy = policies.get(group.host_policy, HostPolicy())
    devices: Sequence[int] = [0]
    if kind == "GPU" and not named_policy.gpus:
        devices = group.gpus or range(max(placement.gpu_count(nodes, named_policy), 1))
    for number, device in enumerate(device for _ in range(group.count) for device in devices):
        policy_name = group.host_policy or (f"gpu_{device}" if kind == "GPU" else kind.lower())
        policy = policies.get(policy_name, HostPolicy())
        name = f"{group.name}_{number}"
        identity = revision.id, revision.model, revision.version, name
        limits = group.rate_limiter.SerializeToString(deterministic=True)
        yield InstanceSpec(*identity, kind, device, group.passive, policy_name, policy, limits)
