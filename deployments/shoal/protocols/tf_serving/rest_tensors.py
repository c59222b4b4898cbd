"""Converts tensors and examples from and to TensorFlow Serving's JSON."""

import base64
import itertools
import json
import math
from typing import Any

import numpy as np

from shoal_cluster.core.errors import InvalidRequest, Unsupported
from shoal_cluster.core.tensors import DTYPES, MAX_RANK, Array, Tensor, check_string_count, pack_strings, unpack_strings
from shoal_protos.tensorflow_pb2 import Example

_FLOATS = ("FP16", "BF16", "FP32", "FP64")
_SPECIAL = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
_MAX_EMPTY_LISTS = 2**20


def is_base64(value: object) -> bool:
    return type(value) is dict and value.keys() == {"b64"}


def decode(name: str, datatype: str, value: Any) -> Tensor:
    """Builds a tensor whose shape is that of the nested lists."""
    if datatype not in DTYPES:
        raise Unsupported(f"input {name!r} has a type that JSON cannot carry; use gRPC")
    shape: list[int] = []
    values = [value]
    while list in (kinds := set(map(type, values))):
        if kinds != {list} or len(set(map(len, values))) > 1:
            raise InvalidRequest(f"input {name!r} is ragged; give all its lists at one depth the same length")
        if len(shape) == MAX_RANK:
            raise InvalidRequest(f"input {name!r} is nested more than {MAX_RANK} deep")
        shape.append(len(values[0]))
        values = list(itertools.chain.from_iterable(values))
    if datatype == "BYTES":
        check_string_count(name, len(values))
        return Tensor(datatype, tuple(shape), pack_strings(_string(name, item) for item in values))
    allowed = {int, float} if datatype in _FLOATS else {bool} if datatype == "BOOL" else {int}
    if not allowed.issuperset(kinds):
        wrong = json.dumps(next(item for item in values if type(item) not in allowed))[:40]
        raise InvalidRequest(f"input {name!r} is {datatype} but holds {wrong}; send {datatype} values")
    try:
        with np.errstate(over="ignore"):
            array = np.array(values, np.float64 if datatype in _FLOATS else DTYPES[datatype]).astype(DTYPES[datatype])
    except OverflowError:
        raise InvalidRequest(f"input {name!r} holds a value outside the range of {datatype}") from None
    return Tensor(datatype, tuple(shape), array.tobytes())


def encode_rows(name: str, tensor: Tensor) -> list[str]:
    """Returns the JSON of each row, or of the one element of a scalar."""
    items = _elements(name, tensor)
    if not items and math.prod(filter(None, tensor.shape)) > _MAX_EMPTY_LISTS:
        raise InvalidRequest(f"output {name!r} is empty but has too many rows for JSON; use gRPC")
    for axis in range(len(tensor.shape) - 1, 0, -1):
        size = tensor.shape[axis]
        items = [f"[{','.join(items[n * size : (n + 1) * size])}]" for n in range(math.prod(tensor.shape[:axis]))]
    return items


def encode(name: str, tensor: Tensor) -> str:
    rows = encode_rows(name, tensor)
    return f"[{','.join(rows)}]" if tensor.shape else rows[0]


def floats(values: Array) -> list[str]:
    """Formats floats with six digits where that is exact, and otherwise with the full precision of their type."""
    numbers, most = values.astype(np.float64).tolist(), 17 if values.dtype == np.float64 else 9
    texts = [f"{number:.6g}" for number in numbers]
    with np.errstate(over="ignore", invalid="ignore"):
        changed = np.flatnonzero(np.array(texts, np.float64).astype(values.dtype) != values)
    for index in changed.tolist():
        texts[index] = f"{numbers[index]:.{most}g}"
    return [text if "." in text or "e" in text else _SPECIAL.get(text) or f"{text}.0" for text in texts]


def example(features: object) -> bytes:
    """Returns a serialized Example. A number written as 1.0 becomes a float feature, and 1 an integer one."""
    if not isinstance(features, dict):
        raise InvalidRequest("an example, or a context, must be an object from feature names to values")
    message = Example()
    for name, value in features.items():
        values = value if type(value) is list else [value]
        kinds, feature = set(map(type, values)), message.features.feature[_string("a feature", name).decode()]
        if kinds == {float}:
            feature.float_list.value.extend(decode(name, "FP32", values).to_array().tolist())
        elif kinds and kinds <= {int, bool}:
            feature.int64_list.value.extend(decode(name, "INT64", list(map(int, values))).to_array().tolist())
        elif kinds <= {str, dict}:
            feature.bytes_list.value.extend(_string(name, item) for item in values)
        else:
            raise InvalidRequest(
                f"feature {name!r} must be a flat list of floats, of integers or of strings; 1.0 is a float"
            )
        if not values:
            feature.Clear()
    return message.SerializeToString()


def _string(name: str, item: Any) -> bytes:
    try:
        if type(item) is str:
            return item.encode()
        if is_base64(item) and type(item["b64"]) is str:
            return base64.b64decode("".join(item["b64"].split()), validate=True)
    except ValueError as error:
        raise InvalidRequest(f"input {name!r} is neither valid Unicode nor valid base64: {error}") from None
    raise InvalidRequest(f'input {name!r} takes strings, or objects such as {{"b64": "AAE="}}')


def _elements(name: str, tensor: Tensor) -> list[str]:
    if tensor.datatype not in DTYPES:
        raise InvalidRequest(f"output {name!r} is {tensor.datatype}, which JSON cannot carry; use gRPC")
    if tensor.datatype == "BYTES":
        return [_quoted(item, as_base64=name.endswith("_bytes")) for item in unpack_strings(tensor.data)]
    values = np.frombuffer(tensor.data, DTYPES[tensor.datatype])
    return floats(values) if tensor.datatype in _FLOATS else [str(value).lower() for value in values.tolist()]


def _quoted(item: bytes, *, as_base64: bool) -> str:
    """Encodes a string for JSON. Bytes that are not UTF-8 become base64, where TF Serving writes invalid JSON."""
    try:
        if not as_base64:
            return json.dumps(item.decode())
    except UnicodeDecodeError:
        pass
    return json.dumps({"b64": base64.b64encode(item).decode()})
