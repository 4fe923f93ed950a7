"""`tune`, `check` and `--precision`. Times are made up, so that nothing depends on the machine."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sporeling import InputError, Session
from sporeling.accuracy import tuner
from sporeling.accuracy.calibration import best_range
from sporeling.accuracy.distance import largest_error
from sporeling.cli.images import Scaling
from sporeling.cli.samples import load_samples
from sporeling.ops.reduction import Softmax
from sporeling.runtime.signature import Port
from tests.cli import test_cli
from tests.onnx.models import parsed, run_peer
from tests.precision.models import Net, error, perceptron, products, residual_net, run

sporeling = test_cli.sporeling  # the fixture

COSTS = {"fp32": 3.0, "fp16": 2.0, "bf16": 2.0, "int8": 1.0}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    def costs(program):
        return {name: COSTS[step.precision] for name, step in products(program.steps).items()}

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tuner, "_TIMING_SECONDS", 0)
    monkeypatch.setattr(tuner.Tuner, "_run_time", lambda self, program: [sum(costs(program).values()) or 1])
    monkeypatch.setattr(
        tuner.Tuner, "_layer_times", lambda self, program: [costs(program).get(x.names[0], 3) for x in self._layers]
    )
    Path("mlp.onnx").write_bytes(perceptron()[0])


def test_tune_spares_the_sensitive_layer(sporeling):
    net = Net()
    x = net.Relu(net.dense(net.input(net.floats(8, 64)), 64, 64))
    spiked = net.Mul(
        net.Tanh(x), np.float32([300] + [1] * 63)
    )  # one channel takes all the levels, and counts for little
    x = net.Relu(net.MatMul(net.Abs(spiked), net.floats(64, 64, scale=0.2) * np.float32([[0]] + [[1]] * 63)))
    Path("net.onnx").write_bytes(model := net.model(net.dense(x, 64, 64)))
    np.save("samples.npy", net.floats(8, 8, 64))
    printed = sporeling("tune net.onnx --inputs samples.npy --max-error 4% -t 1")
    assert "before" in printed.out and "2 int8, 1 fp16" in printed.out and "searching" in printed.err
    unseen = {"x": net.floats(8, 64)}
    results, steps = run(model, unseen, precision="net.plan.json")
    assert [step.precision for step in products(steps).values()] == ["int8", "fp16", "int8"]
    assert error(results, run_peer(model, unseen)) < 0.04 < error(run(model, unseen, precision="int8")[0], results)


def test_tune_calibrates_on_half_of_the_samples_and_reports_the_others(sporeling):
    Path("net.onnx").write_bytes(model := residual_net()[0])
    np.save("images.npy", images := Net().floats(6, 3, 12, 12))
    report = json.loads(sporeling("tune net.onnx --inputs images.npy --max-error 0.3 -t 1 -o p.json --json").out)
    assert (report["layers"], report["calibration_samples"], report["held_out_samples"]) == ({"int8": 5}, 3, 3)
    low, high = json.loads(Path("p.json").read_text())["nodes"]["conv0"]["input_range"]
    assert images[1::2].min() - 1e-4 <= low < -2 and 2 < high <= images[1::2].max() + 1e-4
    held_out = [{"x": image[None]} for image in images[::2]]
    errors = [error(run(model, feeds, precision="p.json")[0], run_peer(model, feeds)) for feeds in held_out]
    assert report["error"] == pytest.approx(max(errors), abs=1e-4)


def test_tune_changes_nothing_if_no_error_is_allowed(sporeling):
    net = Net()
    Path("net.onnx").write_bytes(net.model(net.dense(net.input(net.floats(1, 8)), 8, 8)))
    np.savez("one.npz", **net.feeds)
    printed = sporeling("tune net.onnx --inputs one.npz --max-error 0 -t 1")
    assert "nothing is faster" in printed.out and "one sample" in printed.err
    assert [step.precision for step in Session("net.onnx", precision="net.plan.json").plan.steps] == ["fp32"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tune mlp.onnx --inputs x.npy --max-error much", "--max-error takes a number"),
        ("tune mlp.onnx --inputs x.npy --max-error 0.1 -o mlp.onnx", "would overwrite the model"),
        ("tune mlp.onnx --inputs x.npy --max-error 0.1 -o no/plan.json", "a folder that exists"),
        ("tune mlp.onnx --inputs x.npy --max-error 0.1", "x.npy[0]: mlp.onnx: "),
        ("tune mlp.onnx --inputs empty --max-error 0.1", "there are no samples in empty"),
        ("run mlp.onnx --precision fp16 --precision int8", "given twice"),
        ("bench mlp.onnx --precision matmul9=int8", "the nearest are 'matmul"),
    ],
)
def test_mistakes_are_named(sporeling, line, message):
    np.save("x.npy", np.zeros((2, 5), np.float32))
    Path("empty").mkdir()
    assert message in sporeling(line, code=1).err


def test_a_model_without_inputs_takes_no_raw_sample():
    Path("x.bin").write_bytes(bytes(4))
    with pytest.raises(InputError, match="the model has no inputs"):
        load_samples([], [Path("x.bin")], [], Scaling())


@pytest.mark.parametrize(
    ("declared", "stored", "expected"),
    [
        ((1, 4), [(3, 4)], [(1, 4)] * 3),
        ((2, 4), [(3, 2, 4)], [(2, 4)] * 3),
        (("n", 4), [(3, 4)], [(1, 4)] * 3),
        (("n", 4), [(3, 4), (2, 4)], [(3, 4), (2, 4)]),
        ((), [(2,)], [(), ()]),
    ],
)
def test_samples_are_unstacked(declared, stored, expected):
    Path("all").mkdir()
    Path("all/.DS_Store").touch()
    for index, shape in enumerate(stored):
        np.savez(f"all/{index}.npz", x=np.zeros(shape, np.float32), label=index)
    samples = load_samples([Port("x", np.dtype(np.float32), declared, False, False)], [Path("all")], [], Scaling())
    assert [feeds["x"].shape for feeds in samples.values()] == expected


def test_an_image_is_a_sample_of_one_input():
    Image.new("RGB", (9, 9), (255, 0, 0)).save("a=b.png")
    ports = [Port(name, np.dtype(np.float32), (1, 3, 4, 4), False, False) for name in "xy"]
    (feeds,) = load_samples(ports[:1], [Path("a=b.png")], [], Scaling()).values()
    assert feeds["x"].mean((0, 2, 3)).tolist() == [1, 0, 0]
    with pytest.raises(InputError, match="several inputs"):
        load_samples(ports, [Path("a=b.png")], [], Scaling())


def test_a_rare_outlier_is_clipped():
    assert best_range(np.array([1.0, 100.0]), np.array([1e9, 1.0]))[1] < 20
    assert best_range(np.array([-1.0, 100.0]), np.array([1.0, 1.0])) == (-1, 100)


@pytest.mark.parametrize(
    ("given", "expected", "distance"),
    [
        ([1.0, 9], [1.0, 10], 0.1),
        ([np.nan, np.inf, 1], [np.nan, np.inf, 2], 0.5),
        ([np.nan], [1.0], np.inf),
        ([-3e38, 1], [-3e38, 2], 0.5),
        ([1, 2, 3, 4], [1, 2, 3, 900], 0.25),
        ([1.0], [1.0, 1.0], np.inf),
    ],
)
def test_the_error_of_an_output(given, expected, distance):
    assert largest_error(np.array(given), np.array(expected)) == pytest.approx(distance)


def test_commands_take_a_precision(sporeling):
    report = json.loads(sporeling("profile mlp.onnx -n 1 -t 1 --precision fp16 --precision matmul2=fp32 --json").out)
    assert [step["precision"] for step in report["steps"]] == ["fp16", "fp16", "fp32", "fp16", "fp32"]


def test_check_agrees(sporeling):
    assert sporeling("check mlp.onnx -t 1").out.endswith("they agree\n")


def test_check_names_the_node_in_too_few_bits(sporeling):
    printed = sporeling("check mlp.onnx -t 1 --precision matmul2=int8 --tolerance 0.01%", code=1)
    assert "they part at node 'matmul2' (MatMul)" in printed.out and "on cpu in int8" in printed.out


def test_check_names_the_node_whose_kernel_differs(sporeling, monkeypatch):
    monkeypatch.setattr(Softmax, "reference", lambda self, x: x)
    report = json.loads(sporeling("check mlp.onnx -t 1 --json", code=1).out)
    assert (report["agrees"], report["node"]) == (False, "softmax0")


def test_check_looks_into_a_loop(sporeling):
    body = """body (int64 i, bool on, float[4, 2] h) => (bool still, float[4, 2] next) {
        still = Identity(on)  [squash] t = Tanh(h)  [mix] m = MatMul(t, w)  [turn] next = Neg(m) }"""
    text = f"""g (float[4, 2] x, int64 n) => (float[4, 2] y) <float[2, 2] w = {{0.31, 0.73, -0.57, 0.93}}> {{
        y = Loop(n, "", x) <body = {body}> }}"""
    Path("loop.onnx").write_bytes(parsed(text).SerializeToString())
    printed = sporeling("check loop.onnx -t 1 --precision bf16 --tolerance 1e-5", code=1)
    assert "they part at node 'mix'" in printed.out
