"""TensorProto, in each form that TensorFlow reads."""

import itertools

import numpy as np

from shoal_cluster.admission import element_count
from shoal_cluster.errors import InvalidRequest
from shoal_cluster.tensors import DTYPES, Tensor, pack_strings, show_shape, unpack_strings
from shoal_protos.tensorflow_pb2 import TensorProto

_TYPES = {
    1: ("FP32", "float_val"),
    2: ("FP64", "double_val"),
    3: ("INT32", "int_val"),
    4: ("UINT8", "int_val"),
    5: ("INT16", "int_val"),
    6: ("INT8", "int_val"),
    7: ("BYTES", "string_val"),
    9: ("INT64", "int64_val"),
    10: ("BOOL", "bool_val"),
    14: ("BF16", "half_val"),
    17: ("UINT16", "int_val"),
    19: ("FP16", "half_val"),
    22: ("UINT32", "uint32_val"),
    23: ("UINT64", "uint64_val"),
}
_NUMBERS = {datatype: number for number, (datatype, _) in _TYPES.items()}
_MAX_VARINT_BYTES = 5


def decode(name: str, proto: TensorProto, max_bytes: int) -> Tensor:
    if proto.dtype not in _TYPES:
        raise InvalidRequest(f"input {name!r} has TensorFlow dtype {proto.dtype}; use one of {', '.join(_NUMBERS)}")
    datatype, field = _TYPES[proto.dtype]
    shape = tuple(dim.size for dim in proto.tensor_shape.dim)
    count = element_count(name, shape)
    if content := proto.tensor_content:
        return Tensor(datatype, shape, pack_strings(_split(name, content, count)) if datatype == "BYTES" else content)

    # The last value stands for all that are missing, so a tiny message can describe a huge tensor.
    values = getattr(proto, field)[:count] or [b"" if datatype == "BYTES" else 0]
    width = len(values[-1]) + 4 if datatype == "BYTES" else DTYPES[datatype].itemsize
    if (count - len(values)) * width > max_bytes:
        raise InvalidRequest(f"input {name!r} of shape {show_shape(shape)} is larger than --grpc-max-input-size")
    data = pack_strings(values) if datatype == "BYTES" else _pack_numbers(name, datatype, field, values)
    return Tensor(datatype, shape, data + data[-width:] * (count - len(values)) if count else b"")


def encode(tensor: Tensor) -> TensorProto:
    proto = TensorProto(dtype=_NUMBERS[tensor.datatype], tensor_shape={"dim": [{"size": s} for s in tensor.shape]})
    if tensor.datatype == "BYTES":
        proto.string_val.extend(unpack_strings(tensor.data))
    else:
        proto.tensor_content = bytes(tensor.data)
    return proto


def _pack_numbers(name: str, datatype: str, field: str, values: list[float]) -> bytes:
    try:
        return np.array(values, np.uint16 if field == "half_val" else DTYPES[datatype]).tobytes()
    except OverflowError as error:
        raise InvalidRequest(f"input {name!r} holds a value outside the range of {datatype}: {error}") from None


def _split(name: str, content: bytes, count: int) -> list[bytes]:
    """Strings in `tensor_content` are all their lengths as varints, and then all their bytes."""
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
