"""The primitives of elementwise formulas, in NumPy. This class defines what each of them means."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from sporeling.graph import Array, DType
from sporeling.graph.types import FLOAT32, is_float


def working_dtype(dtype: DType) -> DType:
    """Floats narrower than float32 are computed in float32, and rounded when they are stored."""
    return FLOAT32 if is_float(dtype) and dtype.itemsize < 4 else dtype


def widen(x: Array) -> Array:
    return x.astype(working_dtype(x.dtype), copy=False)


class NumpyMath:
    """A back end offers the same names over its own values, which also have `+ - * / < <= > >= & | ^ ~`."""

    exp, log, log1p, expm1, sqrt = np.exp, np.log, np.log1p, np.expm1, np.sqrt
    sin, cos, tan, asin, acos, atan, atan2 = np.sin, np.cos, np.tan, np.arcsin, np.arccos, np.arctan, np.arctan2
    sinh, cosh, tanh, asinh, acosh, atanh = np.sinh, np.cosh, np.tanh, np.arcsinh, np.arccosh, np.arctanh
    floor, ceil, trunc, rint, abs = np.floor, np.ceil, np.trunc, np.rint, np.abs
    minimum, maximum = np.minimum, np.maximum  # NaN wins
    equal, not_equal = np.equal, np.not_equal
    fmod, mod = np.fmod, np.mod  # the sign of the dividend, and of the divisor; an integer modulo 0 is 0
    shift_left, shift_right = np.left_shift, np.right_shift
    where = staticmethod(np.where)

    @staticmethod
    def is_float(x: Array) -> bool:
        return is_float(x.dtype)

    @staticmethod
    def like(x: Array, number: float) -> Array:
        return np.asarray(number, x.dtype)

    @staticmethod
    def erf(x: Array) -> Array:
        return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)

    @staticmethod
    def divide(a: Array, b: Array) -> Any:
        """Integers round towards zero, and give 0 when divided by 0."""
        return a / b if is_float(a.dtype) else (a - np.fmod(a, b)) // b

    @staticmethod
    def pow(a: Array, b: Array) -> Any:
        """A negative power of an integer rounds towards zero."""
        if is_float(a.dtype):
            # For one exponent of 0.5 NumPy takes the root, which has no answer for minus infinity.
            return np.power(np.where((a == -np.inf) & (b == 0.5), -a, a), b)
        return np.where(b < 0, np.where(np.abs(a) == 1, np.power(a, b & 1), 0), np.power(a, np.maximum(b, 0)))

    @staticmethod
    def cast(x: Array, dtype: DType) -> Array:
        """Floats become integers by truncation. What exceeds int32 (int64 for wide results) saturates; NaN gives 0."""
        if x.dtype.kind == "c" and dtype.kind not in "bc":
            x = x.real
        if not (is_float(x.dtype) and dtype.kind in "iu"):  # integers narrower than a byte follow `ml_dtypes`
            return x.astype(dtype)
        wide = np.iinfo(np.int32 if dtype.itemsize < 4 else dtype)
        x = np.trunc(x.astype(np.float64))
        inside = np.where((x > wide.min) & (x < wide.max), x, 0).astype(wide.dtype)
        return np.where(x >= wide.max, wide.max, np.where(x <= wide.min, wide.min, inside)).astype(dtype)


def precise(x: Array) -> Array:
    """Long sums are taken in float64, so that the reference is the better side of every comparison."""
    return x.astype(np.float64) if is_float(x.dtype) else x
