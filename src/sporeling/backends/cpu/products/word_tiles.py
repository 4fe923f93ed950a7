"""The register tile for integers and half-precision floats. A run may be read up to the end of its last step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sporeling.backends.cpu.ir import Index, Pointer, Val
from sporeling.backends.cpu.ir.dots import fenced
from sporeling.backends.cpu.kernel import Kernel
from sporeling.backends.cpu.products.arithmetic import BYTE_HALVES, FLOAT16_LANES, Arithmetic
from sporeling.backends.cpu.products.blocks import Block, Depth, each_tap
from sporeling.backends.cpu.products.half_tiles import half_sums
from sporeling.backends.cpu.products.tiles import UNROLL, Prefetcher, Tile
from sporeling.backends.cpu.products.word_panels import WordPanels
from sporeling.graph.dims import estimate, round_up
from sporeling.graph.types import INT32, INT64

_SHORT = np.dtype(np.int16)


def word_sums(
    k: Kernel, block: Block, tile: Tile, rows: Sequence[Pointer], chosen: Sequence[Index], ahead: Prefetcher | None
) -> list[list[Val]]:
    """For each row, the vectors of sums of the `chosen` panels, which are read side by side."""
    panels = block.panels
    assert isinstance(panels, WordPanels)
    if panels.arithmetic is FLOAT16_LANES:
        return half_sums(k, block, tile, rows, chosen, ahead)
    arithmetic, numbers = panels.arithmetic, [block.matrix * k.dim(panels.count) + panel for panel in chosen]
    elements = arithmetic.step_bytes // rows[0].dtype.itemsize
    depth = Depth((), block.depth.runs * block.depth.length) if panels.widens_rows else block.depth
    steps, turn = -(-estimate(depth.length) // elements), max(panels.together, UNROLL)
    # Sums of 16 bits take the registers, and the wide ones then wait in memory.
    is_spilled = panels.together > 1 and steps * depth.runs > panels.together and len(rows) > 1
    sums = _Sums(k, panels, replace(tile, rows=len(rows)), numbers, is_spilled)
    columns = range(0, tile.vectors * tile.lanes, tile.lanes)
    starts = [
        block.weights + (panel * k.dim(panels.size) + column * elements) for panel in chosen for column in columns
    ]
    with each_tap(k, depth.taps) as (run, offset):

        def add(first: Index, count: int) -> None:
            weights = [start + (run * steps + first) * (elements * tile.width) for start in starts]
            sums.add_steps([row + (offset + first * elements) for row in rows], dict(enumerate(weights)), count)

        if steps >= turn:
            with k.loop(0, steps - steps % turn, turn) as first:
                for _ in range(turn * arithmetic.step_bytes // (4 * UNROLL) if ahead else 0):
                    ahead.advance()  # type: ignore[union-attr]
                add(first, turn)
        if steps % turn:
            add(steps - steps % turn, steps % turn)
    if extras := panels.extras:
        bounds = k.pointer(extras.starts)
        sums.bring_to_registers()
        strips = [number * (tile.width // tile.lanes) + vector for number in numbers for vector in range(tile.vectors)]
        for vector, strip in enumerate(strips):
            with k.loop(bounds.load(strip), bounds.load(strip + 1)) as extra:
                offset = k.pointer(extras.offsets).load(extra).to(INT64)
                weights = k.pointer(extras.weights) + extra * (elements * tile.lanes)
                sums.add_steps([row + offset for row in rows], {vector: weights}, 1)
    return sums.values()


class WideRows:
    """Room for copies of rows in 16 bits, each of them a single run."""

    def __init__(self, k: Kernel, depth: Depth, count: int) -> None:
        self._k, self._depth, self._lanes = k, depth, 2 * k.target.lanes
        self._pitch = estimate(round_up(depth.runs * depth.length, 2))
        self._memory = k.scratch(count * self._pitch + self._lanes, _SHORT)

    def copy(self, row: Pointer, index: Index) -> Pointer:
        """Writes up to a vector too far, so rows must come in order. Runs with taps lie in a patch that has slack."""
        into, length = self._memory + index * self._pitch, estimate(self._depth.length)
        with each_tap(self._k, self._depth.taps) as (run, offset):
            for at, count in self._k.vectors(length, self._lanes):
                levels = row.load(offset + at, self._lanes, None if self._depth.taps else count)
                into.store(levels.to(_SHORT), run * length + at)
        return into


class _Cell:
    """A vector in memory that reads like a `Variable`."""

    def __init__(self, place: Pointer, initial: Val) -> None:
        self._place, self._lanes, self.value = place, initial.lanes, initial

    @property
    def value(self) -> Val:
        return self._place.load(0, self._lanes)

    @value.setter
    def value(self, new: Val) -> None:
        self._place.store(new)


class _Sums:
    """Where a step multiplies 2 x 2 matrices, a row of sums stands for two of the tile, and has twice the vectors."""

    def __init__(self, k: Kernel, panels: WordPanels, tile: Tile, numbers: Sequence[Index], is_spilled: bool) -> None:
        self._k, self._panels, self._tile, self._arithmetic = k, panels, tile, panels.arithmetic
        self._words = panels.arithmetic.step_bytes // 4
        initial = [self._initial(number, vector) for number in numbers for vector in range(tile.vectors)]
        if self._words == 2:
            initial = [each.shuffle([half, half + 1] * 2) for each in initial for half in (0, 2)]
        rows = range(-(-tile.rows // self._words))
        memory = k.scratch(len(rows) * len(initial) * tile.lanes, initial[0].dtype) if is_spilled else None
        self._totals = [
            [
                _Cell(memory + (row * len(initial) + place) * tile.lanes, each) if memory else k.variable(each)
                for place, each in enumerate(initial)
            ]
            for row in rows
        ]

    def _initial(self, number: Index, vector: int) -> Val:
        k, panels, tile = self._k, self._panels, self._tile
        if panels.initial is None:
            return k.constant(0, self._arithmetic.sum_dtype, tile.lanes)
        initial = k.pointer(panels.initial).load(number * tile.width + vector * tile.lanes, tile.lanes)
        return initial * (k.pointer(panels.zero).load().to(INT32) - self._arithmetic.bias) if panels.zero else initial

    def add_steps(self, rows: Sequence[Pointer], weights: dict[int, Pointer], count: int) -> None:
        """`weights` has some vectors of columns, by their place among all."""
        tile, arithmetic, words = self._tile, self._arithmetic, self._words
        places = [
            (vector * words + n, at.of(INT32).as_base() + n * tile.lanes)
            for vector, at in weights.items()
            for n in range(words)
        ]
        inputs = _Inputs(self._k, [row.of(INT32) for row in rows], count, arithmetic)
        partial: dict[tuple[int, int], Val] = {}
        for step in range(count):
            if step and self._k.target.is_x86 and arithmetic.widen is None:
                self._k.keep_order()
            loaded = [(place, at.load(step * self._words * tile.width, tile.lanes)) for place, at in places]
            is_last = (step + 1) % self._panels.together == 0 or step + 1 == count
            for row, totals in enumerate(self._totals):
                x = inputs.at(row, step)
                for place, weight in loaded:
                    if arithmetic.widen is None:
                        totals[place].value = arithmetic.add(totals[place].value, x, weight)
                        continue
                    partial[row, place] = arithmetic.add(partial.get((row, place)), x, weight)
                    if is_last:
                        totals[place].value = fenced(totals[place].value + arithmetic.widen(partial.pop((row, place))))
                if self._panels.together > 1:
                    self._k.complete(partial.values())
                elif arithmetic is BYTE_HALVES:
                    self._k.complete(totals[place].value for place, _ in loaded)
            if self._panels.together == 1:
                self._k.complete(totals[place].value for totals in self._totals for place, _ in loaded)

    def bring_to_registers(self) -> None:
        self._totals = [[self._k.variable(total.value) for total in totals] for totals in self._totals]

    def values(self) -> list[list[Val]]:
        rows = [[total.value for total in totals] for totals in self._totals]
        if self._words == 2:
            picks = ((0, 1, 4, 5), (2, 3, 6, 7))
            rows = [[a.shuffle(pick, b) for a, b in zip(row[::2], row[1::2])] for row in rows for pick in picks]
        return rows[: self._tile.rows]


class _Inputs:
    """The words of the rows, spread over a vector."""

    def __init__(self, k: Kernel, rows: Sequence[Pointer], steps: int, arithmetic: Arithmetic) -> None:
        self._rows, self._steps, self._arithmetic, self._target = rows, steps, arithmetic, k.target
        self._loaded: dict[int, Val] = {}

    def at(self, row: int, step: int) -> Val:
        lanes = self._target.lanes
        if self._arithmetic.step_bytes == 8:
            first, second = (self._rows[min(2 * row + n, len(self._rows) - 1)].load(2 * step, 2) for n in (0, 1))
            return first.shuffle(range(4), second)
        if not self._target.multiplies_by_lane:
            return self._flipped(self._rows[row].load(step, lanes, stride=0))
        if step % lanes == 0:
            count = min(self._steps - step, lanes)
            words = self._rows[row].load(step, count)
            picks = [lane if lane < count else -1 for lane in range(lanes)]
            self._loaded[row] = self._flipped(words.splat(lanes) if count == 1 else words.shuffle(picks))
        self._loaded[row] = words = self._loaded[row].function.withheld(self._loaded[row])
        return self._arithmetic.spread(words, step % lanes)

    def _flipped(self, words: Val) -> Val:
        return words ^ self._arithmetic.bias * 0x01010101 if self._arithmetic.bias else words
