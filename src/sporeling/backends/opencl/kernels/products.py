"""Matrix products, and convolutions as products whose left matrix is gathered from the image."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sporeling.backends.lowering.axes import Axes
from sporeling.backends.lowering.result import Result
from sporeling.backends.lowering.views import View
from sporeling.backends.opencl.c_math import C_TYPES
from sporeling.backends.opencl.kernel import Kernel, Output, Tensor
from sporeling.backends.opencl.kernels.tiles import SLAB, WIDE, Matrix, Slab, Sums, tile_for
from sporeling.backends.opencl.limits import Limits
from sporeling.backends.opencl.lowering import Lowering
from sporeling.backends.opencl.registry import generator
from sporeling.graph import Dim, DType, Node, Shape, Value
from sporeling.graph.dims import ceil_div, less, product
from sporeling.graph.types import FLOAT16, FLOAT64
from sporeling.ops.low_precision import CompactMatMul, IntegerMatMul
from sporeling.ops.numpy_math import working_dtype
from sporeling.ops.products import MatMul

_FEW_ROWS = 4  # up to this many, a tile would be mostly empty
_STRETCH = 256  # steps that are summed apart, so that a long sum of floats does not drift


@dataclass(frozen=True)
class Product:
    """`result` is `[*batch, *rows, columns]`. The matrices are made for the coordinates of one item of the batch."""

    result: Result
    batch_rank: int
    depth: Dim
    left: Callable[[Kernel, list[str]], Matrix]
    right: View  # [*batch, columns, depth]
    dtype: DType  # of the sums
    is_half: bool = False

    @property
    def batch(self) -> Shape:
        return self.result.shape[: self.batch_rank]

    @property
    def rows(self) -> Shape:
        return self.result.shape[self.batch_rank : -1]


def sum_dtype(dtype: DType) -> DType:
    """Integers are summed without a sign, so that they wrap."""
    return working_dtype(dtype) if dtype.kind == "f" else np.dtype(np.uint64 if dtype.itemsize == 8 else np.uint32)


def strided(k: Kernel, view: View, at: Sequence[str], zero: View | None = None) -> Matrix:
    """`view` is `[*batch, *lines, depth]`, and `at` is a place in the batch."""
    tensor, lines = k.tensor(view), view.shape[len(at) : -1]
    element = less_zero(k, tensor, zero)
    return Matrix(
        k.argument(product(lines)),
        lambda line: [k.let(tensor.offset([*at, *k.unravel(line, lines)]))],
        lambda step: [tensor.offset([step], -1)],
        lambda line, step: element(f"{line[0]} + {step[0]}"),
        view.strides[-1] == 1,
    )


def less_zero(k: Kernel, tensor: Tensor, zero: View | None) -> Callable[[str], str]:
    """Reads elements, less the zero point of a quantised tensor."""
    if zero is None:
        return tensor.element
    level = k.tensor(zero).load([])
    return lambda offset: f"({tensor.element(offset)} - {level})"


def _if_not_numbers(node: Node, limits: Limits) -> str | None:
    if isinstance(node.op, CompactMatMul) and any(value.data is None for value in node.inputs[1:]):
        return "compact weights must be constants"
    return "no kernel for a product of bool" if node.output.dtype.kind == "b" else None


@generator(MatMul, IntegerMatMul, CompactMatMul, epilogue=True, decline=_if_not_numbers)
def matmul(lowering: Lowering, op: MatMul | IntegerMatMul | CompactMatMul, node: Node, result: Result) -> None:
    left, right, *others = node.inputs
    if isinstance(op, CompactMatMul) and right.dtype != FLOAT16:
        weights = lowering.weights((right, *others), lambda: op.expanded(*map(Value.constant, (right, *others))))
    else:
        weights = lowering.view(right) if right.data is None else lowering.weights(right, right.constant)
    zero = lowering.view(others[0]) if isinstance(op, IntegerMatMul) else None
    write_matmul(lowering, lowering.view(left), weights, result, zero)


def write_matmul(lowering: Lowering, a: View, b: View, result: Result, zero: View | None = None) -> None:
    """Axes of the batch along which `b` stays the same count as rows."""
    *outer, columns = result.shape
    depth, last = a.shape[-1], len(outer)
    a, b = a.broadcast((*outer, depth)), b.broadcast((*outer[:-1], *b.shape[-2:]))
    varying = [axis for axis in range(last - 1) if b.strides[axis] != 0]
    batch = Axes.merging([*result.views, a, b], varying).groups
    rows = Axes.merging([*result.views, a], (axis for axis in range(last) if axis not in varying)).groups
    axes = Axes((*batch, *rows, (last,)))
    right = Axes((*batch, (last,), (last - 1,)))(b)
    assert result.anchor is not None and right.shape[-2] == columns
    dtype = sum_dtype(result.anchor.dtype)
    job = Product(result.with_views(axes), len(batch), depth, lambda k, at: strided(k, axes(a), at, zero), right, dtype)
    write_product(lowering, job)


def write_product(lowering: Lowering, job: Product, *, may_be_thin: bool = True) -> None:
    """Where the number of rows varies, there are two kernels, and each run launches one of them."""
    is_half = lowering.step.is_half and lowering.limits.has_half and job.right.dtype == FLOAT16
    is_thin = less(product(job.rows), _FEW_ROWS + 1) if may_be_thin else 0
    if is_thin != 0:
        _gemv(lowering, job, is_thin)
    if is_thin != 1:
        _gemm(lowering, replace(job, is_half=is_half), 1 - is_thin)


def _gemm(lowering: Lowering, job: Product, only_if: Dim) -> None:
    rows, columns = product(job.rows), job.result.shape[-1]
    staged = FLOAT16 if job.is_half else job.dtype
    tile = tile_for(lowering.limits, rows, columns, lambda tile: tile.slab_elements * staged.itemsize)
    with lowering.kernel("gemm", tile.group_size, only_if=only_if) as k:
        *at, down, across = k.grid((*job.batch, ceil_div(rows, tile.rows), ceil_div(columns, tile.columns)))
        top, left = k.let(f"{down} * {tile.rows}"), k.let(f"{across} * {tile.columns}")
        a, b, depth = job.left(k, at), strided(k, job.right, at), k.argument(job.depth)
        slabs = Slab(k, tile.rows, staged), Slab(k, tile.columns, staged)
        loaders = slabs[0].loader(a, top), slabs[1].loader(b, left)
        y, x = k.seat(tile.across)
        totals, sums = Sums(k, job.dtype), Sums(k, staged)
        with k.loop(depth, 0, SLAB) as start:
            for load in loaders:
                load(start, depth)
            k.barrier()
            sums.multiply(*slabs, y, x)
            # Halves hold the sum of one slab only.
            with k.block("" if job.is_half else f"if ({start} % {_STRETCH} == {_STRETCH - SLAB})"):
                totals.add(sums)
                k.line(*(f"{row} = ({sums.c_type})0;" for row in sums.rows))
            k.barrier()
        totals.add(sums)
        output = Output(k, job.result)
        with totals.each(f"{top} + {y} * {WIDE}", f"{left} + {x} * {WIDE}", a.lines, b.lines) as (row, column, total):
            output.store([*at, *k.unravel(row, job.rows), column], total)


def _gemv(lowering: Lowering, job: Product, only_if: Dim) -> None:
    """A group takes some columns of one row, and its work-items share out the depth."""
    limits, c_type = lowering.limits, C_TYPES[job.dtype]
    group_size = min(limits.group_size, 256 if limits.local_bytes >= 256 * FLOAT64.itemsize else 64)
    is_dense_in_depth = job.right.strides[-1] == 1
    fast = min(32, group_size)
    shares, width = (fast, group_size // fast) if is_dense_in_depth else (group_size // fast, fast)
    with lowering.kernel("gemv", group_size, only_if=only_if) as k:
        *at, row, across = k.grid((*job.batch, product(job.rows), ceil_div(job.result.shape[-1], width)))
        a, b, depth = job.left(k, at), strided(k, job.right, at), k.argument(job.depth)
        share, lane = k.seat(fast)[:: -1 if is_dense_in_depth else 1]
        column = k.let(f"{across} * {width} + {lane}")
        lines = a.line(row), b.line(k.let(f"min({column}, {b.lines} - 1)"))
        total, parts = k.let("0", c_type), k.local(c_type, group_size)
        with k.loop(depth, 0, _STRETCH) as start:
            part = k.let("0", c_type)
            with k.loop(f"min({start} + {_STRETCH}, {depth})", f"{start} + {share}", shares) as step:
                factors = [f"({c_type})({side.read(line, side.step(step))})" for side, line in zip((a, b), lines)]
                k.line(f"{part} += {' * '.join(factors)};")
            k.line(f"{total} += {part};")
        k.line(f"{parts}[{share} * {width} + {lane}] = {total};")
        k.barrier()
        with k.block(f"if ({share} == 0 && {column} < {b.lines})"):
            with k.loop(shares, 1) as other:
                k.line(f"{total} += {parts}[{other} * {width} + {lane}];")
            Output(k, job.result).store([*at, *k.unravel(row, job.rows), column], k.m.new(total, job.dtype))
