import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

from sporeling import DeviceError, Session
from sporeling.backends.delegates import delegate as delegate_module
from sporeling.backends.delegates import onnxruntime as provider_module
from sporeling.backends.delegates.writer import Writer
from sporeling.formats import Source, read_model
from sporeling.graph.types import FLOAT32
from sporeling.ops.elementwise import Dequantize, Quantize
from sporeling.ops.formulas import FORMULAS
from sporeling.ops.interpret import interpret
from sporeling.ops.low_precision import IntegerConv, IntegerMatMul
from sporeling.ops.products import Attention
from sporeling.ops.reduction import Accumulate, ArgReduce, Normalize, Softmax
from sporeling.ops.resize import Resize
from sporeling.ops.selection import TopK
from sporeling.ops.windows import Conv, ConvTranspose, Pool, Window
from sporeling.passes import optimize
from sporeling.runtime.context import Context
from sporeling.session.devices import Devices
from tests.cpu.cases import Variant, sample
from tests.cpu.harness import assert_same
from tests.devices.test_conformance import IMAGES, WORDS
from tests.formats.tflite import nets
from tests.session.models import AFFINE

UNWRITTEN = {"log1p", "expm1", "atan2", "mod", "elu", "hard_sigmoid"}  # the last two with parameters that vary
WINDOWS = (Window(3, 2, 1, 1, 0), Window(2, 1, 2, 0, 1))
CROPPING = (Window(2, 1, 1, -1, 0), Window(2, 2, 1, 2, -1))
PLAIN = (Window(3, 2, 1, 1, 0), Window(2, 1, 1, 0, 1))


def formulas(b, x):
    y, names = b.map("add", b.map("abs", x), 0.5), [n for n, f in FORMULAS.items() if f.operands != "bits"]
    inside = b.map("div", y, b.map("add", y, 1))
    operands = {"acosh": [b.map("add", y, 1)], "asin": [inside], "acos": [inside], "atanh": [inside]}
    operands |= {name: [y, inside] for name in ("log", "sqrt", "rsqrt", "pow", "reciprocal")}
    wanted = (name for name in names if name not in UNWRITTEN)
    return [b.map(name, *operands.get(name, [x, y, b.map("add", y, y)])[: FORMULAS[name].arity]) for name in wanted]


def windows(b, x):
    weights, bias = b.constant(sample(6, 3, 2, 2)), b.constant(sample(6))
    results = [b.map("add", b.apply(kind(WINDOWS, 2), x, weights), bias) for kind in (Conv, ConvTranspose)]
    results += [b.apply(kind(CROPPING), x, b.constant(sample(3, 2, 2, 4))) for kind in (Conv, ConvTranspose)]
    pools = [Pool("max", WINDOWS), Pool("mean", PLAIN), Pool("sum", PLAIN), Pool("sum", CROPPING)]
    return results + [b.apply(pool, x) for pool in pools]


def in_another_order(b, x):
    x = b.transpose(x, [2, 0, 3, 1])
    ops = [Softmax(1), Softmax(3, log=True), Normalize((3,), 1e-5), Normalize((0, 2), 1e-5, center=False)]
    ops += [ArgReduce("max", 2), Accumulate("sum", 0, exclusive=True, reverse=True)]
    scales, zero = b.constant(np.float32([[0.1], [0.2], [0.3], [0.4]])), b.constant(3, np.int8)
    return [
        *(b.apply(op, x) for op in ops),
        *b.apply_many(TopK(2, 0), x),
        *(b.reduce(function, x, [0, 3]) for function in ("sum", "mean", "min", "max", "prod")),
        b.map("mul", x, b.reduce("sum", x, [0, 1], keepdims=False)),
        b.concat([x, b.map("neg", x)], 2),
        b.slice(x, {0: (None, None, -2), 3: (1, -1, 2), 2: (2, 0, -1)}),
        b.pad(x, [1, 0, 0, 2], [0, 1, 0, 1], "edge"),
        b.reshape(x, [x.shape[1], x.shape[0], -1]),
        b.expand(b.reduce("max", x, [0]), x.shape),
        b.gather(x, b.constant([[1, -1]]), 3),
        b.elementwise(Dequantize(), b.elementwise(Quantize("round_away"), x, scales, zero), scales, zero),
        b.from_dims([x.size, 3], dtype=FLOAT32),
    ]


def attention(b, x):
    k = b.slice(x, {2: (1, None, 1)})
    guarded = b.apply(Attention(0.5, -2, zero_nan=True), x, k, k)
    return [guarded, *(b.apply(Attention(0.5, causal, zero_masked=True), x, k, k) for causal in (None, 0, -2))]


def integer_products(b, x):
    levels = b.elementwise(Quantize(), x, b.constant(0.25, FLOAT32), zero := b.constant(20, np.uint8))
    products = (
        b.apply(IntegerConv(WINDOWS, 2), levels, b.constant(sample(6, 3, 2, 2, dtype=np.int8)), zero),
        b.apply(IntegerConv(CROPPING), levels, b.constant(sample(6, 2, 2, 4, dtype=np.int8)), zero),
        b.apply(IntegerMatMul(), levels, b.constant(sample(4, 6, dtype=np.int8)), zero),
    )
    scales = b.constant(np.float32([1, 2, 3, 4, 5, 6]) / 7)
    sums = [b.map("add", b.map("mul", b.cast(y, FLOAT32), scales), b.map("mul", scales, 3)) for y in products]
    return [b.map("clip", b.map("rint", y), -100, 155) for y in sums]


def flags_and_infinities(b, x):
    size, hidden = b.map("abs", x), b.where(b.map("less", x, 2), b.constant(-np.inf, FLOAT32), x)
    extremes = b.reduce("max", hidden, [3]), b.reduce("min", b.map("neg", hidden), [1])
    return [b.map("greater", size, 0.3), b.map("is_nan", size), *extremes]


def resizes(b, x):
    sizes = tuple(length * 2 for length in x.shape[1:3])
    ways = [(mode, way) for mode in ("nearest", "linear") for way in ("half_pixel", "asymmetric", "align_corners")]
    return [b.apply(Resize((1, 2), sizes, None, *way, "floor"), x) for way in [*ways[:2], *ways[3:]]]


@pytest.mark.parametrize("symbolic", [False, True], ids=["fixed", "symbolic"])
@pytest.mark.parametrize(
    "build", [formulas, windows, in_another_order, attention, integer_products, flags_and_infinities, resizes]
)
def test_what_is_written_means_the_same(delegate, build, symbolic):
    x = sample(2, 5, 7, 4) * 2
    graph = Variant(symbolic=symbolic).graph(build, x, fixed=[4])
    onnx.checker.check_model(Writer(graph, checks_indices=False).write().model, full_check=True)
    program = Devices([delegate]).backends[0].compile(graph)
    assert_same(program.run([x], Context()), interpret(graph, [x]), rtol=2e-4, atol=2e-5)


def test_the_forms_are_those_of_an_exporter():
    def kinds(proto):
        graph = optimize(read_model(Source(memoryview(proto.SerializeToString()))).graph)
        return [node.op_type for node in Writer(graph, checks_indices=False).write().model.graph.node]

    assert not {"Transpose", "Mul"} & set(kinds(IMAGES)) and kinds(IMAGES).count("Add") == 1
    assert not {"Slice", "Concat"} & set(kinds(WORDS)) and "LayerNormalization" in kinds(WORDS)


def test_a_tflite_model_gets_there(delegate):
    settings = nets.options("Conv2D", strideW=1, strideH=1, fusedActivationFunction=1)
    net = nets.single("CONV_2D", [sample(1, 6, 6, 3), nets.const(sample(4, 3, 3, 3)), nets.const(sample(4))], settings)
    (got,) = Session(net.serialize(), threads=1, devices=[delegate]).run(net.feeds).values()
    assert_allclose(got, nets.LiteRt(net.serialize()).run(net.feeds)[0], atol=1e-5)


def test_large_weights_go_through_a_file(delegate, monkeypatch):
    monkeypatch.setattr(delegate_module, "_LARGEST_MESSAGE", 0)
    x = sample(1, 3, 8, 8)
    got, wanted = (Session(IMAGES.SerializeToString(), devices=[d]).run([x])["y"] for d in (delegate, "reference"))
    assert_allclose(got, wanted, atol=1e-5)


def test_an_absent_device_falls_back(delegate):
    (step, *_) = Session(AFFINE, devices=[f"{delegate}:abacus", "reference"]).plan.steps
    assert step.device == "reference" and step.reason.startswith(f"{delegate}: absent: ")
    with pytest.raises(DeviceError, match=r"(?i)'matmul0'.*abacus"):
        Session(AFFINE, devices=[f"{delegate}:abacus"])


@pytest.mark.parametrize("delegate", ["openvino"], indirect=True)
def test_openvino_takes_options_and_a_cache_folder(delegate, tmp_path):
    Session(AFFINE, devices=[(f"{delegate}:CPU", {"cache_dir": tmp_path})])
    assert list(tmp_path.iterdir())
    (step, *_) = Session(AFFINE, devices=[(delegate, {"NONSENSE": "1"}), "reference"]).plan.steps
    assert "failed to build" in step.reason and "NONSENSE" in step.reason


def test_a_provider_gets_its_options(monkeypatch, tmp_path):
    real, calls = pytest.importorskip("onnxruntime"), []

    def session(model, settings, providers, **_):
        calls.append((settings, providers))
        made = real.InferenceSession(model)
        return SimpleNamespace(get_providers=lambda: providers[0][:1], get_outputs=made.get_outputs, run=made.run)

    mock = vars(real) | {"InferenceSession": session, "get_available_providers": lambda: ["TensorrtExecutionProvider"]}
    monkeypatch.setattr(provider_module, "_runtime", lambda: SimpleNamespace(**mock))
    options = {"cache_dir": tmp_path, "device_id": 1, "ep.context_enable": 0}
    assert Session(AFFINE, devices=[("onnxruntime:TensorRT", options)]).run([np.float32([[1, 0, 0]])])["y"][0, 0] == 11
    passed = {"trt_engine_cache_path": str(tmp_path), "trt_engine_cache_enable": "True", "device_id": "1"}
    assert calls[-1][1] == [("TensorrtExecutionProvider", passed)]
    assert calls[-1][0].get_session_config_entry("ep.context_enable") == "0"
    assert calls[0][0].get_session_config_entry("session.disable_cpu_ep_fallback") == "1"


def test_only_what_is_asked_for_is_imported_and_never_telemetry(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(AFFINE)
    script = f"""
import sys, sporeling
sporeling.Session({str(path)!r}, devices=["reference"])
assert not {{"openvino", "onnxruntime", "pyopencl"}} & set(sys.modules)
sporeling.Session({str(path)!r}, devices=["openvino", "onnxruntime", "reference"])
assert not [name for name in sys.modules if "telemetry" in name]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
