"""Matrix products."""

from __future__ import annotations

from dataclasses import replace

from sporeling.backends.cpu.epilogue import Writer
from sporeling.backends.cpu.ir import Index, is_narrow
from sporeling.backends.cpu.kernel import Kernel
from sporeling.backends.cpu.kernels import plain_products
from sporeling.backends.cpu.lowering import Lowering
from sporeling.backends.cpu.products.arithmetic import for_halves, for_integers
from sporeling.backends.cpu.products.blocks import Block, Depth
from sporeling.backends.cpu.products.deep import multiply_deep
from sporeling.backends.cpu.products.dense import most_of
from sporeling.backends.cpu.products.layers import with_axis
from sporeling.backends.cpu.products.panels import Matrices, Panels
from sporeling.backends.cpu.products.pixels import (
    Cuts,
    Limits,
    Sink,
    Source,
    Span,
    cut_for_tasks,
    locate_task,
    task_count,
)
from sporeling.backends.cpu.products.shallow import multiply_shallow
from sporeling.backends.cpu.products.vector import multiply_vector
from sporeling.backends.cpu.products.weights import Weights
from sporeling.backends.cpu.registry import generator
from sporeling.backends.lowering.axes import Axes
from sporeling.backends.lowering.result import Result
from sporeling.backends.lowering.views import View
from sporeling.graph import Dim, Node, TensorType, Value
from sporeling.graph.dims import bounds, estimate, maximum, product, round_up
from sporeling.graph.types import FLOAT32
from sporeling.ops.low_precision import CompactMatMul, IntegerMatMul
from sporeling.ops.products import MatMul

_ROWS_AT_MEMORY_SPEED = 8  # fewer rows than this take as long, waiting for the weights
_LEAST_TILES_PER_TASK = 4
_MOST_EXPANDED_WEIGHTS = 1 << 14  # so few are quicker as float32, and take no room to speak of


@generator(MatMul, epilogue=True)
def matmul(lowering: Lowering, op: MatMul, node: Node, result: Result) -> None:
    a, b = node.inputs
    if a.dtype != FLOAT32:
        return plain_products.matmul(lowering, op, node, result)
    write_product(lowering, lowering.dense_rows(a), Weights(node, Matrices.of(b)), result)


def _unless_constant_weights(node: Node) -> str | None:
    weights = node.inputs[1]
    is_constant = weights.data is not None and weights.size != 0
    return None if is_constant else f"no generator for {node.op.kind} with weights that are computed or empty"


@generator(IntegerMatMul, epilogue=True, decline=_unless_constant_weights)
def integer_matmul(lowering: Lowering, op: IntegerMatMul, node: Node, result: Result) -> None:
    weights = Weights(node, Matrices.of(node.inputs[1]), for_integers(lowering.target))
    write_product(lowering, lowering.dense_rows(node.inputs[0]), weights, result)


@generator(CompactMatMul, epilogue=True, constants=True, decline=_unless_constant_weights)
def compact_matmul(lowering: Lowering, op: CompactMatMul, node: Node, result: Result) -> None:
    (x, stored, *_), a = node.inputs, lowering.dense_rows(node.inputs[0])
    weights, arithmetic = Weights(node, Matrices.of(stored)), for_halves(lowering.target, stored.dtype)
    if estimate(stored.size) <= _MOST_EXPANDED_WEIGHTS:
        expanded = op.expanded(*(value.constant() for value in node.inputs[1:]))
        weights = Weights(node, Matrices.of(Value(TensorType(FLOAT32, stored.shape), data=expanded)))
    elif op.is_loose and arithmetic and is_narrow(stored.dtype) and x.shape[-1] % 2 == 0 and x.size != x.shape[-1]:
        a, weights = lowering.cast(a, stored.dtype), replace(weights, arithmetic=arithmetic)
    write_product(lowering, a, weights, result)


def write_product(lowering: Lowering, a: View, weights: Weights, result: Result, *, is_batch: bool = False) -> None:
    """`a` has dense rows. Batch dimensions broadcast. With `is_batch` the rows count images, so there is often one."""
    target, matrices = lowering.target, weights.matrices
    depth, columns = matrices.depth, matrices.columns
    if weights.arithmetic:
        a = _with_whole_steps(lowering, a, weights.arithmetic.step_bytes // a.dtype.itemsize)
    a = a.broadcast((*result.shape[:-1], depth))
    # The strides of this view count matrices of weights.
    varying = View.whole(a.type.with_shape((*matrices.batch, 1, 1))).broadcast(result.shape)
    axes = _row_axes([a, varying, *result.views])
    a, varying, result = axes(a), axes(varying), result.with_views(axes)
    *batch, rows, _ = result.shape
    typical = estimate(rows, 1) if is_batch else rows
    inline = weights.inline_tile(target, 1, typical, result)
    tile = inline or weights.tile(target, typical)
    is_streamed = not inline and (typical == 1 or (not isinstance(rows, int) and lowering.is_decoder))
    panels = weights.pack(lowering, tile, Depth((), depth), is_streamed=is_streamed)
    most_rows = None if inline else most_of(rows, weights.rows_per_pass(target, panels.tile))
    a, result = with_axis(a, -2), result.with_views(lambda view: with_axis(view, -2))

    cycles = (
        product(batch)
        * maximum(rows, _ROWS_AT_MEMORY_SPEED)
        * columns
        * (depth * a.dtype.itemsize // 4 + 8)
        // (2 * target.lanes)
    )
    with lowering.kernel("matmul", cycles) as k:
        writer, images = Writer(k, result), k.dims(batch)
        cuts = _cut(k, task_count(images), rows, most_rows, panels)
        with k.tasks(task_count(images, cuts)) as task:
            image, (xs, chosen) = locate_task(k, task, images, cuts)
            source, sink, matrix = Source.of(k, a, image), Sink(writer, image), k.offset_at(varying, image)
            start = panels.first_of(k, matrix)
            block = Block(source.line, source.pitch, Depth((), depth), Span(0, 1), xs, sink, panels, start, chosen)
            _multiply(k, replace(block, matrix=matrix, is_far=a.outgrows(target.l2_bytes)), rows, most_rows)


def _with_whole_steps(lowering: Lowering, a: View, step: int) -> View:
    """A tile may read each row to the end of a step."""
    *rows, depth = a.shape
    if depth % step == 0:
        return a
    return lowering.copy(a, lowering.temporary(a.dtype, (*rows, round_up(depth, step))).narrowed(len(rows), 0, depth))


def _cut(k: Kernel, images: Index, rows: Dim, most_rows: int | None, panels: Panels) -> list[Cuts]:
    """Of the rows, and of the panels. A thread that keeps to its rows from step to step finds them in its cache."""
    tile, count = panels.tile, k.dim(panels.count)
    unit = 1 if most_rows == rows or (most_rows or tile.rows) < tile.rows else tile.rows
    by_rows = k.dim(rows), Limits(_LEAST_TILES_PER_TASK * tile.rows, most_rows, unit)
    if most_rows is None:
        return [*cut_for_tasks(k, images, k.wanted_tasks, [by_rows]), Cuts(count, 1)]
    (lines,) = cut_for_tasks(k, images, k.workers, [by_rows])
    return [lines, *cut_for_tasks(k, images * lines.count, k.wanted_tasks, [(count, Limits(1))])]


def _multiply(k: Kernel, block: Block, rows: Dim, most_rows: int | None) -> None:
    tile = block.panels.tile
    if tile.is_dot_product:
        return multiply_shallow(k, block, block.xs.length >= tile.rows)
    # Whether there are few rows never depends on the threads, nor therefore does the order of a sum.
    fewest = 2 if most_rows else tile.rows
    low, high = bounds(rows)
    for is_few in k.either(high < fewest or (low < fewest and k.dim(rows) < fewest)):
        if is_few:
            with k.loop(block.xs.start, block.xs.stop) as x:
                multiply_vector(k, block, x)
        elif most_rows:
            multiply_deep(k, block, most_rows)
        else:
            with k.when(block.xs.length > 0):
                multiply_shallow(k, block, True)


def _row_axes(views: list[View]) -> Axes:
    """As few axes as can be before the last. The weights, `views[1]`, do not vary along the one next to it."""
    last = len(views[0].shape) - 1
    groups = Axes.merging(views, range(last)).groups
    if groups[-1] and views[1].strides[groups[-1][-1]] != 0:
        groups += ((),)
    return Axes((*groups, (last,)))
