"""The product of a single row, whose speed is that of memory: several panels are read side by side, each once."""

from __future__ import annotations

from collections.abc import Sequence

from sporeling.backends.cpu.ir import Index, Pointer, Val, Variable
from sporeling.backends.cpu.kernel import Kernel
from sporeling.backends.cpu.products.blocks import Block, finish, panel_kinds
from sporeling.backends.cpu.products.compact import CompactPanels
from sporeling.backends.cpu.products.word_panels import WordPanels
from sporeling.backends.cpu.products.word_tiles import WideRows, word_sums
from sporeling.graph.dims import bounds

_SUMS, _FEWEST_STREAMS = 8, 4
_LONGEST_SUM = 1024  # longer ones would drift


def multiply_vector(k: Kernel, block: Block, pixel: Index) -> None:
    panels, tile, chosen = block.panels, block.panels.tile, block.chosen
    # On Arm, narrow weights leave no registers for more than the fewest sums, and 32 bits none for many addresses.
    is_crowded = k.target.multiplies_by_lane and isinstance(panels, CompactPanels | WordPanels)
    streams = max(-(-_SUMS // tile.vectors), 1 if is_crowded else _FEWEST_STREAMS)
    if k.target.pointer_bytes == 4:
        streams = 1 if isinstance(panels, CompactPanels) else 2
    together = min(streams, max(bounds(panels.count)[1], 1))
    x, out = block.line(block.ys.start) + pixel * block.pitch, k.stack(together * tile.width)
    x = WideRows(k, block.depth, 1).copy(x, 0) if panels.widens_rows else x
    with k.loop(chosen.start, chosen.stop, together) as first:
        each = [k.minimum(first + index, chosen.stop - 1) for index in range(together)]
        if isinstance(panels, WordPanels):
            out = out.of(panels.arithmetic.sum_dtype)
            for index, total in enumerate(word_sums(k, block, tile, [x], each, None)[0]):
                out.store(total, index * tile.lanes)
        else:
            spoilt = _sum_floats(k, block, x, each, out)
            if isinstance(panels, CompactPanels) and panels.scaling:
                with k.when(k.any(spoilt.ne(0))), k.loop(first, k.minimum(first + together, chosen.stop)) as panel:
                    _sum_by_definition(k, block, panels, x, panel, out + (panel - first) * tile.width)
        row = block.sink.pixel(block.ys.start, pixel)
        with k.loop(first, k.minimum(first + together, chosen.stop)) as panel:
            for _, columns in panel_kinds(k, tile, panels.columns, panel):
                finish(k, row, block.first_column + panel * tile.width, out + (panel - first) * tile.width, columns)


def _sum_floats(k: Kernel, block: Block, x: Pointer, chosen: Sequence[Index], out: Pointer) -> Val:
    """Gives 0, or NaN if zero points were taken off a sum of inputs that is not finite, which spoils the result."""
    panels, tile, depth = block.panels, block.panels.tile, k.dim(block.depth.length)
    compact = panels if isinstance(panels, CompactPanels) else None
    per_element, length = (compact.per_element, compact.block or _LONGEST_SUM) if compact else (1, _LONGEST_SUM)
    places = [(panel, column) for panel in chosen for column in range(0, tile.width, tile.lanes)]
    starts = [block.weights + panel * k.dim(panels.size) for panel in chosen for _ in range(tile.vectors)]
    zeros = k.constant(0, lanes=tile.lanes)
    by_lane = k.target.multiplies_by_lane and not compact
    ways = min(-(-_SUMS // len(places)), tile.lanes) if by_lane else 1  # steps that have sums of their own
    turn = tile.lanes * (1 if len(places) >= 2 * _SUMS else 2 if len(places) >= _SUMS else 4)

    def add(element: Index, ahead: int, xs: Sequence[Val], totals: Sequence[Variable[Val]]) -> None:
        for total, start, (_, column) in zip(totals, starts, places):
            at = (start + element * tile.width).as_base() + ahead * tile.width
            for each, weight in zip(xs, compact.levels(at, column) if compact else [at.load(column, tile.lanes)]):
                total.value = k.fma(each, weight, total.value)
        if k.target.registers == 16:
            k.complete(total.value for total in totals)

    def add_by_lane(element: Index, count: int, sums: Sequence[Sequence[Variable[Val]]]) -> None:
        for at in range(0, count, tile.lanes):
            packed = x.load(element + at, tile.lanes, min(count - at, tile.lanes))
            for lane in range(min(count - at, tile.lanes)):
                add(element, at + lane, [packed.shuffle([lane] * tile.lanes)], sums[lane % ways])

    for index in range(len(places)):
        out.store(zeros, index * tile.lanes)
    spoilt = k.variable(zeros)
    with k.loop(0, depth, length) as first:
        sums, inputs = [[k.variable(zeros) for _ in places] for _ in range(ways)], k.variable(zeros)
        begin, end = first // per_element, k.minimum(first + length, depth) // per_element
        if by_lane:
            begin = end - (end - begin) % turn
            with k.loop(first, begin, turn) as element:
                add_by_lane(element, turn, sums)
        if by_lane and isinstance(depth, int):
            with k.when(begin < end):
                add_by_lane(begin, depth % turn, sums)
        else:
            with k.loop(begin, end) as element:
                xs = [x.load(element * per_element + index, tile.lanes, stride=0) for index in range(per_element)]
                inputs.value += sum(xs[1:], xs[0])
                add(element, 0, xs, sums[0])
        for index, ((total, *others), (panel, column)) in enumerate(zip(zip(*sums), places)):
            part = sum((other.value for other in others), total.value)
            if compact and compact.scaling:
                zero, scale = compact.zero_and_scale(k, panel, first // length, column)
                part = (part - zero * inputs.value) * scale
            out.store(out.load(index * tile.lanes, tile.lanes) + part, index * tile.lanes)
        if compact and compact.scaling:
            spoilt.value += inputs.value * 0
    return spoilt.value


def _sum_by_definition(k: Kernel, block: Block, panels: CompactPanels, x: Pointer, panel: Index, out: Pointer) -> None:
    tile, start = panels.tile, block.weights + panel * k.dim(panels.size)
    with k.loop(0, tile.width, tile.lanes) as column:
        total = k.variable(k.constant(0, lanes=tile.lanes))
        with k.loop(0, k.dim(block.depth.length), panels.per_element) as step:
            zero, scale = panels.zero_and_scale(k, panel, step // panels.block, column)
            for index, level in enumerate(panels.levels(start + step // panels.per_element * tile.width, column)):
                total.value += x.load(step + index, tile.lanes, stride=0) * ((level - zero) * scale)
        out.store(total.value, column)
