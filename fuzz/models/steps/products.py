"""Matrix products and recurrent layers."""

import numpy as np

from fuzz.models.grower import Grower, step
from fuzz.models.shapes import fixed, least, most, need
from fuzz.models.sketch import Tensor


def dense(g: Grower, x: Tensor, width: int) -> Tensor:
    need(x.rank)
    y = x @ g.weights(x.dtype, [x.shape[-1], width], least(x.shape[-1]))
    return y + g.weights(x.dtype, [width]) if g.chance(0.5) else y


@step(5)
def layer(g: Grower, x: Tensor) -> Tensor:
    return dense(g, x, g.size())


@step(2)
def siblings(g: Grower, x: Tensor) -> Tensor | list[Tensor]:
    x, width = g.floating(x), g.size()
    if g.chance(0.4):
        gate = dense(g, x, width)
        return gate * g.Sigmoid(gate) * dense(g, x, width)
    return [dense(g, x, g.pick(width, g.size())) for _ in range(g.pick(2, 3))]


@step(3)
def batched_product(g: Grower, x: Tensor) -> Tensor:
    need(x.rank)
    if x.rank > 1 and g.chance(0.25):
        return x @ g.swap(x) if g.chance(0.5) else g.swap(x) @ x
    is_left = x.rank > 1 and g.chance(0.4)
    depth, batch = x.shape[-1 - is_left], g.pick(g.thinned(x.shape[:-2]), (2, *x.shape[:-2]))
    if g.chance(0.15):
        other = g.weights(x.dtype, [depth], least(depth))
    elif g.chance(0.5) == is_left:
        other = g.weights(x.dtype, [*batch, g.dim(), depth], least(depth))
        other = other if is_left else g.swap(other)
    else:
        other = g.weights(x.dtype, [*batch, depth, g.dim()], least(depth))
        other = g.swap(other) if is_left else other
    return other @ x if is_left else x @ other


@step(2)
def gemm(g: Grower, x: Tensor) -> Tensor:
    x = g.floating(x if x.rank == 2 else g.Flatten(x, axis=g.axis(x)))
    turn_a, turn_b, width = g.pick(0, 0, 1), g.pick(0, 1), g.size()
    depth = x.shape[1 - turn_a]
    weights = g.weights(x.dtype, [depth, width][:: 1 - 2 * turn_b], least(depth))
    bias = g.weights(x.dtype, g.thinned((x.shape[turn_a], width))) if g.chance(0.7) else None
    return g.Gemm(x, weights, bias, transA=turn_a, transB=turn_b, alpha=g.pick(1.0, 0.5), beta=g.pick(1.0, 1.0, -2.0))


@step()
def einsum(g: Grower, x: Tensor) -> Tensor:
    x = g.floating(x)
    need(0 < x.rank < 5)
    dims = dict(zip("abcd", x.shape)) | {"z": g.size()}
    first, second = "abcd"[: x.rank], g.random.sample(list(dims), g.random.randint(1, min(3, len(dims))))
    letters = sorted({*first, *second})
    kept = g.random.sample(letters, g.random.randint(max(len(letters) - 2, 0), len(letters)))
    equation = f"{first},{''.join(second)}->{''.join(kept)}"
    other = g.weights(x.dtype, [dims[letter] for letter in second], 4)
    return g.Einsum(x, other, equation=equation, shape=[dims[letter] for letter in kept])


@step()
def recurrent(g: Grower, x: Tensor) -> list[Tensor]:
    if x.rank != 3:
        x = g.input(np.float32, [g.pick(1, 3, g.free_dim()), g.pick(1, 1, g.dim()), g.size()])
    need(x.dtype == np.float32 and most(x.shape[0]) < 40 and all(map(least, x.shape)))
    operator, gates = g.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4))
    direction, hidden, width = g.pick("forward", "reverse", "bidirectional"), g.size(), fixed(x.shape[2])
    sides = 1 + (direction == "bidirectional")
    weights = [g.weights(x.dtype, [sides, gates * hidden, n], 4 * n) for n in (width, hidden)]
    bias = g.weights(x.dtype, [sides, 2 * gates * hidden]) if g.chance(0.7) else None
    lengths = g.indices(x.shape[0], [x.shape[1]], signed=False, dtype=np.int32) + 1 if g.chance(0.3) else None
    state = g.weights(x.dtype, [sides, x.shape[1], hidden]) if g.chance(0.5) else None
    options = {"linear_before_reset": g.pick(0, 1)} if operator == "GRU" else {}
    options |= {"clip": 0.7} if g.chance(0.15) else {}
    operands = [x, *weights, bias, lengths, state]
    if operator == "LSTM" and g.chance(0.3):
        operands += [g.weights(x.dtype, [sides, x.shape[1], hidden]), g.weights(x.dtype, [sides, 3 * hidden])]
    return g.node(operator, *operands, hidden_size=hidden, direction=direction, outputs=2, **options)[::-1]
