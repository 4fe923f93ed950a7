"""Memory over many shapes and many loads, growth with the size of the graph, and a model of more than 2 GB.

Each figure comes from a process of its own, with an empty cache.
"""

from __future__ import annotations

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import psutil
from onnx import TensorProto, helper, numpy_helper

import sporeling

MB = 1 << 20
CHECKS: dict[str, Callable[..., list[float]]] = {}


def check(function: Callable[..., list[float]]) -> Callable[..., list[float]]:
    return CHECKS.setdefault(function.__name__, function)


def resident() -> float:
    return psutil.Process().memory_info().rss / MB


def save(path: Path, nodes: list[onnx.NodeProto], shape: list[int | str], weights: list[TensorProto]) -> Path:
    given = helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)
    graph = helper.make_graph(nodes, "g", [given], [helper.make_empty_tensor_value_info(nodes[-1].output[0])], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


def small_network(folder: Path) -> Path:
    random = np.random.default_rng(0)
    shapes = {"k": (16, 3, 3, 3), "j": (64, 16, 3, 3)}
    weights = [numpy_helper.from_array(random.standard_normal(s, np.float32), name) for name, s in shapes.items()]
    nodes = [
        helper.make_node("Conv", ["x", "k"], ["a"], pads=[1] * 4),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("Conv", ["b", "j"], ["c"], pads=[1] * 4, strides=[2, 2]),
        helper.make_node("Softmax", ["c"], ["d"], axis=1),
        helper.make_node("ReduceMean", ["d"], ["y"], axes=[1]),
    ]
    return save(folder / "small.onnx", nodes, [1, 3, "height", "width"], weights)


def image(height: int, width: int) -> list[np.ndarray]:
    return [np.ones((1, 3, height, width), np.float32)]


@check
def shapes(folder: Path) -> list[float]:
    session, marks = sporeling.Session(small_network(folder)), []
    for count, place in enumerate(np.random.default_rng(0).permutation(10_000).tolist(), 1):
        session.run(image(1 + place // 100, 1 + place % 100))
        marks += [resident()] if count in (100, 10_000) else []
    return marks


@check
def loads(folder: Path) -> list[float]:
    path, marks = small_network(folder), []
    for count in range(1, 1001):
        with sporeling.Session(path) as session:
            session.run(image(64, 64))
        marks += [resident()] if count in (10, 1000) else []
    return marks


@check
def huge_input(folder: Path) -> list[float]:
    session, marks = sporeling.Session(small_network(folder)), []
    for side in (64, 3000, 64):
        session.run(image(side, side))
        marks.append(resident())
    return marks


@check
def long_graph(folder: Path, count: str) -> list[float]:
    """Residual blocks of five nodes, each with weights of its own."""
    random, nodes, weights, x = np.random.default_rng(0), [], [], "x"
    for i in range(int(count) // 5):
        weights += [
            numpy_helper.from_array(random.standard_normal(shape, np.float32) / 4, f"{name}{i}")
            for name, shape in (("w", (16, 16)), ("b", (16,)))
        ]
        steps = [("MatMul", [x, f"w{i}"]), ("Add", [f"0_{i}", f"b{i}"]), ("Tanh", [f"1_{i}"]), ("Add", [f"2_{i}", x])]
        nodes += [helper.make_node(op, reads, [f"{n}_{i}"]) for n, (op, reads) in enumerate(steps)]
        nodes.append(helper.make_node("Softmax", [f"3_{i}"], [x := f"x{i}"]))
    path, given = save(folder / "long.onnx", nodes, ["rows", 16], weights), np.ones((2, 16), np.float32)
    expected = given
    for w, b in zip(*(map(numpy_helper.to_array, weights[start::2]) for start in (0, 1))):
        powers = np.exp(np.tanh(expected @ w + b) + expected)
        expected = powers / powers.sum(1, keepdims=True)
    sporeling.Session(small_network(folder))  # so that imports do not count
    before, start = resident(), time.perf_counter()
    session = sporeling.Session(path)
    seconds = time.perf_counter() - start
    np.testing.assert_allclose(session.run([given])[x], expected, rtol=1e-4)
    return [seconds, peak() - before]


@check
def large_weights(folder: Path) -> list[float]:
    """One matrix of 2.25 GiB, beside the model."""
    side, band = 24_576, 1024
    random, given = np.random.default_rng(0), np.random.default_rng(1).standard_normal((3, side), np.float32)
    expected = np.zeros((3, side))
    with open(folder / "weights", "wb") as file:
        for start in range(0, side, band):
            rows = random.random((band, side), np.float32) - np.float32(0.5)
            expected += given[:, start : start + band] @ rows
            file.write(rows.data)
    stored = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[side, side], data_location=TensorProto.EXTERNAL)
    stored.external_data.add(key="location", value="weights")
    path = save(folder / "large.onnx", [helper.make_node("MatMul", ["x", "w"], ["y"])], ["rows", side], [stored])
    times = []
    for _ in ("cold", "warm"):
        start = time.perf_counter()
        with sporeling.Session(path) as session:
            np.testing.assert_allclose(session.run([given])["y"], expected, atol=1e-2)
        times.append(time.perf_counter() - start)
    return [*times, peak()]


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measured(*arguments: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.endurance", "--one", folder, *arguments]
        return json.loads(subprocess.check_output(command, env=os.environ | {"SPORELING_CACHE": f"{folder}/cache"}))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.endurance", description=__doc__)
    parser.add_argument("--one", nargs="+", help=argparse.SUPPRESS)
    if one := parser.parse_args().one:
        return print(json.dumps(CHECKS[one[1]](Path(one[0]), *one[2:])))
    print("| check | result |\n| --- | --- |")
    for label, text, arguments in (
        ("10,000 distinct shapes", "{:.1f} MB after 100, {:.1f} MB after all", ["shapes"]),
        ("1,000 loads and closes", "{:.1f} MB after 10, {:.1f} MB after all", ["loads"]),
        ("one huge input", "{:.0f} MB before, {:.0f} MB after it, {:.0f} MB after the next small one", ["huge_input"]),
        ("4,000 nodes, cold", "{:.1f} s, {:.0f} MB more at the peak", ["long_graph", "4000"]),
        ("40,000 nodes, cold", "{:.1f} s, {:.0f} MB more at the peak", ["long_graph", "40000"]),
        ("2.25 GiB of weights", "first answer in {:.0f} s cold and {:.1f} s warm; peak {:.0f} MB", ["large_weights"]),
    ):
        print(f"| {label} | {text.format(*measured(*arguments))} |", flush=True)


if __name__ == "__main__":
    main()
