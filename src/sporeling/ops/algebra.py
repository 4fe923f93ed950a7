"""Fourier transforms, determinants and inverses."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sporeling.errors import ModelError, RunError
from sporeling.graph import Array, Check, Dim, Op, TensorType
from sporeling.ops.numpy_math import precise, widen
from sporeling.ops.shapes import expect_float, numbers


@dataclass(frozen=True)
class Fourier(Op):
    """Along `axis`, cut or padded to `length`. The last axis holds a real part, and an imaginary one if it is 2 long.

    A `onesided` spectrum is the first half of that of a real signal.
    """

    axis: int
    length: Dim
    inverse: bool = False
    onesided: bool = False

    def infer(self, x: TensorType) -> TensorType:
        expect_float(x)
        if self.axis >= x.rank - 1:
            raise ModelError("the last axis holds the parts of complex numbers, and cannot be transformed")
        count = self.length // 2 + 1 if self.onesided and not self.inverse else self.length
        return x.with_dim(self.axis, count).with_dim(x.rank - 1, 1 if self.onesided and self.inverse else 2)

    def requires(self, x: TensorType) -> Iterator[Check]:
        yield Check(self.length, ">=", 1, "the length of the transform")
        yield Check((x.shape[-1] + 1) // 2, "==", 1, "the number of complex numbers along the last axis")

    def reference(self, x: Array) -> Array:
        signal, (length,) = widen(x) @ np.array([1, 1j], np.complex64)[: x.shape[-1]], numbers([self.length])
        if self.inverse and self.onesided:
            return np.fft.irfft(signal, length, self.axis)[..., None].astype(x.dtype)
        result = (np.fft.ifft if self.inverse else np.fft.fft)(signal, length, self.axis)
        if self.onesided:
            result = result.take(np.arange(length // 2 + 1), self.axis)
        return np.stack([result.real, result.imag], -1).astype(x.dtype)


@dataclass(frozen=True)
class _OfSquareMatrices(Op):
    def infer(self, x: TensorType) -> TensorType:
        expect_float(x)
        if x.rank < 2:
            raise ModelError(f"expected matrices, got {x}")
        return x

    def requires(self, x: TensorType) -> Iterator[Check]:
        yield Check(x.shape[-1], "==", x.shape[-2], "the number of columns")


@dataclass(frozen=True)
class Determinant(_OfSquareMatrices):
    def infer(self, x: TensorType) -> TensorType:
        return super().infer(x).with_shape(x.shape[:-2])

    def reference(self, x: Array) -> Array:
        return np.asarray(np.linalg.det(precise(x))).astype(x.dtype)


@dataclass(frozen=True)
class Inverse(_OfSquareMatrices):
    def reference(self, x: Array) -> Array:
        try:
            return np.linalg.inv(precise(x)).astype(x.dtype)
        except np.linalg.LinAlgError as error:
            raise RunError("the matrix has no inverse") from error
