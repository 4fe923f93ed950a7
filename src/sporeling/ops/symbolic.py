"""The passage between tensors and symbolic dimensions, and arithmetic on tensors that hold dimensions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sporeling.errors import ModelError
from sporeling.graph import Array, Check, Dim, DType, Expr, Op, Shape, TensorType, Value, dims
from sporeling.graph.types import BOOL, FLOAT32, FLOAT64, INT32, INT64, is_float, is_integer
from sporeling.limits import LimitError
from sporeling.ops.elementwise import Cast, Map, Where
from sporeling.ops.indexing import Gather
from sporeling.ops.reduction import Reduce
from sporeling.ops.shapes import numbers

_MOST_ELEMENTS = 64
_DEEPEST = 128  # a more complex dimension is computed while running
_CARRIERS = (BOOL, INT32, INT64, FLOAT32, FLOAT64)


@dataclass(frozen=True)
class Dims(Op):
    """A small tensor whose elements are dimensions."""

    values: Shape
    shape: tuple[int, ...]
    dtype: DType = INT64

    def infer(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def reference(self) -> Array:
        wrapped = [(item + 2**63) % 2**64 - 2**63 for item in numbers(self.values)]  # as int64 arithmetic would
        return np.array(wrapped, np.int64).astype(self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class Bind(Op):
    """Gives each symbol an element of an integer tensor, saturated to `dims.LARGEST` either way. Has no result."""

    targets: tuple[Expr, ...]

    @property
    def binds(self) -> tuple[Expr, ...]:
        return self.targets

    def infer(self, x: TensorType) -> tuple[()]:
        if not is_integer(x.dtype) or x.size != len(self.targets):
            raise ModelError(f"expected {len(self.targets)} integers, got {x}")
        return ()

    def reference(self, x: Array) -> tuple[()]:
        return ()


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, ... `count - 1`, as int64."""

    count: Dim

    def infer(self) -> TensorType:
        return TensorType(INT64, (self.count,))

    def requires(self) -> Iterator[Check]:
        yield Check(self.count, ">=", 0, "the length of the range")

    def reference(self) -> Array:
        return np.arange(*numbers([self.count]), dtype=np.int64)


def contents(value: Value) -> Array | None:
    """The elements of a small tensor as an object array of dimensions, if they are known and whole."""
    if isinstance(value.op, Dims):
        return _objects(value.op.values).reshape(value.op.shape)
    data = value.data
    if data is None or data.size > _MOST_ELEMENTS or data.dtype not in _CARRIERS:
        return None
    if is_float(data.dtype) and not all(abs(item) < 2**24 and item.is_integer() for item in data.ravel().tolist()):
        return None
    return _objects([int(item) for item in data.flat]).reshape(data.shape)


def fold_dims(op: Op, inputs: Sequence[Value], result: TensorType) -> Array | None:
    """The result of `op` as an object array of dimensions, where that follows from its inputs."""
    if not inputs or not isinstance(result.size, int) or result.size > _MOST_ELEMENTS or result.dtype not in _CARRIERS:
        return None
    known = [contents(value) for value in inputs]
    arrays = [array for array in known if array is not None]
    if len(arrays) < len(inputs):
        return None
    if op.moves_data and not op.symbols:
        return np.asarray(op.reference(*arrays), object)
    if isinstance(op, Gather) and inputs[1].data is not None:
        return op.reference(arrays[0], inputs[1].data)
    if isinstance(op, Reduce) and op.function in ("sum", "prod") and arrays[0].size:
        return np.asarray(getattr(np, op.function)(arrays[0], op.axes, keepdims=True), object)
    if (function := _arithmetic(op, inputs[-1].dtype)) is None:
        return None
    try:
        folded = [function(*items) for items in np.broadcast(*arrays)]
    except LimitError:
        return None
    if any(dims.depth(x) > _DEEPEST or (op == Map("mul") and _is_no_size(x, result.dtype)) for x in folded):
        return None
    return _objects(folded).reshape(numbers(result.shape))


def _is_no_size(product: Dim, dtype: DType) -> bool:
    """A huge factor makes a hash or a mask, which must wrap or round as tensors do. Dimensions do neither."""
    return isinstance(product, Expr) and dims.largest_factor(product) >= 2 ** (32 if dtype.itemsize == 8 else 24)


def _objects(items: Sequence[Dim]) -> Array:
    return np.fromiter(items, object, len(items))


def _truncating_div(a: Dim, b: Dim) -> Dim:
    if dims.at_least(a, 0) and dims.at_least(b, 0):
        return dims.floor_div(a, b)
    return dims.clamp(b, -1, 1) * _divide_by_positive(a, dims.maximum(b, -b))


def _divide_by_positive(a: Dim, b: Dim) -> Dim:
    return dims.floor_div(dims.maximum(a, 0), b) - dims.floor_div(dims.maximum(-a, 0), b)


_ANY_TYPE: dict[str, Callable[..., Dim]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "neg": lambda a: -a,
    "abs": lambda a: dims.maximum(a, -a),
    "floor": lambda a: a,
    "ceil": lambda a: a,
    "min": dims.minimum,
    "max": dims.maximum,
    "clip": dims.clamp,
    "equal": dims.equal,
    "not_equal": lambda a, b: 1 - dims.equal(a, b),
    "less": dims.less,
    "greater": lambda a, b: dims.less(b, a),
    "less_equal": lambda a, b: dims.less(a, b + 1),
    "greater_equal": lambda a, b: dims.less(b, a + 1),
}
_INTEGER: dict[str, Callable[..., Dim]] = {"div": _truncating_div, "floor_div": dims.floor_div, "mod": dims.modulo}
_LOGIC: dict[str, Callable[..., Dim]] = {"and": dims.minimum, "or": dims.maximum, "not": lambda a: 1 - a}


def _arithmetic(op: Op, dtype: DType) -> Callable[..., Dim] | None:
    if isinstance(op, Where):
        return dims.select
    if isinstance(op, Cast):
        return (lambda a: 1 - dims.equal(a, 0)) if op.dtype == BOOL else (lambda a: a)
    if not isinstance(op, Map):
        return None
    special = _LOGIC if dtype == BOOL else _INTEGER if is_integer(dtype) else {}
    return _ANY_TYPE.get(op.function) or special.get(op.function)


def as_dim(scalar: Value) -> Dim | None:
    known = contents(scalar)
    return None if known is None else known.item()
