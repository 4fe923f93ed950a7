"""Measures what a call, a multiply and a byte cost on a back end, by timing four small graphs."""

from __future__ import annotations

import time
from typing import NamedTuple

import numpy as np

from sporeling.graph import TensorType
from sporeling.graph.types import FLOAT32
from sporeling.ops.builder import GraphBuilder
from sporeling.runtime.context import Context
from sporeling.schedule.backend import Backend

_TRIALS = 3  # after one run to warm up
_WIDTH, _LONG = 512, 2048


class Speed(NamedTuple):
    """In seconds."""

    call: float
    operation: float
    byte: float  # that a node reads or writes in the device's memory
    copied_byte: float  # that enters or leaves a subgraph


def measure(backend: Backend, threads: int) -> Speed | None:
    """None if the back end cannot run the graphs."""
    context = Context(threads)
    try:
        call = _seconds(backend, context, 1, 1, 0)
        copying, computing, reading = (
            max(_seconds(backend, context, *sizes) - call, call / 10)
            for sizes in ((_WIDTH, _WIDTH, 0), (_WIDTH // 8, _WIDTH, 8), (1, _LONG, 1))
        )
    except Exception:  # drivers and plug-ins fail in their own ways
        return None
    return Speed(call, computing / (2 * _WIDTH**3), reading / (4 * _LONG**2), copying / (8 * _WIDTH**2))


def _seconds(backend: Backend, context: Context, rows: int, width: int, products: int) -> float:
    b = GraphBuilder()
    x = b.input(TensorType(FLOAT32, (rows, width)))
    weights = b.constant(np.random.default_rng(0).standard_normal((width, width), FLOAT32) / FLOAT32.type(width**0.5))
    for _ in range(products):
        x = b.matmul(x, weights)
    graph = b.finish([b.map("add", x, 1.0)])
    if reasons := list(filter(None, map(backend.decline, graph.nodes))):
        raise NotImplementedError(reasons[0])
    program, given, times = backend.compile(graph), [np.ones((rows, width), FLOAT32)], []
    for _ in range(1 + _TRIALS):
        start = time.perf_counter()
        program.run(given, context)
        times.append(time.perf_counter() - start)
    return min(times[1:])
