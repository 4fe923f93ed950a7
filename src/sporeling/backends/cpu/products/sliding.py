"""Pools, and convolutions in groups of one or a few channels. Neighbouring pixels go together, to share loads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np

from sporeling.backends.cpu.ir import Count, Index, Pointer, Val
from sporeling.backends.cpu.kernel import Kernel
from sporeling.backends.cpu.lowering import Lowering
from sporeling.backends.cpu.numerics.vector_math import VectorMath
from sporeling.backends.cpu.products.layers import Layer
from sporeling.backends.cpu.products.panels import Matrices, Panels, pack
from sporeling.backends.cpu.products.pixels import Sink, Source, Span
from sporeling.backends.cpu.products.tiles import Tile
from sporeling.backends.cpu.target import Target
from sporeling.backends.lowering.views import View
from sporeling.graph import Array, Dim, DType
from sporeling.graph.dims import bounds
from sporeling.graph.types import FLOAT32, INT32, INT64
from sporeling.ops.reduction import extreme
from sporeling.ops.windows import Pool, Window

WIDEST_BLOCK = 8  # as many sums as keep two pipes of multiply-adds busy
_SPARE_VECTORS = 3
_SHORT = np.dtype(np.int16)


@dataclass(frozen=True)
class Sliding:
    layer: Layer
    weights: Panels | None  # a vector of channels to a panel
    fewest: int  # pixels that a strip is sure to have
    zero: View | None = None  # of integers, which are multiplied as float32, or on Arm in 16 bits
    line_sums: View | None = None  # of the weights above each line of the window, to take `zero` off a sum at once

    @staticmethod
    def plan(lowering: Lowering, layer: Layer, fewest: int) -> Sliding:
        if isinstance(layer.op, Pool):
            return Sliding(layer, None, fewest)
        lanes = lowering.target.lanes * _vectors_per_pixel(lowering.target, layer)
        zero = lowering.view(layer.node.inputs[2]) if layer.is_integer else None
        depth = layer.taps * layer.group_size
        matrices = Matrices(layer.node.inputs[1], (layer.outputs, depth), (1, 0), (), depth, layer.outputs)
        dtype = _SHORT if layer.is_integer and lowering.target.multiplies_by_lane else FLOAT32
        # Arm has no quick load of a part of a vector, so its last one steps back, within a single panel.
        steps_back = lowering.target.multiplies_by_lane and layer.outputs > lanes and layer.outputs % lanes
        tile = Tile(1, 1, lanes, layer.outputs if steps_back else lanes)
        needs_sums = zero and dtype == FLOAT32 and layer.node.inputs[2].data != 0
        line_sums = lowering.constant((matrices, "line sums"), lambda: _line_sums(layer)) if needs_sums else None
        return Sliding(layer, pack(lowering, matrices, tile, dtype), fewest, zero, line_sums)

    @property
    def _function(self) -> str:
        return self.layer.op.function if isinstance(self.layer.op, Pool) else "product"

    def compute(self, k: Kernel, source: Source, sink: Sink, ys: Span, xs: Span) -> None:
        is_crowded = WIDEST_BLOCK * self._lanes(k) >= k.target.registers * k.target.lanes
        down, size = self.layer.windows[0], _block_size(self.layer.shape[2], self.weights is None or is_crowded)
        lines, lanes = k.scratch(down.size, INT64), max(self._lanes(k), self.layer.group_size)
        blank = (k.stack if k.target.is_x86 else k.scratch)(lanes, self._dtype)
        blank.store(k.pointer(self.zero).load(0, lanes, stride=0) if self.zero else self._identity(k).resized(lanes))
        with k.loop(ys.start, ys.stop) as y:
            top = y * down.stride - k.dim(down.before)
            taps = _taps_inside(k, down, top, k.dim(self.layer.input_shape[1]))
            with k.loop(taps.start, taps.stop) as tap:
                lines.store_pointer(source.line(top + tap * down.dilation), tap)
            for is_wide in k.either(size <= max(self.fewest, 1) or xs.length >= size):
                pixels = size if is_wide else 1
                with k.loop(xs.start, xs.stop, pixels) as ahead:
                    x = k.minimum(ahead, xs.stop - pixels)  # the last block steps back
                    self._block(k, _Lines(lines, taps, source.pitch, blank), sink, y, x, pixels)

    @property
    def _dtype(self) -> DType:
        return self.layer.node.inputs[0].dtype

    @property
    def _factor_dtype(self) -> DType:
        return self.weights.view.dtype if self.weights else FLOAT32

    def _lanes(self, k: Kernel) -> int:
        return self.weights.tile.lanes if self.weights else k.target.vector_bytes // self._dtype.itemsize

    def _identity(self, k: Kernel) -> Val:
        if self._function == "max":
            return k.constant(extreme(self._dtype, highest=False), self._dtype, self._lanes(k))
        return k.constant(0, INT32 if self._factor_dtype == _SHORT else FLOAT32, self._lanes(k))

    def _initial(self, k: Kernel, taps: Span, channel: Index, count: Count, zero: Val | int) -> Val:
        if self.line_sums is None:
            return self._identity(k)
        sums, pitch = k.pointer(self.line_sums) + channel, self.layer.outputs
        above, through = (sums.load(line * pitch, self._lanes(k), count) for line in (taps.start, taps.stop))
        return k.fma(above - through, zero, 0)  # never -0.0

    def _block(self, k: Kernel, lines: _Lines, sink: Sink, y: Index, x: Index, pixels: int) -> None:
        across, width, lanes = self.layer.windows[1], k.dim(self.layer.input_shape[2]), self._lanes(k)
        left, group = x * across.stride - k.dim(across.before), self.layer.group_size
        readers: dict[int, list[tuple[int, int]]] = {}
        for pixel in range(pixels):
            for tap in range(across.size):
                readers.setdefault(pixel * across.stride + tap * across.dilation, []).append((pixel, tap))
        # Only places as near to an end as the pads are wide can fall outside.
        surely = range(bounds(across.before)[1], max(readers) + 1 - bounds(across.after)[1])
        guards = {place: (left + place >= 0) & (left + place < width) for place in readers if place not in surely}
        guards, places = _in_few_registers(k, guards), sorted(readers)
        divisors = [self._divisor(k, lines.taps, left + pixel * across.stride) for pixel in range(pixels)]
        first, is_shifted = sink.pixel(y, x), self.zero and self.layer.node.inputs[2].data != 0
        zero = lines.blank.load(0, lanes).to(self._factor_dtype) if is_shifted else 0
        supplied = FLOAT32 if self.zero and sink.writer.result.takes_floats else self.layer.node.output.dtype
        for channel, count in self._vectors(k):
            initial = self._initial(k, lines.taps, channel, count, zero)
            totals = [k.variable(initial) for _ in range(pixels)]
            shift = k.as_offset(left * lines.pitch + (channel // group * group if group > lanes else channel))
            panel = self._panel(k, channel)
            with k.loop(lines.taps.start, lines.taps.stop) as line:
                start, sums = lines.table.load_pointer(line, self._dtype) + shift, [total.value for total in totals]
                for member in range(group):
                    if member:
                        k.keep_order()
                    weights = self._weights(k, panel, line, member)
                    addresses = (k.select(guards.get(at, True), start + at * lines.pitch, lines.blank) for at in places)
                    loads = (self._load(address, member, lanes, count) for address in addresses)
                    for place, seen in zip(places, _one_ahead(loads) if k.target.multiplies_by_lane else loads):
                        seen = seen.to(self._factor_dtype) - (0 if self.line_sums else zero) if self.zero else seen
                        for pixel, tap in readers[place]:
                            sums[pixel] = self._combine(k, sums[pixel], seen, weights, tap)
                        k.complete(sums[pixel] for pixel, _ in readers[place])
                for total, new in zip(totals, sums):
                    total.value = new
            for pixel, (total, divisor) in enumerate(zip(totals, divisors)):
                finished = total.value if divisor is None else total.value / divisor
                sink.neighbour(first, pixel).store(channel, finished.to(supplied), count)

    def _vectors(self, k: Kernel) -> Iterator[tuple[Index, Count]]:
        channels, lanes = self.layer.outputs, self._lanes(k)
        if self.weights is None or self.weights.tile.width == lanes:
            yield from k.vectors(channels, lanes)
        else:
            with k.loop(0, channels, lanes) as channel:
                yield k.minimum(channel, channels - lanes), None

    def _panel(self, k: Kernel, channel: Index) -> Pointer | None:
        if self.weights is None:
            return None
        first = channel * k.dim(self.weights.depth) if self.weights.tile.width == self._lanes(k) else channel
        return (k.pointer(self.weights.view) + first).as_base()

    def _weights(self, k: Kernel, panel: Pointer | None, line: Index, member: int) -> Sequence[Val]:
        """Those of one line of the window, which stay in registers over the block."""
        if self.weights is None or panel is None:
            return ()
        size, lanes, width = self.layer.windows[1].size, self._lanes(k), self.weights.tile.width
        pitch = self.layer.group_size * width
        start = (panel + (line * (size * pitch) + member * width)).as_base()
        return [start.load(tap * pitch, lanes) for tap in range(size)]

    def _load(self, pixel: Pointer, member: int, lanes: int, count: Count) -> Val:
        """In each lane, this member of the lane's group of channels."""
        group = self.layer.group_size
        if group >= lanes:
            return pixel.load(member, lanes, stride=0)
        vector = pixel.load(0, lanes, count)
        return vector.shuffle([lane - lane % group + member for lane in range(lanes)]) if group > 1 else vector

    def _combine(self, k: Kernel, total: Val, seen: Val, weights: Sequence[Val], tap: int) -> Val:
        if self._factor_dtype == _SHORT:
            return total + seen.to(INT32) * weights[tap].to(INT32)
        if weights:
            return k.fma(seen, weights[tap], total)
        return VectorMath(k).maximum(seen, total) if self._function == "max" else total + seen

    def _divisor(self, k: Kernel, lines: Span, left: Index) -> Val | None:
        if self._function != "mean":
            return None
        columns = _taps_inside(k, self.layer.windows[1], left, k.dim(self.layer.input_shape[2]))
        return k.index(lines.length * columns.length).to(FLOAT32)


@dataclass(frozen=True)
class _Lines:
    """Those that the windows of one line of the result read."""

    table: Pointer
    taps: Span
    pitch: Index
    blank: Pointer  # a vector that stands for the pads


def _line_sums(layer: Layer) -> Array:
    lines = layer.node.inputs[1].constant().reshape(layer.outputs, layer.windows[0].size, -1).sum(-1, INT32)
    return np.pad(lines.T, [(1, 0), (0, 0)]).cumsum(0).astype(FLOAT32)


def _vectors_per_pixel(target: Target, layer: Layer) -> int:
    """Arm's short vectors go in pairs if the registers allow: a line's addresses then cost half as much."""
    fits = 2 * (WIDEST_BLOCK + layer.windows[1].size + _SPARE_VECTORS) <= target.registers
    fits = fits or (layer.is_integer and target.isa == "neon32")  # one instruction widens eight bytes
    return 2 if target.multiplies_by_lane and fits and layer.outputs >= 2 * target.lanes else 1


def _in_few_registers(k: Kernel, guards: dict[int, Val | bool]) -> dict[int, Val | bool]:
    """A 32-bit machine keeps them as the bits of one."""
    if k.target.pointer_bytes == 8 or len(guards) > 31:
        return guards
    bits = k.as_offset(sum(k.select(guard, 1 << bit, 0) for bit, guard in enumerate(guards.values())))
    return {place: (k.in_one_register(bits) & 1 << bit).ne(0) for bit, place in enumerate(guards)}


def _one_ahead(loads: Iterator[Val]) -> Iterator[Val]:
    """Each load is written before the one before it is used, for cores that run in order."""
    return (current for current, _ in pairwise(chain(loads, [None])) if current is not None)


def _taps_inside(k: Kernel, window: Window, first: Index, length: Index) -> Span:
    start, stop = (
        k.minimum(k.ceil_div(k.maximum(end - first, 0), window.dilation), window.size) for end in (0, length)
    )
    return Span(start, stop)


def _block_size(width: Dim, is_short: bool) -> int:
    most = WIDEST_BLOCK // 2 if is_short else WIDEST_BLOCK
    if not isinstance(width, int):
        return most
    return -(-width // -(-width // most)) if width else 1
