"""`Tensor` and its enumerations."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from enum import Enum
from typing import Any

import numpy as np

from sporeling.compat.mindspore_lite._checks import list_of, of_type
from sporeling.runtime.signature import Port, describe_tensor

Array = np.ndarray[Any, Any]


class DataType(Enum):
    UNKNOWN = 0
    BOOL = 30
    INT8 = 32
    INT16 = 33
    INT32 = 34
    INT64 = 35
    UINT8 = 37
    UINT16 = 38
    UINT32 = 39
    UINT64 = 40
    FLOAT16 = 42
    FLOAT32 = 43
    FLOAT64 = 44
    INVALID = 2147483647


class Format(Enum):
    DEFAULT = -1
    NCHW = 0
    NHWC = 1
    NHWC4 = 2
    HWKC = 3
    HWCK = 4
    KCHW = 5
    CKHW = 6
    KHWC = 7
    CHWK = 8
    HW = 9
    HW4 = 10
    NC = 11
    NC4 = 12
    NC4HW4 = 13
    NCDHW = 15
    NWC = 16
    NCW = 17
    NDHWC = 18
    NC8HW8 = 19


_NUMPY: dict[DataType, Any] = {
    kind: np.dtype(kind.name.lower())
    for kind in DataType
    if DataType.UNKNOWN.value < kind.value < DataType.INVALID.value
}
_KINDS: dict[Any, DataType] = {dtype: kind for kind, dtype in _NUMPY.items()}


class TensorMeta:
    """What is known of a tensor without its data. A size of -1 is not known yet."""

    def __init__(self) -> None:
        self._name, self._format = "", Format.DEFAULT
        self._dtype = DataType.UNKNOWN
        self._shape: list[int] = []

    @property
    def name(self) -> str:
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        self._name = of_type("name", name, str)

    @property
    def dtype(self) -> DataType:
        return self._dtype

    @dtype.setter
    def dtype(self, dtype: DataType) -> None:
        self._dtype = of_type("dtype", dtype, DataType)

    @property
    def shape(self) -> list[int]:
        return list(self._shape)

    @shape.setter
    def shape(self, shape: Sequence[int]) -> None:
        self._shape = list_of("shape", shape, int)

    @property
    def format(self) -> Format:
        return self._format

    @format.setter
    def format(self, tensor_format: Format) -> None:
        self._format = of_type("format", tensor_format, Format)

    @property
    def element_num(self) -> int:
        return math.prod(self._shape) if min(self._shape, default=0) >= 0 else 0

    @property
    def data_size(self) -> int:
        return self.element_num * _NUMPY[self._dtype].itemsize if self._dtype in _NUMPY else 0

    def __str__(self) -> str:
        fields = ("name", "dtype", "shape", "format", "element_num", "data_size")
        return ",\n".join(f"{field}: {getattr(self, field)}" for field in fields) + "."


class Tensor(TensorMeta):
    """Holds an array by reference. One of strings or bfloat16, which have no `DataType`, is of `UNKNOWN`."""

    def __init__(
        self,
        tensor: Tensor | Array | None = None,
        shape: Sequence[int] | None = None,
        dtype: DataType | None = None,
        device: str | None = None,
    ) -> None:
        shape = None if shape is None else list_of("shape", shape, int)
        of_type("dtype", dtype, DataType, type(None))
        if device is not None and not re.fullmatch(r"ascend(:\d+)?", of_type("device", device, str)):
            raise TypeError(f"device must be 'ascend' or 'ascend:N', got {device!r}")
        self._name, self._format, self._device = "", Format.NCHW, device or "None"
        self._dtype, self._shape = DataType.FLOAT32, []
        self._data: Array | None = None
        self._home: Tensor | None = None  # the model's input, whose memory it uses until it is given data
        self._is_placeholder = tensor is None  # as an output, it takes whatever type and shape the result has
        if tensor is not None:
            is_tensor = isinstance(of_type("tensor", tensor, Tensor, np.ndarray), Tensor)
            self._hold(_plain(tensor.get_data_to_numpy() if is_tensor else tensor))  # type: ignore[union-attr]
            if self._dtype is DataType.UNKNOWN:
                raise TypeError(f"a Tensor cannot hold {self._array().dtype}")
            if shape not in (None, self._shape) or dtype not in (None, self._dtype):
                raise TypeError(f"shape {shape} and dtype {dtype} disagree with the tensor, {self._describe()}")
        elif shape is not None and dtype is not None:
            self._dtype, self._shape, self._is_placeholder = dtype, shape, False

    @property
    def device(self) -> str:
        """As it was asked for. The data is always in the host's memory."""
        return self._device if ":" in self._device else f"{self._device}:-1"

    def set_data_from_numpy(self, numpy_obj: Array) -> None:
        """Any shape will do, if the type and the number of elements are the tensor's."""
        array = _plain(of_type("numpy_obj", numpy_obj, np.ndarray))
        if not self._fits(array):
            given = describe_tensor(array.dtype, array.shape)
            advice = "; resize the model first" * (-1 in self._shape)
            raise RuntimeError(f"tensor {self._name!r} is {self._describe()}, and the array is {given}{advice}")
        # With data of its own, it no longer follows the shape of the model's input.
        self._data, self._shape, self._is_placeholder = array, list(self._shape), False

    def get_data_to_numpy(self) -> Array:
        """A view of the tensor's memory."""
        if self._data is not None and not self._fits(self._data):
            self._data = None
        return self._array()

    def __repr__(self) -> str:
        return f"<Tensor {self._name!r}: {self._describe()}>"

    # The spelling before release 2.0.

    def get_tensor_name(self) -> str:
        return self.name

    def set_tensor_name(self, tensor_name: str) -> None:
        self.name = tensor_name

    def get_data_type(self) -> DataType:
        return self.dtype

    def set_data_type(self, data_type: DataType) -> None:
        self.dtype = data_type

    def get_shape(self) -> list[int]:
        return self.shape

    def set_shape(self, shape: Sequence[int]) -> None:
        self.shape = shape

    def get_format(self) -> Format:
        return self.format

    def set_format(self, tensor_format: Format) -> None:
        self.format = tensor_format

    def get_element_num(self) -> int:
        return self.element_num

    def get_data_size(self) -> int:
        return self.data_size

    def _fits(self, array: Array) -> bool:
        return _KINDS.get(array.dtype, DataType.UNKNOWN) is self._dtype and array.size == self.element_num

    def _array(self) -> Array:
        """Zeros, if it was given no data."""
        data = self._data
        if data is not None and list(data.shape) == self._shape and _KINDS.get(data.dtype) is self._dtype:
            return data.view()
        if min(self._shape, default=0) < 0 or (self._data is None and self._dtype not in _NUMPY):
            raise RuntimeError(f"tensor {self._name!r} is {self._describe()}, so it has no data yet")
        if self._data is None and self._home and (self._home._shape, self._home._dtype) == (self._shape, self._dtype):
            return self._home.get_data_to_numpy()
        if self._data is None:
            self._data = np.zeros(self._shape, _NUMPY[self._dtype])
        elif not self._fits(self._data):
            held = describe_tensor(self._data.dtype, self._data.shape)
            raise RuntimeError(f"tensor {self._name!r} is now {self._describe()}, and still holds {held}")
        return self._data.reshape(self._shape)

    def _hold(self, array: Array) -> None:
        self._data, self._dtype, self._shape = array, _KINDS.get(array.dtype, DataType.UNKNOWN), list(array.shape)

    def _check_room_for(self, result: Array) -> None:
        if not self._is_placeholder and not (self._fits(result) and self.get_data_to_numpy().flags.writeable):
            given = describe_tensor(result.dtype, result.shape)
            raise RuntimeError(f"predict failed! An output needs a writable {given}, and got {self._describe()}")

    def _fill(self, name: str, result: Array) -> Tensor:
        if not self._is_placeholder:
            memory = self.get_data_to_numpy().reshape(result.shape)
            memory[...], result = result, memory
        self._hold(result)
        self._name = self._name or name
        return self

    def _describe(self) -> str:
        return f"{self._dtype.name.lower()}{self._shape}"


def shape_of(port: Port) -> list[int]:
    return [-1] if port.shape is None else [size if isinstance(size, int) else -1 for size in port.shape]


def blank(port: Port, shape: list[int], tensor_format: Format) -> Tensor:
    """It follows changes to `shape`."""
    tensor = Tensor()
    tensor._name, tensor._dtype = port.name, _KINDS.get(port.dtype, DataType.UNKNOWN)
    tensor._shape, tensor._format = shape, tensor_format
    return tensor


def _plain(array: Any) -> Array:
    return np.asarray(array, None if array.dtype.isnative else array.dtype.newbyteorder("="), order="C")
