"""Instructions that multiply the small numbers inside 32-bit words. Operands are vectors of such words, as int32.

Where the compiler is not told of an instruction, plain arithmetic stands in for it.
"""

from __future__ import annotations

import numpy as np

from sporeling.backends.cpu.ir.values import Val
from sporeling.graph.types import FLOAT16, FLOAT32, INT32

_INT8, _INT16, _UINT16 = map(np.dtype, (np.int8, np.int16, np.uint16))

_BITS = {"i8": 8, "i16": 16, "i32": 32, "half": 16, "bfloat": 16, "float": 32}


def multiply_byte_pairs(unsigned: Val, signed: Val) -> Val:
    """x86: the sum of each two neighbouring products, saturated to 16 bits."""
    name = {8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}[unsigned.lanes]
    return _intrinsic(f"x86.{name}", "i16", ("i8", unsigned), ("i8", signed))


def add_shorts(a: Val, b: Val) -> Val:
    return fenced((a.bits_as(_INT16) + b.bits_as(_INT16)).bits_as(INT32))


def fenced(x: Val) -> Val:
    """LLVM rearranges no arithmetic across it. It would turn a chain of sums into a tree, and run out of registers."""
    return x.function.intrinsic("arithmetic.fence", x.bits_as(FLOAT32)).bits_as(x.dtype)


def sum_short_pairs(shorts: Val) -> Val:
    """x86."""
    return _multiply_short_pairs(shorts, shorts.like(0x00010001))


def _multiply_short_pairs(a: Val, b: Val) -> Val:
    name = {8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[a.lanes]
    return _intrinsic(f"x86.{name}", "i32", ("i16", a), ("i16", b))


def dot_shorts(total: Val, x: Val, weights: Val) -> Val:
    """x86: adds the two products in each word."""
    return fenced(total + _multiply_short_pairs(x, weights))


def dot_bytes(total: Val, x: Val, signed: Val, *, is_x_signed: bool) -> Val:
    """Adds the four products in each word, exactly."""
    target, operands = total.function.target, (("i32", total), ("i8", x), ("i8", signed))
    if is_x_signed and target.enables("dotprod"):
        # The last operand can be one lane of a register, which saves spreading x.
        return _intrinsic("aarch64.neon.sdot.v4i32.v16i8", "i32", ("i32", total), ("i8", signed), ("i8", x))
    if not is_x_signed and (target.enables("avxvnni") or target.enables("avx512vnni")):
        return _intrinsic(f"x86.avx512.vpdpbusd.{32 * total.lanes}", "i32", *operands)
    shorts, weights = x.bits_as(_INT16 if is_x_signed else _UINT16), signed.bits_as(_INT16)
    for a, b in ((shorts << 8, weights << 8), (shorts, weights)):
        products = ((a >> 8).bits_as(_INT16) * (b >> 8)).bits_as(INT32)
        total = _add_short_pairs(total, products)
    return total


def spread_word(words: Val, lane: int) -> Val:
    return words.shuffle([lane] * words.lanes)


def spread_halves(words: Val, lane: int) -> Val:
    """The first half of a word over the first half of a vector, and its second over the second."""
    f, shorts = words.function, words.bits_as(_INT16)
    # AArch64 has no name for the upper half of a register, so each fills a whole one. Unhidden, LLVM would undo that.
    size = 4 * words.lanes if f.target.architecture == "aarch64" else 2 * words.lanes
    first, second = (f.withheld(shorts.shuffle([2 * lane + half] * (size // 2))).bits_as(_INT8) for half in (0, 1))
    return first.shuffle([*range(2 * words.lanes), *range(2 * size - 2 * words.lanes, 2 * size)], second)


def dot_byte_halves(total: Val, x: Val, weights: Val) -> Val:
    """Plain NEON's three instructions for signed bytes, whose products are added in twos within 16 bits.

    `x` is from `spread_halves`. The first half of `weights` has each column's first two bytes, the second the others.
    """
    count, columns = 2 * total.lanes, weights.bits_as(_INT8)
    halves = range(count), range(count, 2 * count)
    first, second = (x.shuffle(half).to(_INT16) * columns.shuffle(half).to(_INT16) for half in halves)
    return _add_short_pairs(total, (first + second).bits_as(INT32))


def _add_short_pairs(total: Val, shorts: Val) -> Val:
    target = total.function.target
    if target.is_x86 or total.lanes != 4:
        return total + ((shorts << 16) >> 16) + (shorts >> 16)
    if target.architecture == "arm":
        return _intrinsic("arm.neon.vpadals.v4i32.v8i16", "i32", ("i32", total), ("i16", shorts))
    return total + _intrinsic("aarch64.neon.saddlp.v4i32.v8i16", "i32", ("i16", shorts))


def multiply_byte_matrices(total: Val, unsigned: Val, signed: Val) -> Val:
    """Adds the 2 x 2 products of two rows and two columns, of eight bytes each."""
    if total.function.target.enables("i8mm"):
        return _intrinsic("aarch64.neon.usmmla.v4i32.v16i8", "i32", ("i32", total), ("i8", unsigned), ("i8", signed))
    for half in (0, 1):
        rows, columns = ([half + 2 * index for index in order] for order in ((0, 0, 1, 1), (0, 1, 0, 1)))
        total = dot_bytes(total, unsigned.shuffle(rows), signed.shuffle(columns), is_x_signed=False)
    return total


def dot_bfloat16(total: Val, x: Val, weights: Val) -> Val:
    """Adds the two products in each word, in float32."""
    f, operands = total.function, (("float", total), ("bfloat", x), ("bfloat", weights))
    if f.target.enables("avx512bf16"):
        return _intrinsic("x86.avx512bf16.dpbf16ps.512", "float", *operands)
    if f.target.enables("bf16"):
        return _intrinsic("aarch64.neon.bfdot.v4f32.v8bf16", "float", *operands)
    total = f.fma((x << 16).bits_as(FLOAT32), (weights << 16).bits_as(FLOAT32), total)
    return f.fma((x & -0x10000).bits_as(FLOAT32), (weights & -0x10000).bits_as(FLOAT32), total)


def multiply_add_float16(x: Val, weights: Val, total: Val) -> Val:
    name = f"fmuladd.v{2 * x.lanes}f16"
    return _intrinsic(name, "half", ("half", x), ("half", weights), ("half", total))


def multiply_add_float16_lane(x: Val, lane: int, weights: Val, total: Val) -> Val:
    """`x` is a vector of float16."""
    f, halves = x.function, f"<{x.lanes} x half>"
    ref = f.assign(f"bitcast {x} to {halves}")
    ref = f.assign(f"shufflevector {halves} {ref}, {halves} poison, {f.constant(lane, INT32, x.lanes)}")
    return multiply_add_float16(f.value(f"bitcast {halves} {ref} to {total.type}", INT32, total.lanes), weights, total)


def float16_halves(words: Val) -> list[Val]:
    """The first and the second half of the vector, in float32."""
    wide = words.bits_as(FLOAT16).converted_half()
    return [wide.shuffle(range(first, first + words.lanes)) for first in (0, words.lanes)]


def sum_float16_pairs(halves: Val) -> Val:
    """In float32. One shuffle parts the pairs; unhidden, LLVM would take two for each side."""
    count = 2 * halves.lanes
    apart = halves.function.withheld(halves.bits_as(_INT16).shuffle([*range(0, count, 2), *range(1, count, 2)]))
    first, second = float16_halves(apart.bits_as(INT32))
    return first + second


def _intrinsic(name: str, result: str, *operands: tuple[str, Val]) -> Val:
    """Each operand is read as a vector of the named element. The result is words again, unless it is of floats."""
    f, lanes = operands[0][1].function, operands[0][1].lanes

    def vector_of(element: str) -> str:
        return f"<{32 * lanes // _BITS[element]} x {element}>"

    types = [vector_of(element) for element, _ in operands]
    refs = [f.assign(f"bitcast {value} to {type_}") for type_, (_, value) in zip(types, operands)]
    f.declare(f"llvm.{name}", f"declare {vector_of(result)} @llvm.{name}({', '.join(types)})")
    arguments = ", ".join(f"{type_} {ref}" for type_, ref in zip(types, refs))
    ref = f.assign(f"call {vector_of(result)} @llvm.{name}({arguments})")
    sample = f.constant(0, FLOAT32 if result == "float" else INT32, lanes)
    return f.value(f"bitcast {vector_of(result)} {ref} to {sample.type}", sample.dtype, lanes)
