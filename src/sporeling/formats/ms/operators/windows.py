"""Convolution, pooling and resizing. Images and weights are channels-last here."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

from sporeling.errors import ModelError
from sporeling.formats.ms.operators.arithmetic import activate, finish, promoted
from sporeling.formats.ms.table import (
    PRIMITIVES,
    ActivationType,
    CoordinateTransformMode,
    Floats,
    Ints,
    PadMode,
    ResizeMethod,
    RoundMode,
    fixed,
)
from sporeling.graph import Dim, Shape, Value, dims
from sporeling.graph.types import is_float
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.resize import Coordinates, Resize, scaled_length
from sporeling.ops.shapes import expect_rank
from sporeling.ops.windows import Conv, ConvTranspose, Pool, Window


def spatial(numbers: Sequence[int], count: int, default: int = 1) -> Sequence[int]:
    """One number for each spatial axis, from one for all, or from a list that has the batch and the channels too."""
    if len(numbers) <= 1:
        return (numbers[0] if numbers else default,) * count
    if len(numbers) < count:
        raise ModelError(f"expected a number for each of {count} spatial axes, got {list(numbers)}")
    return numbers[-count:]


def windows_of(
    x: Value, sizes: Sequence[int], strides: Ints, dilations: Ints, pad_mode: str, pads: Ints
) -> tuple[Window, ...]:
    count = len(sizes)
    expect_rank(x.tensor, count + 2, "the input")
    amounts = spatial(pads if pad_mode == "PAD" else (), 2 * count, 0)
    windows = map(Window, sizes, spatial(strides, count), spatial(dilations, count), amounts[::2], amounts[1::2])
    return tuple(w.padded_same(length) if pad_mode == "SAME" else w for w, length in zip(windows, x.shape[1:]))


@PRIMITIVES.add("Conv2DFusion", images=2)
def convolution(
    b: GraphBuilder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    stride: Ints = (),
    dilation: Ints = (),
    pad_mode: PadMode = "PAD",
    pad_list: Ints = (),
    group: int = 1,
    in_channel: int = 0,
    activation_type: ActivationType | None = None,
) -> Value:
    windows = windows_of(x, fixed(weight.shape[1:-1]), stride, dilation, pad_mode, pad_list)
    channels, share = x.shape[-1], weight.shape[-1]
    is_unset = group < 1 or (group == 1 and in_channel > 1)  # as depthwise files may leave it
    if isinstance(channels, int) and isinstance(share, int) and is_unset:
        group = channels if share == 1 and weight.shape[0] % max(channels, 1) == 0 else 1
    return finish(b, b.apply(Conv(windows, group), *promoted(b, x, weight)), bias, activation_type)


@PRIMITIVES.add("AdderFusion", images=2)
def adder(
    b: GraphBuilder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    stride: Ints = (),
    dilation: Ints = (),
    pad_mode: PadMode = "PAD",
    pad_list: Ints = (),
    activation_type: ActivationType | None = None,
) -> Value:
    """A convolution with `-|x - w|` in place of `x * w`."""
    rows, columns = windows = windows_of(x, fixed(weight.shape[1:3]), stride, dilation, pad_mode, pad_list)
    padded = b.pad(x, [0, rows.before, columns.before, 0], [0, rows.after, columns.after, 0])
    total = b.constant(0, x.dtype)
    for tap in itertools.product(range(rows.size), range(columns.size)):
        seen, part = padded, weight
        for axis, (place, window) in enumerate(zip(tap, windows), 1):
            seen = b.slice(seen, {axis: (place * window.dilation, None, window.stride)})
            seen, part = b.narrow(seen, axis, 0, window.positions(x.shape[axis])), b.narrow(part, axis, place, 1)
        distance = b.map("abs", b.map("sub", b.unsqueeze(seen, [3]), b.squeeze(part, [1, 2])))
        total = b.map("sub", total, b.reduce("sum", distance, [-1], keepdims=False))
    return finish(b, total, bias, activation_type)


def transposed(
    b: GraphBuilder, x: Value, weight: Value, windows: Sequence[Window], group: int, lengths: Sequence[Dim], same: bool
) -> Value:
    """A transposed convolution that gives `lengths`, with weights `[in, *window, out / group]`."""
    inputs, *kernel, share = weight.shape
    grouped = b.reshape(weight, (group, inputs // group, *kernel, share))
    swapped = b.transpose(grouped, (0, grouped.rank - 1, *range(2, grouped.rank - 1), 1))
    cropped = []
    for window, given, wanted in zip(windows, x.shape[1:], lengths):
        excess = window.covered(given) - wanted
        before = dims.maximum(excess, 0) // 2 if same else window.before
        cropped.append(replace(window, before=before, after=excess - before))
    weight = b.reshape(swapped, (group * share, *kernel, inputs // group))
    return b.apply(ConvTranspose(tuple(cropped), group), *promoted(b, x, weight))


@PRIMITIVES.add("Conv2dTransposeFusion", images=2)
def deconvolution(
    b: GraphBuilder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    stride: Ints = (),
    dilation: Ints = (),
    pad_mode: PadMode = "PAD",
    pad_list: Ints = (),
    group: int = 1,
    output_paddings: Ints = (),
    activation_type: ActivationType | None = None,
) -> Value:
    windows = windows_of(x, fixed(weight.shape[1:-1]), stride, dilation, pad_mode, pad_list)
    plain = ConvTranspose(windows).output_lengths(x.tensor)
    if pad_mode == "SAME":
        plain = tuple(length * window.stride for length, window in zip(x.shape[1:], windows))
    lengths = [length + extra for length, extra in zip(plain, spatial(output_paddings, len(windows), 0))]
    if pad_mode == "SAME":  # the extra rows go at the end, and leave the start where it is
        excess = (max(window.span - window.stride, 0) for window in windows)
        windows = tuple(replace(window, before=amount // 2) for window, amount in zip(windows, excess))
    result = transposed(b, x, weight, windows, group or fixed(weight.shape[:1])[0], lengths, same=False)
    return finish(b, result, bias, activation_type)


@PRIMITIVES.add("Conv2DBackpropInputFusion", images=2)
def deconvolution_to_shape(
    b: GraphBuilder,
    x: Value,
    weight: Value,
    input_sizes: Shape,
    *,
    stride: Ints = (),
    dilation: Ints = (),
    pad_mode: PadMode = "PAD",
    pad_list: Ints = (),
    group: int = 1,
    channels_first: bool,
) -> Value:
    windows = windows_of(x, fixed(weight.shape[1:-1]), stride, dilation, pad_mode, pad_list)
    # The converter moves the image's channels last, and may leave these sizes as they were.
    is_unmoved = input_sizes[-1] != input_sizes[1] == weight.shape[-1] * (group or 1)
    lengths = input_sizes[2:] if channels_first or is_unmoved else input_sizes[1:-1]
    return transposed(b, x, weight, windows, group or 1, lengths, same=pad_mode == "SAME")


def rounded_up(x: Value, windows: Sequence[Window]) -> tuple[Window, ...]:
    return tuple(replace(w, after=w.after + w.overhang(length)) for w, length in zip(windows, x.shape[1:]))


def pooling(function: Literal["max", "mean"]) -> Callable[..., Value]:
    def convert(
        b: GraphBuilder,
        x: Value,
        *,
        kernel_size: Ints = (),
        strides: Ints = (),
        pad: Ints = (),
        pad_mode: PadMode = "PAD",
        round_mode: RoundMode = "FLOOR",
        global_: bool = False,
        activation_type: ActivationType | None = None,
    ) -> Value:
        if global_:
            return activate(b, b.reduce(function, x, range(1, x.rank - 1)), activation_type)
        windows = windows_of(x, spatial(kernel_size, x.rank - 2), strides, (), pad_mode, pad)
        if round_mode == "CEIL" and pad_mode != "SAME":
            windows = rounded_up(x, windows)
        return activate(b, b.apply(Pool(function, windows), x), activation_type)

    return convert


PRIMITIVES.add("MaxPoolFusion", images=1)(pooling("max"))
PRIMITIVES.add("AvgPoolFusion", images=1)(pooling("mean"))

_METHODS: dict[str, Literal["nearest", "linear", "cubic"]] = {
    "NEAREST": "nearest",
    "LINEAR": "linear",
    "CUBIC": "cubic",
}
_COORDINATES: dict[str, Coordinates] = {
    "ASYMMETRIC": "asymmetric",
    "ALIGN_CORNERS": "align_corners",
    "HALF_PIXEL": "half_pixel",
}


@PRIMITIVES.add("Resize", images=1)
def resize(
    b: GraphBuilder,
    x: Value,
    target: Value | None = None,
    *,
    method: ResizeMethod = "LINEAR",
    new_height: int = 0,
    new_width: int = 0,
    coordinate_transform_mode: CoordinateTransformMode = "ASYMMETRIC",
    cubic_coeff: float = -0.75,
    channels_first: bool,
) -> Value:
    """As in MindSpore Lite, `nearest_mode` has no effect, and factors round to the nearest size."""
    expect_rank(x.tensor, 4, "the input")
    sizes: Shape = (new_height, new_width)
    if target is not None:
        if target.size == 4:
            target = b.narrow(b.reshape(target, [4]), 0, 2 if channels_first else 1, 2)
        sizes = _new_sizes(b, x.shape[1:3], target)
    coordinates = _COORDINATES[coordinate_transform_mode]
    rounding: Literal["round_prefer_ceil", "floor"] = "round_prefer_ceil" if coordinates == "align_corners" else "floor"
    return b.apply(Resize((1, 2), sizes, None, _METHODS[method], coordinates, rounding, cubic_coeff), x)


def _new_sizes(b: GraphBuilder, lengths: Shape, target: Value) -> tuple[Dim, Dim]:
    if is_float(target.dtype):
        factors: Floats = tuple(target.constant().flat)
        height, width = ((scaled_length(2 * n, f) + 1) // 2 for n, f in zip(lengths, factors, strict=True))
    elif target.size == 1:  # Caffe's zoom, which puts new pixels between the old ones
        height, width = ((length - 1) * b.dims(target)[0] + 1 for length in lengths)
    else:
        height, width = b.dims(target)
    return height, width
