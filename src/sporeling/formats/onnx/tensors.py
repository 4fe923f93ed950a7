"""Stored tensors as arrays. Raw and external data are mapped, not copied."""

from __future__ import annotations

import math
import re

import numpy as np

from sporeling.errors import ModelError
from sporeling.formats.external import ExternalFiles, part_of
from sporeling.formats.model import Source
from sporeling.formats.onnx.messages import SparseTensorProto, TensorProto
from sporeling.formats.onnx.types import element_type
from sporeling.graph import Array, DType
from sporeling.graph.types import BOOL, STRING
from sporeling.limits import expect_modest, expect_rank

_FIELDS = {TensorProto.FLOAT: "float_data", TensorProto.INT32: "int32_data", TensorProto.INT64: "int64_data"}


class Tensors:
    def __init__(self, source: Source) -> None:
        self._source = source
        self.files = ExternalFiles(source)
        self._sizes: dict[int, tuple[TensorProto, int]] = {}  # by `id`, which holding the tensor keeps unique

    @property
    def stored_bytes(self) -> int:
        """Of the tensors that have been read."""
        return sum(size for _, size in self._sizes.values())

    def array(self, tensor: TensorProto | SparseTensorProto) -> Array:
        name = tensor.name if isinstance(tensor, TensorProto) else tensor.values.name
        try:
            expect_rank(len(tensor.dims))
            if any(dim < 0 for dim in tensor.dims):
                raise ModelError(f"its shape {list(tensor.dims)} is negative")
            return self._dense(tensor) if isinstance(tensor, TensorProto) else self._sparse(tensor)
        except (ModelError, ValueError, TypeError, IndexError, OverflowError, MemoryError, OSError) as error:
            raise ModelError(f"cannot read tensor {name!r}: {error}") from error

    def _dense(self, tensor: TensorProto) -> Array:
        dtype, shape = element_type(tensor.data_type), tuple(tensor.dims)
        needed = -(-math.prod(shape) * bits_of(dtype) // 8)
        self._sizes[id(tensor)] = tensor, needed
        if dtype == STRING:
            return np.array([item.decode() for item in tensor.string_data], STRING).reshape(shape)
        if tensor.data_location == TensorProto.EXTERNAL:
            raw = self._external({entry.key: entry.value for entry in tensor.external_data})
        elif tensor.HasField("raw_data"):
            raw = memoryview(tensor.raw_data)
        else:
            return _decoded(tensor)
        to_the_end = tensor.external_data and all(entry.key != "length" for entry in tensor.external_data)
        if len(raw) < needed or (len(raw) > needed and not to_the_end):
            raise ModelError(f"{dtype}{list(shape)} takes {needed} bytes, but {len(raw)} are stored")
        if bits_of(dtype) < 8:
            packed = TensorProto(data_type=tensor.data_type, dims=shape, raw_data=bytes(raw[:needed]))
            return _decoded(packed)
        if dtype == BOOL:  # any byte but 0 is true
            return np.frombuffer(raw[:needed], np.uint8).astype(BOOL).reshape(shape)
        return np.frombuffer(raw[:needed], dtype).reshape(shape)

    def _sparse(self, tensor: SparseTensorProto) -> Array:
        values, indices = self.array(tensor.values), self.array(tensor.indices)
        if indices.dtype.kind != "i" or indices.shape[:1] != values.shape or (indices < 0).any():
            raise ModelError(f"expected an index that is not negative for each of its {values.size} values")
        expect_modest(tensor.dims, values.dtype, values.nbytes + indices.nbytes)
        dense = np.full(tensor.dims, "", STRING) if values.dtype == STRING else np.zeros(tensor.dims, values.dtype)
        places = np.ravel_multi_index(tuple(indices.T), dense.shape) if indices.ndim == 2 else indices
        dense.reshape(-1)[places] = values
        return dense

    def _external(self, place: dict[str, str]) -> memoryview:
        location = place.get("location")
        if location is None:
            raise ModelError("its external data has no location")
        offset, length = int(place.get("offset", 0)), int(place["length"]) if "length" in place else None
        return self.files.read(location, offset, length) if location else part_of(self._source.data, "", offset, length)


def _decoded(tensor: TensorProto) -> Array:
    if (field := _FIELDS.get(tensor.data_type)) and not tensor.HasField("segment"):  # type: ignore[call-overload]
        return np.array(getattr(tensor, field), element_type(tensor.data_type)).reshape(tensor.dims)
    from onnx import numpy_helper

    return numpy_helper.to_array(tensor)


def bits_of(dtype: DType) -> int:
    """Types narrower than a byte are packed in files, and take a byte each in memory."""
    narrow = re.fullmatch(r"(?:u?int|float)([246])(_.*)?", dtype.name)
    return int(narrow[1]) if narrow else 8 * dtype.itemsize
