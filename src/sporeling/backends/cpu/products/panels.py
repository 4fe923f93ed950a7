"""Packs the right matrix of a product into the order in which tiles read it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sporeling.backends.cpu.ir import Index, Pointer
from sporeling.backends.cpu.kernel import Kernel
from sporeling.backends.cpu.lowering import Lowering
from sporeling.backends.cpu.products.tiles import Tile
from sporeling.backends.lowering.views import View
from sporeling.graph import Array, Dim, DType, Shape, Value
from sporeling.graph.dims import ceil_div, product
from sporeling.graph.types import FLOAT32
from sporeling.ops.shapes import numbers


@dataclass(frozen=True)
class Matrices:
    """`value`, with its axes in this `order` and then reshaped, is `[*batch, depth, columns]`."""

    value: Value
    split: Shape  # the shape that `order` applies to
    order: tuple[int, ...]
    batch: Shape
    depth: Dim
    columns: Dim

    @staticmethod
    def of(value: Value) -> Matrices:
        return Matrices(value, value.shape, tuple(range(value.rank)), value.shape[:-2], *value.shape[-2:])

    def array(self) -> Array:
        ordered = self.value.constant().reshape(numbers(self.split)).transpose(self.order)
        return ordered.reshape(numbers((*self.batch, self.depth, self.columns)))


@dataclass(frozen=True)
class Panels:
    view: View  # [*batch, panel, depth, the tile's width]
    tile: Tile
    columns: Dim

    @property
    def count(self) -> Dim:
        return self.view.shape[-3]

    @property
    def depth(self) -> Dim:
        return self.view.shape[-2]

    @property
    def size(self) -> Dim:
        """Of one panel."""
        return self.depth * self.tile.width

    @property
    def widens_rows(self) -> bool:
        """Whether tiles read a copy of each row in 16 bits."""
        return False

    def first_of(self, k: Kernel, matrix: Index) -> Pointer:
        """Where the panels of one matrix of the batch begin."""
        return k.pointer(self.view) + matrix * k.dim(self.count * self.size)


def pack(lowering: Lowering, matrices: Matrices, tile: Tile, dtype: DType = FLOAT32) -> Panels:
    """Constants are packed now, as `dtype`, and anything else at each run."""
    shape, data = (*matrices.batch, matrices.depth, matrices.columns), matrices.value.data
    if data is None:
        source = lowering.reshaped(matrices.value, matrices.split).transposed(matrices.order)
        return Panels(_pack_while_running(lowering, lowering.reshaped(source, shape), tile.width), tile, shape[-1])

    def make() -> Array:
        return in_panels(matrices.array().astype(dtype, copy=False), tile.width)

    return Panels(lowering.constant((matrices, tile.width, dtype), make), tile, shape[-1])


def in_panels(matrices: Array, width: int) -> Array:
    *batch, depth, columns = matrices.shape
    whole, rest = divmod(columns, width)
    packed = np.zeros((*batch, whole + (rest > 0), depth, width), matrices.dtype)
    packed[..., :whole, :, :] = matrices[..., : whole * width].reshape(*batch, depth, whole, width).swapaxes(-3, -2)
    if rest:
        packed[..., whole, :, :rest] = matrices[..., whole * width :]
    return packed


def _pack_while_running(lowering: Lowering, source: View, width: int) -> View:
    """What the last panel has to spare stays uninitialised: those sums are never used."""
    *batch, depth, columns = source.shape
    axis, whole = len(batch), columns // width
    packed = lowering.temporary(source.dtype, (*batch, ceil_div(columns, width), depth, width))
    parts: Sequence[tuple[Dim, Dim, Dim]] = ((0, whole, width), (whole, 1, columns % width))
    for first, count, used in parts:
        if product((count, used)) != 0:
            *strides, down, across = source.strides
            shape, start = (*batch, count, depth, used), source.offset + first * width * across
            part = View(source.buffer, source.dtype, shape, (*strides, width * across, down, across), start)
            lowering.copy(part, packed.narrowed(axis, first, count).narrowed(axis + 2, 0, used))
    return packed
