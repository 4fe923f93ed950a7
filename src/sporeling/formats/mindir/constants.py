"""MindIR's tensors and attributes, as arrays and Python values."""

from __future__ import annotations

from typing import Any

import numpy as np

from sporeling.errors import ModelError, UnsupportedError
from sporeling.formats.dtypes import DTypeTable
from sporeling.formats.external import ExternalFiles
from sporeling.formats.mindir.messages import ATTRIBUTE, EXTERNAL_DATA, QUANTIZATION, TENSOR, Message
from sporeling.formats.model import Source
from sporeling.formats.ms.schema import ENUMS
from sporeling.formats.ms.weights import Levels, decode
from sporeling.graph import Array, DType

_CODES: list[Any] = ["f4", "u1", "i1", "u2", "i2", "i4", "i8", "O", "?", "f2", "f8", "u4", "u8", "c8", "c16"]
DTYPES = DTypeTable(dict(enumerate([*_CODES, "bfloat16", "f8"], 1)))
_BOOL, _TUPLE, _LIST = 9, 20, 21
_DEEPEST = 32
_LEVELS = ("scale", "zero_point", "var_corr", "mean_corr", "num_bit")


def tensors_in(attribute: Message, depth: int = 0) -> list[Message]:
    """The tensors that an attribute holds or describes, those of nested tuples too."""
    inner = (tensor for part in _parts(attribute, depth) for tensor in tensors_in(part, depth + 1))
    return [*attribute.messages("tensors", TENSOR), *attribute.messages("t", TENSOR), *inner]


def _parts(attribute: Message, depth: int) -> list[Message]:
    if depth > _DEEPEST:
        raise ModelError("an attribute's tuples are nested too deeply")
    return attribute.messages("values", ATTRIBUTE)


class Constants:
    def __init__(self, source: Source) -> None:
        self.external = ExternalFiles(source)

    def array(self, tensor: Message) -> Array:
        name = tensor.text("name")
        try:
            return self._decode(tensor)
        except ModelError as error:
            raise ModelError(f"tensor {name!r}: {error}") from error

    def levels(self, tensor: Message) -> Levels | None:
        """The quantisation parameters of a weight."""
        for stored in tensor.messages("quant_params", QUANTIZATION)[:1]:
            lists = self.attributes(stored)
            columns = [np.atleast_1d(np.array(lists.get(f"{name}_list"), object)) for name in _LEVELS]
            kinds = {type(item) for column in columns for item in column}
            if len({column.shape for column in columns}) > 1 or not kinds or not kinds <= {int, float}:
                raise UnsupportedError(f"tensor {tensor.text('name')!r} has no linear quantisation parameters")
            return Levels.corrected(*(np.array(column.tolist()) for column in columns))
        return None

    def _decode(self, tensor: Message) -> Array:
        dtype = DTYPES.get(tensor.integer("data_type"))
        scheme = ENUMS["WeightQuantCompressType"].get(tensor.integer("compression"))
        if dtype is None or scheme is None:
            raise ModelError(
                f"type {tensor.integer('data_type')} or compression {tensor.integer('compression')} is unknown"
            )
        data: Any = b""
        if places := tensor.messages("external_data", EXTERNAL_DATA):
            data = self.external.read(places[0].text("location"), *map(places[0].integer, ("offset", "length")))
        elif tensor.has("raw_data"):
            data = tensor.blobs("raw_data")[-1]
        elif dtype.kind == "f":
            listed = [tensor.floats("float_data", "f4"), tensor.floats("double_data", "f8")]
            data = max(listed, key=len).astype(dtype).tobytes()
        elif not dtype.hasobject:
            numbers = [n for field in ("int32_data", "int64_data", "uint64_data") for n in tensor.integers(field)]
            data = np.array(numbers, np.int64).astype(dtype).tobytes()
        shape = tuple(tensor.integers("dims"))
        return decode(np.frombuffer(data, np.uint8), dtype, shape, scheme, self.levels(tensor))

    def value(self, attribute: Message, depth: int = 0) -> Any:
        """A number, a text, an array, an element type or a tuple of those; None for monads and the like."""
        type_, form = attribute.integer("type"), attribute.text("ref_attr_name")
        if type_ in (_TUPLE, _LIST) and "[" not in form:
            return tuple(self.value(part, depth + 1) for part in _parts(attribute, depth))
        # Files before release 1.6 keep a tuple's items in the repeated fields, and spell its form out.
        numbers = attribute.integers("i") + attribute.integers("ints")
        items: list[Any] = [
            *(map(bool, numbers) if type_ == _BOOL else numbers),
            *(number for field in ("f", "floats") for number in attribute.floats(field, "f4").tolist()),
            *(number for field in ("d", "doubles") for number in attribute.floats(field, "f8").tolist()),
            *attribute.texts("s"),
            *attribute.texts("strings"),
            *map(self._tensor_or_type, tensors_in(attribute)),
        ]
        return tuple(items) if "[" in form or len(items) > 1 else next(iter(items), None)

    def _tensor_or_type(self, tensor: Message) -> Array | DType | None:
        holds_data = any(tensor.has(field) for field in TENSOR if field.endswith("_data") or field == "dims")
        return self.array(tensor) if holds_data else DTYPES.get(tensor.integer("data_type"))

    def attributes(self, owner: Message) -> dict[str, Any]:
        """Without the description of a node's result, which is an attribute too."""
        return {
            attribute.text("name"): _without_arrays(self.value(attribute))
            for attribute in owner.messages("attribute", ATTRIBUTE)
            if not describes_result(attribute)
        }


def describes_result(attribute: Message) -> bool:
    is_old = attribute.text("ref_attr_name").startswith("shape:")
    return is_old or (attribute.text("name") == "shape" and bool(tensors_in(attribute)))


def _without_arrays(item: Any) -> Any:
    if isinstance(item, np.ndarray):
        return tuple(item.ravel().tolist()) if item.ndim else item.item()
    return item
