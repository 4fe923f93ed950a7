from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper

import sporeling
from sporeling.ops.movement import Concat
from sporeling.ops.products import Attention, MatMul
from tests.cpu.cases import Variant, on_each_target, sample
from tests.cpu.harness import DEFAULT

SUMS = {"rtol": 1e-4, "atol": 1e-4}


def times(weights):
    return lambda b, x: b.apply(MatMul(), x, b.constant(weights))


def is_halved(program, weights):
    return len(program.program.image.weights) < weights.nbytes


@on_each_target
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_one_row_reads_weights_as_halves_only_if_that_changes_none(variant, dtype):
    variant, x = Variant(replace(variant.target, l2_bytes=1 << 16)), sample(1, 300)
    weights = sample(300, 190).astype(dtype).astype(np.float32)
    weights[0, :3] = np.inf, 2.0**-24, -0.0
    program = variant.check(times(weights), x, **SUMS)
    assert is_halved(program, weights) == (dtype != np.float16 or variant.target.converts_float16)
    first_row = np.eye(1, 300, dtype=np.float32)
    np.testing.assert_array_equal(program.run(first_row)[0], weights[:1])
    weights[-1, -1] = 1 + 2.0**-23
    assert not is_halved(variant.compile(times(weights), x), weights)


@pytest.mark.parametrize("has_cache", [False, True])
def test_free_rows_count_as_one_in_a_decoder(has_cache):
    weights = sample(64, 400).astype(ml_dtypes.bfloat16).astype(np.float32)

    def build(b, x, past):
        keys = b.apply(Concat(0), past, x) if has_cache else past
        return times(weights)(b, b.apply(Attention(0.1), x, keys, keys))

    variant = Variant(replace(DEFAULT, l2_bytes=1 << 16), symbolic=True)
    program = variant.check(build, sample(9, 64), sample(5, 64), fixed=(64,), **SUMS)
    program.check(sample(1, 64), sample(5, 64), **SUMS)
    assert is_halved(program, weights) == has_cache


def test_an_update_may_need_all_the_bits():
    rough = sample(1024, 600).astype(ml_dtypes.bfloat16).astype(np.float32)
    ports = [helper.make_tensor_value_info(name, 1, (1, size)) for name, size in (("x", 1024), ("y", 600))]
    node, stored = helper.make_node("MatMul", ["x", "w"], ["y"]), numpy_helper.from_array(rough, "w")
    model = helper.make_model(helper.make_graph([node], "", ports[:1], ports[1:], [stored]))
    with sporeling.Session(model.SerializeToString()) as session:
        for weights in (sample(1024, 600), rough * 2):
            session.update_weights({"w": weights})
            np.testing.assert_array_equal(session.run([np.eye(1, 1024, dtype=np.float32)])["y"], weights[:1])
