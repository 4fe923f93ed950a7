"""MediaPipe's pooling that remembers where its maxima were, and its inverse.

A float index counts within its window, as in MediaPipe; an integer one within its image, as in TensorFlow Addons.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sporeling.formats.tflite.custom_options import packed_options
from sporeling.formats.tflite.file import Operator, pick
from sporeling.formats.tflite.operators.common import (
    activate,
    filled,
    flat_index,
    iota_along,
    scatter_rows,
    sliding,
    window,
)
from sporeling.formats.tflite.table import operator
from sporeling.graph import Dim, Shape, Value, dims
from sporeling.graph.types import is_float
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.reduction import ArgReduce
from sporeling.ops.shapes import expect_rank
from sporeling.ops.windows import Pool, Window


def _pool_windows(op: Operator, lengths: Sequence[Dim]) -> tuple[Window, Window]:
    padding, stride_w, stride_h, width, height = packed_options(op, 5)
    return window(padding, lengths[0], height, stride_h), window(padding, lengths[1], width, stride_w)


def _image_index(b: GraphBuilder, taps: Value, windows: tuple[Window, Window], image: Shape) -> Value:
    within = b.map("floor_div", taps, windows[1].size), b.map("mod", taps, windows[1].size)
    coordinates = [
        b.map("add", b.map("mul", iota_along(b, taps.shape[axis], axis, 4), slide.stride), tap)
        for axis, slide, tap in zip((1, 2), windows, within)
    ]
    coordinates = [b.map("sub", x, b.from_dims([slide.before], ())) for x, slide in zip(coordinates, windows)]
    return flat_index(b, [*coordinates, iota_along(b, image[2], 3, 4)], image)


@operator("MaxPoolingWithArgmax2D")
def max_pool_with_argmax(b: GraphBuilder, op: Operator, x: Value) -> list[Value]:
    expect_rank(x.tensor, 4, "the input")
    rows, columns = windows = _pool_windows(op, x.shape[1:3])
    seen = b.move_axis(sliding(b, sliding(b, x, 2, columns, -np.inf), 1, rows, -np.inf), 2, 3)
    seen = b.reshape(seen, (*seen.shape[:3], rows.size * columns.size, x.shape[3]))
    taps, dtype = b.squeeze(b.apply(ArgReduce("max", 3), seen), [3]), pick(op.outputs, 1, "output").dtype
    if is_float(dtype):
        indices = b.map("add", b.cast(taps, dtype), 0.1)  # so that no rounding takes it under the whole number
    else:
        indices = b.cast(_image_index(b, taps, windows, x.shape[1:]), dtype)
    return [activate(b, b.apply(Pool("max", windows), x), packed_options(op, 6)[5]), indices]


@operator("MaxUnpooling2D")
def max_unpool(b: GraphBuilder, op: Operator, x: Value, indices: Value) -> Value:
    expect_rank(x.tensor, 4, "the input")
    padding, stride_w, stride_h, width, height = packed_options(op, 5)
    steps = zip(x.shape[1:3], (stride_h, stride_w), (height, width))
    image = (*((n - 1) * stride + size if padding else n * stride for n, stride, size in steps), x.shape[3])
    places = b.cast(indices, np.int64)
    if is_float(indices.dtype):
        expect_rank(indices.tensor, 4, "the indices")
        places = _image_index(b, places, _pool_windows(op, image), image)
    places = flat_index(b, [iota_along(b, x.shape[0], 0, 4), places], (x.shape[0], dims.product(image)))
    zeros = filled(b, [x.shape[0] * dims.product(image)], 0, x.dtype)
    return b.reshape(scatter_rows(b, zeros, places, x, "none"), (x.shape[0], *image))
