"""A device whose runs a test can hold, to see what a runner does meanwhile."""

import threading
import time

import numpy as np

from sporeling.ops.interpret import interpret
from tests.session.models import Choosy

PATIENCE = 60  # seconds; only a failing test waits that long


def row(number):
    return [np.float32([[number, 0, 0]])]


def affine(number):
    return [[number + 10, 2 * number + 20]]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class Held(Choosy):
    """Each run notes its first input, and waits until `go` is set."""

    def __init__(self):
        super().__init__("held")
        self.go, self.seen = threading.Event(), []

    def compile(self, graph):
        def run(*arguments):
            self.seen.append(np.array(arguments[0]))
            assert self.go.wait(PATIENCE)
            return interpret(graph, arguments)

        return run

    def wait_for(self, count):
        wait_until(lambda: len(self.seen) >= count)
