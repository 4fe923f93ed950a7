"""Inputs and outputs as ONNX Runtime describes them, and what it accepts for an input."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sporeling.compat.onnxruntime._errors import Fail, InvalidArgument
from sporeling.compat.onnxruntime._options import SessionOptions
from sporeling.compat.onnxruntime._values import OrtValue, dtype_spelled, spelled
from sporeling.runtime.signature import Port

Size = int | str | None


class NodeArg:
    """As in ONNX Runtime, a scalar and a value of unknown rank both have the shape []."""

    def __init__(self, name: str, type_: str, shape: Sequence[Size] | None) -> None:
        self.name, self.type, self._shape = name, type_, tuple(shape or ())

    @property
    def shape(self) -> list[Size]:
        return list(self._shape)  # programs write their own sizes into it

    def __str__(self) -> str:
        return f"NodeArg(name='{self.name}', type='{self.type}', shape={self.shape})"

    __repr__ = __str__


def declared_inputs(records: Sequence[Any], options: SessionOptions) -> list[NodeArg]:
    """From the header's records, with the sizes that `options` gives to free dimensions."""

    def size(dim: Any, denotation: str) -> Size:
        return (
            dim if isinstance(dim, int) else options._denoted_sizes.get(denotation, options._named_sizes.get(dim, dim))
        )

    return [NodeArg(name, type_, list(map(size, shape or (), meanings))) for name, type_, shape, meanings in records]


def inferred_outputs(records: Sequence[Any], ports: Mapping[str, Port], renamed: Mapping[Any, Size]) -> list[NodeArg]:
    """What the file leaves open is filled in from `ports`. `renamed` has the inputs' sizes under Sporeling's names."""

    def size(declared: Size, found: int | str) -> Size:
        known = found if isinstance(found, int) else renamed.get(found)
        return known if isinstance(known, int) or declared is None else declared

    def output(name: str, type_: str, shape: list[Size] | None) -> NodeArg:
        port = ports[name]
        if port.shape is not None and not port.is_list:
            declared = shape if shape is not None and len(shape) == len(port.shape) else [None] * len(port.shape)
            shape = list(map(size, declared, port.shape))
        if not type_ and port.dtype is not None:
            type_ = f"seq({spelled(port.dtype)})" if port.is_list else spelled(port.dtype)
        return NodeArg(name, type_, shape)

    return [output(*record[:3]) for record in records]


def check_none_missing(feeds: Mapping[str, Any], inputs: Sequence[NodeArg]) -> None:
    given = list(feeds.keys())
    if missing := [arg.name for arg in inputs if arg.name not in feeds and not arg.type.startswith("optional")]:
        raise ValueError(f"the inputs {missing} are missing; the feeds have {given}")


def checked_feeds(feeds: Mapping[str, Any], inputs: Sequence[NodeArg], others: Sequence[NodeArg]) -> dict[str, Any]:
    """`others` may be left out. The errors, and their order, are ONNX Runtime's."""
    check_none_missing(feeds, inputs)
    known = {arg.name: arg for arg in (*inputs, *others)}
    if unknown := [name for name in feeds if name not in known]:
        raise InvalidArgument(f"the model has no input {unknown[0]!r}; its inputs are {list(known)}")
    return {name: _checked(known[name], value) for name, value in feeds.items()}


def _checked(arg: NodeArg, value: Any) -> Any:
    value = value._content if isinstance(value, OrtValue) else value
    type_ = arg.type.removeprefix("optional(").removesuffix(")") if arg.type.startswith("optional") else arg.type
    if value is None and type_ == arg.type:
        raise Fail(f"input {arg.name!r}: expected {arg.type}, got None")
    if value is None or not type_.startswith("tensor"):
        return value
    dtype = dtype_spelled(type_)
    if isinstance(value, list):
        try:
            value = np.array(value, dtype)
        except (ValueError, TypeError, OverflowError) as error:
            raise RuntimeError(f"input {arg.name!r}: the list makes no {type_}: {error}") from None
    elif not isinstance(value, np.ndarray):
        raise RuntimeError(f"input {arg.name!r}: expected a NumPy array or a list, got {type(value).__name__}")
    if value.dtype != dtype and spelled(value.dtype) != type_:
        raise InvalidArgument(f"input {arg.name!r}: expected {type_}, got {spelled(value.dtype)}")
    shape = arg._shape
    if shape and (value.ndim != len(shape) or any(type(a) is int and a != b for a, b in zip(shape, value.shape))):
        raise InvalidArgument(f"input {arg.name!r}: expected the shape {arg.shape}, got {list(value.shape)}")
    return value
