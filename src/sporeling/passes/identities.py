"""Removes what does nothing, and puts the cheaper of two equal operators for the dearer."""

from __future__ import annotations

import math
from dataclasses import replace

from sporeling.graph import Value
from sporeling.graph.types import is_float
from sporeling.ops.elementwise import Cast, Elementwise, Map, Where
from sporeling.ops.movement import Concat, Expand, Pad, Reshape, Slice, Transpose
from sporeling.ops.reduction import Reduce
from sporeling.ops.resize import Resize
from sporeling.ops.shapes import broadcast_shapes
from sporeling.passes.facts import (
    WIDE_FLOATS,
    inputs_of,
    may_round_differently,
    padded_shape,
    producer,
    scalar,
    unexpanded,
    with_constant,
)
from sporeling.passes.patterns import Factors, factorize
from sporeling.passes.rewriter import Pass, Rewriter

identities = Pass()

# The right operand that changes nothing, and whether it does so on the left too.
_NEUTRAL: dict[str, tuple[float, bool]] = {
    "add": (0, True),
    "sub": (0, False),
    "mul": (1, True),
    "div": (1, False),
    "pow": (1, False),
    "max": (-math.inf, True),
    "min": (math.inf, True),
    "or": (0, True),
    "and": (True, True),
}
_LARGEST_SCANNED_CONSTANT = 1 << 16  # elements
_MOST_PARTS = 64  # a chain of concatenations would otherwise take quadratic time


def _holds_only(value: Value, number: float) -> bool:
    data = value.data
    return data is not None and 0 < data.size <= _LARGEST_SCANNED_CONSTANT and bool((data == number).all())


@identities.rule(Elementwise)
def broadcast_without_expand(b: Rewriter, op: Elementwise, *operands: Value) -> Value | None:
    """Work on the small tensors, and expand the result if it needs that."""
    small = tuple(unexpanded(b, x) for x in operands)
    if small == operands:
        return None
    return b.expand(b.apply(op, *small), broadcast_shapes(*(x.shape for x in operands)))


@identities.rule(*_NEUTRAL)
def drop_neutral_operand(b: Rewriter, op: Map, left: Value, right: Value) -> Value | None:
    neutral, commutes = _NEUTRAL[op.function]
    if op.function == "and" and left.dtype != bool:
        return None
    for x, other in [(left, right), (right, left)][: 1 + commutes]:
        if _holds_only(other, neutral) and not _may_be_trained(op, other, x):
            return b.expand(x, other.shape)
    return None


def _may_be_trained(op: Map, constant: Value, x: Value) -> bool:
    """A bias of zeros or a gain of ones costs next to nothing, and an update of it then needs no other code."""
    is_per_channel = constant.size != 1 or (constant.rank > 0 and x.shape[-1:] == (1,))
    return op.function in ("add", "sub", "mul", "div") and is_float(constant.dtype) and is_per_channel


@identities.rule(Where)
def drop_settled_choice(b: Rewriter, op: Where, condition: Value, yes: Value, no: Value) -> Value | None:
    chosen = yes if yes is no or _holds_only(condition, True) else no if _holds_only(condition, False) else None
    return chosen and b.expand(chosen, broadcast_shapes(condition.shape, yes.shape, no.shape))


@identities.rule(Where)
def choose_without_not(b: Rewriter, op: Where, condition: Value, yes: Value, no: Value) -> Value | None:
    opposite = inputs_of(condition, "not")
    return b.where(opposite[0], no, yes) if opposite else None


@identities.rule(Where)
def condition_for_choice_of_truths(b: Rewriter, op: Where, condition: Value, yes: Value, no: Value) -> Value | None:
    if yes.dtype != bool or {scalar(yes), scalar(no)} != {True, False}:
        return None
    return condition if scalar(yes) else b.map("not", condition)


@identities.rule(Elementwise)
def compute_on_the_two_choices(b: Rewriter, op: Elementwise, *operands: Value) -> Value | None:
    """Masks go through many such steps on their way to a bias."""
    computed = [x for x in operands if scalar(x) is None]
    choice = inputs_of(computed[0], Where) if len(computed) == 1 else ()
    if not choice or any(scalar(x) is None for x in choice[1:]):
        return None
    return b.where(choice[0], *(b.apply(op, *(side if x in computed else x for x in operands)) for side in choice[1:]))


@identities.rule(Cast)
def drop_lossless_cast(b: Rewriter, op: Cast, x: Value) -> Value | None:
    if x.dtype == op.dtype:
        return x
    if not (found := producer(x, Cast)):
        return None
    source = found[1]
    widened = source.dtype.kind == x.dtype.kind != "V" and source.dtype.itemsize < x.dtype.itemsize
    keeps_its_meaning = op.dtype == source.dtype or x.dtype.kind in "iu"
    lossless = (widened and keeps_its_meaning) or (source.dtype == bool and x.dtype.kind in "iuf")
    return b.cast(source, op.dtype) if lossless else None


@identities.rule("pow")
def multiply_out_power(b: Rewriter, op: Map, x: Value, exponent: Value) -> Value | None:
    power = scalar(exponent)
    if power not in (2, 3, 4, -1) or (power == -1 and not is_float(x.dtype)):
        return None
    if power == -1:
        return b.map("reciprocal", x)
    square = b.map("mul", x, x)
    return square if power == 2 else b.map("mul", square, x if power == 3 else square)


@identities.rule("div")
def reciprocal_from_division(b: Rewriter, op: Map, one: Value, x: Value) -> Value | None:
    return b.map("reciprocal", x) if scalar(one) == 1 and is_float(x.dtype) else None


@identities.rule("reciprocal")
def inverse_root(b: Rewriter, op: Map, x: Value) -> Value | None:
    square = inputs_of(x, "sqrt")
    return b.map("rsqrt", square[0]) if square else None


@identities.rule("mul", "div")
def merge_scalar_factors(b: Rewriter, op: Map, *operands: Value) -> Value | None:
    if operands[0].dtype not in WIDE_FLOATS or all(scalar(x) is None for x in operands):
        return None
    factors = factorize(b, b.result)
    if factors.scalars < 2 or not factors.items or factors.items[0][1] != 1 or not may_round_differently(b):
        return None
    return Factors(factors.coefficient, factors.items[1:], 1).multiply(b, factors.items[0][0])


@identities.rule("mul")
def drop_doubling_and_halving(b: Rewriter, op: Map, *operands: Value) -> Value | None:
    """Which a recognised GELU leaves behind. Unlike other factors, these go without changing a rounding."""
    outer = with_constant(operands)
    inner = outer and with_constant(inputs_of(outer[0], "mul"))
    if not outer or not inner or inner[0].dtype not in WIDE_FLOATS or inner[0].shape != b.result.shape:
        return None
    return inner[0] if inner[1].size == outer[1].size == 1 and (inner[1].item(), outer[1].item()) == (2, 0.5) else None


@identities.rule(Reshape)
def merge_reshapes(b: Rewriter, op: Reshape, x: Value) -> Value | None:
    return b.reshape(x, op.shape) if op.shape == x.shape or isinstance(x.op, Reshape) else None


@identities.rule(Transpose)
def merge_transposes(b: Rewriter, op: Transpose, x: Value) -> Value | None:
    return b.transpose(x, op.perm) if isinstance(x.op, Transpose) or op.perm == tuple(range(x.rank)) else None


@identities.rule(Slice)
def merge_slices(b: Rewriter, op: Slice, x: Value) -> Value | None:
    if op.sizes == x.shape and all(step == 1 for step in op.steps):
        return x
    if not (found := producer(x, Slice)):
        return None
    first, source = found
    starts = tuple(start + offset * step for start, offset, step in zip(first.starts, op.starts, first.steps))
    return b.apply(Slice(starts, op.sizes, tuple(a * c for a, c in zip(first.steps, op.steps))), source)


@identities.rule(Expand)
def drop_idle_expand(b: Rewriter, op: Expand, x: Value) -> Value | None:
    if padded_shape(x.shape, len(op.shape)) == op.shape:
        return b.reshape(x, op.shape)
    found = producer(x, Expand)
    return found and b.apply(op, found[1])


@identities.rule(Pad)
def drop_idle_pad(b: Rewriter, op: Pad, x: Value, fill: Value) -> Value | None:
    return x if all(amount == 0 for amount in op.before + op.after) else None


@identities.rule(Resize)
def drop_idle_resize(b: Rewriter, op: Resize, x: Value) -> Value | None:
    same = op.infer(x.tensor) == x.type and all(scale == 1 for scale in op.scales or ())
    return x if same and op.mode == "nearest" and op.coordinates != "tf_half_pixel_for_nn" else None


@identities.rule(Reduce)
def drop_idle_reduce(b: Rewriter, op: Reduce, x: Value) -> Value | None:
    return x if all(x.shape[axis] == 1 for axis in op.axes) else None


@identities.rule(Reduce)
def merge_reductions(b: Rewriter, op: Reduce, x: Value) -> Value | None:
    found = producer(x, Reduce)
    if not found or found[0].function != op.function or not b.is_private(x) or x.dtype not in WIDE_FLOATS:
        return None
    return b.reduce(op.function, found[1], found[0].axes + op.axes)


@identities.rule(Concat)
def rejoin_neighbouring_slices(b: Rewriter, op: Concat, *parts: Value) -> Value | None:
    """A tensor that is split and put together again can be computed in its place in the result."""
    joined = list(parts[:1])
    for part in parts[1:]:
        first, second = producer(joined[-1], Slice), producer(part, Slice)
        if first and second and first[1] is second[1] and _continues(first[0], second[0], op.axis):
            sizes = part.tensor.with_dim(op.axis, joined[-1].shape[op.axis] + part.shape[op.axis]).shape
            joined[-1] = b.apply(replace(first[0], sizes=sizes), first[1])
        else:
            joined.append(part)
    return b.concat(joined, op.axis) if len(joined) < len(parts) else None


def _continues(first: Slice, second: Slice, axis: int) -> bool:
    ends = [start + size * step for start, size, step in zip(first.starts, first.sizes, first.steps)]
    return first.steps == second.steps and second.starts == (
        *first.starts[:axis],
        ends[axis],
        *first.starts[axis + 1 :],
    )


@identities.rule(Concat)
def flatten_concat(b: Rewriter, op: Concat, *parts: Value) -> Value | None:
    flat = [x for part in parts for x in (inputs_of(part, Concat) if part.op == op and b.is_private(part) else [part])]
    is_flat = 1 < len(flat) == len(parts) and all(part.shape[op.axis] != 0 for part in parts)
    return None if is_flat or len(flat) > _MOST_PARTS else b.concat(flat, op.axis)
