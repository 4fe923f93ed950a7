"""The lines that reductions and norms work on: all the elements that differ only along some axes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from sporeling.backends.cpu.epilogue import Row, Writer
from sporeling.backends.cpu.ir import Count, Index, Pointer, Val
from sporeling.backends.cpu.kernel import Kernel
from sporeling.backends.cpu.loops import fitting_lanes, lanes_for, nested, positions
from sporeling.backends.cpu.lowering import Lowering
from sporeling.backends.cpu.target import CACHE_LINE
from sporeling.backends.lowering.axes import Axes, is_within, memory_order
from sporeling.backends.lowering.result import Result, at_least_1d
from sporeling.backends.lowering.views import View
from sporeling.graph import Dim, DType, Shape
from sporeling.graph.dims import ceil_div, product
from sporeling.graph.types import FLOAT32, FLOAT64

Term: TypeAlias = Callable[[Val, Index], Val]  # of the elements, and their position along the innermost axis

_CHAINS = 4  # vectors in flight, which hide the latency of an addition
_TURNS = 64  # additions in a row that a float32 sum takes, before it joins a total in float64
_SHORT = 4
_STEPS_AHEAD = 16


@dataclass(frozen=True)
class Layout:
    """The axes of `x` and `result` are: `kept` ones, those of a line, and with `across` one more that is kept.

    Vectors run along the last axis: so along one line, or across neighbouring lines with a lane for each.
    """

    x: View
    result: Result
    kept: int
    across: bool
    whole: Dim | None = None  # if the last kept axis counts pieces of a line's innermost axis: the length of that

    @staticmethod
    def of(x: View, axes: Sequence[int], result: Result, *, serial: bool = False) -> Layout:
        """`result` has the shape of `x`, or ones at `axes`. With `serial`, vectors never run along a line."""
        x = at_least_1d(x)
        result = result.with_views(lambda view: view.broadcast(x.shape))
        order = sorted(memory_order(x), key=lambda axis: axis in axes)
        groups = Axes.merging([x, *result.views], order, [axis in axes for axis in range(len(x.shape))]).groups
        kept = [group for group in groups if group and group[0] not in axes]
        line = [group for group in groups if group and group[0] in axes] or [()]

        def appeal(group: tuple[int, ...]) -> tuple[bool, bool, bool]:
            (length,), (stride,) = Axes((group,))(x).shape, Axes((group,))(x).strides
            return is_within(stride, _SHORT), not is_within(length, _SHORT), stride == 1

        if serial and not (kept and appeal(kept[-1])[0]):
            kept.append(())
        across = serial or (bool(kept) and appeal(kept[-1]) > appeal(line[-1]))
        merge = Axes((*kept[:-1], *line, kept[-1]) if across else (*kept, *line))
        return Layout(merge(x), result.with_views(merge), len(kept) - across, across)

    @property
    def line_shape(self) -> Shape:
        return self.x.shape[self.kept : len(self.x.shape) - self.across]

    @property
    def inner(self) -> int:
        """The innermost axis of a line."""
        return len(self.x.shape) - 1 - self.across

    def in_pieces(self, lowering: Lowering, length: int, dtype: DType) -> tuple[Layout, Layout]:
        """Two stages of a reduction: pieces of each line into a temporary, and that into the result."""
        x, kept, whole = self.x, self.kept, self.x.shape[self.inner]
        line, count = x.type.with_dim(self.inner, length).shape[kept:], ceil_div(whole, length)
        strides = (*x.strides[:kept], x.strides[self.inner] * length, *x.strides[kept:])
        pieces = replace(x, shape=(*x.shape[:kept], count, *line), strides=strides)
        ones = (1,) * len(self.line_shape)
        partial = lowering.temporary(dtype, (*x.shape[:kept], count, *ones, *x.shape[self.inner + 1 :]))
        first = Layout(pieces, Result.plain(partial.broadcast(pieces.shape)), kept + 1, self.across, whole)
        outer, last = [(axis,) for axis in range(kept + 1)], [(-1,)] * self.across
        fewer = Axes((*outer, *last))
        return first, Layout(fewer(partial), self.result.with_views(fewer), kept, self.across)


def lines(lowering: Lowering, label: str, layout: Layout, cost: int = 1) -> Iterator[Line]:
    """Writes a kernel; the caller's loop body is written once for each width of vector. `cost` is per vector."""
    x = layout.x
    lanes = min(lanes_for(lowering, [x]), 16) if is_within(x.strides[-1], _SHORT) else 1
    width = x.shape[-1] if layout.across else 1
    if layout.across and isinstance(width, int):
        is_dense = all(view.strides[-1] in (0, 1) for view in (x, *layout.result.views))
        lanes = min(lanes * _CHAINS if is_dense else lanes, fitting_lanes(width))
    shape = (*x.shape[: layout.kept], ceil_div(width, lanes))
    with positions(lowering, label, shape, x.size * cost // 4 + 1) as (k, (*at, block)):
        writer, column, rest = Writer(k, layout.result), block * lanes, width % lanes
        if not layout.across:
            yield Line(k, layout, writer, at, lanes)
            return
        for is_whole in k.either(rest == 0 or column + lanes <= k.dim(width)):
            if is_whole:
                yield Line(k, layout, writer, at, lanes, column)
            else:
                fewer = fitting_lanes(rest) if isinstance(rest, int) else lanes
                yield Line(k, layout, writer, at, fewer, column, None if fewer == rest else k.dim(rest))


def _if_any(k: Kernel, count: Index) -> Iterator[tuple[Index, Count]]:
    return ((0, count) for needed in k.either(count > 0) if needed)


@dataclass(frozen=True)
class Line:
    """One line, whose totals are scalars; or `lanes` lines from `column` on, whose totals are vectors."""

    k: Kernel
    layout: Layout
    writer: Writer
    at: list[Index]
    lanes: int
    column: Index = 0
    count: Count = None

    @property
    def size(self) -> Dim:
        return product(self.layout.line_shape)

    def first(self) -> Val:
        return self._load(self._start([]), 0, self.lanes if self.layout.across else 1, None)

    def sum(self, term: Term, dtype: DType, *, light: bool = True) -> Val:
        return self.fold(term, lambda a, b: a + b, self.k.constant(0, dtype), light=light, rounds=dtype == FLOAT32)

    def fold(
        self, term: Term, combine: Callable[[Val, Val], Val], identity: Val, *, light: bool = True, rounds: bool = False
    ) -> Val:
        """Combine the terms in a fixed order, in blocks if that `rounds`. A `light` term is unrolled."""
        k, lanes, across = self.k, self.lanes, self.layout.across
        length = self._length()
        wide = lanes if across or not light or lanes == 1 or self.layout.x.strides[-1] != 1 else lanes * _CHAINS
        step = 1 if across else wide
        in_blocks = rounds and not is_within(self.size, 4 * _TURNS * step)
        total = k.variable(identity.to(FLOAT64 if in_blocks else identity.dtype).splat(lanes))

        def absorb(part: Val) -> None:
            while part.lanes > lanes:
                half = part.lanes // 2
                part = combine(part.shuffle(range(half)), part.shuffle(range(half, part.lanes)))
            total.value = combine(total.value, part.to(total.value.dtype))

        with nested(k, self.layout.line_shape[:-1]) as outer:
            start, rest = self._start(outer), length % step if step > 1 else 0
            whole = length - rest
            if whole != 0:
                with k.loop(0, whole if in_blocks else 1, _TURNS * step) as first:
                    part = k.variable(identity.splat(wide))
                    with k.loop(first, k.minimum(first + _TURNS * step, whole) if in_blocks else whole, step) as i:
                        part.value = combine(part.value, term(self._load(start, i, wide, None), i))
                    absorb(part.value)
            for offset, count in k.vectors(rest, lanes) if wide > lanes else _if_any(k, rest):
                found = term(self._load(start, whole + offset, lanes, count), whole + offset)
                absorb(found if count is None else k.select(k.first_lanes(count, lanes), found, identity))
        return (total.value if across else k.fold_lanes(total.value, combine)).to(identity.dtype)

    def store(self, total: Val) -> None:
        """The one result of each line."""
        self._row([]).store(self.column, total, self.count)

    def rewrite(self, term: Term) -> None:
        """A result for each element, in their order."""
        k, across = self.k, self.layout.across
        with nested(k, self.layout.line_shape[:-1]) as outer:
            start = self._start(outer)
            if across:
                with k.loop(self._length()) as i:
                    found = term(self._load(start, i, self.lanes, None), i)
                    self._row([*outer, i]).store(self.column, found, self.count)
                return
            row = self._row(outer)
            for i, count in k.vectors(self._length(), self.lanes):
                row.store(i, term(self._load(start, i, self.lanes, count), i), count)

    def notes(self, dtype: DType) -> Callable[[Index], Pointer]:
        """Room for a vector at each position that a `Term` is given."""
        step = self.lanes if self.layout.across else 1
        room = self.k.scratch(self.layout.line_shape[-1] * step + self.lanes, dtype)
        return lambda position: room + position * step

    def _length(self) -> Index:
        length = self.k.dim(self.layout.line_shape[-1])
        if self.layout.whole is None:
            return length
        return self.k.index(self.k.minimum(length, self.k.size(self.layout.whole) - self.at[-1] * length))

    def _start(self, outer: list[Index]) -> Pointer:
        x = self.layout.x
        return self.k.pointer(x) + self.k.offset_at(x, [*self.at, *outer])

    def _row(self, inside: list[Index]) -> Row:
        return self.writer.row_at([*self.at, *inside])

    def _load(self, start: Pointer, position: Index, lanes: int, count: Count) -> Val:
        strides = self.layout.x.strides
        step, stride = self.k.dim(strides[self.layout.inner]), self.k.dim(strides[-1])
        if self.layout.across and self.layout.x.outgrows(self.k.target.l2_bytes):
            # The hardware does not foresee steps this long.
            for offset in range(0, lanes, CACHE_LINE // start.dtype.itemsize):
                start.prefetch((position + _STEPS_AHEAD) * step + self.column * stride + offset)
        return start.load(position * step + self.column * stride, lanes, self.count if count is None else count, stride)
