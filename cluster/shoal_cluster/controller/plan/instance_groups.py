"""Expands a config's instance groups into the specs of single instances."""

from collections.abc import Iterator, Mapping, Sequence

from shoal_cluster.config.backends import can_share_a_process
from shoal_cluster.config.ensemble import steps_of
from shoal_cluster.config.options import ModelOptions
from shoal_cluster.controller.plan import placement
from shoal_cluster.controller.plan.placement import Node
from shoal_cluster.controller.plan.state import ModelVersion
from shoal_cluster.core.host_policy import HostPolicy
from shoal_cluster.core.settings import Settings
from shoal_cluster.instance.spec import InstanceSpec
from shoal_cluster.repository.revision import Revision
from shoal_protos.model_config_pb2 import InstanceGroup

_LARGEST_SHARED_BYTES = 256 * 2**20  # A runtime may hold the GIL while it loads, and so hold up every neighbour.


def expand(revision: Revision, settings: Settings, nodes: Sequence[Node], scale: int | None = None) -> ModelVersion:
    """`scale` replaces the count of the first group, within its limits, if the model is autoscaled."""
    config = revision.parsed_config()
    options = ModelOptions.of(config)
    weight = options.traffic.get(revision.version, 0) if options.traffic else None
    if not config.instance_group:
        members = list(dict.fromkeys(step.model for step in steps_of(config)))
        return ModelVersion(revision, composing_models=members, weight=weight)
    first, min_scale = config.instance_group[0], min_scale_of(options, settings)
    max_scale = options.max_instances or max(first.count, min_scale or 0)
    if min_scale is not None:
        first.count = min(max(first.count if scale is None else scale, min_scale), max_scale)
    groups = config.instance_group if first.count else ()
    specs = [spec for group in groups for spec in _specs(revision, group, settings.host_policies, nodes)]
    is_stateful, file_bytes = config.HasField("sequence_batching"), sum(file.size for file in revision.files)
    has_own_delay = "shoal.scale_down_delay_secs" in config.parameters or not settings.sleep_after_secs
    is_light = min_scale == 0 and file_bytes <= _LARGEST_SHARED_BYTES and not is_stateful
    return ModelVersion(
        *(revision, specs, first.count, min_scale, is_stateful),
        weight=weight,
        max_scale=max_scale,
        idle_s=options.scale_down_delay_secs if has_own_delay else settings.sleep_after_secs,
        backend=config.backend,
        file_bytes=file_bytes,
        may_share=is_light and not options.runtime_env and can_share_a_process(config),
    )


def min_scale_of(options: ModelOptions, settings: Settings) -> int | None:
    """Returns None for a model whose count of instances is fixed."""
    if options.min_instances is not None:
        return options.min_instances
    return 0 if settings.sleep_after_secs else 1 if options.max_instances else None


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
