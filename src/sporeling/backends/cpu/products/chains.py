"""Runs layers depth first: each passes a few lines at a time to the next, through a ring that stays in the cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from sporeling.backends.cpu.epilogue import Writer
from sporeling.backends.cpu.ir import Index, Pointer
from sporeling.backends.cpu.kernel import Kernel
from sporeling.backends.cpu.lowering import Lowering
from sporeling.backends.cpu.products.dense import Dense, inline_tile, most_of, weights_of
from sporeling.backends.cpu.products.layers import Layer
from sporeling.backends.cpu.products.pixels import (
    Limits,
    Sink,
    Source,
    Span,
    cut_for_tasks,
    locate_task,
    task_count,
    typical_side,
)
from sporeling.backends.cpu.products.sliding import WIDEST_BLOCK, Sliding
from sporeling.backends.cpu.target import CACHE_LINE, Target
from sporeling.backends.lowering.result import Result
from sporeling.backends.lowering.views import View
from sporeling.graph import Value
from sporeling.graph.dims import bounds, estimate

_WIDEST_STRIP, _NARROWEST_STRIP = 256, 2 * WIDEST_BLOCK
_PIXELS_PER_STEP = 48  # enough rows for a product to make good use of its weights
_LINES_PER_HALO_LINE = 4


@dataclass(frozen=True)
class Geometry:
    """The most lines and pixels that each layer computes in one step; a ring holds as many."""

    sizes: tuple[tuple[int, int], ...]

    @staticmethod
    def of(layers: Sequence[Layer], strip: int) -> Geometry:
        _, height, width, _ = layers[-1].shape
        pixels = most_of(width, strip)
        sizes = [(most_of(height, -(-_PIXELS_PER_STEP // min(pixels, typical_side(width)))), pixels)]
        for layer in layers[:0:-1]:
            lines, pixels = (
                most_of(length, (count - 1) * window.stride + max(window.span, window.stride))
                for count, window, length in zip(sizes[0], layer.windows, layer.input_shape[1:])
            )
            sizes.insert(0, (lines, pixels))
        return Geometry(tuple(sizes))

    @staticmethod
    def fitting(target: Target, layers: Sequence[Layer]) -> Geometry | None:
        """With the widest strips whose rings and weights share the L2 cache."""
        room = max(target.l2_bytes * 5 // 8 - sum(layer.weight_bytes for layer in layers), target.l2_bytes // 4)
        for strip in range(_WIDEST_STRIP, _NARROWEST_STRIP - 1, -WIDEST_BLOCK):
            geometry = Geometry.of(layers, strip)
            rings = zip(geometry.sizes, (reader.node.inputs[0] for reader in layers[1:]))
            if sum(lines * pixels * _pitch(x) * x.dtype.itemsize for (lines, pixels), x in rings) <= room:
                return geometry
        return None


def _pitch(image: Value) -> int:
    """Pixels that lie a large power of two apart would compete for a few sets of the cache."""
    channels, line = estimate(image.shape[-1]), CACHE_LINE // image.dtype.itemsize
    return channels + line if channels % (8 * line) == 0 else channels


def write_chain(lowering: Lowering, x: View, layers: Sequence[Layer], results: Sequence[Result]) -> None:
    """Only the first layer may be dense with a window. Only the last result is stored."""
    geometry = Geometry.fitting(lowering.target, layers)
    assert geometry is not None
    stages = [
        Sliding.plan(lowering, layer, _fewest_pixels(layers[place:]))
        if layer.is_sliding
        else _plan_dense(lowering, layer, None if place else x, most, result)
        for place, (layer, most, result) in enumerate(zip(layers, geometry.sizes, results))
    ]
    images, height, width, _ = layers[-1].shape
    step, strip = geometry.sizes[-1]
    with lowering.kernel("chain" if layers[1:] else "sliding", sum(layer.cycles for layer in layers)) as k:
        writers = [Writer(k, result, stores=result is results[-1]) for result in results]
        rings = [_Ring(k, result.final, size) for result, size in zip(results[:-1], geometry.sizes)]
        # Lines and pixels that two tasks need are computed by both, so a chain has few tasks.
        halo = sum(max(layer.windows[0].span - layer.windows[0].stride, 0) for layer in layers[1:])
        wanted = k.workers if halo else k.wanted_tasks
        across = Limits(_NARROWEST_STRIP, strip, WIDEST_BLOCK if strip % WIDEST_BLOCK == 0 and strip != width else 1)
        axes = [(k.dim(height), Limits(max(halo * _LINES_PER_HALO_LINE, 1))), (k.dim(width), across)]
        cuts = cut_for_tasks(k, k.dim(images), wanted, axes)
        with k.tasks(task_count([k.dim(images)], cuts)) as task:
            image, (ys, xs) = locate_task(k, task, [k.dim(images)], cuts)
            strips = _needed(k, layers, 1, xs)
            places = [ring.holding(span) for ring, span in zip(rings, strips)]
            sinks = [Sink(writer, image, place) for writer, place in zip(writers, [*places, None])]
            done = [k.variable(k.index(span.start)) for span in _needed(k, layers, 0, ys)]
            with k.loop(ys.start, ys.stop, step) as y:
                wanted_lines = _needed(k, layers, 0, Span(y, k.minimum(y + step, ys.stop)))
                for place, stage in enumerate(stages):
                    lines = Span(k.maximum(done[place].value, wanted_lines[place].start), wanted_lines[place].stop)
                    with k.when((lines.length > 0) & (strips[place].length > 0)):
                        source = places[place - 1] if place else _first_source(k, stage, x, image, lines, strips[0])
                        stage.compute(k, source, sinks[place], lines, strips[place])
                        done[place].value = k.index(lines.stop)


def _fewest_pixels(layers: Sequence[Layer]) -> int:
    """In a strip of the first one. No cut leaves the last one less than half of the narrowest strip."""
    fewest = min(bounds(layers[-1].shape[2])[0], _NARROWEST_STRIP // 2)
    for layer in layers[:0:-1]:
        window = layer.windows[1]
        pad = max(bounds(window.before)[1], bounds(window.after)[1], 0)
        fewest = min((fewest - 1) * window.stride + window.span - pad, bounds(layer.input_shape[2])[0]) * (fewest > 0)
    return fewest


def _plan_dense(lowering: Lowering, layer: Layer, x: View | None, most: tuple[int, int], result: Result) -> Dense:
    target, line = lowering.target, min(most[1], typical_side(layer.shape[2]))
    weights = weights_of(target, layer, x)
    is_light = layer.weight_bytes <= target.l2_bytes // 8  # the rings leave it no more of the cache
    inline = inline_tile(target, layer, x, weights, line, result) if is_light else None
    tile = inline or weights.tile(target, most[0] * line)
    return Dense.plan(lowering, layer, x, most, weights, tile, is_shallow=inline is not None)


def _first_source(k: Kernel, stage: Dense | Sliding, x: View, image: Sequence[Index], ys: Span, xs: Span) -> Source:
    return stage.source(k, image, ys, xs) if isinstance(stage, Dense) else Source.of(k, x, image)


def _needed(k: Kernel, layers: Sequence[Layer], axis: int, last: Span) -> list[Span]:
    """What each layer must compute along an axis, for this span of the last one."""
    spans = [last]
    for layer in layers[:0:-1]:
        seen = spans[0].seen_by(k, layer.windows[axis]).within(k, k.dim(layer.input_shape[1 + axis]))
        spans.insert(0, spans[0] if layer.is_pointwise else seen)
    return spans


class _Ring:
    """The latest lines of a strip of an image."""

    def __init__(self, k: Kernel, image: Value, size: tuple[int, int]) -> None:
        (self._lines, self._pixels), self._pitch = size, _pitch(image)
        self._memory = k.scratch(self._lines * self._pixels * self._pitch + CACHE_LINE, image.dtype)

    def holding(self, strip: Span) -> Source:
        def line(y: Index) -> Pointer:
            return self._memory + (y % self._lines * self._pixels - strip.start) * self._pitch

        return Source(line, self._pitch)
