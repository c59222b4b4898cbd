"""Converts between tensors and lists of Python values. Nothing is ever cast silently."""

import functools
import itertools
import json
import math
import struct
from collections.abc import Sequence
from typing import Any

import msgspec

from shoal_cluster.core.errors import InvalidRequest
from shoal_cluster.core.tensors import (
    DTYPES,
    MAX_RANK,
    Shape,
    Tensor,
    check_string_count,
    element_count,
    pack_strings,
    show_shape,
    unpack_strings,
)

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
_N = ord("n")  # Among numbers and booleans, only null has it. Searching for a number is the quickest.
_JSON_TYPES: dict[str, set[type]] = {datatype: {int} for datatype in _FORMATS}
_JSON_TYPES.update(BOOL={bool}, FP32={float, int}, FP64={float, int}, BYTES={str})


def no_list_form(name: str, datatype: str) -> InvalidRequest:
    if datatype not in DTYPES:
        return InvalidRequest(f"input {name!r} has datatype {datatype[:40]!r}; use one of {', '.join(DTYPES)}")
    return InvalidRequest(f"input {name!r} is {datatype}, which has no list form; send it as binary data")


@functools.lru_cache(256)
def _packer(datatype: str, count: int) -> struct.Struct:
    return struct.Struct(f"<{count}{_FORMATS[datatype]}")


def from_json(name: str, datatype: str, shape: Shape, values: list[Any]) -> Tensor:
    if (allowed := _JSON_TYPES.get(datatype)) is None:
        raise no_list_form(name, datatype)
    while not allowed.issuperset(map(type, values)):
        if set(map(type, values)) != {list}:
            wrong = json.dumps(next(value for value in values if type(value) not in allowed))[:40]
            raise InvalidRequest(f"input {name!r} is {datatype} but its data holds {wrong}; send {datatype} values")
        values = list(itertools.chain.from_iterable(values))
    if datatype == "BYTES":
        try:
            values = [value.encode() for value in values]
        except UnicodeEncodeError:
            raise InvalidRequest(f"input {name!r} is not valid Unicode; send it as binary data") from None
    return from_values(name, datatype, shape, values)


def from_values(name: str, datatype: str, shape: Shape, values: Sequence[Any]) -> Tensor:
    if len(shape) > MAX_RANK or len(values) != (count := math.prod(shape)):
        count = element_count(name, shape)
        raise InvalidRequest(
            f"input {name!r} has shape {show_shape(shape)} but {len(values)} values; send exactly {count}"
        )
    if datatype == "BYTES":
        check_string_count(name, count)
        return Tensor(datatype, shape, pack_strings(values))
    try:
        return Tensor(datatype, shape, _packer(datatype, count).pack(*values))
    except (struct.error, OverflowError) as error:
        raise InvalidRequest(f"input {name!r} holds a value outside the range of {datatype}: {error}") from None


def require_json_form(name: str, datatype: str) -> None:
    if datatype not in _JSON_TYPES:
        raise InvalidRequest(f"output {name!r} is {datatype}, which JSON lacks; ask for it with binary_data")


def to_json(name: str, tensor: Tensor) -> msgspec.Raw:
    if tensor.datatype == "BYTES":
        try:
            return msgspec.Raw(msgspec.json.encode([item.decode() for item in unpack_strings(tensor.data)]))
        except UnicodeDecodeError:
            raise InvalidRequest(f"output {name!r} is not UTF-8 text; ask for it with binary_data") from None
    require_json_form(name, tensor.datatype)
    values = _packer(tensor.datatype, math.prod(tensor.shape)).unpack(tensor.data)
    encoded = msgspec.json.encode(values)
    # The fast encoder writes null where Triton writes NaN or Infinity.
    return msgspec.Raw(json.dumps(values) if _N in encoded else encoded)
