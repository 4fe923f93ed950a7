"""`OrtValue`, and ONNX's spelling of element types."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from sporeling.runtime.signature import describe_dtype, dtype_named

_Array = np.ndarray[Any, Any]

# In the order of ONNX's numbers for them. `onnx` itself would take longer to import than a model to load.
_ELEMENTS = """undefined float uint8 int8 uint16 int16 int32 int64 string bool float16 double uint32 uint64 complex64
complex128 bfloat16 float8e4m3fn float8e4m3fnuz float8e5m2 float8e5m2fnuz uint4 int4 float4e2m1
float8e8m0 uint2 int2 float6e2m3 float6e3m2""".split()  # noqa: SIM905
_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}
_NUMPY_NAMES |= {"float4e2m1": "float4_e2m1fn", "float8e8m0": "float8_e8m0fnu"}
_NUMPY_NAMES |= {"float6e2m3": "float6_e2m3fn", "float6e3m2": "float6_e3m2fn"}
_ONNX_NAMES = {ours: theirs for theirs, ours in _NUMPY_NAMES.items()}


def spelled(dtype: np.dtype[Any]) -> str:
    return f"tensor({_element(dtype)})"


@cache
def dtype_spelled(type_: str) -> np.dtype[Any]:
    element = type_.removeprefix("tensor(").removesuffix(")")
    return dtype_named(_NUMPY_NAMES.get(element, element.replace("float8", "float8_")))


def dtype_of(element_type: Any) -> np.dtype[Any]:
    """From a NumPy type, or ONNX's number for one."""
    if not isinstance(element_type, int):
        return np.dtype(element_type)
    if not 0 < element_type < len(_ELEMENTS):
        raise RuntimeError(f"{element_type} is not one of ONNX's element types")
    return dtype_spelled(_ELEMENTS[element_type])


def _element(dtype: np.dtype[Any]) -> str:
    name = describe_dtype(dtype)
    return _ONNX_NAMES.get(name, name.replace("_", ""))


def check_device(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise RuntimeError(f"there is no device {device_type!r} here, only 'cpu'")


class OrtValue:
    """A tensor, which shares its array's memory, or any other result of a run."""

    def __init__(self, content: Any) -> None:
        self._content = content

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: _Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        check_device(device_type)
        if not isinstance(numpy_obj, np.ndarray):
            raise TypeError(f"expected a NumPy array, got {type(numpy_obj).__name__}")
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: _Array, /, onnx_element_type: int) -> OrtValue:
        dtype = dtype_of(onnx_element_type)
        if dtype.itemsize != data.itemsize:
            raise RuntimeError(f"the elements of {spelled(dtype)} are not of the size of those of {data.dtype}")
        return cls(np.asarray(data, order="C").view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        check_device(device_type)
        return cls(np.zeros(shape, dtype_of(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    @classmethod
    def _at(cls, address: int, shape: Sequence[int], element_type: Any) -> OrtValue:
        """Over memory that the caller keeps alive."""
        if shape is None or element_type is None:
            raise ValueError("a buffer needs its `element_type` and its `shape`")
        dtype, count = dtype_of(element_type), math.prod(map(int, shape))
        if dtype.hasobject or min(shape, default=0) < 0 or (count and not address):
            raise RuntimeError(f"there can be no buffer of {spelled(dtype)} {list(shape)} at the address {address}")
        memory: Any = (ctypes.c_char * (count * dtype.itemsize)).from_address(address) if count else bytearray()
        return cls(np.frombuffer(memory, dtype).reshape(shape))

    def numpy(self) -> _Array:
        if not self.is_tensor():
            raise RuntimeError("this OrtValue holds no tensor")
        array: _Array = self._content
        return array

    def update_inplace(self, data: _Array | OrtValue) -> None:
        target, source = self.numpy(), np.asarray(data)
        if (source.size, source.dtype) != (target.size, target.dtype):
            raise RuntimeError(
                f"expected {target.size} elements of {target.dtype}, got {source.size} of {source.dtype}"
            )
        target[...] = source.reshape(target.shape)

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def element_type(self) -> int:
        return _ELEMENTS.index(_element(self._first_tensor().dtype))

    def data_type(self) -> str:
        tensor = spelled(self._first_tensor().dtype)
        return tensor if self.is_tensor() else f"seq({tensor})"

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list) and all(isinstance(item, np.ndarray) for item in self._content)

    def is_sparse_tensor(self) -> bool:
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> _Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **keywords: Any) -> Any:
        return self.numpy().__dlpack__(**keywords)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()

    def _first_tensor(self) -> _Array:
        return self._content[0] if self.is_tensor_sequence() and self._content else self.numpy()
