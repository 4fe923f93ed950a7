"""LSTM and GRU layers, in ONNX's form and in MindSpore's."""

from __future__ import annotations

import math
from collections.abc import Sequence

from sporeling.errors import ModelError
from sporeling.formats.composites.recurrent import recurrent
from sporeling.formats.ms.operators.arithmetic import affine
from sporeling.formats.ms.table import PRIMITIVES, Values, fixed
from sporeling.graph import Value
from sporeling.ops import structured
from sporeling.ops.builder import GraphBuilder


def _direction(w: Value) -> str:
    return "bidirectional" if w.shape[0] == 2 else "forward"


def _state(b: GraphBuilder, state: Value, x: Value, w: Value) -> Value:
    """Converters fill in a missing state for a batch of one."""
    return b.expand(state, (w.shape[0], x.shape[1], state.shape[-1]))


def regated(b: GraphBuilder, weights: Value, order: Sequence[int]) -> Value:
    """With the blocks of axis 1, one for each gate, in another order."""
    gates = b.split(weights, 1, [weights.shape[1] // len(order)] * len(order))
    return b.concat([gates[index] for index in order], 1)


def side_by_side(b: GraphBuilder, y: Value) -> Value:
    """From `[T, D, N, H]` to `[T, N, D * H]`."""
    steps, sides, batch, hidden = y.shape
    return b.reshape(b.transpose(y, (0, 2, 1, 3)), (steps, batch, sides * hidden))


@PRIMITIVES.add("LSTM")
def lstm(
    b: GraphBuilder,
    x: Value,
    operands: Values,
    *,
    num_layers: int = 1,
    zoneout_cell: float = 0,
    zoneout_hidden: float = 0,
) -> list[Value]:
    zoneout = (zoneout_hidden, zoneout_cell)
    if len(operands) == 3:
        return _flat_lstm(b, x, *operands, layers=max(num_layers, 1), zoneout=zoneout)
    w, r, bias, h0, c0, *projection = operands
    return _layer(b, x, w, r, bias, _state(b, h0, x, w), _state(b, c0, x, w), next(iter(projection), None), zoneout)


def _flat_lstm(
    b: GraphBuilder, x: Value, h0: Value, c0: Value, flat: Value, *, layers: int, zoneout: tuple[float, float]
) -> list[Value]:
    """MindSpore's: one vector holds every layer's matrices, and then the biases. Gates are i, f, c, o."""
    total, count, size, hidden, width = fixed((flat.size, h0.shape[0], h0.shape[2], c0.shape[2], x.shape[2]))
    flat, sides, position = b.reshape(flat, [-1]), count // layers, 0
    if sides not in (1, 2):
        raise ModelError(f"{count} initial states do not fit {layers} layers")

    def take(*shape: int) -> Value:
        nonlocal position
        position += math.prod(shape)
        return b.reshape(b.narrow(flat, 0, position - math.prod(shape), math.prod(shape)), shape)

    widths = [width] + [sides * size] * (layers - 1)
    projected = size * hidden if size != hidden else 0
    biases = (total - sum(sides * (4 * hidden * (n + size) + projected) for n in widths)) // (count * 4 * hidden)
    matrices = []
    for n in widths:
        if biases == 2:  # as cuDNN has them: direction by direction
            pairs = [(take(1, 4 * hidden, n), take(1, 4 * hidden, size)) for _ in range(sides)]
            w, r = (b.concat(column, 0) for column in zip(*pairs))
        else:
            w, r = take(sides, 4 * hidden, n), take(sides, 4 * hidden, size)
        matrices.append((w, r, take(sides, size, hidden) if projected else None))
    finals = []
    for layer, (w, r, projection) in enumerate(matrices):
        bias = b.pad(take(sides, biases * 4 * hidden), [0, 0], [0, (2 - biases) * 4 * hidden])
        w, r, bias = (
            regated(b, w, (0, 3, 1, 2)),
            regated(b, r, (0, 3, 1, 2)),
            regated(b, bias, (0, 3, 1, 2, 4, 7, 5, 6)),
        )
        h, c = (b.narrow(state, 0, layer * sides, sides) for state in (h0, c0))
        y, *last = _layer(b, x, w, r, bias, h, c, projection, zoneout)
        x = side_by_side(b, y)
        finals.append(last)
    if position != total:
        raise ModelError(f"the layers need {position} weights, got {total}")
    h, c = (b.concat(column, 0) for column in zip(*finals))
    return [x, h, c, h, c]  # the last two stand for buffers that only training reads


def _layer(
    b: GraphBuilder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value,
    h0: Value,
    c0: Value,
    projection: Value | None,
    zoneout: tuple[float, float],
) -> list[Value]:
    if projection is None and not any(zoneout):
        return recurrent(b, "lstm", x, w, r, bias, None, h0, c0, direction=_direction(w))

    def flipped(y: Value) -> Value:
        """`[T, D, ...]` with the second direction's time reversed."""
        forward, backward = b.split(y, 1, [1, y.shape[1] - 1])
        return b.concat([forward, b.slice(backward, {0: (None, None, -1)})], 1)

    def times(b: GraphBuilder, rows: Value, matrices: Value) -> Value:
        return b.matmul(rows, b.transpose(matrices, (0, 2, 1)))

    biases = b.reduce("sum", b.reshape(bias, (w.shape[0], 2, w.shape[1])), [1])
    shares = flipped(b.map("add", times(b, b.unsqueeze(x, [1]), w), biases))

    def step(b: GraphBuilder, turn: Value, _: Value, states: Sequence[Value]) -> structured.Turn:
        totals = b.map("add", b.gather(shares, turn), times(b, states[0], r))
        admit, show, keep, fresh = b.split(totals, 2, [c0.shape[2]] * 4)
        admit, show, keep = (b.map("sigmoid", gate) for gate in (admit, show, keep))
        c = b.map("add", b.map("mul", keep, states[1]), b.map("mul", admit, b.map("tanh", fresh)))
        h = b.map("mul", show, b.map("tanh", c))
        h = h if projection is None else times(b, h, projection)
        blended = [
            b.map("add", affine(b, old, share), affine(b, new, 1 - share)) if share else new
            for old, new, share in zip(states, (h, c), zoneout)
        ]
        return None, blended, [h]

    h, c, y = structured.loop(b, b.from_dims(x.shape[:1], ()), None, [h0, c0], step)
    return [flipped(y), h, c]


@PRIMITIVES.add("GRU")
def gru(
    b: GraphBuilder, x: Value, w: Value, r: Value, bias: Value, h0: Value, lengths: Value | None = None
) -> list[Value]:
    lengths = lengths and b.expand(lengths, x.shape[1:2])
    return recurrent(b, "gru", x, w, r, bias, lengths, _state(b, h0, x, w), direction=_direction(w))


@PRIMITIVES.add("Custom:CustomGRU")
def torch_gru(b: GraphBuilder, x: Value, w: Value, r: Value, input_bias: Value, state_bias: Value, h0: Value) -> Value:
    """One direction, with the gates r, z, n, and the reset after the product."""
    w, r, *biases = (regated(b, b.unsqueeze(part, [0]), (1, 0, 2)) for part in (w, r, input_bias, state_bias))
    y, _ = recurrent(b, "gru", x, w, r, b.concat(biases, 1), None, _state(b, h0, x, w), linear_before_reset=True)
    return side_by_side(b, y)
