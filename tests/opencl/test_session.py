import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sporeling
from sporeling.backends.opencl import list_devices, open_device
from sporeling.ops.products import MatMul
from sporeling.runtime.context import Context
from tests.cpu.cases import Variant, sample
from tests.opencl.harness import Compiled
from tests.session.models import AFFINE, model

cl = pytest.importorskip("pyopencl")

SQUARE = model("square (float[n] x) => (float[n] y) { y = Mul(x, x) }")


def affine(x):
    return x @ np.array([[1, 2], [3, 4], [5, 6]], np.float32) + [10, 20]


@pytest.fixture(scope="module")
def session(device):
    return sporeling.Session(AFFINE, devices=["opencl"])


def test_new_shapes_build_nothing_and_wait_once(session, device, monkeypatch):
    from sporeling.backends.opencl.lane import Lane

    waits, wait = [], Lane.wait
    monkeypatch.setattr(Lane, "wait", lambda lane: (waits.append(lane), wait(lane)))
    monkeypatch.setattr(type(device), "build", lambda *_: pytest.fail("built again"))
    for batch in (1, 70, 0, 3):
        np.testing.assert_allclose(session.run([x := sample(batch, 3)])["y"], affine(x), rtol=1e-5)
    assert len(waits) == 4
    assert [(step.ops, step.device) for step in session.plan.steps] == [(("MatMul", "Add"), "opencl")]


def test_runs_at_once_keep_apart(session):
    inputs = [sample(1 + seed % 9, 3, seed=seed) for seed in range(64)]
    with ThreadPoolExecutor(4) as threads:
        for x, result in zip(inputs, threads.map(lambda x: session.run([x]), inputs)):
            np.testing.assert_allclose(result["y"], affine(x), rtol=1e-5)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_process_is_refused(session):
    def child():
        with pytest.raises(sporeling.DeviceError, match="forked"):
            session.run([sample(1, 3)])

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_choosing_a_device(device):
    (name, description), *_ = list_devices()
    assert (name, description) == ("opencl:0", device.description)
    for which in ("0", device.handle.name.upper(), device.handle.platform.name):
        assert open_device(which).description == description
    with pytest.raises(sporeling.DeviceError, match=r"no OpenCL device matches '99' \(there are 0: "):
        sporeling.Session(AFFINE, devices=["opencl:99"])
    with pytest.raises(sporeling.InputError, match="no option 'queue'"):
        sporeling.Session(AFFINE, devices=[("opencl", {"queue": 1})])


def test_without_pyopencl_the_plan_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyopencl", None)
    (step,) = sporeling.Session(AFFINE, devices=["opencl", "cpu"]).plan.steps
    assert step.device == "cpu" and "pyopencl cannot be imported" in step.reason


def test_without_a_driver_the_plan_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    (path := tmp_path / "model.onnx").write_bytes(AFFINE)
    code = "import sys, sporeling; print(sporeling.Session(sys.argv[1], devices=['opencl', 'reference']).plan)"
    printed = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True, check=True).stdout
    assert "no OpenCL driver is installed" in printed


def test_binaries_come_from_the_cache_unless_it_is_damaged(device, tmp_path, monkeypatch):
    monkeypatch.setenv("SPORELING_CACHE", str(tmp_path))
    made, program = [], cl.Program
    monkeypatch.setattr(cl, "Program", lambda *given: (made.append(isinstance(given[1], str)), program(*given))[1])

    def is_built_from_source():
        fresh = sporeling.Session(SQUARE, devices=[("opencl", {"context": cl.Context([device.handle])})])
        assert fresh.run([[3.0]])["y"] == [9]
        return made.pop()

    assert is_built_from_source() and not is_built_from_source()
    for entry in tmp_path.rglob("*.plan"):
        entry.write_bytes(entry.read_bytes()[:-20] + bytes(range(20)))
    assert is_built_from_source()


def test_names_never_reach_the_source(device):
    from sporeling.backends.opencl.lowering import Lowering

    graph = Variant(symbolic=True).graph(lambda b, x, i: b.gather(b.matmul(x, x), i), sample(3, 3), np.arange(2))
    for item in (*graph.nodes, *graph.inputs, *(node.output for node in graph.nodes)):
        item.name = '*/ "marker'
    graph.parameters[0].atom.kind = "marker"
    sources = Lowering(graph, device.limits).run().sources
    assert len(sources) == 3 and "marker" not in repr(sources)


def test_layers_share_kernels_and_an_arena(device):
    from sporeling.backends.opencl.lowering import Lowering
    from sporeling.backends.opencl.memory import Layout

    def build(b, x):
        for width in range(40, 60):
            x = b.apply(MatMul(), x, b.constant(sample(x.shape[1], width)))
        return x

    lowered = Lowering(Variant().graph(build, sample(50, 7)), device.limits).run()
    assert len(lowered.steps) == 20 and len(lowered.sources) == 1
    assert len(Layout(lowered).regions) == 3  # two that take turns, and the word for faults


def test_profile_counts_each_step(device):
    x = sample(6)
    program = Compiled(device, lambda b, x: b.map("mul", x, x), x, symbolic=True).program
    (result,), (timing,) = program.profile([x], Context())
    np.testing.assert_array_equal(result, x * x)
    assert timing[1:] == (1, 6, 48)


def test_a_tensor_too_large_to_index_is_refused(device):
    def build(b, x):
        return b.reduce("sum", b.expand(x, [x.shape[0]] * 2), [0, 1])

    program = Compiled(device, build, sample(2), symbolic=True)
    with pytest.raises(sporeling.RunError, match="counts up to 4294967296"):
        program.run(sample(1 << 16))


@pytest.mark.parametrize(("precision", "used"), [("fp16", "fp16"), ({"*": "fp16", "matmul0": "fp32"}, "fp32")], ids=str)
def test_a_node_keeps_the_precision_that_is_asked_for_it(device, precision, used):
    text = "m (float[1, 2] x) => (float[1, 2] y) <float[2, 2] w = {0.1, 1, 0, 1}> { y = MatMul(x, w) }"
    session = sporeling.Session(model(text), devices=["opencl"], precision=precision)
    assert [step.precision for step in session.plan.steps] == [used]
    assert session.run([[[1.0, 0.0]]])["y"][0, 0] == (np.float16 if used == "fp16" else np.float32)(0.1)


def test_the_body_of_a_loop_runs_there(device):
    text = """m (int64 turns, float[n] x) => (float[n] y) <bool go = {1}> {
        y = Loop(turns, go, x) <body = body (int64 i, bool on, float[n] a) => (bool on_, float[n] b) {
            on_ = Identity(on)  [square] b = Mul(a, a)
        }>
    }"""
    session = sporeling.Session(model(text), devices=["cpu"], pin={"square": "opencl"})
    assert session.run([3, [2.0, 1.0]])["y"].tolist() == [256, 1]
    assert [step.device for step in session.plan.steps if "Mul" in step.ops] == ["opencl"]
