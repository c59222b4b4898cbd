"""Completes a config from what a model's own file says of its tensors."""

from collections.abc import Mapping
from typing import NamedTuple

from shoal_cluster.config.spec import config_type
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.tensors import DTYPES, Shape
from shoal_protos.model_config_pb2 import Input, ModelConfig, Output


class FileTensor(NamedTuple):
    datatype: str
    """It may be one that KServe lacks."""
    shape: Shape


FileTensors = Mapping[str, FileTensor]


def can_batch(inputs: FileTensors, outputs: FileTensors) -> bool:
    return all(tensor.shape[:1] == (-1,) for tensor in (*inputs.values(), *outputs.values()))


def complete_config(
    config: ModelConfig, inputs: FileTensors, outputs: FileTensors, default_max_batch_size: int
) -> None:
    if config.input and config.output:
        return
    listed: list[Input | Output] = [*config.input, *config.output]
    known = {**inputs, **outputs}
    spelled_whole = any(t.name in known and len(t.dims) == len(known[t.name].shape) for t in listed)
    if config.max_batch_size and not can_batch(inputs, outputs):
        raise ConfigError("the first dimension of some tensor is fixed; set max_batch_size to 0")
    if can_batch(inputs, outputs) and not spelled_whole:
        config.max_batch_size = config.max_batch_size or default_max_batch_size
    if config.max_batch_size > 1 and not config.WhichOneof("scheduling_choice"):
        config.dynamic_batching.SetInParent()
    hidden = server_made(config)
    for tensors, described in ((config.input, inputs), (config.output, outputs)):
        if not tensors:
            for name in described:
                if name not in hidden:
                    tensors.add(name=name)
        for tensor in tensors:
            if tensor.name in described:
                _describe(tensor, described[tensor.name], config.max_batch_size > 0)


def server_made(config: ModelConfig) -> set[str]:
    """The tensors that clients do not see."""
    batching = config.sequence_batching
    states = {name for state in batching.state for name in (state.input_name, state.output_name)}
    made = {name for entry in config.batch_input for name in entry.target_name}
    return states | made | {control.name for control in batching.control_input}


def _describe(tensor: Input | Output, described: FileTensor, batches: bool) -> None:
    if described.datatype not in DTYPES:
        raise ConfigError(f"{tensor.name!r} is a {described.datatype}, which KServe cannot carry; export it otherwise")
    tensor.data_type = tensor.data_type or config_type(described.datatype)
    if not tensor.dims:
        dims = described.shape[batches:]
        tensor.dims.extend(dims or [1])
        if batches and not dims:
            tensor.reshape.SetInParent()
