"""Triton's classification extension: an output's best scores, with their indices and labels."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from shoal.protocols.parameters import count
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import InvalidRequest
from shoal_cluster.core.tensors import Tensor, pack_strings

_MAX_CLASSES = 1_000_000


def classes_asked(spec: ModelSpec, name: str, parameters: Mapping[str, Any]) -> int:
    """Returns the number of classes that the client asked for in an output, or 0."""
    top = count("classification", parameters.get("classification", 0))
    if top and name in spec.outputs and (datatype := spec.outputs[name].datatype) in ("BOOL", "BYTES", "FP16", "BF16"):
        raise InvalidRequest(f"output {name!r} is {datatype}, which cannot be classified; ask for it as it is")
    return top


def classify(spec: ModelSpec, name: str, tensor: Tensor, top: int) -> Tensor:
    rows = tensor.shape[:1] if spec.max_batch_size else ()
    classes = math.prod(tensor.shape[len(rows) :])
    if classes > _MAX_CLASSES:
        raise InvalidRequest(f"output {name!r} has {classes} classes; classification takes {_MAX_CLASSES}")
    scores = tensor.to_array().reshape(math.prod(rows), classes)
    is_float = scores.dtype.kind == "f"
    # Inverting the bits reverses integers without overflow. A stable sort puts the lower index first in a tie.
    best = np.argsort(-scores if is_float else ~scores, axis=1, kind="stable")[:, :top]
    labels, entries = spec.labels.get(name, []), []
    for row, indices in zip(scores, best, strict=True):
        for index in indices:
            label = f":{labels[index]}" if index < len(labels) and labels[index] else ""
            entries.append(f"{row[index]:{'f' if is_float else 'd'}}:{index}{label}".encode())
    return Tensor("BYTES", (*rows, best.shape[1]), pack_strings(entries))
