"""Operators that rearrange elements, or make tensors from shapes."""

from __future__ import annotations

from typing import Any

import numpy as np

from sporeling.formats.composites import rearrange
from sporeling.formats.composites.basics import integers
from sporeling.formats.tflite.file import Operator, pick
from sporeling.formats.tflite.operators.common import activate, axis_of
from sporeling.formats.tflite.quantization import to_real, to_stored
from sporeling.formats.tflite.table import Byte, Ints, operator
from sporeling.graph import Check, Dim, Shape, Value, dims
from sporeling.graph.types import STRING
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.movement import Expand
from sporeling.ops.shapes import normal_axis


@operator("RESHAPE", raw=True)
def reshape(b: GraphBuilder, op: Operator, x: Value, shape: Value | None = None, *, new_shape: Ints) -> Value:
    if shape is not None and (shape.rank == 1 or not new_shape):
        return b.reshape_as_asked(x, b.dims(shape), zero_copies=False)
    return b.reshape(x, [] if new_shape == [0] else new_shape)  # as early converters write a scalar


@operator("SQUEEZE", raw=True)
def squeeze(b: GraphBuilder, op: Operator, x: Value, *, axes: Ints) -> Value:
    return b.squeeze(x, {normal_axis(axis, x.rank) for axis in axes} or None)


@operator("EXPAND_DIMS", raw=True)
def expand_dims(b: GraphBuilder, op: Operator, x: Value, axis: Value) -> Value:
    return b.unsqueeze(x, [axis_of(axis, x.rank + 1)])


@operator("TRANSPOSE", raw=True)
def transpose(b: GraphBuilder, op: Operator, x: Value, order: Value) -> Value:
    return b.transpose(x, integers(order))


@operator("REVERSE_V2", raw=True)
def reverse(b: GraphBuilder, op: Operator, x: Value, axes: Value) -> Value:
    return b.slice(x, dict.fromkeys(integers(axes), (None, None, -1)))


@operator("TILE", raw=True)
def tile(b: GraphBuilder, op: Operator, x: Value, repeats: Value) -> Value:
    return b.tile(x, b.dims(repeats))


@operator("BROADCAST_TO", raw=True)
def broadcast_to(b: GraphBuilder, op: Operator, x: Value, shape: Value) -> Value:
    return b.apply(Expand(b.dims(shape)), x)


# Joining and cutting


@operator("CONCATENATION", raw=True)
def concatenation(b: GraphBuilder, op: Operator, *parts: Value, axis: int, activation: Byte) -> Value:
    result = pick(op.outputs, 0, "output")

    def rescaled(part: Value, tensor: Any) -> Value:
        given, wanted = tensor.quantization, result.quantization
        if (
            given is None
            or wanted is None
            or (np.all(given.scale == wanted.scale) and np.all(given.zero == wanted.zero))
        ):
            return part
        return to_stored(b, to_real(b, part, tensor), result)

    vectors = [b.reshape(part, part.shape or (1,)) for part in map(rescaled, parts, op.inputs)]
    joined = b.concat(vectors, axis)
    return activate(b, to_real(b, joined, result), activation) if activation else joined


@operator("PACK", raw=True)
def pack(b: GraphBuilder, op: Operator, *parts: Value, count: int, axis: int) -> Value:
    return b.concat([b.unsqueeze(part, [axis]) for part in parts], axis)


@operator("UNPACK", raw=True)
def unpack(b: GraphBuilder, op: Operator, x: Value, *, count: int, axis: int) -> list[Value]:
    return [b.squeeze(part, [axis]) for part in b.split(x, axis, [1] * len(op.outputs))]


@operator("SPLIT", raw=True)
def split(b: GraphBuilder, op: Operator, axis: Value, x: Value) -> list[Value]:
    cut, count = axis_of(axis, x.rank), len(op.outputs)
    return b.split(x, cut, [dims.floor_div(x.shape[cut], count)] * count)


@operator("SPLIT_V", raw=True)
def split_by_sizes(b: GraphBuilder, op: Operator, x: Value, sizes: Value, axis: Value) -> list[Value]:
    cut, asked = axis_of(axis, x.rank), b.dims(sizes)
    rest = x.shape[cut] - sum(dims.maximum(size, 0) for size in asked)
    return b.split(x, cut, [_or_rest(size, rest) for size in asked])


def _or_rest(size: Dim, rest: Dim) -> Dim:
    return dims.select(dims.equal(size, -1), rest, size)


@operator("SLICE", raw=True)
def slice_(b: GraphBuilder, op: Operator, x: Value, starts: Value, sizes: Value) -> Value:
    for axis, (length, start, size) in enumerate(zip(x.shape, b.dims(starts), b.dims(sizes), strict=True)):
        x = b.narrow(x, axis, start, _or_rest(size, length - start))
    return x


@operator("STRIDED_SLICE", raw=True)
def strided_slice(
    b: GraphBuilder, op: Operator, x: Value, starts: Value, stops: Value, steps: Value, *,
    open_start: int, open_stop: int, ellipsis: int, new_axis: int, shrink: int, stops_are_offsets: bool,
) -> Value:  # fmt: skip
    first, last = b.dims(starts), b.dims(stops)
    if stops_are_offsets:
        last = tuple(start + offset for start, offset in zip(first, last, strict=True))
    masks = rearrange.Masks(open_start, open_stop, ellipsis, new_axis, shrink)
    return rearrange.strided_slice(b, x, first, last, b.dims(steps), masks)


# Padding


def _pairs(b: GraphBuilder, amounts: Value) -> tuple[Shape, Shape]:
    flat = b.dims(amounts)
    for amount in flat:
        b.require(Check(amount, ">=", 0, "an amount of padding"))
    return flat[::2], flat[1::2]


@operator("PAD", "PADV2", raw=True)
def pad(b: GraphBuilder, op: Operator, x: Value, amounts: Value, fill: Value | None = None) -> Value:
    return b.pad(x, *_pairs(b, amounts), fill=_zero(b, op) if fill is None else fill)


def _zero(b: GraphBuilder, op: Operator) -> Value:
    """The output's 0, as it is stored."""
    quantization = pick(op.outputs, 0, "output").quantization
    return b.constant(quantization.zero if quantization else "" if op.dtype == STRING else 0, op.dtype)


@operator("MIRROR_PAD", raw=True)
def mirror_pad(b: GraphBuilder, op: Operator, x: Value, amounts: Value, *, mode: Byte) -> Value:
    return b.pad(x, *_pairs(b, amounts), mode=pick(("reflect", "symmetric"), mode, "mode"))


# Blocks


@operator("SPACE_TO_DEPTH", raw=True)
def space_to_depth(b: GraphBuilder, op: Operator, x: Value, *, block: int) -> Value:
    return rearrange.space_to_depth(b, x, block)


@operator("DEPTH_TO_SPACE", raw=True)
def depth_to_space(b: GraphBuilder, op: Operator, x: Value, *, block: int) -> Value:
    return rearrange.depth_to_space(b, x, block)


@operator("SPACE_TO_BATCH_ND")
def space_to_batch(b: GraphBuilder, op: Operator, x: Value, blocks: Value, amounts: Value) -> Value:
    return rearrange.space_to_batch(b, x, b.dims(blocks), b.dims(amounts))


@operator("BATCH_TO_SPACE_ND", raw=True)
def batch_to_space(b: GraphBuilder, op: Operator, x: Value, blocks: Value, crops: Value) -> Value:
    return rearrange.batch_to_space(b, x, b.dims(blocks), b.dims(crops))


@operator("REVERSE_SEQUENCE", raw=True)
def reverse_sequence(b: GraphBuilder, op: Operator, x: Value, lengths: Value, *, axis: int, batch_axis: int) -> Value:
    return rearrange.reverse_sequence(b, x, lengths, axis, batch_axis)


# From shapes


@operator("SHAPE", raw=True)
def shape_of(b: GraphBuilder, op: Operator, x: Value) -> Value:
    return b.from_dims(x.shape, dtype=op.dtype)


@operator("RANK", raw=True)
def rank_of(b: GraphBuilder, op: Operator, x: Value) -> Value:
    return b.constant(x.rank, np.int32)


@operator("BROADCAST_ARGS")
def broadcast_args(b: GraphBuilder, op: Operator, first: Value, second: Value) -> Value:
    return b.from_dims(b.broadcast_shape(b.dims(first), b.dims(second)), dtype=op.dtype)


@operator("FILL", raw=True)
def fill(b: GraphBuilder, op: Operator, shape: Value, value: Value) -> Value:
    return b.expand(b.reshape(value, ()), b.dims(shape))


@operator("ZEROS_LIKE", raw=True)
def zeros_like(b: GraphBuilder, op: Operator, x: Value) -> Value:
    return b.expand(_zero(b, op), x.shape)


@operator("RANGE")
def range_(b: GraphBuilder, op: Operator, start: Value, stop: Value, step: Value) -> Value:
    return b.range(start, stop, step)
