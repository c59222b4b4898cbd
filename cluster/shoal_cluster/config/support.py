"""Valid Triton settings that Shoal does not honour.

None is ignored silently: one that would change results is refused, one that only tunes draws a warning.
"""

from collections.abc import Iterator

from google.protobuf.message import Message

from shoal_cluster.config.backends import backend_names
from shoal_cluster.config.document import FieldPath, Problem
from shoal_protos.model_config_pb2 import ModelConfig

_PARAMETERS = {
    "onnxruntime": ("intra_op_thread_count", "inter_op_thread_count", "execution_mode"),
    "pytorch": ("INTRA_OP_THREAD_COUNT",),
    "tensorflow": ("TF_GRAPH_TAG", "TF_SIGNATURE_DEF", "TF_NUM_INTRA_THREADS", "TF_NUM_INTER_THREADS"),
}

_REFUSED = {
    "input.is_shape_tensor": "it is for TensorRT",
    "input.is_non_linear_format_io": "it is for TensorRT",
    "output.is_shape_tensor": "it is for TensorRT",
    "output.is_non_linear_format_io": "it is for TensorRT",
    "sequence_batching.iterative_sequence": "send each step from the client",
    "model_operations.op_library_filename": "load the library from a Python model",
    "model_repository_agents.agents": "prepare the files before they enter the repository",
    "ensemble_scheduling.step.model_namespace": "give the models distinct names",
    "runtime": "remove it to use the backend's own",
}
_ONLY_FOR = {"optimization.graph": ("onnxruntime",), "optimization.cuda.graphs": ("onnxruntime", "pytorch")}
_IGNORED = (
    "cc_model_filenames",
    "metric_tags",
    "model_metrics",
    "response_cache.enable",
    "instance_group.rate_limiter",
    "instance_group.profile",
    "instance_group.secondary_devices",
    "optimization.priority",
    "optimization.cuda.busy_wait_events",
    "optimization.cuda.output_copy_stream",
    "optimization.cuda.graph_spec.input",
    "optimization.cuda.graph_spec.graph_lower_bound",
    "optimization.execution_accelerators",
    "optimization.input_pinned_memory.enable",
    "optimization.output_pinned_memory.enable",
    "optimization.gather_kernel_buffer_threshold",
    "optimization.eager_batching",
    "sequence_batching.oldest.preserve_ordering",
    "sequence_batching.state.use_same_buffer_for_input_output",
    "sequence_batching.state.use_growable_memory",
)


def refusals(config: ModelConfig) -> Iterator[Problem]:
    named = config.backend or config.platform
    if (
        named
        and config.backend not in backend_names()
        and not config.HasField("ensemble_scheduling")
        and named != "ensemble"
    ):
        field = "backend" if config.backend else "platform"
        yield Problem(
            ("backend",),
            f"{field} {named!r} is not supported; export the model to ONNX or PyTorch, or wrap it in a model.py",
        )
    if config.platform == "tensorflow_graphdef":
        yield Problem(("platform",), "platform 'tensorflow_graphdef' is not supported; export a SavedModel")
    if "EXECUTION_ENV_PATH" in config.parameters:
        yield Problem(
            ("parameters", "EXECUTION_ENV_PATH"),
            "EXECUTION_ENV_PATH is not supported; list the model's packages in shoal.runtime_env",
        )
    for name, path in _set_fields(config).items():
        if name in _REFUSED:
            yield Problem(path, f"{name} is not supported; {_REFUSED[name]}")


def warnings(config: ModelConfig) -> Iterator[Problem]:
    for name, path in _set_fields(config).items():
        if name in _IGNORED or (name in _ONLY_FOR and config.backend not in _ONLY_FOR[name]):
            yield Problem(path, f"{name} has no effect in Shoal")
    if config.backend in _PARAMETERS:
        for key in sorted(config.parameters):
            if key not in _PARAMETERS[config.backend] and not key.startswith("shoal."):
                yield Problem(("parameters", key), f"parameter {key!r} has no effect in Shoal")


def _set_fields(message: Message, prefix: str = "", path: FieldPath = ()) -> dict[str, FieldPath]:
    """The dotted name of every field that is set, with the place where it first is."""
    found: dict[str, FieldPath] = {}
    for field, value in message.ListFields():
        name, here = prefix + field.name, (*path, field.name)
        found[name] = here
        if field.message_type and not field.message_type.GetOptions().map_entry:
            for index, item in enumerate(value if field.is_repeated else [value]):
                for inner, where in _set_fields(item, f"{name}.", (*here, index)).items():
                    found.setdefault(inner, where)
    return found
