"""A quick form of `Quantize` for the usual types, with the same results."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from sporeling.backends.cpu.ir import Val, joined
from sporeling.backends.cpu.ir.values import mangled
from sporeling.graph import DType, Node, Value
from sporeling.graph.types import FLOAT32, INT32, is_integer
from sporeling.ops.elementwise import Cast, Map, Quantize

_ROUNDER = 1.5 * 2**23  # adding it rounds to a whole number, and leaves that number in the low bits
_SHORT = np.dtype(np.int16)
_JUST_UNDER_HALF = float(np.nextafter(np.float32(0.5), np.float32(0)))
_LARGEST_CONSTANT = 1 << 16  # elements
_FAR_FROM_OVERFLOW = 2.0**100


def is_quick(node: Node) -> bool:
    return isinstance(node.op, Quantize) and node.inputs[0].dtype == FLOAT32 and node.output.dtype.itemsize <= 2


def fits_int32(quantize: Node, nodes: Sequence[Node]) -> bool:
    """Whether its levels do before they saturate, for any input of the `nodes` that compute them."""
    sizes: dict[Value, float] = {}

    def size(x: Value) -> float:
        if x.data is not None and x.data.size <= _LARGEST_CONSTANT:
            found = float(np.abs(x.data.astype(np.float64)).max(initial=0))
        else:
            found = 256.0**x.dtype.itemsize if is_integer(x.dtype) else sizes.get(x, math.inf)
        return found if found < _FAR_FROM_OVERFLOW else math.inf

    for node in nodes:
        if node.output.dtype == FLOAT32:
            match node.op:
                case Map("mul"):
                    sizes[node.output] = math.prod(map(size, node.inputs))
                case Map("leaky_relu"):
                    sizes[node.output] = size(node.inputs[0]) * max(size(node.inputs[1]), 1)
                case Cast() | Map("add" | "sub" | "clip" | "relu" | "rint" | "round_away"):
                    sizes[node.output] = sum(map(size, node.inputs)) + 1
    x, scale, _ = quantize.inputs
    return scale.data is not None and bool((np.abs(scale.data) > size(x) / 2**30).all())


def quantized(op: Quantize, x: Val, scale: Val, zero: Val, *, fits_int32: bool) -> Val:
    f, limits, shift = x.function, np.iinfo(zero.dtype), zero.to(FLOAT32)
    if op.rounding == "rint" and f.target.is_avx and zero.dtype.itemsize == 1:
        return _packed(x / scale if fits_int32 else f.minimum(limits.max - shift, x / scale), zero)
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
    if level.lanes % (size := f.target.vector_bytes) == 0:
        firsts = range(0, level.lanes, size)
        return joined([_packed_register(whole, zero.to(_SHORT), first, zero.dtype) for first in firsts])
    return _saturated(f.intrinsic("sadd.sat", _saturated(whole, _SHORT), zero.to(_SHORT)), zero.dtype)


def _packed_register(whole: Val, zero: Val, first: int, dtype: DType) -> Val:
    """x86 packs each 16 bytes of a register apart. This restores the order once, and LLVM would after each packing."""
    f, lanes, shorts = whole.function, whole.function.target.lanes, []
    name = "llvm.x86.avx2.{}" if lanes == 8 else "llvm.x86.avx512.{}.512"
    for start in (first, first + 2 * lanes):
        starts = start, start + lanes
        zeros = zero.shuffle([at + part + lane for part in range(0, lanes, 4) for at in starts for lane in range(4)])
        pair = (whole.shuffle(range(at, at + lanes)) for at in starts)
        shorts.append(f.intrinsic("sadd.sat", f.call_for(zeros, name.format("packssdw"), *pair), zeros))
    to_bytes = name.format("packuswb" if dtype.kind == "u" else "packsswb")
    words = f.call_for(f.constant(0, dtype, 4 * lanes), to_bytes, *shorts).bits_as(INT32)
    return words.shuffle([part + vector for vector in range(4) for part in range(0, lanes, 4)]).bits_as(dtype)


def _saturated(x: Val, dtype: DType) -> Val:
    limits = np.iinfo(dtype)
    return x.function.clamp(x, limits.min, limits.max).to(dtype)
