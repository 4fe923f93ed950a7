"""The work of one task in a product: a rectangle of pixels times some panels. A matrix is one line of pixels."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from sporeling.backends.cpu.epilogue import Row
from sporeling.backends.cpu.ir import Index, Pointer, Val, joined
from sporeling.backends.cpu.kernel import Kernel
from sporeling.backends.cpu.products.panels import Panels
from sporeling.backends.cpu.products.pixels import Sink, Span
from sporeling.backends.cpu.products.tiles import Tile
from sporeling.graph import Dim


@dataclass(frozen=True)
class Depth:
    """What one pixel of the result sums over: a run of adjacent elements at each tap."""

    taps: tuple[tuple[int, Dim], ...]  # axes, as (count, stride)
    length: Dim

    @property
    def runs(self) -> int:
        return math.prod(count for count, _ in self.taps)


@dataclass(frozen=True)
class Block:
    """The result's pixel (y, x) begins to read at `line(y) + x * pitch`."""

    line: Callable[[Index], Pointer]
    pitch: Index
    depth: Depth
    ys: Span
    xs: Span
    sink: Sink
    panels: Panels
    weights: Pointer  # the first panel of the matrix
    chosen: Span  # of the panels
    first_column: Index = 0  # of the matrix, in the result
    matrix: Index = 0  # its number
    is_far: bool = False  # whether the pixels come from beyond the L2 cache


@contextmanager
def each_tap(k: Kernel, taps: Sequence[tuple[int, Dim]]) -> Iterator[tuple[Index, Index]]:
    """The number of each tap, and its offset."""
    with ExitStack() as loops:
        number: Index = 0
        offset: Index = 0
        for count, stride in taps:
            tap = loops.enter_context(k.loop(count))
            number, offset = number * count + tap, offset + tap * k.dim(stride)
        yield number, offset


def finish(k: Kernel, row: Row, first_column: Index, sums: Pointer, columns: Index) -> None:
    """Send sums that lie in memory through the epilogue."""
    finish_rows(k, [row], first_column, [sums], columns)


def finish_rows(k: Kernel, rows: Sequence[Row], first_column: Index, sums: Sequence[Pointer], columns: Index) -> None:
    lanes, writer = k.target.lanes, rows[0].writer
    if isinstance(columns, int) and columns <= 4 * lanes:
        vectors = [[each.load(at, lanes) for at in range(0, columns, lanes)] for each in sums]
        return finish_vectors(rows, first_column, vectors, columns)
    for offset, count in k.vectors(columns, lanes):
        writer.store(rows, first_column + offset, [each.load(offset, lanes) for each in sums], count)


def finish_vectors(rows: Sequence[Row], first_column: Index, sums: Sequence[Sequence[Val]], columns: int) -> None:
    lanes, step = sums[0][0].lanes, rows[0].lanes
    for offset in range(0, columns, step):
        supplied = [joined(vectors[offset // lanes : (offset + step) // lanes]) for vectors in sums]
        count = columns - offset if columns - offset < supplied[0].lanes else None
        rows[0].writer.store(rows, first_column + offset, supplied, count)


def panel_kinds(k: Kernel, tile: Tile, columns: Dim, panel: Index) -> Iterator[tuple[Tile, Index]]:
    """A branch for whole panels and one for the last, with the tile and the number of columns of each."""
    whole, rest = columns // tile.width, columns % tile.width
    for is_whole in k.either(rest == 0 or (whole != 0 and panel < k.dim(whole))):
        if is_whole:
            yield tile, tile.width
        else:
            yield tile.narrowed(rest) if isinstance(rest, int) else tile, k.dim(rest)
