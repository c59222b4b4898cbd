"""Joins a batch of requests into one array for each input, and splits each output among the requests."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from shoal_cluster.config.spec import ModelSpec, wire_type
from shoal_cluster.core.errors import ModelError
from shoal_cluster.core.request import Request
from shoal_cluster.core.tensors import DTYPES, Array, Shape, Tensor, join_array, join_into, show_shape
from shoal_protos.model_config_pb2 import BatchInput


def join(
    spec: ModelSpec, requests: Sequence[Request], allocate: Callable[[int], Array] | None = None
) -> dict[str, Array]:
    rows, arrays = sum(map(spec.rows_in, requests)), {}
    for name, first in requests[0].inputs.items():
        tensors = [request.inputs[name] for request in requests]
        if name in spec.ragged:
            shape: Shape = (sum(math.prod(tensor.shape) for tensor in tensors),)
        else:
            shape = (rows, *first.shape[1:]) if spec.max_batch_size else first.shape
        pieces = [tensor.data for tensor in tensors]
        if allocate and first.datatype != "BYTES":
            arrays[name] = join_into(allocate(sum(map(len, pieces))), first.datatype, shape, pieces)
        elif len(requests) == 1:
            arrays[name] = first.with_shape(shape).take_array()
        else:
            arrays[name] = join_array(first.datatype, shape, pieces)
    for entry in spec.config.batch_input:
        if (source := entry.source_input[0]) in arrays:
            shapes = [request.inputs[source].shape for request in requests]
            values = _batch_input(entry.kind, shapes if spec.max_batch_size else [(1, *shapes[0])])
            arrays |= {name: np.array(values, DTYPES[wire_type(entry.data_type)]) for name in entry.target_name}
    return arrays


def split(spec: ModelSpec, requests: Sequence[Request], name: str, value: object) -> list[Tensor]:
    try:
        whole = Tensor.view_of(array := np.asarray(value))
    except (TypeError, ValueError) as error:
        raise ModelError(f"output {name!r}: {error}") from None
    if source := spec.scattered.get(name):
        shapes = [
            _scattered_shape(spec.outputs[name].model_shape, request.inputs[source].shape) for request in requests
        ]
        if array.size != (wanted := sum(map(math.prod, shapes))):
            raise ModelError(
                f"output {name!r} has {array.size} elements, but scattering it by the shapes of input {source!r} "
                f"takes {wanted}; return one flat array with each request's part in turn"
            )
    elif not spec.max_batch_size:
        return [whole]
    else:
        rows = list(map(spec.rows_in, requests))
        if whole.shape[:1] != (sum(rows),):
            raise ModelError(
                f"output {name!r} has shape {show_shape(whole.shape)} for a batch of {sum(rows)} rows; "
                "return one row for each input row"
            )
        shapes = [(count, *whole.shape[1:]) for count in rows]
    spans = zip(shapes, itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0)), strict=True)
    if whole.datatype == "BYTES":
        return [Tensor.from_array(array.reshape(-1)[start:end].reshape(shape)) for shape, (start, end) in spans]
    data, width = memoryview(whole.data), array.itemsize
    return [Tensor(whole.datatype, shape, data[start * width : end * width]) for shape, (start, end) in spans]


def _batch_input(kind: int, shapes: list[Shape]) -> list[int] | list[Shape]:
    counts = [math.prod(shape) for shape in shapes]
    match kind:
        case BatchInput.BATCH_ELEMENT_COUNT:
            return counts
        case BatchInput.BATCH_ACCUMULATED_ELEMENT_COUNT:
            return list(itertools.accumulate(counts))
        case BatchInput.BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO:
            return list(itertools.accumulate(counts, initial=0))
        case BatchInput.BATCH_MAX_ELEMENT_COUNT_AS_SHAPE:
            return [0] * max(counts)
    items = [shape[1:] for shape in shapes for _ in range(shape[0])]
    return items if kind == BatchInput.BATCH_ITEM_SHAPE else list(itertools.chain.from_iterable(items))


def _scattered_shape(pattern: Shape, source: Shape) -> Shape:
    return tuple(source[axis] if size == -1 else size for axis, size in enumerate(pattern))
