"""Lets transposes sink below reshapes, and lifts work above reshapes, crops and joins, to the kernel before them."""

from __future__ import annotations

from dataclasses import replace

from sporeling.graph import Shape, Value, dims
from sporeling.ops.elementwise import Elementwise
from sporeling.ops.movement import Concat, Reshape, Slice, Transpose
from sporeling.ops.products import MatMul
from sporeling.ops.reduction import Normalize, Reduce, Softmax
from sporeling.ops.shapes import broadcast_shapes, inverse_perm
from sporeling.ops.windows import Conv, Window
from sporeling.passes.facts import VIEWS, ends_a_kernel, fills, inputs_of, long_axes, padded_shape, producer, typical
from sporeling.passes.regrouping import Regrouping, regroup
from sporeling.passes.rewriter import Pass, Rewriter
from sporeling.passes.transposes import may_cancel

reshapes = Pass()

_LARGEST_REORDERED_WEIGHTS = 1 << 22  # elements; beyond that, copying them costs more than many runs save


class Shuffle:
    """A reshape of a transpose, as: split `source` into fine axes, reorder those, and merge them."""

    def __init__(self, source: Value, perm: tuple[int, ...], regrouping: Regrouping) -> None:
        stored = [part for axis in inverse_perm(perm) for part in regrouping.before[axis]]
        self.source = source
        self.fine = tuple(regrouping.fine[part] for part in stored)
        self.groups = [tuple(map(stored.index, group)) for group in regrouping.after]  # of each axis of the result

    @staticmethod
    def of(x: Value, shape: Shape) -> Shuffle | None:
        found = producer(x, Transpose)
        regrouping = found and regroup(x.shape, shape)
        return Shuffle(found[1], found[0].perm, regrouping) if found and regrouping else None

    @staticmethod
    def behind(value: Value) -> Shuffle | None:
        found = producer(value, Reshape)
        return found and Shuffle.of(found[1], value.shape)

    @property
    def copies(self) -> bool:
        return any(group != tuple(range(group[0], group[0] + len(group))) for group in self.groups if group)

    def unmerged(self, b: Rewriter, source: Value, groups: list[tuple[int, ...]]) -> Value:
        return b.transpose(b.reshape(source, self.fine), [part for group in groups for part in group])


@reshapes.rule(Reshape)
def sink_transpose_below_reshape(b: Rewriter, op: Reshape, x: Value) -> Value | None:
    """Reshape in the order in which the axes are stored, and transpose after that."""
    shuffle = Shuffle.of(x, op.shape)
    if shuffle is None or (shuffle.copies and not may_cancel(b)):
        return None
    long = [axis for axis, group in enumerate(shuffle.groups) if group]
    stored = iter(sorted(long, key=lambda axis: max(shuffle.groups[axis])))
    order = [next(stored) if group else axis for axis, group in enumerate(shuffle.groups)]
    if order == sorted(order):
        return None
    parts = shuffle.unmerged(b, shuffle.source, [shuffle.groups[axis] for axis in order])
    return b.transpose(b.reshape(parts, [op.shape[axis] for axis in order]), inverse_perm(order))


@reshapes.rule(Reshape)
def merge_shuffles(b: Rewriter, op: Reshape, x: Value) -> Value | None:
    """Two reshapes that each copy a transpose become one."""
    found = producer(x, Transpose)
    first = found and b.is_private(x) and b.is_private(found[1]) and Shuffle.behind(found[1])
    if not found or not first or not (second := Shuffle.of(x, op.shape)) or not second.copies:
        return None
    return b.reshape(first.unmerged(b, first.source, [first.groups[axis] for axis in found[0].perm]), op.shape)


@reshapes.rule(MatMul)
def reorder_weights_for_flatten(b: Rewriter, op: MatMul, x: Value, weights: Value) -> Value | None:
    if weights.data is None or weights.rank != 2 or weights.data.size > _LARGEST_REORDERED_WEIGHTS:
        return None
    if not b.is_private(x) or not (shuffle := Shuffle.behind(x)):
        return None
    *rows, depth = shuffle.groups
    if [part for group in (*rows, sorted(depth)) for part in group] != list(range(len(shuffle.fine))):
        return None
    split = b.reshape(weights, [*(shuffle.fine[part] for part in depth), weights.shape[1]])
    reordered = b.reshape(b.transpose(split, [*inverse_perm(depth), len(depth)]), weights.shape)
    return b.matmul(b.reshape(shuffle.source, x.shape), reordered)


@reshapes.rule(Conv)
def lift_pointwise_conv_above_shuffle(b: Rewriter, op: Conv, x: Value, weights: Value) -> Value | None:
    """Then fewer channels are shuffled, and perhaps just once."""
    if op != Conv((Window(1),) * len(op.windows)) or not b.is_private(x):
        return None
    shuffle = Shuffle.behind(x)
    if not shuffle or not shuffle.copies or shuffle.groups[-1] != (len(shuffle.fine) - 1,):
        return None
    if not dims.at_least(x.shape[-1], weights.shape[0]):
        return None
    matrix = b.transpose(b.reshape(weights, (weights.shape[0], x.shape[-1])), (1, 0))
    result = b.matmul(b.reshape(shuffle.source, (dims.product(shuffle.fine[:-1]), x.shape[-1])), matrix)
    shuffle.fine = (*shuffle.fine[:-1], weights.shape[0])
    return b.reshape(shuffle.unmerged(b, result, shuffle.groups), (*x.shape[:-1], weights.shape[0]))


@reshapes.rule(Normalize, Softmax, Reduce)
def lift_rows_above_reshape(b: Rewriter, op: Normalize | Softmax | Reduce, x: Value) -> Value | None:
    if not (found := producer(x, Reshape)) or not (regrouping := regroup(found[1].shape, x.shape)):
        return None
    source, axes = found[1], [op.axis] if isinstance(op, Softmax) else op.axes
    transposed = isinstance(source.op, Transpose)
    if transposed and not (b.is_private(x) and (isinstance(op, Reduce) or may_cancel(b))):
        return None
    before = regrouping.axes_before(axes)
    if before is None and transposed:  # a group norm
        source, before = b.reshape(source, regrouping.fine), regrouping.parts(axes)
    if not before or (isinstance(op, Softmax) and len(before) > 1):
        return None
    if isinstance(source.op, Reshape) and source.shape == x.shape:
        return None
    lifted = replace(op, axis=before[0]) if isinstance(op, Softmax) else replace(op, axes=before)
    return b.reshape(b.apply(lifted, source), op.infer(x.tensor).shape)


@reshapes.rule(Elementwise)
def lift_elementwise_above_reshape(b: Rewriter, op: Elementwise, *operands: Value) -> Value | None:
    if not any(isinstance(x.op, Reshape) for x in operands):
        return None
    joint = broadcast_shapes(*(x.shape for x in operands))
    large = [x for x in operands if x.data is None and fills(x.shape, joint)]
    reshaped = [x for x in large if isinstance(x.op, Reshape)]
    if any(x not in reshaped and (isinstance(x.op, VIEWS) or ends_a_kernel(b, x)) for x in large):
        return None  # it would lose its place in that kernel, or that view would have to be copied
    for lead in sorted(reshaped, key=lambda x: not ends_a_kernel(b, x)):
        (source,) = inputs_of(lead, Reshape)
        is_squeeze = long_axes(source.shape) == long_axes(lead.shape) and not isinstance(source.op, VIEWS)
        if not is_squeeze and not ends_a_kernel(b, lead):
            continue
        regrouping = regroup(source.shape, lead.shape)
        moved = [_operand_before(b, x, source.shape, joint, regrouping) for x in operands]
        if None not in moved:
            return b.reshape(b.apply(op, *filter(None, moved)), joint)
    return None


def _operand_before(b: Rewriter, x: Value, before: Shape, joint: Shape, regrouping: Regrouping | None) -> Value | None:
    if fills(padded_shape(x.shape, len(joint)), joint):
        return b.reshape(x, before)
    if x.size == 1:
        return b.reshape(x, ())
    return regrouping.operand_before(b, x) if regrouping else None


@reshapes.rule(Elementwise)
def lift_elementwise_above_crop(b: Rewriter, op: Elementwise, *operands: Value) -> Value | None:
    x = _only_computed(operands)
    if x is None or not (found := producer(x, Slice)) or not ends_a_kernel(b, x):
        return None
    crop, source = found
    cut = [axis for axis in range(x.rank) if (crop.sizes[axis], crop.steps[axis]) != (source.shape[axis], 1)]
    if 4 * typical(x.size) <= 3 * typical(source.size) or _constants_vary(operands, x.rank, cut):
        return None
    return b.apply(crop, b.apply(op, *(source if operand is x else operand for operand in operands)))


@reshapes.rule(Elementwise)
def lift_elementwise_above_concat(b: Rewriter, op: Elementwise, *operands: Value) -> Value | None:
    x = _only_computed(operands)
    if x is None or not isinstance(x.op, Concat) or not b.is_private(x):
        return None
    axis, parts = x.op.axis, inputs_of(x, Concat)
    if not all(part.data is not None or ends_a_kernel(b, part) for part in parts):
        return None
    if not all(isinstance(part.shape[axis], int) for part in parts):
        return None

    def share(operand: Value, index: int) -> Value:
        if operand is x:
            return parts[index]
        if not _constants_vary((operand,), x.rank, [axis]):
            return operand
        start = sum(part.shape[axis] for part in parts[:index])
        return b.narrow(operand, axis - x.rank, start, parts[index].shape[axis])

    return b.concat([b.apply(op, *(share(operand, i) for operand in operands)) for i in range(len(parts))], axis)


def _only_computed(operands: tuple[Value, ...]) -> Value | None:
    """The operand among constants, if they do not stretch it."""
    computed = [x for x in operands if x.data is None]
    if len(computed) != 1 or not isinstance(computed[0].op, Slice | Concat):
        return None
    return computed[0] if broadcast_shapes(*(x.shape for x in operands)) == computed[0].shape else None


def _constants_vary(operands: tuple[Value, ...], rank: int, axes: list[int]) -> bool:
    return any(padded_shape(x.shape, rank)[axis] != 1 for x in operands if x.data is not None for axis in axes)
