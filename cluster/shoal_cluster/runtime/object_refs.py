"""Inputs that stay in Ray's object store until an instance needs them.

Ray's public ways to put a reference in a message pin its object until the sending process ends, so a private way
that pins nothing is used. That is safe because the sender holds the reference until its request has ended.
"""

import asyncio
import math
from typing import Any

import msgspec
import numpy as np
import ray

from shoal_cluster.core.errors import InvalidRequest
from shoal_cluster.core.tensors import Shape, Tensor, datatype_of, show_shape, to_tensor
from shoal_cluster.runtime import ray_internals

_FETCH_TIMEOUT_S = 60


async def refer_to(reference: Any, datatype: str, shape: Shape | None) -> Tensor:
    """Returns a tensor that refers to the object. It waits for the object to exist, but does not fetch it."""
    if shape is None:
        datatype, shape = await _describe.remote(reference)
    else:
        await asyncio.to_thread(ray.wait, [reference], fetch_local=False)
    return Tensor(datatype, tuple(shape), b"", msgspec.msgpack.encode(ray_internals.export_object_ref(reference)))


def fetch(name: str, tensor: Tensor) -> Tensor:
    """Returns the tensor with its data. Raises InvalidRequest if the object is gone or has another type or size."""
    binary, owner, status = msgspec.msgpack.decode(tensor.reference or b"")
    try:
        reference = ray_internals.import_object_ref(binary, owner, status)
        value = reference.future().result(_FETCH_TIMEOUT_S)
    except Exception as error:
        raise InvalidRequest(f"the object of input {name!r} cannot be fetched: {error}") from None
    found = to_tensor(name, value)
    if found.datatype != tensor.datatype or math.prod(found.shape) != math.prod(tensor.shape):
        raise InvalidRequest(
            f"the object of input {name!r} is {found.datatype}{show_shape(found.shape)}, "
            f"not {tensor.datatype}{show_shape(tensor.shape)}; correct its dims or its type"
        )
    return found.with_shape(tensor.shape)


@ray.remote(num_cpus=0)
def _describe(value: Any) -> tuple[str, Shape]:
    array = np.asarray(value)
    return datatype_of(array.dtype), array.shape
