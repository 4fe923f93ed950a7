"""Reshaping, joining, cutting and padding."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from sporeling.errors import ModelError
from sporeling.formats.composites import rearrange
from sporeling.formats.ms.operators.arithmetic import promoted
from sporeling.formats.ms.table import PRIMITIVES, Format, Ints, PaddingMode, Values, fixed
from sporeling.graph import Dim, Shape, Value, dims
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.shapes import normal_axis

_LAYOUT_MOVES = {("NCHW", "NHWC"): (1, -1), ("NHWC", "NCHW"): (-1, 1)}


@PRIMITIVES.add("Reshape")
def reshape(b: GraphBuilder, x: Value, shape: Shape) -> Value:
    return b.reshape_as_asked(x, shape, zero_copies=x.size != 0)


@PRIMITIVES.add("Flatten")
def flatten(b: GraphBuilder, x: Value, axis: int = 1) -> Value:
    return b.reshape(x, (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@PRIMITIVES.add("ExpandDims", "Unsqueeze")
def unsqueeze(b: GraphBuilder, x: Value, axis: Ints) -> Value:
    return b.unsqueeze(x, axis)


@PRIMITIVES.add("Squeeze")
def squeeze(b: GraphBuilder, x: Value, axis: Ints = ()) -> Value:
    return b.squeeze(x, axis or None)


@PRIMITIVES.add("Transpose")
def transpose(b: GraphBuilder, x: Value, perm: Ints = ()) -> Value:
    if len(perm) == 4 and x.rank == 3:  # converters move the channels of a 1-D convolution as if it were 2-D
        perm = (0, 2, 1) if perm in ((0, 2, 3, 1), (0, 3, 1, 2)) else perm
    return b.transpose(x, perm or reversed(range(x.rank)))


@PRIMITIVES.add("FormatTranspose")
def change_layout(b: GraphBuilder, x: Value, *, src_format: Format = "NHWC", dst_format: Format = "NHWC") -> Value:
    return x if src_format == dst_format else b.move_axis(x, *_LAYOUT_MOVES[src_format, dst_format])


@PRIMITIVES.add("BroadcastTo")
def broadcast_to(b: GraphBuilder, x: Value, shape: Shape) -> Value:
    """An entry of -1 keeps the input's dimension."""
    return b.expand(x, [1 if dim == -1 else dim for dim in shape])


@PRIMITIVES.add("TileFusion")
def tile(b: GraphBuilder, x: Value, multiples: Shape, *, dims_: Ints = ()) -> Value:
    x = b.unsqueeze(x, range(len(multiples) - x.rank))
    counts = {normal_axis(axis, x.rank): count for axis, count in zip(dims_ or range(x.rank), multiples)}
    return b.tile(x, [counts.get(axis, 1) for axis in range(x.rank)])


@PRIMITIVES.add("Concat")
def concat(b: GraphBuilder, parts: Values, axis: int = 0) -> Value:
    rank = max(1, *(part.rank for part in parts))
    filled = [part for part in parts if part.shape != (0,) or rank == 1]
    return b.concat(promoted(b, *(part if part.rank else b.unsqueeze(part, [0]) for part in filled)), axis)


@PRIMITIVES.add("Stack")
def stack(b: GraphBuilder, parts: Values, axis: int = 0) -> Value:
    return b.concat([b.unsqueeze(part, [axis]) for part in promoted(b, *parts)], axis)


@PRIMITIVES.add("Unstack")
def unstack(b: GraphBuilder, x: Value, axis: int = 0, *, outputs: int) -> list[Value]:
    return [b.squeeze(b.narrow(x, axis, index, 1), [axis]) for index in range(outputs)]


@PRIMITIVES.add("Split")
def split(
    b: GraphBuilder, x: Value, size_splits: Shape = (), *, axis: int = 0, output_num: int = 0, outputs: int
) -> list[Value]:
    length = x.shape[normal_axis(axis, x.rank)]
    if output_num > max(outputs, 4096):
        raise ModelError(f"it makes {output_num} parts for {outputs} outputs")
    if all(size == 0 for size in size_splits):
        count = output_num or outputs
        return b.split(x, axis, [length // count] * count)
    return b.split(x, axis, [length - sum(size_splits) - 1 if size == -1 else size for size in size_splits])


@PRIMITIVES.add("SplitWithOverlap")
def split_with_overlap(
    b: GraphBuilder, x: Value, *, split_dim: int, ratio: Ints, extend_top: Ints, extend_bottom: Ints
) -> list[Value]:
    length = x.shape[normal_axis(split_dim, x.rank)]
    borders = [dims.ceil_div(length * share, sum(ratio)) for share in itertools.accumulate(ratio, initial=0)]
    parts = zip(itertools.pairwise(borders), extend_top, extend_bottom, strict=True)
    return [b.narrow(x, split_dim, start - top, end + bottom - start + top) for (start, end), top, bottom in parts]


@PRIMITIVES.add("SliceFusion")
def slice_by_size(b: GraphBuilder, x: Value, begin: Shape, size: Shape, *, axes: Ints = ()) -> Value:
    for axis, start, count in zip(axes if len(axes) == len(begin) else range(len(begin)), begin, size, strict=True):
        rest = x.shape[normal_axis(axis, x.rank)] - start
        x = b.narrow(x, axis, start, dims.select(dims.less(count, 0), rest, count))
    return x


@PRIMITIVES.add("Crop")
def crop(b: GraphBuilder, x: Value, like: Value, *, axis: int = 0, offsets: Ints = ()) -> Value:
    first = normal_axis(axis, x.rank)
    starts = dict(enumerate(offsets * x.rank if len(offsets) == 1 else offsets, first))
    for index in range(first, x.rank):
        x = b.narrow(x, index, starts.get(index, 0), like.shape[index])
    return x


@PRIMITIVES.add("StridedSlice")
def strided_slice(
    b: GraphBuilder,
    x: Value,
    begin: Shape,
    end: Shape,
    strides: Shape = (),
    steps: Shape | None = None,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Value:
    """TensorFlow's; with five inputs ONNX's, whose fourth holds the axes."""
    if steps is not None:
        ranges = zip(begin, end, steps or (1,) * len(begin), strict=True)
        return b.slice(x, dict(zip(fixed(strides) or range(len(begin)), ranges, strict=True)))
    masks = rearrange.Masks(begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)
    return rearrange.strided_slice(b, x, begin, end, strides or (1,) * len(begin), masks)


@PRIMITIVES.add("ReverseV2")
def reverse(b: GraphBuilder, x: Value, axis: Ints) -> Value:
    return b.slice(x, dict.fromkeys(axis, (None, None, -1)))


@PRIMITIVES.add("PadFusion")
def pad(
    b: GraphBuilder,
    x: Value,
    paddings: Shape,
    constant_value: Value | None = None,
    axes: Ints = (),
    *,
    padding_mode: PaddingMode = "CONSTANT",
) -> Value:
    padded = axes or range(-len(paddings) // 2, 0)
    pairs = {normal_axis(axis, x.rank): pair for axis, *pair in zip(padded, paddings[::2], paddings[1::2], strict=True)}
    before, after = ([pairs.get(axis, (0, 0))[side] for axis in range(x.rank)] for side in (0, 1))
    mode = {"CONSTANT": "constant", "REFLECT": "reflect", "SYMMETRIC": "symmetric"}[padding_mode]
    fill = 0 if constant_value is None or constant_value.size == 0 else b.cast(constant_value, x.dtype)
    return b.pad(x, before, after, mode, fill)


@PRIMITIVES.add("DepthToSpace", images=1)
def depth_to_space(b: GraphBuilder, x: Value, *, block_size: int, mode: str = "DCR") -> Value:
    return rearrange.depth_to_space(b, x, block_size, depth_first=mode == "CRD")


@PRIMITIVES.add("SpaceToDepth", images=1)
def space_to_depth(b: GraphBuilder, x: Value, *, block_size: int) -> Value:
    return rearrange.space_to_depth(b, x, block_size)


def _batch_move(move: Callable[[GraphBuilder, Value, Shape, Shape], Value]) -> Callable[..., Value]:
    def convert(
        b: GraphBuilder,
        x: Value,
        block_shape: Shape = (),
        paddings: Shape = (),
        *,
        block_size: Shape = (),
        crops: Shape = (),
    ) -> Value:
        blocks: tuple[Dim, ...] = block_shape or block_size
        margins = paddings or crops or (0,) * 2 * len(blocks)
        return move(b, x, blocks * (len(margins) // 2) if len(blocks) == 1 else blocks, margins)

    return convert


PRIMITIVES.add("SpaceToBatch", "SpaceToBatchND", images=1)(_batch_move(rearrange.space_to_batch))
PRIMITIVES.add("BatchToSpace", "BatchToSpaceND", images=1)(_batch_move(rearrange.batch_to_space))
