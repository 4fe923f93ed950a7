"""Rearrangements that several formats took from TensorFlow, made of our operators. Images are channels-last."""

from __future__ import annotations

from typing import NamedTuple

from sporeling.errors import ModelError
from sporeling.graph import Shape, Value, dims
from sporeling.graph.types import INT64
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.indexing import GatherElements, GatherND
from sporeling.ops.shapes import expect_rank, normal_axis


class Masks(NamedTuple):
    """Bit i of each says something of entry i of a strided slice."""

    begin: int = 0
    end: int = 0
    ellipsis: int = 0
    new_axis: int = 0
    shrink_axis: int = 0


def strided_slice(b: GraphBuilder, x: Value, begin: Shape, end: Shape, strides: Shape, masks: Masks) -> Value:
    if not len(begin) == len(end) == len(strides):
        raise ModelError(f"a slice has {len(begin)} starts, {len(end)} ends and {len(strides)} strides")
    entries = [Masks(*(mask >> index & 1 for mask in masks)) for index in range(len(begin))]
    axis = 0
    for index, (entry, start, stop, step) in enumerate(zip(entries, begin, end, strides)):
        if entry.ellipsis:
            axis = x.rank - sum(not later.new_axis for later in entries[index + 1 :])
        elif entry.new_axis:
            x, axis = b.unsqueeze(x, [axis]), axis + 1
        elif entry.shrink_axis:
            place = 0 if entry.begin else start + dims.less(start, 0) * x.shape[normal_axis(axis, x.rank)]
            x = b.squeeze(b.narrow(x, axis, place, 1), [axis])
        else:
            x, axis = b.slice(x, {axis: (None if entry.begin else start, None if entry.end else stop, step)}), axis + 1
    return x


def depth_to_space(b: GraphBuilder, x: Value, block: int, *, depth_first: bool = False) -> Value:
    """The channels are (row, column, depth), or (depth, row, column) with `depth_first`."""
    expect_rank(x.tensor, 4, "the input")
    batch, height, width, channels = x.shape
    depth = dims.floor_div(channels, block * block)
    parts, order = (
        ((depth, block, block), (0, 1, 4, 2, 5, 3)) if depth_first else ((block, block, depth), (0, 1, 3, 2, 4, 5))
    )
    moved = b.transpose(b.reshape(x, (batch, height, width, *parts)), order)
    return b.reshape(moved, (batch, height * block, width * block, depth))


def space_to_depth(b: GraphBuilder, x: Value, block: int) -> Value:
    expect_rank(x.tensor, 4, "the input")
    batch, height, width, channels = x.shape
    rows, columns = dims.floor_div(height, block), dims.floor_div(width, block)
    moved = b.transpose(b.reshape(x, (batch, rows, block, columns, block, channels)), (0, 1, 3, 2, 4, 5))
    return b.reshape(moved, (batch, rows, columns, block * block * channels))


def _margins(b: GraphBuilder, x: Value, amounts: Shape) -> Value:
    """Pad, or crop, the axes that follow the batch by pairs of amounts."""
    rest = (0,) * (x.rank - 1 - len(amounts) // 2)
    return b.pad(x, (0, *amounts[::2], *rest), (0, *amounts[1::2], *rest))


def space_to_batch(b: GraphBuilder, x: Value, blocks: Shape, paddings: Shape) -> Value:
    x, count = _margins(b, x, paddings), len(blocks)
    lengths = [dims.floor_div(length, block) for length, block in zip(x.shape[1:], blocks)]
    batch, rest = x.shape[0], x.shape[count + 1 :]
    cut = b.reshape(x, (batch, *(dim for pair in zip(lengths, blocks) for dim in pair), *rest))
    order = (*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, cut.rank))
    return b.reshape(b.transpose(cut, order), (batch * dims.product(blocks), *lengths, *rest))


def batch_to_space(b: GraphBuilder, x: Value, blocks: Shape, crops: Shape) -> Value:
    count, batch = len(blocks), dims.floor_div(x.shape[0], dims.product(blocks))
    cut = b.reshape(x, (*blocks, batch, *x.shape[1:]))
    pairs = (axis for index in range(count) for axis in (count + 1 + index, index))
    moved = b.transpose(cut, (count, *pairs, *range(2 * count + 1, cut.rank)))
    whole = b.reshape(moved, (batch, *(n * block for n, block in zip(x.shape[1:], blocks)), *x.shape[count + 1 :]))
    return _margins(b, whole, tuple(-amount for amount in crops))


def reverse_sequence(b: GraphBuilder, x: Value, lengths: Value, time_axis: int, batch_axis: int) -> Value:
    """Reverse the first `lengths[n]` steps of each sequence n."""
    time_axis, batch_axis = normal_axis(time_axis, x.rank), normal_axis(batch_axis, x.rank)

    def along(vector: Value, axis: int) -> Value:
        return b.reshape(vector, [x.shape[axis] if other == axis else 1 for other in range(x.rank)])

    steps, last = (
        along(b.iota(x.shape[time_axis]), time_axis),
        along(b.map("sub", b.cast(lengths, INT64), 1), batch_axis),
    )
    sources = b.where(b.map("greater", steps, last), steps, b.map("sub", last, steps))
    return b.apply(GatherElements(time_axis), x, b.expand(sources, x.shape))


def gather(b: GraphBuilder, x: Value, indices: Value, axis: int, batch_dims: int) -> Value:
    """The first `batch_dims` axes of `x` and of `indices` go in step."""
    axis, shared = normal_axis(axis, x.rank), batch_dims + indices.rank * (batch_dims < 0)
    if not 0 <= shared <= min(axis, indices.rank):
        raise ModelError(f"it cannot share {batch_dims} batch axes when it gathers along axis {axis}")
    if shared == 0:
        return b.gather(x, indices, axis)
    picked = b.apply(GatherND(shared), b.move_axis(x, axis, shared), b.unsqueeze(indices, [-1]))
    skipped = range(indices.rank, indices.rank + axis - shared)
    order = (*range(shared), *skipped, *range(shared, indices.rank), *range(skipped.stop, picked.rank))
    return b.transpose(picked, order)
