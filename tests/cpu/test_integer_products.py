from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sporeling.backends.cpu.products import word_panels
from sporeling.backends.cpu.products.overflow import split_for_pairs
from sporeling.backends.cpu.target import EXTENSIONS, GENERIC, host_extensions
from sporeling.ops.elementwise import Dequantize, Quantize
from sporeling.ops.low_precision import IntegerConv, IntegerMatMul
from sporeling.ops.windows import Pool, Window
from tests.cpu.cases import Variant, on_host, sample
from tests.cpu.harness import HOST, TARGETS, check_compiles

EXACT = {"rtol": 0, "atol": 0}
SAME3, POINT = Window(3, 1, 1, 1, 1), Window(1)
INTEGER_EXTENSIONS = ("avxvnni", "avx512vnni", "dotprod", "i8mm")


def with_extension(target, name):
    """With the real instruction where this machine has it, and else in its shape."""
    is_real = target.cpu == GENERIC[target.isa].cpu and name in host_extensions(target.isa)
    return target.extended(name) if is_real else replace(target, extensions=frozenset([name]))


EXTENDED = [with_extension(t, name) for t in TARGETS for name in EXTENSIONS[t.isa] if name in INTEGER_EXTENSIONS]
with_each_arithmetic = pytest.mark.parametrize(
    "target", TARGETS + EXTENDED, ids=lambda target: "+".join([target.isa, *target.extensions])
)


def levels(*shape):
    """Full-range activations, a third of them at the top."""
    random = np.random.default_rng(shape)
    return np.minimum(random.integers(0, 384, shape), 255).astype(np.uint8)


def weights_of(kind, *shape):
    random = np.random.default_rng(shape)
    if kind == "nine bits":
        return random.integers(-255, 256, shape).astype(np.int16)
    if kind == "extreme":
        return random.choice([-128, 127], shape).astype(np.int8)
    return (random.standard_t(4, shape) * {"small": 6, "medium": 20}[kind]).clip(-128, 127).astype(np.int8)


def requantized(b, sums, rounding="rint"):
    channels = sums.shape[-1]
    scaled = b.map("mul", b.cast(sums, np.float32), b.constant(sample(channels) / 1000))
    shifted = b.map("add", scaled, b.constant(sample(channels, seed=1) * 9))
    return b.apply(Quantize(rounding), shifted, b.constant(np.float32(1)), b.constant(np.uint8(101)))


def conv(b, x, outputs, *windows, groups=1, kind="medium"):
    weights = weights_of(kind, outputs, *(window.size for window in windows), x.shape[-1] // groups)
    return b.apply(IntegerConv(windows, groups), x, b.constant(weights), b.constant(np.uint8(77)))


@with_each_arithmetic
@pytest.mark.parametrize(("kind", "depth", "columns"), [("small", 147, 37), ("nine bits", 2000, 150)])
def test_products_are_exact_for_every_number_of_rows(target, kind, depth, columns):
    def build(b, x, zero):
        return b.apply(IntegerMatMul(), x, b.constant(weights_of(kind, depth, columns)), zero)

    program = Variant(target, symbolic=True).compile(build, levels(2, depth), levels(), fixed=(depth,))
    for rows in (*range(11), 150):
        program.check(levels(rows, depth), np.uint8(rows * 25 % 256), threads=1 + rows % 3)


@pytest.mark.parametrize("kind", ["small", "medium", "extreme"])
def test_the_largest_inputs_saturate_nothing(kind):
    weights = weights_of(kind, 2, 600, 40)
    x = np.stack([np.where(sign * weights.swapaxes(1, 2) > 0, 255, 0) for sign in (1, -1)]).astype(np.uint8)
    Variant().check(lambda b, x: b.apply(IntegerMatMul(), x, b.constant(weights), b.constant(np.uint8(0))), x)


def test_shared_weights_are_split_once(monkeypatch):
    in_strips, splits = word_panels._in_strips, []
    monkeypatch.setattr(word_panels, "_in_strips", lambda *given: splits.append(given) or in_strips(*given))

    def build(b, *inputs):
        weights, zero = b.constant(weights_of("medium", 40, 24)), b.constant(np.uint8(3))
        return [b.apply(IntegerMatMul(), x, weights, zero) for x in inputs]

    Variant().check(build, levels(5, 40), 255 - levels(5, 40), **EXACT)
    assert len(splits) == 1


@with_each_arithmetic
def test_convolutions(target):
    def build(b, x):
        strided = conv(b, x, 19, Window(3, 2, 1, 2, 1), Window(2, 1, 3, 0, 4))
        depthwise = conv(b, x, 42, SAME3, Window(5, 2, 1, 1, 2), groups=21, kind="nine bits")
        return strided, conv(b, x, 30, SAME3, SAME3, groups=3), depthwise

    Variant(target).check(build, levels(2, 7, 19, 21))


@on_host
def test_rows_are_widened_for_large_weights(variant):
    def build(b, x):
        first = requantized(b, conv(b, x, 19, Window(3, 2, 1, 0, 1), Window(3, 2, 1, 0, 1), kind="extreme"))
        scaled = b.map("mul", b.cast(conv(b, first, 19, POINT, POINT, kind="extreme"), np.float32), 0.7)
        return requantized(b, b.map("leaky_relu", b.map("add", scaled, b.cast(first, np.float32)), 0.3))

    variant.check(build, levels(2, 13, 21, 3), fixed=(3,), **EXACT)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_levels_saturate_whether_or_not_they_fit_32_bits(dtype):
    def build(b, x):
        zeros, centred = b.constant(levels(64).view(dtype)), b.map("sub", b.cast(x, np.float32), 100)
        return [b.apply(Quantize(), b.map("mul", centred, m), b.constant(np.float32(2)), zeros) for m in (3, 900, 3e8)]

    Variant().check(build, levels(9, 64), **EXACT)


@on_host
def test_a_chain_keeps_bytes_between_its_layers(variant):
    def build(b, x):
        expanded = requantized(b, conv(b, x, 190, POINT, POINT))
        inner = requantized(b, conv(b, expanded, 190, SAME3, SAME3, groups=190), "round_away")
        return b.apply(Pool("max", (SAME3, SAME3)), requantized(b, conv(b, inner, 170, POINT, POINT)))

    program = variant.check(build, levels(1, 90, 91, 3), fixed=(3,), **EXACT)
    assert len(program.program.steps) < 4


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.isa)
def test_quantizing_at_ties_and_edges(target):
    halves = np.arange(-600, 600, dtype=np.float32) / 2
    x = np.concatenate([halves, np.nextafter(halves, 0), np.float32([np.nan, np.inf, -np.inf, 3e9])])

    def build(b, x):
        one, kinds = b.constant(np.float32(1)), (np.uint8(3), np.int8(-128), np.int16(7))
        each = [b.apply(Quantize(r), x, one, b.constant(zero)) for r in ("rint", "round_away") for zero in kinds]
        return [*each, b.apply(Dequantize(), each[0], b.constant(np.float32(0.3)), b.constant(np.uint8(9)))]

    Variant(target).check(build, x, **EXACT)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sampled_from(["small", "medium", "extreme", "nine bits"]), st.integers(1, 3), st.integers(1, 21))
def test_split_weights_add_up_and_cannot_overflow(kind, runs, steps):
    weights = weights_of(kind, 2, runs, steps, 8, 4).astype(np.int16)
    split = split_for_pairs(weights.copy())
    total = split.main.astype(np.int16)
    np.add.at(total, tuple(split.places.T), split.extras)
    np.testing.assert_array_equal(total, weights)
    groups = [split.main[:, :, first : first + split.together] for first in range(0, steps, split.together)]
    for group in (*groups, split.extras[:, None]):
        pairs = group.astype(int).reshape(*group.shape[:-1], 2, 2)
        assert all(np.maximum(sign * pairs, 0).sum((-4, -1)).max(initial=0) <= 128 for sign in (1, -1))


def test_compiles_with_every_extension():
    graph = Variant().graph(lambda b, x: requantized(b, conv(b, x, 70, SAME3, SAME3)), levels(1, 9, 24, 12))
    names = [(isa, name) for isa in GENERIC for name in EXTENSIONS[isa] if name in INTEGER_EXTENSIONS]
    check_compiles(graph, [*GENERIC.values(), *(GENERIC[isa].extended(name) for isa, name in names), HOST])
