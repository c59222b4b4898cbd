"""The tensors, responses and errors of Triton's Python API."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from shoal_cluster.config.spec import config_type
from shoal_cluster.core import tensors
from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure, Parameters, Response, Result
from shoal_cluster.core.tensors import Array

_CPU_DEVICE = (1, 0)  # This is DLPack's device type and ID for host memory.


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
        self._message = str(message)
        self._code = Code(code)
        self._failure: Failure | None = None  # A model that passes on a call's error passes on all that it says.

    def __str__(self) -> str:
        return self._message

    def message(self) -> str:
        return self._message

    def code(self) -> Code:
        return self._code


class _Capsule:
    """A wrapper that gives a bare DLPack capsule the `__dlpack__` method that numpy requires."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: object) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU_DEVICE


class Tensor:
    """A named numpy array in host memory."""

    __slots__ = ("_array", "_name")

    def __init__(self, name: str, numpy_array: Array) -> None:
        if not isinstance(numpy_array, np.ndarray | np.generic):
            raise TritonModelException(f"tensor {name!r} needs a numpy array, not {type(numpy_array).__name__}")
        self._name = name
        self._array = numpy_array

    @classmethod
    def from_dlpack(cls, name: str, tensor: Any) -> "Tensor":
        return cls(name, np.from_dlpack(tensor if hasattr(tensor, "__dlpack__") else _Capsule(tensor)))

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def is_cpu(self) -> bool:
        return True

    def triton_dtype(self) -> int:
        return config_type(tensors.datatype_of(self._array.dtype))

    def to_dlpack(self) -> Any:
        return self._array.__dlpack__()

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU_DEVICE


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
            error = TritonError(result.message, result.code)
            error._failure = result
            return cls(error=error)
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
            return error._failure or Failure.from_text(error.code(), error.message())
        outputs = {tensor._name: tensors.Tensor.view_of(tensor._array) for tensor in self._tensors}
        return Response(outputs, self._parameters)


def checked_parameters(parameters: Parameters | str) -> Parameters:
    values: Parameters = json.loads(parameters) if isinstance(parameters, str) else dict(parameters)
    for key, value in values.items():
        if type(key) is not str or type(value) not in (bool, int, float, str):
            raise TritonModelException(f"parameter {key!r} must be a bool, an int, a float or a str")
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise TritonModelException(f"parameter {key!r} does not fit 64 bits")
        f"{key}{value}".encode()  # Lone surrogates fail here, in the model, and not on the wire.
    return values
