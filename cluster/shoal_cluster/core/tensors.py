"""Tensors, each of which is a type, a shape and little-endian, row-major bytes."""

import functools
import math
import numbers
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import ml_dtypes
import msgspec
import numpy as np
import numpy.typing as npt

from shoal_cluster.core.errors import InvalidRequest

Array: TypeAlias = npt.NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
if TYPE_CHECKING:
    Buffer: TypeAlias = bytes | memoryview
else:
    Buffer = memoryview  # msgspec encodes both, and decodes a memoryview without a copy.

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    "UINT8": np.dtype(np.uint8),
    "UINT16": np.dtype(np.uint16),
    "UINT32": np.dtype(np.uint32),
    "UINT64": np.dtype(np.uint64),
    "INT8": np.dtype(np.int8),
    "INT16": np.dtype(np.int16),
    "INT32": np.dtype(np.int32),
    "INT64": np.dtype(np.int64),
    "FP16": np.dtype(np.float16),
    "FP32": np.dtype(np.float32),
    "FP64": np.dtype(np.float64),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BYTES": np.dtype(np.object_),
}
GRAPH_DTYPES: dict[str, np.dtype[Any]] = {**DTYPES, "COMPLEX64": np.dtype("c8"), "COMPLEX128": np.dtype("c16")}
"""TensorFlow's protocols also carry two types that KServe lacks."""
_DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
_LENGTH = struct.Struct("<I")

LARGE_BYTES = 32 * 1024
"""The data of a tensor of this size is handed on without copying. A smaller one is cheaper to copy."""
FLOAT_TYPES = frozenset(["FP16", "BF16", "FP32", "FP64"])
MAX_RANK = 32
MAX_STRINGS = 2**20
_MAX_ELEMENTS = 2**40


class Tensor(msgspec.Struct, array_like=True, omit_defaults=True, frozen=True, gc=False):
    """A tensor as it travels between clients and models."""

    datatype: str
    shape: Shape
    data: Buffer
    reference: bytes | None = None
    """Stands for the data while that is in Ray's object store. No protocol can set it."""
    attachment: int = 0
    """Stands for the data within a frame, as the position of its attachment."""

    @classmethod
    def from_array(cls, array: Array, datatype: str = "") -> "Tensor":
        """Copies `array`, so its owner may go on changing it."""
        datatype = datatype or _DATATYPES.get(array.dtype) or datatype_of(array.dtype)
        data = pack_strings(map(_as_bytes, array.flat)) if datatype == "BYTES" else array.tobytes()
        return cls(datatype, array.shape, data)

    @classmethod
    def view_of(cls, array: Array, datatype: str = "") -> "Tensor":
        """Shares the memory of a large array, which must not change until the tensor has been sent or copied."""
        if (own := _DATATYPES.get(array.dtype, "BYTES")) == "BYTES":
            return cls.from_array(array, datatype)
        if array.nbytes < LARGE_BYTES:
            return cls(datatype or own, array.shape, array.tobytes())
        return cls(own, array.shape, np.asarray(array).ravel().view(np.uint8).data)

    @classmethod
    def zeros(cls, datatype: str, shape: Shape) -> "Tensor":
        """Returns a tensor of zeros, or of empty strings."""
        width = _LENGTH.size if datatype == "BYTES" else DTYPES[datatype].itemsize
        return cls(datatype, shape, bytes(math.prod(shape) * width))

    def to_array(self) -> Array:
        if self.datatype == "BYTES":
            return join_array(self.datatype, self.shape, (self.data,))
        return np.ndarray(self.shape, GRAPH_DTYPES[self.datatype], bytearray(self.data))

    def take_array(self) -> Array:
        """Returns a writable array for a model. It shares data that arrived in a buffer of its own, so call it once."""
        if self.datatype == "BYTES":
            return self.to_array()
        shares = len(data := self.data) >= LARGE_BYTES and _is_whole_and_writable(data)
        return np.ndarray(self.shape, GRAPH_DTYPES[self.datatype], data if shares else bytearray(data))

    def with_shape(self, shape: Shape) -> "Tensor":
        return Tensor(self.datatype, shape, self.data, self.reference)


def is_untyped(value: object) -> bool:
    """Says whether it is made of Python's own values, which take the datatype of the input that they are for."""
    return isinstance(value, list | tuple | int | float | str)


def to_tensor(name: str, value: npt.ArrayLike, datatype: str = "") -> Tensor:
    """Copies a caller's input into a tensor. Raises InvalidRequest if it is not an array of a known type.

    `datatype` is the input's, if that is known.
    """
    try:
        array = np.asarray(value)
        if array.dtype.kind in "OSUT":
            array = np.asarray(value, object)  # Beside strings, NumPy would turn NaN into "nan".
            if odd := [item for item in array.flat if not _has_text(item)][:1]:
                raise TypeError(f"it has {odd[0]!r:.40} where a string or a number belongs")
        elif is_untyped(value) and datatype in DTYPES:
            array = _converted(array, DTYPES[datatype])
        return Tensor.from_array(array)
    except (TypeError, ValueError, ArithmeticError) as error:
        raise InvalidRequest(f"input {name!r}: {error}") from None


def _has_text(item: object) -> bool:
    return isinstance(item, str | bytes) or (isinstance(item, numbers.Real) and not math.isnan(item))


def _converted(array: Array, dtype: np.dtype[Any]) -> Array:
    """Numbers may be rounded to a float type. What would change in any other way is left for the model to refuse."""
    if array.dtype.kind in "iuf" and _DATATYPES[dtype] in FLOAT_TYPES:
        with np.errstate(over="raise"):
            return array.astype(dtype)
    converted = array.astype(dtype) if array.dtype.kind in "iu" and dtype.kind in "iu" else array
    return converted if np.array_equal(converted, array) else array


def size_of(tensors: Mapping[str, Tensor]) -> int:
    return sum(len(tensor.data) for tensor in tensors.values())


def copies_of(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns tensors that share no memory with a model's arrays or with a batch."""
    return {name: Tensor(tensor.datatype, tensor.shape, bytes(tensor.data)) for name, tensor in tensors.items()}


def datatype_of(dtype: np.dtype[Any]) -> str:
    if name := _DATATYPES.get(dtype):
        return name
    if dtype.kind in "SUT":
        return "BYTES"
    raise TypeError(f"arrays of {dtype} cannot be sent; the types are {', '.join(DTYPES)}")


def join_array(datatype: str, shape: Shape, pieces: Iterable[Buffer]) -> Array:
    """Returns a new, writable array of the pieces laid end to end."""
    data = bytearray().join(pieces)
    if datatype == "BYTES":
        return np.array(list(unpack_strings(memoryview(data))), np.object_).reshape(shape)
    return np.ndarray(shape, GRAPH_DTYPES[datatype], data)


def join_into(buffer: Array, datatype: str, shape: Shape, pieces: Sequence[Buffer]) -> Array:
    """Does what `join_array` does for numbers, in a buffer that the caller has allocated."""
    np.concatenate([np.frombuffer(piece, np.uint8) for piece in pieces], out=buffer)
    return buffer.view(DTYPES[datatype]).reshape(shape)


def pack_strings(strings: Iterable[bytes]) -> bytes:
    return b"".join(_LENGTH.pack(len(string)) + string for string in strings)


def unpack_strings(data: Buffer) -> Iterator[bytes]:
    """Yields the strings of a BYTES tensor. Raises ValueError where a length points past the end."""
    offset = 0
    while offset < len(data):
        start = offset + _LENGTH.size
        if start > len(data) or (end := start + _LENGTH.unpack_from(data, offset)[0]) > len(data):
            raise ValueError(f"the string at byte {offset} runs past the end of the data")
        yield bytes(data[start:end])
        offset = end


def _is_whole_and_writable(data: Buffer) -> bool:
    return isinstance(data, memoryview) and not data.readonly and getattr(data.obj, "nbytes", None) == len(data)


def _as_bytes(element: object) -> bytes:
    return element if isinstance(element, bytes) else str(element).encode()


@functools.lru_cache(4096)
def fits(shape: Shape, pattern: Shape) -> bool:
    """Says whether `shape` matches `pattern`, in which -1 stands for any size."""
    return len(shape) == len(pattern) and all(wanted in (size, -1) for size, wanted in zip(shape, pattern, strict=True))


def carry_over(shape: Shape, source: Shape, target: Shape) -> Shape:
    """Returns `target` with each -1 replaced in turn by the size that `shape` has at a -1 of `source`."""
    free = (size for size, wanted in zip(shape, source, strict=True) if wanted == -1)
    return tuple(next(free) if wanted == -1 else wanted for wanted in target)


def show_shape(shape: Iterable[int]) -> str:
    return f"[{','.join(map(str, shape))}]"


def element_count(name: str, shape: Shape) -> int:
    """Returns the size of a shape that a client declared. Raises InvalidRequest if no tensor could have it."""
    if len(shape) > MAX_RANK:
        raise InvalidRequest(f"input {name!r} has {len(shape)} dimensions; send at most {MAX_RANK}")
    count = math.prod(shape)
    # A zero hides any other size from the product, and numpy refuses huge ones even then.
    if (shape and min(shape) < 0) or (count or math.prod(filter(None, shape))) > _MAX_ELEMENTS:
        raise InvalidRequest(f"input {name!r} has shape {show_shape(shape)}; send the tensor's real sizes")
    return count


def check_string_count(name: str, count: int) -> None:
    """Limits the number of strings, because each costs a router far more time than its bytes do."""
    if count > MAX_STRINGS:
        raise InvalidRequest(f"input {name!r} has {count} strings; send at most {MAX_STRINGS}")


def check_booleans(name: str, data: Buffer) -> None:
    if np.frombuffer(data, np.uint8).max(initial=0) > 1:
        raise InvalidRequest(f"input {name!r} is BOOL but holds other bytes; send only 0 and 1")
