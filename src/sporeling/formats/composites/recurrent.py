"""A whole LSTM, GRU or plain recurrent layer: a product for its input, and a `Recurrent` for each direction."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from sporeling.errors import ModelError
from sporeling.graph import Check, Shape, Value
from sporeling.graph.types import INT64
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.recurrent import ACTIVATIONS, GATES, Activation, Cell, Recurrent
from sporeling.ops.shapes import expect_rank

_USUAL_ACTIVATIONS = {"lstm": ("Sigmoid", "Tanh", "Tanh"), "gru": ("Sigmoid", "Tanh"), "rnn": ("Tanh",)}
_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


def recurrent(
    b: GraphBuilder,
    cell: Cell,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h0: Value | None = None,
    c0: Value | None = None,
    peepholes: Value | None = None,
    *,
    direction: str = "forward",
    activations: Sequence[str] | None = None,
    activation_alpha: Sequence[float] | None = None,
    activation_beta: Sequence[float] | None = None,
    clip: float | None = None,
    linear_before_reset: bool = False,
    input_forget: bool = False,
    layout: int = 0,
) -> list[Value]:
    """A layer as ONNX defines it: y `[T, D, N, H]`, the last h `[D, N, H]` and, of an LSTM, the last c."""
    if direction not in _DIRECTIONS:
        raise ModelError(f"the direction must be one of {', '.join(_DIRECTIONS)}, got {direction!r}")
    for name, value in (("the input", x), ("the recurrent weights", r)):
        expect_rank(value.tensor, 3, name)
    initial = [h0, c0] if cell == "lstm" else [h0]
    if layout:
        x, initial = b.transpose(x, (1, 0, 2)), [state and b.transpose(state, (1, 0, 2)) for state in initial]
    (steps, batch, width), hidden, sides = x.shape, r.shape[2], len(_DIRECTIONS[direction])
    gates = hidden * GATES[cell]

    def fitted(value: Value | None, shape: Shape, subject: str) -> Value:
        if value is None:
            return b.expand(b.constant(0, x.dtype), shape)
        expect_rank(value.tensor, len(shape), subject)
        for axis, (given, wanted) in enumerate(zip(value.shape, shape)):
            b.require(Check(given, "==", wanted, f"dimension {axis} of {subject}"))
        return b.reshape(value, shape)

    w, r = fitted(w, (sides, gates, width), "the weights"), fitted(r, (sides, gates, hidden), "the recurrent weights")
    bias = fitted(bias, (sides, 2 * gates), "the bias")
    peepholes = fitted(peepholes, (sides, 3 * hidden if peepholes else 0), "the peepholes")
    states = [fitted(state, (sides, batch, hidden), "the initial state") for state in initial]
    counts = b.cast(fitted(lengths, (batch,), "the lengths"), INT64) if lengths else b.from_dims([steps], ())
    functions = _activations(cell, sides, activations, activation_alpha, activation_beta)

    def of_side(value: Value, side: int) -> Value:
        return b.squeeze(b.narrow(value, 0, side, 1), [0])

    results = []
    for side, reverse in enumerate(_DIRECTIONS[direction]):
        input_bias, state_bias = b.split(of_side(bias, side), 0, [gates, gates])
        extra = b.reshape(of_side(peepholes, side), (3 if peepholes.shape[1] != 0 else 0, hidden))
        if cell == "gru" and linear_before_reset:
            early, late = b.split(state_bias, 0, [2 * hidden, hidden])
            state_bias, extra = b.pad(early, [0], [hidden]), b.unsqueeze(late, [0])
        projected = b.matmul(x, b.transpose(of_side(w, side), (1, 0)))
        projected = b.map("add", projected, b.map("add", input_bias, state_bias))
        op = Recurrent(cell, next(functions), reverse, clip, bool(linear_before_reset), bool(input_forget))
        weights, first = b.transpose(of_side(r, side), (1, 0)), [of_side(state, side) for state in states]
        y, *last = b.apply_many(op, projected, weights, b.expand(counts, (batch,)), extra, *first)
        if lengths:  # as in ONNX Runtime, an empty sequence ends in a state of zeros
            last = [b.where(b.unsqueeze(b.map("greater", counts, 0), [1]), state, 0) for state in last]
        results.append([b.unsqueeze(y, [1]), *(b.unsqueeze(state, [0]) for state in last)])
    y, *last = (b.concat(parts, 1 if place == 0 else 0) for place, parts in enumerate(zip(*results)))
    return [b.transpose(y, (2, 0, 1, 3)), *(b.transpose(state, (1, 0, 2)) for state in last)] if layout else [y, *last]


def _activations(
    cell: Cell, sides: int, names: Sequence[str] | None, *parameters: Sequence[float] | None
) -> Iterator[tuple[Activation, ...]]:
    """Those of each direction. Alphas and betas go, in order, to the functions that take them."""
    count = len(_USUAL_ACTIVATIONS[cell])
    names = names or _USUAL_ACTIVATIONS[cell] * sides
    if len(names) < count * sides or any(name.lower() not in ACTIVATIONS for name in names):
        raise ModelError(f"expected {count * sides} activations among {', '.join(ACTIVATIONS)}, got {list(names)}")
    supplies = [iter(numbers or ()) for numbers in parameters]
    found = [Activation(name, tuple(map(next, supplies, ACTIVATIONS[name][1]))) for name in map(str.lower, names)]
    return (tuple(found[side * count : (side + 1) * count]) for side in range(sides))
