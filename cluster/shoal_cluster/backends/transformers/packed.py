"""Speeds up an encoder that stays on PyTorch, by keeping its weights in the order in which oneDNN's kernels read them.

PyTorch's own kernels reorder a weight in every call, which a batch of one or two rows cannot spread.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

_MAX_BYTES = 2**30  # The packed weights are a second copy.
_TYPICAL_TOKENS = 256
_TOLERANCE = 1e-4
_log = logging.getLogger(__name__)


def pack_weights(model: Any, probe: Callable[[], Any]) -> None:
    """Leaves the model as it was unless `probe` gives the same numbers afterwards."""
    layers = [layer for layer in model.modules() if type(layer) is torch.nn.Linear]
    if model.device.type != "cpu" or sum(layer.weight.nbytes for layer in layers) > _MAX_BYTES:
        return
    expected = probe()
    try:
        for layer in layers:
            weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.data, _TYPICAL_TOKENS)
            layer.forward = partial(_linear, weight, layer.bias)
        np.testing.assert_allclose(probe(), expected, _TOLERANCE, _TOLERANCE * np.abs(expected).max())
    except (AssertionError, AttributeError, RuntimeError) as error:
        _log.warning("the model runs on PyTorch's slower kernels, as a trial of oneDNN's failed: %.200r", error)
        for layer in layers:
            vars(layer).pop("forward", None)


def _linear(weight: Any, bias: Any, values: Any) -> Any:
    return torch.ops.mkldnn._linear_pointwise(values.contiguous(), weight, bias, "none", [], "")
