"""Pooling whose windows, or whose results, are places in an image."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sporeling.errors import ModelError, RunError
from sporeling.graph import Array, Check, Op, TensorType
from sporeling.graph.types import INT64, is_integer
from sporeling.ops.formulas import FORMULAS
from sporeling.ops.numpy_math import NumpyMath, widen
from sporeling.ops.reduction import extreme
from sporeling.ops.shapes import expect_float, expect_rank
from sporeling.ops.windows import Pool, Window, taps

_MOST_SAMPLES = 2**12  # along one side of a region


@dataclass(frozen=True)
class PoolPlaces(Op):
    """Where in its plane each window of a max pool finds its first largest element, as a flat int64 index."""

    windows: tuple[Window, ...]
    column_major: bool = False
    folds = False

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(INT64, Pool("max", self.windows).infer(x).shape)

    def requires(self, x: TensorType) -> Iterator[Check]:
        return Pool("max", self.windows).requires(x)

    def reference(self, x: Array) -> Array:
        wide, plane = widen(x), x.shape[1:-1]
        numbered = np.arange(math.prod(plane)).reshape(plane, order="F" if self.column_major else "C")[None, ..., None]
        largest = Pool("max", self.windows).reference(wide)
        found = np.full(largest.shape, -1, INT64)
        lowest = extreme(wide.dtype, highest=False)
        for (_, seen), (_, places) in zip(taps(wide, self.windows, lowest), taps(numbered, self.windows, -1)):
            found = np.where((found < 0) & ((seen == largest) | (seen != seen)), places, found)
        return found


@dataclass(frozen=True)
class _RegionOp(Op):
    """`(x [N, C, H, W], boxes [R, 4] as (x, y, x, y), images [R])` gives `[R, C, *size]`."""

    size: tuple[int, int]
    scale: float
    folds = False

    def infer(self, x: TensorType, boxes: TensorType, images: TensorType) -> TensorType:
        expect_float(x)
        expect_float(boxes)
        if not is_integer(images.dtype):
            raise ModelError(f"the batch indices must be integers, got {images.dtype}")
        for type_, rank, subject in ((x, 4, "the input"), (boxes, 2, "the boxes"), (images, 1, "the batch indices")):
            expect_rank(type_, rank, subject)
        return x.with_shape((boxes.shape[0], x.shape[1], *self.size))

    def requires(self, x: TensorType, boxes: TensorType, images: TensorType) -> Iterator[Check]:
        yield Check(min(self.size), ">=", 1, "the size of the result")
        yield Check(x.shape[2] * x.shape[3], ">=", 1, "the number of pixels")
        yield Check(boxes.shape[1], "==", 4, "the number of coordinates of a box")
        yield Check(images.shape[0], "==", boxes.shape[0], "the number of batch indices")

    def reference(self, x: Array, boxes: Array, images: Array) -> Array:
        result = np.zeros((len(boxes), x.shape[1], *self.size), x.dtype)
        for pooled, box, image in zip(result, widen(boxes) * self.scale, images):
            if not 0 <= image < len(x) or not np.isfinite(box).all():
                raise RunError(f"the box {box.tolist()} of image {image} is not in a batch of {len(x)}")
            pooled[...] = self.pool(widen(x[int(image)]), box[[1, 0]], box[[3, 2]])
        return result

    def pool(self, image: Array, start: Array, end: Array) -> Array:
        raise NotImplementedError


@dataclass(frozen=True)
class RoiPool(_RegionOp):
    """The largest of the whole pixels that each bin touches; 0 if there are none."""

    def pool(self, image: Array, start: Array, end: Array) -> Array:
        first, last = (FORMULAS["round_away"].compute(NumpyMath, corner) for corner in (start, end))
        step = np.maximum(last - first + 1, 1) / np.array(self.size, start.dtype)
        result = np.zeros((len(image), *self.size), image.dtype)
        for place in np.ndindex(*self.size):
            at = np.array(place, start.dtype)
            edges = np.floor(at * step) + first, np.ceil((at + 1) * step) + first
            (top, left), (bottom, right) = np.clip(edges, 0, image.shape[1:]).astype(int)
            if top < bottom and left < right:
                result[:, *place] = image[:, top:bottom, left:right].max((1, 2))
        return result


@dataclass(frozen=True)
class RoiAlign(_RegionOp):
    """Combines `samples` by `samples` interpolated points in each bin; with 0, about one for each pixel."""

    function: Literal["mean", "max"]
    samples: int
    half_pixel: bool

    def pool(self, image: Array, start: Array, end: Array) -> Array:
        start, extent = (start - 0.5, end - start) if self.half_pixel else (start, np.maximum(end - start, 1))
        rows, columns = map(self._neighbours, start, extent, self.size, image.shape[1:])
        # For each of a point's four neighbours: [C, bins, points, bins, points]
        shares = [
            image[:, y][..., x] * y_weights[:, :, None, None] * x_weights
            for y, y_weights in rows
            for x, x_weights in columns
        ]
        if not shares[0].size:
            return np.zeros((len(image), *self.size))
        return np.sum(shares, 0).mean((2, 4)) if self.function == "mean" else np.max(shares, (0, 3, 5))

    def _neighbours(self, start: float, extent: float, bins: int, length: int) -> list[tuple[Array, Array]]:
        count = self.samples if self.samples > 0 else max(math.ceil(extent / bins), 0)
        if count > _MOST_SAMPLES:
            raise RunError(f"a box needs {count} samples along the side of a bin, more than {_MOST_SAMPLES}")
        points = start + (np.arange(bins)[:, None] + (np.arange(count) + 0.5) / count) * extent / bins
        inside, points = (points >= -1) & (points <= length), np.clip(points, 0, length - 1)
        low = points.astype(np.int64)
        return [(low, (1 - points + low) * inside), (np.minimum(low + 1, length - 1), (points - low) * inside)]
