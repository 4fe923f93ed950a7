"""Gathers, scatters, and results whose size the data decides."""

import numpy as np

from fuzz.models.grower import Grower, step
from fuzz.models.shapes import fixed, least, most, need
from fuzz.models.sketch import Tensor
from fuzz.models.steps.elementwise import truth

_LARGEST_SELECTED = 400  # elements; what follows cannot know how large the result is


@step(3)
def gather(g: Grower, x: Tensor) -> Tensor:
    axis = g.axis(x)
    if g.chance(0.6):
        indices = g.indices(x.shape[axis], g.shape(g.pick(0, 1, 1, 2)), dtype=g.pick(np.int64, np.int32))
        return g.Gather(x, indices, axis=axis)
    n = least(x.shape[axis])
    need(n)
    spaced = np.arange(g.random.randrange(-n, n), g.pick(n, 0, -n - 1), g.pick(1, 1, 2, -1, -2))[: g.pick(1, 2, 4, 99)]
    need(spaced.size and -n <= spaced.min() and spaced.max() < n)
    return g.Gather(x, spaced.reshape(2, -1) if spaced.size % 2 == 0 and g.chance(0.3) else spaced, axis=axis)


@step()
def embedding(g: Grower, x: Tensor) -> Tensor:
    rows, width = g.size(), g.size()
    indices = g.indices(rows, x.shape[:-1])
    if g.chance(0.6):
        return g.Gather(g.weights(x.dtype, [rows, width]), indices)
    hot = g.OneHot(indices + g.pick(0, 0, 2), np.int64(rows), np.array([0, g.near(1)], np.float32), axis=-1)
    return hot @ g.weights(np.float32, [rows, width])


@step()
def gather_elements(g: Grower, x: Tensor) -> Tensor:
    axis = g.axis(x)
    return g.GatherElements(x, g.indices(x.shape[axis], x.with_dim(axis, g.dim())), axis=axis)


@step()
def gather_slices(g: Grower, x: Tensor) -> Tensor:
    need(x.rank)
    batch = g.random.randrange(min(x.rank, 2))
    depth = g.random.randint(1, x.rank - batch)
    limit = min(map(least, x.shape[batch : batch + depth]))
    return g.GatherND(x, g.indices(limit, [*x.shape[:batch], g.dim(), depth]), batch_dims=batch)


@step(1.5)
def scatter(g: Grower, x: Tensor) -> Tensor:
    reduction, is_sliced = g.pick(None, None, "add", "mul", "max", "min"), g.chance(0.5)
    need(reduction is None or (g.opset >= 18 and x.dtype != bool))
    axis = 0 if is_sliced else g.axis(x)
    need(x.rank and least(x.shape[axis]))
    count = g.random.randint(1, min(4, least(x.shape[axis])))
    updates = g.weights(x.dtype, x.with_dim(axis, count))
    if reduction:
        indices = g.indices(x.shape[axis], [count, 1] if is_sliced else updates.shape)
    else:  # ONNX does not say which of two updates wins
        distinct = g.numbers.permutation(least(x.shape[axis]))[:count]
        spread = distinct.reshape(-1, *[1] * (1 if is_sliced else x.rank - 1 - axis % x.rank))
        indices = g.constant(spread if is_sliced else np.broadcast_to(spread, list(map(fixed, updates.shape))))
    if is_sliced:
        return g.ScatterND(x, indices, updates, reduction=reduction)
    return g.ScatterElements(x, indices, updates, axis=axis, reduction=reduction)


@step()
def top(g: Grower, x: Tensor) -> list[Tensor]:
    axis = g.axis(x)
    need(least(x.shape[axis]))
    count = g.random.randint(1, least(x.shape[axis]))
    return g.TopK(x, [count], axis=axis, largest=g.pick(0, 1), outputs=2)[::-1]


@step(1.5)
def select_by_data(g: Grower, x: Tensor) -> Tensor:
    need(x.rank and most(*x.shape) <= _LARGEST_SELECTED)
    if g.chance(0.5):
        axis = g.axis(x)
        return g.Compress(x, g.input(bool, [x.shape[axis]]), axis=axis, shape=x.with_dim(axis, g.name()))
    mask = g.Expand(truth(g, x), g.Shape(x), shape=x.shape)
    places = g.NonZero(mask, shape=[x.rank, g.name()])
    return places if g.chance(0.3) else g.GatherND(x, g.swap(places))


@step(0.3)
def reverse_sequences(g: Grower, x: Tensor) -> Tensor:
    need(x.rank > 1)
    time = g.pick(0, 1)
    lengths = g.indices(x.shape[time], [x.shape[1 - time]], signed=False) + 1
    return g.ReverseSequence(x, lengths, time_axis=time, batch_axis=1 - time)


@step(0.5)
def distinct_values(g: Grower, x: Tensor) -> Tensor:
    need(most(*x.shape) <= _LARGEST_SELECTED)
    x = g.Round(g.bounded(x) * 3) if x.is_float else x
    node = g.untyped("Unique", [x], 4, sorted=g.pick(0, 1))
    place = g.random.randrange(4)
    return g.tensor(np.int64 if place else x.dtype, [g.name()], node.output[place])


@step(0.3)
def suppress_boxes(g: Grower, x: Tensor) -> Tensor:
    count = g.dim()
    need(most(count) < 40)
    boxes, scores = (g.bounded(g.input(np.float32, shape)) for shape in ([1, count, 4], [1, g.pick(1, 2), count]))
    limits = [g.pick(1, 3, 50)], np.float32([0.3]), np.float32([-0.2])
    return g.NonMaxSuppression(boxes, scores, *limits, shape=[g.name(), 3])
