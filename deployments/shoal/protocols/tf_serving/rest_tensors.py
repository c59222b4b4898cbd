"""Converts tensors and examples from and to TensorFlow Serving's JSON."""

import base64
import itertools
import json
import math
from typing import Any

import msgspec
import numpy as np

from shoal_cluster.core.errors import InvalidRequest, Unsupported
from shoal_cluster.core.tensors import DTYPES, MAX_RANK, Array, Tensor, check_string_count, pack_strings, unpack_strings
from shoal_protos.tensorflow_pb2 import Example

_FLOATS = ("FP16", "BF16", "FP32", "FP64")
_CACHED_ELEMENTS = 8192
_MAX_EXACT_EXPONENT = 14  # Beyond it, nine digits need a power of ten that a double cannot hold exactly.
_POWERS = np.array(
    [
        [float(10 ** max(sign * (digits - 1 - exponent), 0)) for digits in (6, 9) for sign in (1, -1)]
        for exponent in (*range(_MAX_EXACT_EXPONENT + 1), *range(-_MAX_EXACT_EXPONENT, 0))
    ]
)
"""For each decimal exponent, what to multiply and divide by so that six digits, or nine, are before the point."""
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
        values = values[0] if len(values) == 1 else list(itertools.chain.from_iterable(values))
    if datatype == "BYTES":
        check_string_count(name, len(values))
        return Tensor(datatype, tuple(shape), pack_strings(_string(name, item) for item in values))
    allowed = {int, float} if datatype in _FLOATS else {bool} if datatype == "BOOL" else {int}
    if not allowed.issuperset(kinds):
        wrong = json.dumps(next(item for item in values if type(item) not in allowed))[:40]
        raise InvalidRequest(f"input {name!r} is {datatype} but holds {wrong}; send {datatype} values")
    try:
        with np.errstate(over="ignore"):
            wide = np.fromiter(values, np.float64 if datatype in _FLOATS else DTYPES[datatype], len(values))
            array = wide.astype(DTYPES[datatype], copy=False)
    except OverflowError:
        raise InvalidRequest(f"input {name!r} holds a value outside the range of {datatype}") from None
    return Tensor(datatype, tuple(shape), array.tobytes())


def encode(name: str, tensor: Tensor) -> Any:
    """Returns a tensor as nested lists for `dump`."""
    if tensor.datatype not in DTYPES:
        raise InvalidRequest(f"output {name!r} is {tensor.datatype}, which JSON cannot carry; use gRPC")
    if not tensor.data and math.prod(filter(None, tensor.shape)) > _MAX_EMPTY_LISTS:
        raise InvalidRequest(f"output {name!r} is empty but has too many rows for JSON; use gRPC")
    if tensor.datatype == "BYTES":
        as_base64 = name.endswith("_bytes")
        values = np.fromiter((_text(item, as_base64) for item in unpack_strings(tensor.data)), np.object_)
    else:
        values = np.frombuffer(tensor.data, DTYPES[tensor.datatype])
    return (shortened(values) if tensor.datatype in _FLOATS else values).reshape(tensor.shape).tolist()


def dump(value: object) -> bytes:
    encoded = msgspec.json.encode(value)
    # The fast encoder writes null where TensorFlow Serving writes NaN or Infinity.
    return json.dumps(value, separators=(",", ":")).encode() if b"null" in encoded else encoded


def shortened(values: Array) -> Array:
    """Rounds narrow floats to six digits where that loses nothing, and otherwise to nine, as TF Serving prints them."""
    if values.dtype == np.float64:
        return values
    result = np.empty(len(values))
    with np.errstate(all="ignore"):
        for start in range(0, len(values), _CACHED_ELEMENTS):
            narrow = values[start : start + _CACHED_ELEMENTS]
            wide = narrow.astype(np.float64)
            exponents = np.floor(np.log10(np.abs(wide)))
            usual = np.abs(exponents) <= _MAX_EXACT_EXPONENT
            scale = _POWERS[np.where(usual, exponents, 0).astype(np.intp)]
            six = np.rint(wide * scale[:, 0] / scale[:, 1]) * scale[:, 1] / scale[:, 0]
            nine = np.rint(wide * scale[:, 2] / scale[:, 3]) * scale[:, 3] / scale[:, 2]
            rounded = np.where(six.astype(narrow.dtype) == narrow, six, nine)
            for index in np.flatnonzero(~usual & np.isfinite(exponents)):
                short = float(f"{wide[index]:.6g}")
                rounded[index] = short if narrow.dtype.type(short) == narrow[index] else float(f"{wide[index]:.9g}")
            result[start : start + _CACHED_ELEMENTS] = rounded
    return result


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


def _text(item: bytes, as_base64: bool) -> object:
    """Bytes that are not UTF-8 become base64, where TF Serving writes invalid JSON."""
    try:
        if not as_base64:
            return item.decode()
    except UnicodeDecodeError:
        pass
    return {"b64": base64.b64encode(item).decode()}
