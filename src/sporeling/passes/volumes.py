"""Turns windows over three spatial axes into windows over two, which have the tuned kernels."""

from __future__ import annotations

from sporeling.graph import Value
from sporeling.graph.dims import product
from sporeling.graph.types import FLOAT32
from sporeling.ops.windows import Conv, Pool, Window
from sporeling.passes.rewriter import Pass, Rewriter

_MOST_PLANES = 256  # each becomes a node

volumes = Pass()


@volumes.rule(Conv)
def stack_planes_as_channels(b: Rewriter, op: Conv, x: Value, weights: Value) -> Value | None:
    """The planes that a window spans are copied side by side, so that the first axis joins the batch."""
    if type(op) is not Conv or len(op.windows) != 3 or x.dtype != FLOAT32 or op.windows[0].size > _MOST_PLANES:
        return None
    (first, *others), shape = op.windows, op.infer(x.tensor, weights.tensor).shape
    batch, _, height, width, channels = x.shape
    padded = b.pad(x, (0, first.before, 0, 0, 0), (0, first.after, 0, 0, 0))
    grouped = b.reshape(padded, (*padded.shape[:-1], op.groups, weights.shape[-1]))
    starts = range(0, first.span, first.dilation)
    planes = [
        b.slice(grouped, {1: (start, start + shape[1] * first.stride - first.stride + 1, first.stride)})
        for start in starts
    ]
    images = b.reshape(b.concat(planes, -1), (batch * shape[1], height, width, first.size * channels))
    stacked = b.reshape(b.move_axis(weights, 1, 3), (shape[-1], *weights.shape[2:4], first.size * weights.shape[-1]))
    return b.reshape(b.apply(Conv(tuple(others), op.groups), images, stacked), shape)


@volumes.rule(Pool)
def pool_planes_then_across(b: Rewriter, op: Pool, x: Value) -> Value | None:
    if len(op.windows) != 3 or x.dtype != FLOAT32:
        return None
    (first, *others), shape = op.windows, op.infer(x.tensor).shape
    batch, planes, *rest = x.shape
    pooled = b.apply(Pool(op.function, tuple(others)), b.reshape(x, (batch * planes, *rest)))
    lines = b.reshape(pooled, (batch, planes, product(shape[2:4]), shape[-1]))
    return b.reshape(b.apply(Pool(op.function, (first, Window(1))), lines), shape)
