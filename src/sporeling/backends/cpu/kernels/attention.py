"""Attention. A block of queries at a time goes through scores, softmax and values, so scores stay in the cache."""

from __future__ import annotations

import math
from dataclasses import dataclass

from sporeling.backends.cpu.epilogue import Writer
from sporeling.backends.cpu.ir import Index, Pointer, Val, transpose
from sporeling.backends.cpu.kernel import Kernel
from sporeling.backends.cpu.loops import unravel
from sporeling.backends.cpu.lowering import Lowering
from sporeling.backends.cpu.numerics.vector_math import VectorMath
from sporeling.backends.cpu.products.blocks import panel_kinds
from sporeling.backends.cpu.products.tiles import Runs, Upcoming, multiply_rows, tile_for
from sporeling.backends.cpu.registry import generator, unless_float32
from sporeling.backends.cpu.target import CACHE_LINE
from sporeling.backends.lowering.result import Result
from sporeling.backends.lowering.views import View
from sporeling.graph import Node
from sporeling.graph.dims import bounds, product, round_up
from sporeling.graph.types import INT64
from sporeling.ops.products import Attention

_TILES_PER_BLOCK = 4
_FEWEST_QUERIES_TO_PACK = 4
_KEYS_PER_SUM = 256  # a longer sum would round away the many small weights that follow a large one
_LINE = CACHE_LINE // 4


@generator(Attention, epilogue=True, decline=unless_float32)
def attention(lowering: Lowering, op: Attention, node: Node, result: Result) -> None:
    *batch, queries, width = result.shape
    q, keys, values = (lowering.dense_rows(x).broadcast((*batch, *x.shape[-2:])) for x in node.inputs[:3])
    count, depth = keys.shape[-2:]
    bias = lowering.view(node.inputs[3]).broadcast((*batch, queries, count)) if node.inputs[3:] else None
    cycles = product(batch) * (queries + 4) * (count + 1) * (depth + width + 16) // (2 * lowering.target.lanes)
    with lowering.kernel("attention", cycles) as k:
        heads = _Heads(k, op, q, keys, values, bias, Writer(k, result))
        low, high = bounds(queries)
        few = _OneByOne(heads) if low < _FEWEST_QUERIES_TO_PACK else None
        many = _InBlocks(heads) if high >= _FEWEST_QUERIES_TO_PACK else None
        size = many.size if many else _FEWEST_QUERIES_TO_PACK
        blocks = k.ceil_div(k.dim(queries), size)
        with k.tasks(k.dim(product(batch)) * blocks) as task:
            head, first = task // blocks, task % blocks * size
            stop = k.minimum(first + size, k.dim(queries))
            for is_few in k.either(k.dim(queries) < _FEWEST_QUERIES_TO_PACK if few and many else bool(few)):
                chosen = few if is_few else many
                assert chosen is not None
                chosen.attend(head, first, stop)


@dataclass(frozen=True)
class _Heads:
    k: Kernel
    op: Attention
    q: View
    keys: View
    values: View
    bias: View | None
    writer: Writer

    @property
    def count(self) -> Index:
        return self.k.dim(self.keys.shape[-2])

    def locate(self, head: Index) -> list[Index]:
        return unravel(head, self.k.dims(self.q.shape[:-2]))

    def row(self, view: View, at: list[Index], index: Index) -> Pointer:
        return self.k.pointer(view) + self.k.offset_at(view, [*at, index])

    def visible(self, query: Index) -> Index:
        """How many keys a query sees."""
        causal = self.op.causal
        return self.count if causal is None else self.k.clamp(query + self.k.dim(causal + 1), 0, self.count)

    def add_bias(self, scores: Pointer, at: list[Index], query: Index) -> Val:
        """Gives the highest score, or 0 if all are masked. Minus infinity fills up the last pair of vectors."""
        k, lanes, bias = self.k, 2 * self.k.target.lanes, self.bias
        highest, biases = k.variable(k.constant(-math.inf, lanes=lanes)), bias and self.row(bias, at, query)
        for key, count in k.vectors(self.visible(query), lanes):
            score = scores.load(key, lanes)
            if bias and biases:
                stride = k.dim(bias.strides[-1])
                score += biases.load(key * stride, lanes, count, stride)
            if count is not None:
                score = k.select(k.first_lanes(count, lanes), score, -math.inf)
            if bias or count is not None:
                scores.store(score, key)
            highest.value = k.maximum(score, highest.value)
        peak = k.fold_lanes(highest.value, k.maximum)
        return k.select(peak > -math.inf, peak, 0.0)

    def exponentiate(self, scores: Pointer, peak: Val, query: Index, needed: Index) -> Val:
        """Turn scores into weights, with zeros up to `needed`. Gives a vector whose lanes add up to their sum."""
        k, lanes, visible = self.k, self.k.target.lanes, self.visible(query)
        total, filled = k.variable(k.constant(0, lanes=lanes)), k.ceil_div(visible, 2 * lanes) * 2 * lanes
        whole = filled - filled % (4 * lanes)
        for start, stop, step in ((0, whole, 4 * lanes), (whole, filled, 2 * lanes)):
            with k.loop(start, stop, step) as key:
                weights = VectorMath(k).exp_nonpositive(scores.load(key, step) - peak)
                scores.store(weights, key)
                first, *others = (weights.shuffle(range(at, at + lanes)) for at in range(0, step, lanes))
                total.value += sum(others, first)
        if self.op.causal is not None:
            with k.loop(filled, needed, lanes) as key:
                scores.store(k.constant(0, lanes=lanes), key)
        return total.value

    def factor(self, weights: Pointer, total: Val, visible: Index) -> Val:
        """What makes the sum of the weights 1. With `zero_nan`, it first clears those of a row that has a NaN."""
        k = self.k
        summed, is_blank = k.fold_lanes(total, Val.__add__), self.op.zero_masked or k.index(self.count).eq(0)
        if not self.op.zero_nan:
            return k.select(summed.eq(0) & is_blank, 0.0, 1 / summed)
        with k.when(summed.ne(summed)), k.loop(visible) as key:
            weights.store(k.constant(0), key)
        return k.select(summed > 0, 1 / summed, 0.0)

    def store(self, sums: Pointer, factor: Val, at: list[Index], query: Index) -> None:
        k, width, lanes = self.k, self.k.dim(self.values.shape[-1]), self.k.target.lanes
        row = self.writer.row_at([*at, query])
        for column, count in k.vectors(width, lanes):
            row.store(column, sums.load(column, lanes) * factor, count)


class _OneByOne:
    """For the few queries of a decoder's step: keys and values are read where they lie."""

    def __init__(self, heads: _Heads) -> None:
        self._heads, lanes = heads, heads.k.target.lanes
        self._scores = heads.k.scratch(heads.keys.shape[-2] + 2 * lanes)
        self._sums = heads.k.scratch(heads.values.shape[-1] + 4 * lanes)

    def attend(self, head: Index, first: Index, stop: Index) -> None:
        heads, k, lanes = self._heads, self._heads.k, self._heads.k.target.lanes
        at = heads.locate(head)
        with k.loop(first, stop) as query:
            q, visible = heads.row(heads.q, at, query), heads.visible(query)
            with k.loop(visible) as key:
                row, total = heads.row(heads.keys, at, key), k.variable(k.constant(0, lanes=4 * lanes))
                for column, count in k.vectors(k.dim(heads.q.shape[-1]), 4 * lanes):
                    total.value += q.load(column, 4 * lanes, count) * row.load(column, 4 * lanes, count)
                self._scores.store(k.fold_lanes(total.value, Val.__add__) * heads.op.scale, key)
            peak = heads.add_bias(self._scores, at, query)
            factor = heads.factor(self._scores, heads.exponentiate(self._scores, peak, query, visible), visible)
            for column, count in k.vectors(k.dim(heads.values.shape[-1]), 4 * lanes):
                total = k.variable(k.constant(0, lanes=4 * lanes))
                with k.loop(visible) as key:
                    row = heads.row(heads.values, at, key)
                    total.value += row.load(column, 4 * lanes, count) * self._scores.load(key)
                self._sums.store(total.value, column)
            heads.store(self._sums, factor, at, query)


class _InBlocks:
    """Two matrix products. A thread packs a head's keys and values once, for all the blocks that it takes."""

    def __init__(self, heads: _Heads) -> None:
        self._heads, k = heads, heads.k
        (count, depth), width = heads.keys.shape[-2:], heads.values.shape[-1]
        self._key_tile, self._value_tile = tile_for(k.target, 2 * k.target.lanes), tile_for(k.target, width)
        self.size = _TILES_PER_BLOCK * self._key_tile.rows
        padded, wide = round_up(count, self._key_tile.width), round_up(width, self._value_tile.width)
        self._pitch, self._sums_pitch = k.dim(padded + 2 * k.target.lanes + _LINE), k.dim(wide)
        self._keys, self._values = k.scratch(padded * depth), k.scratch(count * wide)
        self._scores = k.scratch(self.size * (padded + 2 * k.target.lanes + _LINE))
        self._sums, self._totals = k.scratch(self.size * wide), k.scratch(self.size * k.target.lanes)
        self._peaks, self._factors = k.scratch(self.size), k.scratch(self.size)
        self._query_rows, self._score_rows = k.scratch(self.size, INT64), k.scratch(self.size, INT64)
        self._packed = [k.variable(k.index(0)) for _ in range(2)]

    def attend(self, head: Index, first: Index, stop: Index) -> None:
        heads, k, rows, lanes = self._heads, self._heads.k, stop - first, self._heads.k.target.lanes
        at, following = heads.locate(head), heads.locate(head + 1)
        for packed, view, pack in zip(self._packed, (heads.keys, heads.values), (self._pack_keys, self._pack_values)):
            start = heads.row(view, at, 0)
            with k.when(packed.value.ne(start.address)):
                pack(start, k.dim(view.strides[-2]), k.dim(view.shape[-1]))
                packed.value = start.address
        with k.loop(rows) as row:
            self._query_rows.store_pointer(heads.row(heads.q, at, first + row), row)
            self._score_rows.store_pointer(self._scores + row * self._pitch, row)
        visible, depth = heads.visible(stop - 1), k.dim(heads.q.shape[-1])
        with k.loop(0, visible, self._key_tile.width) as key:
            panel, out = self._keys + key * depth, (self._scores + key, self._pitch)
            upcoming = Upcoming.spread(k, self._key_tile, rows, panel + depth * self._key_tile.width)
            for is_whole in k.either(key + lanes < visible):
                tile = self._key_tile if is_whole else self._key_tile.narrowed(lanes)
                multiply_rows(k, tile, (self._query_rows, rows), Runs(depth), panel, out, upcoming)
        # Each stage of a row waits long for the one before it. In loops of their own, the rows overlap.
        with k.loop(rows) as row:
            self._peaks.store(heads.add_bias(self._scores + row * self._pitch, at, first + row), row)
        with k.loop(rows) as row:
            total = heads.exponentiate(self._scores + row * self._pitch, self._peaks.load(row), first + row, visible)
            self._totals.store(total, row * lanes)
            # Rows of one head lie far apart, which the hardware does not foresee.
            for view in (heads.q, heads.keys, heads.values):
                start = heads.row(view, following, first + row)
                with k.loop(0, k.dim(view.shape[-1]), _LINE) as column:
                    start.prefetch(column, level=2)
        with k.loop(rows) as row:
            total = self._totals.load(row * lanes, lanes)
            self._factors.store(heads.factor(self._scores + row * self._pitch, total, visible), row)
        self._sum_values(rows, visible)
        with k.loop(rows) as row:
            heads.store(self._sums + row * self._sums_pitch, self._factors.load(row), at, first + row)

    def _sum_values(self, rows: Index, visible: Index) -> None:
        k, count, tile = self._heads.k, self._heads.count, self._value_tile
        with (
            k.loop(0, self._sums_pitch, tile.width) as column,
            k.loop(k.maximum(k.ceil_div(visible, _KEYS_PER_SUM), 1)) as turn,
        ):
            key, out = turn * _KEYS_PER_SUM, (self._sums + column, self._sums_pitch)
            runs = Runs(k.minimum(visible - key, _KEYS_PER_SUM), key)
            panel = self._values + (column * count + key * tile.width)
            upcoming = Upcoming.spread(k, tile, rows, panel + runs.length * tile.width)
            for used, _ in panel_kinds(k, tile, self._heads.values.shape[-1], column // tile.width):
                multiply_rows(k, used, (self._score_rows, rows), runs, panel, out, upcoming, turn > 0)

    def _pack_keys(self, start: Pointer, stride: Index, depth: Index) -> None:
        """Scaled, with squares turned in registers. The last key fills what the last panel has to spare."""
        k, count, width = self._heads.k, self._heads.count, self._key_tile.width
        side, scale = min(k.target.lanes, 8), self._heads.op.scale
        with k.loop(0, k.ceil_div(count, width) * width, side) as key:
            rows = [start + k.minimum(key + index, count - 1) * stride for index in range(side)]
            into = self._keys + (key // width * width * depth + key % width)
            with k.loop(0, depth - depth % side, side) as column:
                for index, vector in enumerate(transpose([row.load(column, side) for row in rows])):
                    into.store(vector * scale, (column + index) * width)
            if depth % side != 0:
                with k.loop(depth - depth % side, depth) as column:
                    for index, row in enumerate(rows):
                        into.store(row.load(column) * scale, column * width + index)

    def _pack_values(self, start: Pointer, stride: Index, columns: Index) -> None:
        k, count, width, lanes = self._heads.k, self._heads.count, self._value_tile.width, self._heads.k.target.lanes
        with k.loop(count) as key:
            for column, used in k.vectors(columns, lanes):
                place = (column // width * count + key) * width + column % width
                self._values.store(start.load(key * stride + column, lanes, used), place)
