"""Operators that pick elements by their values. Most give a length that only the data decides."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from sporeling.graph import Array, Check, Dim, Expr, Op, TensorType
from sporeling.graph.dims import symbol
from sporeling.graph.types import INT64, STRING, is_float
from sporeling.ops.numpy_math import widen
from sporeling.ops.shapes import expect_float, expect_rank, expect_same_dtype, numbers


@dataclass(frozen=True)
class TopK(Op):
    """The `k` largest (or smallest) values along `axis`, in order, and their int64 positions.

    Of equal values the earlier comes first. NaN is the largest.
    """

    k: Dim
    axis: int
    largest: bool = True

    def infer(self, x: TensorType) -> tuple[TensorType, TensorType]:
        values = x.with_dim(self.axis, self.k)
        return values, TensorType(INT64, values.shape)

    def requires(self, x: TensorType) -> Iterator[Check]:
        yield Check(self.k, ">=", 0, "k")
        yield Check(x.shape[self.axis], ">=", self.k, f"the length of axis {self.axis}")

    def reference(self, x: Array) -> tuple[Array, Array]:
        if self.largest:
            backwards = np.argsort(np.flip(widen(x), self.axis), self.axis, kind="stable")
            order = x.shape[self.axis] - 1 - np.flip(backwards, self.axis)
        else:
            order = np.argsort(widen(x), self.axis, kind="stable")
        positions = order.take(np.arange(*numbers([self.k])), self.axis).astype(np.int64)
        return np.take_along_axis(x, positions, self.axis), positions


@dataclass(frozen=True)
class Counted(Op):
    """An operator whose results have the length `count`, which it finds while running."""

    count: Expr = field(default_factory=symbol, kw_only=True)

    @property
    def binds(self) -> tuple[Expr, ...]:
        return (self.count,)


@dataclass(frozen=True)
class NonZero(Counted):
    """The coordinates of the elements that are not zero, as `[count, rank]`."""

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(INT64, (self.count, x.rank))

    def reference(self, x: Array) -> Array:
        return np.argwhere(x).astype(np.int64)


@dataclass(frozen=True)
class Unique(Counted):
    """The distinct slices along axis 0, ascending or as they first occur. All NaNs are equal, and the largest.

    Gives int64 vectors: where each first occurs, which of them each slice is, and how often each occurs.
    """

    ascending: bool = True

    def infer(self, x: TensorType) -> tuple[TensorType, TensorType, TensorType]:
        expect_rank(x, 2, "the input")
        return TensorType(INT64, (self.count,)), TensorType(INT64, x.shape[:1]), TensorType(INT64, (self.count,))

    def reference(self, x: Array) -> tuple[Array, Array, Array]:
        plain = x.astype(str) if x.dtype == STRING else widen(x) if is_float(x.dtype) else x
        ranks = np.unique(plain, return_inverse=True)[1].reshape(x.shape)
        _, first, inverse, counts = np.unique(ranks, True, True, True, axis=0)
        order = np.arange(len(first)) if self.ascending else np.argsort(first)
        results = first[order], np.argsort(order)[inverse.ravel()], counts[order]
        return results[0].astype(np.int64), results[1].astype(np.int64), results[2].astype(np.int64)


@dataclass(frozen=True)
class NonMaxSuppression(Counted):
    """Greedy selection for each image and class, as rows of (image, class, box).

    Takes boxes `[B, N, 4]` as two opposite corners (y, x, y, x), scores `[B, C, N]`, and scalars: the most boxes for
    each class (int64), the overlap above which a box is dropped, and the score that a box must exceed.
    """

    def infer(self, boxes: TensorType, scores: TensorType, *scalars: TensorType) -> TensorType:
        expect_float(boxes)
        expect_same_dtype(boxes, scores, *scalars[1:])
        expect_rank(boxes, 3, "the boxes")
        expect_rank(scores, 3, "the scores")
        return TensorType(INT64, (self.count, 3))

    def requires(self, boxes: TensorType, scores: TensorType, *scalars: TensorType) -> Iterator[Check]:
        yield Check(boxes.shape[2], "==", 4, "the number of coordinates of a box")
        yield Check(scores.shape[0], "==", boxes.shape[0], "the batch size of the scores")
        yield Check(scores.shape[2], "==", boxes.shape[1], "the number of scores of a class")

    def reference(self, boxes: Array, scores: Array, most: Array, overlap: Array, least: Array) -> Array:
        low, high = np.minimum(boxes[..., :2], boxes[..., 2:]), np.maximum(boxes[..., :2], boxes[..., 2:])
        areas = (high - low).prod(-1)
        rows = []
        for image, label in np.ndindex(*scores.shape[:2]):
            order = np.argsort(-scores[image, label], kind="stable")
            left = order[scores[image, label, order] > least]
            for _ in range(min(int(most), len(left))):
                if not len(left):
                    break
                best, left = left[0], left[1:]
                rows.append((image, label, best))
                sides = np.minimum(high[image, best], high[image, left]) - np.maximum(
                    low[image, best], low[image, left]
                )
                shared = np.maximum(sides, 0).prod(-1)
                left = left[~(shared / (areas[image, best] + areas[image, left] - shared) > overlap)]
        return np.array(rows, np.int64).reshape(-1, 3)
