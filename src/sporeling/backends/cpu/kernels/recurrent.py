"""Recurrent layers. A task takes a few sequences through all their steps, with their states in its scratch memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from sporeling.backends.cpu import team
from sporeling.backends.cpu.ir import Count, Index, Pointer, Val
from sporeling.backends.cpu.kernel import Kernel
from sporeling.backends.cpu.lowering import Lowering
from sporeling.backends.cpu.numerics.vector_math import VectorMath
from sporeling.backends.cpu.registry import generator, unless_float32
from sporeling.backends.lowering.views import View
from sporeling.graph import Array, Dim, Node, Value
from sporeling.graph.dims import at_least, ceil_div, clamp, minimum, round_up
from sporeling.graph.types import FLOAT32, INT64
from sporeling.ops.recurrent import GATES, Recurrent
from sporeling.ops.shapes import numbers

_MOST_ROWS = 32  # sequences in a task; they share each pass over the weights
_PANEL = 3  # vectors of columns
_MOST_PANELS = 4  # side by side in a tile: their sums hide the latency of a multiply-add in a single row
_PREFETCH = 512  # elements ahead in a panel
_WORTH_A_TEAM = 100_000  # weights, from which one step of one sequence outlasts the threads' hand-overs by far

_Share = tuple[Index, Index]  # which of how many equal shares of the columns


@generator(Recurrent, decline=unless_float32)
def recurrent(lowering: Lowering, op: Recurrent, node: Node) -> None:
    x, weights, lengths, *rest = node.inputs
    (steps, batch, columns), hidden = x.shape, weights.shape[0]
    # Without `linear_before_reset`, a GRU's last gate multiplies a state that its second gate has scaled.
    cuts = [0, 2, 3] if op.cell == "gru" and not op.linear_before_reset else [0, GATES[op.cell]]
    parts = [_panels(lowering, weights, a * hidden, (z - a) * hidden) for a, z in pairwise(cuts)]
    inputs, counts = [lowering.dense_rows(value) for value in (x, *rest)], lowering.view(lengths)
    outputs = [lowering.allocate(value) for value in node.outputs]
    board = None
    if isinstance(columns * hidden, int) and at_least(columns * hidden, _WORTH_A_TEAM) and not at_least(batch, 2):
        zeros = lowering.constant(team.Team, lambda: np.zeros(team.WORDS, INT64))
        board = lowering.copy(zeros, lowering.temporary(INT64, zeros.shape))
    can_share = 1 if board else clamp(batch - 1, 0, 1)
    with lowering.kernel(op.cell, can_share * steps * batch * columns * hidden // lowering.target.lanes) as k:
        layer = _Layer(k, op, parts, inputs, counts, outputs)
        rows = 1 if batch == 1 else k.clamp(k.ceil_div(k.index(layer.batch), k.workers), 1, _MOST_ROWS)
        members = k.select(k.index(layer.batch).eq(1), k.minimum(k.workers, team.MOST_MEMBERS), 1) if board else 1
        with k.tasks(k.ceil_div(layer.batch, rows) * members) as task:
            first = task // members * rows
            own_rows = 1 if batch == 1 else k.minimum(layer.batch - first, rows)
            layer.check_lengths(first, own_rows)  # in all members, so that none waits for one that has failed
            layer.team = team.Team(k.pointer(board), k.index(members)) if board else None
            for leads in k.either(not board or (task % members).eq(0)):
                if leads:
                    layer.run(first, own_rows)
                else:
                    layer.assist(task)


def _panels(lowering: Lowering, weights: Value, start: Dim, count: Dim) -> View:
    """Columns of the weights as `[panels, hidden, width]`; a constant's panels are each one run of memory."""
    hidden, width, data = weights.shape[0], _PANEL * lowering.target.lanes, weights.data
    shape = (hidden, ceil_div(count, width), width)

    def pack(data: Array) -> Array:
        first, columns = numbers([start, count])
        padded = np.pad(data[:, first : first + columns], [(0, 0), (0, -columns % width)])
        return padded.reshape(numbers(shape)).transpose(1, 0, 2)

    if data is not None:
        return lowering.constant((_panels, weights, start, count), partial(pack, data))
    padded = lowering.temporary(FLOAT32, (hidden, round_up(count, width)))  # the spare columns' sums are never read
    lowering.copy(lowering.view(weights).narrowed(1, start, count), padded.narrowed(1, 0, count))
    return lowering.reshaped(padded, shape).transposed((1, 0, 2))


@dataclass(frozen=True)
class _Rows:
    """A row for each sequence of a task."""

    first: Pointer
    stride: Index

    def __getitem__(self, row: Index) -> Pointer:
        return self.first + row * self.stride


class _Layer:
    team: team.Team | None  # threads that share the products of a single sequence

    def __init__(
        self, k: Kernel, op: Recurrent, parts: list[View], inputs: list[View], lengths: View, outputs: list[View]
    ) -> None:
        self.k, self.op, self.math, self.lanes = k, op, VectorMath(k), k.target.lanes
        self.parts, self.lengths = parts, lengths
        (self.x, self.extra, *self.initial), (self.y, *self.final) = inputs, outputs
        self.steps, self.batch, self.hidden = k.dims(self.y.shape)
        hidden = self.y.shape[2]
        self.states = [self._scratch(hidden) for _ in self.initial]
        self.products = [self._scratch(part.shape[0] * part.shape[2]) for part in parts]
        self.reset_state = self._scratch(hidden)

    def _scratch(self, length: Dim) -> _Rows:
        stride = round_up(length, self.lanes)
        return _Rows(self.k.scratch(minimum(self.y.shape[1], _MOST_ROWS) * stride), self.k.dim(stride))

    def _at(self, view: View, *coordinates: Index) -> Pointer:
        return self.k.pointer(view) + self.k.offset_at(view, coordinates)

    def _columns(self) -> Iterator[tuple[Index, Count]]:
        return self.k.vectors(self.hidden, self.lanes)

    def _copy(self, source: Pointer, destination: Pointer) -> None:
        for column, count in self._columns():
            destination.store(source.load(column, self.lanes, count), column, count)

    def check_lengths(self, first: Val, rows: Index) -> None:
        k = self.k
        with k.loop(rows) as row:
            length = self._at(self.lengths, first + row).load()
            complaint = "the sequence length {0} is out of range for {1} steps"
            k.fail_if((length < 0) | (length > self.steps), complaint, length, self.steps)

    def run(self, first: Val, rows: Index) -> None:
        k = self.k
        with k.loop(rows) as row:
            for given, state in zip(self.initial, self.states):
                self._copy(self._at(given, first + row), state[row])
        with k.loop(self.steps) as turn:
            self._step(self.steps - 1 - turn if self.op.reverse else turn, first, rows)
        if self.team:
            self.team.dismiss()
        with k.loop(rows) as row:
            for state, result in zip(self.states, self.final):
                self._copy(state[row], self._at(result, first + row))

    def assist(self, member: Val) -> None:
        k = self.k
        assert self.team is not None
        with self.team.follow(member):
            state, products, step, part = (self.team.notes.load(place) for place in range(4))
            places = [_Rows(k.as_pointer(address, FLOAT32), 0) for address in (state, products)]
            for number, weights in enumerate(self.parts):
                with k.when(part.eq(number)):
                    self._multiply(places[0], weights, places[1], 1, step, (member, self.team.members))

    def _products(self, states: _Rows, part: int, rows: Index, step: Index) -> None:
        weights, products = self.parts[part], self.products[part]
        if self.team is None:
            return self._multiply(states, weights, products, rows, step, (0, 1))
        for place, note in enumerate((states.first.address, products.first.address, step, part)):
            self.team.notes.store(self.k.index(note), place)
        with self.team.lead_round() as share:
            self._multiply(states, weights, products, rows, step, (share, self.team.members))

    def _step(self, step: Index, first: Val, rows: Index) -> None:
        k, h = self.k, self.states[0]
        self._products(h, 0, rows, step)
        if len(self.parts) == 2:
            with k.loop(rows) as row:
                x = self._at(self.x, step, first + row)
                for column, count in self._columns():
                    total = sum(at.load(self.hidden + column, self.lanes, count) for at in (x, self.products[0][row]))
                    reset = self.op.gate(self.math, 0, total) * h[row].load(column, self.lanes)
                    self.reset_state[row].store(reset, column)
            self._products(self.reset_state, 1, rows, step)
        with k.loop(rows) as row:
            x, y = self._at(self.x, step, first + row), self._at(self.y, step, first + row)
            for running in k.either(self._at(self.lengths, first + row).load() > step):
                for column, count in self._columns():
                    updated = self._cell(x, row, column, count) if running else []
                    for state, vector in zip(self.states, updated):
                        state[row].store(vector, column)
                    y.store(updated[0] if running else k.constant(0, FLOAT32, self.lanes), column, count)

    def _cell(self, x: Pointer, row: Index, column: Index, count: Count) -> Sequence[Val]:
        op, m, product = self.op, self.math, self.products[0][row]

        def read(at: Pointer, gate: int = 0) -> Val:
            return at.load(gate * self.hidden + column, self.lanes, count)

        def total(gate: int) -> Val:
            return read(x, gate) + read(product, gate)

        extra = [read(self._at(self.extra, line)) for line in range(3) if self.extra.shape[0] in range(line + 1, 4)]
        if op.cell == "rnn":
            return [op.gate(m, 0, total(0))]
        if op.cell == "lstm":
            return op.lstm(m, [total(gate) for gate in range(4)], read(self.states[1][row]), extra)
        if op.linear_before_reset:
            recalled = op.gate(m, 0, total(1)) * (read(product, 2) + extra[0])
        else:
            recalled = read(self.products[1][row])
        return [op.gru(m, total(0), read(x, 2) + recalled, read(self.states[0][row]))]

    def _multiply(self, states: _Rows, weights: View, products: _Rows, rows: Index, step: Index, share: _Share) -> None:
        """The tallest tiles take the rows that they fill more than half, and lower ones what is left."""
        k, panels = self.k, self.k.dim(weights.shape[0])
        tallest = height = k.target.registers // (_PANEL + 1) - (k.target.isa == "neon32")
        is_forward = (k.index(step) & 1).eq(0)  # back and forth, to start with the weights that are still in the cache
        done: Index = 0
        while height:
            stop = k.minimum(rows, done + (rows - done + (height - 1) // 2) // height * height)
            if not isinstance(stop, int) or stop > done:
                across = min(tallest // height, _MOST_PANELS)
                with k.when(stop > done):
                    for panel, count in self._groups(panels, across, is_forward, share):
                        with k.loop(done, stop, height) as top:
                            picked = [top, *(k.minimum(top + row, stop - 1) for row in range(1, height))]
                            self._tile([(states[row], products[row]) for row in picked], weights, panel, count)
            done, height = stop, height // 2

    def _groups(self, panels: Index, across: int, is_forward: Val, share: _Share) -> Iterator[tuple[Index, int]]:
        """Loops over the first panel of each tile, and how many it has."""
        k, whole = self.k, panels // across
        own, shares = share
        start, stop = whole * own // shares, whole * (own + 1) // shares
        with k.loop(start, stop) as turn:
            yield k.select(is_forward, turn, start + stop - 1 - turn) * across, across
        with k.when(k.index(own).eq(0)):
            if isinstance(panels, int) and panels % across:
                yield panels - panels % across, panels % across
            elif across > 1 and not isinstance(panels, int):
                with k.loop(whole * across, panels) as panel:
                    yield panel, 1

    def _tile(self, rows: list[tuple[Pointer, Pointer]], weights: View, first: Index, panels: int) -> None:
        """Each row is a state, and the place of its products."""
        k, lanes, width = self.k, self.lanes, _PANEL * self.lanes
        columns = [(panel, vector * lanes) for panel in range(panels) for vector in range(_PANEL)]
        sums = [[k.variable(k.constant(0, FLOAT32, lanes)) for _ in rows] for _ in columns]
        starts = [self._at(weights, first + panel) for panel in range(panels)]
        has_room = (len(columns) + 1) * len(rows) + _PANEL + 1 < k.target.registers
        steps = lanes if k.target.multiplies_by_lane and has_room and self.hidden % lanes == 0 else 1

        def add(lines: list[Pointer], scalars: Iterator[Val]) -> None:
            if panels == 1:
                for column in range(0, width, 16):
                    lines[0].prefetch(_PREFETCH + column)
            factors: Iterator[Val] = (lines[panel].load(column, lanes) for panel, column in columns)
            # The shorter side stays in registers while the other one passes by.
            if len(rows) < len(columns):
                kept, passing, totals = list(scalars), factors, sums
            else:
                kept, passing, totals = list(factors), scalars, list(map(list, zip(*sums)))
            for one, line in zip(passing, totals):
                for other, total in zip(kept, line):
                    total.value = k.fma(one, other, total.value)

        with k.loop(0, self.hidden, steps) as depth:
            pitch = k.dim(weights.strides[1])
            lines = [(start + depth * pitch).as_base() for start in starts]
            if steps == 1:
                add(lines, (state.load(depth).splat(lanes) for state, _ in rows))
            else:
                packed = [state.load(depth, lanes) for state, _ in rows]
                for step in range(steps):
                    add([line + step * pitch for line in lines], (each.shuffle([step] * lanes) for each in packed))
                    k.complete(total.value for line in sums for total in line)
        for (panel, column), totals_of_column in zip(columns, sums):
            for (_, product), total in zip(rows, totals_of_column):
                product.store(total.value, (first + panel) * width + column)
