"""Normalisation."""

from __future__ import annotations

from collections.abc import Iterable

from sporeling.formats.composites.basics import along, plus, scaled, widened
from sporeling.formats.onnx.converters.common import fitting
from sporeling.formats.onnx.converters.reductions import REDUCTIONS
from sporeling.formats.onnx.registry import Ints, Wanted, choose, converter
from sporeling.formats.onnx.types import element_type
from sporeling.graph import Check, Value, dims
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.reduction import Normalize
from sporeling.ops.shapes import normal_axis


def _affine(b: GraphBuilder, x: Value, gain: Value, bias: Value | None) -> Value:
    return plus(b, b.map("mul", x, fitting(b, b.cast(gain, x.dtype), x.shape)), bias and fitting(b, bias, x.shape))


def _moments(b: GraphBuilder, x: Value, axes: Iterable[int], *, center: bool = True) -> tuple[Value, Value]:
    mean = b.reduce("mean", x, axes)
    deviation = b.map("sub", x, mean) if center else x
    return mean, b.reduce("mean", b.map("mul", deviation, deviation), axes)


@converter("BatchNormalization", ignored=["is_test"])
def batch_norm(
    b: GraphBuilder,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> list[Value]:
    wide = widened(b, x)
    gain, offset, center, spread = (
        along(b, b.cast(v, wide.dtype), min(1, x.rank - 1), x.rank) if spatial else b.cast(v, wide.dtype)
        for v in (scale, bias, mean, variance)
    )
    running = []
    if training_mode:
        center, spread = _moments(b, wide, [0, *range(2, x.rank)])
        for old, new in ((mean, center), (variance, spread)):
            update = scaled(b, b.reshape(new, old.shape), 1 - momentum)
            running.append(b.cast(plus(b, update, scaled(b, old, momentum)), old.dtype))
    gain = b.map("div", gain, b.map("sqrt", b.map("add", spread, epsilon)))
    return [b.cast(_affine(b, wide, gain, b.map("sub", offset, b.map("mul", center, gain))), x.dtype), *running]


def normalized(
    b: GraphBuilder, x: Value, gain: Value, bias: Value | None, axis: int, epsilon: float, *, center: bool = True
) -> Value:
    """Over the axes from `axis` on, in the type of `gain`."""
    axes = tuple(range(normal_axis(axis, x.rank), x.rank))
    return _affine(b, b.cast(b.apply(Normalize(axes, epsilon, center), x), gain.dtype), gain, bias)


def statistics(b: GraphBuilder, x: Value, axis: int, epsilon: float, stash_type: int, *, center: bool) -> list[Value]:
    """The mean and the inverse standard deviation."""
    axes = range(normal_axis(axis, x.rank), x.rank)
    mean, variance = _moments(b, widened(b, x), axes, center=center)
    return [b.cast(v, element_type(stash_type)) for v in (mean, b.map("rsqrt", b.map("add", variance, epsilon)))]


@converter("LayerNormalization")
def layer_norm(
    b: GraphBuilder,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    wanted: Wanted,
) -> list[Value]:
    extra = statistics(b, x, axis, epsilon, stash_type, center=True) if any(wanted[1:]) else []
    return [normalized(b, x, scale, bias, axis, epsilon), *extra]


@converter("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(
    b: GraphBuilder,
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    wanted: Wanted,
) -> list[Value]:
    extra = statistics(b, x, axis, epsilon, stash_type, center=False)[1:] if any(wanted[1:]) else []
    return [normalized(b, x, scale, None, axis, epsilon, center=False), *extra]


@converter("InstanceNormalization")
def instance_norm(b: GraphBuilder, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return normalized(b, x, along(b, scale, 1, x.rank), along(b, bias, 1, x.rank), 2, epsilon)


@converter("GroupNormalization", ignored=["stash_type"])
def group_norm(
    b: GraphBuilder, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5
) -> Value:
    b.require(Check(num_groups, ">=", 1, "the number of groups"))
    batch, channels = x.shape[:2]
    groups = b.reshape(x, [batch, num_groups, channels // num_groups, dims.product(x.shape[2:])])
    # Opset 18 has one gain for each group, later ones have one for each channel.
    gain, offset = (b.reshape(v, [num_groups, -1, 1]) for v in (scale, bias))
    return b.reshape(normalized(b, groups, gain, offset, 2, epsilon), x.shape)


@converter("MeanVarianceNormalization")
def mean_variance_norm(b: GraphBuilder, x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    wide = widened(b, x)
    mean, variance = _moments(b, wide, axes or range(x.rank))
    return b.cast(b.map("div", b.map("sub", wide, mean), b.map("add", b.map("sqrt", variance), epsilon)), x.dtype)


def divided_by_norm(b: GraphBuilder, x: Value, norm: Value) -> Value:
    """Rows whose norm is 0 stay as they are."""
    return b.cast(b.map("div", b.cast(x, norm.dtype), b.where(b.map("equal", norm, 0), 1, norm)), x.dtype)


@converter("LpNormalization")
def lp_norm(b: GraphBuilder, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    return divided_by_norm(b, x, REDUCTIONS[choose("p", p, {1: "L1", 2: "L2"})](b, x, [axis]))
