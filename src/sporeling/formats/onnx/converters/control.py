"""Branches and loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sporeling.errors import ModelError
from sporeling.formats.composites.basics import from_dim
from sporeling.formats.onnx import placeholders
from sporeling.formats.onnx.converters.common import one_dim
from sporeling.formats.onnx.registry import Body, Ints, converter
from sporeling.graph import Check, Dim, OptionalType, TensorType, Type, Value
from sporeling.ops import structured
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.shapes import normal_axis


@converter("If")
def if_(b: GraphBuilder, condition: Value, *, then_branch: Body, else_branch: Body) -> Sequence[Value]:
    return placeholders.branch(b, condition, lambda b: then_branch.run(b, []), lambda b: else_branch.run(b, []))


@converter("Loop")
def loop(b: GraphBuilder, trips: Value | None, condition: Value | None, *carried: Value, body: Body) -> Sequence[Value]:
    """The body's condition counts even if the node has none: the standard's text ignores it, but ONNX Runtime not."""
    count = len(carried)

    def step(b: GraphBuilder, turn: Value, going: Value, carried: Sequence[Value]) -> structured.Turn:
        scalars = [_as_declared(b, value, type_) for value, type_ in zip((turn, going), body.inputs)]
        going, *results = body.run(b, [*scalars, *carried])
        return going, results[:count], results[count:]

    scanned = body.outputs[1 + count :]
    dtypes = [type_.dtype for type_ in scanned if not isinstance(type_, OptionalType) and type_.dtype is not None]
    return structured.loop(
        b, trips, condition, carried, step, scan_dtypes=dtypes if len(dtypes) == len(scanned) else None
    )


def _as_declared(b: GraphBuilder, scalar: Value, declared: Type) -> Value:
    return b.reshape(scalar, [1]) if isinstance(declared, TensorType) and declared.rank == 1 else scalar


@converter("Scan")
def scan(
    b: GraphBuilder,
    *inputs: Value | None,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
    directions: Ints = (),
    opset: int,
) -> Sequence[Value]:
    given = [value for value in inputs[opset < 9 :] if value]
    if not 1 <= num_scan_inputs <= len(given):
        raise ModelError(f"cannot scan {num_scan_inputs} of {len(given)} inputs")
    states, series = given[:-num_scan_inputs], given[-num_scan_inputs:]
    if opset < 9:
        return _batched_scan(b, body, inputs[0], states, series, directions)
    axes = [normal_axis(axis, x.rank) for x, axis in zip(series, scan_input_axes or [0] * len(series), strict=True)]
    results = list(_scan(b, body, states, series, axes, scan_input_directions))
    for place, backwards in enumerate(scan_output_directions, len(states)):
        results[place] = b.slice(results[place], {0: (None, None, -1)}) if backwards else results[place]
    for place, axis in enumerate(scan_output_axes, len(states)):
        results[place] = b.move_axis(results[place], 0, axis)
    return results


def _scan(
    b: GraphBuilder, body: Body, states: Sequence[Value], series: Sequence[Value], axes: Ints, backwards: Ints
) -> Sequence[Value]:
    length = series[0].shape[axes[0]]
    for x, axis in zip(series, axes):
        b.require(Check(x.shape[axis], "==", length, "the length of a scanned input"))

    def step(b: GraphBuilder, turn: Value, _: Value, states: Sequence[Value]) -> structured.Turn:
        places = [
            b.map("sub", from_dim(b, length - 1), turn) if back else turn for back in backwards or [0] * len(axes)
        ]
        items = [b.gather(*arguments) for arguments in zip(series, places, axes, strict=True)]
        results = body.run(b, [*states, *items])
        return None, results[: len(states)], results[len(states) :]

    return structured.loop(b, from_dim(b, length), None, states, step)


def _batched_scan(
    b: GraphBuilder, body: Body, lengths: Value | None, states: list[Value], series: list[Value], backwards: Ints
) -> Sequence[Value]:
    """Opset 8 scans each entry of a batch to its own length, and pads the results."""
    batch, longest = series[0].shape[:2]

    def entry(b: GraphBuilder, index: Value, *_: Any) -> structured.Turn:
        length: Dim = one_dim(b, b.gather(lengths, index)) if lengths else longest
        own = [b.narrow(b.gather(x, index), 0, 0, length) for x in series]
        results = _scan(b, body, [b.gather(x, index) for x in states], own, [0] * len(own), backwards)
        padded = [b.pad(y, [0] * y.rank, [longest - y.shape[0]] + [0] * (y.rank - 1)) for y in results[len(states) :]]
        return None, [], [*results[: len(states)], *padded]

    return structured.loop(b, from_dim(b, batch), None, [], entry)
