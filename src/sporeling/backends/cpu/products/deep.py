"""Products with large weights. Panels are the outer loop, so that each is fetched once for many pixels."""

from __future__ import annotations

from sporeling.backends.cpu.epilogue import Row
from sporeling.backends.cpu.ir import Index, Pointer
from sporeling.backends.cpu.kernel import Kernel
from sporeling.backends.cpu.products.blocks import Block, Depth, each_tap, finish_rows, panel_kinds
from sporeling.backends.cpu.products.compact import CompactPanels
from sporeling.backends.cpu.products.pixels import Span
from sporeling.backends.cpu.products.tiles import (
    Prefetcher,
    Runs,
    Tile,
    Upcoming,
    multiply_rows,
    prefetches_per_turn,
    row_tiles,
)
from sporeling.backends.cpu.products.word_panels import WordPanels
from sporeling.backends.cpu.products.word_tiles import WideRows, word_sums
from sporeling.backends.cpu.target import Target
from sporeling.graph import Dim
from sporeling.graph.types import INT64

_COLUMNS_PER_PASS = 192  # whose partial sums wait in the L2 cache while the depth is walked
_SHORTEST_PASS, _LONGEST_PASS, _MOST_ROWS = 128, 1024, 288


def _depth_per_pass(target: Target, tile: Tile) -> int:
    """So much of a panel, and of the next one, stays in the L2 cache beside the rows. Fitting the L1 is slower."""
    return min(max(target.l2_bytes // 6 // (4 * tile.width), _SHORTEST_PASS), _LONGEST_PASS)


def rows_per_pass(target: Target, tile: Tile, depth: Dim) -> int:
    """So many rows stay in the L2 cache, with their partial sums, while the panels stream past."""
    most = _depth_per_pass(target, tile)
    floats = depth if isinstance(depth, int) and depth <= most else most + _COLUMNS_PER_PASS
    return min(max(target.l2_bytes * 3 // 4 // (4 * max(floats, 1)), 2 * tile.rows), _MOST_ROWS)


def multiply_deep(k: Kernel, block: Block, most_pixels: int) -> None:
    table, count = _PixelTable(k, block, most_pixels), block.ys.length * block.xs.length
    if isinstance(block.panels, WordPanels):
        _multiply_words(k, block, table, count)
    else:
        _multiply_floats(k, block, table, count, most_pixels)


def _multiply_floats(k: Kernel, block: Block, table: _PixelTable, count: Index, most_pixels: int) -> None:
    """Walks the depth in passes that fit the caches, and calls the shared tile."""
    panels, tile, chosen = block.panels, block.panels.tile, block.chosen
    passes = _Passes(k, block.depth, _depth_per_pass(k.target, tile))
    is_split = passes.count != 1
    together = max(_COLUMNS_PER_PASS // tile.width, 1)
    sums = k.scratch((together * most_pixels if is_split else tile.rows) * tile.width)
    compact = panels if isinstance(panels, CompactPanels) else None
    per_element = compact.per_element if compact else 1
    step = k.ceil_div(
        Upcoming.spread(k, tile, count, block.weights).step, 4 * per_element // panels.view.dtype.itemsize
    )

    def weights_at(panel: Index, first_step: Index) -> Pointer:
        return block.weights + (panel * k.dim(panels.size) + first_step // per_element * tile.width)

    with (
        k.loop(chosen.start, chosen.stop, together if is_split else chosen.length) as first,
        k.loop(passes.count) as turn,
    ):
        stop = k.minimum(first + together, chosen.stop) if is_split else chosen.stop
        runs, first_step, steps = passes.at(turn)
        is_last = turn + 1 >= passes.count
        afterwards = k.select(is_last, weights_at(stop, 0), weights_at(first, first_step + steps))
        with k.loop(first, stop) as panel:
            weights = weights_at(panel, first_step)
            ahead = k.variable(k.select(panel + 1 < stop, weights + k.dim(panels.size), afterwards))
            if compact:
                weights = k.scratch(2 * _depth_per_pass(k.target, tile) * tile.width)
                compact.widen(k, panel, first_step, steps, weights)
            with row_tiles(k, count, tile.rows) as (row, height):
                out = sums + ((panel - first) * most_pixels + row) * tile.width if is_split else sums
                for used, columns in panel_kinds(k, tile, panels.columns, panel):
                    rows, upcoming = (table.starts + row, height), Upcoming(ahead.value, step)
                    ahead.value = multiply_rows(k, used, rows, runs, weights, (out, tile.width), upcoming, turn > 0)
                    with k.when(is_last):
                        _finish_rows(k, block, table, Span(row, row + height), panel, out, columns)


def _multiply_words(k: Kernel, block: Block, table: _PixelTable, count: Index) -> None:
    """These weights are small enough for one pass. Tiles come in batches that the epilogue's groups of rows divide."""
    panels, tile = block.panels, block.panels.tile
    assert isinstance(panels, WordPanels)
    batch, upcoming = block.sink.writer.together * tile.rows, Upcoming.spread(k, tile, count, block.weights)
    sums = k.stack(batch * tile.width, panels.arithmetic.sum_dtype)
    with k.loop(block.chosen.start, block.chosen.stop) as panel:
        start = upcoming.start + (panel + 1) * k.dim(panels.size)
        ahead = Prefetcher(k, prefetches_per_turn(tile), start.address, upcoming.step)
        for used, columns in panel_kinds(k, tile, panels.columns, panel):
            with k.loop(0, count, batch) as first:
                span = Span(first, k.minimum(first + batch, count))
                with k.loop(0, span.length if batch > tile.rows else batch, tile.rows) as at:
                    indices, out = _repeating_last(k, first + at, tile.rows, count), sums + at * tile.width
                    rows = [table.starts.load_pointer(index, table.dtype) for index in indices]
                    for row, totals in enumerate(word_sums(k, block, used, rows, [panel], ahead)):
                        for vector, total in enumerate(totals):
                            out.store(total, row * tile.width + vector * tile.lanes)
                _finish_rows(k, block, table, span, panel, sums, columns)


def _finish_rows(
    k: Kernel, block: Block, table: _PixelTable, rows: Span, panel: Index, sums: Pointer, columns: Index
) -> None:
    width, together = block.panels.tile.width, block.sink.writer.together
    column = block.first_column + panel * width
    with k.loop(0, rows.length, together) as first:
        indices = _repeating_last(k, first, together, rows.length)
        pixels = [table.pixel(rows.start + index) for index in indices]
        finish_rows(k, pixels, column, [sums + index * width for index in indices], columns)
        for pixel in pixels:
            pixel.prefetch(column + width, width)


def _repeating_last(k: Kernel, first: Index, count: int, stop: Index) -> list[Index]:
    return [first, *(k.minimum(first + row, stop - 1) for row in range(1, count))]


class _PixelTable:
    """Lets a tile take its rows from several lines, or from widened copies."""

    def __init__(self, k: Kernel, block: Block, most: int) -> None:
        self._block = block
        self.starts = k.scratch(most, INT64)
        self._places = None if block.ys.length == 1 else k.scratch(2 * most, INT64)
        wide = WideRows(k, block.depth, most) if block.panels.widens_rows else None
        with k.loop(block.ys.start, block.ys.stop) as y:
            line, first = block.line(y), (y - block.ys.start) * block.xs.length - block.xs.start
            with k.loop(block.xs.start, block.xs.stop) as x:
                start = wide.copy(line + x * block.pitch, first + x) if wide else line + x * block.pitch
                self.starts.store_pointer(start, first + x)
                self.dtype = start.dtype
                if self._places:
                    self._places.store(k.index(y), 2 * (first + x))
                    self._places.store(k.index(x), 2 * (first + x) + 1)

    def pixel(self, index: Index) -> Row:
        block = self._block
        if self._places is None:
            return block.sink.pixel(block.ys.start, block.xs.start + index)
        place = self._places + 2 * index
        return block.sink.pixel(place.load(0), place.load(1))


class _Passes:
    """The depth in parts of about `steps`: several short runs together, or a long one in pieces."""

    def __init__(self, k: Kernel, depth: Depth, steps: int) -> None:
        self._k, self._runs, self._length = k, depth.runs, k.dim(depth.length)
        self._offsets = _offsets_of(k, depth) if depth.taps else None
        slack = steps // 4  # a pass a little too long is better than one more
        self._pieces = k.maximum(k.ceil_div(k.maximum(self._length - slack, 1), steps), 1)
        self._piece = self._length if self._pieces == 1 else k.ceil_div(self._length, 4 * self._pieces) * 4
        groups = depth.runs
        if isinstance(self._length, int) and self._pieces == 1:
            groups = min(max(-(-(depth.runs * self._length - slack) // steps), 1), depth.runs)
        self._together = -(-depth.runs // groups)
        self.count = -(-depth.runs // self._together) * self._pieces

    def at(self, turn: Index) -> tuple[Runs, Index, Index]:
        """The runs of a pass, its first step along the whole depth, and how many steps it has."""
        k = self._k
        first_run = turn // self._pieces * self._together if self._runs > self._together else 0
        shift = 0 if self._pieces == 1 else turn % self._pieces * self._piece
        length = self._length if self._pieces == 1 else k.clamp(self._length - shift, 0, self._piece)
        count = k.minimum(self._runs - first_run, self._together)
        runs = Runs(length, shift, self._offsets and self._offsets + first_run, count)
        return runs, first_run * self._length + shift, count * length


def _offsets_of(k: Kernel, depth: Depth) -> Pointer:
    table = k.scratch(depth.runs, INT64)
    with each_tap(k, depth.taps) as (number, offset):
        table.store(k.index(offset), number)
    return table
