"""Runs a config's `model_warmup` samples, and builds the initial states of its sequences."""

import itertools
import math
from pathlib import Path

import numpy as np

from shoal_cluster.backends.runner import Runner
from shoal_cluster.config.spec import ModelSpec, wire_type
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.request import Failure, Request
from shoal_cluster.core.tensors import DTYPES, Shape, Tensor, fits, pack_strings, show_shape, unpack_strings
from shoal_protos.model_config_pb2 import State, Warmup


def warm_up(runner: Runner, model_folder: Path) -> None:
    spec = runner.spec
    rows = (1,) if spec.max_batch_size else ()
    for sample in spec.config.model_warmup:
        what = f"model {spec.name!r}: warm-up {sample.name!r}"
        inputs = initial_states(spec, model_folder)
        inputs |= {name: _warmup_tensor(tensor, rows, model_folder) for name, tensor in sample.inputs.items()}
        for name, wanted in spec.inputs.items():
            tensor = inputs.get(name)
            if tensor is None and wanted.optional:
                continue
            if tensor is None or tensor.datatype != wanted.datatype or not fits(tensor.shape, wanted.shape):
                dims = show_shape(wanted.shape[len(rows) :])
                raise ConfigError(f"{what} needs input {name!r} as {wanted.datatype} with dims {dims}")
        for _ in range(max(sample.count, 1) if sample.batch_size else 0):
            for *_, result in runner.run_whole([Request(inputs)] * sample.batch_size)[0]:
                if isinstance(result, Failure):
                    raise ConfigError(f"{what} failed: {result.message}")


def initial_states(spec: ModelSpec, model_folder: Path) -> dict[str, Tensor]:
    rows = (1,) if spec.max_batch_size else ()
    return {state.input_name: _initial(state, rows, model_folder) for state in spec.config.sequence_batching.state}


def _initial(state: State, rows: Shape, model_folder: Path) -> Tensor:
    datatype = wire_type(state.data_type)
    if not state.initial_state:
        return Tensor.zeros(datatype, (*rows, *map(abs, state.dims)))
    initial = state.initial_state[0]
    if initial.data_file:
        return _read_tensor(model_folder / "initial_state" / initial.data_file, datatype, (*rows, *initial.dims))
    return Tensor.zeros(datatype, (*rows, *initial.dims))


def _read_tensor(path: Path, datatype: str, shape: Shape) -> Tensor:
    """Reads a tensor from the start of a file of raw bytes."""
    data, count = path.read_bytes(), math.prod(shape)
    try:
        if datatype != "BYTES":
            return Tensor.from_array(np.frombuffer(data, DTYPES[datatype], count).reshape(shape))
        if len(strings := list(itertools.islice(unpack_strings(data), count))) == count:
            return Tensor(datatype, shape, pack_strings(strings))
    except ValueError:
        pass
    raise ConfigError(f"{path} is too short for {datatype}{show_shape(shape)}; write the tensor's raw bytes")


def _warmup_tensor(tensor: Warmup.Input, rows: Shape, model_folder: Path) -> Tensor:
    datatype, shape = wire_type(tensor.data_type), (*rows, *tensor.dims)
    if tensor.input_data_file:
        return _read_tensor(model_folder / "warmup" / tensor.input_data_file, datatype, shape)
    if tensor.random_data and datatype != "BYTES":
        # Values below 2 are valid as flags and as token IDs. The seed leaves every instance in the same state.
        return Tensor.from_array(np.random.default_rng(0).uniform(0, 2, shape).astype(DTYPES[datatype]))
    return Tensor.zeros(datatype, shape)
