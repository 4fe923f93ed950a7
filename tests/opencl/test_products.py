import ml_dtypes
import numpy as np
import pytest

from sporeling.ops.low_precision import CompactMatMul, IntegerConv, IntegerMatMul
from sporeling.ops.products import Attention
from sporeling.ops.windows import Conv, ConvTranspose, Pool, Window
from tests.cpu.cases import sample, with_edges
from tests.opencl.harness import Compiled, check

slow = pytest.mark.slow
SMALL_DEVICES = [{"group_size": 64, "local_bytes": 4096}, {"group_size": 8}, {"group_size": 1}]


def multiply(b, x, y):
    return b.matmul(x, y)


def test_one_program_multiplies_sizes_around_its_tiles(device):
    def build(b, x, weights, bias):
        return b.map("relu", b.map("add", b.matmul(x, weights), bias))

    program = Compiled(device, build, sample(2, 3), sample(3, 4), sample(4), symbolic=True)
    sizes = [(1, 1, 1), (4, 1100, 33), (5, 16, 64), (64, 17, 65), (131, 1030, 3), (0, 3, 5), (7, 0, 2), (2, 0, 2)]
    for rows, depth, columns in sizes:
        program.check(sample(rows, depth), sample(depth, columns, seed=1), sample(columns), atol=2e-4)


@slow
@pytest.mark.parametrize("limits", [{}, *SMALL_DEVICES], ids=str)
def test_broadcast_and_transposed_matrices(device, limits):
    def build(b, x, y, row):
        turned = b.transpose(y, [0, 2, 1])
        return b.matmul(x, turned), b.matmul(row, turned), b.matmul(turned, y)

    check(device, build, with_edges(sample(2, 1, 37, 21)), sample(3, 70, 21), sample(1, 21), atol=1e-4, **limits)


@slow
@pytest.mark.parametrize("rows", [1, 9])
def test_long_sums_do_not_drift(device, rows):
    x, y = np.full((rows, 1 << 17), 0.1, np.float32), np.ones((1 << 17, 2), np.float32)
    np.testing.assert_allclose(Compiled(device, multiply, x, y).run(x, y)[0], 13107.2, rtol=2e-5)  # NumPy's own drifts


@slow
@pytest.mark.parametrize("dtype", ["int32", "int64", "float16", "float64"])
def test_products_of_other_types(device, dtype):
    tolerance = 2e-3 if dtype == "float16" else 1e-12
    x, y = sample(9, 20, dtype=dtype), sample(20, 7, dtype=dtype)
    check(device, multiply, x, y, rtol=tolerance, atol=tolerance)


@slow
def test_products_in_few_bits(device):
    def build(b, levels, x):
        zero, windows = b.constant(np.uint8(7)), (Window(3, 1, 1, 1, 1),)
        nibbles = b.constant(sample(12, 5, dtype="i1").clip(-8, 7).astype(ml_dtypes.int4))
        return [
            b.apply(IntegerMatMul(), levels, b.constant(sample(12, 9, dtype="i1")), zero),
            b.apply(IntegerConv(windows), levels, b.constant(sample(9, 3, 12, dtype="i2")), zero),
            b.apply(IntegerConv(windows, 12), levels, b.constant(sample(12, 3, 1, dtype="i1")), zero),
            b.apply(CompactMatMul(4), x, nibbles, b.constant(sample(3, 5)), b.constant(sample(3, 5, seed=1))),
            b.apply(CompactMatMul(), x, b.constant(sample(12, 5, dtype="f2"))),
        ]

    check(device, build, sample(2, 6, 12, dtype="u1"), sample(2, 12))


def test_grouped_and_depthwise_convolutions_at_any_size(device):
    windows = (Window(3, 2, 1, 1, 0), Window(2, 1, 3, 2, 2))

    def build(b, x):
        layers = [(Conv(windows, 2), sample(14, 3, 2, 3)), (Conv(windows, 6), sample(12, 3, 2, 1))]
        pools = [b.apply(Pool(function, windows), x) for function in ("max", "mean")]
        return [*(b.apply(op, x, b.constant(weights)) for op, weights in layers), *pools]

    program = Compiled(device, build, sample(2, 9, 7, 6), symbolic=True, fixed=[6])
    for shape in [(2, 9, 7), (1, 2, 3), (3, 20, 13), (0, 4, 4)]:
        program.check(sample(*shape, 6))
    program.check(with_edges(sample(1, 8, 8, 6)))


@slow
@pytest.mark.parametrize(
    ("op", "shape", "filters"),
    [
        (Conv((Window(1), Window(1))), (2, 5, 6, 7), 40),
        (Conv((Window(1, 2), Window(1, 1, 1, -1, 0))), (1, 5, 6, 7), 9),
        (Conv((Window(2), Window(3, 1, 1, 1, 1), Window(2, 2))), (2, 3, 4, 5, 3), 70),
        (Conv((Window(5, 1, 2, 4, 4),), 2), (2, 30, 6), 4),
        (ConvTranspose((Window(3, 2, 1, 1, -1), Window(2, 3, 2, 0, 1)), 2), (2, 4, 5, 6), 10),
        (ConvTranspose((Window(4, 2, 1, 1, 1),), 3), (2, 9, 3), 3),
    ],
)
def test_convolutions_with_computed_weights_and_strided_inputs(device, op, shape, filters):
    def build(b, x, weights):
        return b.apply(op, b.move_axis(x, 1, x.rank - 1), weights)

    weights = sample(filters, *(window.size for window in op.windows), shape[-1] // op.groups)
    check(device, build, sample(shape[0], shape[-1], *shape[1:-1]), weights)


@slow
def test_pools_of_integers(device):
    windows = (Window(3, 2, 1, 1, 1),)
    check(device, lambda b, x: [b.apply(Pool(f, windows), x) for f in ("max", "sum")], sample(2, 9, 3, dtype="i1"))


def heads(queries, keys, depth=21, width=35):
    return sample(2, queries, depth), sample(2, keys, depth, seed=1), sample(2, keys, width, seed=2)


def attend(causal=False, **settings):
    def build(b, q, k, *rest):
        return b.apply(Attention(0.3, k.shape[-2] - q.shape[-2] if causal else None, **settings), q, k, *rest)

    return build


@pytest.mark.parametrize("limits", [{}, *(pytest.param(each, marks=slow) for each in SMALL_DEVICES)], ids=str)
def test_causal_attention_at_lengths_around_its_tiles(device, limits):
    program = Compiled(device, attend(True, zero_masked=True), *heads(5, 6), symbolic=True, **limits)
    for lengths in [(1, 1), (1, 130), (4, 3), (37, 64, 16, 70), (70, 9), (65, 200), (0, 5), (3, 0)]:
        program.check(*heads(*lengths))


@slow
@pytest.mark.parametrize("guard", [{}, {"zero_masked": True}, {"zero_nan": True}], ids=str)
def test_attention_with_shared_keys_masks_and_nan(device, guard):
    bias = np.zeros((2, 9, 80), np.float32)
    bias[0, 0], bias[0, 1, :70], bias[0, 2] = -np.inf, -np.inf, np.finfo(np.float32).min
    bias[1, 0, 79], bias[1, 1, 2] = np.nan, np.inf
    q, k, v = heads(9, 80, width=8)
    v[0, 4, 5] = np.nan
    check(device, attend(**guard), q, k[:1], v[:1], bias)


def test_fp16_is_close_and_is_kept_to_layers_whose_weights_fit(device):
    def build(b, x):
        hidden = b.map("relu", b.matmul(x, b.constant(sample(20, 24) / 4)))
        return b.map("mul", b.reduce("sum", hidden, [1]), 1e6), b.matmul(hidden, b.constant(sample(24, 3) * 1e6))

    x = sample(9, 20)
    program = Compiled(device, build, x, precision="fp16")
    assert [step.precision for step in program.program.steps] == ["fp16", "fp32", "fp16"]
    hidden = np.maximum(x @ (sample(20, 24) / 4), 0)
    for given, expected in zip(program.run(x), [hidden.sum(1, keepdims=True), hidden @ sample(24, 3)]):
        assert given.dtype == np.float32
        assert 1e-5 < np.abs(given / 1e6 - expected).max() / np.abs(expected).max() < 3e-3
