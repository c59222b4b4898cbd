"""Tensors from and to lists of Python values. Nothing is ever cast silently."""

import itertools
import json
import struct
from collections.abc import Sequence
from typing import Any

import msgspec

from shoal_cluster.admission import element_count
from shoal_cluster.errors import InvalidRequest
from shoal_cluster.tensors import DTYPES, Shape, Tensor, pack_strings, show_shape, unpack_strings

_FORMATS = {
    "BOOL": "?",
    "UINT8": "B",
    "UINT16": "H",
    "UINT32": "I",
    "UINT64": "Q",
    "INT8": "b",
    "INT16": "h",
    "INT32": "i",
    "INT64": "q",
    "FP32": "f",
    "FP64": "d",
}
_JSON_TYPES: dict[str, set[type]] = {"BOOL": {bool}, "FP32": {float, int}, "FP64": {float, int}, "BYTES": {str}}
_INTEGERS: set[type] = {int}


def check_datatype(name: str, datatype: str) -> None:
    if datatype not in DTYPES:
        raise InvalidRequest(f"input {name!r} has datatype {datatype[:40]!r}; use one of {', '.join(DTYPES)}")
    if datatype not in _FORMATS and datatype != "BYTES":
        raise InvalidRequest(f"input {name!r} is {datatype}, which has no list form; send it as binary data")


def from_json(name: str, datatype: str, shape: Shape, values: list[Any]) -> Tensor:
    check_datatype(name, datatype)
    while (types := set(map(type, values))) == {list}:
        values = list(itertools.chain.from_iterable(values))
    allowed = _JSON_TYPES.get(datatype, _INTEGERS)
    if not types <= allowed:
        stranger = json.dumps(next(value for value in values if type(value) not in allowed))[:40]
        raise InvalidRequest(f"input {name!r} is {datatype} but its data holds {stranger}; send {datatype} values")
    if datatype == "BYTES":
        try:
            values = [value.encode() for value in values]
        except UnicodeEncodeError:
            raise InvalidRequest(f"input {name!r} is not valid Unicode; send it as binary data") from None
    return from_values(name, datatype, shape, values)


def from_values(name: str, datatype: str, shape: Shape, values: Sequence[Any]) -> Tensor:
    if len(values) != (count := element_count(name, shape)):
        raise InvalidRequest(
            f"input {name!r} has shape {show_shape(shape)} but {len(values)} values; send exactly {count}"
        )
    if datatype == "BYTES":
        return Tensor(datatype, shape, pack_strings(values))
    try:
        return Tensor(datatype, shape, struct.pack(f"<{count}{_FORMATS[datatype]}", *values))
    except (struct.error, OverflowError) as error:
        raise InvalidRequest(f"input {name!r} holds a value outside the range of {datatype}: {error}") from None


def to_json(name: str, tensor: Tensor) -> msgspec.Raw:
    if tensor.datatype == "BYTES":
        try:
            return msgspec.Raw(msgspec.json.encode([item.decode() for item in unpack_strings(tensor.data)]))
        except UnicodeDecodeError:
            raise InvalidRequest(f"output {name!r} is not UTF-8 text; ask for it with binary_data") from None
    if tensor.datatype not in _FORMATS:
        raise InvalidRequest(f"output {name!r} is {tensor.datatype}, which JSON lacks; ask for it with binary_data")
    code = _FORMATS[tensor.datatype]
    values = struct.unpack(f"<{len(tensor.data) // struct.calcsize(code)}{code}", tensor.data)
    encoded = msgspec.json.encode(values)
    # The fast encoder writes null where Triton writes NaN or Infinity.
    return msgspec.Raw(json.dumps(values) if b"null" in encoded else encoded)
