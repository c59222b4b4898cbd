"""Valid Triton settings that Shoal does not honour.

A setting that would change results is refused. One that only affects performance draws a warning.
"""

from collections.abc import Iterator

from google.protobuf.message import Message

from shoal_cluster.config.backends import (
    ENSEMBLE,
    backend_names,
    entry_point_problem,
    entry_point_problems,
    find_backend,
)
from shoal_cluster.config.document import FieldPath, Problem
from shoal_cluster.config.registration import BuiltInRegistration
from shoal_protos.model_config_pb2 import ModelConfig

_REFUSED = {
    "input.is_shape_tensor": "it is for TensorRT",
    "input.is_non_linear_format_io": "it is for TensorRT",
    "output.is_shape_tensor": "it is for TensorRT",
    "output.is_non_linear_format_io": "it is for TensorRT",
    "model_operations.op_library_filename": "load the library from a Python model",
    "model_repository_agents.agents": "prepare the files before they enter the repository",
    "ensemble_scheduling.step.model_namespace": "give the models distinct names",
    "runtime": "remove it to use the backend's own",
}
# A backend's registration lists those of these fields that it honours.
_BACKEND_OPTIMIZATIONS = ("optimization.graph", "optimization.cuda.graphs")
_IGNORED = (
    "cc_model_filenames",
    "metric_tags",
    "model_metrics",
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
    is_ensemble = config.HasField("ensemble_scheduling") or named == ENSEMBLE
    if named and not is_ensemble and not find_backend(config.backend):
        yield Problem(("backend",), entry_point_problem(config.backend) or _unsupported_backend(config))
    if config.platform == "tensorflow_graphdef":
        yield Problem(("platform",), "platform 'tensorflow_graphdef' is not supported; export a SavedModel")
    if config.sequence_batching.iterative_sequence and config.backend not in ("python", ""):
        yield Problem(("sequence_batching", "iterative_sequence"), "iterative_sequence needs a Python model")
    if "EXECUTION_ENV_PATH" in config.parameters and config.backend != "python":
        yield Problem(
            ("parameters", "EXECUTION_ENV_PATH"),
            "EXECUTION_ENV_PATH is only for Python models; list the model's packages in shoal.runtime_env",
        )
    for name, path in _set_fields(config).items():
        if name in _REFUSED:
            yield Problem(path, f"{name} is not supported; {_REFUSED[name]}")


def warnings(config: ModelConfig) -> Iterator[Problem]:
    backend = find_backend(config.backend)
    honoured = backend.optimizations if isinstance(backend, BuiltInRegistration) else ()
    for name, path in _set_fields(config).items():
        if name in _IGNORED or (name in _BACKEND_OPTIMIZATIONS and name not in honoured):
            yield Problem(path, f"{name} has no effect in Shoal")
    if config.response_cache.enable and (
        config.HasField("sequence_batching") or config.model_transaction_policy.decoupled
    ):
        yield Problem(("response_cache",), "the response cache is off for sequences and for decoupled models")
    if backend and backend.parameters is not None:
        for key in sorted(config.parameters):
            if key not in backend.parameters and not key.startswith("shoal."):
                yield Problem(("parameters", key), f"parameter {key!r} has no effect in Shoal")
    if backend and (name_conflict := entry_point_problem(backend.name)):
        yield Problem(("backend",), name_conflict)


def _unsupported_backend(config: ModelConfig) -> str:
    subject = f"backend {config.backend!r}" if config.backend else f"platform {config.platform!r}"
    remedy = (
        "export the model to ONNX or PyTorch, wrap it in a model.py, or install a backend for it "
        f"(installed: {', '.join(backend_names())})"
    )
    # The platform may be that of a backend whose entry point is broken.
    return "; ".join([f"{subject} is not supported", remedy, *([] if config.backend else entry_point_problems())])


def _set_fields(message: Message, prefix: str = "", path: FieldPath = ()) -> dict[str, FieldPath]:
    """Returns the dotted name of every field that is set, with the path of its first occurrence."""
    found: dict[str, FieldPath] = {}
    for field, value in message.ListFields():
        name, here = prefix + field.name, (*path, field.name)
        found[name] = here
        if field.message_type and not field.message_type.GetOptions().map_entry:
            for index, item in enumerate(value if field.is_repeated else [value]):
                for inner, where in _set_fields(item, f"{name}.", (*here, index)).items():
                    found.setdefault(inner, where)
    return found
