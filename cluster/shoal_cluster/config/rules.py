"""Validates a config. The settings that Triton accepts and Shoal does not are in `support`."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from shoal_cluster.config.backends import entry_point_problems, known_formats, third_party_formats
from shoal_cluster.config.document import FieldPath, Problem
from shoal_cluster.config.ensemble import graph_problems
from shoal_cluster.config.options import option_problems
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.tensors import DTYPES, fits, show_shape
from shoal_protos.model_config_pb2 import (
    TYPE_FP32,
    TYPE_INT32,
    TYPE_INT64,
    TYPE_STRING,
    TYPE_UINT32,
    TYPE_UINT64,
    Control,
    DataType,
    Input,
    InstanceGroup,
    ModelConfig,
    Output,
    QueuePolicy,
    State,
)

_MAX_COUNT = 10_000
_USUAL_FILENAMES = ("model.onnx", "model.pt", "model.py", "model.savedmodel")
_ID_TYPES = (TYPE_UINT64, TYPE_INT64, TYPE_UINT32, TYPE_INT32, TYPE_STRING)


def problems(config: ModelConfig, folder: str, *, complete: bool) -> list[Problem]:
    """Returns the config's errors. Until it is `complete`, its backend may still add tensors and `max_batch_size`."""
    described = bool(config.input and config.output)
    max_batch_size = config.max_batch_size or (None if not complete else 0)
    found = [
        *_identity(config, folder),
        *_tensors(config, complete or described),
        *_dynamic_batching(config, max_batch_size),
        *_sequence_batching(config, max_batch_size),
        *_instance_groups(config),
        *_warmup(config, max_batch_size),
        *option_problems(config),
        *graph_problems(config),
    ]
    return found or (list(_ragged_and_padding_problems(ModelSpec(config, 0))) if complete or described else [])


def _identity(config: ModelConfig, folder: str) -> Iterator[Problem]:
    if config.name != folder:
        yield Problem(("name",), f"name is {config.name!r} but the folder is {folder!r}; make them equal")
    if not config.backend and not config.platform:
        yield Problem((), _no_backend_message())
    formats = known_formats(config.backend)
    owners = {f.backend for f in formats if config.platform and f.platform == config.platform}
    if owners and config.backend not in owners and any(f.backend == config.backend for f in formats):
        yield Problem(
            ("platform",),
            f"platform {config.platform!r} does not belong to backend {config.backend!r}; remove one of them",
        )
    if config.max_batch_size < 0:
        yield Problem(("max_batch_size",), "max_batch_size is negative; use 0 for a model without batching")


def _no_backend_message() -> str:
    *filenames, last = dict.fromkeys([*_USUAL_FILENAMES, *(f.filename for f in third_party_formats())])
    remedy = f"name the model's file {', '.join(filenames)} or {last}"
    cause = "no backend is named, and no version folder has a file that implies one"
    return "; ".join([cause, remedy, *entry_point_problems()])


def _tensors(config: ModelConfig, typed: bool) -> Iterator[Problem]:
    listed: dict[str, Sequence[Input | Output]] = {"input": config.input, "output": config.output}
    for kind, tensors in listed.items():
        names: set[str] = set()
        for index, tensor in enumerate(tensors):
            path = (kind, index)
            what = f"{kind} {tensor.name!r}"
            if not tensor.name:
                yield Problem(path, f"an {kind} has no name; add one")
            elif tensor.name in names:
                yield Problem((*path, "name"), f"{what} is listed twice; remove one")
            names.add(tensor.name)
            if typed:
                yield from _type_and_dims(path, what, tensor.data_type, tensor.dims)
                yield from _reshape(path, what, tensor, config.max_batch_size)
            if isinstance(tensor, Input) and tensor.format and len(tensor.dims) != 3:
                yield Problem((*path, "format"), f"{what} has an image format, which needs 3 dims; remove it")


def _type_and_dims(path: FieldPath, what: str, data_type: int, dims: Sequence[int]) -> Iterator[Problem]:
    if not data_type or data_type not in DataType.values():
        yield Problem(path, f"{what} has no data_type; add one such as TYPE_FP32")
    if not dims:
        yield Problem(path, f"{what} has no dims; for a scalar use dims: [1] with reshape {{ shape: [] }}")
    if any(size < 1 and size != -1 for size in dims):
        yield Problem((*path, "dims"), f"{what} has dims {show_shape(dims)}; use sizes above 0, or -1 for any")


def _reshape(path: FieldPath, what: str, tensor: Input | Output, max_batch_size: int) -> Iterator[Problem]:
    if not tensor.HasField("reshape"):
        return
    shape = tensor.reshape.shape
    if not shape and not max_batch_size:
        yield Problem((*path, "reshape"), f"{what} is reshaped to a scalar; that needs max_batch_size above 0")
    elif any(size < 1 and size != -1 for size in shape) or _fixed_runs(shape) != _fixed_runs(tensor.dims):
        yield Problem(
            (*path, "reshape"),
            f"{what} cannot be reshaped from {show_shape(tensor.dims)} to {show_shape(shape)}; "
            "give both the same number of elements before, between and after their -1s",
        )


def _fixed_runs(dims: Sequence[int]) -> list[int]:
    """Returns the number of elements before, between and after the free dimensions."""
    cuts = [-1, *(axis for axis, size in enumerate(dims) if size == -1), len(dims)]
    return [math.prod(dims[cuts[i] + 1 : cuts[i + 1]]) for i in range(len(cuts) - 1)]


def _preferred_sizes(path: FieldPath, sizes: Sequence[int], max_batch_size: int | None) -> Iterator[Problem]:
    for size in sizes:
        if size < 1 or (max_batch_size is not None and size > max_batch_size):
            yield Problem(
                (*path, "preferred_batch_size"),
                f"preferred_batch_size {size} is outside 1 to max_batch_size ({max_batch_size or 0}); change either",
            )


def _dynamic_batching(config: ModelConfig, max_batch_size: int | None) -> Iterator[Problem]:
    batching, path = config.dynamic_batching, ("dynamic_batching",)
    yield from _preferred_sizes(path, batching.preferred_batch_size, max_batch_size)
    if levels := batching.priority_levels:
        remedy = f"use a level from 1 to priority_levels ({levels})"
        if not 1 <= (level := batching.default_priority_level) <= levels:
            yield Problem((*path, "default_priority_level"), f"default_priority_level is {level}; {remedy}")
        for level in batching.priority_queue_policy:
            if not 1 <= level <= levels:
                yield Problem((*path, "priority_queue_policy"), f"a queue policy has key {level}; {remedy}")
    policies = [batching.default_queue_policy, *batching.priority_queue_policy.values()]
    delays = any(p.timeout_action == QueuePolicy.DELAY and p.default_timeout_microseconds for p in policies)
    if batching.preserve_ordering and (levels > 1 or delays):
        yield Problem(
            (*path, "preserve_ordering"),
            "preserve_ordering contradicts priority levels and DELAY, which reorder; remove it or them",
        )


def _sequence_batching(config: ModelConfig, max_batch_size: int | None) -> Iterator[Problem]:
    batching, path = config.sequence_batching, ("sequence_batching",)
    yield from _preferred_sizes((*path, "oldest"), batching.oldest.preferred_batch_size, max_batch_size)
    if batching.oldest.max_candidate_sequences < 0:
        yield Problem((*path, "oldest"), "max_candidate_sequences is negative; use 1 or more")
    if not 0 <= batching.direct.minimum_slot_utilization <= 1:
        yield Problem((*path, "direct"), "minimum_slot_utilization is a fraction; use 0 to 1")
    names = [tensor.name for tensor in config.input]
    kinds: list[int] = []
    for index, entry in enumerate(batching.control_input):
        where = (*path, "control_input", index)
        if not entry.name or entry.name in names or len(entry.control) != 1:
            yield Problem(where, f"control input {entry.name!r} needs a name of its own and exactly one control")
        names.append(entry.name)
        for control in entry.control:
            if control.kind in kinds:
                yield Problem(where, f"{Control.Kind.Name(control.kind)} is given twice; remove one")
            kinds.append(control.kind)
            yield from _control(where, entry.name, control)
    for index, state in enumerate(batching.state):
        where = (*path, "state", index)
        if not state.input_name or not state.output_name or state.input_name in names:
            yield Problem(where, "a state needs an output_name, and an input_name that no other input has")
        names.append(state.input_name)
        yield from _state(where, state)


def _control(path: FieldPath, name: str, control: Control) -> Iterator[Problem]:
    sizes = sorted([len(control.int32_false_true), len(control.fp32_false_true), len(control.bool_false_true)])
    if control.kind == Control.CONTROL_SEQUENCE_CORRID:
        if control.data_type not in _ID_TYPES or any(sizes):
            types = ", ".join(map(DataType.Name, _ID_TYPES))
            yield Problem(path, f"control input {name!r} takes only a data_type, one of {types}")
    elif sizes != [0, 0, 2]:
        yield Problem(
            path,
            f"control input {name!r} needs two values in exactly one of "
            "int32_false_true, fp32_false_true and bool_false_true",
        )


def _state(path: FieldPath, state: State) -> Iterator[Problem]:
    what = f"state {state.input_name!r}"
    yield from _type_and_dims(path, what, state.data_type, state.dims)
    if len(state.initial_state) > 1:
        yield Problem((*path, "initial_state", 1), f"{what} has several initial states; keep one")
    for initial in state.initial_state:
        dims = tuple(initial.dims)
        if initial.data_type != state.data_type or not fits(dims, tuple(state.dims)) or min(dims, default=0) < 0:
            yield Problem(
                (*path, "initial_state"),
                f"the initial value of {what} needs the state's data_type, "
                f"and fixed dims that fit {show_shape(state.dims)}",
            )
        if not initial.WhichOneof("state_data"):
            yield Problem((*path, "initial_state"), f"the initial value of {what} needs zero_data or data_file")


def _instance_groups(config: ModelConfig) -> Iterator[Problem]:
    groups = config.instance_group
    for index, group in enumerate(groups):
        path = ("instance_group", index)
        if not 0 <= group.count <= _MAX_COUNT:
            yield Problem((*path, "count"), f"count is {group.count}; use 1 to {_MAX_COUNT}")
        if group.gpus and group.kind in (InstanceGroup.KIND_CPU, InstanceGroup.KIND_MODEL):
            yield Problem((*path, "gpus"), "gpus needs KIND_GPU; change the kind or remove gpus")
        if any(other.name == group.name for other in groups[:index]):
            yield Problem((*path, "name"), f"two instance groups are named {group.name!r}; rename one")
    if groups and all(group.passive for group in groups):
        yield Problem(("instance_group",), "every instance is passive, so none could answer; make one active")


def _warmup(config: ModelConfig, max_batch_size: int | None) -> Iterator[Problem]:
    for index, sample in enumerate(config.model_warmup):
        path = ("model_warmup", index)
        if max_batch_size is not None and sample.batch_size > max(max_batch_size, 1):
            yield Problem((*path, "batch_size"), f"warm-up {sample.name!r} is above max_batch_size; lower it")
        for name, tensor in sample.inputs.items():
            what = f"warm-up input {name!r}"
            yield from _type_and_dims(path, what, tensor.data_type, tensor.dims)
            if -1 in tensor.dims or not tensor.WhichOneof("input_data_type"):
                yield Problem(path, f"{what} needs fixed dims, and zero_data, random_data or input_data_file")


def _ragged_and_padding_problems(spec: ModelSpec) -> Iterator[Problem]:
    """Yields the problems of a config that is complete and has passed every other check."""
    names = set(spec.inputs)
    for index, made in enumerate(spec.config.batch_input):
        path = ("batch_input", index)
        if len(made.source_input) != 1 or made.source_input[0] not in spec.inputs:
            yield Problem(path, f"a batch_input needs exactly one source_input, out of {list(spec.inputs)}")
        if made.data_type not in (TYPE_INT32, TYPE_FP32):
            yield Problem(path, "a batch_input needs the data_type TYPE_INT32 or TYPE_FP32")
        if not made.target_name or names.intersection(made.target_name):
            yield Problem(path, "a batch_input needs a target_name that no other input has")
        names.update(made.target_name)
    for index, scatter in enumerate(spec.config.batch_output):
        path = ("batch_output", index)
        source = spec.inputs.get(scatter.source_input[0]) if len(scatter.source_input) == 1 else None
        if source is None or source.optional:
            yield Problem(path, "a batch_output needs exactly one source_input, which is not optional")
        elif not scatter.target_name or not spec.outputs.keys() >= set(scatter.target_name):
            yield Problem(path, f"a batch_output needs target names out of {list(spec.outputs)}")
        elif any(-1 in spec.outputs[name].model_shape[len(source.model_shape) :] for name in scatter.target_name):
            yield Problem(path, "a scattered output has a -1 at an axis that its source_input lacks; fix that size")
    yield from _padding_problems(spec)


def _padding_problems(spec: ModelSpec) -> Iterator[Problem]:
    options = spec.options
    for key, names, tensors in (
        ("shoal.pad_inputs", list(options.pad_inputs), spec.inputs),
        ("shoal.trim_outputs", options.trim_outputs, spec.outputs),
    ):
        eligible = [
            n for n, t in tensors.items() if -1 in t.shape[1:] and n not in spec.ragged and t.datatype != "BYTES"
        ]
        for name in names:
            if name not in eligible or not spec.max_batch_size or not options.pad_inputs:
                yield Problem(
                    ("parameters", key),
                    f"{key} cannot name {name!r}: padding needs shoal.pad_inputs, max_batch_size above 0, and numeric "
                    f"tensors with a -1 in their dims, such as {eligible}",
                )
    for name, value in options.pad_inputs.items():
        dtype = DTYPES[spec.inputs[name].datatype if name in spec.inputs else "FP64"]
        if dtype.kind in "iub" and np.array(value).astype(dtype) != value:
            yield Problem(
                ("parameters", "shoal.pad_inputs"), f"input {name!r} cannot hold {value}; pad with a value of its type"
            )
