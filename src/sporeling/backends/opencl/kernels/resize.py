"""Resampling. The host works out each axis's sources and weights in float64, which many GPUs lack."""

from __future__ import annotations

import itertools
from contextlib import ExitStack
from functools import partial

import numpy as np

from sporeling.backends.lowering.result import Result
from sporeling.backends.opencl.c_math import literal
from sporeling.backends.opencl.kernel import Output
from sporeling.backends.opencl.limits import Limits
from sporeling.backends.opencl.lowering import Lowering
from sporeling.backends.opencl.registry import generator
from sporeling.graph import Array, DType, Node, TensorType
from sporeling.graph.types import FLOAT64, INT32
from sporeling.ops.resize import Resize


def _if_ties_would_differ(node: Node, limits: Limits) -> str | None:
    assert isinstance(node.op, Resize)
    needs_doubles = node.op.mode != "nearest" and node.output.dtype.kind != "f"
    return "the device has no float64 to interpolate integers in" if needs_doubles and not limits.has_double else None


def _sources(op: Resize, scale: float | None, length: int, size: int) -> Array:
    """The number of taps, and then the taps of each position."""
    sources = op.samples(length, size, scale)[0] if size else np.zeros((0, 0))
    return np.append(sources.shape[1], sources).astype(INT32)


def _weights(op: Resize, scale: float | None, dtype: DType, length: int, size: int) -> Array:
    return (op.samples(length, size, scale)[1] if size else np.zeros(0)).astype(dtype)


@generator(Resize, epilogue=True, decline=_if_ties_would_differ)
def resize(lowering: Lowering, op: Resize, node: Node, result: Result) -> None:
    with lowering.kernel("resize") as k:
        x, at, m = k.tensor(lowering.view(node.inputs[0])), k.items(result.shape), k.m
        blends, places = op.mode != "nearest", at[: len(x.view.shape)]
        dtype = FLOAT64 if blends and x.dtype.kind != "f" else x.dtype
        total, weight = m.new("0", dtype), m.new("1", dtype)
        with ExitStack() as loops:
            for axis, size, scale in zip(op.axes, op.sizes, op.scales or itertools.repeat(None)):
                dims = (x.view.shape[axis], size)
                if dims[0] == size and scale in (None, 1) and op.coordinates != "tf_half_pixel_for_nn":
                    continue
                sources = k.tensor(lowering.table(TensorType(INT32, ()), dims, partial(_sources, op, scale)))
                entry = at[axis]
                if blends:
                    weights = k.tensor(lowering.table(TensorType(dtype, ()), dims, partial(_weights, op, scale, dtype)))
                    taps = k.let(sources.element("0"))
                    entry = f"{entry} * {taps} + {loops.enter_context(k.loop(taps))}"
                    weight = weight * m.new(weights.element(entry), dtype)
                places[axis] = k.let(sources.element(f"1 + {entry}"))
            seen = m.cast(x.load(places), dtype)
            k.line(f"{total} = {total + seen * weight if blends else seen};")
        if dtype != x.dtype:
            low, high = (literal(bound, dtype) for bound in (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max))
            total = m.new(f"clamp(rint({total}), {low}, {high})", dtype)
        Output(k, result).store(at, total)
