"""Loop nests over strided views: how vectors cover them, and how threads share them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeAlias

from sporeling.backends.cpu.ir import Count, Index
from sporeling.backends.cpu.kernel import Kernel
from sporeling.backends.cpu.lowering import Lowering
from sporeling.backends.lowering.axes import is_within
from sporeling.backends.lowering.views import View
from sporeling.graph import Dim, Shape
from sporeling.graph.dims import ceil_div, product

Columns: TypeAlias = Iterator[tuple[Index, int, Count]]  # the first column, the lanes, and how many are in use

_WORTH_SHARING = 8192  # cycles; a kernel known to take fewer has no code for threads
_PIECE = 4096  # columns of a long row that stay with one thread


def lanes_for(lowering: Lowering, views: Iterable[View]) -> int:
    """As many as fill a register with the widest elements."""
    return lowering.target.vector_bytes // max(view.dtype.itemsize for view in views)


def fitting_lanes(count: int) -> int:
    return 1 << (count - 1).bit_length()


def unravel(flat: Index, lengths: Sequence[Index]) -> list[Index]:
    coordinates: list[Index] = []
    for length in lengths[:0:-1]:
        coordinates.insert(0, flat % length)
        flat = flat // length
    return [flat, *coordinates][: len(lengths)]


@contextmanager
def nested(k: Kernel, shape: Shape) -> Iterator[list[Index]]:
    """Every coordinate of `shape`, in order."""
    with ExitStack() as loops:
        yield [loops.enter_context(k.loop(length)) for length in k.dims(shape)]


@contextmanager
def positions(lowering: Lowering, label: str, shape: Shape, cycles: Dim) -> Iterator[tuple[Kernel, list[Index]]]:
    """A kernel that visits every coordinate of `shape`. With `cycles` of 0, in order and on one thread."""
    axes = [axis for axis, length in enumerate(shape) if length != 1]
    with lowering.kernel(label, cycles) as k:
        visit = nested if not axes or is_within(cycles, _WORTH_SHARING) else _shared
        with visit(k, tuple(shape[axis] for axis in axes)) as found:
            coordinates = dict(zip(axes, found))
            yield k, [coordinates.get(axis, 0) for axis in range(len(shape))]


@contextmanager
def _shared(k: Kernel, shape: Shape) -> Iterator[list[Index]]:
    with k.share(k.size(product(shape))) as (start, stop):
        if len(shape) == 1:
            with k.loop(start, stop) as index:
                yield [index]
            return
        # The last axis has a loop of its own, which needs no division.
        inner = k.size(shape[-1])
        with k.loop(start // inner, k.ceil_div(stop, inner)) as outer:
            leading, passed = unravel(outer, [0, *k.dims(shape[1:-1])]), outer * inner
            with k.loop(k.maximum(start - passed, 0), k.minimum(stop - passed, inner)) as index:
                yield [*leading, index]


@contextmanager
def rows(
    lowering: Lowering, label: str, shape: Shape, lanes: int, cycles: Dim, piece: int = _PIECE
) -> Iterator[tuple[Kernel, list[Index], Columns]]:
    """As `positions` over all axes but the last, with the vectors along that one. Long rows come in pieces."""
    *outer, width = shape
    in_pieces = cycles != 0 and not is_within(width, piece)
    place = max(len(outer) - 1, 0)
    outer.insert(place, ceil_div(width, piece) if in_pieces else 1)
    with positions(lowering, label, tuple(outer), cycles) as (k, at):
        start = at.pop(place) * piece
        stop = k.minimum(start + piece, k.size(width)) if in_pieces else k.dim(width)
        yield k, at, columns(k, start, stop, lanes, width % lanes)


def columns(k: Kernel, start: Index, stop: Index, lanes: int, rest: Dim | None) -> Columns:
    """Whole vectors from `start`, a multiple of `lanes`. What they leave is nothing or `rest` elements, if known."""
    whole = stop if rest == 0 else stop & -lanes
    if whole != start:
        with k.loop(start, whole, lanes) as column:
            yield column, lanes, None
    if not isinstance(rest, int):
        with k.loop(whole, stop) as column:
            yield column, 1, None
    elif rest:
        with k.when(whole < stop):
            yield whole, fitting_lanes(rest), None if fitting_lanes(rest) == rest else rest
