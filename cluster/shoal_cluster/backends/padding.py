"""Pads inputs so that requests of different lengths can share a batch on a model without ragged inputs."""

from collections.abc import Sequence

import msgspec
import numpy as np

from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.request import Request, Response
from shoal_cluster.core.tensors import Tensor


def pad(spec: ModelSpec, requests: Sequence[Request]) -> Sequence[Request]:
    """Returns copies padded to the longest request of the batch, which is cheaper than the bucket's full length."""
    padded = [msgspec.structs.replace(request, inputs=dict(request.inputs)) for request in requests]
    for name, value in spec.options.pad_inputs.items():
        if name in padded[0].inputs:
            axis = spec.inputs[name].length_axis
            longest = max(request.inputs[name].shape[axis] for request in padded)
            for request in padded:
                if (tensor := request.inputs[name]).shape[axis] < longest:
                    array = tensor.to_array()
                    filling = (*array.shape[:axis], longest - array.shape[axis], *array.shape[axis + 1 :])
                    request.inputs[name] = Tensor.from_array(
                        np.concatenate([array, np.full(filling, value, array.dtype)], axis)
                    )
    return padded


def trim(spec: ModelSpec, original: Request, response: Response) -> None:
    """Trims outputs to the original length of the first padded input."""
    present = (name for name in spec.options.pad_inputs if name in original.inputs)
    if (source := next(present, None)) is None:
        return
    length = original.inputs[source].shape[spec.inputs[source].length_axis]
    for name in spec.options.trim_outputs:
        axis, tensor = spec.outputs[name].length_axis, response.outputs.get(name)
        if tensor and len(tensor.shape) > axis and tensor.shape[axis] > length:
            response.outputs[name] = Tensor.from_array(tensor.to_array()[(slice(None),) * axis + (slice(length),)])
