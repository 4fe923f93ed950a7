"""Convolution with fewer multiplications: tiles of pixels are transformed, multiplied point by point, turned back."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sporeling.backends.cpu.epilogue import Writer
from sporeling.backends.cpu.ir import Index, Pointer, Val
from sporeling.backends.cpu.kernel import Kernel
from sporeling.backends.cpu.loops import unravel
from sporeling.backends.cpu.lowering import Lowering
from sporeling.backends.cpu.products import winograd_tiles
from sporeling.backends.cpu.products.blocks import finish, panel_kinds
from sporeling.backends.cpu.products.layers import Layer, as_image
from sporeling.backends.cpu.products.panels import in_panels
from sporeling.backends.cpu.products.pixels import Limits, Span, cut_for_tasks, locate_task, task_count
from sporeling.backends.cpu.products.tiles import Runs, Tile, Upcoming, multiply_rows, tile_for
from sporeling.backends.cpu.products.winograd_costs import tile_counts
from sporeling.backends.cpu.products.winograd_tiles import Algorithm
from sporeling.backends.cpu.target import CACHE_LINE, Target
from sporeling.backends.lowering.result import Result
from sporeling.backends.lowering.views import View
from sporeling.graph import Array
from sporeling.graph.dims import product
from sporeling.graph.types import INT64

_FEWEST_TILES, _FEWEST_TILES_OF_LARGE_WEIGHTS, _MOST_TILES = 18, 28, 96
_FEWEST_CHUNKS = 2
_PAD = CACHE_LINE // 4  # a cache line, so that the points fall into different sets


@dataclass(frozen=True)
class _Plan:
    layer: Layer
    algorithm: Algorithm
    tile: Tile
    most_tiles: int  # that are transformed at a time
    together: int  # panels that are finished at a time

    @staticmethod
    def of(target: Target, layer: Layer, algorithm: Algorithm) -> _Plan:
        tile, tile_bytes = tile_for(target, layer.outputs), 4 * algorithm.points * layer.inputs
        # Weights that do not stay in the cache should serve more tiles each time they are read, and inputs more panels.
        fewest = _FEWEST_TILES if tile_bytes * layer.outputs <= target.l2_bytes * 2 else _FEWEST_TILES_OF_LARGE_WEIGHTS
        most_tiles = min(max(target.l2_bytes // 2 // tile_bytes, fewest + tile.rows - 1), _MOST_TILES)
        panels, columns = -(-layer.outputs // tile.width), 32 if most_tiles * tile_bytes <= target.l2_bytes else 64
        most = max(min(columns // tile.width, panels // _FEWEST_CHUNKS), 1)
        together = next(count for count in range(most, 0, -1) if panels % count == 0)
        return _Plan(layer, algorithm, tile, most_tiles // tile.rows * tile.rows, together)

    @property
    def chunk_width(self) -> int:
        return self.together * self.tile.width

    @property
    def chunks(self) -> int:
        return -(-self.layer.outputs // self.chunk_width)

    def pack(self, weights: Array) -> Array:
        """`[chunk, point, panel, inputs, width]`"""
        panels = in_panels(weights.reshape(len(weights), -1).T, self.tile.width)
        chunks = panels.reshape(self.chunks, self.together, self.layer.taps, -1).swapaxes(1, 2)
        return np.stack([self.algorithm.transformed(chunk) for chunk in chunks])


def write_winograd(lowering: Lowering, layer: Layer, algorithm: Algorithm, result: Result) -> None:
    plan, (x, weights) = _Plan.of(lowering.target, layer, algorithm), layer.node.inputs
    data = weights.data
    assert data is not None
    packed = lowering.constant((weights, algorithm, plan.tile, plan.together), lambda: plan.pack(data))
    source, original = as_image(lowering.dense_rows(x)), lowering.view(weights)
    grid = [layer.shape[0], *tile_counts(layer, algorithm, *layer.shape[1:3])]
    with lowering.kernel("winograd", layer.cycles // 2) as k:
        work = _Work(k, plan, source, Writer(k, result), k.dims(grid))
        tiles = (k.dim(product(grid)), Limits(plan.most_tiles // 2 + 1, plan.most_tiles))
        # Threads that share tiles transform them twice, so there are no more tasks than it takes.
        cuts = cut_for_tasks(k, 1, k.workers, [tiles, (plan.chunks, Limits(1))])
        with k.tasks(task_count([], cuts)) as task:
            _, (span, chunks) = locate_task(k, task, [], cuts)
            work.transform(span)
            with k.loop(chunks.start, chunks.stop) as chunk:
                work.multiply(span.length, k.pointer(packed), chunk)
                work.finish(span.length, k.pointer(original), chunk)


class _Work:
    """A thread's scratch memory, and the three stages that pass tiles through it."""

    def __init__(self, k: Kernel, plan: _Plan, source: View, writer: Writer, grid: list[Index]) -> None:
        self._k, self._plan, self._source, self._writer, self._grid = k, plan, source, writer, grid
        algorithm, lanes = plan.algorithm, k.target.lanes
        self._pitch = -(-plan.layer.inputs // lanes) * lanes
        self._pitch += _PAD * (self._pitch % 256 == 0)
        self._input_stride = (plan.most_tiles * self._pitch | _PAD) + 2 * _PAD
        self._product_stride = (plan.most_tiles * plan.chunk_width | _PAD) + 2 * _PAD
        self._inputs = k.scratch(algorithm.points * self._input_stride)
        self._products = k.scratch(algorithm.points * self._product_stride)
        self._pixels = k.scratch(algorithm.outputs * plan.chunk_width)
        self._places, self._rows = k.scratch(3 * plan.most_tiles, INT64), k.scratch(plan.most_tiles, INT64)
        self._table, self._zeros = k.scratch(algorithm.points, INT64), k.scratch(self._pitch)
        with k.loop(0, self._pitch, lanes) as channel:
            self._zeros.store(k.constant(0, lanes=lanes), channel)
        with k.loop(plan.most_tiles) as row:
            self._rows.store_pointer(self._inputs + row * self._pitch, row)

    def transform(self, tiles: Span) -> None:
        k, layer, algorithm = self._k, self._plan.layer, self._plan.algorithm
        rest = layer.inputs % k.target.lanes
        name = k.module.shared("winograd_inputs", winograd_tiles.write_inputs, algorithm, rest)
        ahead = k.dim(self._source.strides[2] * algorithm.across.outputs * algorithm.across.stride)
        with k.loop(tiles.length) as row:
            image, *indices = unravel(k.index(tiles.start + row), self._grid)
            axes = zip(indices, layer.windows, (algorithm.down, algorithm.across))
            corner = [at // w.dilation * (each.outputs * w.dilation) + at % w.dilation for at, w, each in axes]
            for field, coordinate in enumerate((image, *corner)):
                self._places.store(k.index(coordinate), 3 * row + field)
            self._locate(image, *corner)
            k.call(name, self._table, layer.inputs - rest, self._inputs + row * self._pitch, self._input_stride, ahead)

    def _locate(self, image: Index, y: Index, x: Index) -> None:
        k, source, windows = self._k, self._source, self._plan.layer.windows
        dilations = tuple(window.dilation for window in windows)
        name = k.module.shared("winograd_locate", winograd_tiles.write_locate, self._plan.algorithm, dilations)
        axes = zip((y, x), windows, k.dims(source.shape[1:3]), k.dims(source.strides[1:3]))
        bounds = [item for at, w, length, step in axes for item in (at * w.stride - k.dim(w.before), length, step)]
        k.call(name, self._table, k.pointer(source) + k.offset_at(source, [image]), self._zeros, *bounds)

    def multiply(self, count: Index, weights: Pointer, chunk: Index) -> None:
        k, plan = self._k, self._plan
        points, size = plan.algorithm.points, plan.layer.inputs * plan.tile.width
        step = Upcoming.spread(k, plan.tile, count, weights).step
        with k.loop(points) as point, k.loop(plan.together) as index:
            panel = weights + ((chunk * points + point) * plan.together + index) * size
            runs = Runs(plan.layer.inputs, point * self._input_stride)
            out = (self._products + (point * self._product_stride + index * plan.tile.width), plan.chunk_width)
            for tile, _ in panel_kinds(k, plan.tile, plan.layer.outputs, chunk * plan.together + index):
                multiply_rows(k, tile, (self._rows, count), runs, panel, out, Upcoming(panel + size, step))

    def finish(self, count: Index, original: Pointer, chunk: Index) -> None:
        k, plan, layer, algorithm = self._k, self._plan, self._plan.layer, self._plan.algorithm
        width = plan.chunk_width
        outputs = k.module.shared("winograd_outputs", winograd_tiles.write_outputs, algorithm, width)
        direct = k.module.shared("winograd_direct", winograd_tiles.write_direct, algorithm, width)
        first = chunk * width
        used = k.minimum(layer.outputs - first, width)
        with k.loop(count) as row:
            image, *corner = (self._places.load(3 * row + field) for field in range(3))
            products = self._products + row * width
            with k.when(k.call_for(k.index(0), outputs, products, self._product_stride, used, self._pixels).ne(0)):
                self._locate(image, *corner)
                weights = original + first * (layer.taps * layer.inputs)
                k.call(direct, self._table, layer.inputs, weights, used, self._pixels)
            for _, columns in panel_kinds(k, Tile(1, 1, k.target.lanes, width), layer.outputs, chunk):
                self._store(image, corner, first, columns)

    def _store(self, image: Index, corner: list[Val], first: Index, columns: Index) -> None:
        """The pixels of a tile that lie inside the result."""
        k, layer, algorithm = self._k, self._plan.layer, self._plan.algorithm
        axes = zip(corner, layer.windows, (algorithm.down, algorithm.across), k.dims(layer.shape[1:3]))
        lines, pixels = (
            k.minimum(k.ceil_div(k.maximum(end - at, 0), w.dilation), each.outputs) for at, w, each, end in axes
        )
        with k.loop(lines) as y, k.loop(pixels) as x:
            place = [at + index * window.dilation for at, index, window in zip(corner, (y, x), layer.windows)]
            sums = self._pixels + (y * algorithm.across.outputs + x) * self._plan.chunk_width
            finish(k, self._writer.row_at([image, *place]), first, sums, columns)
