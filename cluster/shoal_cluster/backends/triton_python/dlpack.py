"""DLPack for what numpy cannot exchange by itself: bare capsules, and BF16."""

import ctypes
from typing import Any

import numpy as np

from shoal_cluster.core.tensors import DTYPES, Array

CPU_DEVICE = (1, 0)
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
        return CPU_DEVICE


def export(array: Array) -> Any:
    array = np.require(array, requirements="W")  # A capsule cannot say that it is read-only.
    if array.dtype != DTYPES["BF16"]:
        return array.__dlpack__()
    _header_of(capsule := array.view(np.uint16).__dlpack__()).type_code = _BFLOAT
    return capsule


def take(source: Any) -> Any:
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
