"""The tensors, responses and errors of Triton's Python API."""

import ctypes
import json
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from shoal_cluster.config.spec import config_type
from shoal_cluster.core import tensors
from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure, Parameters, Response, Result
from shoal_cluster.core.tensors import DTYPES, Array

Text: TypeAlias = str | bytes
_ARRAYS = (np.ndarray, np.generic)
_CPU_DEVICE = (1, 0)
"""DLPack's device type and ID for host memory."""

_HOST_TYPES = (1, 3)  # The second is pinned memory.
_UNSIGNED, _BFLOAT = 1, 4
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Header(ctypes.Structure):
    """The first fields of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


class _Capsule:
    """A wrapper that gives a bare capsule the methods that numpy requires."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: object) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU_DEVICE


def _to_dlpack(array: Array) -> Any:
    """This and `_from_dlpack` add what numpy cannot exchange by itself: bare capsules, and BF16."""
    array = np.require(array, requirements="W")  # A capsule cannot say that it is read-only.
    if array.dtype != DTYPES["BF16"]:
        return array.__dlpack__()
    _header_of(capsule := array.view(np.uint16).__dlpack__()).type_code = _BFLOAT
    return capsule


def _from_dlpack(source: Any) -> Any:
    """Returns a numpy array for a tensor in host memory, and a PyTorch tensor for one on a GPU."""
    if isinstance(source, np.ndarray):
        return source
    header = _header_of(capsule := source.__dlpack__() if hasattr(source, "__dlpack__") else source)
    if header.device_type not in _HOST_TYPES:
        import torch

        tensor = torch.from_dlpack(capsule)
        torch.cuda.synchronize(tensor.device)  # The model may be writing it on a stream of its own.
        return tensor
    if is_bfloat := header.type_code == _BFLOAT:
        header.type_code = _UNSIGNED
    array = np.from_dlpack(_Capsule(capsule))
    return array.view(DTYPES["BF16"]) if is_bfloat else array


def _header_of(capsule: object) -> _Header:
    return _Header.from_address(_pointer_in(capsule, b"dltensor"))


def as_str(text: Text) -> str:
    """Triton takes bytes wherever it takes a string, and models pass it the elements of STRING tensors."""
    return text.decode() if isinstance(text, bytes) else str(text) if isinstance(text, str) else text


class TritonModelException(Exception):
    """The exception that Triton's Python API raises, and that models may raise too."""

    def message(self) -> str:
        return str(self)


class TritonError:
    """The error that a model puts into a response in order to fail one request."""

    UNKNOWN = Code.UNKNOWN
    INTERNAL = Code.INTERNAL
    NOT_FOUND = Code.NOT_FOUND
    INVALID_ARG = Code.INVALID_ARGUMENT
    UNAVAILABLE = Code.UNAVAILABLE
    UNSUPPORTED = Code.UNIMPLEMENTED
    ALREADY_EXISTS = Code.ALREADY_EXISTS
    CANCELLED = Code.CANCELLED

    def __init__(self, message: object = "", code: Code = Code.INTERNAL) -> None:
        self._message = message.decode(errors="replace") if isinstance(message, bytes) else str(message)
        self._code = Code(code)

    def __str__(self) -> str:
        return self._message

    def message(self) -> str:
        return self._message

    def code(self) -> Code:
        return self._code


class Tensor:
    """A named numpy array in host memory."""

    __slots__ = ("_array", "_name")

    def __init__(self, name: Text, numpy_array: Array) -> None:
        if not isinstance(numpy_array, _ARRAYS):
            raise TritonModelException(f"tensor {name!r} needs a numpy array, not {type(numpy_array).__name__}")
        self._name = name if type(name) is str else as_str(name)
        self._array = numpy_array

    @staticmethod
    def from_dlpack(name: Text, tensor: Any) -> "Tensor":
        data = _from_dlpack(tensor)
        return Tensor(name, data) if isinstance(data, np.ndarray) else _GpuTensor(name, data)

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> Array:
        return self._array

    on_host = as_numpy

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def is_cpu(self) -> bool:
        return True

    def triton_dtype(self) -> int:
        return config_type(tensors.datatype_of(self.on_host().dtype))

    def to_dlpack(self) -> Any:
        if self._array.dtype.kind in "OSU":
            raise TritonModelException("DLPack does not have support for string tensors.")
        return _to_dlpack(self._array)

    def __dlpack__(self, **options: Any) -> Any:
        if options and self._array.dtype.kind in "biuf":
            return self._array.__dlpack__(**options)
        return self.to_dlpack()

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU_DEVICE


class _GpuTensor(Tensor):
    """A PyTorch tensor on a GPU. It is copied to the host when it leaves the model."""

    _array: Any

    def __init__(self, name: Text, tensor: Any) -> None:
        self._name, self._array = as_str(name), tensor

    def as_numpy(self) -> Array:
        raise TritonModelException("Tensor is stored in GPU and cannot be converted to NumPy.")

    def on_host(self) -> Array:
        array: Array = _from_dlpack(self._array.cpu())
        return array

    def is_cpu(self) -> bool:
        return False

    def to_dlpack(self) -> Any:
        return self._array.__dlpack__()

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        device: tuple[int, int] = self._array.__dlpack_device__()
        return device


class InferenceResponse:
    """The output tensors or the error that answer one request."""

    __slots__ = ("_error", "_parameters", "_tensors")

    def __init__(
        self,
        output_tensors: Iterable[Tensor] | None = None,
        error: TritonError | None = None,
        parameters: Parameters | str | None = None,
    ) -> None:
        self._tensors = list(output_tensors or ())
        self._error = error
        self._parameters = checked_parameters(parameters) if parameters else None

    @classmethod
    def of(cls, result: Result) -> "InferenceResponse":
        if isinstance(result, Failure):
            return cls(error=TritonError(result.message, result.code))
        return cls(
            [Tensor(name, tensor.to_array()) for name, tensor in result.outputs.items()], None, result.parameters
        )

    def output_tensors(self) -> list[Tensor]:
        return self._tensors

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters) if self._parameters else ""

    def to_result(self) -> Result:
        if self._error is not None:
            error = self._error if isinstance(self._error, TritonError) else TritonError(self._error)
            return Failure.from_text(error.code(), error.message())
        outputs = {}
        for tensor in self._tensors:
            outputs[tensor._name] = tensors.Tensor.view_of(tensor.on_host())
        return Response(outputs, self._parameters)


def checked_parameters(parameters: Parameters | str) -> Parameters:
    values: Parameters = json.loads(parameters) if isinstance(parameters, str) else dict(parameters)
    for key, value in values.items():
        if type(key) is not str:
            raise TritonModelException(f"Expect parameters keys to have type str, found type {type(key)}")
        if type(value) not in (bool, int, float, str):
            raise TritonModelException(
                f"Expect parameters values to have type bool/int/str or float, found type {type(value)}"
            )
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise TritonModelException(f"parameter {key!r} does not fit 64 bits")
        f"{key}{value}".encode()  # Lone surrogates fail here, in the model, and not on the wire.
    return values
