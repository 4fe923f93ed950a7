"""Quantised models run on integer and compact products, and give what ONNX Runtime's plain operators give."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

from sporeling.formats import ReadOptions, Source, read_model
from sporeling.ops.interpret import interpret
from sporeling.passes import optimize
from tests.onnx.models import MICROSOFT, run_peer
from tests.precision.models import FLOAT, Net, error, products, run


def read(model):
    return read_model(Source(memoryview(model), None), ReadOptions()).graph


def assert_within_a_step(given, expected, step):
    """Sums round in their last bit, which now and then tips a level."""
    steps = np.abs(given.astype(np.float64) - expected) / step
    assert given.dtype == expected.dtype and len(np.unique(expected)) > 3
    assert steps.max() < 2.01 and (steps > 0.01).mean() < 0.02


def quantised_conv(net, x, inputs, outputs, size=1, group=1, weights_zero=None, **options):
    dtype = np.int8 if weights_zero is None else np.uint8
    scales = net.scales(outputs, about=0.012 / (inputs // group * size * size) ** 0.5)
    zeros = np.full(outputs, weights_zero or 0, dtype)
    weights = net.DequantizeLinear(net.levels(dtype, outputs, inputs // group, size, size), scales, zeros, axis=0)
    return net.Conv(x, weights, net.floats(outputs, scale=0.2), group=group, **options)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_activations_stay_in_8_bits(dtype):
    def zero(level):
        return dtype(level + np.iinfo(dtype).min)

    net = Net()
    x = net.rounded(net.input(net.floats(2, 8, 12, 12), ["n", 8, 12, 12]), 0.03, zero(120))
    x = net.rounded(net.Pad(x, np.int64([0, 0, 1, 1, 0, 0, 1, 1])), 0.03, zero(120))
    x = net.rounded(net.Relu(quantised_conv(net, x, 8, 16, 3)), 0.0171, zero(0))
    x = net.rounded(net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), 0.0171, zero(0))
    y = net.rounded(quantised_conv(net, x, 16, 16, 3, 16, pads=[1] * 4), 0.0413, zero(131))
    y = net.rounded(quantised_conv(net, y, 16, 16, weights_zero=100), 0.0437, zero(127))
    y = net.rounded(net.Clip(net.Add(x, y), np.float32(0), np.float32(6)), 0.0171, zero(0))
    joined = net.rounded(net.Concat(x, y, axis=1), 0.0171, zero(0))
    model = net.model(net.rounded(quantised_conv(net, joined, 32, 8), 0.0531, zero(128)))
    (result,), steps = run(model, net.feeds)
    assert_within_a_step(result, run_peer(model, net.feeds)[0], 0.0531)
    assert {step.device for step in steps} == {"cpu"}
    assert [step.precision for step in products(steps).values()] == ["int8"] * 4
    graph = optimize(read(model))
    assert {node.op.kind for node in graph.nodes}.isdisjoint({"Dequantize", "Xor", "Relu", "Pad", "Conv"})
    assert {node.output.dtype.name for node in graph.nodes if node.op.kind in ("MaxPool", "Concat")} == {"uint8"}


@pytest.mark.parametrize("x_type", [np.uint8, np.int8])
@pytest.mark.parametrize("weights_type", [np.uint8, np.int8])
def test_integer_products_are_exact(x_type, weights_type):
    net = Net()
    x, image, zero = (net.levels(x_type, *shape) for shape in ((5, 300), (1, 6, 5, 5), ()))
    weights, filters, zeros = (net.levels(weights_type, *shape) for shape in ((300, 250), (4, 6, 3, 3), (250,)))
    product = net.MatMulInteger(net.input(x), weights, net.input(zero), zeros)
    model = net.model(product, net.ConvInteger(net.input(image), filters, zero, zeros[0]))
    (sums, convolved), steps = run(model, net.feeds)
    np.testing.assert_array_equal(sums, (x.astype(int) - zero) @ (weights.astype(int) - zeros))
    patches = np.lib.stride_tricks.sliding_window_view(image.astype(int) - zero, (3, 3), (2, 3))
    np.testing.assert_array_equal(convolved, np.einsum("ncyxij,ocij->noyx", patches, filters.astype(int) - zeros[0]))
    assert [step.precision for step in products(steps).values()] == ["int8"] * 2


@pytest.mark.parametrize("shapes", [[(), (), ()], [(24,), (), (24,)]])
def test_dynamically_quantised_siblings_become_one_product(shapes):
    net = Net()
    q, scale, zero = net.DynamicQuantizeLinear(net.input(net.floats(2, 20, 48), ["n", "s", 48]), outputs=3)
    heads = []
    for scales in (net.scales(*shape, about=0.01) for shape in shapes):
        sums = net.Cast(net.MatMulInteger(q, net.levels(np.int8, 48, 24) // 2, zero), to=FLOAT)
        heads.append(net.Add(net.Mul(sums, net.Mul(scale, scales)), net.floats(24)))
    model = net.model(*heads)
    results, steps = run(model, net.feeds)
    assert error(results, run_peer(model, net.feeds)) < 1e-5
    assert [step.precision for step in products(steps).values()] == ["int8"]


def test_a_scale_for_each_row():
    net = Net()
    x = net.DequantizeLinear(
        net.input(net.levels(np.int8, 6, 40)), net.scales(6, about=1), net.levels(np.int8, 6), axis=0
    )
    model = net.model(net.MatMul(x, net.DequantizeLinear(net.levels(np.int8, 40, 9), np.float32(0.1))))
    results, steps = run(model, net.feeds)
    assert error(results, run_peer(model, net.feeds)) < 1e-5
    assert products(steps)["matmul0"].ops[0] == "IntegerMatMul"


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("is_whole", [False, True])
def test_only_a_whole_zero_point_is_taken_off_integer_sums(dtype, is_whole):
    net = Net()
    levels, zero = net.input(net.levels(dtype, 6, 40) % 2), net.input(net.floats(6, 1))
    zero = net.Clip(net.Round(zero), np.float32(-128), np.float32(127)) if is_whole else zero
    x = net.Mul(net.Sub(net.Cast(levels, to=FLOAT), zero), net.scales(6, 1, about=1))
    model = net.model(net.MatMul(x, net.DequantizeLinear(net.levels(np.int8, 40, 9), np.float32(0.125))))
    results, steps = run(model, net.feeds)
    assert error(results, run_peer(model, net.feeds)) < 1e-6
    assert ("IntegerMatMul" in products(steps)["matmul0"].ops) == is_whole


def test_sums_that_could_overflow_are_not_made_in_integers():
    net, depth = Net(), 70_000
    x = net.DequantizeLinear(net.input(np.full((1, depth), 255, np.uint8)), np.float32(1))
    model = net.model(net.MatMul(x, net.DequantizeLinear(np.full((depth, 2), 127, np.int8), np.float32(1))))
    np.testing.assert_allclose(run(model, net.feeds)[0][0], [[depth * 255 * 127] * 2], 1e-3)


def n_bits(net, x, bits, zeros, depth=200, columns=330):
    packed = net.levels(np.uint8, columns, 7, 4 * bits)
    zeros = {"none": "", "packed": net.levels(np.uint8, columns * -(-7 * bits // 8))}[zeros]
    options = {"K": depth, "N": columns, "bits": bits, "block_size": 32}
    return net.MatMulNBits(x, packed, net.scales(columns * 7, about=0.1), zeros, domain=MICROSOFT, **options)


def blocked(net, x, dtype, axis):
    levels = (net.levels(np.int8, 200, 330) >> 4).astype(dtype)
    shape = (7, 330) if axis == 0 else (200, 11)
    return net.MatMul(x, net.DequantizeLinear(levels, net.scales(*shape, about=0.1), axis=axis, block_size=32))


def by_channel(net, x):
    weights = net.DequantizeLinear(
        net.levels(np.uint8, 330, 200), net.scales(330, about=1), net.levels(np.uint8, 330), axis=0
    )
    return net.Gemm(x, weights, transB=1)


@pytest.mark.parametrize(
    ("write", "precision"),
    [
        (lambda net, x: n_bits(net, x, 4, "none"), "int4"),
        (lambda net, x: n_bits(net, x, 4, "packed"), "int4"),
        (lambda net, x: n_bits(net, x, 8, "packed"), "int8"),
        (lambda net, x: blocked(net, x, ml_dtypes.int4, 0), "int4"),
        (lambda net, x: blocked(net, x, ml_dtypes.int4, 1), "int4"),
        (by_channel, "int8"),
        (lambda net, x: net.MatMul(x, net.Cast(net.floats(200, 330).astype(np.float16), to=FLOAT)), "fp16"),
        (
            lambda net, x: net.MatMul(x, net.Mul(net.Cast(net.levels(np.int8, 200, 330), to=FLOAT), net.floats(330))),
            "int8",
        ),
    ],
)
def test_weights_stay_compact(write, precision):
    net = Net()
    model = net.model(write(net, net.input(net.floats(3, 200))))
    results, steps = run(model, net.feeds)
    assert error(results, run_peer(model, net.feeds)) < 1e-5
    assert [(step.device, step.precision, step.ops[0]) for step in steps] == [("cpu", precision, "CompactMatMul")]


@pytest.mark.parametrize(("dtype", "precision"), [(np.float16, "fp16"), (ml_dtypes.bfloat16, "bf16")])
def test_a_model_in_halves_runs_on_its_own_weights(dtype, precision):
    net = Net()
    x, weights = net.floats(3, 200).astype(dtype), net.floats(200, 330).astype(dtype)
    results, steps = run(net.model(net.Relu(net.MatMul(net.input(x), weights))), net.feeds)
    expected = np.maximum(x.astype(np.float64) @ weights.astype(np.float64), 0).astype(dtype)
    assert error(results, [expected]) <= ml_dtypes.finfo(dtype).eps
    assert {step.device for step in steps} == {"cpu"} and products(steps)["matmul0"].precision == precision


@pytest.mark.parametrize("options", [{"axis": 0}, {"axis": 1}, {"axis": 1, "block_size": 32}])
def test_only_the_rows_that_are_looked_up_are_widened(options):
    net = Net()
    shape = (900, 3) if "block_size" in options else ((900, 80)[options["axis"]],)
    table = net.DequantizeLinear(
        net.levels(np.uint8, 900, 80), net.scales(*shape, about=1), net.levels(np.uint8, *shape), **options
    )
    model = net.model(net.Gather(table, net.input(np.int64([[0, 899, -2, 17]]))))
    assert error(run(model, net.feeds)[0], run_peer(model, net.feeds)) < 1e-6
    assert (
        max(x.data.nbytes for node in optimize(read(model)).nodes for x in node.inputs if x.data is not None) == 72_000
    )


def test_no_float_copy_of_the_weights_is_made():
    net = Net()
    weights = net.DequantizeLinear(net.levels(np.int8, 2048, 2048), net.scales(2048, about=1), axis=0)
    model = net.model(net.Gemm(net.rounded(net.input(net.floats(1, 2048)), 0.1, np.uint8(9)), weights, transB=1))
    read(model)  # with its imports
    tracemalloc.start()
    try:
        optimize(read(model))
        assert tracemalloc.get_traced_memory()[1] < 2 * 2048 * 2048
    finally:
        tracemalloc.stop()


def test_a_body_has_the_weights_around_it_as_constants():
    net, inner = Net(), Net()
    x = net.input(net.floats(2, 200))
    weights = net.DequantizeLinear(net.levels(np.int8, 200, 200), net.scales(200, about=0.001))
    declared = [helper.make_tensor_value_info(*item) for item in (("i", 7, []), ("on", 9, []), ("h", FLOAT, [2, 200]))]
    results = [
        helper.make_empty_tensor_value_info(y) for y in (inner.Identity("on"), inner.Tanh(inner.MatMul("h", weights)))
    ]
    model = net.model(
        net.Loop(net.input(np.array(3)), "", x, body=helper.make_graph(inner.nodes, "body", declared, results))
    )
    outputs, steps = run(model, net.feeds)
    assert error(outputs, run_peer(model, net.feeds)) < 1e-5
    assert products(steps)["matmul0"].precision == "int8"


_LAYERS = {
    "conv": lambda net, x: quantised_conv(net, x, 4, 4, 3, pads=[1] * 4),
    "relu": lambda net, x: net.Relu(x),
    "clip": lambda net, x: net.Clip(x, np.float32(-0.7), np.float32(1.3)),
    "leaky": lambda net, x: net.LeakyRelu(x, alpha=0.137),
    "flip": lambda net, x: net.Mul(x, np.float32([-1.13, 0.57, 1.21, -0.33]).reshape(4, 1, 1)),
    "less": lambda net, x: net.Sub(np.float32(0.31), x),
    "shortcut": lambda net, x: net.Add(x, "dequantizelinear0_0"),
    "gate": lambda net, x: net.Mul(x, net.Sigmoid(x)),
    "pool": lambda net, x: net.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4),
    "turn": lambda net, x: net.Transpose(x, perm=[0, 1, 3, 2]),
    "shift": lambda net, x: net.Pad(x, np.int64([0, 0, 1, 0, 0, 0, -1, 0])),
}


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(list(_LAYERS)), st.sampled_from([None, 0, 77, -128, -9])), max_size=6))
def test_the_passes_keep_the_meaning_of_any_chain(layers):
    net = Net()
    x = net.rounded(net.input(net.floats(1, 4, 9, 9)), 0.0213, np.int8(3))
    for name, zero in layers:
        x = _LAYERS[name](net, x)
        if zero is not None:
            x = net.rounded(x, net.scales(about=0.02), np.int8(zero) if zero < 0 else np.uint8(zero))
    graph, arguments = read(net.model(net.QuantizeLinear(x, np.float32(0.0471), np.int8(-5)))), list(net.feeds.values())
    (result,), (expected,) = interpret(optimize(graph), arguments), interpret(graph, arguments)
    differences = np.abs(result.astype(int) - expected)
    assert result.dtype == np.int8 and differences.max() <= 1 and differences.mean() < 0.02
