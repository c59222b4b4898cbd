"""Completes a config from the tensors that the model file describes, and compares the two."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from shoal_cluster.config.spec import ModelSpec, TensorSpec, config_type
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.tensors import DTYPES, FLOAT_TYPES, Array, show_shape
from shoal_protos.model_config_pb2 import Input, ModelConfig, Output

_TRIAL_ROWS = 5
_TRIAL_SIZE = 64
_TRIAL_TEXTS = (b"good", b"it is not bad", b"this is the first time that we have seen one, and it was good")
_ROUNDING = {"FP16": 2**-8, "BF16": 2**-5}


@dataclass(frozen=True)
class TensorMetadata:
    """The datatype and shape of a tensor, as a model file describes it."""

    datatype: str
    """KServe's name for the type, such as "FP32", "INT64" or "BYTES". Clients cannot use a tensor of any other."""
    shape: tuple[int, ...]
    """The whole shape, with -1 for a free size. The model is batched if every tensor's first size is -1."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))  # Shapes are compared with tuples.


FileTensors = Mapping[str, TensorMetadata]


def can_batch(inputs: FileTensors, outputs: FileTensors) -> bool:
    return all(tensor.shape[:1] == (-1,) for tensor in (*inputs.values(), *outputs.values()))


def keeps_rows_in_trial(
    inputs: FileTensors,
    run: Callable[[dict[str, Array]], Iterable[Array]],
    *,
    if_unknown: bool = False,
    checks_indices: bool = True,
) -> bool:
    """Says whether each row of made-up batches gets the outputs that it gets in other company.

    `if_unknown` is the answer for a model that takes none of those batches. `checks_indices` says that an index which
    is out of range does no lasting harm.
    """
    random, has_run = np.random.default_rng(0), False
    for scale, offset in ((0, 0), (1, 0), (10, 0), (100, 0), (10_000, 0), (1, -10_000), (1, 10_000)):
        try:
            arrays = {name: _made_up(tensor, scale, offset, random, checks_indices) for name, tensor in inputs.items()}
            whole = [np.array(output) for output in run({name: array.copy() for name, array in arrays.items()})]
        except Exception:  # The frameworks' exceptions have no common base class.
            continue
        has_run = True
        if any(output.shape[:1] != (_TRIAL_ROWS,) for output in whole):
            return False
        # Extreme values would magnify the rounding that differs between batches.
        if scale in (1, 10, 100) and not offset:
            for rows in (slice(0, 1), slice(1, None)):
                try:
                    parts = run({name: array[rows].copy() for name, array in arrays.items()})
                    if not all(_is_alike(output[rows], part) for output, part in zip(whole, parts, strict=True)):
                        return False
                except Exception:
                    return False
    return has_run or if_unknown


def _made_up(
    tensor: TensorMetadata, scale: int, offset: int, random: np.random.Generator, checks_indices: bool
) -> Array:
    """At the scales 10 and 100, the first row has a narrower range and shorter texts than the others."""
    shape = (_TRIAL_ROWS, *(_TRIAL_SIZE if size == -1 else size for size in tensor.shape[1:]))
    is_varied = scale in (10, 100)
    if tensor.datatype == "BYTES":
        texts: Array = random.choice(np.array(_TRIAL_TEXTS[1:] if is_varied else [b"a", b"b"], object), shape)
        texts[:1] = _TRIAL_TEXTS[0] if is_varied else texts[:1]
        return texts
    if tensor.datatype in FLOAT_TYPES:
        values: Array = offset + scale * random.normal(size=shape)
    elif not is_varied:
        values = random.integers(2, size=shape) if (scale, offset) == (1, 0) else np.full(shape, min(scale, 1))
    elif tensor.datatype in ("UINT8", "INT8") or (checks_indices and tensor.datatype != "BOOL" and scale == 100):
        values = random.integers(scale, size=shape)
        values[:1] = random.integers(scale // 3, 2 * scale // 3, size=shape)[:1]
    else:  # Larger numbers might be indices that are out of range.
        values = random.integers(2, size=shape)
        values[:1] = scale == 10
    return values.astype(DTYPES[tensor.datatype])


def _is_alike(first: Array, second: Array) -> bool:
    """Floats may differ by a little of their spread, and by the rounding of their size."""
    datatype = next((name for name in FLOAT_TYPES if DTYPES[name] == first.dtype), "")
    if not datatype or first.shape != np.shape(second):
        return bool(np.array_equal(first, second))
    expected, found = first.astype(np.float64), np.asarray(second, np.float64)
    finite = expected[np.isfinite(expected)] if np.isfinite(expected).any() else np.zeros(1)
    tolerance = _ROUNDING.get(datatype, 1e-5) * np.abs(finite).max() + 1e-3 * finite.std()
    return bool(np.allclose(expected, found, rtol=0, atol=tolerance, equal_nan=True))


def complete_config(
    config: ModelConfig,
    inputs: FileTensors,
    outputs: FileTensors,
    default_max_batch_size: int,
    keeps_rows: Callable[[], bool] = lambda: True,
) -> None:
    """A free first size may count something else than independent rows, such as detections. `keeps_rows` tells."""
    if config.input and config.output:
        return
    listed: list[Input | Output] = [*config.input, *config.output]
    known = {**inputs, **outputs}
    dims_include_batch = any(t.name in known and len(t.dims) == len(known[t.name].shape) for t in listed)
    if config.max_batch_size and not can_batch(inputs, outputs):
        raise ConfigError("the first dimension of some tensor is fixed; set max_batch_size to 0")
    may_batch = default_max_batch_size and can_batch(inputs, outputs) and not dims_include_batch
    if may_batch and not config.max_batch_size and (config.WhichOneof("scheduling_choice") or keeps_rows()):
        config.max_batch_size = default_max_batch_size
    if config.max_batch_size > 1 and not config.WhichOneof("scheduling_choice"):
        config.dynamic_batching.SetInParent()
    hidden = internal_tensors(config)
    for tensors, described in ((config.input, inputs), (config.output, outputs)):
        if not tensors:
            for name in described:
                if name not in hidden:
                    tensors.add(name=name)
        for tensor in tensors:
            if tensor.name in described:
                _describe(tensor, described[tensor.name], config.max_batch_size > 0)


def internal_tensors(config: ModelConfig) -> set[str]:
    """Returns the names of the state, control and batch inputs that the server supplies and clients do not see."""
    batching = config.sequence_batching
    states = {name for state in batching.state for name in (state.input_name, state.output_name)}
    made = {name for entry in config.batch_input for name in entry.target_name}
    return states | made | {control.name for control in batching.control_input}


def _describe(tensor: Input | Output, described: TensorMetadata, batches: bool) -> None:
    if described.datatype not in DTYPES:
        raise ConfigError(f"{tensor.name!r} is a {described.datatype}, which KServe cannot carry; export it otherwise")
    tensor.data_type = tensor.data_type or config_type(described.datatype)
    if not tensor.dims:
        dims = described.shape[batches:]
        tensor.dims.extend(dims or [1])
        if batches and not dims:
            tensor.reshape.SetInParent()


def config_mismatches(
    spec: ModelSpec, file: str, inputs: FileTensors, outputs: FileTensors, optional_inputs: FileTensors | None = None
) -> list[str]:
    """Returns a message for each way in which the config contradicts the model file, which they call `file`."""
    found = [
        *_tensor_mismatches(file, "input", spec.inputs, {**inputs, **(optional_inputs or {})}, spec.ragged),
        *_tensor_mismatches(file, "output", spec.outputs, outputs, spec.scattered),
    ]
    if absent := inputs.keys() - spec.inputs.keys() - internal_tensors(spec.config):
        found.append(f"{file} also needs the inputs {sorted(absent)}; add them to the config")
    return found


def _tensor_mismatches(
    file: str, kind: str, tensors: dict[str, TensorSpec], described: FileTensors, flattened: Container[str]
) -> Iterator[str]:
    for name, tensor in tensors.items():
        if name not in described:
            yield f"{kind} {name!r} is not in {file}, whose {kind}s are {list(described)}"
            continue
        datatype, shape, written = described[name].datatype, described[name].shape, tensor.model_shape
        if tensor.datatype != datatype:
            yield f"{kind} {name!r} is {datatype} in {file}; change its data_type"
        # An input must be as strict as the file, or a request that passed validation could fail its batch.
        agree = len(shape) == len(written) and all(
            size in (-1, wanted) or (wanted == -1 and kind == "output")
            for size, wanted in zip(shape, written, strict=True)
        )
        if shape and not agree and name not in flattened:
            yield (
                f"{kind} {name!r} has shape {show_shape(shape)} in {file} but {show_shape(written)} "
                "in the config, counting the batch dimension; change its dims or max_batch_size"
            )
