"""Convolutions, pools and resizing."""

import math
from typing import Any

import numpy as np

from fuzz.models.grower import Grower, step
from fuzz.models.shapes import fixed, least, most, need
from fuzz.models.sketch import Tensor

_MOST_MULTIPLIES = 60_000_000


def image(g: Grower, x: Tensor) -> Tensor:
    """`x` if it can be one, and otherwise a new input."""
    if 3 <= x.rank <= 5 and isinstance(x.shape[1], int) and all(map(least, x.shape[1:])):
        return x
    need(not g.nodes or g.chance(0.2))
    channels, lengths = g.pick(3, g.size(), g.size()), [g.dim() for _ in range(g.pick(1, 2, 2, 2, 2, 3))]
    need(all(map(least, lengths)))
    dtype, batch = x.dtype if x.is_float else np.float32, g.pick(1, 1, 1, 2, g.dim())
    if g.chance(0.7):
        return g.input(dtype, [batch, channels, *lengths])
    rank = len(lengths) + 2
    return g.Transpose(g.input(dtype, [batch, *lengths, channels]), perm=[0, rank - 1, *range(1, rank - 1)])


def window(g: Grower, x: Tensor, *, is_pool: bool = False) -> dict[str, Any]:
    """The attributes of a window that fits `x`."""
    count, style = x.rank - 2, g.pick("point", "usual", "usual", "odd", "odd")
    if style == "point" and not is_pool:
        return {"kernel_shape": [1] * count, "strides": [g.pick(1, 1, 1, 2)] * count}
    if style == "odd":
        kernel, strides = (
            [g.pick(1, 2, 3, 3, 4, 5, 7) for _ in range(count)],
            [g.pick(1, 1, 2, 3) for _ in range(count)],
        )
        dilations = [g.pick(1, 1, 1, 2, 3) for _ in range(count)]
        pads = [g.random.randrange(size + 2 * (not is_pool)) for size in kernel * 2]
    else:
        kernel, strides, dilations = [g.pick(3, 3, 3, 2, 5)] * count, [g.pick(1, 1, 2)] * count, [1] * count
        pads = [g.pick(0, kernel[0] // 2, kernel[0] // 2)] * (2 * count)
    is_dilated = max(dilations) > 1
    if not is_dilated and g.chance(0.15) and all(map(int.__ge__, kernel, strides)):
        return {"kernel_shape": kernel, "strides": strides, "auto_pad": g.pick("SAME_UPPER", "SAME_LOWER")}
    for axis, dim in enumerate(x.shape[2:]):
        room = least(dim) + (0 if is_pool and is_dilated else pads[axis] + pads[count + axis])
        need(room > (kernel[axis] - 1) * dilations[axis])
    return {"kernel_shape": kernel, "strides": strides, "pads": pads, "dilations": dilations if is_dilated else None}


def filters(g: Grower, x: Tensor, kernel: list[int]) -> tuple[list[int], int]:
    """The shape of a convolution's weights, and its groups."""
    channels = fixed(x.shape[1])
    groups = g.pick(1, 1, 1, channels, g.pick(*(n for n in range(1, channels + 1) if channels % n == 0)))
    each = g.pick(1, 1, 1, 2, 3) if groups == channels > 1 else g.size() if groups == 1 else g.pick(1, 2, 4, 8, 9)
    need(most(*x.shape) * each * math.prod(kernel) <= _MOST_MULTIPLIES)
    return [groups * each, channels // groups, *kernel], groups


def convolved(g: Grower, x: Tensor, shape: list[int], **attributes: Any) -> Tensor:
    bias = g.weights(x.dtype, shape[:1]) if g.chance(0.6) else None
    return g.Conv(x, g.weights(x.dtype, shape, math.prod(shape[1:])), bias, **attributes)


@step(9)
def convolution(g: Grower, x: Tensor) -> Tensor:
    x = g.floating(image(g, x))
    if g.chance(0.12):
        x = padded(g, x)
    attributes = window(g, x)
    shape, groups = filters(g, x, attributes["kernel_shape"])
    return convolved(g, x, shape, group=groups, **attributes)


def padded(g: Grower, x: Tensor) -> Tensor:
    sides = [[0, g.pick(0, 0, 0, 0, 1), *(g.pick(0, 1, 2) for _ in x.shape[2:])] for _ in range(2)]
    return g.Pad(x, sides[0] + sides[1], g.pick(None, 0, 0, 1))


@step(2)
def block(g: Grower, x: Tensor) -> Tensor:
    """Expand, depthwise and project, or plain layers: what becomes a depth-first chain, or Winograd's."""
    y = x = g.floating(image(g, x))
    count, wide = x.rank - 2, g.pick(8, 16, 24, 32, g.size())
    for kind in g.pick("pdp", "pdp", "dp", "pd", "pm", "dd", "ff", "fm", "fdp", "pfp", "dpdp"):
        size, channels = 1 if kind == "p" else g.pick(3, 3, 3, 5), fixed(y.shape[1])
        stride = 1 if kind == "p" else g.pick(1, 1, 1, 2)
        attributes = {"kernel_shape": [size] * count, "pads": [size // 2] * 2 * count, "strides": [stride] * count}
        if kind == "m":
            y = g.MaxPool(y, **attributes)
            continue
        shape = [channels, 1] if kind == "d" else [g.pick(wide, fixed(x.shape[1])), channels]
        need(most(*y.shape) * shape[0] * size**count <= _MOST_MULTIPLIES * (channels if kind == "d" else 1))
        y = convolved(g, y, shape + [size] * count, group=channels // shape[1], **attributes)
        y = g.Relu(y) if g.chance(0.5) else y
    return x + y if x.shape == y.shape and g.chance(0.6) else y


@step(2)
def transposed_convolution(g: Grower, x: Tensor) -> Tensor:
    x = g.floating(image(g, x))
    attributes = window(g, x)
    need("auto_pad" not in attributes)
    (outputs, inputs, *kernel), groups = filters(g, x, attributes["kernel_shape"])
    weights = g.weights(x.dtype, [inputs * groups, outputs // groups, *kernel], inputs * math.prod(kernel))
    extra = [g.random.randrange(stride) for stride in attributes["strides"]] if g.chance(0.4) else None
    bias = g.weights(x.dtype, [outputs]) if g.chance(0.5) else None
    y = g.ConvTranspose(x, weights, bias, group=groups, output_padding=extra, **attributes)
    need(all(map(least, y.shape[1:])))
    return y


@step(4)
def pool(g: Grower, x: Tensor) -> Tensor | list[Tensor]:
    x = image(g, x)
    if g.chance(0.2):
        return g.node(g.pick("GlobalAveragePool", "GlobalMaxPool"), x)
    if g.chance(0.15):
        x = padded(g, x)
    attributes = window(g, x, is_pool=True)
    if g.opset >= 22 and "pads" in attributes:  # older shape inference counts a window that starts in the padding
        attributes["ceil_mode"] = g.pick(0, 1)
    if g.chance(0.5):
        return g.MaxPool(x, outputs=1 + g.chance(0.1), **attributes)
    if g.chance(0.15):
        return g.LpPool(x, p=2, **attributes)
    return g.AveragePool(x, count_include_pad=g.pick(0, 1), **attributes)


@step(2)
def resize(g: Grower, x: Tensor) -> Tensor:
    x, mode = image(g, x), g.pick("nearest", "nearest", "linear", "linear", "cubic")
    need(x.is_float or mode == "nearest")
    coordinates = g.pick("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel", "half_pixel")
    rounding = g.pick("floor", "floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    attributes = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    if mode != "nearest" and g.opset >= 18 and g.chance(0.2):
        attributes |= {"antialias": g.pick(0, 1), "exclude_outside": g.pick(0, 1)}
    if g.chance(0.6):
        scales = [g.pick(2, 2, 2, 1, 3, 0.5, 1.5) for _ in x.shape[2:]]
        y = g.Resize(x, None, np.array([1, 1, *scales], np.float32), **attributes)
    else:
        shape = [*x.shape[:2], *(g.size() for _ in x.shape[2:])]
        y = g.Resize(x, None, None, g.lengths(shape), shape=shape, **attributes)
    need(all(map(least, y.shape)))
    return y


@step(0.5)
def sample_grid(g: Grower, x: Tensor) -> Tensor:
    x = image(g, x)
    need(x.rank == 4 and x.dtype == np.float32 and g.opset >= 21)
    grid = g.bounded(g.input(x.dtype, [x.shape[0], g.size(), g.size(), 2])) * 1.2
    mode, border = g.pick("linear", "linear", "nearest", "cubic"), g.pick("zeros", "border", "reflection")
    return g.GridSample(x, grid, mode=mode, padding_mode=border, align_corners=g.pick(0, 1))


@step()
def squeeze_and_excite(g: Grower, x: Tensor) -> Tensor:
    x = g.floating(image(g, x))
    channels = fixed(x.shape[1])
    gate = convolved(g, g.GlobalAveragePool(x), [channels, channels, *[1] * (x.rank - 2)])
    excited = x * g.node(g.pick("Sigmoid", "HardSigmoid"), gate)
    return x + excited if g.chance(0.5) else excited


@step(1.5)
def inception(g: Grower, x: Tensor) -> Tensor:
    """Independent branches that are joined along the channels, and perhaps shuffled."""
    x, parts = g.floating(image(g, x)), []
    count, width = x.rank - 2, g.size()
    for size in (g.pick(1, 1, 3, 5) for _ in range(g.pick(2, 2, 3))):
        attributes = {"kernel_shape": [size] * count, "pads": [size // 2] * 2 * count}
        need(most(*x.shape) * width * size**count <= _MOST_MULTIPLIES)
        shape = [width, fixed(x.shape[1]), *[size] * count]
        parts.append(convolved(g, x, shape, **attributes) if g.chance(0.75) else g.MaxPool(x, **attributes))
    y = g.Concat(*parts, axis=1)
    if fixed(y.shape[1]) % 2 or g.chance(0.6):
        return y
    return g.reshape(g.swap(g.reshape(y, [y.shape[0], 2, fixed(y.shape[1]) // 2, *y.shape[2:]]), 1, 2), y.shape)
