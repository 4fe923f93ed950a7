"""Picking boxes: non-maximum suppression, and the last step of SSD detectors."""

from __future__ import annotations

import numpy as np

from sporeling.errors import ModelError
from sporeling.graph import Value, dims
from sporeling.graph.types import FLOAT32, INT64
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.indexing import GatherND
from sporeling.ops.selection import NonMaxSuppression, TopK


def suppressed(b: GraphBuilder, boxes: Value, scores: Value, *limits: Value | None, are_centred: bool) -> Value:
    """ONNX's suppression. The limits are the most boxes, the overlap and the least score; each may be absent."""
    if are_centred:
        centres, sizes = b.split(boxes, -1, [2, 2])
        boxes = b.concat([b.map(side, centres, b.map("mul", sizes, 0.5)) for side in ("sub", "add")], -1)
    defaults = ((0, INT64), (0, boxes.dtype), (-np.inf, boxes.dtype))
    scalars = [
        b.cast(b.reshape(limit, ()), dtype) if limit and limit.size != 0 else b.constant(default, dtype)
        for limit, (default, dtype) in zip(limits, defaults, strict=True)
    ]
    return b.apply(NonMaxSuppression(), boxes, scores, *scalars)


def detections(
    b: GraphBuilder,
    offsets: Value,
    scores: Value,
    anchors: Value,
    *,
    scales: tuple[float, float, float, float],
    classes: int,
    most: int,
    labels_per_box: int,
    most_per_class: int | None,
    overlap: float,
    least_score: float,
) -> list[Value]:
    """Boxes, labels and scores, best first and padded with zeros, then the number of boxes; all of them float32.

    Offsets `[1, N, 4+]`, anchors `[N, 4]` and scales are (y, x, height, width). The last `classes` scores of a box
    count. With `most_per_class` each class is suppressed apart; without, all together, by each box's best score.
    """
    if offsets.rank != 3 or scores.rank != 3 or min(classes, most, labels_per_box) < 1:
        raise ModelError(f"cannot find {most} boxes of {classes} classes from {offsets.type} and {scores.type}")
    offsets = b.map("div", b.narrow(b.squeeze(offsets, [0]), 1, 0, 4), b.constant(scales, FLOAT32))
    (shifts, stretches), (centres, sizes) = b.split(offsets, 1, [2, 2]), b.split(anchors, 1, [2, 2])
    centres = b.map("add", b.map("mul", shifts, sizes), centres)
    reach = b.map("mul", b.map("mul", b.map("exp", stretches), 0.5), sizes)
    boxes = b.concat([b.map("sub", centres, reach), b.map("add", centres, reach)], 1)
    scores = b.narrow(b.squeeze(scores, [0]), 1, scores.shape[2] - classes, classes)

    def survivors(by_class: Value, limit: int) -> Value:
        """Rows of (class, box). A score equal to the least one passes."""
        below = np.nextafter(np.float32(least_score), np.float32(-np.inf))
        limits = b.constant(limit, INT64), b.constant(overlap, FLOAT32), b.constant(below)
        rows = b.apply(NonMaxSuppression(), b.unsqueeze(boxes, [0]), b.unsqueeze(by_class, [0]), *limits)
        return b.narrow(rows, 1, 1, 2)

    if most_per_class is None:
        best, labels = b.apply_many(TopK(min(labels_per_box, classes), 1), scores)
        kept = b.narrow(survivors(b.transpose(b.narrow(best, 1, 0, 1), (1, 0)), most), 1, 1, 1)
        count = kept.shape[0]
        best, labels = b.gather(best, kept), b.gather(labels, kept)
        kept = b.expand(kept, (count, best.shape[2]))
    else:
        by_class = b.transpose(scores, (1, 0))
        rows = survivors(by_class, most_per_class)
        count = dims.minimum(rows.shape[0], most)
        best, order = b.apply_many(TopK(count, 0), b.apply(GatherND(), by_class, rows))
        labels, kept = b.split(b.gather(rows, order), 1, [1, 1])

    def padded(rows: Value) -> Value:
        rest = [0] * (rows.rank - 1)
        return b.unsqueeze(b.pad(rows, [0, *rest], [most * labels_per_box - rows.shape[0], *rest]), [0])

    kept, labels, best = (b.reshape(value, [-1]) for value in (kept, b.cast(labels, FLOAT32), best))
    return [padded(b.gather(boxes, kept)), padded(labels), padded(best), b.from_dims([count], dtype=FLOAT32)]
