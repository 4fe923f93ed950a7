"""Products whose weights stay in the cache. Pixels stream past once, and tiles finish in registers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from sporeling.backends.cpu.epilogue import Row
from sporeling.backends.cpu.ir import Index, Pointer, Val
from sporeling.backends.cpu.kernel import Kernel
from sporeling.backends.cpu.loops import fitting_lanes
from sporeling.backends.cpu.products.blocks import Block, each_tap, finish_vectors
from sporeling.backends.cpu.products.pixels import typical_side
from sporeling.backends.cpu.products.tiles import (
    UNROLL,
    Prefetcher,
    Sums,
    Tile,
    fewest_rows,
    tile_for,
    tiles_of,
)
from sporeling.backends.cpu.products.word_panels import WordPanels
from sporeling.backends.cpu.products.word_tiles import WideRows, word_sums
from sporeling.backends.cpu.target import CACHE_LINE, Target
from sporeling.backends.lowering.axes import is_within
from sporeling.backends.lowering.result import Result
from sporeling.graph import Dim
from sporeling.graph.dims import estimate

MOST_EPILOGUE_NODES = 10  # an epilogue is written out for each of the sums
_TALLEST_TILE, _MOST_UNROLLED_STEPS = 12, 9
_DOT_SUMS = 8
_FOLD_CYCLES = 6  # to add up the lanes of a vector
_CALL_STEPS = 8  # what a call of the shared tile and its separate epilogue cost, in steps along the depth
_MEMORY_LATENCY = 600  # cycles, on a busy machine


def shallow_tile(target: Target, runs: int, length: Dim, columns: Dim, line: Dim, result: Result) -> Tile | None:
    """The tile for lines of so many pixels, if writing it in line beats calling the shared one."""
    if not isinstance(length, int) or not isinstance(columns, int) or len(result.nodes) > MOST_EPILOGUE_NODES:
        return None
    depth, pixels = runs * length, typical_side(line)
    if not 0 < 4 * depth * columns <= target.l2_bytes // 2:
        return None
    shared = tile_for(target, columns).row_cycles(columns)
    if dot_cycles(target, runs, length, columns) < depth * shared:
        return Tile(max(min(_DOT_SUMS // columns, pixels), 1), 1, 1, 1)

    def cycles(tile: Tile) -> float:
        return tile.row_cycles(columns) * math.ceil(pixels / tile.rows) * tile.rows

    tallest = tiles_of(target, _TALLEST_TILE)
    lower = (replace(tile, rows=rows) for tile in tallest for rows in range(min(tile.rows, pixels), 2, -1))
    best = min(lower, key=cycles, default=None)
    return best if best and cycles(best) <= shared * pixels * (1 + _CALL_STEPS / depth) else None


def dot_cycles(target: Target, runs: int, length: int, columns: int) -> float:
    """For one pixel."""
    return columns * (runs * math.ceil(length / target.lanes) + _FOLD_CYCLES) if columns <= _DOT_SUMS else math.inf


def multiply_shallow(k: Kernel, block: Block, is_wide: Val | bool) -> None:
    """`is_wide` tells whether a line has as many pixels as a tile has rows."""
    tallest = block.panels.tile
    fewest = 1 if tallest.is_dot_product else fewest_rows(k.target, tallest)
    with k.loop(block.ys.start, block.ys.stop) as y:
        line = block.line(y)
        for wide in k.either(tallest.rows == 1 or is_wide):
            tile = tallest if wide else replace(tallest, rows=fewest)
            with k.loop(block.xs.start, block.xs.stop, tile.rows) as first:
                # The last tile steps back, or in a narrow line repeats the last pixel.
                steps_back = wide or fewest == 1
                x = k.minimum(first, block.xs.stop - tile.rows) if steps_back else first
                rows = [row if steps_back else k.minimum(row, block.xs.stop - 1 - x) for row in range(tile.rows)]
                start, pixel = (line + x * block.pitch).opaque(), block.sink.pixel(y, x)
                if tile.is_dot_product:
                    _dot_products(k, block, tile, start, pixel)
                else:
                    _all_panels(k, block, rows, start, pixel)


def _all_panels(k: Kernel, block: Block, distances: Sequence[Index], start: Pointer, pixel: Row) -> None:
    panels, sink, tile = block.panels, block.sink, replace(block.panels.tile, rows=len(distances))
    whole, rest = divmod(estimate(panels.columns), tile.width)
    steps = estimate(panels.depth * panels.count) * start.dtype.itemsize / 4
    lead = tile.rows * math.ceil(_MEMORY_LATENCY / (steps * tile.step_cycles))
    ahead = _fetch_rows(k, block, start + lead * block.pitch) if tile.rows > 1 else None

    starts = [start + row * block.pitch for row in distances]
    if panels.widens_rows:
        wide = WideRows(k, block.depth, tile.rows)
        starts = [wide.copy(row, index) for index, row in enumerate(starts)]
        k.keep_order()  # or LLVM would shuffle each word out of the registers that it has just stored

    def multiply(panel: Index, columns: int) -> None:
        used, first = tile.narrowed(columns), panel * tile.width
        if isinstance(panels, WordPanels):
            sums = word_sums(k, block, used, starts, [panel], ahead)
        else:
            sums = _float_sums(k, block, used, distances, start, block.weights + panel * k.dim(panels.size), ahead)
        for at in range(0, tile.rows, sink.writer.together):
            some = slice(at, at + sink.writer.together)
            rows = [sink.neighbour(pixel, distance) for distance in distances[some]]
            for row in rows if tile.rows > 1 else ():
                sink.neighbour(row, lead).prefetch(first, columns)
            finish_vectors(rows, first, sums[some], columns)

    if whole:
        with k.loop(whole) as panel:
            multiply(panel, tile.width)
    if rest:
        multiply(whole, rest)


def _fetch_rows(k: Kernel, block: Block, start: Pointer) -> Prefetcher | None:
    """Over the time of one tile, fetches as many rows as it has, if they lie end to end."""
    is_packed = isinstance(block.pitch, int) and is_within(block.pitch - block.depth.length, CACHE_LINE // 4)
    if not block.is_far or block.depth.taps or not is_packed:
        return None
    per_turn = math.ceil(4 * UNROLL * block.panels.tile.rows / estimate(block.panels.count))
    count = math.ceil(per_turn / CACHE_LINE)
    return Prefetcher(k, count, start.address, math.ceil(per_turn / count))


def _float_sums(
    k: Kernel,
    block: Block,
    tile: Tile,
    distances: Sequence[Index],
    start: Pointer,
    panel: Pointer,
    ahead: Prefetcher | None,
) -> list[list[Val]]:
    sums, length, rolled = Sums(k, tile), estimate(block.depth.length), list(block.depth.taps)
    offsets: list[Index] = list(range(length))
    while rolled and len(offsets) * rolled[-1][0] <= _MOST_UNROLLED_STEPS:
        count, stride = rolled.pop()
        offsets = [tap * k.dim(stride) + offset for tap in range(count) for offset in offsets]
    with each_tap(k, rolled) as (number, offset):
        first, panel = start + offset, panel + number * (len(offsets) * sums.tile.width)
        rows = [first + row * block.pitch for row in distances]
        if len(offsets) == length:
            sums.add_run(rows, length, panel, ahead)
        else:
            sums.add_steps(rows, offsets, panel)
    return sums.values


def _dot_products(k: Kernel, block: Block, tile: Tile, start: Pointer, pixel: Row) -> None:
    lanes, length, columns = k.target.lanes, estimate(block.depth.length), range(estimate(block.panels.columns))
    sums = [[k.variable(k.constant(0, lanes=lanes)) for _ in columns] for _ in range(tile.rows)]
    with each_tap(k, block.depth.taps) as (number, offset):
        for step, count in k.vectors(length, lanes):
            first, panel = start + (offset + step), block.weights + (number * length + step)
            weights = [panel.load(column * k.dim(block.panels.size), lanes, count) for column in columns]
            for row, totals in enumerate(sums):
                x = first.load(row * block.pitch, lanes, count)
                for total, weight in zip(totals, weights):
                    total.value = k.fma(x, weight, total.value)
    for distance, totals in enumerate(sums):
        joined = k.constant(0, lanes=fitting_lanes(len(columns)))
        for column, total in enumerate(totals):
            joined = joined.with_lane(column, k.fold_lanes(total.value, Val.__add__))
        block.sink.neighbour(pixel, distance).store(0, joined, len(columns))
