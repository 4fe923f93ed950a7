"""Arm's register tile for float16: a vector of eight columns times one lane of a row."""

from __future__ import annotations

from collections.abc import Sequence

from sporeling.backends.cpu.ir import Index, Pointer, Val, Variable, dots
from sporeling.backends.cpu.kernel import Kernel
from sporeling.backends.cpu.products.arithmetic import LONGEST_HALF_SUM
from sporeling.backends.cpu.products.blocks import Block
from sporeling.backends.cpu.products.tiles import Prefetcher, Tile
from sporeling.graph.dims import estimate
from sporeling.graph.types import INT32


def half_sums(
    k: Kernel, block: Block, tile: Tile, rows: Sequence[Pointer], chosen: Sequence[Index], ahead: Prefetcher | None
) -> list[list[Val]]:
    """As `word_sums`, for a depth without taps."""
    depth, turn = estimate(block.depth.length), 2 * tile.lanes
    columns = range(0, tile.vectors * tile.lanes, turn)
    panels = [block.weights + panel * k.dim(block.panels.size) for panel in chosen]
    totals = [
        [k.variable(k.constant(0, lanes=tile.lanes)) for _ in range(2 * len(panels) * len(columns))] for _ in rows
    ]

    def new_halves() -> list[list[Variable[Val]]]:
        return [[k.variable(k.constant(0, INT32, tile.lanes)) for _ in row[::2]] for row in totals]

    def add(halves: list[list[Variable[Val]]], first: Index, count: int) -> None:
        xs = [row.load(first, turn, count) for row in rows]
        starts = [panel + first * tile.width for panel in panels]
        for step in range(count):
            weights = [(at + (step * tile.width + c)).of(INT32).load(0, tile.lanes) for at in starts for c in columns]
            for x, sums in zip(xs, halves):
                for weight, total in zip(weights, sums):
                    total.value = dots.multiply_add_float16_lane(x, step, weight, total.value)
            k.complete(total.value for sums in halves for total in sums)

    def widen(halves: list[list[Variable[Val]]]) -> None:
        for sums, wide in zip(halves, totals):
            for total, part in zip(wide, (part for half in sums for part in dots.float16_halves(half.value))):
                total.value += part

    if whole := depth - depth % turn:
        with k.loop(0, whole, LONGEST_HALF_SUM) as start:
            halves = new_halves()
            with k.loop(start, k.minimum(start + LONGEST_HALF_SUM, whole), turn) as first:
                if ahead:
                    ahead.advance()
                add(halves, first, turn)
            widen(halves)
    if depth % turn:
        add(halves := new_halves(), whole, depth % turn)
        widen(halves)
    used = [2 * len(columns) * panel + vector for panel in range(len(panels)) for vector in range(tile.vectors)]
    return [[row[index].value for index in used] for row in totals]
