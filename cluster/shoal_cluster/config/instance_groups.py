"""Fills in what a config's instance groups may leave out, as Triton does."""

from shoal_protos.model_config_pb2 import InstanceGroup, ModelConfig


def fill_instance_groups(config: ModelConfig, gpu_count: int) -> None:
    """`gpu_count` is the most GPUs that any one node has."""
    if config.HasField("ensemble_scheduling"):
        return
    if not config.instance_group:
        config.instance_group.add()
    for index, group in enumerate(config.instance_group):
        group.name = group.name or f"{config.name}_{index}"
        if group.kind == InstanceGroup.KIND_AUTO:
            on_gpu = gpu_count > max(group.gpus, default=0)
            group.kind = InstanceGroup.KIND_GPU if on_gpu else InstanceGroup.KIND_CPU
            if not on_gpu:
                del group.gpus[:]
        if group.count == 0:
            doubled = config.backend == "onnxruntime" and group.kind == InstanceGroup.KIND_CPU
            group.count = 2 if doubled else 1
