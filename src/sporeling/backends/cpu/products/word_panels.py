"""Packs integer and half-precision weights for an `Arithmetic`: a word holds neighbours along the depth."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache
from itertools import product as combinations

import numpy as np

from sporeling.backends.cpu.lowering import Lowering
from sporeling.backends.cpu.products.arithmetic import (
    BYTE_HALVES,
    BYTE_PAIRS,
    FLOAT16_LANES,
    LONGEST_HALF_SUM,
    SHORT_PAIRS,
    Arithmetic,
)
from sporeling.backends.cpu.products.blocks import Depth
from sporeling.backends.cpu.products.overflow import Split, split_for_bytes, split_for_halves, split_for_pairs
from sporeling.backends.cpu.products.panels import Matrices, Panels, in_panels
from sporeling.backends.cpu.products.pixels import typical_side
from sporeling.backends.cpu.products.tiles import Tile, most_rows, vector_counts
from sporeling.backends.cpu.target import Target
from sporeling.backends.lowering.views import View
from sporeling.graph import Array, Dim, Value
from sporeling.graph.types import INT32
from sporeling.ops.shapes import numbers


@dataclass(frozen=True)
class Extras:
    """Steps that were split off to keep the sums exact."""

    starts: View  # the first of each vector of columns, and the end
    offsets: View  # into a row
    weights: View


@dataclass(frozen=True)
class WordPanels(Panels):
    arithmetic: Arithmetic
    together: int  # steps that share a sum of 16 bits
    initial: View | None = None  # of each column's sum; to be multiplied by `zero` if there is one
    zero: View | None = None
    extras: Extras | None = None

    @property
    def widens_rows(self) -> bool:
        return self.arithmetic is SHORT_PAIRS


def word_tile(target: Target, arithmetic: Arithmetic, columns: int, pixels: Dim) -> Tile:
    count, tiles = typical_side(pixels), []
    if arithmetic is FLOAT16_LANES:  # 16 registers of sums, and 8 of their parts in half precision
        return Tile(min(count, 4) or 1, 4, target.lanes, 4 * target.lanes)
    spare = 6 if arithmetic is BYTE_HALVES or (arithmetic is BYTE_PAIRS and target.is_avx512) else 3
    for vectors in vector_counts(target):
        free = target.registers - vectors - spare
        most = most_rows(target, min(free // (vectors + target.multiplies_by_lane), 8))
        heights = range(most - most % 2, 0, -2) if arithmetic.step_bytes == 8 else range(most, 0, -1)
        tiles += [Tile(rows, vectors, target.lanes, vectors * target.lanes) for rows in heights]

    def cycles(tile: Tile) -> float:
        spreading = 2 / (3 * tile.vectors) if arithmetic is BYTE_HALVES else 0  # two instructions for each row
        return round(tile.row_cycles(columns) * (1 + spreading) * math.ceil(count / tile.rows) * tile.rows, 3)

    return min(tiles, key=cycles)


def pack_halves(lowering: Lowering, matrices: Matrices, tile: Tile, arithmetic: Arithmetic) -> WordPanels:
    def make() -> Array:
        return _in_words(matrices.array(), tile.width, 1 if arithmetic is FLOAT16_LANES else 2)

    view = lowering.constant((matrices, tile.width, arithmetic), make)
    return WordPanels(view, tile, matrices.columns, arithmetic, LONGEST_HALF_SUM if arithmetic.widen else 1)


def pack_integers(
    lowering: Lowering, matrices: Matrices, tile: Tile, arithmetic: Arithmetic, depth: Depth, zero: Value
) -> WordPanels:
    """The strides of `depth` must be numbers."""
    may_grow = tile.rows > 1  # a single row waits for memory
    key = matrices, tile.width, arithmetic, depth, may_grow

    @cache
    def sums_and_split() -> tuple[Array, Split | None]:
        steps = _in_strips(_in_steps(matrices.array(), depth.runs, tile.width, arithmetic.step_bytes), tile.lanes)
        sums = -steps.sum((1, 2, 4), INT32)
        if arithmetic is BYTE_PAIRS:
            return sums, split_for_pairs(steps, may_grow)
        return sums, (split_for_halves if arithmetic is BYTE_HALVES else split_for_bytes)(steps)

    def find() -> tuple[int, ...]:
        split = sums_and_split()[1]
        return (split.together, len(split.extras), False) if split else (1, 0, True)

    def main() -> Array:
        if (split := sums_and_split()[1]) is None:
            return _in_words(matrices.array().astype(np.int16), tile.width, 2)
        *batch, columns = numbers((*matrices.batch, matrices.columns))
        strips = split.main.reshape(-1, tile.width // tile.lanes, *split.main.shape[1:])
        return np.moveaxis(strips, 1, 3).reshape(*batch, -(-columns // tile.width), -1, tile.width)

    def extra(n: int) -> View:
        return lowering.constant((key, "extras", n), lambda: _extras(sums_and_split()[1], depth)[n].copy())

    together, extra_steps, is_widened = lowering.finding(key, find)
    factor = 1 if zero.data is None else int(zero.data) - arithmetic.bias
    used = SHORT_PAIRS if is_widened else arithmetic
    panels = WordPanels(lowering.constant(key, main), tile, matrices.columns, used, together)
    return replace(
        panels,
        initial=lowering.constant((key, factor), lambda: sums_and_split()[0] * factor) if factor else None,
        zero=lowering.view(zero) if zero.data is None else None,
        extras=Extras(*map(extra, range(3))) if extra_steps else None,
    )


def _extras(split: Split | None, depth: Depth) -> tuple[Array, Array, Array]:
    assert split is not None
    taps = combinations(*([tap * stride for tap in range(count)] for count, stride in depth.taps))
    run_offsets = np.array(numbers([sum(each) for each in taps]))
    panels, runs, steps = split.places.T
    starts = np.searchsorted(panels, np.arange(len(split.main) + 1))
    offsets = run_offsets[runs] + steps * split.main.shape[-1]
    return starts, offsets.astype(INT32), split.extras


def _in_strips(steps: Array, lanes: int) -> Array:
    """With a panel for each vector of columns."""
    strips = np.moveaxis(steps.reshape(*steps.shape[:3], -1, lanes, steps.shape[-1]), 3, 1)
    return strips.astype(np.int16, order="C").reshape(-1, *strips.shape[2:])


def _in_words(matrices: Array, width: int, elements: int) -> Array:
    """`[*batch, panel, depth, width]`, of a single run."""
    steps = _in_steps(matrices, 1, width, elements)
    return steps.reshape(*matrices.shape[:-2], -1, steps.shape[2] * elements, width)


def _in_steps(matrices: Array, runs: int, width: int, elements: int) -> Array:
    """`[panel, run, step, column, element]`, with zeros where a run ends within a step."""
    panels = in_panels(matrices, width).reshape(-1, runs, matrices.shape[-2] // runs, width)
    padded = np.zeros((*panels.shape[:2], -(-panels.shape[2] // elements) * elements, width), panels.dtype)
    padded[:, :, : panels.shape[2]] = panels
    return np.ascontiguousarray(padded.reshape(len(panels), runs, -1, elements, width).swapaxes(-1, -2))
