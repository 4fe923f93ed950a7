"""Attention, masks and rotary embeddings, as exporters spell them."""

import numpy as np

from fuzz.models.grower import Grower, step
from fuzz.models.shapes import Dim, fixed, least, most, need, product
from fuzz.models.sketch import Tensor
from fuzz.models.steps.products import dense


def _operands(g: Grower, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Finite ones: the manual lets NaN take other paths through a fused attention."""
    if g.chance(0.4):  # a mask over fixed lengths is a constant before any pass sees it
        x = g.input(np.float32, [g.pick(1, 2, g.dim()), g.free_dim(), g.size()])
    need(x.rank >= 2 and least(x.shape[-2]))
    x = g.bounded(g.floating(x))
    if x.rank == 3 and g.chance(0.7):
        shared, repeats, size = g.pick(1, 2, 3), g.pick(1, 1, 2), g.pick(2, 4, 8, 16, 5)
        q, k, v = (_heads(g, x, count, size) for count in (shared * repeats, shared, shared))
        if g.chance(0.3):
            past = g.dim()
            k, v = (g.Concat(g.weights(x.dtype, each.with_dim(2, past)), each, axis=2) for each in (k, v))
        if g.chance(0.3):
            q, k = rotary(g, q), rotary(g, k)
        return q, *(_repeated(g, each, repeats) for each in (k, v))
    if g.chance(0.3):
        return x, x, x
    keys, batch = g.dim(), g.pick(x.shape[:-2], g.thinned(x.shape[:-2]))
    need(least(keys))
    return x, g.weights(x.dtype, [*batch, keys, x.shape[-1]]), g.weights(x.dtype, [*batch, keys, g.size()])


def _heads(g: Grower, x: Tensor, count: int, size: int) -> Tensor:
    return g.swap(g.reshape(dense(g, x, count * size), [*x.shape[:2], count, size]), 1, 2)


def _repeated(g: Grower, x: Tensor, repeats: int) -> Tensor:
    if repeats == 1:
        return x
    batch, heads, *matrix = x.shape
    shape = [batch, heads, repeats, *matrix]
    return g.reshape(g.Expand(g.Unsqueeze(x, [2]), g.lengths(shape), shape=shape), [batch, heads * repeats, *matrix])


def _counted(g: Grower, dim: Dim) -> Tensor:
    return g.Range(np.int64(0), g.Squeeze(g.length(dim)), np.int64(1), shape=[dim])


def _shown(g: Grower, scores: Tensor) -> Tensor:
    """Which keys each query sees."""
    (queries, keys), reach = scores.shape[-2:], g.pick(0, 0, 0, 1, -1, 3)
    kind = g.pick("any", "constant", "positions", "positions", "cut", "both")
    if kind == "any":
        return g.input(bool, g.thinned(scores.shape))
    if kind == "constant":
        triangle = np.tri(fixed(queries), fixed(keys), reach, bool)
        triangle[-1, 0] ^= g.chance(0.1)
        return g.constant(triangle if g.chance(0.9) else ~triangle)
    if kind == "cut":
        first = g.pick(0, 0, 2)
        need(max(most(queries), most(keys)) < 200)
        whole = np.tri(most(queries) + 3, most(keys) + 1, reach, g.pick(bool, np.float32))
        part = g.Slice(whole, [first, 0], g.Add(g.lengths([queries, keys]), [first, 0]), shape=[queries, keys])
        return g.Not(g.Equal(part, 0)) if part.is_float and g.chance(0.5) else g.cast(part, bool)
    rows, columns = g.Unsqueeze(_counted(g, queries), [1]), _counted(g, keys)
    mask = g.pick(
        lambda: g.node(g.pick("LessOrEqual", "Less", "Greater"), columns, rows + reach),
        lambda: g.node(g.pick("GreaterOrEqual", "Greater"), rows + (g.length(keys) - g.length(queries)), columns),
        lambda: g.Not(g.node(g.pick("Greater", "GreaterOrEqual"), columns - rows, reach)),
        lambda: g.node(g.pick("GreaterOrEqual", "LessOrEqual"), rows - columns, reach),
    )()
    if g.chance(0.2):
        mask = g.Unsqueeze(mask, list(range(scores.rank - 2))) if scores.rank > 2 else mask
    return g.And(mask, g.input(bool, g.thinned(scores.shape))) if kind == "both" else mask


def _masked(g: Grower, scores: Tensor) -> Tensor:
    lowest = float(np.finfo(np.float16 if scores.dtype.itemsize == 2 else np.float32).min)
    fill = g.constant(g.pick(-np.inf, -np.inf, lowest, lowest, max(lowest, -1e9), -1e4, -3), scores.dtype)
    shown = _shown(g, scores)
    return g.pick(
        lambda: g.Where(shown, scores, fill),
        lambda: g.Where(shown, scores, fill),
        lambda: g.Where(g.Not(shown), fill, scores),
        lambda: scores + g.Where(shown, 0, fill),
        lambda: scores + (1 - g.cast(shown, scores.dtype)) * -1e4,
        lambda: g.Max(scores + g.Where(shown, 0, fill), lowest),
    )()


@step(8)
def spelled_attention(g: Grower, x: Tensor) -> Tensor:
    q, k, v = _operands(g, x)
    need(not isinstance(k.shape[-2], str))
    batch = q.shape[:-2]
    is_folded = q.rank == 4 and k.shape[:-2] == batch and g.chance(0.2)
    if is_folded:
        q, k, v = (g.reshape(each, [product(batch), *each.shape[-2:]]) for each in (q, k, v))
    scores = (q * g.near(0.5) if g.chance(0.3) else q) @ (g.swap(k) * 0.7 if g.chance(0.2) else g.swap(k))
    folded = scores.shape
    if is_folded and g.chance(0.5):
        scores = g.reshape(scores, [*batch, *folded[-2:]])
    for change in g.pick("s", "sm", "sm", "sm", "m", "sb", "sbm", "smb", "bs", "ms", "smm", ""):
        if change == "s":
            scores = scores / g.near(2) if g.chance(0.5) else scores * g.near(0.25)
        else:
            scores = _masked(g, scores) if change == "m" else scores + g.weights(q.dtype, g.thinned(scores.shape))
    weights = g.Softmax(scores if scores.shape == folded else g.reshape(scores, folded), axis=g.pick(*[-1] * 9, -2))
    if g.chance(0.2):
        weights = g.Where(g.IsNaN(weights), g.near(0), weights)
    y = weights @ v
    if is_folded:
        y = g.reshape(y, [*batch, *y.shape[-2:]])
    if y.rank == 4 and g.chance(0.6):
        y = g.reshape(g.swap(y, 1, 2), [y.shape[0], y.shape[2], product([y.shape[1], y.shape[3]])])
    return y


@step(2)
def attention_operator(g: Grower, x: Tensor) -> Tensor:
    need(g.opset >= 23)
    q, k, v = _operands(g, x if x.rank in (3, 4) else g.input(np.float32, g.shape(3)))
    need(q.rank == 4 and q.shape[:2] == k.shape[:2])
    mask = g.weights(g.pick(bool, q.dtype), [q.shape[2], k.shape[2]]) if g.chance(0.5) else None
    options = {"is_causal": g.pick(0, 1), "softcap": g.pick(None, None, 2.0), "scale": g.pick(None, 0.3)}
    return g.Attention(q, k, v, mask, shape=q.with_dim(3, v.shape[3]), **options)


@step(1.5)
def rotary(g: Grower, x: Tensor) -> Tensor:
    need(x.is_float and x.rank and fixed(x.shape[-1]) > 1)
    width = fixed(x.shape[-1])
    half = width // 2 if g.chance(0.9) else 1
    first, second = g.Slice(x, [0], [half], [-1]), g.Slice(x, [half], [width], [-1])
    turned = g.Concat(*g.pick(*[(g.Neg(second), first)] * 5, (g.Neg(first), second)), axis=-1)
    cos, sin = (g.weights(x.dtype, g.pick(x.shape[-2:], x.shape[-2:], g.thinned(x.shape))) for _ in range(2))
    return x * cos + turned * sin


@step()
def rotary_operator(g: Grower, x: Tensor) -> Tensor:
    x = x if x.rank == 4 else g.input(np.float32, [*g.shape(3), g.pick(2, 8, 18)])
    need(fixed(x.shape[-1]) % 2 == 0 and all(map(least, x.shape)))
    turned = g.pick(x.shape[-1], 2)
    cos, sin = (g.weights(x.dtype, [9, turned // 2]) for _ in range(2))
    positions = g.indices(9, [x.shape[0], x.shape[2]], signed=False)
    return g.RotaryEmbedding(x, cos, sin, positions, interleaved=g.pick(0, 1), rotary_embedding_dim=turned)
