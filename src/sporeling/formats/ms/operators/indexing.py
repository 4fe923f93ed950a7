"""Gathering and scattering."""

from __future__ import annotations

from collections.abc import Callable

from sporeling.formats.composites import rearrange
from sporeling.formats.ms.operators.arithmetic import promoted
from sporeling.formats.ms.table import PRIMITIVES, Values
from sporeling.graph import Dim, Shape, Value
from sporeling.graph.types import BOOL, INT32, INT64, is_integer
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.indexing import GatherElements, GatherND, Reduction, ScatterElements, ScatterND
from sporeling.ops.selection import NonZero
from sporeling.ops.shapes import normal_axis


def zeros(b: GraphBuilder, shape: Shape, like: Value) -> Value:
    return b.expand(b.constant(0, like.dtype), shape)


@PRIMITIVES.add("Gather")
def gather(b: GraphBuilder, x: Value, indices: Value, axis: int = 0, batch_dims: int = 0) -> Value:
    indices = indices if is_integer(indices.dtype) else b.cast(indices, INT64)
    return rearrange.gather(b, x, indices, axis, batch_dims)


@PRIMITIVES.add("GatherD")
def gather_elements(b: GraphBuilder, x: Value, dim: int, indices: Value) -> Value:
    return b.apply(GatherElements(normal_axis(dim, x.rank)), x, indices)


def scatter(reduction: Reduction) -> Callable[..., Value]:
    return lambda b, x, indices, updates: b.apply(ScatterND(reduction), x, indices, b.cast(updates, x.dtype))


PRIMITIVES.add_rows(
    {
        "GatherNd": lambda b, x, indices: b.apply(GatherND(), x, indices),
        "ScatterNdUpdate": scatter("none"),
        "TensorScatterAdd": scatter("add"),
        "Custom:TensorScatterMax": scatter("max"),
        "InvertPermutation": lambda b, x: b.apply(ScatterElements(), x, x, b.iota(x.size, x.dtype)),
    }
)


@PRIMITIVES.add("ScatterNd")
def scatter_into_zeros(b: GraphBuilder, indices: Value, updates: Value, shape: Shape) -> Value:
    return b.apply(ScatterND("add"), zeros(b, shape, updates), indices, updates)


@PRIMITIVES.add("ScatterElements")
def scatter_elements(
    b: GraphBuilder, x: Value, indices: Value, updates: Value, axis: int = 0, reduction: str = "none"
) -> Value:
    reductions: dict[str, Reduction] = {"none": "none", "0": "none", "add": "add", "1": "add"}
    return b.apply(ScatterElements(normal_axis(axis, x.rank), reductions[reduction]), x, indices, updates)


@PRIMITIVES.add("UnsortedSegmentSum")
def segment_sum(b: GraphBuilder, x: Value, segments: Value, num_segments: Dim) -> Value:
    # Rows of a negative segment are dropped: they go to one more row at the end.
    places = b.unsqueeze(b.map("max", segments, -1), [-1])
    totals = b.apply(ScatterND("add"), zeros(b, (num_segments + 1, *x.shape[segments.rank :]), x), places, x)
    return b.narrow(totals, 0, 0, num_segments)


@PRIMITIVES.add("EmbeddingLookupFusion")
def embedding_lookup(b: GraphBuilder, operands: Values, *, max_norm: float = 0) -> Value:
    """The tables, then the indices. As in MindSpore Lite, `max_norm` scales each row to that sum."""
    *tables, indices = operands
    rows = b.gather(b.concat(tables, 0), indices)
    if max_norm == 0:
        return rows
    total = b.reduce("sum", rows, range(indices.rank, rows.rank))
    return b.where(b.map("equal", total, 0), rows, b.map("mul", rows, b.map("div", max_norm, total)))


@PRIMITIVES.add("Where", "NonZero")
def where(b: GraphBuilder, condition: Value, x: Value | None = None, y: Value | None = None) -> Value:
    if x is None or y is None:
        return b.cast(b.apply(NonZero(), condition), INT32)
    return b.where(b.cast(condition, BOOL), *promoted(b, x, y))


@PRIMITIVES.add("OneHot")
def one_hot(b: GraphBuilder, indices: Value, depth: Dim, on: Value, off: Value | None = None, axis: int = -1) -> Value:
    """With three inputs it is ONNX's: the last is (off, on), and negative indices count from the end."""
    indices = b.cast(indices, INT64)
    if off is None:
        off, on = b.split(b.reshape(on, [2]), 0, [1, 1])
        indices = b.where(b.map("less", indices, 0), b.map("add", indices, b.from_dims([depth], ())), indices)
    hot = b.map("equal", b.unsqueeze(indices, [-1]), b.iota(depth))
    return b.move_axis(b.where(hot, *promoted(b, b.reshape(on, ()), b.reshape(off, ()))), -1, axis)


@PRIMITIVES.add("ReverseSequence")
def reverse_steps(b: GraphBuilder, x: Value, lengths: Value, seq_dim: int, batch_dim: int = 0) -> Value:
    return rearrange.reverse_sequence(b, x, lengths, seq_dim, batch_dim)


def _triangle(test: str) -> Callable[..., Value]:
    def convert(b: GraphBuilder, x: Value, diagonal: Dim = 0) -> Value:
        rows, columns = x.shape[-2:]
        offsets = b.map("sub", b.iota(columns), b.unsqueeze(b.iota(rows), [1]))
        return b.where(b.map(test, offsets, b.from_dims([diagonal], ())), x, 0)

    return convert


PRIMITIVES.add_rows({"Triu": _triangle("greater_equal"), "Tril": _triangle("less_equal")})
