"""Matrix products."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sporeling.errors import ModelError
from sporeling.graph import Array, Check, Dim, Op, TensorType
from sporeling.ops.numpy_math import widen
from sporeling.ops.reduction import Softmax
from sporeling.ops.shapes import broadcast_shapes, expect_float, expect_same_dtype


@dataclass(frozen=True)
class MatMul(Op):
    """`[..., M, K] @ [..., K, N]`. Batch dimensions broadcast."""

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        expect_same_dtype(a, b)
        if min(a.rank, b.rank) < 2:
            raise ModelError(f"expected matrices, got {a} and {b}")
        return a.with_shape((*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))

    def requires(self, a: TensorType, b: TensorType) -> Iterator[Check]:
        yield Check(a.shape[-1], "==", b.shape[-2], "the last dimension of the left matrix")

    def flops(self, a: TensorType, b: TensorType) -> Dim:
        return 2 * self.infer(a, b).size * a.shape[-1]

    def reference(self, a: Array, b: Array) -> Array:
        return np.matmul(widen(a), widen(b)).astype(a.dtype, copy=False)


@dataclass(frozen=True)
class Attention(Op):
    """`softmax(scale * q @ k^T + bias) @ v`, for q `[..., S, D]`, k `[..., T, D]` and v `[..., T, E]`.

    Batch dimensions broadcast, which is how grouped heads share keys. The optional bias broadcasts to `[..., S, T]`.
    With `causal`, query i sees the keys up to `i + causal`. A row that sees no key gives NaN, or 0 with `zero_masked`.
    With `zero_nan`, weights that are NaN for any reason count as 0.
    """

    scale: float
    causal: Dim | None = None
    zero_masked: bool = False
    zero_nan: bool = False

    def infer(self, q: TensorType, k: TensorType, v: TensorType, *bias: TensorType) -> TensorType:
        expect_float(q)
        expect_same_dtype(q, k, v, *bias)
        if min(q.rank, k.rank, v.rank) < 2:
            raise ModelError(f"expected matrices, got {q}, {k} and {v}")
        batch = broadcast_shapes(*(x.shape[:-2] for x in (q, k, v, *bias)))
        return q.with_shape((*batch, q.shape[-2], v.shape[-1]))

    def requires(self, q: TensorType, k: TensorType, v: TensorType, *bias: TensorType) -> Iterator[Check]:
        yield Check(k.shape[-1], "==", q.shape[-1], "the size of a key")
        yield Check(v.shape[-2], "==", k.shape[-2], "the number of values")

    def flops(self, q: TensorType, k: TensorType, v: TensorType, *bias: TensorType) -> Dim:
        rows = self.infer(q, k, v, *bias)
        return 2 * rows.with_dim(rows.rank - 1, k.shape[-2]).size * (q.shape[-1] + v.shape[-1])

    def reference(self, q: Array, k: Array, v: Array, *bias: Array) -> Array:
        scores = widen(q) @ np.swapaxes(widen(k), -1, -2) * self.scale + sum(map(widen, bias))
        if isinstance(self.causal, int):
            scores = np.where(np.tri(q.shape[-2], k.shape[-2], self.causal, bool), scores, -np.inf)
        weights = Softmax(scores.ndim - 1).reference(scores)
        if self.zero_masked:
            weights = np.where(np.all(scores == -np.inf, -1, keepdims=True), 0, weights)
        if self.zero_nan:
            weights = np.where(np.isnan(weights), 0, weights)
        return (weights @ widen(v)).astype(q.dtype)
