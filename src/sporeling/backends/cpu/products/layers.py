"""Convolutions, pools and matrix products in one form: windows over images `[*images, height, width, channels]`."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from sporeling.backends.lowering.result import Result
from sporeling.backends.lowering.views import View
from sporeling.graph import Dim, Node, Shape
from sporeling.graph.dims import estimate
from sporeling.graph.types import FLOAT32
from sporeling.ops.low_precision import IntegerConv
from sporeling.ops.windows import Conv, Pool, Window

POINT = Window(1)

_WIDEST_SLIDING_WINDOW = 32  # its taps along x are unrolled
_SMALL_GROUPS = (2, 4, 8)  # channels, which would leave a tile with one vector or less
_MOST_EXACT_TAPS = 256  # whose products of bytes float32 can add up exactly


@dataclass(frozen=True)
class Layer:
    """A `Conv` or a `Pool`. One spatial axis becomes a single line."""

    node: Node
    op: Conv | Pool

    @staticmethod
    def of(node: Node | None) -> Layer | None:
        """If the tuned kernels can compute `node`."""
        op = node and (node.op.plain if isinstance(node.op, IntegerConv) else node.op)
        if (
            node is None
            or not isinstance(op, Conv | Pool)
            or type(op) not in (Conv, Pool)
            or len(op.windows) not in (1, 2)
        ):
            return None
        x, layer = node.inputs[0], Layer(node, op)
        if not all(isinstance(count, int) and count > 0 for count in (x.shape[-1], node.output.shape[-1])):
            return None
        if isinstance(op, Pool):
            takes_type = x.dtype == FLOAT32 or (op.function == "max" and x.dtype in (np.int8, np.uint8))
            return layer if takes_type and op.windows[-1].size <= _WIDEST_SLIDING_WINDOW else None
        return layer if x.dtype == FLOAT32 or (layer.is_integer and node.inputs[1].data is not None) else None

    @property
    def is_integer(self) -> bool:
        return isinstance(self.node.op, IntegerConv)

    @property
    def weight_bytes(self) -> int:
        return self.outputs * self.taps * self.inputs // self.groups * self.node.inputs[0].dtype.itemsize

    @property
    def windows(self) -> tuple[Window, Window]:
        down, across = (POINT, *self.op.windows)[-2:]
        return down, across

    @property
    def input_shape(self) -> Shape:
        return _as_image(self.node.inputs[0].shape)

    @property
    def shape(self) -> Shape:
        return _as_image(self.node.output.shape)

    @property
    def inputs(self) -> int:
        return estimate(self.input_shape[-1])

    @property
    def outputs(self) -> int:
        return estimate(self.shape[-1])

    @property
    def groups(self) -> int:
        return self.op.groups if isinstance(self.op, Conv) else self.inputs

    @property
    def group_size(self) -> int:
        return self.inputs // self.groups

    @property
    def taps(self) -> int:
        return self.windows[0].size * self.windows[1].size

    @property
    def is_sliding(self) -> bool:
        """Whether each channel of the result comes from one channel of the input, or from a few around its own."""
        if self.groups > 1 and self.group_size in _SMALL_GROUPS:
            is_narrow = self.windows[1].size * self.group_size <= 2 * _WIDEST_SLIDING_WINDOW
            return is_narrow and self.inputs == self.outputs and not self.is_integer
        is_narrow = self.windows[1].size <= _WIDEST_SLIDING_WINDOW and not (
            self.is_integer and self.taps > _MOST_EXACT_TAPS
        )
        return isinstance(self.op, Pool) or (self.groups == self.inputs > 1 and is_narrow)

    @property
    def is_pointwise(self) -> bool:
        return all(replace(window, dilation=1) == POINT for window in self.windows)

    @property
    def pixel_cycles(self) -> float:
        """Roughly, on a core that does 16 multiply-adds in a cycle."""
        return self.outputs * (self.taps * self.inputs // self.groups + 8) / 16

    @property
    def cycles(self) -> Dim:
        images, height, width, _ = self.shape
        return images * height * width * max(round(self.pixel_cycles), 1)


def _as_image(shape: Shape) -> Shape:
    return shape if len(shape) == 4 else (shape[0], 1, *shape[1:])


def as_image(view: View) -> View:
    return view if len(view.shape) == 4 else with_axis(view, 1)


def as_images(result: Result) -> Result:
    return result.with_views(as_image)


def with_axis(view: View, axis: int) -> View:
    """With a new axis of length 1."""
    shape, strides = ((*old[:axis], new, *old[axis:]) for old, new in ((view.shape, 1), (view.strides, 0)))
    return replace(view, shape=shape, strides=strides)
