"""The drop-in for ONNX Runtime."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

from sporeling.compat import onnxruntime as ort
from tests.compat.onnx_models import model, write_models
from tests.compat.processes import EXEC, assert_same, output, transcripts

X = np.float32([[1, 2]])
FEEDS = {"x": X, "k": np.array(1)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_models(made := tmp_path_factory.mktemp("onnx"))
    return made


def test_a_program_prints_what_it_does_on_onnx_runtime(folder):
    assert_same(*transcripts("for_onnxruntime.py", folder=folder))


def test_install_keeps_the_real_package_unloaded_until_its_device_is_asked_for(folder):
    ort.InferenceSession(folder / "affine.onnx")  # fills the cache
    program = """if True:
        import sys, numpy, psutil, sporeling
        from sporeling.compat import onnxruntime as ours
        def is_loaded():
            return any("onnxruntime_pybind11_state" in part.path for part in psutil.Process().memory_maps())
        ours.install(), ours.install()
        import onnxruntime.capi.onnxruntime_pybind11_state, onnxruntime.capi.build_and_package_info
        session = onnxruntime.InferenceSession("affine.onnx")
        assert onnxruntime is ours and session.get_modelmeta().version == 7 and not is_loaded()
        assert {"onnx", "llvmlite", "sporeling.formats"}.isdisjoint(sys.modules)
        delegated = sporeling.Session("affine.onnx", devices=["onnxruntime", "cpu"])
        assert delegated.run({"x": [[1, 2]], "k": 1})["y"].tolist() == [[17, 30]] and is_loaded()
        assert "onnxruntime" in {step.device for step in delegated.plan.steps} and sys.modules["onnxruntime"] is ours
        import onnxruntime.quantization
    """
    output(*EXEC, "-W", "error::RuntimeWarning", "-c", program, cwd=folder)


def test_install_warns_after_the_real_import_and_needs_no_real_package():
    program = """if True:
        import importlib.util, sys, warnings, onnxruntime as real
        from sporeling.compat import onnxruntime as ours
        with warnings.catch_warnings(record=True) as caught:
            ours.install()
        from onnxruntime.capi.onnxruntime_pybind11_state import Fail
        print(Fail is ours.Fail, real is not sys.modules["onnxruntime"], *(warning.message for warning in caught))
        sys.modules["onnxruntime"] = None
        ours.install()
        print(importlib.import_module("onnxruntime") is ours)
    """
    first, second = output("-c", program).splitlines()
    assert first.startswith("True True onnxruntime was imported before install()") and second == "True"


def test_terminate_ends_only_the_runs_that_have_those_options(folder):
    session = ort.InferenceSession(folder / "endless.onnx")
    feeds, both = {"turns": np.array(2**40), "x": X[0, :1]}, (ort.RunOptions(), ort.RunOptions())
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(session.run, None, feeds, options) for options in both]
        try:
            while not all(options._runs for options in both):
                threading.Event().wait(0.001)
            both[0].terminate = True
            assert isinstance(runs[0].exception(60), ort.Fail) and not runs[1].done()
        finally:
            both[0].terminate = both[1].terminate = True
    assert "terminate" in str(runs[1].exception())


def test_threads_override_an_initializer_each_with_its_own_value(folder, tmp_path):
    (copy := tmp_path / "gone.onnx").write_bytes((folder / "affine.onnx").read_bytes())
    session = ort.InferenceSession(copy)
    copy.unlink()

    def run(step):
        return session.run(["y"], FEEDS | ({"bias": np.float32([step, 0])} if step else {}))[0].tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, [1, 0, 2, 1, 0])) == [[[8, 10]], [[17, 30]], [[9, 10]], [[8, 10]], [[17, 30]]]


def test_one_buffer_is_bound_as_both_the_old_and_the_new_state():
    flip = model("flip (float[2, 2] x) => (float[2, 2] y) { y = Transpose(x) }")
    session = ort.InferenceSession(flip.SerializeToString())
    binding, state = session.io_binding(), ort.OrtValue.ortvalue_from_numpy(np.float32([[1, 2], [3, 4]]))
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    session.run_with_iobinding(binding)
    assert state.numpy().tolist() == [[1, 3], [2, 4]]
    with pytest.raises(RuntimeError, match="at the address 0"):
        binding.bind_input("x", "cpu", 0, np.float32, [2, 2], 0)


def test_the_profile_and_the_optimised_model_are_written(folder, tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    options.optimized_model_filepath = str(tmp_path / "again.onnx")
    session = ort.InferenceSession(folder / "affine.onnx", options)
    session.run(None, FEEDS)
    events = json.loads(Path(session.end_profiling()).read_text())
    assert {event["cat"] for event in events} == {"Session", "Node"} and session.end_profiling() == ""
    assert ort.InferenceSession(tmp_path / "again.onnx").run(["y"], FEEDS)[0].tolist() == [[17, 30]]


def test_an_optimised_model_that_cannot_be_written_is_an_invalid_argument(folder, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "absent/again.onnx")
    with pytest.raises(ort.InvalidArgument, match=r"cannot write .*again\.onnx"):
        ort.InferenceSession(folder / "affine.onnx", options)


def test_element_types_have_the_numbers_and_names_of_onnx():
    for name, number in onnx.TensorProto.DataType.items()[1 : onnx.TensorProto.FLOAT6E3M2 + 1]:
        value = ort.OrtValue.ortvalue_from_shape_and_type([2], number)
        assert value.numpy().dtype == onnx.helper.tensor_dtype_to_np_dtype(number)
        assert (value.element_type(), value.data_type()) == (number, f"tensor({name.lower()})")


def test_errors_name_their_cause(folder):
    session = ort.InferenceSession(folder / "affine.onnx")
    with pytest.raises(ort.InvalidArgument, match=r"'x': expected tensor\(float\), got tensor\(double\)"):
        session.run(None, FEEDS | {"x": X.astype(float)})
    with pytest.raises(ort.InvalidArgument, match=r"\['batch', 2\], got \[2, 1\]"):
        session.run(None, FEEDS | {"x": X.T})
    with pytest.raises(ort.InvalidGraph, match=r"unknown\.onnx.*Sprout"):
        ort.InferenceSession(folder / "unknown.onnx")
