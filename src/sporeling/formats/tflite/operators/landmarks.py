"""MediaPipe's operators that crop a feature map around landmarks, and bring what is found there back.

A transform is `[batch, 4, 4]`. Only its first two rows count: they take (x, y, 0, 1) in the crop to the image.
"""

from __future__ import annotations

import numpy as np

from sporeling.errors import ModelError, UnsupportedError
from sporeling.formats.tflite.custom_options import named_options
from sporeling.formats.tflite.file import Operator
from sporeling.formats.tflite.operators.common import iota_along
from sporeling.formats.tflite.table import operator
from sporeling.graph import Check, Value
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.indexing import GatherND
from sporeling.ops.shapes import expect_rank


def _expect_second_version(op: Operator) -> None:
    if op.version != 2:
        raise UnsupportedError(f"only its version 2 is supported, and this is version {op.version}")


def _crop_size(op: Operator) -> tuple[int, int]:
    given = named_options(op)
    width, height = int(given["output_width"]), int(given["output_height"])
    if min(width, height) < 1:
        raise ModelError(f"the size of the crop must be positive, got {width} by {height}")
    return width, height


@operator("Landmarks2TransformMatrix")
def landmarks_to_transform(b: GraphBuilder, op: Operator, landmarks: Value) -> Value:
    """The crop is the box around some landmarks, enlarged, and turned along the line between two others."""
    _expect_second_version(op)
    expect_rank(landmarks.tensor, 3, "the landmarks")
    given, crop = named_options(op), np.array(_crop_size(op), np.float32)
    points = b.narrow(landmarks, 2, 0, 2)
    left, right, chosen = (
        b.gather(points, b.constant(np.ravel(given[name]), np.int64), 1)
        for name in ("left_rotation_idx", "right_rotation_idx", "subset_idxs")
    )
    run, rise = b.split(b.map("sub", right, left), 2, [1, 1])
    angle = b.map("sub", b.map("atan2", rise, run), given.get("target_rotation_radians", 0.0))
    cos, sin = b.map("cos", angle), b.map("sin", angle)
    rotation = b.concat([b.concat([cos, b.map("neg", sin)], 2), b.concat([sin, cos], 2)], 1)

    upright = b.matmul(chosen, rotation)
    low, high = b.reduce("min", upright, [1]), b.reduce("max", upright, [1])
    enlargement = b.constant([given["scale_x"], given["scale_y"]], np.float32)
    size = b.map("mul", b.map("sub", high, low), enlargement)
    corner = b.map("mul", b.map("sub", b.map("add", low, high), size), 0.5)
    linear = b.map("mul", rotation, b.map("div", size, b.constant(crop)))
    shift = b.matmul(rotation, b.transpose(corner, (0, 2, 1)))
    rest = b.expand(b.constant(np.eye(4)[2:], np.float32), (linear.shape[0], 2, 4))
    return b.concat([b.concat([b.pad(linear, [0, 0, 0], [0, 0, 1]), shift], 2), rest], 1)


def _transformed(b: GraphBuilder, x: Value, y: Value, transform: Value) -> list[Value]:
    """`x` and `y` broadcast to `[batch, any, any]`."""
    b.require(Check(transform.size, "==", 16 * transform.shape[0], "the size of the transforms"))
    entries = b.split(b.reshape(transform, (transform.shape[0], 16, 1)), 1, [1] * 16)
    return [
        b.map("add", b.map("add", b.map("mul", x, by_x), b.map("mul", y, by_y)), shift)
        for by_x, by_y, _, shift in (entries[:4], entries[4:8])
    ]


@operator("TransformLandmarks")
def transform_landmarks(b: GraphBuilder, op: Operator, landmarks: Value, transform: Value) -> Value:
    _expect_second_version(op)
    expect_rank(landmarks.tensor, 3, "the landmarks")
    x, y, depth = b.split(landmarks, 2, [1, 1, landmarks.shape[2] - 2])
    return b.concat([*_transformed(b, x, y, transform), depth], 2)


@operator("TransformTensorBilinear")
def crop_by_transform(b: GraphBuilder, op: Operator, image: Value, transform: Value) -> Value:
    """The transform applies to the centres of pixels. What falls outside those of the image is 0."""
    _expect_second_version(op)
    expect_rank(image.tensor, 4, "the image")
    x, y = (b.map("add", b.cast(iota_along(b, n, axis, 3), np.float32), 0.5) for n, axis in zip(_crop_size(op), (2, 1)))
    x, y = (b.unsqueeze(b.map("sub", place, 0.5), [3]) for place in _transformed(b, x, y, transform))

    def neighbours(place: Value, axis: int) -> tuple[list[Value], Value, Value]:
        """The two indices around `place`, how far it lies towards the second, and whether it is inside."""
        last = b.cast(b.from_dims([image.shape[axis] - 1], ()), np.float32)
        is_inside = b.map("equal", b.map("clip", place, 0, last), place)
        first = b.where(is_inside, b.map("floor", place), 0)
        both = first, b.map("min", b.map("add", first, 1), last)
        return [b.cast(index, np.int64) for index in both], b.map("sub", place, first), is_inside

    def between(share: Value, first: Value, second: Value) -> Value:
        return b.map("add", b.map("mul", first, b.map("sub", 1, share)), b.map("mul", second, share))

    (rows, down, row_is_inside), (columns, across, column_is_inside) = neighbours(y, 1), neighbours(x, 2)
    lines = (
        between(across, *(b.apply(GatherND(1), image, b.concat([row, column], 3)) for column in columns))
        for row in rows
    )
    return b.where(b.map("and", row_is_inside, column_is_inside), between(down, *lines), 0)
