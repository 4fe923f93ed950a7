"""ONNX's own cases for single operators, through the `Backend` interface and so through `Session`."""

import functools
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

from sporeling import onnx_backend
from tests.onnx.models import assert_same

# Every case that does not pass, with its reason.
LEFT = {
    "test_bernoulli.*": "the expected values are one draw of random numbers",
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts what ceil_mode adds as padding, unlike the other cases and ONNX Runtime"
    ),
}
SHARES = 16  # collecting the cases takes seconds, so that waits until a test runs


@functools.cache
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases(None)


def is_left(case):
    return any(re.fullmatch(pattern, case.name) for pattern in LEFT)


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if value is None else np.asarray(value)


def check(case):
    prepared = onnx_backend.prepare(case.model, threads=1)
    for inputs, outputs in case.data_sets:
        for got, expected in zip(prepared.run(inputs), plain(outputs), strict=True):
            is_coarse = isinstance(expected, np.ndarray) and expected.dtype.name == "bfloat16"
            assert_same(got, expected, max(case.rtol, 2**-6) if is_coarse else case.rtol, case.atol)  # as ONNX's runner


@pytest.mark.parametrize(
    ("share", "expanded"),
    [
        # An expanded case is another one again, with its operator spelled out in simpler ones.
        pytest.param(share, expanded, marks=[pytest.mark.slow] * (expanded and share % 4 > 0))
        for share in range(SHARES)
        for expanded in (False, True)
    ],
)
def test_cases_pass(share, expanded):
    failures = []
    for case in [case for case in cases() if ("_expanded" in case.name) == expanded][share::SHARES]:
        try:
            if not is_left(case):
                check(case)
        except Exception as error:
            failures.append(f"{case.name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")
    assert not failures, "\n".join(failures)


def test_few_are_left():
    assert sum(map(is_left, cases())) <= 0.03 * len(cases())
    for pattern in LEFT:
        assert any(re.fullmatch(pattern, case.name) for case in cases()), pattern


def small_models():
    folder = Path(onnx.__file__).parent / "backend/test/data/simple"
    return [path for path in sorted(folder.iterdir()) if "gradient" not in path.name]  # training is not supported


@pytest.mark.parametrize("folder", small_models(), ids=lambda folder: folder.name)
def test_small_models_pass(folder):
    model = onnx.load(folder / "model.onnx")

    def load(side, ports):
        for place, port in enumerate(ports):
            content = (folder / f"test_data_set_0/{side}_{place}.pb").read_bytes()
            if port.type.HasField("sequence_type"):
                yield onnx.numpy_helper.to_list(onnx.SequenceProto.FromString(content))
            else:
                yield plain(onnx.TensorProto.FromString(content))

    stored = {tensor.name for tensor in model.graph.initializer}
    feeds = load("input", [port for port in model.graph.input if port.name not in stored])
    results = onnx_backend.run_model(model, list(feeds), threads=1)
    assert_same(results, list(load("output", model.graph.output)), 1e-3, 1e-7)
