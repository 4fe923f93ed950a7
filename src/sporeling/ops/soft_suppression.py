"""Soft non-maximum suppression, which lowers the scores of overlapping boxes rather than dropping them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sporeling.graph import Array, Check, TensorType
from sporeling.graph.types import INT64
from sporeling.ops.selection import Counted
from sporeling.ops.shapes import expect_float, expect_rank, expect_same_dtype


@dataclass(frozen=True)
class SoftSuppression(Counted):
    """Gives the int64 numbers of the boxes that are kept, best first, and their lowered scores.

    Takes boxes `[N, 4]` as two opposite corners, scores `[N]`, and scalars: the most boxes, the overlap from which a
    box is dropped, the score that a box must exceed, and sigma. Each box that is kept multiplies the others' scores by
    `exp(-overlap^2 / (2 * sigma))`, if sigma is positive.
    """

    folds = False

    def infer(self, boxes: TensorType, scores: TensorType, *scalars: TensorType) -> tuple[TensorType, TensorType]:
        expect_float(boxes)
        expect_same_dtype(boxes, scores, *scalars[1:])
        expect_rank(boxes, 2, "the boxes")
        expect_rank(scores, 1, "the scores")
        return TensorType(INT64, (self.count,)), scores.with_shape((self.count,))

    def requires(self, boxes: TensorType, scores: TensorType, *scalars: TensorType) -> Iterator[Check]:
        yield Check(boxes.shape[1], "==", 4, "the number of coordinates of a box")
        yield Check(scores.shape[0], "==", boxes.shape[0], "the number of scores")

    def reference(
        self, boxes: Array, scores: Array, most: Array, limit: Array, least: Array, sigma: Array
    ) -> tuple[Array, Array]:
        low, high = np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])
        areas, scores, left = (high - low).prod(-1), scores.copy(), np.arange(len(scores))
        kept: list[int] = []
        while len(left := left[scores[left] > least]) and len(kept) < most:
            kept.append(best := left[scores[left].argmax()])
            left = left[left != best]
            shared = np.maximum(np.minimum(high[best], high[left]) - np.maximum(low[best], low[left]), 0).prod(-1)
            overlaps = np.where(shared > 0, shared / (areas[best] + areas[left] - shared), 0)
            if sigma > 0:
                scores[left] *= np.exp(-0.5 / sigma * overlaps * overlaps)
            left = left[overlaps < limit]
        return np.array(kept, INT64), scores[kept]
