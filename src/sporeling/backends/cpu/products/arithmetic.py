"""The ways to multiply elements that are narrower than their sums, several of which fill a 32-bit word."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from sporeling.backends.cpu.ir import Val, dots
from sporeling.backends.cpu.target import Target
from sporeling.graph import DType
from sporeling.graph.types import FLOAT16, FLOAT32, INT32

LONGEST_HALF_SUM = 32  # products in float16; widening more often would take a good part of the time


@dataclass(frozen=True)
class Arithmetic:
    """`add(total, x, weights)` takes one step along the depth.

    With `widen`, totals are partial sums of 16 bits, which start as None and last for a few steps.
    """

    add: Callable[..., Val]
    sum_dtype: DType
    widen: Callable[[Val], Val] | None = None
    step_bytes: int = 4  # of one row; twice that multiplies two rows with two columns
    bias: int = 0  # what the instruction needs taken off each byte of x
    spread: Callable[[Val, int], Val] = dots.spread_word  # makes x from one lane of a row's words


def _add_byte_pairs(total: Val | None, x: Val, weights: Val) -> Val:
    products = dots.multiply_byte_pairs(x, weights)
    return products if total is None else dots.add_shorts(total, products)


def _add_float16(total: Val | None, x: Val, weights: Val) -> Val:
    return dots.multiply_add_float16(x, weights, x.like(0) if total is None else total)


BYTES = Arithmetic(partial(dots.dot_bytes, is_x_signed=False), INT32)
SIGNED_BYTES = Arithmetic(partial(dots.dot_bytes, is_x_signed=True), INT32, bias=128)
BYTE_HALVES = Arithmetic(dots.dot_byte_halves, INT32, bias=128, spread=dots.spread_halves)
BYTE_MATRICES = Arithmetic(dots.multiply_byte_matrices, INT32, step_bytes=8)
BYTE_PAIRS = Arithmetic(_add_byte_pairs, INT32, dots.sum_short_pairs)  # exact only for weights that are small enough
SHORT_PAIRS = Arithmetic(dots.dot_shorts, INT32)  # of rows that were widened to 16 bits first
BFLOAT16_PAIRS = Arithmetic(dots.dot_bfloat16, FLOAT32)
FLOAT16_PAIRS = Arithmetic(_add_float16, FLOAT32, dots.sum_float16_pairs)
FLOAT16_LANES = Arithmetic(dots.multiply_add_float16_lane, FLOAT32)  # has a tile of its own, in `half_tiles.py`


def for_integers(target: Target) -> Arithmetic:
    if "i8mm" in target.extensions:
        return BYTE_MATRICES
    if "dotprod" in target.extensions:
        return SIGNED_BYTES
    if target.multiplies_by_lane:
        return BYTE_HALVES
    has_vnni = not target.extensions.isdisjoint(("avxvnni", "avx512vnni"))
    return BYTE_PAIRS if target.is_avx and not has_vnni else BYTES


def for_halves(target: Target, dtype: DType) -> Arithmetic | None:
    """If the machine computes in this type, and gains by it."""
    if dtype == FLOAT16:
        if "fullfp16" in target.extensions:
            return FLOAT16_LANES
        return FLOAT16_PAIRS if "avx512fp16" in target.extensions else None
    return BFLOAT16_PAIRS if target.computes_in_bfloat16 else None
