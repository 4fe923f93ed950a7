"""Identities, constant scales, windows and lookups."""

import numpy as np
import pytest

from sporeling.errors import Error
from sporeling.ops.interpret import interpret
from sporeling.ops.reduction import Normalize
from sporeling.ops.resize import Resize
from sporeling.ops.windows import Pool, Window
from sporeling.passes import optimize
from tests.passes.harness import H, N, W, count, flops, kinds, only, optimized


@pytest.mark.parametrize(
    "spell",
    [
        lambda b, x: b.add(b.mul(1, b.div(b.sub(x, 0), 1)), b.constant(np.zeros(1, np.float32))),
        lambda b, x: b.cast(b.cast(x, np.float64), np.float32),
        lambda b, x: b.mul(x, b.exp(b.expand(b.constant(0, np.float32), x.shape))),
        lambda b, x: b.where(b.constant(True), x, 0),
        lambda b, x: b.div(b.mul(x, 3), 3),
        lambda b, x: b.apply(Resize((1,), (4,)), x),
        lambda b, x: b.reduce("mean", b.unsqueeze(x, [0]), [0], keepdims=False),
    ],
)
def test_identity_disappears(b, spell):
    assert optimized(b, spell(b, b.tensor(N, 4))).nodes == ()


def test_a_neutral_operand_still_broadcasts(b):
    indices = b.cast(b.tensor(N, 1), np.int32)
    assert count(optimized(b, b.mul(indices, b.constant(np.ones(3, np.int32)))), "Expand") == 1


def test_a_bias_of_zeros_stays_for_its_update(b):
    assert count(optimized(b, b.add(b.tensor(N, 4), b.constant(np.zeros(4, np.float32)))), "Add") == 1


@pytest.mark.parametrize("through", [np.float16, np.int32])
def test_a_lossy_cast_stays(b, through):
    assert count(optimized(b, b.cast(b.cast(b.tensor(4), through), np.float32)), "Cast") == 2


def test_work_is_done_before_an_expand(b):
    assert only(optimized(b, b.neg(b.expand(b.tensor(1, H), (3, H)))), "Neg").output.shape == (1, H)


def test_an_expand_that_may_stretch_a_symbol_stays(b):
    b.cautious = True
    graph = optimize(b.finish([b.add(b.tensor(N), b.tensor(H))]))
    assert [x.shape for x in only(graph, "Add").inputs] == [graph.outputs[0].shape] * 2


@pytest.mark.parametrize("exponent", [2, 3, 4, -1, 0.5, -0.5])
def test_small_powers(b, exponent):
    x = np.array([-np.inf, -2, -0.0, 0, 3, np.inf, np.nan], np.float32)
    graph = optimized(b, b.pow(b.tensor(7), exponent), arguments=[x] if abs(exponent) != 0.5 else None)
    assert "Pow" not in kinds(graph)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(interpret(graph, [x])[0], np.power(x, np.full(7, exponent, np.float32)), 1e-6)


def test_a_division_before_a_step_stays_exact(b):
    multiples = np.arange(1, 300) * 41
    graph = optimized(b, b.floor(b.div(b.tensor(N), 41)), arguments=[multiples])
    assert kinds(graph) == ["Div", "Floor"]


def test_integer_arithmetic_is_not_reordered(b):
    x = b.tensor(2, dtype=np.int64)
    graph = optimized(b, b.mul(b.div(b.add(x, 1), 3), 3), arguments=[[2**60 + 3, -8]])
    assert kinds(graph) == ["Add", "Div", "Mul"]


def test_huge_constants_are_not_merged(b):
    x = b.tensor(3)
    rounded, overflowing = b.sub(b.add(x, 12582912), 12582912), b.mul(b.mul(x, 1e38), 1e-38)
    assert len(optimized(b, rounded, overflowing, arguments=[[0.4, 2.6, 50]]).nodes) == 4


def test_affine_chain_becomes_one_product_and_one_sum(b):
    x = b.tensor(N, 4)
    for _ in range(3):
        x = b.add(b.div(b.sub(b.mul(x, b.weights(4)), b.weights(4)), 3), 0.5)
    assert kinds(optimized(b, x)) == ["Mul", "Add"]


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_batch_norm_folds_into_the_convolution_before(b, groups):
    y = b.add(b.conv_first(b.tensor(N, 4, H, W), 8, 3, 1, groups), b.weights(8, 1, 1))
    assert kinds(optimized(b, b.add(b.mul(y, b.weights(8, 1, 1)), b.weights(8, 1, 1)))) == ["Conv", "Add"]


def test_shared_weights_are_scaled_for_each_reader(b):
    weights = b.weights(4, 3)
    before = weights.data.copy()
    outputs = [b.mul(b.matmul(b.tensor(N, 4), weights), b.weights(3)) for _ in range(2)]
    assert kinds(optimized(b, *outputs, weights)) == ["MatMul", "MatMul"]
    np.testing.assert_array_equal(weights.data, before)


def test_a_product_that_others_read_is_not_scaled(b):
    y = b.matmul(b.tensor(N, 4), b.weights(4, 3))
    assert kinds(optimized(b, b.mul(y, 2), y)) == ["MatMul", "Mul"]


@pytest.mark.parametrize("scale", [[[1], [2]], [np.inf, 1, 2]])
def test_scales_that_do_not_fit_into_weights(b, scale):
    y = b.matmul(b.tensor(2, 4), b.weights(4, 3))
    assert kinds(optimized(b, b.mul(y, b.constant(scale, np.float32)))) == ["MatMul", "Mul"]


@pytest.mark.parametrize(("pad", "expected"), [(0, ["Conv", "Add"]), (1, ["Mul", "Add", "Conv"])])
@pytest.mark.parametrize("groups", [1, 2])
def test_affine_folds_into_an_unpadded_convolution_after(b, groups, pad, expected):
    x = b.add(b.mul(b.tensor(N, H, W, 4), b.weights(4)), b.weights(4))
    assert kinds(optimized(b, b.conv(x, 6, 3, pad, groups))) == expected


def test_squeeze_and_excite_takes_one_pass(b):
    x = b.tensor(N, H, W, 4)
    graph = optimized(b, b.add(x, b.mul(x, b.sigmoid(b.reduce("mean", x, [1, 2])))))
    assert [node.op.kind for node in graph.nodes if node.output.shape == x.shape] == ["Mul"]


@pytest.mark.parametrize(("fill", "pads"), [(0, 0), (1, 1)])
def test_zero_pad_folds_into_a_convolution(b, fill, pads):
    x = b.pad(b.tensor(N, 3, H, W), (0, 0, 1, 0), (0, 0, 2, 1), fill=fill)
    assert count(optimized(b, b.conv_first(x, 4, 3, 1)), "Pad") == pads


@pytest.mark.parametrize(
    ("function", "fill", "rectified", "width", "pads"),
    [
        ("max", -np.inf, False, 1, 0),
        ("max", 0, False, 1, 1),
        ("max", 0, True, 1, 0),
        ("max", 0, True, 2, 1),
        ("mean", 0, False, 1, 0),
    ],
)
def test_pad_folds_into_a_pool_where_that_is_exact(b, function, fill, rectified, width, pads):
    x = b.tensor(N, H, 3)
    padded = b.pad(b.relu(x) if rectified else x, (0, width, 0), (0, 1, 0), fill=fill)
    assert count(optimized(b, b.apply(Pool(function, (Window(2),)), padded)), "Pad") == pads


def test_a_pad_of_channels_is_a_concatenation(b):
    x = b.pad(b.relu(b.tensor(N, H, 3)), (0, 0, 0), (0, 0, 2), fill=7)
    assert kinds(optimized(b, x)) == ["Relu", "Concat"]


def test_whole_image_pool_is_a_reduction(b):
    assert kinds(optimized(b, b.apply(Pool("mean", (Window(3), Window(4))), b.tensor(N, 3, 4, 2)))) == ["ReduceMean"]


@pytest.mark.parametrize(("mode", "place"), [("nearest", -1), ("linear", 0)])
def test_pointwise_work_comes_before_nearest_upsampling(b, mode, place):
    large = b.apply(Resize((1, 2), (2 * H, 2 * W), mode=mode), b.tensor(N, H, W, 4))
    assert kinds(optimized(b, b.relu(b.add(b.conv(large, 3), b.weights(3)))))[place] == "Resize"


@pytest.mark.parametrize(("indices", "gathers"), [(1, 0), (-1, 0), ([4, 2, 0], 0), ([-1, 0], 1), ([0, 1, 3], 1)])
def test_evenly_spaced_gather_is_a_slice(b, indices, gathers):
    assert count(optimized(b, b.gather(b.tensor(N, H), b.constant(indices), 1)), "Gather") == gathers


@pytest.mark.parametrize("length", [H, 5])
def test_a_gather_out_of_range_still_fails(b, length):
    graph = optimize(b.finish([b.gather(b.tensor(length), b.constant(5))]))
    with pytest.raises(Error):
        interpret(graph, [np.zeros(5, np.float32)])


def one_hot_product(b, weights):
    hot = b.equal(b.unsqueeze(b.tensor(N, dtype=np.int32), [-1]), b.constant(np.arange(4), np.int32))
    return b.gelu(b.add(b.matmul(b.cast(hot, np.float32), weights), b.weights(3)))


def test_one_hot_product_is_a_lookup_in_a_finished_table(b):
    graph = optimized(b, one_hot_product(b, b.weights(4, 3)), arguments=[[-5, -1, 0, 3, 4, 2**31 - 1]])
    assert "MatMul" not in kinds(graph)
    assert kinds(graph)[-1] == "Gather"


def test_one_hot_product_with_infinite_weights_stays(b):
    weights = b.constant(np.where(np.eye(4, 3), np.inf, 1), np.float32)
    assert "MatMul" in kinds(optimized(b, one_hot_product(b, weights)))


def test_sibling_products_are_one(b):
    x = b.tensor(N, H, 4)
    q, k, v = (b.matmul(x, b.weights(4, width)) for width in (4, 2, 2))
    graph = optimized(b, b.add(q, b.weights(4)), k, b.add(b.weights(1, 1, 2), v))
    assert kinds(graph) == ["MatMul", "Add"]


@pytest.mark.parametrize(("rows", "products"), [(1, 1), (100, 2)])
def test_gate_and_up_keep_their_epilogues_when_there_are_many_rows(b, rows, products):
    x = b.tensor(rows, 4)
    gate, up = (b.matmul(x, b.weights(4, 8)) for _ in range(2))
    assert count(optimized(b, b.mul(b.swish(gate), up)), "MatMul") == products


def feed_forward(b, x, axes=(2,)):
    hidden = b.gelu(b.matmul(b.apply(Normalize(axes, 1e-5), x), b.weights(4, 16)))
    return b.add(x, b.matmul(hidden, b.weights(16, 4)))


def test_only_the_class_token_is_computed(b):
    y = feed_forward(b, feed_forward(b, b.tensor(N, 10, 4)))
    assert flops(optimized(b, b.gather(y, b.constant(0), 1))) * 10 == flops(b.finish([y]))


def test_rows_that_others_read_are_computed_once(b):
    y = feed_forward(b, b.tensor(N, 10, 4))
    assert count(optimized(b, b.gather(y, b.constant(0), 1), y), "MatMul") == 2


def test_a_slice_stops_below_a_norm_across_rows(b):
    graph = optimized(b, b.gather(feed_forward(b, b.tensor(N, 10, 4), axes=(1,)), b.constant(0), 1))
    assert only(graph, "Normalize").output.shape == (N, 10, 4)
