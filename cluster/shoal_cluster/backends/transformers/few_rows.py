"""Speeds up a step of a few requests on the CPU.

For 8 rows, PyTorch's CPU kernels compute `weight @ rows.T` up to twice as fast as `rows @ weight.T`.
"""

from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

_FEW_ROWS = range(3, 65)


def speed_up(model: Any) -> None:
    for layer in model.modules():
        if type(layer) is Conv1D:  # It is a linear layer that stores its weight the other way round.
            layer.weight.data = layer.weight.data.T.contiguous().T
            layer.forward = partial(_linear, layer.weight.T, layer.bias)
        elif type(layer) is torch.nn.Linear:
            layer.forward = partial(_linear, layer.weight, layer.bias)


def _linear(weight: Any, bias: Any, values: Any) -> Any:
    rows = values.reshape(-1, values.shape[-1])
    if len(rows) not in _FEW_ROWS:
        return torch.nn.functional.linear(values, weight, bias)
    result = (weight @ rows.T).T.contiguous()
    return (result if bias is None else result.add_(bias)).view(*values.shape[:-1], -1)
