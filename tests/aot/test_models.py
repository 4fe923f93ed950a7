"""Whole models of every format, compiled, against what other runtimes give."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from sporeling import Session
from tests.aot.harness import Caller, Library, assert_close, demo
from tests.control.onnx_programs import random_model
from tests.ms.test_cases import CASES, HERE, INDEX, recorded
from tests.session.models import ADD, model

DIGITS = Path(__file__).parents[2] / "src/sporeling/demo/digits.onnx"
SOME = {
    "host": ("ms_tail_recursive", "nms", "int8_conv_int8_io", "external_weights"),
    "aarch64": ("dyn_transformer", "int8_resnet", "flow_if_in_loop"),
    "arm": ("net_mobilenet", "dyn_mlp_batch", "int8_conv", "flow_loop_scan", "non_zero", "ms_tail_recursive"),
}


def case(toolchain, path):
    is_quick = path.parent.name in SOME[toolchain] and (path.suffix == ".mindir" or path.parent.name[:3] != "ms_")
    marks = () if is_quick else pytest.mark.slow
    return pytest.param(toolchain, path, id=f"{toolchain}-{path.parent.name}{path.suffix}", marks=marks)


@pytest.mark.parametrize(("toolchain", "path"), [case(toolchain, path) for toolchain in SOME for path in CASES])
def test_mindspore_lite_case(toolchain, path, tmp_path):
    (inputs, expected), limits = recorded(path.parent), INDEX[path.parent.name]
    results = demo(path, tmp_path, toolchain).run(inputs, "--threads", "3", with_shapes=True)
    assert_close(results, expected, limits["rtol"], limits["atol"])


def test_recursion(tmp_path):
    inputs, expected = recorded(folder := HERE / "exported/2.10-branches")
    assert_close(Library(folder / "model.mindir", tmp_path)(*inputs), expected, 2e-4, 2e-4)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 40))])
def test_random_control_flow(seed, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    data, cases = random_model(seed)
    proto = onnx.load_from_string(data)
    items = proto.graph.input.pop().name  # the C interface has no lists
    proto.graph.node.insert(0, helper.make_node("SequenceConstruct", [proto.graph.input[4].name], [items]))
    proto.graph.output.pop()
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    theirs = onnxruntime.InferenceSession(proto.SerializeToString(), settings)
    caller = Caller(Library(proto.SerializeToString(), tmp_path))
    for feeds in cases:
        del feeds[items]
        assert_close(caller.run(*feeds.values()), theirs.run(None, feeds), 1e-3, 1e-4)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "int8"])
def test_each_precision_gives_the_bits_of_a_session(precision, tmp_path):
    session = Session(DIGITS, precision=precision)
    shape = [3 if isinstance(dim, str) else dim for dim in session.inputs[0].shape]
    x = np.random.default_rng(0).random(shape, np.float32)
    np.testing.assert_equal(Library(DIGITS, tmp_path, precision=precision)(x), list(session.run([x]).values()))


@pytest.mark.parametrize("toolchain", ["aarch64", "arm"])
def test_the_second_plan_and_separate_weights_on_arm(toolchain, tmp_path):
    program = demo(ADD, tmp_path, toolchain, separate_weights=True)
    a, b = np.float32([1, 2, 3]), np.float32([10])
    assert_close(program.run([a, b]), [a + b])


@pytest.mark.parametrize("toolchain", ["aarch64", "arm"])
def test_random_numbers_differ_from_run_to_run(toolchain, tmp_path):
    program = demo(model("g () => (float[64] y) { y = RandomUniform<shape = [64]>() }"), tmp_path, toolchain)
    first, second = (program.run([])[0] for _ in range(2))
    assert 0.2 < first.mean() < 0.8 and (first != second).any()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mobilenet_v2", "resnet50_int8", "minilm", "silero_vad", "loop_rnn"])
@pytest.mark.filterwarnings("ignore:the code assumes")
def test_a_model_of_the_zoo_on_a_cortex_a76(name, tmp_path):
    from benchmarks.cases import Case

    onnxruntime = pytest.importorskip("onnxruntime")
    if not (folder := Path(os.environ.get("ZOO", "zoo"), name)).is_dir():
        pytest.skip("needs ZOO, a folder built by python -m benchmarks.zoo")
    stored = Case.load(folder)
    program, theirs = demo(stored.model, tmp_path, "aarch64"), onnxruntime.InferenceSession(stored.model)
    shorter = [{key: x[:, :19] for key, x in stored.feeds.items()}] if name == "minilm" else []
    for feeds in (stored.feeds, *shorter):
        results = program.run([feeds[port.name] for port in theirs.get_inputs()])
        for got, wanted in zip(results, theirs.run(None, feeds), strict=True):
            np.testing.assert_allclose(got, wanted, 0, stored.tolerance * np.abs(wanted).max(), strict=True)
