"""Fills in what a client may leave out of a request to a generating model."""

import hashlib
import math
import secrets

import numpy as np

from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.request import Request
from shoal_cluster.core.tensors import DTYPES, Tensor


def complete(spec: ModelSpec, request: Request) -> None:
    """Adds a seed, with which a second run repeats the first, and makes a lone iterative request a sequence."""
    number = _number_for(request)
    if (name := spec.seed_input) and name not in request.inputs:
        wanted = spec.inputs[name]
        shape = tuple(map(abs, wanted.shape))
        if spec.max_batch_size:
            shape = (min(max(spec.rows_in(request), 1), spec.max_batch_size), *shape[1:])
        seeds = (number % 2**30 + np.arange(math.prod(shape))).astype(DTYPES[wanted.datatype])
        request.inputs[name] = Tensor.from_array(seeds.reshape(shape))
        if not request.request_id:
            request.incidental += (name,)
    if spec.iterative and not request.sequence_id:
        request.sequence_id = str(number) if spec.sequence_id_type is str else number
        request.start = request.end = True


def _number_for(request: Request) -> int:
    """A repeat under the same key must be the same request, in every release."""
    if not request.request_id:
        return secrets.randbits(63) or 1
    return int.from_bytes(hashlib.sha256(repr((request.request_id, request.sequence_id)).encode()).digest()[:8]) >> 1
