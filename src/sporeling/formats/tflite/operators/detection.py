"""Box suppression, and the last step of SSD detectors."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from sporeling.formats.composites.detection import detections
from sporeling.formats.tflite.custom_options import named_options
from sporeling.formats.tflite.file import Operator, pick
from sporeling.formats.tflite.table import operator
from sporeling.graph import Value
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.selection import NonMaxSuppression
from sporeling.ops.soft_suppression import SoftSuppression


def _just_below(b: GraphBuilder, x: Value) -> Value:
    """The float32 before `x`, which turns a test for `>` into one for `>=`."""
    step = b.map("max", b.map("mul", b.map("abs", x), 2**-24 * (1 + 2**-23)), float(np.finfo(np.float32).tiny))
    return b.map("sub", x, step)


@operator("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def non_max_suppression(
    b: GraphBuilder, op: Operator, boxes: Value, scores: Value, count: Value, overlap: Value, least: Value,
    sigma: Value | None = None,
) -> list[Value]:  # fmt: skip
    most = pick(b.dims(count), 0, "count")
    if sigma is None or (sigma.data is not None and not sigma.data.any()):
        limits = [b.reshape(x, ()) for x in (b.cast(count, np.int64), _just_below(b, overlap), least)]
        rows = b.apply(NonMaxSuppression(), b.unsqueeze(boxes, [0]), b.unsqueeze(scores, [0, 1]), *limits)
        kept = b.gather(rows, b.constant(2), 1)
        scores = b.gather(scores, kept)
    else:
        limits = [b.reshape(x, ()) for x in (count, overlap, least, sigma)]
        kept, scores = b.apply_many(SoftSuppression(), boxes, scores, *limits)
    columns = [b.cast(kept, np.int32), *([scores] if sigma else [])]
    padded = (b.reshape(b.pad(column, [0], [most - kept.size]), [most]) for column in columns)
    return [*padded, b.from_dims(kept.shape, (), np.dtype(np.int32))]


@operator("TFLite_Detection_PostProcess")
def detection_postprocess(b: GraphBuilder, op: Operator, offsets: Value, scores: Value, anchors: Value) -> list[Value]:
    given = defaultdict(float, {"detections_per_class": 100.0} | named_options(op))
    return detections(
        b,
        offsets,
        scores,
        anchors,
        scales=(given["y_scale"], given["x_scale"], given["h_scale"], given["w_scale"]),
        classes=int(given["num_classes"]),
        most=int(given["max_detections"]),
        labels_per_box=int(given["max_classes_per_detection"]),
        most_per_class=int(given["detections_per_class"]) if given["use_regular_nms"] else None,
        overlap=given["nms_iou_threshold"],
        least_score=given["nms_score_threshold"],
    )
