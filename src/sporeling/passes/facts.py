"""Questions that rules ask about values."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from sporeling.graph import Array, Dim, Graph, Node, Op, Shape, Value, dims
from sporeling.graph.types import FLOAT32, FLOAT64, STRING, is_float
from sporeling.ops.elementwise import Cast, Elementwise, Map, Quantize
from sporeling.ops.formulas import FORMULAS
from sporeling.ops.movement import Expand, Reshape, Slice, Transpose
from sporeling.passes.rewriter import Rewriter

VIEWS = (Reshape, Transpose, Slice, Expand)
WIDE_FLOATS = (FLOAT32, FLOAT64)  # narrower ones have too little range and precision for constants to be merged

_ROUNDINGS = {"floor", "ceil", "trunc", "rint", "round_away"}
_STEPS = {*_ROUNDINGS, "floor_div", "mod", "fmod", "sign"}

Kind = TypeVar("Kind", bound=Op)


def producer(value: Value, kind: type[Kind]) -> tuple[Kind, Value] | None:
    """The operator that computes `value` and its first input, if it is of this class."""
    node = value.node
    return (node.op, node.inputs[0]) if node is not None and isinstance(node.op, kind) else None


def inputs_of(value: Value, kind: type[Op] | str) -> tuple[Value, ...]:
    """The inputs of the operator of this class, or `Map` of this name, that computes `value`; else none."""
    node = value.node
    if node is None:
        return ()
    if isinstance(kind, str):
        return node.inputs if isinstance(node.op, Map) and node.op.function == kind else ()
    return node.inputs if isinstance(node.op, kind) else ()


def scalar(value: Value) -> float | None:
    """The number in a real constant of one element."""
    data = value.data
    return None if data is None or data.size != 1 or data.dtype == STRING or data.dtype.kind == "c" else data.item()


def is_whole(value: Value, depth: int = 4) -> bool:
    """Whether it is sure to hold no fractions."""
    if not is_float(value.dtype):
        return True
    if value.data is not None:
        return bool((np.rint(value.data) == value.data).all())
    if value.node is None or depth == 0:
        return False
    match value.op:
        case Map(function) if function in _ROUNDINGS:
            return True
        case Map("add" | "sub" | "neg" | "clip" | "min" | "max") | Cast() | Reshape() | Transpose():
            return all(is_whole(x, depth - 1) for x in value.node.inputs)
    return False


def with_constant(values: tuple[Value, ...]) -> tuple[Value, Array] | None:
    """Of the two operands of a commutative function: the computed one, and the constant."""
    for x, constant in (values, values[::-1]) if values else ():
        if constant.data is not None and x.data is None:
            return x, constant.data
    return None


def padded_shape(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def long_axes(shape: Shape) -> Shape:
    """The lengths that are not 1."""
    return tuple(dim for dim in shape if dim != 1)


def fills(shape: Shape, joint: Shape) -> bool:
    """Whether an operand of this shape has an element of its own for each one of the `joint` result."""
    return len(shape) == len(joint) and all(dim != 1 or to == 1 for dim, to in zip(shape, joint))


def unexpanded(b: Rewriter, x: Value) -> Value:
    """What `x` repeats, if plain broadcasting would repeat it in the same way; else `x`."""
    if x.data is not None and x.data.size > 1:  # an Expand that was folded is a view that steps by 0
        small = x.data[tuple(slice(None if stride else 1) for stride in x.data.strides)]
        return x if small.size == x.data.size else b.constant(small)
    if not (found := producer(x, Expand)):
        return x
    source = found[1]  # a symbol in it may turn out to be 1, which only an Expand stretches
    return source if all(dim in (1, to) for dim, to in zip(padded_shape(source.shape, x.rank), x.shape)) else x


def typical(dim: Dim) -> int:
    """For weighing costs. Symbols count as large, so that a fixed margin around them counts for little."""
    return dims.estimate(dim, 1 << 16)


def ends_a_kernel(b: Rewriter, value: Value) -> bool:
    """Whether elementwise work on `value` could join the kernel that computes it, views in between aside."""
    for _ in range(8):
        if value.node is None or not b.is_private(value):
            return False
        if not isinstance(value.op, Reshape | Transpose | Slice):
            return not isinstance(value.op, Expand)
        value = value.node.inputs[0]
    return False


def leading_to(graph: Graph, is_goal: Callable[[Node], bool], through: Callable[[Op], bool]) -> set[Node]:
    """The nodes whose results reach a goal through nothing but the given operators."""
    found: set[Node] = set()
    wanted: set[Value] = set()
    for node in reversed(graph.nodes):
        reaches = not wanted.isdisjoint(node.outputs)
        if reaches:
            found.add(node)
        if is_goal(node) or (reaches and through(node.op)):
            wanted.update(node.inputs)
    return found


def may_round_differently(b: Rewriter) -> bool:
    """False where a step function would blow the last bit up: `floor(x / 3)` is not `floor(x * (1 / 3))`."""
    return b.node not in b.study(_before_steps)


def _before_steps(graph: Graph) -> set[Node]:
    return leading_to(graph, _is_step, lambda op: op.moves_data or isinstance(op, Elementwise))


def _is_step(node: Node) -> bool:
    match node.op:
        case Map(function):
            return function in _STEPS or (FORMULAS[function].is_test and function != "is_nan")
        case Cast(dtype):
            return not is_float(dtype)
    return isinstance(node.op, Quantize)
