"""MindIR's protobuf messages, read in place by the names of their fields."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from sporeling.errors import ModelError
from sporeling.formats.protobuf import SIZED, varint, walk
from sporeling.graph import Array
from sporeling.limits import MOST_NODES, LimitError

_MOST_FIELDS = 2 * MOST_NODES

# The fields that are read, of each message.
MODEL = {
    "ir_version": 1,
    "producer": 2,
    "model_version": 5,
    "graph": 7,
    "functions": 8,
    "little_endian": 10,
    "primitives": 12,
    "user_info": 14,
}
MAP_ENTRY = {"key": 1, "value": 2}
GRAPH = {"node": 1, "name": 2, "parameter": 3, "input": 5, "output": 6, "attribute": 8}
NODE = {"input": 1, "output": 2, "name": 3, "op_type": 4, "attribute": 5, "domain": 7}
PRIMITIVE = {"name": 1, "op_type": 2, "attribute": 3}
VALUE_INFO = {"name": 1, "tensor": 2, "attr_info": 5}
QUANTIZATION = {"attribute": 2}
EXTERNAL_DATA = {"location": 1, "offset": 2, "length": 3}
TENSOR = {
    **{"dims": 1, "data_type": 2, "name": 7, "raw_data": 9, "external_data": 12, "compression": 16, "quant_params": 17},
    **{"float_data": 3, "int32_data": 4, "int64_data": 6, "double_data": 10, "uint64_data": 11},
}
ATTRIBUTE = {
    **{"name": 1, "f": 2, "i": 3, "d": 4, "s": 5, "t": 6, "floats": 8, "doubles": 9, "ints": 10, "strings": 11},
    **{"tensors": 12, "ref_attr_name": 15, "type": 16, "values": 17},
}


class Message:
    """Of a field that is given twice and is not repeated, the last counts. An absent one reads as empty or 0."""

    def __init__(self, data: memoryview, numbers: dict[str, int]) -> None:
        self._numbers = numbers
        self._fields: dict[int, list[tuple[int, memoryview]]] = {}
        for count, (number, kind, _, start, end) in enumerate(walk(data, 0, len(data))):
            if count > _MOST_FIELDS:
                raise LimitError(f"a part of the file has more than {_MOST_FIELDS} nodes, weights or numbers")
            self._fields.setdefault(number, []).append((kind, data[start:end]))

    def has(self, name: str) -> bool:
        return self._numbers[name] in self._fields

    def blobs(self, name: str) -> list[memoryview]:
        found = self._fields.get(self._numbers[name], [])
        if any(kind != SIZED for kind, _ in found):
            raise ModelError(f"the file is damaged: a number stands in the field {name!r}")
        return [content for _, content in found]

    def texts(self, name: str) -> list[str]:
        return [str(blob, errors="backslashreplace") for blob in self.blobs(name)]

    def text(self, name: str) -> str:
        return "".join(self.texts(name)[-1:])

    def messages(self, name: str, numbers: dict[str, int]) -> list[Message]:
        return [Message(blob, numbers) for blob in self.blobs(name)]

    def integers(self, name: str) -> list[int]:
        """Packed or not."""
        found = []
        for _, content in self._fields.get(self._numbers[name], []):
            at = 0
            while at < len(content):
                number, at = varint(content, at, len(content))
                found.append((number + 2**63) % 2**64 - 2**63)
        return found

    def integer(self, name: str) -> int:
        return sum(self.integers(name)[-1:])

    def floats(self, name: str, dtype: DTypeLike) -> Array:
        """Packed or not."""
        raw = b"".join(content for _, content in self._fields.get(self._numbers[name], []))
        if len(raw) % np.dtype(dtype).itemsize:
            raise ModelError(f"the file is damaged: the field {name!r} has {len(raw)} bytes")
        return np.frombuffer(raw, dtype)
