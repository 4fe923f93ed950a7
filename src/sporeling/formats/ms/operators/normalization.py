"""Normalisations and softmax."""

from __future__ import annotations

from collections.abc import Callable

from sporeling.formats.composites.basics import along
from sporeling.formats.composites.reductions import nearby_squares
from sporeling.formats.ms.operators.arithmetic import activate, affine, combine, finish, square
from sporeling.formats.ms.table import PRIMITIVES, ActivationType, Ints, Values, fixed
from sporeling.graph import Value, dims
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.reduction import Normalize, Softmax
from sporeling.ops.shapes import normal_axis


def _scaled(b: GraphBuilder, x: Value, gain: Value | None, bias: Value | None) -> Value:
    return finish(b, x if gain is None else combine(b, "mul", x, gain), bias, None)


@PRIMITIVES.add("FusedBatchNorm")
def batch_norm(
    b: GraphBuilder,
    x: Value,
    gain: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    channels_first: bool,
) -> list[Value]:
    factor = b.map("div", gain, b.map("sqrt", b.map("add", variance, epsilon)))
    offset = b.map("sub", bias, b.map("mul", mean, factor))
    axis = 1 if channels_first else -1
    return [_scaled(b, x, along(b, factor, axis, x.rank), along(b, offset, axis, x.rank)), gain, bias, mean, variance]


@PRIMITIVES.add("BatchNorm")
def plain_batch_norm(
    b: GraphBuilder, x: Value, statistics: Values, *, epsilon: float = 1e-5, channels_first: bool
) -> list[Value]:
    """Caffe's takes a mean, a variance, and perhaps a count that the converter has already divided them by."""
    if len(statistics) < 4:
        statistics = [b.constant(1, x.dtype), b.constant(0, x.dtype), *statistics[:2]]
    return batch_norm(b, x, *statistics, epsilon=epsilon, channels_first=channels_first)


@PRIMITIVES.add("LayerNormFusion")
def layer_norm(
    b: GraphBuilder,
    x: Value,
    gain: Value | None = None,
    bias: Value | None = None,
    begin_norm_axis: int = -1,
    begin_params_axis: int = -1,
    epsilon: float = 1e-5,
) -> list[Value]:
    def lined_up(operand: Value | None) -> Value | None:
        shape = x.shape[begin_params_axis:]
        return b.reshape(operand, shape) if operand and operand.size == dims.product(shape) else operand

    axes = tuple(range(normal_axis(begin_norm_axis, x.rank), x.rank))
    mean = b.reduce("mean", x, axes)
    variance = b.reduce("mean", square(b, b.map("sub", x, mean)), axes)
    return [_scaled(b, b.apply(Normalize(axes, epsilon), x), lined_up(gain), lined_up(bias)), mean, variance]


@PRIMITIVES.add("GroupNormFusion")
def group_norm(
    b: GraphBuilder,
    x: Value,
    gain: Value | None = None,
    bias: Value | None = None,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
) -> Value:
    """Channels come first here, in `.ms` files too."""
    grouped = b.reshape(x, (x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    normal = b.reshape(b.apply(Normalize(tuple(range(2, grouped.rank)), epsilon), grouped), x.shape)
    return _scaled(b, normal, gain and along(b, gain, 1, x.rank), bias and along(b, bias, 1, x.rank))


@PRIMITIVES.add("InstanceNorm")
def instance_norm(b: GraphBuilder, x: Value, gain: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    """Channels come first here, in `.ms` files too."""
    normal = b.apply(Normalize(tuple(range(2, x.rank)), epsilon), x)
    return _scaled(b, normal, along(b, gain, 1, x.rank), along(b, bias, 1, x.rank))


@PRIMITIVES.add("L2NormalizeFusion")
def l2_normalize(
    b: GraphBuilder, x: Value, *, axis: Ints = (), epsilon: float = 0, activation_type: ActivationType | None = None
) -> Value:
    total = b.reduce("sum", square(b, x), axis or range(x.rank))
    return activate(b, b.map("div", x, b.map("sqrt", b.map("max", total, epsilon or 1e-6))), activation_type)


@PRIMITIVES.add("LpNormalization")
def lp_normalize(b: GraphBuilder, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = b.map("pow", b.reduce("sum", b.map("pow", b.map("abs", x), p), [axis]), 1 / p)
    return b.where(b.map("equal", norm, 0), 0, b.map("div", x, norm))


@PRIMITIVES.add("LRN", images=1)
def local_response(
    b: GraphBuilder, x: Value, *, depth_radius: int = 5, bias: float = 1, alpha: float = 1, beta: float = 0.5
) -> Value:
    reach = min(depth_radius, *fixed(x.shape[-1:]))
    total = nearby_squares(b, x, reach, reach)
    return b.map("mul", x, b.map("pow", affine(b, total, alpha, bias), -beta))


def softmax(log: bool) -> Callable[..., Value]:
    def convert(b: GraphBuilder, x: Value, axis: int = -1) -> Value:
        return b.apply(Softmax(normal_axis(axis, x.rank), log), x)

    return convert


PRIMITIVES.add_rows({"Softmax": softmax(log=False), "LogSoftmax": softmax(log=True)})
