"""A convolution as a matrix product whose rows are read straight from the image, or from a padded copy of a patch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from sporeling.backends.cpu.ir import Function, Index, Pointer, Val
from sporeling.backends.cpu.kernel import Kernel
from sporeling.backends.cpu.lowering import Lowering
from sporeling.backends.cpu.products.arithmetic import for_integers
from sporeling.backends.cpu.products.blocks import Block, Depth
from sporeling.backends.cpu.products.deep import multiply_deep
from sporeling.backends.cpu.products.layers import Layer, as_image
from sporeling.backends.cpu.products.panels import Matrices, Panels
from sporeling.backends.cpu.products.pixels import Sink, Source, Span
from sporeling.backends.cpu.products.shallow import multiply_shallow
from sporeling.backends.cpu.products.tiles import Tile
from sporeling.backends.cpu.products.weights import Weights
from sporeling.backends.cpu.target import Target
from sporeling.backends.lowering.result import Result
from sporeling.backends.lowering.views import View
from sporeling.graph import Dim, DType
from sporeling.graph.dims import at_least, bounds
from sporeling.ops.windows import Window

_MOST_PLANES = 4  # an image of so few channels is read as it lies, channels first
_LONGEST_STEP = 8  # bytes


def weights_of(target: Target, layer: Layer, x: View | None) -> Weights:
    """With their depth in the order in which the input is read."""
    (down, across), inputs, outputs = layer.windows, layer.inputs // layer.groups, layer.outputs // layer.groups
    order = (0, 4, 2, 3, 1) if x and _is_planar(layer, x) else (0, 2, 3, 4, 1)
    split, batch = (layer.groups, outputs, down.size, across.size, inputs), (layer.groups,) * (layer.groups > 1)
    matrices = Matrices(layer.node.inputs[1], split, order, batch, layer.taps * inputs, outputs)
    return Weights(layer.node, matrices, for_integers(target) if layer.is_integer else None)


def inline_tile(
    target: Target, layer: Layer, x: View | None, weights: Weights, line: Dim, result: Result
) -> Tile | None:
    across = layer.windows[1]
    length = across.size if x and _is_planar(layer, x) else layer.inputs * (across.size if across.dilation == 1 else 1)
    runs = layer.taps * layer.inputs // length
    return weights.inline_tile(target, runs, line, result) if layer.groups == 1 else None


def input_of(lowering: Lowering, layer: Layer) -> View:
    """In a layout that `Dense` can read."""
    x = lowering.view(layer.node.inputs[0])
    if _is_planar(layer, as_image(x)):
        return as_image(x)
    is_packed = x.has_dense_rows and (x.strides[-2] == layer.inputs or x.shape[-2] == 1)
    return as_image(lowering.dense_rows(x) if is_packed or not _is_copied(layer) else lowering.contiguous(x))


def _is_copied(layer: Layer) -> bool:
    """Tiles of integers read past the end of a run, and need to know where their taps lie."""
    if layer.is_integer and (layer.taps > 1 or layer.inputs // layer.groups % _LONGEST_STEP):
        return True
    return not all(at_least(0, pad) for window in layer.windows for pad in (window.before, window.after))


def _is_planar(layer: Layer, x: View) -> bool:
    is_few = layer.inputs <= _MOST_PLANES and layer.groups == 1 and not layer.is_integer
    return is_few and not x.has_dense_rows and x.strides[-2] == 1 and layer.windows[1].dilation == 1


@dataclass(frozen=True)
class Dense:
    """Computes rectangles of up to `most` lines and pixels."""

    layer: Layer
    x: View | None  # None where the layer before it supplies the pixels
    most: tuple[int, int]
    strides: tuple[Dim, Dim, Dim]  # of what the tiles read
    depth: Depth
    panels: Panels
    is_shallow: bool
    zero: View | None  # what integers are padded with

    @staticmethod
    def plan(
        lowering: Lowering,
        layer: Layer,
        x: View | None,
        most: tuple[int, int],
        weights: Weights,
        tile: Tile,
        *,
        is_shallow: bool,
    ) -> Dense:
        (down, across), inputs = layer.windows, layer.inputs // layer.groups
        is_planar = x is not None and _is_planar(layer, x)
        strides: tuple[Dim, Dim, Dim] = (0, 0, 1) if x is None else (x.strides[1], x.strides[2], x.strides[3])
        if x and _is_copied(layer):
            height, width = map(_reach, layer.windows, most)
            strides = (width, 1, height * width) if is_planar else (width * layer.inputs, layer.inputs, 1)
        axes = [
            (down.size, strides[0] * down.dilation),
            (across.size, strides[1] * across.dilation),
            (inputs, strides[2]),
        ]
        depth = _merged([axes[2], *axes[:2]] if is_planar else axes)
        panels = weights.pack(lowering, tile, depth)
        zero = lowering.view(layer.node.inputs[2]) if layer.is_integer else None
        return Dense(layer, x, most, strides, depth, panels, is_shallow, zero)

    def source(self, k: Kernel, image: Sequence[Index], ys: Span, xs: Span, is_new: Val | bool = True) -> Source:
        """The input of a rectangle. Unless `is_new`, the copy from the last time still serves."""
        assert self.x is not None
        if not _is_copied(self.layer):
            return Source.of(k, self.x, image)
        (down, across), (height, width) = self.layer.windows, map(_reach, self.layer.windows, self.most)
        patch = k.scratch(height * width * self.layer.inputs + k.target.vector_bytes, self.x.dtype)
        lines, pixels = ys.seen_by(k, down), xs.seen_by(k, across)
        with k.when(is_new):
            self._copy(k, image, lines, pixels, patch)
        line_pitch, pitch = k.dims(self.strides[:2])
        return Source(lambda y: patch + ((y - lines.start) * line_pitch - pixels.start * pitch), pitch)

    def _copy(self, k: Kernel, image: Sequence[Index], lines: Span, pixels: Span, patch: Pointer) -> None:
        assert self.x is not None
        x, (line_pitch, pitch, plane_pitch) = self.x, k.dims(self.strides)
        inside, source = pixels.within(k, k.dim(x.shape[2])), Source.of(k, x, image)
        lead = k.clamp(0 - pixels.start, 0, pixels.length)
        copy_line = k.module.shared("copy_line", _write_copy_line, x.dtype)
        fill = k.pointer(self.zero).load() if self.zero else k.constant(0)
        planes = self.layer.inputs if _is_planar(self.layer, x) else 1
        with k.loop(planes) as plane, k.loop(lines.start, lines.stop) as y:
            count = k.select((y >= 0) & (y < k.dim(x.shape[1])), inside.length, 0)
            start = source.line(y) + (inside.start * pitch + plane * k.dim(x.strides[3]))
            into = patch + (plane * plane_pitch + (y - lines.start) * line_pitch)
            k.call(copy_line, into, start, lead * pitch, count * pitch, pixels.length * pitch, fill)

    def compute(
        self, k: Kernel, source: Source, sink: Sink, ys: Span, xs: Span, group: Index = 0, chosen: Span | None = None
    ) -> None:
        (down, across), panels = self.layer.windows, self.panels
        shift = group * (self.layer.inputs // self.layer.groups) - k.dim(across.before) * source.pitch
        block = Block(
            lambda y: source.line(y * down.stride - k.dim(down.before)) + shift,
            source.pitch * across.stride,
            self.depth,
            ys,
            xs,
            sink,
            panels,
            panels.first_of(k, group),
            chosen or Span(0, k.dim(panels.count)),
            group * k.dim(panels.columns),
            group,
            self.x is not None and self.x.outgrows(k.target.l2_bytes),
        )
        if not self.is_shallow:
            return multiply_deep(k, block, self.most[0] * self.most[1])
        multiply_shallow(k, block, xs.length >= panels.tile.rows)


def _reach(window: Window, positions: int) -> int:
    return (positions - 1) * window.stride + window.span


def _merged(axes: Sequence[tuple[int, Dim]]) -> Depth:
    taps = [(count, stride) for count, stride in axes if count != 1]
    length = 1
    while taps and taps[-1][1] == length:
        length *= taps.pop()[0]
    return Depth(tuple(taps), length)


def most_of(length: Dim, limit: int) -> int:
    return max(min(bounds(length)[1], limit), 1)


def _write_copy_line(f: Function, dtype: DType) -> None:
    """`lead` times the fill, `count` elements, and the fill up to `total`. Writes up to a vector too far."""
    into, source = f.pointer_parameter(dtype), f.pointer_parameter(dtype)
    lead, count, total = f.parameter(), f.parameter(), f.parameter()
    lanes = f.target.vector_bytes // dtype.itemsize
    fill = f.parameter(dtype).splat(lanes)
    with f.loop(0, lead, lanes) as offset:
        into.store(fill, offset)
    for is_long in f.either(count >= lanes):
        step = lanes if is_long else 1
        with f.loop(0, count, step) as first:
            offset = f.minimum(first, count - step)  # the last vector steps back
            into.store(source.load(offset, step), lead + offset)
    with f.loop(lead + count, total, lanes) as offset:
        into.store(fill, offset)
