"""The smallest case of each fault that random models have found."""

import numpy as np
import onnx.parser
import pytest
from ml_dtypes import uint4
from onnx import helper, numpy_helper

from fuzz.models.case import Case
from fuzz.models.trial import trial
from sporeling.ops.symbolic import Dims


def check(text, *, isa="", l2_bytes=512 << 10, opset=21, stored=(), **feeds):
    """An input that `feeds` leaves out gets random numbers. `stored` has weights that are too long to spell."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> case {text}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in dict(stored).items())
    numbers, arrays = np.random.default_rng(0), {}
    for port in model.graph.input:
        type_ = port.type.tensor_type
        dtype, shape = helper.tensor_dtype_to_np_dtype(type_.elem_type), [dim.dim_value for dim in type_.shape.dim]
        random = numbers.integers(0, 100, shape) if dtype.kind in "iu" else numbers.standard_normal(shape)
        arrays[port.name] = np.array(feeds.get(port.name, random)).astype(dtype)
    assert trial(Case(model.SerializeToString(), [arrays], isa, l2_bytes)) is None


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
