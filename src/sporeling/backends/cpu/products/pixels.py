"""Rectangles of pixels, where they are read from, where their results go, and how threads share them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sporeling.backends.cpu.epilogue import Row, Writer
from sporeling.backends.cpu.ir import Index, Pointer, Val
from sporeling.backends.cpu.kernel import Kernel
from sporeling.backends.cpu.loops import unravel
from sporeling.backends.lowering.views import TYPICAL_LENGTH, View
from sporeling.graph import Dim
from sporeling.graph.dims import estimate
from sporeling.ops.windows import Window

_LEAST_TYPICAL_SIDE = 16


def typical_side(length: Dim) -> int:
    """What to tune for, where the size of an image is not known until it comes."""
    return length if isinstance(length, int) else max(estimate(length, TYPICAL_LENGTH), _LEAST_TYPICAL_SIDE)


@dataclass(frozen=True)
class Span:
    start: Index
    stop: Index

    @property
    def length(self) -> Index:
        return self.stop - self.start

    def seen_by(self, k: Kernel, window: Window) -> Span:
        """What windows at these positions read, pads included."""
        before = k.dim(window.before)
        return Span(self.start * window.stride - before, (self.stop - 1) * window.stride - before + window.span)

    def within(self, k: Kernel, length: Index) -> Span:
        return Span(k.clamp(self.start, 0, length), k.clamp(self.stop, 0, length))


@dataclass(frozen=True)
class Source:
    """An image to read: `line(y)` is the address that the pixel at x = 0 has, or would have."""

    line: Callable[[Index], Pointer]
    pitch: Index  # from one pixel to the next

    @staticmethod
    def of(k: Kernel, view: View, image: Sequence[Index]) -> Source:
        start = k.pointer(view) + k.offset_at(view, image)
        return Source(lambda y: start + k.offset_at(view, [*[0] * len(image), y]), k.dim(view.strides[-2]))


@dataclass(frozen=True)
class Sink:
    """An image to write through its epilogue: to the result's destination, or to `instead`."""

    writer: Writer
    image: Sequence[Index]
    instead: Source | None = None

    def pixel(self, y: Index, x: Index) -> Row:
        into = self.instead.line(y) + x * self.instead.pitch if self.instead else None
        return self.writer.row_at([*self.image, y, x], into)

    def neighbour(self, pixel: Row, distance: Index) -> Row:
        """Along x, at addresses that differ by constants."""
        return pixel.following(distance, self.instead.pitch if self.instead else None)


@dataclass(frozen=True)
class Cuts:
    """An axis in `count` parts whose lengths differ by one `unit` at most."""

    length: Index
    count: Index
    unit: int = 1

    def part(self, k: Kernel, index: Index) -> Span:
        if self.count == 1:
            return Span(0, self.length)
        units = k.ceil_div(self.length, self.unit)
        start, stop = (units * end // self.count * self.unit for end in (index, index + 1))
        return Span(start, stop if self.unit == 1 else k.minimum(stop, self.length))


@dataclass(frozen=True)
class Limits:
    """The sizes that a part of an axis may have."""

    least: int
    most: int | None = None
    unit: int = 1

    def fewest_parts(self, k: Kernel, length: Index) -> Index:
        return 1 if self.most is None else k.maximum(k.ceil_div(length, self.most // self.unit * self.unit), 1)


def cut_for_tasks(k: Kernel, given: Index, wanted: Val, axes: Sequence[tuple[Index, Limits]]) -> list[Cuts]:
    """Cut the axes, the first one first, until with the `given` ways to split they make the `wanted` tasks."""
    counts = [limits.fewest_parts(k, length) for length, limits in axes]
    for axis, (length, limits) in enumerate(axes):
        if isinstance(length, int) and length < 2 * limits.least:
            continue
        others = k.maximum(task_count([given, *counts[:axis], *counts[axis + 1 :]]), 1)
        count, most = k.maximum(k.ceil_div(wanted, others), counts[axis]), length // limits.least
        # A few tasks are best spread when every thread has equally many.
        is_uneven = (others * count % k.workers).ne(0) & (others * count < 4 * wanted)
        even = k.select(most >= k.workers, k.minimum(k.ceil_div(count, k.workers), most // k.workers) * k.workers, most)
        counts[axis] = k.maximum(k.select(is_uneven | (count > most), even, count), counts[axis])
    return [Cuts(length, count, limits.unit) for (length, limits), count in zip(axes, counts)]


def locate_task(
    k: Kernel, task: Index, images: Sequence[Index], cuts: Sequence[Cuts]
) -> tuple[list[Index], list[Span]]:
    """The image of a task, and its part of each axis. The last axis varies fastest."""
    lengths = [*images, *(each.count for each in cuts)]
    varying = [axis for axis, length in enumerate(lengths) if length != 1]
    found = dict(zip(varying, unravel(task, [lengths[axis] for axis in varying])))
    at = [found.get(axis, 0) for axis in range(len(lengths))]
    return at[: len(images)], [each.part(k, index) for each, index in zip(cuts, at[len(images) :])]


def task_count(images: Sequence[Index], cuts: Sequence[Cuts] = ()) -> Index:
    total: Index = 1
    for length in (*images, *(each.count for each in cuts)):
        total = total * length
    return total
