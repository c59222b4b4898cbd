"""Turns an array, a buffer or an ObjectRef into a tensor, without copying it where that is possible."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal.client.connection import Connection
from shoal_cluster.core.errors import InvalidRequest
from shoal_cluster.core.tensors import DTYPES, Tensor, datatype_of, is_untyped, show_shape, to_tensor


@dataclass(frozen=True)
class Input:
    """One input of a request, in the form in which the caller gave it."""

    name: str
    data: Any
    dims: Sequence[int] | None

    async def to_tensor(self, connection: Connection, model: str, version: str) -> Tensor:
        data, shape = self.data, None if self.dims is None else tuple(map(int, self.dims))
        is_reference = (ray := sys.modules.get("ray")) and isinstance(data, ray.ObjectRef)
        is_raw = isinstance(data, bytes | bytearray) or (isinstance(data, memoryview) and data.format == "B")
        if is_untyped(data):
            datatypes = await connection.datatypes(model, version)
            return self._with_dims(to_tensor(self.name, data, datatypes.get(self.name, "")))
        if not is_reference and not is_raw:
            return self._with_dims(self._from_array())
        if shape is None and is_raw:
            raise InvalidRequest(f"input {self.name!r} is a plain buffer, which has no shape; give its dims")
        # A buffer or an ObjectRef has no datatype of its own, so the model's is assumed.
        datatype = "" if shape is None else (await connection.datatypes(model, version)).get(self.name, "UINT8")
        if is_reference:
            return await connection.refer_to(data, datatype, shape)
        return Tensor(datatype, shape or (), memoryview(data).cast("B") if len(data) else b"")

    def _from_array(self) -> Tensor:
        try:
            foreign = hasattr(self.data, "__dlpack__") and not isinstance(self.data, np.ndarray)
            array = np.from_dlpack(self.data) if foreign else np.asarray(self.data)
            datatype = datatype_of(array.dtype)
        except (TypeError, ValueError, BufferError, RuntimeError) as error:
            raise InvalidRequest(f"input {self.name!r} must be an array in host memory: {error}") from None
        if datatype == "BYTES" or not array.size or not array.flags.c_contiguous:
            return to_tensor(self.name, array)
        return Tensor(datatype, array.shape, array.reshape(-1).view(DTYPES["UINT8"]).data)

    def _with_dims(self, tensor: Tensor) -> Tensor:
        if self.dims is None:
            return tensor
        if math.prod(self.dims) != (size := math.prod(tensor.shape)):
            raise InvalidRequest(
                f"input {self.name!r} has {size} elements, which dims {show_shape(self.dims)} do not hold"
            )
        return tensor.with_shape(tuple(map(int, self.dims)))
