"""Boxes: anchors, suppression and cropping."""

from __future__ import annotations

import math

import numpy as np

from sporeling.errors import ModelError
from sporeling.formats.composites.detection import detections, suppressed
from sporeling.formats.ms.operators.arithmetic import affine
from sporeling.formats.ms.table import PRIMITIVES, Floats, ResizeMethod, fixed
from sporeling.graph import Dim, Shape, Value
from sporeling.graph.types import FLOAT32, INT32, INT64
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.indexing import GatherND
from sporeling.ops.regions import RoiPool


@PRIMITIVES.add("NonMaxSuppression")
def suppress(
    b: GraphBuilder,
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    least: Value | None = None,
    *,
    center_point_box: bool = False,
) -> Value:
    return b.cast(suppressed(b, boxes, scores, most, overlap, least, are_centred=center_point_box), INT32)


@PRIMITIVES.add("DetectionPostProcess")
def post_process(
    b: GraphBuilder,
    offsets: Value,
    scores: Value,
    anchors: Value,
    *,
    scale: Floats,
    num_classes: int,
    max_detections: int,
    nms_iou_threshold: float,
    nms_score_threshold: float,
    max_classes_per_detection: int = 1,
    detections_per_class: int = 100,
    use_regular_nms: bool = False,
) -> list[Value]:
    height, width, x, y = scale
    *found, count = detections(
        b,
        offsets,
        scores,
        anchors,
        scales=(y, x, height, width),
        classes=num_classes,
        most=max_detections,
        labels_per_box=max_classes_per_detection,
        most_per_class=detections_per_class if use_regular_nms else None,
        overlap=nms_iou_threshold,
        least_score=nms_score_threshold,
    )
    return [*found, count if use_regular_nms else affine(b, count, min(max_classes_per_detection, num_classes))]


@PRIMITIVES.add("PriorBox")
def prior_boxes(
    b: GraphBuilder,
    features: Value,
    image: Value,
    *,
    min_sizes: Floats,
    variances: Floats,
    max_sizes: Floats = (),
    aspect_ratios: Floats = (),
    image_size_w: int = 0,
    image_size_h: int = 0,
    step_w: float = 0,
    step_h: float = 0,
    clip: bool = False,
    flip: bool = False,
    offset: float = 0.5,
    channels_first: bool,
) -> Value:
    """SSD's anchors as (x, y, x, y), then their variances; MindSpore Lite calls that shape `[1, count, 1, 2]`."""
    rows, columns, height, width = fixed([x.shape[axis + channels_first] for x in (features, image) for axis in (1, 2)])
    ratios = [1.0]
    for ratio in aspect_ratios:
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    sizes = []
    for index, small in enumerate(min_sizes):
        squares = [small, math.sqrt(small * max_sizes[index])] if max_sizes else [small]
        sizes += [(side, side) for side in squares] + [(small * math.sqrt(r), small / math.sqrt(r)) for r in ratios[1:]]
    steps = (step_w or (image_size_w or width) / columns, step_h or (image_size_h or height) / rows)
    reach = np.array(sizes) / steps / 2
    xs = b.map("mul", b.reshape(b.iota(columns, FLOAT32), (-1, 1, 1)), b.constant([1, 0, 1, 0], FLOAT32))
    ys = b.map("mul", b.reshape(b.iota(rows, FLOAT32), (-1, 1, 1, 1)), b.constant([0, 1, 0, 1], FLOAT32))
    corners = b.map("add", b.map("add", xs, ys), b.constant(np.hstack([-reach, reach]) + offset, FLOAT32))
    boxes = b.map("div", corners, b.constant([columns, rows] * 2, FLOAT32))
    boxes = b.map("clip", boxes, 0, 1) if clip else boxes
    return b.reshape(b.concat([boxes, b.expand(b.constant(variances, FLOAT32), boxes.shape)], 0), (1, -1, 1, 2))


@PRIMITIVES.add("ROIPooling", images=1)
def pool_regions(b: GraphBuilder, x: Value, regions: Value, *, pooled_h: int, pooled_w: int, scale: float) -> Value:
    """MindSpore Lite reads a region as (image, top, left, bottom, right)."""
    regions = b.reshape(regions, (-1, 5))
    boxes, images = b.gather(regions, b.constant([2, 1, 4, 3]), 1), b.gather(regions, b.constant(0), 1)
    pooled = b.apply(RoiPool((pooled_h, pooled_w), scale), b.move_axis(x, -1, 1), boxes, b.cast(images, INT64))
    return b.move_axis(pooled, 1, -1)


@PRIMITIVES.add("CropAndResize")
def crop_and_resize(
    b: GraphBuilder,
    x: Value,
    boxes: Value,
    images: Value,
    size: Shape,
    *,
    method: ResizeMethod = "LINEAR",
    extrapolation_value: float = 0,
) -> Value:
    """TensorFlow's: channels-last images, and boxes (y, x, y, x) as fractions of them."""
    if method not in ("LINEAR", "NEAREST") or len(size) != 2 or x.rank != 4:
        raise ModelError(f"cannot crop {x.type} to {list(size)} with the method {method}")
    grid = (boxes.shape[0], *size, 1)
    inside, taps = b.constant(True), []
    for axis in (0, 1):
        last = b.from_dims([x.shape[1 + axis] - 1], (), x.dtype)
        places = b.unsqueeze(b.map("mul", _spread(b, boxes, axis, size[axis]), last), [2 - axis, 3])
        clipped = b.map("clip", places, 0, last)
        inside = b.map("and", inside, b.map("equal", places, clipped))
        below = b.map("floor" if method == "LINEAR" else "round_away", clipped)
        above = b.map("ceil", clipped) if method == "LINEAR" else below
        taps.append((below, above, b.map("sub", clipped, below)))
    (top, bottom, down), (left, right, across) = taps

    def at(row: Value, column: Value) -> Value:
        coordinates = (b.reshape(images, (-1, 1, 1, 1)), row, column)
        return b.apply(GatherND(), x, b.concat([b.expand(b.cast(part, INT64), grid) for part in coordinates], 3))

    def between(first: Value, second: Value, share: Value) -> Value:
        return first if first is second else b.map("add", first, b.map("mul", b.map("sub", second, first), share))

    upper, lower = (between(at(row, left), at(row, right), across) for row in (top, bottom))
    return b.where(inside, between(upper, lower, down), extrapolation_value)


def _spread(b: GraphBuilder, boxes: Value, axis: int, count: Dim) -> Value:
    """`count` even steps from each box's one side to its other; a single one lies in the middle."""
    start, stop = b.narrow(boxes, 1, axis, 1), b.narrow(boxes, 1, axis + 2, 1)
    gaps = b.from_dims([count - 1], (), boxes.dtype)
    shares = b.where(b.map("greater", gaps, 0), b.map("div", b.iota(count, boxes.dtype), gaps), 0.5)
    return b.map("add", b.map("mul", start, b.map("sub", 1, shares)), b.map("mul", stop, shares))
