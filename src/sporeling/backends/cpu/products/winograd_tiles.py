"""The functions that Winograd kernels share. Each works on one tile of pixels, along its channels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sporeling.backends.cpu.ir import Function, Val
from sporeling.backends.cpu.products.toom_cook import Transform
from sporeling.graph import Array
from sporeling.graph.types import FLOAT32, INT64


@dataclass(frozen=True)
class Algorithm:
    down: Transform
    across: Transform

    @property
    def points(self) -> int:
        return self.down.points * self.across.points

    @property
    def outputs(self) -> int:
        return self.down.outputs * self.across.outputs

    def transformed(self, weights: Array) -> Array:
        """From `[taps, ...]` to `[points, ...]`."""
        matrix = np.kron(self.down.weight_matrix, self.across.weight_matrix).astype(FLOAT32)
        # Not a BLAS call, whose threads would go on spinning beside ours.
        return np.einsum("pt,t...->p...", matrix, weights)


def write_locate(f: Function, algorithm: Algorithm, dilations: tuple[int, int]) -> None:
    """Fills a table with the address of each input pixel, or that of a pixel of zeros."""
    table, image, zeros = f.pointer_parameter(INT64), f.pointer_parameter(), f.pointer_parameter()
    axes = []
    for transform, dilation in zip((algorithm.down, algorithm.across), dilations):
        first, length, stride = f.parameter(), f.parameter(), f.parameter()
        places = [first + index * dilation for index in range(transform.points)]
        axes.append([((place >= 0) & (place < length), place * stride) for place in places])
    for line, (has_line, line_offset) in enumerate(axes[0]):
        start = image + line_offset
        for pixel, (has_pixel, offset) in enumerate(axes[1]):
            table.store_pointer(f.select(has_line & has_pixel, start + offset, zeros), line * len(axes[1]) + pixel)


def write_inputs(f: Function, algorithm: Algorithm, rest: int) -> None:
    """`whole` channels that fill vectors and the `rest`; the points go `stride` apart. The next tile is `ahead`."""
    table, whole, into, stride = f.pointer_parameter(INT64), f.parameter(), f.pointer_parameter(), f.parameter()
    ahead, lanes, f.may_spill_vectors = f.parameter(), f.target.lanes, True

    def transform(channel: Val, count: int | None) -> None:
        def load(index: int) -> Val:
            pixel = table.load_pointer(index, FLOAT32)
            if index % algorithm.across.points >= algorithm.across.taps - algorithm.across.stride:
                pixel.prefetch(channel + ahead, level=2)
            return pixel.load(channel, lanes, count)

        place = into + channel
        for line in _both_axes(algorithm, load, Transform.of_inputs):
            for value in line:
                place.store(value)
                place += stride

    with f.loop(0, whole, lanes) as channel:
        transform(f.index(channel), None)
    if rest:
        transform(whole, rest)


def write_outputs(f: Function, algorithm: Algorithm, pitch: int) -> None:
    """From points that lie `stride` apart to pixels that lie `pitch` apart. Gives whether any is not finite."""
    points, stride, columns, into = f.pointer_parameter(), f.parameter(), f.parameter(), f.pointer_parameter()
    lanes, f.may_spill_vectors = f.target.lanes, True
    probe = f.variable(f.constant(0, lanes=lanes))
    with f.loop(0, columns, lanes) as column:
        start = points + column
        lines = _both_axes(algorithm, lambda index: start.load(index * stride, lanes), Transform.to_outputs)
        for y, line in enumerate(lines):
            for x, value in enumerate(line):
                into.store(value, column + (y * len(line) + x) * pitch)
            # Without a stride, every point has a part in some corner.
            if algorithm.down.stride > 1 or y in (0, algorithm.down.outputs - 1):
                first, *others = line if algorithm.across.stride > 1 else (line[0], line[-1])
                probe.value = f.fma(sum(others, first), 0.0, probe.value)
    f.leave(f.any(probe.value.ne(0)).to(INT64))


def write_direct(f: Function, algorithm: Algorithm, pitch: int) -> None:
    """The same pixels by the definition, from weights `[columns, taps, channels]`.

    The transforms would spread an infinity or a NaN over the whole tile, and turn the one into the other.
    """
    table, channels, weights = f.pointer_parameter(INT64), f.parameter(), f.pointer_parameter()
    columns, into = f.parameter(), f.pointer_parameter()
    down, across, lanes = algorithm.down, algorithm.across, f.target.lanes
    with f.loop(columns) as column, f.loop(down.outputs) as y, f.loop(across.outputs) as x:
        total = f.variable(f.constant(0, lanes=lanes))
        with f.loop(down.taps) as line, f.loop(across.taps) as tap:
            pixel = table.load_pointer((y * down.stride + line) * across.points + x * across.stride + tap, FLOAT32)
            row = weights + ((column * down.taps + line) * across.taps + tap) * channels
            for channel, count in f.vectors(channels, lanes):
                total.value = f.fma(pixel.load(channel, lanes, count), row.load(channel, lanes, count), total.value)
        into.store(f.fold_lanes(total.value, Val.__add__), (y * across.outputs + x) * pitch + column)


def _both_axes(
    algorithm: Algorithm, load: Callable[[int], Val], apply: Callable[[Transform, Sequence[Val]], list[Val]]
) -> Iterator[list[Val]]:
    """Line by line, so that each is stored before the next is computed."""
    down, across = algorithm.down, algorithm.across
    columns = [apply(down, [load(y * across.points + x) for y in range(down.points)]) for x in range(across.points)]
    for line in zip(*columns):
        yield apply(across, line)
