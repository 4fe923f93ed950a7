"""Weights that stay in half precision or as small integers, and become float32 only as they are used."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sporeling.backends.cpu.ir import Index, Pointer, Val, is_narrow
from sporeling.backends.cpu.kernel import Kernel
from sporeling.backends.cpu.lowering import Lowering
from sporeling.backends.cpu.numerics.narrow_floats import widened
from sporeling.backends.cpu.products.panels import Matrices, Panels, in_panels, pack
from sporeling.backends.cpu.products.tiles import Tile
from sporeling.backends.lowering.views import View
from sporeling.graph import Array, Node
from sporeling.graph.types import FLOAT16, FLOAT32, INT32
from sporeling.ops.low_precision import LEVELS

_UPPER_HALF = np.dtype(np.uint16)  # of a float32: a bfloat16, without the slow import of `ml_dtypes`
_ELEMENTS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class CompactPanels(Panels):
    """Integers stand for `(level - zero) * scale`. Two of four bits share a byte, and follow each other in depth."""

    per_element: int = 1
    scaling: View | None = None  # [panel, block, the zeros and the scales, width]
    block: int = 0  # steps along the depth that share them

    def levels(self, elements: Pointer, column: Index) -> list[Val]:
        """A vector for each step that the elements hold."""
        stored = elements.load(column, self.tile.lanes)
        if is_narrow(stored.dtype):
            return [widened(stored)]
        words = stored.to(INT32)
        if stored.dtype == _UPPER_HALF:
            return [(words << 16).bits_as(FLOAT32)]
        return [part.to(FLOAT32) for part in ((words & 15, words >> 4) if self.per_element == 2 else (words,))]

    def zero_and_scale(self, k: Kernel, panel: Index, block: Index, column: Index) -> tuple[Val, Val]:
        assert self.scaling is not None
        start = k.pointer(self.scaling) + (k.offset_at(self.scaling, [panel, block]) + column)
        return start.load(0, self.tile.lanes), start.load(self.tile.width, self.tile.lanes)

    def widen(self, k: Kernel, panel: Index, first: Index, steps: Index, into: Pointer) -> None:
        """Write some steps of a panel as float32."""
        width, columns = self.tile.width, range(0, self.tile.width, self.tile.lanes)
        start, stop = k.pointer(self.view) + panel * k.dim(self.size), first + steps
        length = self.block or k.dim(self.depth)
        with k.loop(first // length, k.ceil_div(stop, length)) as block:
            scaling = {column: self.zero_and_scale(k, panel, block, column) for column in columns if self.scaling}
            begin, end = k.maximum(block * length, first), k.minimum((block + 1) * length, stop)
            with k.loop(begin, end, self.per_element) as step:
                for column in columns:
                    for index, weight in enumerate(self.levels(start + step // self.per_element * width, column)):
                        if scaling:
                            weight = (weight - scaling[column][0]) * scaling[column][1]
                        into.store(weight, (step - first + index) * width + column)


def pack_if_halves(lowering: Lowering, matrices: Matrices, tile: Tile) -> CompactPanels | None:
    """A float32 matrix in 16 bits, if that changes no weight: many were trained or published in half precision."""
    is_bfloat16, is_float16 = lowering.finding((matrices, "halves"), lambda: _fits(matrices))
    if is_bfloat16:
        key = matrices, tile.width, _UPPER_HALF
        view = lowering.constant(key, lambda: in_panels(_upper_halves(matrices), tile.width))
        return CompactPanels(view, tile, matrices.columns)
    if is_float16 and lowering.target.converts_float16:
        return CompactPanels(pack(lowering, matrices, tile, FLOAT16).view, tile, matrices.columns)
    return None


def _fits(matrices: Matrices) -> tuple[bool, bool]:
    """Into bfloat16, and else into float16. Most matrices are turned down at their first part."""
    weights = matrices.value.constant().ravel("K")
    parts = np.array_split(weights, weights.size // _ELEMENTS_AT_ONCE + 1)
    if not any((part.view(np.uint32) & 0xFFFF).any() for part in parts):
        return True, False
    with np.errstate(all="ignore"):
        return False, all(np.array_equal(part.astype(FLOAT16), part) for part in parts)


def _upper_halves(matrices: Matrices) -> Array:
    return (matrices.array().view(np.uint32) >> 16).astype(_UPPER_HALF)


def pack_compact(lowering: Lowering, node: Node, block: int, tile: Tile) -> CompactPanels:
    weights, *scaling = (value.constant() for value in node.inputs[1:])
    key, (depth, columns) = (node.inputs[1:], block, tile.width), weights.shape
    if not scaling:
        return CompactPanels(lowering.constant(key, lambda: in_panels(weights, tile.width)), tile, columns)
    bits, is_signed = LEVELS[weights.dtype.name]
    block = min(block, depth)
    in_nibbles = bits == 4 and depth % 2 == block % 2 == 0
    # Centred levels lose the least when the zeros are taken off a whole sum.
    shift = 8 * is_signed if in_nibbles else -(1 << bits - 1) * (not is_signed)

    def levels() -> Array:
        panels = in_panels((weights.astype(np.int16) + shift).astype(np.int8), tile.width)
        return (panels[:, ::2] | panels[:, 1::2] << 4).view(np.uint8) if in_nibbles else panels

    def zeros_and_scales() -> Array:
        return np.stack([in_panels(each, tile.width) for each in (scaling[1] + np.float32(shift), scaling[0])], 2)

    views = lowering.constant(key, levels), lowering.constant((key, "scaling"), zeros_and_scales)
    return CompactPanels(views[0], tile, columns, 1 + in_nibbles, views[1], block)
