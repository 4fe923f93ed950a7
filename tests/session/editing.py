"""Models whose weights can be edited in the file, and a record of what reaches LLVM."""

import re

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from sporeling.backends.cpu.toolchain import compiler, llvm
from tests.session.models import model


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) / 2


def with_weights(text, weights, opset=21):
    proto = onnx.load_from_string(model(text, opset))
    proto.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return proto.SerializeToString()


def by_onnxruntime(content, feeds):
    return onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"]).run(None, feeds)


def assert_close(results, expected, tolerance=1e-4):
    for got, wanted in zip(results.values(), expected, strict=True):
        np.testing.assert_allclose(got, wanted, tolerance, tolerance * np.abs(wanted).max(), strict=True)


def assert_equal(results, expected):
    assert list(results) == list(expected)
    for name, wanted in expected.items():
        np.testing.assert_array_equal(results[name], wanted, strict=True)


@pytest.fixture
def compiled(monkeypatch):
    """The names of what LLVM is given to define."""
    names, compile_object = [], llvm.compile_object

    def record(text, *machine):
        names.extend(re.findall(r"(?m)^(?:define hidden \w+ )?@(\w+)(?! = external)\b", text))
        return compile_object(text, *machine)

    monkeypatch.setattr(llvm, "compile_object", record)
    monkeypatch.setattr(compiler, "usable_cores", lambda: 1)
    return names


# A convolution with its BatchNorm, sibling products, a transposed weight, a LayerNorm and a head with one output.
NET = """
    net (float[n, 16, 8, 8] x) => (float[n, 32] y, float[n, 1] score) <int64[2] rows = {0, 1024}> {
        c = Conv<pads = [1, 1, 1, 1]>(x, filters, shift)
        b = BatchNormalization(c, gamma, beta, mean, variance)
        r = Relu(b)
        f = Reshape(r, rows)
        q0 = MatMul(f, wq)  q = Add(q0, bq)
        k0 = MatMul(f, wk)  k = Add(k0, bk)
        s = Sub(q, k)
        l = LayerNormalization(s, gain, offset)
        g = Gemm<transB = 1>(l, fc, fc_bias)
        y = Mul(g, temperature)
        score = Gemm(y, head, head_bias)
    }
"""
FRESHLY_INITIALISED = {
    "filters": floats(16, 16, 3, 3) / 4,
    "wq": floats(1024, 16, seed=1) / 8,
    "wk": floats(1024, 16, seed=2) / 8,
    "fc": floats(32, 16, seed=3),
    "head": floats(32, 1, seed=4),
    **{name: np.zeros(16, np.float32) for name in ("shift", "beta", "mean", "bq", "bk", "offset")},
    **{name: np.ones(16, np.float32) for name in ("gamma", "variance", "gain")},
    "fc_bias": np.zeros(32, np.float32),
    "head_bias": np.zeros(1, np.float32),
    "temperature": np.float32(2),
}
FEEDS = {"x": floats(2, 16, 8, 8, seed=5)}


def net(**changes):
    return with_weights(NET, FRESHLY_INITIALISED | changes)


def trained(name, seed=9):
    new = floats(*FRESHLY_INITIALISED[name].shape, seed=seed)
    return np.abs(new) + np.float32(0.5) if name == "variance" else new / np.float32(1 + 7 * (new.size > 1000))
