"""The register tile: a few rows of the left matrix times one panel of the right."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

from sporeling.backends.cpu.ir import Function, Index, Pointer, Val
from sporeling.backends.cpu.target import CACHE_LINE, Target
from sporeling.graph import Dim
from sporeling.graph.types import INT64

UNROLL = 4

_SUMS_IN_FLIGHT = 10  # two pipes with a latency of four, and some slack
_FEWEST_SUMS = 8  # without the slack
_MOST_POINTERS = 8  # more rows than this would spill their addresses
_LONGEST_BUILT_IN_RUN = 32


@dataclass(frozen=True)
class Tile:
    """A panel is `width` columns of the right matrix, stored row after row. The last may use fewer `vectors`."""

    rows: int
    vectors: int
    lanes: int
    width: int
    ends_in_half: bool = False  # a vector, which for AVX-512 takes half the time on many processors

    def narrowed(self, columns: int) -> Tile:
        ends_in_half = self.lanes == 16 and 0 < columns % self.lanes <= self.lanes // 2
        return replace(self, vectors=-(-columns // self.lanes), ends_in_half=ends_in_half)

    @property
    def is_dot_product(self) -> bool:
        """Whether vectors run along the depth and a panel is one column, which suits a matrix of very few."""
        return self.lanes == 1

    @property
    def step_cycles(self) -> float:
        """For one step along the depth: bound by multiply-adds, by loads or by latency."""
        return max(self.rows * self.vectors, self.rows + self.vectors, _SUMS_IN_FLIGHT) / 2

    def row_cycles(self, columns: int) -> float:
        """For one row and one step along the depth, over all panels."""
        whole, rest = divmod(columns, self.width)
        return (whole * self.step_cycles + (rest and self.narrowed(rest).step_cycles)) / self.rows


def vector_counts(target: Target) -> tuple[int, ...]:
    """How many vectors wide a tile may be, the preferred first."""
    if target.isa == "neon32":
        return 2, 1
    return (2, 3, 1) if target.registers == 16 else (4, 3, 2, 1)


def most_rows(target: Target, wanted: int) -> int:
    """32-bit Arm has few registers for the addresses of rows."""
    return min(wanted, 4) if target.pointer_bytes == 4 else wanted


def fewest_rows(target: Target, tile: Tile) -> int:
    """On AArch64, where a lower tile would only wait for its sums, one of this height repeats its last row."""
    return min(tile.rows, -(-_FEWEST_SUMS // tile.vectors)) if target.isa == "neon" else 1


def tiles_of(target: Target, tallest: int = _MOST_POINTERS) -> Iterator[Tile]:
    """The tallest tile of each width that fits in the registers, the preferred first."""
    for vectors in vector_counts(target):
        if target.multiplies_by_lane:
            rows = (target.registers - vectors) // (vectors + 1)
        else:
            rows = (target.registers - vectors - (1 if target.has_fma else 2)) // vectors
        yield Tile(most_rows(target, min(rows, tallest)), vectors, target.lanes, vectors * target.lanes)


def tile_for(target: Target, columns: Dim) -> Tile:
    if not isinstance(columns, int):
        return next(tiles_of(target))
    tiles = [tile for tile in tiles_of(target) if tile.width < max(columns, 1) + tile.lanes]
    least = min(tile.row_cycles(columns) for tile in tiles)
    return next(tile for tile in tiles if tile.row_cycles(columns) <= 1.02 * least)


class Sums:
    """The accumulators of one tile."""

    def __init__(self, f: Function, tile: Tile) -> None:
        self.f, self.tile = f, tile
        self._lanes = [tile.lanes] * (tile.vectors - 1) + [tile.lanes // 2 if tile.ends_in_half else tile.lanes]
        self._variables = [[f.variable(f.constant(0, lanes=each)) for each in self._lanes] for _ in range(tile.rows)]

    @property
    def values(self) -> list[list[Val]]:
        return [[variable.value.resized(self.tile.lanes) for variable in row] for row in self._variables]

    def add_steps(self, rows: Sequence[Pointer], offsets: Sequence[Index], panel: Pointer) -> None:
        """One step along the depth for each of the `offsets` into the rows."""
        f, tile, panel = self.f, self.tile, panel.as_base()
        sums = [[variable.value for variable in row] for row in self._variables]
        by_lane = f.target.multiplies_by_lane and list(offsets) == list(range(tile.lanes))
        packed = [row.load(0, tile.lanes) for row in rows] if by_lane else []
        for step, offset in enumerate(offsets):
            if step and not by_lane:
                f.keep_order()
            weights = [panel.load(step * tile.width + v * tile.lanes, lanes) for v, lanes in enumerate(self._lanes)]
            for r, row in enumerate(rows):
                x = packed[r].shuffle([step] * tile.lanes) if by_lane else row.load(offset, tile.lanes, stride=0)
                if tile.ends_in_half and tile.vectors > 1:
                    x = f.withheld(x)  # or LLVM would load the half, and spread that again
                sums[r] = [f.fma(x.resized(total.lanes), weight, total) for weight, total in zip(weights, sums[r])]
            if f.target.registers == 16:
                f.complete(total for totals in sums for total in totals)
        for variables, totals in zip(self._variables, sums):
            for variable, total in zip(variables, totals):
                variable.value = total

    def add_run(self, rows: Sequence[Pointer], length: Index, panel: Pointer, ahead: Prefetcher | None = None) -> None:
        """`length` adjacent elements of each row."""
        f, width = self.f, self.tile.width
        whole = length - length % UNROLL
        if whole != 0:
            with f.loop(0, whole, UNROLL) as step:
                if ahead:
                    ahead.advance()
                self.add_steps([row + step for row in rows], range(UNROLL), panel + step * width)
        if isinstance(length, int):
            if length % UNROLL:
                self.add_steps(rows, range(length - length % UNROLL, length), panel + whole * width)
        elif f.target.multiplies_by_lane:  # a loop of single steps would be bound by its loads
            for count in (2, 1):
                step = length & -2 * count
                with f.when((length & count).ne(0)):
                    self.add_steps([row + step for row in rows], range(count), panel + step * width)
        else:
            with f.loop(whole, length) as step:
                self.add_steps([row + step for row in rows], [0], panel + step * width)


@contextmanager
def row_tiles(f: Function, count: Index, most: int) -> Iterator[tuple[Val, Val]]:
    """The first row and the height of each tile. The last two share their rows, because a low tile is slow."""
    first = f.variable(f.index(0))
    with f.forever() as leave_if:
        row = first.value
        left = count - row
        leave_if(left <= 0)
        height = f.select(left <= most, left, f.minimum((left + 1) // 2, most))
        yield row, height
        first.value = row + height


@dataclass(frozen=True)
class Runs:
    """Where the depth lies in each row: `count` runs of `length` elements, at `shift` plus each of the `offsets`."""

    length: Index
    shift: Index = 0
    offsets: Pointer | None = None
    count: Index = 1


@dataclass(frozen=True)
class Upcoming:
    """Weights to bring into the L2 cache while multiplying, `step` bytes to a prefetch."""

    start: Pointer
    step: Index

    @staticmethod
    def spread(f: Function, tile: Tile, rows: Index, start: Pointer) -> Upcoming:
        """As many weights as are being multiplied with these `rows`, evenly over that time."""
        prefetches = f.ceil_div(f.maximum(rows, 1), tile.rows) * prefetches_per_turn(tile)
        return Upcoming(start, f.minimum(f.ceil_div(UNROLL * 4 * tile.width, prefetches), CACHE_LINE))


def prefetches_per_turn(tile: Tile) -> int:
    return min(max(tile.width // 8, 1), 4)


class Prefetcher:
    """Asks for `count` addresses, `step` bytes apart, in each turn of a tile's loop."""

    def __init__(self, f: Function, count: int, address: Val, step: Index) -> None:
        self._f, self._count, self._step = f, count, f.in_one_register(step)
        self.address = f.variable(f.in_one_register(address))

    def advance(self) -> None:
        address = self.address.value
        for _ in range(self._count):
            self._f.as_pointer(address, INT64).prefetch(level=2)
            address += self._step
        self.address.value = address


def multiply_rows(
    f: Function,
    tile: Tile,
    rows: tuple[Pointer, Index],
    runs: Runs,
    panel: Pointer,
    out: tuple[Pointer, Index],
    upcoming: Upcoming | None = None,
    adds: Val | bool = False,
) -> Pointer:
    """Call the function that all kernels share. Gives where prefetching has come to.

    `rows` is a table of addresses and its length, `out` the first sum and the distance between rows of them.
    """
    length = runs.length if isinstance(runs.length, int) and runs.length <= _LONGEST_BUILT_IN_RUN else None
    name = f.module.shared("tile", _write_multiply_rows, tile, length, runs.offsets is not None)
    ahead = upcoming or Upcoming(panel, 0)
    flag = adds.to(INT64) if isinstance(adds, Val) else int(adds)
    depth = (runs.length, runs.shift, runs.offsets or rows[0], runs.count)
    reached = f.call_for(f.index(0), name, *rows, panel, *out, ahead.start.address, ahead.step, flag, *depth)
    return f.as_pointer(reached, ahead.start.dtype)


def _write_multiply_rows(f: Function, tile: Tile, known_length: int | None, has_offsets: bool) -> None:
    table, count, panel = f.pointer_parameter(INT64), f.parameter(), f.pointer_parameter()
    out, out_stride = f.pointer_parameter(), f.parameter()
    ahead, adds = Prefetcher(f, prefetches_per_turn(tile), f.parameter(), f.parameter()), f.parameter()
    given_length, shift, offsets, run_count = f.parameter(), f.parameter(), f.pointer_parameter(INT64), f.parameter()
    length = given_length if known_length is None else known_length
    fewest = fewest_rows(f.target, tile)
    with row_tiles(f, count, tile.rows) as (first, height):
        for rows in _cases(f, height, tile.rows, fewest):
            sums = Sums(f, replace(tile, rows=rows))
            numbers = [f.minimum(row, height - 1) if row and rows == fewest else row for row in range(rows)]
            with f.loop(run_count if has_offsets else 1) as run:
                start = shift + offsets.load(run) if has_offsets else shift
                pointers = [(table + first).load_pointer(row, panel.dtype) + start for row in numbers]
                sums.add_run(pointers, length, panel + run * length * tile.width, ahead)
            totals = sums.values
            for adding in f.either(adds.ne(0)):
                place = out + first * out_stride
                for row, vectors in enumerate(totals):
                    with f.when(row < height) if row and rows == fewest else nullcontext():
                        for column, total in zip(range(0, tile.width, tile.lanes), vectors):
                            place.store(total + place.load(column, tile.lanes) if adding else total, column)
                    place += out_stride
    f.leave(ahead.address.value.to(INT64))


def _cases(f: Function, number: Val, most: int, least: int) -> Iterator[int]:
    """A branch for each number from `most` down to `least`, which also takes those below it."""
    for matches in f.either(most == least or number.eq(most)):
        if matches:
            yield most
        else:
            yield from _cases(f, number, most - 1, least)
