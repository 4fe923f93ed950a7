import gc
import os
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from sporeling import DeviceError, InputError, ModelError, RunError, Session, UnsupportedError
from sporeling.formats import Model
from sporeling.graph import TensorType
from sporeling.ops.builder import GraphBuilder
from sporeling.runtime.host import usable_cores
from tests.session.models import AFFINE, MIXED, Choosy, model

X = np.arange(6, dtype=np.float32).reshape(2, 3)
Y = [[23, 36], [50, 72]]


@pytest.mark.parametrize("form", [str, os.fspath, lambda path: path, lambda path: path.read_bytes()])
def test_a_model_comes_as_a_path_or_as_bytes(form, tmp_path, devices):
    (path := tmp_path / "no suffix").write_bytes(AFFINE)
    session = Session(form(path), devices=devices)
    assert_array_equal(session.run({"x": X})["y"], Y)
    assert_array_equal(session.run([X])["y"], Y)
    assert {step.device for step in session.plan.steps} == set(devices)


def test_a_buffer_may_change_after_loading(devices):
    buffer = bytearray(AFFINE)
    session = Session(memoryview(buffer), devices=devices)
    buffer[:] = bytes(len(buffer))
    assert_array_equal(session.run([X])["y"], Y)


def test_inputs_and_outputs_are_described():
    session = Session(model("g (float[batch, ?, 3] x) => (float[?, ?, 3] y) { y = Relu(x) }"), devices=["reference"])
    assert [port[:3] for port in session.inputs] == [("x", np.float32, ("batch", "x_1", 3))]
    assert [port[:3] for port in session.outputs] == [("y", np.float32, ("batch", "x_1", 3))]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"threads": 0}, InputError, "threads must be"),
        ({"threads": 1.5}, InputError, "got 1.5"),
        ({"threads": True}, InputError, "got True"),
        ({"precision": "double"}, InputError, "must be one of"),
        ({"devices": []}, DeviceError, "empty"),
        ({"devices": ["abacus"]}, DeviceError, "'abacus' is unknown"),
        ({"devices": [3]}, DeviceError, "or a Backend, got 3"),
    ],
)
def test_bad_options(options, error, words):
    with pytest.raises(error, match=words):
        Session(AFFINE, **options)


def test_errors_name_the_file(tmp_path):
    (cut := tmp_path / "cut.onnx").write_bytes(AFFINE[:40])
    (empty := tmp_path / "empty.onnx").touch()
    for path in (cut, empty, tmp_path, tmp_path / "absent.onnx"):
        with pytest.raises(ModelError, match=path.name):
            Session(path)
    (good := tmp_path / "good.onnx").write_bytes(AFFINE)
    with pytest.raises(InputError, match=r"good\.onnx: input 'x'"):
        Session(good).run([X.T])
    with pytest.raises(InputError, match="a path or bytes, got int"):
        Session(3)


def test_an_error_about_operators_can_cross_processes():
    with pytest.raises(UnsupportedError, match="Magic") as caught:
        Session(model("g (float[1] x) => (float[1] y) { y = my.domain.Magic(x) }"))
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_outputs_share_memory_with_nothing(devices):
    text = """
        g (float[2, 3] x) => (float[2, 3] same, float[6] flat, float[2] fixed, float[2, 3] r, float[2, 3] twin)
        <float[2] c = {1, 2}, int64[1] six = {6}>
        { same = Identity(x)  flat = Reshape(x, six)  fixed = Identity(c)  r = Relu(x)  twin = Identity(r) }
    """
    session, x = Session(model(text), devices=devices), X.copy()
    first, second = session.run([x]), session.run([x])
    assert list(first) == ["same", "flat", "fixed", "r", "twin"]
    assert not any(np.shares_memory(a, b) for a, b in combinations([x, *first.values(), *second.values()], 2))
    for array in first.values():
        array[...] = -1
    assert_array_equal(session.run([x])["fixed"], [1, 2])
    assert_array_equal(x, X)


def test_a_fallback_shows_in_the_plan():
    session = Session(MIXED)
    outputs = session.run([np.float32([1, 2]), ["a", "b", "cd"]])
    assert [array.tolist() for array in outputs.values()] == [[3, 6], ["aa", "bb", "cdcd"], [3]]
    steps = {step.name: step for step in session.plan.steps}
    assert steps["stringconcat0"].device == "reference" and steps["stringconcat0"].reason.startswith("cpu: ")
    assert steps["mul3"].device == "cpu" and not steps["mul3"].reason


def test_without_the_cpu_nothing_falls_back():
    backend = Choosy(accepts=lambda node: node.op.kind != "MatMul")
    with pytest.raises(DeviceError, match=r"'matmul0' \(MatMul; choosy: dislikes MatMul\)"):
        Session(AFFINE, devices=[backend])
    session = Session(AFFINE, devices=[backend, "cpu"], pin={"add1": backend})
    assert_array_equal(session.run([X])["y"], Y)
    assert [step.device for step in session.plan.steps] == ["cpu", "choosy"]


def test_many_threads_run_at_once(devices):
    session = Session(AFFINE, threads=2, devices=devices)
    weights = np.arange(1, 7).reshape(3, 2)

    def work(seed):
        x = np.random.default_rng(seed).integers(9, size=(seed % 17, 3)).astype(np.float32)
        return all(np.array_equal(session.run([x])["y"], x @ weights + [10, 20]) for _ in range(10))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(60)))


def test_state_is_kept_only_from_runs_that_succeed(monkeypatch, devices):
    b = GraphBuilder()
    index, total = b.input(TensorType(np.dtype(np.int64), ())), b.input(TensorType(np.dtype(np.float32), ()))
    new = b.map("add", total, b.gather(b.constant([1, 10], np.float32), index))
    counter = Model("test", b.finish([new, new]), {"i": index.type}, {"sum": new.type}, (np.float32(100),))
    monkeypatch.setattr("sporeling.session.build.read_model", lambda source, options: counter)
    for _start in ("cold", "warm"):
        session = Session(b"a counter", devices=devices)
        session.run([0])["sum"][...] = 0
        with pytest.raises(RunError):
            session.run([5])
        assert session.run([1]) == {"sum": 111}


def test_a_session_is_freed_without_the_collector(devices):
    session = Session(AFFINE, devices=devices)
    session.run([X])
    context = weakref.ref(session._gate.idle[0])
    gc.disable()
    try:
        del session
        assert context() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "350000 100000"}, 3),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("3:cpu,cpuacct:/x", {"cpu,cpuacct/cpu.cfs_quota_us": "200000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_the_default_thread_count_respects_quotas(membership, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_cores(str(tmp_path)) == cores
