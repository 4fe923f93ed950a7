"""Recognises attention, and strips its operands of the scales and copies that exporters wrap them in."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from sporeling.graph import Shape, Value
from sporeling.ops.elementwise import Where
from sporeling.ops.movement import Reshape, Transpose
from sporeling.ops.products import Attention, MatMul
from sporeling.ops.reduction import Softmax
from sporeling.passes.facts import VIEWS, fills, inputs_of, long_axes, padded_shape, producer, scalar, unexpanded
from sporeling.passes.masks import ABSORBING, NEGLIGIBLE
from sporeling.passes.regrouping import regroup
from sporeling.passes.rewriter import Pass, Rewriter

attention = Pass()
attention_results = Pass()  # works against the sinking of transposes, so it comes after that

_MOST_STEPS = 10  # between the product of queries and keys, and the softmax
_SCALES = (1e-9, 1e9)


@dataclass
class _Scores:
    """`scale * q @ k^T + bias`, seen in `shape`. `shape` may split or merge the batch axes of the product."""

    product: Value
    shape: Shape
    scale: float = 1.0
    bias: Value | None = None
    live_rows: list[Value] = field(default_factory=list)  # masks, outside which a row's own scores do not count


@attention.rule(MatMul)
def fuse_attention(b: Rewriter, op: MatMul, weights: Value, v: Value) -> Value | None:
    normal, guarded = _without_nan_guard(_before_batch_reshape(b, weights))
    normal = _before_batch_reshape(b, normal)
    found = producer(normal, Softmax)
    if not found or found[0] != Softmax(normal.rank - 1) or not b.is_private(weights) or b.uses(normal) > 1 + guarded:
        return None
    scores = _scores(b, found[1], _MOST_STEPS)
    result = op.infer(weights.tensor, v.tensor).shape
    if scores is None or not fills(weights.shape[:-2], result[:-2]):
        return None
    batch = scores.shape[:-2]
    q, keys = (_rebatched(b, x, scores.product.shape[:-2], batch) for x in inputs_of(scores.product, MatMul))
    values = _rebatched(b, v, weights.shape[:-2], batch)
    if q is None or keys is None or values is None:
        return None
    for mask in scores.live_rows:
        q = b.where(b.reduce("max", mask, [-1]), q, 0)
    bias = [] if scores.bias is None else [scores.bias]
    fused = Attention(scores.scale, zero_masked=guarded, zero_nan=guarded)  # a user's back end may know only the first
    return b.reshape(b.apply(fused, q, b.move_axis(keys, -1, -2), values, *bias), result)


def _without_nan_guard(weights: Value) -> tuple[Value, bool]:
    """PyTorch writes `where(isnan(p), 0, p)` for the rows that see no key."""
    match inputs_of(weights, Where):
        case (test, zero, normal) if scalar(zero) == 0 and inputs_of(test, "is_nan") == (normal,):
            return normal, True
    return weights, False


def _before_batch_reshape(b: Rewriter, x: Value) -> Value:
    found = producer(x, Reshape)
    return found[1] if found and b.is_private(x) and found[1].shape[-2:] == x.shape[-2:] else x


def _rebatched(b: Rewriter, x: Value, old: Shape, new: Shape) -> Value | None:
    """Matrices that broadcast against the `old` batch axes, for the `new` ones."""
    if old == new:
        return x
    batch = padded_shape(x.shape[:-2], len(old))
    if fills(batch, old):
        return b.reshape(x, (*new, *x.shape[-2:]))
    regrouping = regroup(new, old)
    shape = regrouping.shape_before(batch) if regrouping else None
    return None if shape is None else b.reshape(x, (*shape, *padded_shape(x.shape, 2)[-2:]))


def _scores(b: Rewriter, x: Value, steps: int) -> _Scores | None:
    if x.node is None or not b.is_private(x) or steps == 0:
        return None
    if isinstance(x.op, MatMul):
        return _Scores(x, x.shape)
    if (source := _before_batch_reshape(b, x)) is not x:
        return _scores(b, source, steps - 1)
    for index, operand in enumerate(x.node.inputs if x.op and x.op.kind in _STEPS else ()):
        if operand.shape[-2:] and fills(operand.shape, x.shape) and (scores := _scores(b, operand, steps - 1)):
            others = x.node.inputs[:index] + x.node.inputs[index + 1 :]
            if _STEPS[x.node.op.kind](b, scores, operand.shape, index, *others):
                return scores
    return None


def _scale(b: Rewriter, scores: _Scores, shape: Shape, index: int, factor: Value, power: int = 1) -> bool:
    number = scalar(factor)
    if number is None or not _SCALES[0] < number < _SCALES[1] or scores.live_rows or (power < 0 and index):
        return False
    scores.scale *= number**power
    scores.bias = scores.bias and b.map("mul", scores.bias, number**power)
    return True


def _add(b: Rewriter, scores: _Scores, shape: Shape, index: int, term: Value) -> bool:
    if scores.live_rows or not _move_to(b, scores, shape):
        return False
    scores.bias = term if scores.bias is None else b.map("add", scores.bias, term)
    return True


def _select(b: Rewriter, scores: _Scores, shape: Shape, index: int, mask: Value, fill: Value) -> bool:
    """A fill becomes a bias if adding a score to it changes nothing, or nothing that a softmax could tell."""
    number = scalar(fill)
    if number is None or not number <= NEGLIGIBLE or scores.live_rows or not _move_to(b, scores, shape):
        return False
    kept = scores.bias or b.constant(0, fill.dtype)
    if number > ABSORBING:
        if scores.bias is not None or mask.rank == 0:
            return False
        scores.live_rows.append(mask if index == 1 else b.map("not", mask))
    scores.bias = b.where(mask, kept, fill) if index == 1 else b.where(mask, fill, kept)
    return True


def _clamp(b: Rewriter, scores: _Scores, shape: Shape, index: int, floor: Value) -> bool:
    number = scalar(floor)
    if number is None or not number <= ABSORBING or scores.bias is None:
        return False
    scores.bias = b.map("max", scores.bias, b.reshape(floor, ()))
    return True


def _move_to(b: Rewriter, scores: _Scores, shape: Shape) -> bool:
    if scores.bias is not None:
        scores.bias = _rebatched(b, scores.bias, scores.shape[:-2], shape[:-2])
        if scores.bias is None:
            return False
    scores.shape = shape
    return True


_STEPS: dict[str, Callable[..., bool]] = {
    "Mul": _scale,
    "Div": partial(_scale, power=-1),
    "Add": _add,
    "Where": _select,
    "Max": _clamp,
}


@attention.rule(Attention)
def take_over_scales(b: Rewriter, op: Attention, q: Value, k: Value, *others: Value) -> Value | None:
    (plain_q, first), (plain_k, second) = _unscaled(b, q), _unscaled(b, k)
    if plain_q is q and plain_k is k:
        return None
    return b.apply(replace(op, scale=op.scale * first * second), plain_q, plain_k, *others)


def _unscaled(b: Rewriter, x: Value, views: int = 4) -> tuple[Value, float]:
    if x.node is None or not b.is_private(x):
        return x, 1
    if isinstance(x.op, VIEWS) and views:
        source, scale = _unscaled(b, x.node.inputs[0], views - 1)
        return (x, 1) if source is x.node.inputs[0] else (b.apply(x.op, source), scale)
    product, quotient = inputs_of(x, "mul"), inputs_of(x, "div")
    for pair, power in ((product, 1), (product[::-1], 1), (quotient, -1)):
        if pair and pair[0].shape == x.shape and _SCALES[0] < (number := scalar(pair[1]) or 0) < _SCALES[1]:
            return pair[0], number**power
    return x, 1


@attention.rule(Attention)
def unfold_heads(b: Rewriter, op: Attention, *operands: Value) -> Value | None:
    """Merging the batch axes of strided heads, or of shared ones, takes a copy. Keep them apart."""
    result = op.infer(*(x.tensor for x in operands)).shape
    for x in operands:
        found = producer(x, Reshape)
        if not found or not isinstance(found[1].op, VIEWS) or not fills(x.shape[:-2], result[:-2]):
            continue
        source = found[1]
        if len(long_axes(source.shape)) > len(long_axes(x.shape)) and source.shape[-2:] == x.shape[-2:]:
            moved = [_rebatched(b, operand, result[:-2], source.shape[:-2]) for operand in operands]
            if None not in moved:
                return b.reshape(b.apply(op, *filter(None, moved)), result)
    return None


@attention.rule(Attention)
def broadcast_operands(b: Rewriter, op: Attention, q: Value, k: Value, v: Value, *bias: Value) -> Value | None:
    """Grouped heads share keys, and all heads a mask, without an Expand."""
    small = [unexpanded(b, x) for x in (k, v)]
    small = [x if x.shape[-2:] == given.shape[-2:] else given for x, given in zip(small, (k, v))]
    small += [unexpanded(b, x) for x in bias]
    if small == [k, v, *bias]:
        return None
    return b.expand(b.apply(op, q, *small), op.infer(*(x.tensor for x in (q, k, v, *bias))).shape)


@attention_results.rule(Transpose)
def transpose_before_merging_heads(b: Rewriter, op: Transpose, x: Value) -> Value | None:
    """The kernel can write through a transpose that follows it directly."""
    found = producer(x, Reshape)
    if not found or not isinstance(found[1].op, Attention) or not b.is_private(x):
        return None
    source = found[1]
    if not (regrouping := regroup(source.shape, x.shape)) or any(len(group) > 1 for group in regrouping.before):
        return None
    units = [axis for axis, group in enumerate(regrouping.before) if not group]
    order = [regrouping.before.index((part,)) for part in regrouping.parts(op.perm)]
    return b.reshape(b.transpose(source, units + order), op.infer(x.tensor).shape)
