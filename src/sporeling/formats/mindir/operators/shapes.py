"""Shapes, tuples, padding, and tensors made from nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sporeling.errors import UnsupportedError
from sporeling.formats.composites import rearrange
from sporeling.formats.mindir.operators.table import OPERATORS
from sporeling.formats.ms.operators.arithmetic import cast, promoted
from sporeling.formats.ms.operators.indexing import scatter
from sporeling.formats.ms.operators.movement import pad, split, tile, unstack
from sporeling.formats.ms.operators.sources import fill, filled
from sporeling.formats.ms.table import Ints, PaddingMode, Values, fixed
from sporeling.graph import Dim, DType, Shape, Value, dims
from sporeling.graph.types import BOOL, FLOAT32, INT64
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.indexing import ScatterND
from sporeling.ops.selection import NonZero
from sporeling.ops.shapes import normal_axis

_LONGEST_TUPLE = 4096
_INDEXING_XY = 1


def _tuple_length(count: int) -> int:
    if count > _LONGEST_TUPLE:
        raise UnsupportedError(f"it makes a tuple of {count} tensors, more than {_LONGEST_TUPLE}")
    return count


def _full(number: int) -> Callable[..., Value]:
    def convert(b: GraphBuilder, shape: Shape, dtype: DType = FLOAT32) -> Value:
        return filled(b, number, dtype, shape)

    return convert


def _full_like(number: int) -> Callable[..., Value]:
    def convert(b: GraphBuilder, x: Value, dtype: DType | None = None) -> Value:
        return filled(b, number, dtype or x.dtype, x.shape)

    return convert


OPERATORS.add_rows(
    {
        "Shape": lambda b, x: [b.from_dims([dim], ()) for dim in x.shape],
        "TensorShape DynamicShape": lambda b, x: b.from_dims(x.shape),
        "Rank": lambda b, x: b.from_dims([x.rank], ()),
        "TensorToTuple TensorToList": lambda b, x: unstack(b, x, outputs=_tuple_length(*fixed(x.shape[:1]))),
        "TExt": lambda b, x: b.transpose(x, reversed(range(x.rank))),
        "ExpandAs": lambda b, x, other: b.expand(x, other.shape),
        "ViewAs": lambda b, x, other: b.reshape(x, other.shape),
        "Zeros": _full(0),
        "Ones": _full(1),
        "ZerosLikeExt": _full_like(0),
        "OnesLikeExt": _full_like(1),
        "NonZero": lambda b, x: b.apply(NonZero(), x),
        "MaskedSelect": lambda b, x, mask: b.gather(
            b.reshape(x, [-1]), b.squeeze(b.apply(NonZero(), b.reshape(b.expand(mask, x.shape), [-1])), [1])
        ),
        "TensorScatterMin": scatter("min"),
        "TensorScatterMul": scatter("mul"),
        "TensorScatterSub": lambda b, x, indices, updates: b.apply(ScatterND("add"), x, indices, b.map("neg", updates)),
    }
)


@OPERATORS.add("sequence_len", "SequenceLen")
def length(b: GraphBuilder, items: Any) -> Value:
    return b.constant(len(items), INT64)


@OPERATORS.add("SequenceAdd")
def join(b: GraphBuilder, first: Any, second: Any) -> tuple[Any, ...]:
    return (*first, *second)


@OPERATORS.add("SequenceSlice")
def part(b: GraphBuilder, items: Any, start: int, stop: int, step: int) -> tuple[Any, ...]:
    return tuple(items[start:stop:step])


@OPERATORS.add("Fill")
def fill_as(b: GraphBuilder, dtype: DType, shape: Shape, value: Value) -> Value:
    return fill(b, cast(b, value, dtype), shape)


@OPERATORS.add("FillScalar", "FillTensor")
def fill_with(b: GraphBuilder, shape: Shape, value: Value, dtype: DType | None = None) -> Value:
    return fill_as(b, dtype or value.dtype, shape, value)


@OPERATORS.add("Range")
def count_up(b: GraphBuilder, start: Value, stop: Value, step: Value, maxlen: Any = None) -> Value:
    return b.range(*promoted(b, start, stop, step))


@OPERATORS.add("Arange")
def count_up_as(b: GraphBuilder, start: Value, stop: Value, step: Value, dtype: DType | None = None) -> Value:
    numbers = count_up(b, start, stop, step)
    return cast(b, numbers, dtype or numbers.dtype)


@OPERATORS.add("Eye")
def identity(b: GraphBuilder, rows: Dim, columns: Dim, dtype: DType = FLOAT32) -> Value:
    return cast(b, b.map("equal", b.unsqueeze(b.iota(rows), [1]), b.iota(columns)), dtype)


@OPERATORS.add("Diag")
def diagonal_matrix(b: GraphBuilder, x: Value) -> Value:
    return b.reshape(b.where(identity(b, x.size, x.size, BOOL), b.reshape(x, [-1]), 0), x.shape * 2)


@OPERATORS.add("Meshgrid")
def grids(b: GraphBuilder, vectors: Values, indexing: Any = "xy") -> list[Value]:
    axes = list(range(len(vectors)))
    if indexing in ("xy", _INDEXING_XY):
        axes[:2] = axes[1::-1]
    shape = [vectors[axis].size for axis in axes]
    return [b.expand(b.reshape(x, (x.size, *(1,) * (len(axes) - 1 - axis))), shape) for x, axis in zip(vectors, axes)]


@OPERATORS.add("FullLike")
def fill_like(b: GraphBuilder, x: Value, value: Value, dtype: DType | None = None) -> Value:
    return fill_as(b, dtype or x.dtype, x.shape, value)


def _new(number: int) -> Callable[..., Value]:
    def convert(b: GraphBuilder, x: Value, size: Shape, dtype: DType | None = None) -> Value:
        return filled(b, number, dtype or x.dtype, size)

    return convert


OPERATORS.add_rows({"NewZeros": _new(0), "NewOnes": _new(1)})


@OPERATORS.add("Tile", "Repeat")
def repeat(b: GraphBuilder, x: Value, multiples: Shape) -> Value:
    return tile(b, x, (1,) * (x.rank - len(multiples)) + multiples)


@OPERATORS.add("FlattenExt")
def flatten(b: GraphBuilder, x: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    first, last = normal_axis(start_dim, x.rank), normal_axis(end_dim, x.rank) + 1
    return b.reshape(x, (*x.shape[:first], dims.product(x.shape[first:last]), *x.shape[last:]))


@OPERATORS.add("TransposeExt", "TransposeExtView")
def swap_axes(b: GraphBuilder, x: Value, dim0: int, dim1: int) -> Value:
    order = list(range(x.rank))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return b.transpose(x, order)


@OPERATORS.add("Split")
def split_evenly(b: GraphBuilder, x: Value, axis: int = 0, output_num: int = 1) -> list[Value]:
    return split(b, x, axis=axis, output_num=output_num, outputs=0)


@OPERATORS.add("SplitWithSize", "SplitWithSizeView")
def split_by_sizes(b: GraphBuilder, x: Value, split_size: Shape, dim: int = 0) -> list[Value]:
    return b.split(x, dim, split_size)


@OPERATORS.add("SplitTensor", "SplitTensorView")
def split_by_size(b: GraphBuilder, x: Value, split_size: int, dim: int = 0) -> list[Value]:
    (total,) = fixed([x.shape[dim]])
    count = _tuple_length(-(-total // split_size))
    return b.split(x, dim, [min(split_size, total - index * split_size) for index in range(count)])


@OPERATORS.add("Chunk", "ChunkView")
def split_by_count(b: GraphBuilder, x: Value, chunks: int, dim: int = 0) -> list[Value]:
    return split_by_size(b, x, -(-fixed([x.shape[dim]])[0] // chunks), dim)


@OPERATORS.add("Narrow", "NarrowView")
def narrow(b: GraphBuilder, x: Value, dim: int, start: Dim, length: Dim) -> Value:
    return b.narrow(x, dim, start + dims.less(start, 0) * x.shape[dim], length)


@OPERATORS.add("StridedSlice")
def strided_slice(
    b: GraphBuilder,
    x: Value,
    begin: Shape,
    end: Shape,
    strides: Shape,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Value:
    masks = rearrange.Masks(begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)
    return rearrange.strided_slice(b, x, begin, end, strides, masks)


@OPERATORS.add("SliceExt", "SliceExtView")
def slice_axis(b: GraphBuilder, x: Value, dim: int, start: Dim, end: Dim, step: Dim = 1) -> Value:
    return b.slice(x, {dim: (start, end, step)})


@OPERATORS.add("IndexSelect", "SelectExt", "SelectExtView")
def select(b: GraphBuilder, x: Value, dim: int, index: Value) -> Value:
    return b.gather(x, index, dim)


@OPERATORS.add("Embedding")
def embedding(
    b: GraphBuilder,
    indices: Value,
    weight: Value,
    padding: Any = None,
    max_norm: float | None = None,
    norm_type: Any = None,
    scale_gradient: Any = None,
) -> Value:
    if max_norm is not None:
        raise UnsupportedError("an embedding with `max_norm` changes its own weights")
    return b.gather(weight, indices)


@OPERATORS.add("EmbeddingLookup")
def lookup(b: GraphBuilder, table: Value, indices: Value, offset: int = 0) -> Value:
    """Indices outside the table give zeros."""
    places = b.map("sub", b.cast(indices, INT64), offset)
    inside = b.map("clip", places, 0, b.from_dims([table.shape[0] - 1], ()))
    found = b.unsqueeze(b.map("equal", places, inside), range(places.rank, places.rank + table.rank - 1))
    return b.where(found, b.gather(table, inside), 0)


@OPERATORS.add("TensorCopySlices")
def copy_slices(b: GraphBuilder, x: Value, value: Value, begin: Shape, end: Shape, strides: Shape) -> Value:
    places = rearrange.strided_slice(b, b.reshape(b.iota(x.size), x.shape), begin, end, strides, rearrange.Masks())
    updates = b.reshape(value, places.shape) if value.size == places.size else b.expand(value, places.shape)
    return b.reshape(b.apply(ScatterND(), b.reshape(x, [-1]), b.unsqueeze(places, [-1]), updates), x.shape)


@OPERATORS.add("Roll")
def roll(b: GraphBuilder, x: Value, shift: Ints, axis: Ints = ()) -> Value:
    if not axis:
        return b.reshape(roll(b, b.reshape(x, [-1]), shift, (0,)), x.shape)
    for amount, index in zip(shift, axis, strict=True):
        moved = dims.modulo(amount, x.shape[index])
        x = b.concat(b.split(x, index, [x.shape[index] - moved, moved])[::-1], index)
    return x


@OPERATORS.add("MirrorPad")
def mirror_pad(b: GraphBuilder, x: Value, paddings: Shape, *, mode: PaddingMode = "REFLECT") -> Value:
    return pad(b, x, paddings, padding_mode=mode)


@OPERATORS.add("PadV3", "ConstantPadND")
def pad_from_last(
    b: GraphBuilder,
    x: Value,
    paddings: Shape,
    value: Value | None = None,
    *,
    mode: str = "constant",
    paddings_contiguous: bool = True,
) -> Value:
    """The amounts begin with the last axis."""
    half = len(paddings) // 2
    sides = (paddings[::2], paddings[1::2]) if paddings_contiguous else (paddings[:half], paddings[half:])
    before, after = ((0,) * (x.rank - half) + side[::-1] for side in sides)
    kind = {"constant": "constant", "reflect": "reflect", "edge": "edge", "circular": "wrap"}[mode]
    return b.pad(x, before, after, kind, 0 if value is None else b.cast(value, x.dtype))


def _padding(mode: str) -> Callable[..., Value]:
    def convert(b: GraphBuilder, x: Value, padding: Shape) -> Value:
        return pad_from_last(b, x, padding, mode=mode)

    return convert


for _axes in (1, 2, 3):
    OPERATORS.add_rows({f"ReflectionPad{_axes}D": _padding("reflect"), f"ReplicationPad{_axes}D": _padding("edge")})
