"""Instance and group norms of large images with their channels last, in two passes in the order of memory."""

from __future__ import annotations

from dataclasses import dataclass, replace

from sporeling.backends.cpu.ir import Count, Index, Pointer, Val
from sporeling.backends.cpu.kernel import Kernel
from sporeling.backends.cpu.loops import fitting_lanes, positions
from sporeling.backends.cpu.lowering import Lowering
from sporeling.backends.cpu.numerics.vector_math import VectorMath
from sporeling.backends.cpu.target import CACHE_LINE, Target
from sporeling.backends.lowering.axes import Axes, is_within
from sporeling.backends.lowering.result import Result
from sporeling.backends.lowering.views import View
from sporeling.graph import Node, Value
from sporeling.graph.dims import ceil_div, estimate, product
from sporeling.graph.types import FLOAT32, FLOAT64
from sporeling.ops.elementwise import Map
from sporeling.ops.reduction import Normalize

_PIECE = 64  # pixels, which stay in the cache to be read twice, and are few enough for sums in float32
_CHAINS = 4  # vectors in flight, which hide the latency of an addition


@dataclass(frozen=True)
class ImageNorm:
    op: Normalize
    x: View
    pixel_axes: tuple[int, ...]
    images: View  # [image, pixel, channel]
    group_size: int

    @staticmethod
    def of(target: Target, op: Normalize, x: View) -> ImageNorm | None:
        """If the axes are those of images, pixels, groups and their channels; the first and last may be missing."""
        if not op.center or x.dtype != FLOAT32:
            return None
        axes = range(len(x.shape))
        runs = list(Axes.merging([x], axes, [axis in op.axes for axis in axes]).groups)
        members = runs.pop() if set(runs[-1]) <= set(op.axes) else ()
        if [run[0] in op.axes for run in runs] not in ([True, False], [False, True, False]):
            return None
        batch, pixels, groups = [(), *runs][-3:]
        if Axes.merging([x], (*groups, *members)).groups[1:]:
            return None
        images = Axes((batch, pixels, (*groups, *members)))(x)
        _, count, channels = images.shape
        if not isinstance(channels, int) or images.strides[2] != 1 or channels < target.lanes:
            return None
        # Going line by line is quick for single channels, which fill vectors, until the image leaves the caches.
        small = target.l2_bytes // 2 if members else 8 * target.l2_bytes
        if is_within(count, max(small // (4 * channels), _PIECE)):
            return None
        return ImageNorm(op, x, pixels, images, estimate(product(x.shape[axis] for axis in members)))

    def write(self, lowering: Lowering, result: Result) -> None:
        assert result.anchor is not None
        x, mean, scale, centered = (Value(self.x.type) for _ in range(4))
        views = self._means_and_scales(lowering, *self._moments(lowering))
        shape = tuple(1 if axis in self.pixel_axes else length for axis, length in enumerate(self.x.shape))
        means, scales = (lowering.reshaped(view, shape).broadcast(self.x.shape) for view in views)
        nodes = Node(Map("sub"), (x, mean), (centered,), ""), Node(Map("mul"), (centered, scale), (result.anchor,), "")
        operands = {x: self.x, mean: means, scale: scales, **result.operands}
        lowering.map(replace(result, anchor=None, nodes=(*nodes, *result.nodes), operands=operands))

    def _moments(self, lowering: Lowering) -> list[View]:
        """The sums of the elements and of their squares, `[image, piece, channel]`."""
        images, (count, pixels, channels) = self.images, self.images.shape
        pieces = (count, ceil_div(pixels, _PIECE))
        moments = [lowering.temporary(FLOAT64, (*pieces, channels)) for _ in range(2)]
        lanes = min(_CHAINS * lowering.target.lanes, fitting_lanes(estimate(channels)))
        with positions(lowering, "moments", pieces, images.size // 4 + 1) as (k, (image, piece)):
            start = k.pointer(images) + k.offset_at(images, [image, piece * _PIECE])
            length, pitch = k.minimum(k.dim(pixels) - piece * _PIECE, _PIECE), k.dim(images.strides[1])
            for channel, used in k.vectors(k.dim(channels), lanes):
                ahead = start + (pitch + channel) * _PIECE
                for view, total in zip(moments, _sums(k, start + channel, length, pitch, (lanes, used), ahead)):
                    k.pointer(view).store(total, k.offset_at(view, [image, piece]) + channel, used)
        return moments

    def _means_and_scales(self, lowering: Lowering, sums: View, squares: View) -> list[View]:
        """`[image, channel]`"""
        (count, pieces, channels), size = sums.shape, self.group_size
        results = [lowering.temporary(FLOAT32, (count, channels)) for _ in range(2)]
        with positions(lowering, "statistics", (count, channels // size), 4 * sums.size) as (k, (image, group)):
            totals = [k.variable(k.constant(0, FLOAT64)) for _ in range(2)]
            with k.loop(k.dim(pieces)) as piece, k.loop(group * size, (group + 1) * size) as channel:
                for total, view in zip(totals, (sums, squares)):
                    total.value += k.pointer(view).load(k.offset_at(view, [image, piece, channel]))
            mean, square = (total.value / k.size(self.images.shape[1] * size).to(FLOAT64) for total in totals)
            scale = 1 / VectorMath(k).sqrt(k.maximum(0.0, square - mean * mean) + self.op.epsilon)
            with k.loop(group * size, (group + 1) * size) as channel:
                for view, value in zip(results, (mean, scale)):
                    k.pointer(view).store(value.to(FLOAT32), k.offset_at(view, [image, channel]))
        return results


def _sums(
    k: Kernel, start: Pointer, length: Index, pitch: Index, width: tuple[int, Count], ahead: Pointer
) -> list[Val]:
    """Of a vector of channels and of its squares. They are summed as distances, so a large offset costs no digits."""
    pivot, lanes = start.load(0, *width), width[0]
    rough = k.variable(k.constant(0, lanes=lanes))
    with k.loop(length) as pixel:
        rough.value += start.load(pixel * pitch, *width) - pivot
        for offset in range(0, lanes, CACHE_LINE // FLOAT32.itemsize):
            ahead.prefetch(pixel * lanes + offset, level=2)
    count = k.index(length).to(FLOAT32)
    center = k.fma(rough.value, 1 / count, pivot)
    distances, squares = (k.variable(k.constant(0, lanes=lanes)) for _ in range(2))
    with k.loop(length) as pixel:
        distance = start.load(pixel * pitch, *width) - center
        distances.value += distance
        squares.value += distance * distance
    center, count, first, second = (x.to(FLOAT64) for x in (center, count, distances.value, squares.value))
    total = center * count + first
    return [total, center * (total + first) + second]
