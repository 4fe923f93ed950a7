"""Branches, loops and sequences, whose bodies grow as any graph does."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import onnx
from onnx import helper

from fuzz.models.grower import Grower, step
from fuzz.models.shapes import broadcasts_to, joined, least, most, need, sizes
from fuzz.models.sketch import Tensor, code
from fuzz.models.steps.products import layer

_DEEPEST = 2
_MOST_TURNS = 64


@contextmanager
def _body(g: Grower) -> Iterator[None]:
    need(g.depth < _DEEPEST)
    g.depth += 1
    try:
        with g.nested():
            yield
    finally:
        g.depth -= 1


def _graph(g: Grower, inputs: Sequence[Tensor | str], outputs: Sequence[Tensor | str], dtype=None) -> onnx.GraphProto:
    """Of the nodes of the present body. A name stands for a sequence of `dtype`."""

    def declared(x: Tensor | str) -> onnx.ValueInfoProto:
        if isinstance(x, str):
            return helper.make_tensor_sequence_value_info(x, code(dtype), None)
        return helper.make_tensor_value_info(x.name, code(x.dtype), [None] * x.rank)

    results = [x if isinstance(x, str) else g.Identity(x) for x in outputs]
    return helper.make_graph(g.nodes, g.name(), list(map(declared, inputs)), list(map(declared, results)))


def _like(g: Grower, x: Tensor, y: Tensor) -> Tensor:
    """Something of the type and shape of `x` that depends on `y`, and stays moderate from turn to turn."""
    if not broadcasts_to(y.shape, x.shape):
        y = g.reduce("Sum", g.floating(y), list(range(y.rank)), 0)
    if y.is_float and not x.is_float:
        y = g.Greater(y, 0.1)
    y = g.cast(g.Tanh(y) if y.is_float else y, x.dtype)
    if y.shape == x.shape and g.chance(0.5):
        return y
    return g.Xor(x, y) if x.dtype == bool else x + y


def _condition(g: Grower, x: Tensor) -> Tensor:
    return g.pick(
        lambda: g.input(bool, ()),
        lambda: g.constant(g.chance(0.5)),
        lambda: g.Greater(g.Squeeze(g.length(x.shape[g.axis(x)])), g.size()),
        lambda: g.Greater(g.reduce("Sum", g.floating(x), list(range(x.rank)), 0), 0.1),
    )()


def _trips(g: Grower) -> tuple[Tensor, tuple[int, ...]]:
    counts = tuple(g.pick(0, 1, 2, 3, 4) for _ in sizes(0))
    if g.chance(0.5):
        return g.constant(counts[0], np.int64), sizes(counts[0])
    return g.input(np.int64, (), lambda _, run: counts[run]), counts


@step(2)
def branch(g: Grower, x: Tensor) -> Tensor:
    condition, sides, results = _condition(g, x), [], []
    for _ in range(2):
        with _body(g):
            y = g.grow(x, g.pick(1, 2))[-1] if g.chance(0.85) else x
            if results and (y.dtype, y.rank) != (results[0].dtype, results[0].rank):
                need(results[0].rank == x.rank)
                y = g.cast(_like(g, x, y), results[0].dtype)
            results.append(y)
            sides.append(_graph(g, [], [y]))
    shape = [a if a == b and not isinstance(a, str) else g.name() for a, b in zip(*(y.shape for y in results))]
    need(most(*shape) * 4 >= max(most(*y.shape) for y in results))
    return g.vouched("If", condition, then_branch=sides[0], else_branch=sides[1], dtype=y.dtype, shape=shape)


@step(2)
def loop(g: Grower, x: Tensor) -> list[Tensor]:
    (trips, counts), carried = _trips(g), [x, *(g.pick(*g.visible) for _ in range(g.pick(0, 0, 1)))]
    may_leave, start = g.chance(0.3), _condition(g, x) if g.chance(0.2) else None
    with _body(g):
        turn, going = g.tensor(np.int64, ()), g.tensor(bool, ())
        given = [g.tensor(each.dtype, each.shape) for each in carried]
        y = g.grow(g.pick(given[0], given[0], given[-1], x), g.pick(1, 2, 3))[-1]
        if y.dtype != bool and g.chance(0.3):
            y = y + g.cast(turn, y.dtype)
        passed = [_like(g, given[0], y), *(g.pick(each, None) or _like(g, each, given[0]) for each in given[1:])]
        # ONNX leaves the shape of an empty scan open.
        is_scanned = min(counts) > 0 and start is None and not any(isinstance(dim, str) for dim in y.shape)
        scans = [y] * (is_scanned and g.chance(0.7))
        body = _graph(g, [turn, going, *given], [_condition(g, y) if may_leave else going, *passed, *scans])
    names = g.untyped("Loop", [trips, start or np.True_, *carried], len(carried + scans), body=body).output
    turns = g.name() if may_leave else joined(counts)
    types = [(each.dtype, each.shape) for each in carried] + [(y.dtype, (turns, *y.shape)) for y in scans]
    return [g.tensor(*type_, name) for type_, name in zip(types, names)]


@step()
def loop_over_rows(g: Grower, x: Tensor) -> Tensor:
    """Reads a row in each turn, and writes it back, or appends a result to a tensor or to a sequence."""
    need(x.rank and least(x.shape[0]) and most(x.shape[0]) <= _MOST_TURNS)
    way = g.pick("in place", "sequence", "concat")
    with _body(g):
        turn, going = g.tensor(np.int64, ()), g.tensor(bool, ())
        given = g.name() if way == "sequence" else Tensor(g, g.name(), x.dtype, x.shape)
        row = g.Gather(given if way == "in place" and g.chance(0.5) else x, g.pick(turn, turn, -1 - turn, turn * 0))
        y = g.grow(g.insist(layer, row) if g.chance(0.3) else row, g.pick(0, 1, 2))[-1]
        if way == "sequence":
            need(not any(isinstance(dim, str) for dim in y.shape))
            passed = g.untyped("SequenceInsert", [given, y]).output[0]
        elif way == "concat":
            passed = g.Concat(given, g.Unsqueeze(_like(g, row, y), [0]), axis=0)
        else:
            passed = g.ScatterND(given, g.Unsqueeze(turn, [0]), _like(g, row, y))
        body = _graph(g, [turn, going, given], [going, passed], y.dtype)
    first = g.untyped("SequenceEmpty", [], dtype=code(y.dtype)).output[0] if way == "sequence" else x
    name = g.untyped("Loop", [g.Squeeze(g.length(x.shape[0])), np.True_, first], body=body).output[0]
    if way == "sequence":
        return g.vouched("ConcatFromSequence", name, axis=0, new_axis=1, dtype=y.dtype, shape=(x.shape[0], *y.shape))
    rows = joined(size * (1 + (way == "concat")) for size in sizes(x.shape[0]))
    return g.tensor(x.dtype, x.with_dim(0, rows), name)


@step()
def scan(g: Grower, x: Tensor) -> list[Tensor]:
    axis = g.axis(x) % x.rank
    need(least(x.shape[axis]) and most(x.shape[axis]) <= _MOST_TURNS)
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    first = g.weights(x.dtype, shape)
    with _body(g):
        state, row = g.tensor(x.dtype, shape), g.tensor(x.dtype, shape)
        y = g.grow(g.pick(row, None) or _like(g, state, row), g.pick(1, 2))[-1]
        need(not any(isinstance(dim, str) for dim in y.shape))
        body = _graph(g, [state, row], [_like(g, state, y), y])
    place = g.random.randint(0, y.rank)
    directions = {"scan_input_directions": [g.pick(0, 1)], "scan_output_directions": [g.pick(0, 1)]}
    axes = {"scan_input_axes": [axis], "scan_output_axes": [place]}
    last, every = g.untyped("Scan", [first, x], 2, body=body, num_scan_inputs=1, **axes, **directions).output
    return [
        g.tensor(x.dtype, shape, last),
        g.tensor(y.dtype, (*y.shape[:place], x.shape[axis], *y.shape[place:]), every),
    ]


@step(0.7)
def sequence(g: Grower, x: Tensor) -> Tensor:
    axis = g.axis(x)
    need(least(x.shape[axis]) and most(x.shape[axis]) <= _MOST_TURNS)
    parts = g.untyped("SplitToSequence", [x, np.int64(g.pick(1, 2, 3))], axis=axis).output[0]
    for _ in range(g.pick(0, 1, 2)):
        parts = g.untyped("SequenceInsert", [parts, g.Abs(x), g.pick(None, np.int64(0), np.int64(-1))]).output[0]
        if g.chance(0.4):
            parts = g.untyped("SequenceErase", [parts, g.indices(2, ())]).output[0]
    shape = x.with_dim(axis, g.name())
    if g.chance(0.4):
        return g.vouched("SequenceAt", parts, g.indices(1, ()), dtype=x.dtype, shape=shape)
    return g.vouched("ConcatFromSequence", parts, axis=axis, dtype=x.dtype, shape=shape)
