"""Small models written with `onnx.helper`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks.zoo.inputs import speech
from benchmarks.zoo.sources import Built


def _value(name: str, shape: Sequence[int], dtype: int = TensorProto.FLOAT) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, dtype, shape)


def _dense(random: np.random.Generator, name: str, rows: int, columns: int) -> list[TensorProto]:
    arrays = {"w": random.normal(0, rows**-0.5, (rows, columns)), "b": random.normal(0, 0.1, columns)}
    return [numpy_helper.from_array(array.astype(np.float32), f"{name}_{part}") for part, array in arrays.items()]


def _serialise(graph: onnx.GraphProto) -> bytes:
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.checker.check_model(model, full_check=True)
    return model.SerializeToString()


def spectrum(frames: int, bins: int = 64) -> np.ndarray:
    """Standardised log spectra of the speech, one row per 10 ms."""
    windows = np.lib.stride_tricks.sliding_window_view(speech(), 256)[::160][:frames]
    levels = np.log(np.abs(np.fft.rfft(windows * np.hanning(256)))[:, :bins] + 1e-3)
    return ((levels - levels.mean()) / levels.std()).astype(np.float32)


def loop_rnn(steps: int = 500, width: int = 64) -> Built:
    random, node, row = np.random.default_rng(0), helper.make_node, [1, width]
    cell = [
        node("Gather", ["frames", "step"], ["x"]),
        node("Gemm", ["x", "input_w", "input_b"], ["from_x"]),
        node("Gemm", ["h", "state_w", "state_b"], ["from_h"]),
        node("Split", ["from_x"], ["x_reset", "x_update", "x_new"], axis=1),
        node("Split", ["from_h"], ["h_reset", "h_update", "h_new"], axis=1),
        node("Add", ["x_reset", "h_reset"], ["reset_sum"]),
        node("Sigmoid", ["reset_sum"], ["reset"]),
        node("Add", ["x_update", "h_update"], ["update_sum"]),
        node("Sigmoid", ["update_sum"], ["update"]),
        node("Mul", ["reset", "h_new"], ["gated"]),
        node("Add", ["x_new", "gated"], ["new_sum"]),
        node("Tanh", ["new_sum"], ["new"]),
        node("Sub", ["h", "new"], ["gap"]),
        node("Mul", ["update", "gap"], ["kept"]),
        node("Add", ["new", "kept"], ["h_next"]),
        node("Identity", ["h_next"], ["h_scan"]),
        node("Identity", ["go"], ["go_next"]),
    ]
    body = helper.make_graph(
        cell,
        "cell",
        [_value("step", [], TensorProto.INT64), _value("go", [], TensorProto.BOOL), _value("h", row)],
        [_value("go_next", [], TensorProto.BOOL), _value("h_next", row), _value("h_scan", row)],
    )
    constants = [numpy_helper.from_array(np.array(steps, np.int64), "steps")]
    constants += [numpy_helper.from_array(np.array(True), "always")]
    constants += _dense(random, "input", width, 3 * width) + _dense(random, "state", width, 3 * width)
    graph = helper.make_graph(
        [node("Loop", ["steps", "always", "h0"], ["last", "states"], body=body)],
        "loop_rnn",
        [_value("frames", [steps, *row]), _value("h0", row)],
        [_value("last", row), _value("states", [steps, *row])],
        constants,
    )
    return _serialise(graph), {"frames": spectrum(steps, width)[:, None], "h0": np.zeros(row, np.float32)}


def tiny_mlp(width: int = 64) -> Built:
    random, node = np.random.default_rng(0), helper.make_node
    nodes = [
        node("Gemm", ["x", "first_w", "first_b"], ["first"]),
        node("Relu", ["first"], ["first_relu"]),
        node("Gemm", ["first_relu", "second_w", "second_b"], ["second"]),
        node("Relu", ["second"], ["second_relu"]),
        node("Gemm", ["second_relu", "third_w", "third_b"], ["y"]),
    ]
    constants = [tensor for name in ("first", "second", "third") for tensor in _dense(random, name, width, width)]
    graph = helper.make_graph(nodes, "tiny_mlp", [_value("x", [1, width])], [_value("y", [1, width])], constants)
    return _serialise(graph), {"x": spectrum(50, width)[-1:]}
