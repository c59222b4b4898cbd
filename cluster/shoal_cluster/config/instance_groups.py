"""Fills in what a config's instance groups may leave out, as Triton does."""

from collections.abc import Mapping

from shoal_protos.model_config_pb2 import InstanceGroup, ModelConfig


def fill_instance_groups(config: ModelConfig, gpu_count: int, policy_gpus: Mapping[str, int] | None = None) -> None:
    """`gpu_count` is the most GPUs of any one node, and `policy_gpus` the same for the nodes of each host policy."""
    if config.HasField("ensemble_scheduling"):
        return
    if not config.instance_group:
        config.instance_group.add()
    for index, group in enumerate(config.instance_group):
        group.name = group.name or f"{config.name}_{index}"
        if group.kind == InstanceGroup.KIND_AUTO:
            on_gpu = _has_gpus(group, gpu_count, policy_gpus or {})
            group.kind = InstanceGroup.KIND_GPU if on_gpu else InstanceGroup.KIND_CPU
            if not on_gpu:
                del group.gpus[:]
        if group.count == 0:
            doubled = config.backend == "onnxruntime" and group.kind == InstanceGroup.KIND_CPU
            group.count = 2 if doubled else 1


def _has_gpus(group: InstanceGroup, gpu_count: int, policy_gpus: Mapping[str, int]) -> bool:
    if group.host_policy:
        return policy_gpus.get(group.host_policy, gpu_count) > max(group.gpus, default=0)
    # On GPU number N, a group that names no policy runs under the one called gpu_N.
    return all(min(gpu_count, policy_gpus.get(f"gpu_{device}", gpu_count)) > device for device in group.gpus or [0])
