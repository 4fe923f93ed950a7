"""The primitives of elementwise formulas (see `NumpyMath`), on generated values. No operand makes one trap."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from sporeling.backends.cpu.ir import Function, Val, is_narrow
from sporeling.backends.cpu.numerics import approximations
from sporeling.backends.cpu.numerics.narrow_floats import narrowed
from sporeling.graph import DType
from sporeling.graph.types import BOOL, FLOAT32, INT32


def _library(name: str, approximation: Callable[..., Val] | None = None) -> Callable[..., Val]:
    """A function of the C library, unless the operands are float32 and we have an `approximation`."""

    def method(self: VectorMath, *operands: Val) -> Val:
        if approximation and operands[0].dtype == FLOAT32:
            return approximation(*operands)
        return self._lane_by_lane(name, *operands)

    return method


class VectorMath:
    exp, expm1 = _library("exp", approximations.exp), _library("expm1", approximations.expm1)
    log, log1p = _library("log", approximations.log), _library("log1p", approximations.log1p)
    tanh, erf = _library("tanh", approximations.tanh), _library("erf", approximations.erf)
    exp_nonpositive = _library("exp", approximations.exp_nonpositive)
    tan, asin, acos, atan, atan2 = map(_library, ("tan", "asin", "acos", "atan", "atan2"))
    sinh, cosh, asinh, acosh, atanh = map(_library, ("sinh", "cosh", "asinh", "acosh", "atanh"))

    def __init__(self, function: Function) -> None:
        self.f = function

    def is_float(self, x: Val) -> bool:
        return x.is_float

    def like(self, x: Val, number: float) -> Val:
        return x.like(number)

    def where(self, condition: Val, a: Val, b: Val) -> Val:
        return self.f.select(condition, a, b)

    def equal(self, a: Val, b: Val) -> Val:
        return a.eq(b)

    def not_equal(self, a: Val, b: Val) -> Val:
        return a.ne(b)

    def cast(self, x: Val, dtype: DType) -> Val:
        if is_narrow(dtype):
            return x if x.dtype == dtype else narrowed(x, dtype)
        if not x.is_float or dtype.kind not in "iu":
            return x.to(dtype)
        wide = INT32 if dtype.itemsize < 4 else dtype
        limits = np.iinfo(wide)
        whole = self.f.select(x >= float(limits.max + 1), limits.max, self.f.maximum(float(limits.min), x).to(wide))
        return self.f.select(x.ne(x), 0, whole).to(dtype)

    def abs(self, x: Val) -> Val:
        return self.f.intrinsic("fabs", x) if x.is_float else self.f.select(x < 0, -x, x)

    def sqrt(self, x: Val) -> Val:
        return self.f.intrinsic("sqrt", x)

    def minimum(self, a: Val, b: Val) -> Val:
        return self._extreme("minimum", a, b)

    def maximum(self, a: Val, b: Val) -> Val:
        return self._extreme("maximum", a, b)

    def _extreme(self, name: str, a: Val, b: Val) -> Val:
        architecture = self.f.target.architecture
        if (architecture == "aarch64" and a.is_float) or (architecture == "arm" and a.dtype == FLOAT32 and a.lanes > 1):
            return self.f.intrinsic(name, a, b)
        picked: Val = getattr(self.f, name)(a, b)
        return self.f.select(a.ne(a), a, picked) if a.is_float else picked

    # Rounding. SSE2 and 32-bit NEON have no instruction for it.

    def rint(self, x: Val) -> Val:
        if self.f.target.rounds_floats:
            return self.f.intrinsic("roundeven", x)
        size, all_whole = self.abs(x), 2.0 ** np.finfo(x.dtype).nmant
        return self.f.select(size < all_whole, self._signed_as(size + all_whole - all_whole, x), x)

    def floor(self, x: Val) -> Val:
        if self.f.target.rounds_floats:
            return self.f.intrinsic("floor", x)
        nearest = self.rint(x)
        return self.f.select(nearest > x, nearest - 1, nearest)

    def ceil(self, x: Val) -> Val:
        return self.f.intrinsic("ceil", x) if self.f.target.rounds_floats else -self.floor(-x)

    def trunc(self, x: Val) -> Val:
        if self.f.target.rounds_floats:
            return self.f.intrinsic("trunc", x)
        return self._signed_as(self.floor(self.abs(x)), x)

    def _signed_as(self, size: Val, sign: Val) -> Val:
        return self.f.intrinsic("copysign", size, sign)

    # Division

    def divide(self, a: Val, b: Val) -> Val:
        if a.is_float:
            return a / b
        odd = self._traps(b)
        return self.f.select(odd, a * b, a.divided(self.f.select(odd, 1, b)))

    def fmod(self, a: Val, b: Val) -> Val:
        if a.is_float:
            return self._lane_by_lane("fmod", a, b)
        divisor = self.f.select(self._traps(b), 1, b)
        return a - a.divided(divisor) * divisor

    def mod(self, a: Val, b: Val) -> Val:
        rest = self.fmod(a, b)
        rest = self.f.select(rest.ne(0) & ((rest < 0) ^ (b < 0)), rest + b, rest)
        return self._signed_as(rest, b) if a.is_float else rest

    def _traps(self, divisor: Val) -> Val:
        return divisor.eq(0) | divisor.eq(-1) if divisor.dtype.kind == "i" else divisor.eq(0)

    # Shifts

    def shift_left(self, a: Val, b: Val) -> Val:
        if a.dtype == BOOL:
            return a
        return self.f.select(self._within_width(b), a << b, 0)

    def shift_right(self, a: Val, b: Val) -> Val:
        if a.dtype == BOOL:
            return a & ~b
        return self.f.select(self._within_width(b), a >> b, -(a < 0).to(a.dtype))

    def _within_width(self, shift: Val) -> Val:
        return (shift >= 0) & (shift < 8 * shift.dtype.itemsize)

    # Powers and angles

    def pow(self, a: Val, b: Val) -> Val:
        if not a.is_float:
            return self._integer_power(a, b)
        if a.dtype != FLOAT32:
            return self._lane_by_lane("pow", a, b)
        size = approximations.power_of_magnitude(self.abs(a), b)
        is_whole, half = self.trunc(b).eq(b), b * 0.5
        signed = self.f.select(is_whole & self.trunc(half).ne(half), self._signed_as(size, a), size)
        return self.f.select((a < 0) & (a > -math.inf) & ~is_whole, math.nan, signed)

    def _integer_power(self, a: Val, b: Val) -> Val:
        f = self.f
        total, square, bits = f.variable(a.like(1)), f.variable(a), f.variable(f.select(b < 0, b & 1, b))
        with f.forever() as leave_if:
            leave_if(~f.any(bits.value.ne(0)))
            total.value = f.select((bits.value & 1).ne(0), total.value * square.value, total.value)
            square.value *= square.value
            bits.value >>= 1
        return f.select((b < 0) & self.abs(a).ne(1), 0, total.value)

    def sin(self, x: Val) -> Val:
        return self._periodic("sin", x, 0)

    def cos(self, x: Val) -> Val:
        return self._periodic("cos", x, 0.5)

    def _periodic(self, name: str, x: Val, half_turns: float) -> Val:
        if x.dtype != FLOAT32:
            return self._lane_by_lane(name, x)
        result, far = self.f.variable(approximations.sine(x, half_turns)), self.abs(x) > approximations.LARGEST_ANGLE
        with self.f.when(self.f.any(far)):
            result.value = self.f.select(far, self._lane_by_lane(name, x), result.value)
        return result.value

    def _lane_by_lane(self, name: str, *operands: Val) -> Val:
        f = self.f
        result = f.variable(operands[0])
        with f.loop(operands[0].lanes) as lane:
            scalars = [operand.lane(lane) for operand in operands]
            answer = f.call_for(scalars[0], name + "f" * (scalars[0].dtype == FLOAT32), *scalars)
            result.value = result.value.with_lane(lane, answer)
        return result.value
