from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from sporeling.backends.cpu.target import GENERIC
from sporeling.ops.low_precision import CompactMatMul
from tests.cpu.cases import Variant, on_each_target, sample
from tests.cpu.harness import DEFAULT, check_compiles

SUMS = {"rtol": 1e-4, "atol": 1e-4}


def compact(dtype, depth, columns, block=0, is_loose=False):
    if block:
        limits, blocks = ml_dtypes.iinfo(dtype), -(-depth // block)
        weights = np.random.default_rng(0).integers(limits.min, limits.max + 1, (depth, columns)).astype(dtype)
        zeros = sample(blocks, columns, seed=1) + np.float32((limits.min + limits.max) / 2)
        constants = weights, sample(blocks, columns) / np.float32(limits.max * 10), zeros
    else:
        constants = ((sample(depth, columns) / 10).astype(dtype),)
    return lambda b, x: b.map("relu", b.apply(CompactMatMul(block, is_loose), x, *map(b.constant, constants)))


def check_rows(variant, build, depth, **tolerance):
    program = variant.compile(build, sample(2, depth), fixed=(depth,))
    for rows in (0, 1, 2, 7, 131):
        program.check(sample(rows, depth), threads=1 + rows % 3, **tolerance)
    return program


@on_each_target
@pytest.mark.parametrize(("dtype", "block"), [(np.float16, 0), (ml_dtypes.uint4, 32)])
def test_on_each_target(variant, dtype, block):
    check_rows(variant, compact(dtype, 1500, 77, block), 1500, **SUMS)


@pytest.mark.parametrize(
    ("dtype", "depth", "block"),
    [
        (ml_dtypes.bfloat16, 301, 0),
        (np.int8, 1401, 1401),
        (np.uint8, 300, 7),
        (ml_dtypes.int4, 300, 128),
        (ml_dtypes.int4, 301, 16),
        (ml_dtypes.uint4, 20, 16),
    ],
)
def test_types_and_blocks(dtype, depth, block):
    check_rows(Variant(symbolic=True), compact(dtype, depth, 211, block), depth, **SUMS)


@pytest.mark.parametrize(("dtype", "bits"), [(ml_dtypes.uint4, 4), (np.int8, 8), (np.float16, 16)])
def test_weights_stay_small(dtype, bits):
    program = Variant().compile(compact(dtype, 512, 384, 128 * (bits < 16)), sample(3, 512))
    assert len(program.program.image.weights) < 512 * 384 * (bits + 1) / 8


@pytest.mark.skipif(DEFAULT.isa == "neon32", reason="it has no such extension")
@pytest.mark.parametrize("columns", [50, 500], ids=["shallow", "deep"])
@pytest.mark.parametrize(
    ("dtype", "extension"), [(np.float16, "fullfp16"), (np.float16, "avx512fp16"), (ml_dtypes.bfloat16, "bf16")]
)
def test_half_precision_arithmetic(dtype, extension, columns):
    """Inputs are rounded to 8 or 11 bits, and the sums are about 2 in size."""
    variant = Variant(replace(DEFAULT, extensions=frozenset([extension])), symbolic=True)
    check_rows(variant, compact(dtype, 402, columns, is_loose=True), 402, rtol=0, atol=0.02)


def test_compiles_with_every_extension():
    targets = [GENERIC["avx512"].extended("avx512bf16", "avx512fp16"), GENERIC["neon"].extended("bf16", "fullfp16")]
    for dtype in (np.float16, ml_dtypes.bfloat16):
        check_compiles(Variant().graph(compact(dtype, 300, 70, is_loose=True), sample(24, 300)), targets)
