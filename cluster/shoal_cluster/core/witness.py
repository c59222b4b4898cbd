"""Tells whether a second run gave the same tensor as the first, from a summary of each that is small and quick to make.

Floats round differently in batches of other sizes, so each element may differ by a tolerance that suits its type. A
large tensor is summarised by a sample of its elements and a weighted sum of each of its blocks. The journal stores
summaries, so what they hold must never change.
"""

import functools
import hashlib
import math

import msgspec
import numpy as np

from shoal_cluster.core.tensors import DTYPES, FLOAT_TYPES, Array, Shape, Tensor

_WHOLE_BYTES = 256
_WHOLE_FLOAT_BYTES = 1024
_BLOCKS = 64
_CLIP = 2.0**14  # A masked logit counts as this much, so that it cannot hide the rest of its block.
_GOLDEN = (math.sqrt(5) - 1) / 2
_TOLERANCES = {"BF16": 2**-5, "FP16": 2**-8, "FP32": 1e-3, "FP64": 1e-5}
_LARGEST_TYPICAL = {"BF16": 16, "FP16": 16, "FP32": 1, "FP64": 1}


class Summary(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """What is kept of one tensor."""

    datatype: str
    shape: Shape
    data: bytes
    """All of a small tensor, a sample of a large one's floats, or a digest of anything else."""
    blocks: bytes | None = None
    """For many floats, the weighted sum of each block and then the norm of each, in FP32."""


def summary_of(tensor: Tensor) -> Summary:
    is_float = tensor.datatype in FLOAT_TYPES
    if len(tensor.data) <= (_WHOLE_FLOAT_BYTES if is_float else _WHOLE_BYTES):
        return Summary(tensor.datatype, tensor.shape, bytes(tensor.data))
    if not is_float:
        return Summary(tensor.datatype, tensor.shape, hashlib.sha256(tensor.data).digest())
    values = np.frombuffer(tensor.data, DTYPES[tensor.datatype])
    sample, weights = _layout(len(values))
    blocks = np.zeros((_BLOCKS, len(weights)), np.float32)
    _clip_into(blocks.reshape(-1)[: len(values)], values)
    sums, squares = blocks @ weights, np.einsum("ij,ij->i", blocks, blocks)
    if math.isnan(squares.sum()):
        blocks[np.isnan(blocks)] = -2 * _CLIP
        sums, squares = blocks @ weights, np.einsum("ij,ij->i", blocks, blocks)
    return Summary(tensor.datatype, tensor.shape, values[sample].tobytes(), sums.tobytes() + np.sqrt(squares).tobytes())


def are_alike(first: Summary, second: Summary) -> bool:
    if first == second:
        return True
    datatype = first.datatype
    if datatype not in FLOAT_TYPES or (datatype, first.shape) != (second.datatype, second.shape):
        return False
    expected, found = (np.frombuffer(each.data, DTYPES[datatype]).astype(np.float64) for each in (first, second))
    tolerance = _TOLERANCES[datatype]
    # An element near zero may be a difference of typical ones, and so has their rounding error.
    sizes = np.sort(np.abs(expected[np.isfinite(expected) & (expected != 0)]))
    typical = min(sizes[(len(sizes) - 1) // 2], _LARGEST_TYPICAL[datatype]) if len(sizes) else 0
    if not np.allclose(found, expected, tolerance, tolerance * typical, equal_nan=True):
        return False
    if not (first.blocks and second.blocks):
        return True
    before, after = (np.frombuffer(blocks, np.float32).reshape(2, _BLOCKS) for blocks in (first.blocks, second.blocks))
    return bool(np.all(np.abs(after - before) <= 2 * tolerance * (before[1] + typical)))


@functools.lru_cache(64)
def _layout(count: int) -> tuple[Array, Array]:
    """Returns the positions to sample and the weights within a block. The golden ratio keeps both from any stride."""
    sample = (np.arange(_BLOCKS) * _GOLDEN % 1 * count).astype(np.intp)
    turns = np.arange(-(-count // _BLOCKS)) * _GOLDEN % 1
    return sample, np.where(turns < 0.5, turns - 1, turns).astype(np.float32)


def _clip_into(target: Array, values: Array) -> None:
    if values.dtype == np.float16:  # numpy converts these far more slowly than it looks them up.
        _clipped_halves().take(values.view(np.uint16), out=target, mode="wrap")
    else:
        np.clip(values if values.itemsize > 2 else values.astype(np.float32), -_CLIP, _CLIP, out=target)


@functools.cache
def _clipped_halves() -> Array:
    halves: Array = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32).clip(-_CLIP, _CLIP)
    return halves
