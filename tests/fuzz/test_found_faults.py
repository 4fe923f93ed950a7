"""The smallest case of each fault that random models have found."""

import numpy as np
import onnx.parser
import pytest
from ml_dtypes import uint4
from onnx import helper, numpy_helper

from fuzz.models.case import Case
from fuzz.models.trial import trial
from sporeling.ops.symbolic import Dims


def check(text, *, isa="", l2_bytes=512 << 10, opset=21, stored=(), with_peer=False, **feeds):
    """An input that `feeds` leaves out gets random numbers. `stored` has weights that are too long to spell."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> case {text}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in dict(stored).items())
    numbers, arrays = np.random.default_rng(0), {}
    for port in model.graph.input:
        type_ = port.type.tensor_type
        dtype, shape = helper.tensor_dtype_to_np_dtype(type_.elem_type), [dim.dim_value for dim in type_.shape.dim]
        random = numbers.integers(0, 100, shape) if dtype.kind in "iu" else numbers.standard_normal(shape)
        arrays[port.name] = np.array(feeds.get(port.name, random)).astype(dtype)
    assert trial(Case(model.SerializeToString(), [arrays], isa, l2_bytes), with_peer=with_peer) is None


@pytest.mark.parametrize("isa", ["avx2", "sse2"])
def test_weight_that_lies_128_above_its_zero_point(isa):
    check(
        """(uint8[2, 4] x) => (int32[2, 1] y) <uint8[4, 1] w = {255, 127, 127, 127}, uint8 zero = {127}> {
            y = MatMulInteger(x, w, zero, zero)
        }""",
        isa=isa,
    )


@pytest.mark.parametrize("dtype", [np.uint8, uint4])
def test_one_infinite_row_times_compact_weights(dtype):
    levels = np.random.default_rng(0).integers(0, 16, (256, 130)).astype(dtype)
    check(
        """(float[1, 256] x) => (float[1, 130] y) <float scale = {0.1}> {
            w = DequantizeLinear(levels, scale, zero)
            y = MatMul(x, w)
        }""",
        stored={"levels": levels, "zero": np.array(5, dtype)},
        x=[[1, 2, 3, np.inf, *[1] * 252]],
    )


def test_minus_infinity_to_the_power_of_a_half():
    check("(float[2] x) => (float[2] y) <float half = {0.5}> { y = Pow(x, half) }", x=[-np.inf, 4])


@pytest.mark.parametrize(
    "nodes",
    [
        "gate = HardSigmoid<alpha = 0.16666667, beta = 0.5>(x) y = Mul(x, gate)",
        "half = Mul(x, a) y = Mul(half, b)",
        "sum = ReduceSum(x) y = Mul(sum, third)",
    ],
)
def test_float64_constants_are_not_taken_for_their_float32_neighbours(nodes):
    constants = "double a = {0.5}, double b = {2.0000001}, double third = {0.3333333}"
    check(f"(double[3] x) => (double[?] y) <{constants}> {{ {nodes} }}")


def test_hard_sigmoid_of_float16_is_0_at_minus_3():
    stored = {name: np.float16(number) for name, number in {"zero": 0, "three": 3, "six": 6}.items()}
    nodes = "shifted = Add(x, three) clipped = Clip(shifted, zero, six) y = Div(clipped, six)"
    check(f"(float16[2] x) => (float16[2] y) {{ {nodes} }}", stored=stored, x=[-3, 1])


def test_a_size_past_64_bits_wraps_on_numpy():
    assert Dims((-(2**64) + 5,), (1,)).reference().tolist() == [5]


def test_hard_swish_of_float16_keeps_its_rounded_sixth():
    nodes = "gate = HardSigmoid<alpha = 0.16666667, beta = 0.5>(x) y = Mul(x, gate)"
    check(f"(float16[3] x) => (float16[3] y) {{ {nodes} }}", x=[-3, -2.9, -2.908])


@pytest.mark.parametrize(
    "node",
    [
        "Conv<pads = [1, 1, 1, 1]>(x, dense)",
        "Conv<pads = [1, 1, 1, 1], group = 16>(x, depthwise)",
        "MaxPool<pads = [1, 1, 1, 1], kernel_shape = [3, 3], strides = [2, 2]>(x)",
    ],
)
def test_window_over_a_free_axis_that_is_empty(node):
    stored = {"dense": np.ones((16, 16, 3, 3), np.float32), "depthwise": np.ones((16, 1, 3, 3), np.float32)}
    check(f"(float[1, 16, 8, w] x) => (float[] y) {{ y = {node} }}", stored=stored, x=np.ones((1, 16, 8, 0)))


def test_mean_of_a_sum_that_overflows_is_infinite_as_in_onnx_runtime():
    check("(float[2] x) => (float[1] y) { y = ReduceMean(x) }", with_peer=True, x=[-3e38, -3e38])


@pytest.mark.parametrize(("dtype", "code"), [(np.int64, 7), (np.int32, 6)])
def test_length_times_a_huge_factor_wraps(dtype, code):
    nodes = f"shape = Shape(x) n = Cast<to = {code}>(shape) hash = Mul(n, factor) y = Greater(hash, n)"
    factor = np.array([np.iinfo(dtype).max // 2], dtype)
    check(f"(float[n] x) => (bool[1] y) {{ {nodes} }}", stored={"factor": factor}, x=[1, 2, 3])


@pytest.mark.parametrize("queries", [1, 5])
def test_the_guard_of_an_attention_zeroes_a_row_of_any_nan(queries):
    nodes = "s = MatMul(q, k) p = Softmax(s) lost = IsNaN(p) kept = Where(lost, zero, p) y = MatMul(kept, v)"
    head = f"(float[1, {queries}, 1] q, float[1, 1, 3] k, float[1, 3, 2] v) => (float[] y) <float zero = {{0}}>"
    check(f"{head} {{ {nodes} }}", with_peer=True, q=[[[np.nan], [1], [np.inf], [2], [3]][:queries]])
