"""The process's pool of threads."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from sporeling.backends.cpu import CpuBackend
from sporeling.graph.dims import symbol
from sporeling.runtime import native_code
from sporeling.runtime import native_layout as layout
from sporeling.runtime.context import Context
from tests.control.graphs import build, floats

X = np.random.default_rng(0).standard_normal((1500, 200), np.float32)


@pytest.fixture(scope="module")
def program():
    def model(b, x):
        for _ in range(4):
            x = b.map("tanh", b.map("sub", x, b.reduce("max", x, [1])))
        return [x]

    return CpuBackend().compile(build(model, floats(symbol(), 200)))


@pytest.fixture(scope="module")
def expected(program):
    return program.run([X], Context(1))[0]


def in_a_child(test):
    """The pool starts empty there."""
    if not hasattr(os, "fork"):
        pytest.skip("needs fork")
    child = os.fork()
    if child == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        try:
            os._exit(0 if test() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


def seats_taken():
    return native_code._pools[()][layout.SEATS_TAKEN]


@pytest.mark.parametrize("threads", [2, 3, 64, 1000])
def test_results_do_not_depend_on_the_threads(program, expected, threads):
    def test():
        context = Context(threads)
        is_right = all(np.array_equal(program.run([X], context)[0], expected) for _ in range(5))
        return is_right and 0 < seats_taken() < min(threads, layout.MOST_THREADS)

    assert in_a_child(test)


def test_small_steps_start_no_thread(program):
    assert in_a_child(lambda: program.run([X[:2]], Context(8)) and seats_taken() == 0)


def test_overlapping_runs_share_the_pool(program, expected):
    def work(threads):
        context = Context(threads)
        return all(np.array_equal(program.run([X[:n]], context)[0], expected[:n]) for n in range(100, 1500, 100))

    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(work, [2, 4, 3, 1, 4, 2]))


def test_a_context_survives_a_fork(program, expected):
    context = Context(3)
    program.run([X], context)
    assert in_a_child(lambda: np.array_equal(program.run([X], context)[0], expected) and seats_taken() == 2)
    assert np.array_equal(program.run([X], context)[0], expected)


def test_idle_threads_fall_asleep_and_wake_again(program, expected):
    def all_asleep():
        others = [task for task in Path("/proc/self/task").iterdir() if int(task.name) != os.getpid()]
        return [(task / "stat").read_text().rpartition(") ")[2][0] for task in others] == ["S"] * 3

    def test():
        for _ in range(2):
            result = program.run([X], Context(4))[0]
            while not all_asleep():
                time.sleep(0.01)
        return np.array_equal(result, expected)

    assert in_a_child(test)
