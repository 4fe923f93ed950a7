"""Sees other libraries' tensors as arrays, without a copy."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from sporeling.runtime.signature import dtype_named

_CODE_OFFSET = 20  # in a DLTensor: after the data's address, the device and the rank
_UNSIGNED = 1
_NOT_IN_NUMPY = {4: "bfloat16", 10: "float8_e4m3fn", 11: "float8_e4m3fnuz", 12: "float8_e5m2", 13: "float8_e5m2fnuz"}

_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def borrowed(given: Any) -> np.ndarray[Any, Any]:
    """Through DLPack, the buffer protocol or NumPy's own protocols. Anything else is converted."""
    if isinstance(given, np.ndarray | np.generic) or not hasattr(given, "__dlpack__"):
        return np.asarray(memoryview(given) if type(given) is bytes else given)
    if getattr(given, "requires_grad", False):  # PyTorch exports no such tensor
        given = given.detach()
    try:
        return np.from_dlpack(given)
    except (BufferError, RuntimeError):
        if (array := _of_a_narrow_type(given)) is not None:
            return array
        if hasattr(given, "__array__"):
            return np.asarray(given)
        raise


class _Export:
    def __init__(self, capsule: Any, device: Any) -> None:
        self.__dlpack__, self.__dlpack_device__ = lambda **_: capsule, lambda: device


def _of_a_narrow_type(given: Any) -> np.ndarray[Any, Any] | None:
    """NumPy takes such elements once they are called unsigned integers."""
    try:
        capsule = given.__dlpack__()
    except (BufferError, RuntimeError):
        return None
    code = ctypes.c_uint8.from_address(_pointer_in(capsule, b"dltensor") + _CODE_OFFSET)
    if (name := _NOT_IN_NUMPY.get(code.value)) is None:
        return None
    code.value = _UNSIGNED
    return np.from_dlpack(_Export(capsule, given.__dlpack_device__())).view(dtype_named(name))
