from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sporeling.backends.cpu.products.layers import Layer
from sporeling.backends.cpu.products.winograd_costs import choose_winograd
from sporeling.backends.cpu.target import target_for
from sporeling.graph import TensorType
from sporeling.graph.dims import symbol
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.windows import Conv, Pool, Window
from tests.cpu.cases import Variant, everywhere, on_each_target, on_host, sample, with_edges
from tests.cpu.harness import DEFAULT, Guarded, assert_same, check_compiles

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
SAME3, SAME5, POINT = Window(3, 1, 1, 1, 1), Window(5, 1, 1, 2, 2), Window(1)
HALVING = Window(3, 2, 1, 1, 1)


def conv(b, x, outputs, *windows, groups=1, activation="hard_swish"):
    shape = (outputs, *(window.size for window in windows), x.shape[-1] // groups)
    weights = b.constant(sample(*shape) / np.float32(np.sqrt(np.prod(shape[1:]))))
    return b.map(activation, b.map("add", b.apply(Conv(windows, groups), x, weights), b.constant(sample(outputs))))


def depthwise(b, x, *windows):
    return conv(b, x, x.shape[-1], *windows, groups=x.shape[-1])


def check_sizes(variant, build, channels, *sizes):
    """One program for all sizes where they are symbolic."""
    first = sample(2, *(1001 + axis for axis in range(len(sizes[0]) - 1)), channels)
    program = variant.compile(build, first, fixed=(channels,))
    for size in sizes:
        x = sample(*size, channels)
        assert_same(program.run(x, threads=1), program.check(x, threads=5, **CLOSE))
    return program


@everywhere
@pytest.mark.parametrize(("inputs", "outputs"), [(3, 19), (261, 99), (35, 2)], ids=["shallow", "deep", "dots"])
def test_strides_dilations_and_uneven_pads(variant, inputs, outputs):
    windows = Window(3, 2, 1, 2, 1), Window(2, 2, 3, 0, 4)
    variant.check(lambda b, x: conv(b, x, outputs, *windows), sample(2, 13, 29, inputs), fixed=(inputs,), **CLOSE)


@on_host
@pytest.mark.parametrize("window", [HALVING, Window(7, 2, 1, 3, 3), Window(8, 8)], ids=str)
@pytest.mark.parametrize("channels", [1, 3])
def test_a_first_layer_reads_planes(variant, window, channels):
    def build(b, x):
        return conv(b, b.transpose(x, [0, 2, 3, 1]), 24, window, window)

    variant.check(build, sample(2, channels, 33, 70), fixed=(channels,), **CLOSE)


@on_host
@pytest.mark.parametrize(("groups", "inputs", "outputs"), [(3, 4, 5), (2, 70, 33), (6, 1, 3), (5, 2, 1), (1, 1, 1)])
def test_groups(variant, groups, inputs, outputs):
    def build(b, x):
        return conv(b, x, groups * outputs, HALVING, SAME3, groups=groups)

    variant.check(build, sample(2, 9, 14, groups * inputs), fixed=(groups * inputs,), **CLOSE)


@on_each_target
@pytest.mark.parametrize(("size", "channels"), [(2, 22), (4, 36), (8, 24)])
def test_small_groups_keep_nan_and_infinity_to_themselves(variant, size, channels):
    def build(b, x):
        return conv(b, x, channels, HALVING, SAME3, groups=channels // size)

    program = variant.check(build, with_edges(sample(2, 9, 14, channels)), fixed=(channels,), **CLOSE)
    program.check(sample(1, 2, 3, channels), **CLOSE)


@on_host
def test_weights_that_come_with_the_run(variant):
    def build(b, x, dense, single):
        return b.apply(Conv((SAME3, SAME3)), x, dense), b.apply(Conv((SAME3, HALVING), 10), x, single)

    arrays = sample(2, 9, 14, 10), sample(21, 3, 3, 10), sample(10, 3, 3, 1)
    variant.check(build, *arrays, fixed=(3, 10, 21), **CLOSE)


@on_each_target
@pytest.mark.parametrize("window", [SAME3, Window(5, 2, 1, 1, 2), Window(7, 1, 1, 3, 3)], ids=str)
def test_depthwise_at_every_width_around_a_block(variant, window):
    check_sizes(
        variant, lambda b, x: depthwise(b, x, window, window), 19, *((1, 3, w) for w in range(2, 20)), (2, 9, 300)
    )


@on_host
@pytest.mark.parametrize("function", ["max", "mean", "sum"])
def test_pools(variant, function):
    op = Pool(function, (Window(3, 2, 1, 1, 2), Window(2, 1, 2, -1, 1)))
    variant.check(lambda b, x: b.apply(op, x), with_edges(sample(2, 9, 12, 37)), fixed=(37,))


@pytest.mark.parametrize("window", [SAME3, Window(5, 1, 3, 6, 6), Window(7), Window(10, 5), Window(40, 1, 1, 20, 19)])
def test_one_spatial_axis(window):
    def build(b, x):
        return conv(b, x, 50, window), depthwise(b, x, window), b.apply(Pool("max", (window,)), x)

    check_sizes(Variant(symbolic=True), build, 36, (1, 10), (2, 41), (1, 1100), (0, 12))


def algorithm_of(graph, target):
    (layer,) = filter(None, map(Layer.of, graph.nodes))
    algorithm = choose_winograd(target, layer)
    return algorithm and (algorithm.down.outputs, algorithm.across.outputs)


@on_each_target
def test_winograd_at_every_size_around_a_tile(variant):
    sizes = [(1, height, 10 - height) for height in range(1, 10)]
    program = check_sizes(variant, lambda b, x: conv(b, x, 77, SAME3, SAME3), 45, *sizes, (3, 37, 41), (0, 4, 4))
    assert algorithm_of(program.graph, variant.target) == (4, 4)


@pytest.mark.parametrize(
    ("shape", "outputs", "windows", "expected"),
    [
        ((1, 8, 8, 300), 200, (SAME3, SAME3), (2, 2)),
        ((2, 19, 22, 40), 48, (SAME5, Window(5, 1, 1, 0, 3)), (2, 2)),
        ((1, 30, 33, 64), 64, (Window(3, 1, 2, 2, 2), Window(3, 1, 3, -1, 2)), (4, 4)),
        ((1, 24, 20, 64), 64, (Window(7, 1, 1, 3, 3), POINT), (2, 1)),
        ((2, 1, 611, 150), 160, (POINT, Window(3, 2, 1, 1, 0)), (1, 7)),
        ((1, 3, 400, 70), 96, (POINT, Window(8, 4, 1, 2, 2)), (1, 5)),
        ((1, 49, 53, 100), 120, (HALVING, Window(3, 2, 1, 0, 1)), (3, 3)),
        ((1, 41, 30, 70), 64, (Window(4, 2, 1, 1, 1), SAME3), (3, 4)),
    ],
)
def test_winograd_forms(shape, outputs, windows, expected):
    variant = Variant(replace(DEFAULT, l2_bytes=512 * 1024))
    program = variant.check(lambda b, x: conv(b, x, outputs, *windows), with_edges(sample(*shape)), **CLOSE)
    assert DEFAULT.isa != "avx2" or algorithm_of(program.graph, variant.target) == expected


@pytest.mark.parametrize(("cpu", "expected"), [("znver4", (2, 2)), ("skylake-avx512", None)])
def test_large_winograd_weights_pay_only_where_arithmetic_is_slow(cpu, expected):
    graph = Variant().graph(lambda b, x: conv(b, x, 512, SAME3, SAME3), sample(1, 7, 7, 512))
    assert algorithm_of(graph, target_for("x86_64-linux-gnu", cpu)) == expected


def test_winograd_spreads_no_nan_or_infinity():
    def build(b, x):
        return conv(b, x, 37, SAME3, SAME3, activation="neg")

    program = Variant().check(build, with_edges(sample(1, 20, 23, 43)), **CLOSE)
    assert algorithm_of(program.graph, DEFAULT)


def inverted_residual(b, x):
    inner = depthwise(b, conv(b, x, 70, POINT, POINT), SAME3, SAME3)
    return b.map("add", conv(b, inner, x.shape[-1], POINT, POINT), x)


def stem(b, x):
    return b.apply(Pool("max", (HALVING, HALVING)), conv(b, x, 32, Window(7, 2, 1, 3, 3), HALVING))


def separable(b, x):
    inner = conv(b, depthwise(b, x, SAME5, HALVING), 170, POINT, POINT)
    return conv(b, depthwise(b, inner, Window(2, 3, 1, 1, 1), Window(3, 1, 2, 2, 2)), 20, POINT, POINT)


@on_each_target
@pytest.mark.parametrize("build", [inverted_residual, stem, separable])
def test_chains(variant, build):
    program = check_sizes(variant, build, 12, (1, 1, 1), (2, 5, 7), (1, 45, 19), (1, 11, 610))
    assert len(program.program.steps) == 1


def test_a_chain_of_fixed_size():
    program = Variant(replace(DEFAULT, l2_bytes=512 * 1024)).check(inverted_residual, sample(1, 57, 59, 12), **CLOSE)
    assert len(program.program.steps) == 1


def test_pads_that_depend_on_the_size():
    b = GraphBuilder()
    x = b.input(TensorType(np.dtype("f4"), (1, symbol(low=1), symbol(low=1), 9)))
    for layer in (lambda *args: conv(b, args[0], 40, *args[1:]), lambda *args: depthwise(b, *args)):
        x = layer(x, *(Window(3, 2).padded_same(length) for length in x.shape[1:3]))
    program = Guarded(b.finish([x]))
    for size in ((1, 2), (8, 41), (39, 70)):
        program.check(sample(1, *size, 9), **CLOSE)


windows = st.builds(
    Window, st.integers(1, 5), st.integers(1, 3), st.integers(1, 2), st.integers(-1, 3), st.integers(-1, 3)
)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from("cdpm"), st.integers(1, 50), windows, windows), min_size=1, max_size=3),
    st.data(),
)
def test_random_stacks_of_layers(layers, data):
    def build(b, x):
        for kind, outputs, *each in layers:
            if kind == "m":
                x = b.apply(Pool("sum", tuple(each)), x)
            else:
                x = (
                    depthwise(b, x, *each)
                    if kind == "d"
                    else conv(b, x, outputs, *([POINT] * 2 if kind == "p" else each))
                )
        return x

    least = [1, 1]
    for _, _, *each in reversed(layers):
        least = [max((n - 1) * w.stride + w.span - w.before - w.after, n, 3) for n, w in zip(least, each)]
    channels, sides = data.draw(st.integers(1, 40)), [n + data.draw(st.integers(0, 40)) for n in least]
    variant = Variant(
        replace(DEFAULT, l2_bytes=data.draw(st.sampled_from([1 << 16, 1 << 19]))), data.draw(st.booleans())
    )
    x = sample(data.draw(st.integers(1, 2)), *sides, channels) / 10
    variant.check(build, x, fixed=(channels,), rtol=1e-3, atol=1e-3)


def test_compiles_for_other_machines():
    def build(b, x):
        return inverted_residual(b, conv(b, conv(b, x, 40, HALVING, HALVING), 44, SAME3, SAME3))

    check_compiles(Variant(symbolic=True).graph(build, sample(2, 9, 11, 21), fixed=(21,)))


@pytest.mark.parametrize(("later_layers", "is_long"), [(0, False), (6, True)])
def test_a_signal_that_is_shortened_many_times_counts_as_long(later_layers, is_long):
    b = GraphBuilder()
    x = conv(b, b.input(TensorType(np.dtype("f4"), (1, symbol("samples"), 1))), 512, Window(40, 20))
    x = conv(b, x, 512, Window(3, 2))
    for _ in range(later_layers):
        x = conv(b, x, 4, Window(2, 2))
    graph = b.finish([x])
    layer = [layer for layer in map(Layer.of, graph.nodes) if layer][1]
    assert (choose_winograd(DEFAULT, layer, graph) is not None) == is_long
