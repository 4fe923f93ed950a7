"""Transcendental functions on float32 vectors. Errors are in units in the last place (ULP).

Subnormal arguments and results count as zero.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from sporeling.backends.cpu.ir import Val
from sporeling.backends.cpu.numerics import coefficients
from sporeling.graph.types import FLOAT32, FLOAT64, INT32, INT64

LARGEST_ANGLE = 1e6

_LN2 = math.log(2)
_LN2_HIGH = round(_LN2 * 2**15) / 2**15  # short enough that its product with an exponent is exact
_PI_HIGH = round(math.pi * 2**30) / 2**30
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)  # the sine is what float64 lacks of pi
_ROOT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))
_SMALLEST = float(np.finfo(np.float32).smallest_normal)
# Adding one of these rounds to a whole number, and leaves that number in the low bits.
_ROUNDER, _WIDE_ROUNDER = 1.5 * 2**23, 1.5 * 2**52


def polynomial(x: Val, terms: Sequence[float], *, abreast: bool = False) -> Val:
    total = x.like(terms[-1])
    for term in reversed(terms[:-1]):
        total = x.function.fma(total, x, term)
        if abreast:
            total = x.function.abreast(total)
    return total


def exp(x: Val) -> Val:
    """Within 3 ULP, in 13 instructions. Results below 1.7e-38 are zero."""
    half_power, rest = _split_exponent(x.function.clamp(x, -87.3, 89.0), -1)
    return polynomial(rest, [2 * term for term in (1, *coefficients.EXP)]) * half_power


def exp_nonpositive(x: Val) -> Val:
    """For x <= 0, in 11 instructions: within 3 ULP down to -10, and 7 beyond."""
    power, rest = _split_exponent(x.function.maximum(-88.0, x), 0, roughly=x.function.target.has_fma)
    return polynomial(rest, (1, *coefficients.EXP), abreast=True) * power


def expm1(x: Val) -> Val:
    """Within 3 ULP."""
    f = x.function
    half_power, rest = _split_exponent(f.clamp(x, -20.0, 89.0), -1)
    small = f.fma(rest * rest, polynomial(rest, coefficients.EXPM1), rest)
    return f.select((x * x).eq(0), x, f.fma(half_power, small, half_power - 0.5) * 2)


def _split_exponent(x: Val, shift: int, *, roughly: bool = False) -> tuple[Val, Val]:
    """`2 ** (n + shift)` and `x - n * ln 2`, for the nearest n. The power is zero at an exponent of -127."""
    f, rounder = x.function, _ROUNDER + 127 + shift
    rounded = f.fma(x, 1 / _LN2, rounder)
    n = rounded - rounder
    rest = f.fma(n, -_LN2, x) if roughly else f.fma(n, _LN2_HIGH - _LN2, f.fma(n, -_LN2_HIGH, x))
    return (rounded.bits_as(INT32) << 23).bits_as(FLOAT32), rest


def log(x: Val) -> Val:
    """Within 2 ULP."""
    f = x.function
    exponent, mantissa = _split_mantissa(x)
    n, rest = exponent.to(FLOAT32), mantissa - 1
    small = f.fma(rest * rest, polynomial(rest, coefficients.LOG), f.fma(n, _LN2 - _LN2_HIGH, rest))
    return f.select(x < 0, math.nan, _with_log_edges(x, f.fma(n, _LN2_HIGH, small)))


def log1p(x: Val) -> Val:
    """Within 3 ULP."""
    f, rounded = x.function, x + 1
    lost = (x - (rounded - 1)) / rounded
    return f.select(rounded.eq(1), x, log(rounded) + f.select(lost.eq(lost), lost, 0.0))


def _split_mantissa(x: Val) -> tuple[Val, Val]:
    """n and m with `x = m * 2 ** n`, where m lies between the roots of 1/2 and 2."""
    bits = x.bits_as(INT32)
    exponent = (bits - _ROOT_HALF_BITS) >> 23
    return exponent, (bits - (exponent << 23)).bits_as(FLOAT32)


def _with_log_edges(x: Val, logarithm: Val) -> Val:
    f = x.function
    return f.select(x < _SMALLEST, -math.inf, f.select(x < math.inf, logarithm, x.to(logarithm.dtype)))


def power_of_magnitude(magnitude: Val, exponent: Val) -> Val:
    """Within 1 ULP, and exact where float32 holds the result: the work is done in float64, with Taylor series."""
    f = magnitude.function
    whole, mantissa = (part.to(FLOAT64) for part in _split_mantissa(magnitude))
    s = (mantissa - 1) / (mantissa + 1)
    log2 = f.fma(s, polynomial(s * s, [2 / _LN2 / odd for odd in range(1, 15, 2)]), whole)
    y = f.clamp(_with_log_edges(magnitude, log2) * exponent.to(FLOAT64), -200.0, 200.0)
    rounded = y + (_WIDE_ROUNDER + 1023)
    rest = y - (rounded - (_WIDE_ROUNDER + 1023))
    fraction = polynomial(rest, [_LN2**n / math.factorial(n) for n in range(9)])
    result = (fraction * (rounded.bits_as(INT64) << 52).bits_as(FLOAT64)).to(FLOAT32)
    return f.select(magnitude.eq(1) | exponent.eq(0), 1.0, result)


def sine(x: Val, half_turns: float) -> Val:
    """`sin(x + half_turns * pi)`, within 3 ULP up to `LARGEST_ANGLE`."""
    f, wide = x.function, x.to(FLOAT64)
    rounded = f.fma(wide, 1 / math.pi, half_turns) + _WIDE_ROUNDER
    n = rounded - _WIDE_ROUNDER - half_turns
    rest = (wide - n * _PI_HIGH - n * _PI_LOW).to(FLOAT32)
    square = rest * rest
    result = f.intrinsic("copysign", f.fma(rest * square, polynomial(square, coefficients.SIN), rest), rest)
    return (result.bits_as(INT32) ^ (rounded.bits_as(INT64).to(INT32) << 31)).bits_as(FLOAT32)


def tanh(x: Val) -> Val:
    """Within 7 ULP, in 13 instructions; never beyond 1, and exactly 1 far out."""
    return _saturating(x, coefficients.TANH_ABOVE, coefficients.TANH_BELOW, coefficients.TANH_LIMITS)


def erf(x: Val) -> Val:
    """Within 8 ULP, in 15 instructions; never beyond 1, and exactly 1 far out."""
    return _saturating(x, coefficients.ERF_ABOVE, coefficients.ERF_BELOW, coefficients.ERF_LIMITS)


def _saturating(x: Val, above: Sequence[float], below: Sequence[float], limits: Sequence[float]) -> Val:
    limit = limits[x.function.target.has_fma]
    x = x.function.clamp(x, -limit, limit)
    square = x * x
    return x * polynomial(square, above) / polynomial(square, below)
