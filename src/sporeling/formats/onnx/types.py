"""ONNX's declared types as ours."""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np

from sporeling.errors import ModelError
from sporeling.formats.onnx.messages import TypeProto
from sporeling.graph import Dim, DType, Expr, ListType, OptionalType, TensorType, Type, UnknownType
from sporeling.graph.dims import LARGEST, symbol
from sporeling.limits import expect_rank

_NO_NAME = re.compile(r"\W*|-\d+|none|null|unk|unknown|dynamic", re.IGNORECASE)  # what exporters write for "any"
_PLAIN = dict(enumerate(["f4", "u1", "i1", "u2", "i2", "i4", "i8", "O", "?", "f2", "f8", "u4", "u8"], 1))


def element_type(code: int) -> DType:
    if code in _PLAIN:
        return np.dtype(_PLAIN[code])
    from onnx import helper

    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ModelError(f"{code} is not an element type") from None


def is_name(text: str) -> bool:
    return isinstance(text, str) and not _NO_NAME.fullmatch(text)


def declared_type(proto: TypeProto, named: Callable[[str], Expr] = symbol) -> Type:
    """`named` gives the symbol for a dimension's name. Maps, and what is not declared, are `UnknownType`."""
    match proto.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type" as kind:
            tensor = getattr(proto, kind)
            if not tensor.elem_type or not tensor.HasField("shape"):
                return UnknownType(element_type(tensor.elem_type) if tensor.elem_type else None)
            expect_rank(len(tensor.shape.dim))
            shape: list[Dim] = []
            for dim in tensor.shape.dim:
                if dim.dim_value > LARGEST:
                    raise ModelError(f"the declared dimension {dim.dim_value} is too large")
                fixed = dim.HasField("dim_value") and dim.dim_value >= 0
                shape.append(dim.dim_value if fixed else named(dim.dim_param) if is_name(dim.dim_param) else symbol())
            return TensorType(element_type(tensor.elem_type), tuple(shape))
        case "sequence_type":
            item = declared_type(proto.sequence_type.elem_type)
            if isinstance(item, TensorType):
                return ListType(item.dtype, tuple(dim if isinstance(dim, int) else None for dim in item.shape))
            if isinstance(item, UnknownType) and item.dtype is not None:
                return ListType(item.dtype)
        case "optional_type":
            item = declared_type(proto.optional_type.elem_type)
            return item if isinstance(item, OptionalType) else OptionalType(item)
    return UnknownType()


def type_proto(type_: Type) -> TypeProto:
    """The way back, without the names of dimensions."""
    from onnx import helper

    if isinstance(type_, OptionalType):
        return helper.make_optional_type_proto(type_proto(type_.item))
    if type_.dtype is None:
        return TypeProto()
    shape = type_.shape if isinstance(type_, TensorType) else type_.item_shape if isinstance(type_, ListType) else None
    sizes = None if shape is None else [dim if isinstance(dim, int) else None for dim in shape]
    tensor = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(type_.dtype), sizes)
    return helper.make_sequence_type_proto(tensor) if isinstance(type_, ListType) else tensor
