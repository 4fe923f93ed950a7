"""Files that pass a limit are refused within 4 GB and 30 s. Those that only come near one give the right answer."""

import re

import numpy as np
import pytest

import sporeling
from sporeling import limits
from tests.limits import onnx_bombs, other_bombs
from tests.limits.capped import capped
from tests.limits.onnx_bombs import chain, graph, ones, sizes, summed

NODES, AXES, STEPS = "the limit is 1000000", "axes, and the limit is 32", r"past the limit of \d+ steps"
TENSOR, TABLES, ARRAYS = "the limit for a tensor", "tables overlap", "constants expand to more than the limit"
DEEP, DIMENSION = "nested too deeply", "a dimension that the model computes"

REFUSED = {
    "doubling_functions": "with its functions inlined",
    "deep_branches": DEEP,
    "branches_in_functions": DEEP,
    "high_rank_input": AXES,
    "high_rank_result": AXES,
    "long_shape": AXES,
    "long_expansion": AXES,
    "vast_input": TENSOR,
    "vast_empty_tensor": TENSOR,
    "vast_constant": TENSOR,
    "vast_range": TENSOR,
    "tiles": TENSOR,
    "concatenations": TENSOR,
    "large_output": "no memory for the outputs",
    "sparse_weights": ARRAYS,
    "squared_sizes": "too large",
    "squared_sums": DIMENSION,
    "outer_products": DIMENSION,
    "ms_many_nodes": NODES,
    "ms_aliased_nodes": TABLES,
    "ms_aliased_names": TABLES,
    "ms_one_entropy_coded": "the file accounts for",
    "ms_many_parts": "1073741824 parts",
    "ms_high_rank": AXES,
    "mindir_deep_attribute": DEEP,
    "tflite_aliased_metadata": TABLES,
    "tflite_variables": ARRAYS,
}
REFUSED_AFTER_SECONDS = {
    "many_nodes": NODES,
    "nested_loops": STEPS,
    "long_names": STEPS,
    "many_inputs_in_each_call": STEPS,
    "long_attribute_in_each_call": ARRAYS,
    "growing_constant": "no memory for the outputs",
    "doubling_text": "out of memory",
    "aliased_weights": ARRAYS,
    "ms_node_listed_often": STEPS,
    "ms_entropy_coded": ARRAYS,
    "ms_indexed": ARRAYS,
    "ms_deep_calls": "more than 1000 deep",
    "ms_calls_of_every_shape": STEPS,
    "mindir_many_nodes": "more than 2000000",
    "mindir_tuples": STEPS,
    "mindir_deep_tuples": DEEP,
    "tflite_aliased_operators": TABLES,
    "tflite_aliased_weights": ARRAYS,
    "tflite_doubling_calls": STEPS,
    "tflite_endless_initialisation": STEPS,
}
RIGHT = {  # the sum of the results, for inputs of ones in which a free size is 2
    "shared_sizes": 0,
    "wide_window": 9,
    "deep_window": 24,
}
RIGHT_AFTER_SECONDS = {"many_constants": 1501 * 2**20 + 1, "nested_sizes": 0, "wide_constant_window": 10}


def cases(quick, slow):
    return [*quick.items(), *(pytest.param(*case, marks=pytest.mark.slow) for case in slow.items())]


def content_of(name):
    made = (getattr(onnx_bombs, name, None) or getattr(other_bombs, name))()
    return made if isinstance(made, bytes) else made.SerializeToString()


def outcome(content, free=2, device="cpu"):
    try:
        session = sporeling.Session(content, threads=1, devices=[device])
        feeds = [np.ones([free if isinstance(n, str) else n for n in x.shape], x.dtype) for x in session.inputs]
        return float(session.run(feeds)["y"].sum())
    except sporeling.Error as error:
        return str(error)


@pytest.mark.parametrize(("name", "complaint"), cases(REFUSED, REFUSED_AFTER_SECONDS))
def test_refused(name, complaint):
    assert re.search(complaint, capped(outcome, content_of(name)))


@pytest.mark.parametrize(("name", "expected"), cases(RIGHT, RIGHT_AFTER_SECONDS))
def test_right(name, expected):
    assert capped(outcome, content_of(name)) == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize(
    "name", ["nested_loops", "mindir_tuples", "tflite_doubling_calls", "tflite_endless_initialisation"]
)
def test_a_lower_limit_on_steps(name, monkeypatch):
    """The slow cases, in a fraction of their time."""
    monkeypatch.setattr(limits, "_STEPS", 500)
    assert re.search(STEPS, outcome(content_of(name)))


def test_the_highest_rank_runs():
    assert outcome(content_of("many_axes"), free=1) == 2


def test_a_size_with_very_many_terms():
    assert capped(outcome, content_of("many_terms"), 1) == 1


@pytest.mark.parametrize("name", ["costly_constants", "backtracking_pattern"])
def test_a_load_does_not_wait_for_costly_folding(name):
    assert capped(lambda: len(sporeling.Session(content_of(name)).plan.steps)) > 0


def test_what_is_not_folded_is_computed(monkeypatch):
    model = graph(ones(2048) + chain("{new} = Add({old}, c)", 9, "c") + summed()).SerializeToString()
    folded = sporeling.Session(model, devices=["reference"])
    monkeypatch.setattr(limits, "_FOLDED_BYTES", 0)
    computed = sporeling.Session(model, devices=["reference"])
    assert len(folded.plan.steps) == 1 < len(computed.plan.steps)
    assert [session.run([np.float32([1])])["y"] for session in (folded, computed)] == [20481, 20481]


@pytest.mark.parametrize("device", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def test_a_size_nested_deeper_than_pythons_stack(device):
    cuts = sizes("a", 1) + sizes("b", -1) + chain("{new} = Slice({old}, a, b)", 400)
    assert outcome(graph(cuts + "y = Abs(last)", "float[N] x").SerializeToString(), 1000, device) == 200


@pytest.mark.slow
def test_weights_of_more_than_two_gigabytes(tmp_path):
    count = 600_000_000
    with (tmp_path / "weights").open("wb") as file:  # sparse, but for its last number
        file.seek(4 * count - 4)
        file.write(np.float32(7).tobytes())
    model = graph("y = Gather(w, x)", "int64[1] x")
    weight = model.graph.initializer.add(name="w", data_type=1, dims=[count], data_location=1)
    weight.external_data.add(key="location", value="weights")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    assert sporeling.Session(tmp_path / "model.onnx", devices=["reference"]).run([np.int64([-1])])["y"] == 7


@pytest.mark.slow
def test_forty_thousand_nodes_from_functions():
    calls = chain("{new} = local.f({old})", 200)
    function = f"{onnx_bombs.FUNCTION} f (x) => (last) {{ {chain('{new} = Sin({old})', 200)} }}"
    model = onnx_bombs.parsed(f"g (float[1] x) => (y) {{ {calls} y = Abs(last) }} {function}")
    expected = np.float32(1)
    for _ in range(40_000):
        expected = np.sin(expected)
    assert outcome(model.SerializeToString(), device="reference") == pytest.approx(expected, 1e-3)
