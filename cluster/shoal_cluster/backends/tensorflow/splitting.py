"""Splits tensors into pieces for a stream, and joins them again."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from shoal_cluster.core.errors import InvalidRequest
from shoal_cluster.core.tensors import GRAPH_DTYPES, Array, Tensor, show_shape

SPLIT_AXIS = "split"
"""The name of the dimension along which the pieces of an output are to be joined."""


def cut(tensor: Tensor, piece_bytes: int) -> tuple[int | None, Iterator[Tensor]]:
    """Returns the axis along which the tensor is split, or None if it fits in one piece, and the pieces.

    The axis is the first one that is long enough, or else the longest.
    """
    if (count := math.ceil(len(tensor.data) / piece_bytes)) <= 1 or not tensor.shape:
        return None, iter([tensor])
    shape, array = tensor.shape, _view(tensor)
    axis = next((axis for axis, size in enumerate(shape) if size >= count), shape.index(max(shape)))
    step = max(shape[axis] * piece_bytes // len(tensor.data), 1)
    spans = ((slice(None),) * axis + (slice(start, start + step),) for start in range(0, shape[axis], step))
    return axis, (Tensor.from_array(array[span], tensor.datatype) for span in spans)


def join(name: str, pieces: Sequence[Tensor], axis: int) -> Tensor:
    """Concatenates the pieces, copying each byte once. Raises InvalidRequest."""
    for piece in pieces:
        require_joinable(name, pieces[0], piece, axis)
    first = pieces[0]
    shape = (*first.shape[:axis], sum(piece.shape[axis] for piece in pieces), *first.shape[axis + 1 :])
    if math.prod(shape[:axis]) == 1 or not any(piece.data for piece in pieces):
        return Tensor(first.datatype, shape, b"".join(piece.data for piece in pieces))
    whole = np.concatenate(list(map(_view, pieces)), axis)
    if first.datatype == "BYTES":
        return Tensor.from_array(whole)
    return Tensor(first.datatype, shape, whole.reshape(-1).view(np.uint8).data)


def require_joinable(name: str, first: Tensor, piece: Tensor, axis: int) -> None:
    if not 0 <= axis < len(piece.shape):
        raise InvalidRequest(f"a piece of {name!r} has shape {show_shape(piece.shape)}, which has no axis {axis}")
    if len({(t.datatype, t.shape[:axis], t.shape[axis + 1 :]) for t in (first, piece)}) > 1:
        raise InvalidRequest(
            f"{name!r} has the pieces {first.datatype}{show_shape(first.shape)} and "
            f"{piece.datatype}{show_shape(piece.shape)}, which may differ only along axis {axis}"
        )


def _view(tensor: Tensor) -> Array:
    if tensor.datatype == "BYTES":
        return tensor.to_array()
    return np.frombuffer(tensor.data, GRAPH_DTYPES[tensor.datatype]).reshape(tensor.shape)


class Joiner:
    """Collects the pieces of each output, and concatenates them."""

    def __init__(self) -> None:
        self._pieces: dict[str, list[Tensor]] = {}
        self._axes: dict[str, int] = {}

    def add(self, alias: str, piece: Tensor, axis: int = 0) -> None:
        self._pieces.setdefault(alias, []).append(piece)
        self._axes[alias] = axis

    def outputs(self) -> dict[str, Tensor]:
        return {
            alias: join(alias, pieces, self._axes[alias]) if len(pieces) > 1 else pieces[0]
            for alias, pieces in self._pieces.items()
        }
