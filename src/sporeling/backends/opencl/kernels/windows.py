"""Convolution and pooling, over any number of spatial axes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from sporeling.backends.lowering.result import Result
from sporeling.backends.lowering.views import View
from sporeling.backends.opencl.c_math import C_TYPES, Scalar, literal
from sporeling.backends.opencl.kernel import Kernel, Output
from sporeling.backends.opencl.kernels.products import Product, less_zero, sum_dtype, write_matmul, write_product
from sporeling.backends.opencl.kernels.tiles import Matrix
from sporeling.backends.opencl.lowering import Lowering
from sporeling.backends.opencl.registry import generator
from sporeling.graph import Dim, Node, Shape
from sporeling.graph.dims import ceil_div, estimate, product
from sporeling.ops.low_precision import IntegerConv
from sporeling.ops.reduction import extreme
from sporeling.ops.windows import Conv, ConvTranspose, Pool, Window

_PIXELS = 4  # neighbours in a row that one work-item computes, loading each weight once for all
_FEW_FILTERS = 4  # in a group; no more than this would leave a tile mostly empty


class Image:
    """Reads `[N, *spatial, *channels]` through windows."""

    def __init__(self, k: Kernel, x: View, windows: Sequence[Window], is_transposed: bool = False) -> None:
        self._k, self.tensor, self._is_transposed = k, k.tensor(x), is_transposed
        self.sizes = tuple(window.size for window in windows)
        self._axes = [
            (k.argument(length), k.argument(window.stride), k.dim(window.dilation), k.argument(window.before))
            for window, length in zip(windows, x.shape[1:])
        ]

    def corner(self, pixel: Sequence[str]) -> list[str]:
        """Where the first tap of an output pixel lies."""
        pairs = zip(pixel, self._axes)
        if self._is_transposed:
            return [self._k.let(f"{at} + {before}") for at, (_, _, _, before) in pairs]
        return [self._k.let(f"({at}) * {stride} - {before}") for at, (_, stride, _, before) in pairs]

    def tap(self, corner: Sequence[str], tap: Sequence[str]) -> tuple[str, str]:
        """Expressions for whether a tap lies inside the image, and for its offset."""
        conditions, places = [], []
        for start, step, (length, stride, dilation, _) in zip(corner, tap, self._axes):
            place = f"({start} {'-' if self._is_transposed else '+'} {step} * {dilation})"
            if self._is_transposed:
                conditions.append(f"{place} % {stride} == 0")
                place = f"({place} / {stride})"
            conditions.append(f"(uint){place} < (uint){length}")
            places.append(place)
        return " && ".join(conditions) or "1", self.tensor.offset(places, 1)

    @contextmanager
    def taps(self) -> Iterator[list[str]]:
        with ExitStack() as loops:
            yield [loops.enter_context(self._k.loop(self._k.argument(size))) for size in self.sizes]


def _grouped(view: View, axis: int, groups: int, each: Dim) -> View:
    """With one axis split into the groups and what each of them has."""
    axis %= len(view.shape)
    shape = (*view.shape[:axis], groups, each, *view.shape[axis + 1 :])
    return replace(view, shape=shape, strides=(*view.strides[:axis], view.strides[axis] * each, *view.strides[axis:]))


@generator(Conv, ConvTranspose, IntegerConv, epilogue=True)
def convolution(lowering: Lowering, op: Conv | IntegerConv, node: Node, result: Result) -> None:
    given, filters, *zeros = node.inputs
    zero = lowering.view(zeros[0]) if zeros else None
    x, rank = lowering.view(given), given.rank
    count, *_, channels = filters.shape
    depth, each = product(filters.shape[1:]), count // op.groups
    # Constant weights are turned, so that neighbouring work-items find theirs side by side.
    if filters.data is None:
        weights = lowering.reshaped(filters, (count, depth)).transposed((1, 0))
    else:
        turned = lowering.weights((filters, "turned"), lambda: np.moveaxis(filters.constant(), 0, -1))
        weights = lowering.reshaped(turned, (depth, count))
    if op.groups == 1 and all(window == Window(1) for window in op.windows):
        return write_matmul(lowering, x, weights, result, zero)

    image = partial(
        Image, x=_grouped(x, -1, op.groups, channels), windows=op.windows, is_transposed=isinstance(op, ConvTranspose)
    )
    if op.windows and estimate(each) <= _FEW_FILTERS:
        return _direct(lowering, image, weights, each, zero, result)
    result = result.with_views(lambda view: _grouped(view, -1, op.groups, each))
    result = result.transposed([rank - 1, *range(rank - 1), rank])
    right = _grouped(weights, 1, op.groups, each).transposed((1, 2, 0))

    def patches(k: Kernel, at: list[str]) -> Matrix:
        return _patches(k, image(k), result.shape[1:-1], at, zero)

    write_product(lowering, Product(result, 1, depth, patches, right, sum_dtype(node.output.dtype)), may_be_thin=False)


def _patches(k: Kernel, image: Image, pixels: Shape, group: list[str], zero: View | None) -> Matrix:
    """A row for each output pixel, holding all that its window sees of one group."""
    x = image.tensor
    element = less_zero(k, x, zero)

    def line(position: str) -> list[str]:
        number, *pixel = k.unravel(position, pixels)
        return [k.let(f"{x.offset([number])} + {x.offset(group, -2)}"), *image.corner(pixel)]

    def read(line: list[str], step: list[str]) -> str:
        inside, offset = image.tap(line[1:], step[:-1])
        return f"{inside} ? {element(f'{line[0]} + {offset} + {x.offset(step[-1:], -1)}')} : 0"

    steps = (*image.sizes, x.view.shape[-1])
    return Matrix(k.argument(product(pixels)), line, lambda position: k.unravel(position, steps), read, True)


def _direct(
    lowering: Lowering,
    make_image: Callable[[Kernel], Image],
    weights: View,
    each: Dim,
    zero: View | None,
    result: Result,
) -> None:
    """Depthwise convolutions, and others with few filters in a group. Work-items run along the channels."""
    assert result.anchor is not None
    dtype = sum_dtype(result.anchor.dtype)
    *outer, width, count = result.shape
    with lowering.kernel("depthwise") as k:
        image, filters = make_image(k), k.tensor(weights)
        x, c_type = image.tensor, C_TYPES[dtype]
        number, *pixel, block, channel = k.items((*outer, ceil_div(width, _PIXELS), count))
        start = k.let(f"{x.offset([number])} + {x.offset([f'{channel} / {k.dim(each)}'], -2)}")
        corners = [image.corner([*pixel, f"{block} * {_PIXELS} + {index}"]) for index in range(_PIXELS)]
        element, sums, step = less_zero(k, x, zero), k.name(), k.let("0")
        k.line(f"{c_type} {sums}[{_PIXELS}] = {{0}};")
        with image.taps() as tap, k.loop(k.dim(x.view.shape[-1])) as inner:
            weight = k.let(filters.element(filters.offset([step, channel])), c_type)
            for index, corner in enumerate(corners):
                inside, offset = image.tap(corner, tap)
                seen = element(f"{start} + {offset} + {x.offset([inner], -1)}")
                k.line(f"{sums}[{index}] += {weight} * ({inside} ? {seen} : 0);")
            k.line(f"{step}++;")
        output = Output(k, result)
        with k.loop(_PIXELS) as index_name:
            column = k.let(f"{block} * {_PIXELS} + {index_name}")
            with k.block(f"if ({column} < {k.argument(width)})"):
                output.store([number, *pixel, column, channel], k.m.new(f"{sums}[{index_name}]", dtype))


@generator(Pool, epilogue=True)
def pool(lowering: Lowering, op: Pool, node: Node, result: Result) -> None:
    with lowering.kernel("pool") as k:
        image, at = Image(k, lowering.view(node.inputs[0]), op.windows), k.items(result.shape)
        x, m, corner = image.tensor, k.m, image.corner(at[1:-1])
        start = k.let(f"{x.offset(at[:1])} + {x.offset(at[-1:], -1)}")
        total = m.new(literal(extreme(x.dtype, highest=False) if op.function == "max" else 0, x.dtype), x.dtype)
        count = k.let("0")
        with image.taps() as tap:
            inside, offset = image.tap(corner, tap)
            with k.block(f"if ({inside})"):
                seen = m.new(x.element(f"{start} + {offset}"), x.dtype)
                k.line(f"{total} = {m.maximum(total, seen) if op.function == 'max' else total + seen};", f"{count}++;")
        Output(k, result).store(at, m.divide(total, Scalar(m, count, x.dtype)) if op.function == "mean" else total)
