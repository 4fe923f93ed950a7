"""A program for ONNX Runtime. It runs in the folder of `onnx_models.py`'s files."""

import copy
import importlib.util
import pickle
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import _pybind_state, onnxruntime_inference_collection
from onnxruntime.capi import onnxruntime_pybind11_state as errors
from transcript import show

CPU = "CPUExecutionProvider"
X, K = np.float32([[1, 2], [3, 4], [5, 6]]), np.array(21)
FEEDS = {"x": X, "k": K}


def ports(session):
    sides = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    return [[(port.name, port.type, port.shape, str(port)) for port in side] for side in sides]


def options(**settings):
    made = ort.SessionOptions()
    for name, value in settings.items():
        setattr(made, name, value)
    return made


def fields(thing, names):
    return {name: getattr(thing, name) for name in names.split()}


def module():
    ort.set_default_logger_severity(4)
    show("version", lambda: [int(part) for part in ort.__version__.split(".")] >= [1, 23, 2])
    show("found", lambda: importlib.util.find_spec("onnxruntime") is not None)
    show("device", ort.get_device)
    show("providers", lambda: CPU in ort.get_available_providers() and CPU in ort.get_all_providers())
    show("telemetry", ort.disable_telemetry_events)
    show("severity", ort.set_default_logger_severity, 9)
    show("a class", lambda: isinstance(None, ort.InferenceSession | None))
    show("collection", lambda: onnxruntime_inference_collection.InferenceSession is ort.InferenceSession)
    show("state", lambda: (_pybind_state.SessionOptions is ort.SessionOptions, _pybind_state.Fail is errors.Fail))
    for name in ("Fail", "InvalidArgument", "InvalidGraph", "InvalidProtobuf", "NoSuchFile", "NotImplemented"):
        show(name, lambda name: getattr(errors, name).__bases__, name)
    for kind in (ort.GraphOptimizationLevel, ort.ExecutionMode, ort.ExecutionOrder):
        show(
            kind.__name__, dict, ((name, (int(item), item.value, str(item))) for name, item in kind.__members__.items())
        )


def settings():
    names = """intra_op_num_threads inter_op_num_threads enable_cpu_mem_arena enable_mem_pattern enable_mem_reuse
        log_severity_level log_verbosity_level logid execution_mode execution_order graph_optimization_level
        enable_profiling profile_file_prefix optimized_model_filepath use_deterministic_compute"""
    show("defaults", fields, given := options(), names)
    show("misspelt option", options, intra_op_threads=1)
    show("option of a wrong type", options, intra_op_num_threads="2")
    show("option as None", options, intra_op_num_threads=None)
    show("option from NumPy", lambda: options(intra_op_num_threads=np.int64(2)).intra_op_num_threads)
    show("flag as a number", lambda: options(enable_mem_pattern=0).enable_mem_pattern)
    show("no entry", given.get_session_config_entry, "a.b")
    show("entry as a number", given.add_session_config_entry, "a.b", 1)
    show("entry", lambda: (given.add_session_config_entry("a.b", "1"), given.get_session_config_entry("a.b")))
    show("run defaults", fields, run := ort.RunOptions(), "terminate log_severity_level logid")
    show("no run entry", run.get_run_config_entry, "a.b")
    run.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    show("run entry", run.get_run_config_entry, "memory.enable_memory_arena_shrinkage")
    show("run with options", ort.InferenceSession("affine.onnx").run, None, FEEDS, run)
    for count in (-1, 1, 2):
        chosen = options(intra_op_num_threads=count, execution_mode=ort.ExecutionMode.ORT_PARALLEL)
        show(f"{count} threads", lambda chosen: ort.InferenceSession("affine.onnx", chosen).run(None, FEEDS), chosen)
    for way, key in (("name", "batch"), ("denotation", "data_batch")):
        getattr(fixed := options(), f"add_free_dimension_override_by_{way}")(key, 3)
        show(f"fixed by {way}", ports, session := ort.InferenceSession("affine.onnx", fixed))
        show(f"fits the size by {way}", session.run, None, FEEDS)
        show(f"breaks the size by {way}", session.run, None, {"x": X[:2], "k": K})
    (shared := options()).add_initializer("w", value := ort.OrtValue.ortvalue_from_numpy(np.eye(2, dtype=np.float32)))
    show("own initializer", lambda: (ort.InferenceSession("affine.onnx", shared).run(["y"], FEEDS), value.shape()))


def construction():
    def opened(*arguments, **keywords):
        session = ort.InferenceSession(*arguments, **keywords)
        return session.get_providers(), session.get_provider_options(), session._model_path

    content = Path("affine.onnx").read_bytes()
    show("str", opened, "affine.onnx")
    show("path", opened, Path("affine.onnx"), sess_options=options(), providers=[CPU])
    show("bytes", opened, content, options(), [CPU], [{}])
    show("keyword", opened, path_or_bytes=content, providers=[(CPU, {"arena_extend_strategy": "kSameAsRequested"})])
    show("absent provider", opened, content, providers=["CUDAExecutionProvider", CPU])
    show("bad options", opened, content, "quick")
    for model in (
        "absent.onnx",
        "junk.onnx",
        "unknown.onnx",
        "incomplete.onnx",
        b"this is junk",
        bytearray(content),
        3,
    ):
        show(f"open {model!r:.30}", opened, model)
    for name in ("affine", "vague", "old", "words", "items", "classes", "add"):
        session = ort.InferenceSession(f"{name}.onnx")
        show(f"ports of {name}", ports, session)
        about = "description domain graph_description graph_name producer_name version"
        show(f"about {name}", fields, session.get_modelmeta(), about)
        show(f"entries of {name}", sorted, session.get_modelmeta().custom_metadata_map.items())
    show("set providers", session.set_providers, [CPU])
    show("options kept", lambda: session.get_session_options().intra_op_num_threads)


def running():
    def run(name, **feeds):
        return ort.InferenceSession(f"{name}.onnx").run(None, feeds)

    session = ort.InferenceSession("affine.onnx")
    for names in (None, [], ["twice"], ("twice", "y", "y"), ["product"], ["nothing"], "y"):
        show(f"outputs {names}", session.run, names, FEEDS)
    for label, change in {
        "nested lists": {"x": [[1, 2], [3, 4.5]]},
        "list of arrays": {"x": list(X)},
        "tuple": {"x": ((1, 2),)},
        "ragged": {"x": [[1, 2], [3]]},
        "strided": {"x": X[::-1, ::-1]},
        "no rows": {"x": X[:0]},
        "float64": {"x": X.astype(np.float64)},
        "rank": {"x": X[0]},
        "size": {"x": X.T},
        "None": {"x": None},
        "scalar": {"k": np.int64(2)},
        "number": {"k": 2},
        "one element for a scalar": {"k": np.int64([2])},
        "unknown input": {"w": X},
        "value": {"x": ort.OrtValue.ortvalue_from_numpy(X)},
        "overridden": {"bias": np.float32([1, 1])},
        "overridden again": {"bias": np.float32([2, 3])},
        "overridden with float64": {"bias": np.float64([2, 3])},
        "overridden with three": {"bias": np.float32([2, 3, 4])},
        "as stored": {},
    }.items():
        show(label, session.run, None, FEEDS | change)
    show("missing", session.run, None, {"x": X})
    show("misspelt", session.run, None, {"x": X, "kk": K})
    show("list of feeds", session.run, None, [X, K])
    show("keywords", session.run, output_names=["y"], input_feed=FEEDS, run_options=None)
    first, second = session.run(["y"], FEEDS) + session.run(["y"], FEEDS)
    show("own results", lambda: (first.flags.writeable, np.shares_memory(first, second)))
    with ThreadPoolExecutor(4) as pool:
        show("threads", list, pool.map(lambda i: session.run(None, {"x": X * i, "k": K}), range(8)))
    show("vague", run, "vague", x=np.ones((1, 2, 3, 1), np.float32), z=np.ones((1, 3), np.float32))
    show("external data", run, "apart", x=X[0])
    show("old initializer", run, "old", x=X[0], b=X[1])
    show("fractions for integers", run, "pick", x=X[0], at=[1.0, 0.5])
    show("index out of range", run, "pick", x=X[0], at=np.int32([2]))
    show("no broadcast", run, "add", a=X[0], b=X[:, 0])
    show("no reshape", run, "fold", x=X[0])
    for words in (np.array(["fern", "蕨"]), np.array(["fern"], object), ["a", "bc"]):
        show(f"words {words!r}", run, "words", x=words)
    show("sequence", run, "items", xs=list(X))
    show("optional", run, "items", xs=[], o=X[0])
    show("optional as None", run, "items", xs=[X[0]], o=None)
    show("maps", run, "classes", x=X)
    for name, clone in (("shallow", copy.copy), ("error", lambda _: pickle.loads(pickle.dumps(errors.Fail("x"))))):
        show(f"copy {name}", lambda clone: type(clone(session)).__name__, clone)


def stopping():
    session, run = ort.InferenceSession("endless.onnx", options(intra_op_num_threads=2)), ort.RunOptions()
    long, short = ({"turns": np.array(turns), "x": X[0, :1]} for turns in (2**40, 3))
    threading.Timer(0.05, setattr, (run, "terminate", True)).start()
    show("terminated", session.run, None, long, run)
    show("still terminated", session.run, None, short, run)
    run.terminate = False
    show("runs again", session.run, None, short, run)
    answers = queue.Queue()
    for label, feeds in (("async", short), ("async fails", short | {"x": X[0]})):
        session.run_async(None, feeds, lambda *answer: answers.put(answer), "mine")
        results, data, error = answers.get(timeout=60)
        show(label, tuple, (results, data, bool(error), type(error)))
    show("async with a missing input", session.run_async, None, {}, print, None)


def values():
    def facts(value):
        calls = "shape data_type element_type device_name is_tensor is_tensor_sequence is_sparse_tensor has_value numpy"
        return [call() for call in fields(value, calls + " tensor_size_in_bytes").values()]

    show("value", facts, value := ort.OrtValue.ortvalue_from_numpy(array := X.copy()))
    show("shares", lambda: value.data_ptr() == array.ctypes.data)
    show("update", lambda: (value.update_inplace(X * 2), array))
    show("update with another size", value.update_inplace, X[0])
    show("dlpack", lambda: (np.from_dlpack(value), ort.OrtValue.from_dlpack(X).numpy(), np.asarray(value)))
    show("cuda", ort.OrtValue.ortvalue_from_numpy, X, "cuda", 0)
    for element in (np.int64, 7):
        show(f"empty {element}", lambda e: ort.OrtValue.ortvalue_from_shape_and_type([2], e).data_type(), element)
    session = ort.InferenceSession("affine.onnx")
    feeds = {name: ort.OrtValue.ortvalue_from_numpy(x) for name, x in FEEDS.items()}
    show("run with values", lambda: [facts(result) for result in session.run_with_ort_values(None, feeds)])


def binding():
    def run():
        session.run_with_iobinding(bound)
        return bound.copy_outputs_to_cpu(), [value.shape() for value in bound.get_outputs()]

    session = ort.InferenceSession("affine.onnx")
    bound, x, y = session.io_binding(), X.copy(), np.zeros((3, 2), np.float32)
    bound.bind_cpu_input("x", x)
    show("no outputs bound", run)
    bound.bind_output("twice")
    bound.bind_output("y", "cpu")
    show("an input unbound", run)
    bound.bind_ortvalue_input("k", ort.OrtValue.ortvalue_from_numpy(K))
    show("bound", run)
    x += 1
    show("input changed in place", run)
    bound.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    bound.bind_input("x", "cpu", 0, np.float32, X.shape, X.ctypes.data)
    bound.synchronize_inputs()
    show("pointers", lambda: (run(), bound.synchronize_outputs(), y))
    bound.bind_ortvalue_output("y", value := ort.OrtValue.ortvalue_from_shape_and_type([3, 2], np.float32))
    show("into a value", lambda: (run(), value.numpy(), bound.get_outputs()[1].data_ptr() == value.data_ptr()))
    bound.bind_cpu_input("x", X[:2])
    show("output of another shape", run)
    bound.clear_binding_outputs()
    bound.bind_output("y")
    show("cleared", run)
    bound.bind_cpu_input("x", X.astype(np.float64))
    show("input of another type", run)
    show("unknown input", bound.bind_cpu_input, "nothing", X)
    show("unknown output", lambda: (bound.bind_cpu_input("x", X), bound.bind_output("nothing"), run()))
    show("another session", ort.InferenceSession("affine.onnx").run_with_iobinding, bound)


for part in (module, settings, construction, running, stopping, values, binding):
    part()
