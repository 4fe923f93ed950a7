"""Random numbers. Each is a hash of a key and its place, so that they can be made in any order."""

from __future__ import annotations

import math
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from sporeling.errors import ModelError
from sporeling.graph import Array, Check, DType, Op, Shape, TensorType
from sporeling.graph.types import FLOAT32, is_float
from sporeling.ops.numpy_math import NumpyMath, working_dtype
from sporeling.ops.shapes import numbers, sizes_not_negative

UINT64 = np.dtype(np.uint64)


@dataclass(frozen=True)
class Random(Op):
    """Uniform on [0, 1), or standard normal. With a `seed` every run gives the same numbers, without one new ones."""

    distribution: Literal["uniform", "normal"]
    shape: Shape
    dtype: DType = FLOAT32
    seed: float | None = None
    pure = False

    def infer(self) -> TensorType:
        if not is_float(self.dtype):
            raise ModelError(f"random numbers must be floats, got {self.dtype}")
        return TensorType(self.dtype, self.shape)

    def requires(self) -> Iterator[Check]:
        return sizes_not_negative(self.shape)

    def new_key(self) -> int:
        return secrets.randbits(64) if self.seed is None else int(np.float64(self.seed).view(np.uint64))

    def compute(self, m: Any, key: Any, place: Any) -> Any:
        """The number at `place`, over the namespace `m` of elementwise formulas. Both arguments are uint64."""
        import ml_dtypes

        bits, dtype = _scramble(m, _scramble(m, key) + place * m.like(place, 0x9E3779B97F4A7C15)), self.dtype

        def fraction(bits: Any, digits: int) -> Any:
            return m.cast(m.shift_right(bits, m.like(bits, 64 - digits)), working_dtype(dtype)) * 2.0**-digits

        if self.distribution == "uniform":  # no more digits than the type holds, so that none rounds up to 1
            return fraction(bits, ml_dtypes.finfo(dtype).nmant + 1)
        radius = m.sqrt(m.log(1 - fraction(bits, 24)) * -2)
        return radius * m.cos(fraction(m.shift_left(bits, m.like(bits, 24)), 24) * math.tau)

    def reference(self) -> Array:
        shape = numbers(self.shape)
        key, places = np.array([self.new_key()], UINT64), np.arange(math.prod(shape), dtype=UINT64)
        return self.compute(NumpyMath, key, places).astype(self.dtype).reshape(shape)


def _scramble(m: Any, bits: Any) -> Any:
    """SplitMix64's output function."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ m.shift_right(bits, m.like(bits, shift))) * m.like(bits, factor)
    return bits ^ m.shift_right(bits, m.like(bits, 31))
