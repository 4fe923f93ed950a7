"""Views and copies: what the passes move around, and what the back end makes strides and homes of."""

import numpy as np
from onnx import numpy_helper

from fuzz.models.grower import Grower, step
from fuzz.models.shapes import Dim, fixed, joined, least, need, product, sizes
from fuzz.models.sketch import Tensor

_FAR = 2**63 - 1


@step(5)
def transpose(g: Grower, x: Tensor) -> Tensor:
    need(x.rank > 1)
    return g.Transpose(x, perm=g.random.sample(range(x.rank), x.rank))


@step(5)
def reshape(g: Grower, x: Tensor) -> Tensor:
    dims = list(x.shape)
    for _ in range(g.pick(1, 1, 2, 3)):
        axis = g.random.randint(0, len(dims))
        how = g.pick("add", "merge", "merge", "split", "split", "exchange")
        if how == "add" or axis == len(dims):
            dims.insert(axis, 1)
        elif how == "merge":
            dims[axis : axis + 2] = [product(dims[axis : axis + 2])]
        elif how == "exchange":
            dims[axis : axis + 2] = dims[axis : axis + 2][::-1]
        else:
            part = g.pick(*(n for n in (1, 2, 3, 4, 5, 8, 16) if all(size % n == 0 for size in sizes(dims[axis]))))
            dims[axis : axis + 1] = g.random.sample([part, joined(size // part for size in sizes(dims[axis]))], 2)
    return g.reshape(x, dims)


@step(2)
def squeeze_or_unsqueeze(g: Grower, x: Tensor) -> Tensor:
    ones = [axis for axis, dim in enumerate(x.shape) if dim == 1]
    if ones and g.chance(0.6):
        return g.Squeeze(x, g.random.sample(ones, g.random.randint(1, len(ones))))
    return g.Flatten(x, axis=g.axis(x)) if g.chance(0.3) else g.Unsqueeze(x, [g.random.randint(-x.rank - 1, x.rank)])


@step(2)
def there_and_back(g: Grower, x: Tensor) -> Tensor:
    """Work between a view and its inverse."""
    need(x.rank > 1)
    if g.chance(0.5):
        order = g.random.sample(range(x.rank), x.rank)
        y = g.grow(g.Transpose(x, perm=order), 1)[-1]
        need(y.rank == x.rank)
        return g.Transpose(y, perm=np.argsort(order).tolist())
    cut = g.random.randrange(1, x.rank)
    y = g.grow(g.reshape(x, [product(x.shape[:cut]), *x.shape[cut:]]), 1)[-1]
    need(y.shape[:1] == (product(x.shape[:cut]),))
    return g.reshape(y, [*x.shape[:cut], *y.shape[1:]])


@step(4)
def cut(g: Grower, x: Tensor) -> Tensor:
    axes = g.axes(x)
    cuts = [_cut(g, x.shape[axis]) for axis in axes]
    starts, ends, steps = map(list, zip(*cuts))
    return g.Slice(x, starts, ends, axes, steps)


def _cut(g: Grower, dim: Dim) -> tuple[int, int, int]:
    n = least(dim)
    if g.chance(0.15):
        return g.random.randint(-n - 2, n + 2), g.random.randint(-n - 2, n + 2), g.pick(1, 1, 2, -1, -3)
    start = g.random.randrange(max(n, 1))
    forwards = (0, 1, 1), (-1, _FAR, 1), (start, _FAR, 1), (0, start + 1, 1), (start, start + 2, 1), (0, _FAR, 2)
    return g.pick(*forwards, (start, _FAR, 3), (-1, -_FAR, -1), (start, -_FAR, -2))


@step()
def cut_at_computed_place(g: Grower, x: Tensor) -> Tensor:
    axis = g.axis(x)
    length = g.length(x.shape[axis])
    middle = g.pick(lambda: length / 2, lambda: length - 1, lambda: g.input(np.int64, [1]))()
    ends = g.pick(([0], middle), (middle, [_FAR]))
    return g.Slice(x, *ends, [axis], shape=x.with_dim(axis, g.name()))


@step(2)
def split(g: Grower, x: Tensor) -> Tensor | list[Tensor]:
    axis = g.axis(x)
    length = fixed(x.shape[axis])
    need(length > 1)
    edges = sorted(g.random.randint(g.chance(0.9), length - 1) for _ in range(g.pick(1, 1, 2)))
    edges = [length // 2] if g.chance(0.4) else edges
    parts = g.Split(x, np.diff([0, *edges, length]).tolist(), axis=axis, outputs=len(edges) + 1)
    if g.chance(0.4):
        return parts
    parts = [part + part if g.chance(0.3) else part for part in parts]
    return g.Concat(*(parts if g.chance(0.7) else parts[::-1]), axis=axis)


@step(4)
def concat(g: Grower, x: Tensor) -> Tensor:
    axis = g.axis(x)
    alike = [
        y for y in g.visible if (y.dtype, y.rank) == (x.dtype, x.rank) and y.with_dim(axis, 0) == x.with_dim(axis, 0)
    ]
    parts = [x]
    for _ in range(g.pick(1, 1, 2, 3)):
        part = g.pick(x, *alike) if g.chance(0.7) else g.weights(x.dtype, x.with_dim(axis, g.dim()))
        parts.append(part * g.partner(part) if x.dtype != bool and g.chance(0.4) else part)
    return g.Concat(*g.random.sample(parts, len(parts)), axis=axis)


@step(2)
def expand(g: Grower, x: Tensor) -> Tensor:
    if g.chance(0.3):
        need(x.rank)
        return g.Tile(x, [g.pick(1, 1, 2, 3) for _ in x.shape])
    if g.chance(0.5):
        x = g.Unsqueeze(x, [g.random.randint(0, x.rank)])
    shape = [g.pick(1, 2, g.dim()) if dim == 1 else dim for dim in (1,) * g.pick(0, 0, 1) + x.shape]
    asked = [
        g.pick(1, dim) if dim == old else dim for dim, old in zip(shape, (None,) * (len(shape) - x.rank) + x.shape)
    ]
    return g.Expand(x, g.lengths(asked), shape=shape)


@step(2)
def pad(g: Grower, x: Tensor) -> Tensor:
    mode, pads = g.pick("constant", "constant", "constant", "edge", "reflect", "wrap"), [0] * (2 * x.rank)
    need(mode != "wrap" or g.opset >= 19)
    for axis in g.axes(x):
        n = least(x.shape[axis])
        reach = 3 if mode == "constant" else min(3, n - (mode == "reflect"))
        need(reach >= 0)
        for side in (0, x.rank):
            pads[axis % x.rank + side] = g.random.randint(-(mode == "constant" and n > 2), reach)
    fill = g.pick(None, None, g.constant(1, x.dtype), g.input(x.dtype, ())) if mode == "constant" else None
    return g.Pad(x, pads, fill, mode=mode)


@step(0.7)
def shuffle_pixels(g: Grower, x: Tensor) -> Tensor:
    need(x.rank == 4)
    if all(size % 4 == 0 for size in sizes(x.shape[1])):
        return g.DepthToSpace(x, blocksize=2, mode=g.pick("DCR", "CRD"))
    need(all(size % 2 == 0 for dim in x.shape[2:] for size in sizes(dim)))
    return g.SpaceToDepth(x, blocksize=2)


@step(0.5)
def triangle(g: Grower, x: Tensor) -> Tensor:
    return g.Trilu(x, np.int64(g.pick(0, 0, 1, -1, 3)), upper=g.pick(0, 1))


@step()
def shape_arithmetic(g: Grower, x: Tensor) -> Tensor:
    """Sizes, as numbers that the result depends on."""
    n = g.length(x.shape[g.axis(x)])
    for _ in range(g.pick(1, 2, 3)):
        operator = g.pick("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max")
        is_division = operator in ("Div", "Mod")
        n = g.node(operator, n, g.pick(2, 3, -2, 5) if is_division or g.chance(0.5) else g.length(g.pick(*x.shape)))
    return x + g.cast(n, x.dtype)


@step(0.7)
def positions(g: Grower, x: Tensor) -> Tensor:
    axis = g.axis(x) % x.rank
    start, stride = g.pick(0, 0, 1, -3), g.pick(1, 1, 2, -1)
    end = g.Squeeze(g.length(x.shape[axis]) * stride + start)
    counted = g.Range(np.int64(start), end, np.int64(stride), shape=[x.shape[axis]])
    return x + g.cast(g.reshape(counted, [x.shape[axis], *[1] * (x.rank - 1 - axis)]), x.dtype)


@step(0.7)
def filled_like(g: Grower, x: Tensor) -> Tensor:
    if x.rank == 2 and g.chance(0.4):
        return x + g.EyeLike(x, k=g.pick(0, 1, -2))
    value = numpy_helper.from_array(np.full(1, g.pick(0, 1, 2)).astype(x.dtype))
    filled = g.ConstantOfShape(g.Shape(x), value=value, shape=x.shape)
    return g.Concat(x, filled, axis=g.axis(x)) if g.chance(0.5) else g.node(g.pick("Add", "Mul", "Max"), x, filled)
