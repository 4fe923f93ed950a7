"""Reductions, and the norms that ONNX has operators for."""

import numpy as np

from fuzz.models.grower import Grower, step
from fuzz.models.shapes import fixed, least, most, need
from fuzz.models.sketch import Tensor


@step(4)
def reduce(g: Grower, x: Tensor) -> Tensor:
    function = g.pick("Sum", "Sum", "Mean", "Mean", "Max", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp")
    need(x.is_float or function not in ("L2", "LogSumExp"))
    for _ in range(g.pick(1, 1, 1, 2)):
        axes = g.axes(x)
        need(g.is_wild or function in ("Sum", "Prod", "L1") or all(least(x.shape[axis]) for axis in axes))
        if function == "Prod" and x.is_float:  # whether a long product overflows on its way depends on its order
            need(most(*(x.shape[axis] for axis in axes)) <= 16)
            x = g.Tanh(x)
        x = g.reduce(function, x, axes, g.pick(0, 1))
    return x


@step()
def position_of_extreme(g: Grower, x: Tensor) -> Tensor:
    axis = g.axis(x)
    need(least(x.shape[axis]))
    if g.chance(0.15):
        return g.Hardmax(x, axis=axis)
    return g.node(g.pick("ArgMax", "ArgMin"), x, axis=axis, keepdims=g.pick(0, 1), select_last_index=g.pick(0, 1))


@step()
def running_sum(g: Grower, x: Tensor) -> Tensor:
    return g.CumSum(x, np.int64(g.axis(x)), exclusive=g.pick(0, 1), reverse=g.pick(0, 1))


@step(2)
def softmax(g: Grower, x: Tensor) -> Tensor:
    return g.node(g.pick("Softmax", "Softmax", "LogSoftmax"), g.floating(x), axis=g.axis(x))


@step(2)
def layer_norm(g: Grower, x: Tensor) -> Tensor:
    x, axis = g.floating(x), g.pick(-1, g.axis(x))
    need(all(map(least, x.shape[axis:])))
    operator = g.pick("LayerNormalization", "LayerNormalization", "RMSNormalization")
    operands = [g.weights(x.dtype, x.shape[axis:]) for _ in range(1 if operator[0] == "R" else g.pick(1, 2))]
    return g.node(operator, x, *operands, axis=axis, epsilon=g.pick(1e-5, 0.1))


@step(2)
def channel_norm(g: Grower, x: Tensor) -> Tensor:
    x = g.floating(x)
    need(x.rank >= 3 and all(map(least, x.shape[1:])))
    channels = fixed(x.shape[1])
    gain, bias, mean, variance = (g.weights(x.dtype, [channels]) for _ in range(4))
    groups = g.pick(*(n for n in range(1, channels + 1) if channels % n == 0))
    operator = g.pick("Batch", "Batch", "Instance", "Group", "Lp", "LRN")
    if operator == "Group":
        need(g.opset >= 21)
        return g.GroupNormalization(x, gain, bias, num_groups=groups, shape=x.shape)
    if operator == "Batch":
        return g.BatchNormalization(x, gain, bias, mean, g.Abs(variance) + 0.1)
    if operator == "Instance":
        return g.InstanceNormalization(x, gain, bias)
    if operator == "Lp":
        return g.LpNormalization(g.positive(x), axis=g.axis(x), p=g.pick(1, 2))
    return g.LRN(x, size=g.pick(1, 3, 5), alpha=0.1)


@step(0.7)
def fused_by_onnx_runtime(g: Grower, x: Tensor) -> Tensor:
    need(x.rank == 3 and x.dtype in (np.float32, np.float16) and least(x.shape[-1]))
    gain, bias = (g.weights(x.dtype, x.shape[-1:]) for _ in range(2))
    return g.pick(
        lambda: g.microsoft("SkipLayerNormalization", x, g.weights(x.dtype, x.shape), gain, bias, epsilon=1e-3),
        lambda: g.microsoft("SkipSimplifiedLayerNormalization", x, g.weights(x.dtype, x.shape), gain, epsilon=1e-3),
        lambda: g.microsoft(g.pick("BiasGelu", "FastGelu"), x, bias),
        lambda: g.microsoft("QuickGelu", x, alpha=g.pick(1.0, 1.702)),
    )()
