"""Sinks transposes below the operators that do not mind them, until they meet and cancel.

That also brings elementwise work up to the kernel that computes its operand, so that the two fuse.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from sporeling.graph import Graph, Node, Op, Value
from sporeling.ops.elementwise import Elementwise
from sporeling.ops.indexing import Gather
from sporeling.ops.low_precision import CompactMatMul, IntegerConv, IntegerMatMul
from sporeling.ops.movement import Concat, Pad, Reshape, Slice, Transpose
from sporeling.ops.products import MatMul
from sporeling.ops.reduction import Accumulate, ArgReduce, Normalize, Reduce, Softmax
from sporeling.ops.resize import Resize
from sporeling.ops.shapes import broadcast_shapes, inverse_perm
from sporeling.ops.windows import Conv, Pool
from sporeling.passes.facts import ends_a_kernel, fills, leading_to, long_axes, padded_shape, producer
from sporeling.passes.rewriter import Pass, Rewriter

transposes = Pass()

_ALONG_AXES = (Pad, Slice, Reduce, ArgReduce, Accumulate, Resize, Softmax, Normalize)
_INDIFFERENT = (*_ALONG_AXES, Elementwise, Concat, Gather, Reshape)

Perm = tuple[int, ...]
Item = TypeVar("Item")


def may_cancel(b: Rewriter) -> bool:
    """Whether a transpose below the node at hand would go on to meet another, or a reader that takes it as it is."""
    return b.node in b.study(_before_transposes)


def _before_transposes(graph: Graph) -> set[Node]:
    return leading_to(
        graph,
        lambda node: isinstance(node.op, Transpose | Reduce | Conv | IntegerConv | Pool),
        lambda op: isinstance(op, _INDIFFERENT),
    )


def _before_wrapped_windows(graph: Graph) -> set[Node]:
    def wraps(node: Node) -> bool:
        readers = graph.users.get(node.output, ()) if isinstance(node.op, Transpose) else ()
        return any(reader and isinstance(reader.op, Conv | IntegerConv | Pool) for reader in readers)

    return leading_to(graph, wraps, lambda op: isinstance(op, _INDIFFERENT))


@transposes.rule(Transpose)
def reshape_for_transpose_of_units(b: Rewriter, op: Transpose, x: Value) -> Value | None:
    moved = [axis for axis in op.perm if x.shape[axis] != 1]
    return b.reshape(x, op.infer(x.tensor).shape) if moved == sorted(moved) else None


@transposes.rule(Elementwise)
def sink_below_elementwise(b: Rewriter, op: Elementwise, *operands: Value) -> Value | None:
    if not any(isinstance(x.op, Transpose) for x in operands):
        return None
    joint = broadcast_shapes(*(x.shape for x in operands))
    large = [x for x in operands if x.data is None and fills(x.shape, joint)]
    perm = _commonest_perm(b, large) if may_cancel(b) else None
    if perm is None:
        perms = {x.op.perm if isinstance(x.op, Transpose) else None for x in large if ends_a_kernel(b, x)}
        perm = perms.pop() if len(perms) == 1 else None
    return None if perm is None else _sunk(b, op, [_before(b, x, perm) for x in operands], perm)


@transposes.rule(Concat)
def sink_below_concat(b: Rewriter, op: Concat, *parts: Value) -> Value | None:
    perm = _commonest_perm(b, [x for x in parts if x.data is None])
    if perm is None or not may_cancel(b):
        return None
    return _sunk(b, Concat(perm[op.axis]), [b.transpose(x, inverse_perm(perm)) for x in parts], perm)


@transposes.rule(*_ALONG_AXES)
def sink_below_axes(b: Rewriter, op: Op, x: Value, *others: Value) -> Value | None:
    found = producer(x, Transpose)
    if not found or not (isinstance(op, Slice | Reduce | ArgReduce) or may_cancel(b)):
        return None
    transpose, source = found
    return b.apply(transpose, b.apply(_with_axes_before(op, transpose.perm), source, *others))


@transposes.rule(Gather)
def sink_below_gather(b: Rewriter, op: Gather, x: Value, indices: Value) -> Value | None:
    if not (found := producer(x, Transpose)) or not may_cancel(b):
        return None
    perm, axis = found[0].perm, found[0].perm[op.axis]
    places = [range(p, p + indices.rank) if p == axis else [p + (indices.rank - 1) * (p > axis)] for p in perm]
    return b.transpose(b.gather(found[1], indices, axis), [place for run in places for place in run])


@transposes.rule(MatMul, IntegerMatMul, CompactMatMul)
def sink_below_product(b: Rewriter, op: Op, left: Value, right: Value, *others: Value) -> Value | None:
    """Weights treat each row alike, wherever it is."""
    found = producer(left, Transpose)
    if not found or right.data is None or right.rank != 2 or found[0].perm[-1] != left.rank - 1:
        return None
    return b.apply(found[0], b.apply(op, found[1], right, *others))


@transposes.rule(MatMul)
def weights_on_the_right(b: Rewriter, op: MatMul, left: Value, right: Value) -> Value | None:
    """`W @ x^T` is `(x @ W^T)^T`."""
    found = producer(right, Transpose)
    if not found or left.data is None or left.rank != 2 or found[0].perm[-2] != right.rank - 1:
        return None
    return b.move_axis(b.matmul(b.move_axis(right, -1, -2), b.transpose(left, (1, 0))), -1, -2)


def _commonest_perm(b: Rewriter, values: Sequence[Value]) -> Perm | None:
    """The transpose that most of the values have come through. It wins a tie if a convolution ahead will undo it."""
    perms = [x.op.perm for x in values if isinstance(x.op, Transpose)]
    if not perms:
        return None
    best = max(perms, key=Counter(perms).__getitem__)
    lead = perms.count(best) - sum(not isinstance(x.op, Transpose) and len(long_axes(x.shape)) > 1 for x in values)
    return best if lead > 0 or (lead == 0 and b.node in b.study(_before_wrapped_windows)) else None


def _sunk(b: Rewriter, op: Op, inputs: Sequence[Value], perm: Perm) -> Value:
    if any(isinstance(x.op, Transpose) for x in inputs):  # past the rules, which might sink these in turn, and so on
        return b.transpose(b.record(op, inputs, op.result_types(*(x.type for x in inputs)))[0], perm)
    return b.transpose(b.apply(op, *inputs), perm)


def _before(b: Rewriter, operand: Value, perm: Perm) -> Value:
    if not long_axes(operand.shape):
        return operand
    return b.transpose(b.reshape(operand, padded_shape(operand.shape, len(perm))), inverse_perm(perm))


def _with_axes_before(op: Any, perm: Perm) -> Op:
    """The operator that does to a tensor what `op` does to its transpose."""

    def moved(items: Sequence[Item]) -> tuple[Item, ...]:
        return tuple(items[axis] for axis in inverse_perm(perm))

    match op:
        case Pad(before, after, mode):
            return Pad(moved(before), moved(after), mode)
        case Slice(starts, sizes, steps):
            return Slice(moved(starts), moved(sizes), moved(steps))
        case Resize(axes):
            return replace(op, axes=tuple(perm[axis] for axis in axes))
        case Reduce() | Normalize():
            return replace(op, axes=tuple(sorted(perm[axis] for axis in op.axes)))
    return replace(op, axis=perm[op.axis])
