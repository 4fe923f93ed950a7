"""Changes of element type."""

from __future__ import annotations

import numpy as np

from sporeling.errors import ModelError
from sporeling.formats.composites.basics import widened
from sporeling.formats.onnx.registry import choose, converter
from sporeling.formats.onnx.tensors import bits_of
from sporeling.formats.onnx.types import element_type
from sporeling.graph import DType, Value
from sporeling.graph.types import FLOAT32, FLOAT64, INT64, STRING, is_float, is_integer
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.reinterpret import BitCast
from sporeling.ops.text import NumberToText, TextToNumber

_POWERS_OF_TWO = "float8_e8m0fnu"
_CARRY = {"up": 2**23 - 1, "nearest": 2**22, "down": 0}  # added to a float32's bits, it rounds the exponent


def converted(b: GraphBuilder, x: Value, dtype: DType, *, saturate: int = 1, round_mode: str = "up") -> Value:
    if x.dtype == dtype:
        return x
    if is_integer(x.dtype) and bits_of(x.dtype) < 8:
        x = b.cast(x, np.int8)
    if dtype == STRING:
        return b.apply(NumberToText(), x)
    if x.dtype == STRING:
        x = b.apply(TextToNumber(FLOAT64 if not is_integer(dtype) else dtype if dtype == np.uint64 else INT64), x)
    if dtype.name == _POWERS_OF_TWO:
        return _power_of_two(b, b.cast(x, FLOAT32), saturate, round_mode)
    if is_float(dtype) and dtype.itemsize == 1:
        import ml_dtypes

        x = widened(b, x) if is_float(x.dtype) else b.cast(x, FLOAT32)
        largest = float(ml_dtypes.finfo(dtype).max)
        x = b.map("clip", x, -largest, largest) if saturate else x
    return b.cast(x, dtype)


def _power_of_two(b: GraphBuilder, x: Value, saturate: int, round_mode: str) -> Value:
    """The type is a float32's exponent alone, with 255 for NaN."""
    x = b.map("abs", x)
    bits = b.map("add", b.apply(BitCast(np.dtype(np.uint32)), x), choose("round_mode", round_mode, _CARRY))
    exponent = b.where(b.map("greater", x, 2.0**-127), b.map("shift_right", bits, 23), 0)
    if saturate:
        exponent = b.where(b.map("is_nan", x), 255, b.map("min", exponent, 254))
    else:
        exponent = b.where(b.map("equal", b.map("clip", x, 2.0**-127, 2.0**127), x), exponent, 255)
    return b.apply(BitCast(np.dtype(_POWERS_OF_TWO)), b.cast(exponent, np.uint8))


@converter("Cast")
def cast(b: GraphBuilder, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return converted(b, x, element_type(to), saturate=saturate, round_mode=round_mode)


@converter("CastLike")
def cast_like(b: GraphBuilder, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return converted(b, x, like.dtype, saturate=saturate, round_mode=round_mode)


@converter("BitCast")
def bit_cast(b: GraphBuilder, x: Value, *, to: int) -> Value:
    dtype = element_type(to)
    if bits_of(dtype) != bits_of(x.dtype):
        raise ModelError(f"{x.dtype} and {dtype} differ in width")
    return b.apply(BitCast(dtype), x)
