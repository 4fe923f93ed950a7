"""float16 and bfloat16: bits in memory and in registers, which become float32 for any arithmetic."""

from __future__ import annotations

import numpy as np

from sporeling.backends.cpu.ir import Val, is_narrow
from sporeling.backends.cpu.ir.dots import fenced
from sporeling.graph import DType
from sporeling.graph.types import FLOAT16, FLOAT32

_SHORT, _WORD = np.dtype(np.uint16), np.dtype(np.uint32)
_REBIAS = (127 - 15) << 23  # between the exponents of float32 and float16
_HALF_INFINITY, _HALF_NAN, _HALF_NORMAL = 0x7C00, 0x7E00, 0x0400


def widened(x: Val) -> Val:
    if not is_narrow(x.dtype):
        return x
    f, bits = x.function, x.bits_as(_SHORT).to(_WORD)
    if x.dtype != FLOAT16:
        return (bits << 16).bits_as(FLOAT32)
    if f.target.converts_float16:
        return x.converted_half()
    size = bits & 0x7FFF
    normal = (size << 13) + f.select(size >= _HALF_INFINITY, size.like(2 * _REBIAS), _REBIAS)
    wide = f.select(size < _HALF_NORMAL, (size.to(FLOAT32) * 2.0**-24).bits_as(_WORD), normal)
    return (wide | ((bits ^ size) << 16)).bits_as(FLOAT32)


def narrowed(x: Val, dtype: DType) -> Val:
    """To the nearest, and ties to even."""
    x = x.to(FLOAT32)
    f, bits = x.function, x.bits_as(_WORD)
    if dtype != FLOAT16:
        return f.select(x.ne(x), (bits >> 16) | 0x40, _rounded_off(bits, 16)).to(_SHORT).bits_as(dtype)
    if f.target.converts_float16:
        # Unfenced, LLVM would compute `x` in float16 where it can, and then fuse it with the next sum, unrounded.
        return fenced(x).converted_half()
    size = f.intrinsic("fabs", x)
    normal = f.minimum(_rounded_off(size.bits_as(_WORD) - _REBIAS, 13), _HALF_INFINITY)
    subnormal = (size + 0.5).bits_as(_WORD) & 0xFFFF  # beside 0.5, the last place is that of a subnormal
    half = f.select(x.ne(x), _HALF_NAN, f.select(size < 2.0**-14, subnormal, normal))
    return (half | ((bits >> 16) & 0x8000)).to(_SHORT).bits_as(dtype)


def _rounded_off(bits: Val, places: int) -> Val:
    return (bits + ((bits >> places) & 1) + ((1 << places - 1) - 1)) >> places
