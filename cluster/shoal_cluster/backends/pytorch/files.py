"""PyTorch's two kinds of model file, each as a function from named tensors to named tensors."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree

from shoal_cluster.backends.base import OwnState
from shoal_cluster.backends.completion import TensorMetadata
from shoal_cluster.backends.device import Tensors
from shoal_cluster.backends.pytorch import own_state
from shoal_cluster.backends.pytorch.signature import arguments_for, positions_of
from shoal_cluster.core.errors import ModelError

_DATATYPES = {"float16": "FP16", "float32": "FP32", "float64": "FP64", "bfloat16": "BF16"}


class TorchScript:
    """A model saved by `torch.jit.save`. The file does not describe its tensors, so it needs a config."""

    def __init__(self, path: Path, device: Any) -> None:
        self._module = torch.jit.load(path, map_location=device).eval()
        self._parameters = self._module.forward.schema.arguments[1:]

    def find_own_state(self) -> OwnState:
        return own_state.of_torchscript(self._module)

    def bind(self, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self._takes_dict = [str(parameter.type) for parameter in self._parameters] == ["Dict[str, Tensor]"]
        required = sum(not parameter.has_default_value() for parameter in self._parameters)
        names = [parameter.name for parameter in self._parameters]
        self._arguments = {} if self._takes_dict else arguments_for(inputs, names, required)
        self._positions = positions_of(outputs)

    def __call__(self, inputs: Tensors) -> Tensors:
        if self._takes_dict:
            return _named(self._module(inputs), self._positions)
        values = {
            self._arguments[name]: value if torch.is_tensor(value) else [item.decode() for item in value.flat]
            for name, value in inputs.items()
        }
        return _named(self._module(**values), self._positions)


class Exported:
    """A model saved by `torch.export.save`. Its outputs are named by their keys, or else output__0 and so on."""

    def __init__(self, path: Path, device: Any) -> None:
        program = move_to_device_pass(torch.export.load(path), device)
        signature, nodes = program.graph_signature, {node.name: node for node in program.graph.nodes}
        self._program = program
        self._module, self._structure = program.module(), program.call_spec.in_spec
        # The export fixes each argument that is not a tensor, and the signature lists its value instead of a name.
        self._fixed = {n: value for n, value in enumerate(signature.user_inputs) if value not in nodes}
        self.inputs = {name: _describe(nodes[name]) for name in signature.user_inputs if name in nodes}
        returned = program.call_spec.out_spec
        is_keyed = returned.type in (dict, OrderedDict) and len(returned.context) == returned.num_leaves
        keys = returned.context if is_keyed else [f"output__{n}" for n in range(returned.num_leaves)]
        self.outputs = {key: _describe(nodes[name]) for key, name in zip(keys, signature.user_outputs, strict=True)}
        tensors = [nodes[name].meta["val"] for name in (*self.inputs, *signature.user_outputs)]
        self.has_one_symbol = len({str(tensor.shape[:1]) for tensor in tensors}) == 1
        """Whether one symbol stands for the first size of every tensor."""

    def find_own_state(self) -> OwnState:
        return own_state.of_exported(self._program)

    def bind(self, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        arguments = arguments_for(inputs, list(self.inputs), len(self.inputs))
        self._order = sorted(inputs, key=lambda name: list(self.inputs).index(arguments[name]))
        self._positions = positions_of(outputs)

    def __call__(self, inputs: Tensors) -> Tensors:
        leaves = [inputs[name] for name in self._order]
        for position, value in self._fixed.items():
            leaves.insert(position, value)
        arguments, keywords = pytree.tree_unflatten(leaves, self._structure)
        returned = pytree.tree_leaves(self._module(*arguments, **keywords))
        by_name = dict(zip(self.outputs, returned, strict=True))
        return _named(by_name if by_name.keys() >= self._positions.keys() else returned, self._positions)


def _named(returned: Any, positions: Mapping[str, int]) -> Tensors:
    if isinstance(returned, dict) and returned.keys() >= positions.keys():
        return {name: returned[name] for name in positions}
    if isinstance(returned, dict):
        raise ModelError(f"forward returned the keys {list(returned)}; name the config's outputs after them")
    is_one = torch.is_tensor(returned) or (isinstance(returned, list) and all(isinstance(i, str) for i in returned))
    values = [returned] if is_one else returned
    if not isinstance(values, list | tuple) or len(values) <= max(positions.values(), default=-1):
        raise ModelError(f"forward did not return a tensor for each of the outputs {list(positions)}")
    return {name: values[at] if torch.is_tensor(values[at]) else np.array(values[at]) for name, at in positions.items()}


def _describe(node: Any) -> TensorMetadata:
    example = node.meta["val"]
    dtype = str(example.dtype).removeprefix("torch.")
    return TensorMetadata(
        _DATATYPES.get(dtype, dtype.upper()), tuple(s if type(s) is int else -1 for s in example.shape)
    )
