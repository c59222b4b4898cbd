"""Converts between Shoal's tensors and TensorProto, accepting each encoding that TensorFlow reads."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

import numpy as np

from shoal_cluster.core.errors import InvalidRequest
from shoal_cluster.core.tensors import (
    DTYPES,
    GRAPH_DTYPES,
    Buffer,
    Shape,
    Tensor,
    check_booleans,
    check_string_count,
    element_count,
    pack_strings,
    show_shape,
    unpack_strings,
)
from shoal_protos import tensorflow_pb2 as pb

_TYPES = {
    pb.DT_FLOAT: ("FP32", "float_val"),
    pb.DT_DOUBLE: ("FP64", "double_val"),
    pb.DT_INT32: ("INT32", "int_val"),
    pb.DT_UINT8: ("UINT8", "int_val"),
    pb.DT_INT16: ("INT16", "int_val"),
    pb.DT_INT8: ("INT8", "int_val"),
    pb.DT_STRING: ("BYTES", "string_val"),
    pb.DT_COMPLEX64: ("COMPLEX64", "scomplex_val"),
    pb.DT_INT64: ("INT64", "int64_val"),
    pb.DT_BOOL: ("BOOL", "bool_val"),
    pb.DT_BFLOAT16: ("BF16", "half_val"),
    pb.DT_UINT16: ("UINT16", "int_val"),
    pb.DT_COMPLEX128: ("COMPLEX128", "dcomplex_val"),
    pb.DT_HALF: ("FP16", "half_val"),
    pb.DT_UINT32: ("UINT32", "uint32_val"),
    pb.DT_UINT64: ("UINT64", "uint64_val"),
}
NUMBERS = {datatype: number for number, (datatype, _) in _TYPES.items()}
_ELEMENTS = {"half_val": DTYPES["UINT16"], "scomplex_val": DTYPES["FP32"], "dcomplex_val": DTYPES["FP64"]}
"""The dtype of a field's values, for the fields whose values are not the tensor's own elements."""
_PACKED = pb.PackedValues.DESCRIPTOR.fields_by_name
_Views: TypeAlias = Mapping[bytes, Buffer]
_NO_VIEWS: _Views = {}
_REFERENCE = 100
_MAX_VARINT_BYTES = 5


def datatype_of(info: pb.TensorInfo) -> str:
    """Returns Shoal's name for a tensor's dtype, or an empty string if Shoal does not support it.

    Old models declare reference dtypes, whose numbers are 100 higher than those of the plain ones.
    """
    return next((datatype for datatype, number in NUMBERS.items() if number == info.dtype % _REFERENCE), "")


def shape_of(described: pb.TensorInfo | pb.TensorProto) -> Shape:
    return tuple([dim.size for dim in described.tensor_shape.dim])


def shape_proto(shape: Shape) -> pb.TensorShape:
    return pb.TensorShape(dim=[{"size": size} for size in shape])


def decode_all(
    protos: Iterable[tuple[str, pb.TensorProto]], max_bytes: int, views: _Views = _NO_VIEWS
) -> Iterator[Tensor]:
    """Decodes several tensors, which share the limit of `max_bytes`."""
    for name, proto in protos:
        yield (tensor := decode(name, proto, max_bytes, views))
        max_bytes -= len(tensor.data)


def decode(name: str, proto: pb.TensorProto, max_bytes: int, views: _Views = _NO_VIEWS) -> Tensor:
    """Decodes one tensor. If its `tensor_content` is a placeholder, `views` has the data."""
    if proto.dtype not in _TYPES:
        raise InvalidRequest(f"input {name!r} has TensorFlow dtype {proto.dtype}; use one of {', '.join(NUMBERS)}")
    datatype, field = _TYPES[proto.dtype]
    count = element_count(name, shape := shape_of(proto))
    if datatype == "BYTES":
        check_string_count(name, count)
    if content := proto.tensor_content:
        return Tensor(
            datatype, shape, _from_content(name, datatype, views.get(content, content) if views else content, count)
        )

    if datatype == "BYTES":
        strings = proto.string_val[:count] or [b""]
        data, given, width = pack_strings(strings), len(strings), len(pack_strings(strings[-1:]))
    else:
        # Narrow integers wrap, as in TensorFlow, whose Java clients send 255 as the byte -1.
        width, elements = GRAPH_DTYPES[datatype].itemsize, _ELEMENTS.get(field, GRAPH_DTYPES[datatype])
        values = getattr(proto, field)[: count * width // elements.itemsize]
        data = np.array(values, np.int32 if field in ("int_val", "half_val") else elements).astype(elements).tobytes()
        if len(data) % width:
            raise InvalidRequest(f"input {name!r} is complex; send a real and an imaginary part for each element")
        data, given = data or bytes(width), len(data) // width or 1
    # The last value is repeated to fill the shape, so a tiny message can describe a huge tensor.
    if count > given and (count - given) * width > max_bytes:
        raise InvalidRequest(f"input {name!r} of shape {show_shape(shape)} is larger than --grpc-max-input-size")
    return Tensor(datatype, shape, data + data[-width:] * (count - given) if count else b"")


def encode(tensor: Tensor, *, typed: bool = False) -> pb.TensorProto:
    """Encodes a tensor as raw bytes or, if `typed`, in the field for its dtype, which many clients read directly."""
    proto = pb.TensorProto(dtype=NUMBERS[tensor.datatype], tensor_shape=shape_proto(tensor.shape))
    field = _TYPES[proto.dtype][1]
    if tensor.datatype == "BYTES":
        proto.string_val.extend(unpack_strings(tensor.data))
    elif not typed:
        proto.tensor_content = bytes(tensor.data)
    elif field in _PACKED:
        proto.MergeFromString(pb.PackedValues(**{field: bytes(tensor.data)}).SerializeToString())
    else:
        elements = _ELEMENTS.get(field, GRAPH_DTYPES[tensor.datatype])
        getattr(proto, field).extend(np.frombuffer(tensor.data, elements).tolist())
    return proto


def _from_content(name: str, datatype: str, content: Buffer, count: int) -> Buffer:
    if datatype == "BYTES":
        return pack_strings(_split(name, bytes(content), count))
    if len(content) != (expected := count * GRAPH_DTYPES[datatype].itemsize):
        raise InvalidRequest(
            f"the tensor_content of input {name!r} has {len(content)} bytes; its shape takes {expected}"
        )
    if datatype == "BOOL":
        check_booleans(name, content)
    return content


def _split(name: str, content: bytes, count: int) -> list[bytes]:
    """Splits `tensor_content` into strings. It holds all their lengths as varints, followed by all their bytes."""
    lengths: list[int] = []
    position = length = shift = 0
    while len(lengths) < count and position < len(content) and shift < 7 * _MAX_VARINT_BYTES:
        byte, position = content[position], position + 1
        length, shift = length | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            lengths.append(length)
            length = shift = 0
    if len(lengths) != count or position + sum(lengths) != len(content):
        raise InvalidRequest(f"the tensor_content of input {name!r} is not {count} strings; use string_val")
    return [content[a:b] for a, b in itertools.pairwise(itertools.accumulate(lengths, initial=position))]
