"""Threads that run, resize, update and fork one session at once, and check every answer against NumPy."""

from __future__ import annotations

import argparse
import faulthandler
import os
import random
import signal
import threading
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
from onnx import numpy_helper

import sporeling

WIDTH, ROWS, VERSIONS = 96, (1, 7, 64, 200), 5
PATIENCE = 300  # seconds for one action, past which it counts as a hang
MODEL = f"""
<ir_version: 8, opset_import: ["": 17]>
net (float[1, {WIDTH}] x) => (float[1, {WIDTH}] y) {{ p = MatMul(x, w)  q = Add(p, b)  r = Relu(q)  y = MatMul(r, v) }}
"""


def weights_of(version: int) -> dict[str, np.ndarray]:
    """Small whole numbers, so that every sum is exact, and a mixture of two versions shows."""
    numbers = np.random.default_rng(version)
    shapes = {"w": (WIDTH, WIDTH), "b": (WIDTH,), "v": (WIDTH, WIDTH)}
    return {name: numbers.integers(-3, 4, shape).astype(np.float32) for name, shape in shapes.items()}


class Stress:
    def __init__(self) -> None:
        self.versions = [weights_of(version) for version in range(VERSIONS)]
        model = onnx.parser.parse_model(MODEL)
        model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in self.versions[0].items())
        self.session = sporeling.Session(model.SerializeToString(), threads=2)
        self.x = np.random.default_rng(9).integers(-3, 4, (max(ROWS), WIDTH)).astype(np.float32)
        self.answers = [np.maximum(self.x @ each["w"] + each["b"], 0) @ each["v"] for each in self.versions]

    def run(self, answers: list[np.ndarray] | None = None) -> str:
        rows = self.session.inputs[0].shape[0]
        try:
            y = self.session.run([self.x[:rows]])["y"]
        except sporeling.InputError as error:
            assert answers is None and "expected float32" in str(error), error
            return "runs refused after another thread's resize"
        assert any(np.array_equal(y, answer[:rows]) for answer in answers or self.answers), "a wrong answer"
        return "runs"

    def resize(self) -> str:
        self.session.resize({"x": (random.choice(ROWS), WIDTH)})
        return "resizes"

    def update(self) -> str:
        self.session.update_weights(random.choice(self.versions))
        return "updates"

    def fork(self) -> str:
        if (child := os.fork()) == 0:
            status = 1
            try:
                signal.alarm(PATIENCE)
                self.run(self.answers)
                self.resize()
                self.session.update_weights(self.versions[1])
                self.run([self.answers[1]])
                status = 0
            except BaseException:
                import traceback

                traceback.print_exc()
            finally:
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status == 0, f"a child ended with {status}"
        return "forks"


def stress(threads: int, seconds: float) -> Counter[str]:
    subject, end, failed = Stress(), time.monotonic() + seconds, threading.Event()
    actions = (subject.run, subject.resize, subject.update, subject.fork)

    def work(_: int) -> Counter[str]:
        done = Counter(action() for action in actions)
        try:
            while time.monotonic() < end and not failed.is_set():
                done[random.choices(actions, (200, 4, 2, 1))[0]()] += 1
        except BaseException:
            failed.set()
            raise
        return done

    with warnings.catch_warnings(), ThreadPoolExecutor(threads) as pool:
        warnings.filterwarnings("ignore", ".*fork")
        return sum(pool.map(work, range(threads)), Counter())


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.stress", description=__doc__)
    parser.add_argument("--threads", type=int, default=8, help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=600, help="default: %(default)s")
    arguments = parser.parse_args()
    faulthandler.dump_traceback_later(arguments.seconds + PATIENCE, exit=True)
    done = stress(arguments.threads, arguments.seconds)
    print("no wrong answer and no hang in", ", ".join(f"{count:,} {what}" for what, count in done.most_common()))


if __name__ == "__main__":
    main()
