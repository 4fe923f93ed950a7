"""A quick form of `Quantize` for the usual types, with the same results."""

from __future__ import annotations

import numpy as np

from sporeling.backends.cpu.ir import Val
from sporeling.backends.cpu.ir.values import mangled
from sporeling.graph import DType, Node
from sporeling.graph.types import FLOAT32, INT32
from sporeling.ops.elementwise import Quantize

_ROUNDER = 1.5 * 2**23  # adding it rounds to a whole number, and leaves that number in the low bits
_SHORT = np.dtype(np.int16)
_JUST_UNDER_HALF = float(np.nextafter(np.float32(0.5), np.float32(0)))


def is_quick(node: Node) -> bool:
    return isinstance(node.op, Quantize) and node.inputs[0].dtype == FLOAT32 and node.output.dtype.itemsize <= 2


def quantized(op: Quantize, x: Val, scale: Val, zero: Val) -> Val:
    f, limits, shift = x.function, np.iinfo(zero.dtype), zero.to(FLOAT32)
    if op.rounding == "rint" and f.target.isa == "avx2" and zero.dtype.itemsize == 1:
        return _packed(f.minimum(limits.max - shift, x / scale), zero)
    level = f.minimum(f.maximum(x / scale, limits.min - shift), limits.max - shift)
    if op.rounding == "rint":
        whole = (level + _ROUNDER).bits_as(INT32)
    else:
        whole = (level + f.intrinsic("copysign", level.like(_JUST_UNDER_HALF), level)).to(INT32)
    return whole.to(zero.dtype) + zero


def _packed(level: Val, zero: Val) -> Val:
    """On x86, NaN and what is too low convert to the lowest integer, and narrowing saturates at no cost."""
    f, sample = level.function, level.function.constant(0, INT32, level.lanes)
    whole = f.call_for(sample, f"llvm.lrint.{mangled(INT32, level.lanes)}.{mangled(FLOAT32, level.lanes)}", level)
    return _saturated(f.intrinsic("sadd.sat", _saturated(whole, _SHORT), zero.to(_SHORT)), zero.dtype)


def _saturated(x: Val, dtype: DType) -> Val:
    limits = np.iinfo(dtype)
    return x.function.clamp(x, limits.min, limits.max).to(dtype)
