"""Fills in what a config may leave out, as Triton does."""

from collections.abc import Collection, Mapping

from shoal_cluster.config.backends import ENSEMBLE, ModelFormat, known_formats, third_party_formats
from shoal_protos.model_config_pb2 import InstanceGroup, ModelConfig

_DEFAULT_IDLE_US = 1_000_000
SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
"""In TensorFlow Serving's layout, the version folder is the SavedModel."""


def fill_identity(config: ModelConfig, name: str, version_files: Collection[str]) -> None:
    """Derives the backend, the platform and the model file from one another, or from the version's files."""
    config.name = config.name or name
    if not config.version_policy.WhichOneof("policy_choice"):
        config.version_policy.latest.num_versions = 1
    if found := _format_of(config, version_files):
        config.backend = config.backend or found.backend
        config.platform = config.platform or found.platform
        config.default_model_filename = config.default_model_filename or found.filename
    elif not config.backend and not config.platform:
        config.backend = name.partition(".")[2]


def _format_of(config: ModelConfig, version_files: Collection[str]) -> ModelFormat | None:
    found = _first_match(config, version_files, known_formats(config.backend))
    if found or config.backend or config.platform == ENSEMBLE:
        return found
    return _first_match(config, version_files, third_party_formats())


def _first_match(config: ModelConfig, version_files: Collection[str], formats: list[ModelFormat]) -> ModelFormat | None:
    if config.backend or config.platform:
        named = [f for f in formats if config.platform and f.platform == config.platform]
        named = named or [f for f in formats if f.backend == config.backend]
        return min(named, key=lambda f: not f.is_among(version_files), default=None)
    present = [config.default_model_filename] if config.default_model_filename else version_files
    return next((f for f in formats if f.is_among(present)), None)


def fill_scheduler(config: ModelConfig) -> None:
    """Fills in the scheduler's defaults. Call it last, because a backend may change the batching settings."""
    largest = [config.max_batch_size] if config.max_batch_size > 0 else []
    if config.HasField("dynamic_batching") and not config.dynamic_batching.preferred_batch_size:
        config.dynamic_batching.preferred_batch_size.extend(largest)
    if config.HasField("sequence_batching"):
        batching = config.sequence_batching
        batching.max_sequence_idle_microseconds = batching.max_sequence_idle_microseconds or _DEFAULT_IDLE_US
        if batching.HasField("oldest") and not batching.oldest.preferred_batch_size:
            batching.oldest.preferred_batch_size.extend(largest)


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
