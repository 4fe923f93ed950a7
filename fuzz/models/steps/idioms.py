"""Operators that a pass or a kernel treats specially only in company, and that chance would seldom put together."""

import numpy as np

from fuzz.models.grower import Grower, step
from fuzz.models.shapes import fixed, least, most, need, product
from fuzz.models.sketch import Tensor
from fuzz.models.steps import elementwise, formulas, indexing, movement, products, reductions, windows


def _pointwise(g: Grower, x: Tensor) -> Tensor:
    need(x.rank > 2)
    return windows.convolved(g, x, [g.pick(g.size(), 2, 4), fixed(x.shape[1]), *[1] * (x.rank - 2)])


def _upsampled(g: Grower, x: Tensor) -> Tensor:
    x = windows.image(g, x)
    return g.Resize(x, None, np.float32([1, 1, *[2] * (x.rank - 2)]), mode="nearest")


def _flattened(g: Grower, x: Tensor) -> Tensor:
    return g.Flatten(x, axis=g.pick(1, 1, 2))


def _shuffled_pixels(g: Grower, x: Tensor) -> Tensor:
    need(x.rank == 4)
    return g.DepthToSpace(windows.convolved(g, x, [4 * g.pick(1, 4, 5), fixed(x.shape[1]), 1, 1]), blocksize=2)


def _padded_relu(g: Grower, x: Tensor) -> Tensor:
    x = windows.image(g, x)
    return windows.padded(g, g.Relu(x) if g.chance(0.7) else x)


def _pool_of_whole_image(g: Grower, x: Tensor) -> Tensor:
    x = windows.image(g, x)
    return g.node(g.pick("MaxPool", "AveragePool"), x, kernel_shape=list(map(fixed, x.shape[2:])))


def _few_rows(g: Grower, x: Tensor) -> Tensor:
    axis = g.axis(x)
    need(least(x.shape[axis]))
    return g.Gather(x, g.pick(np.int64(0), np.int64(-1), [0]), axis=axis)


def _weights_first(g: Grower, x: Tensor) -> Tensor:
    need(x.rank > 1)
    return g.weights(x.dtype, [g.size(), x.shape[-1]], least(x.shape[-1])) @ g.swap(x)


def _group_norm(g: Grower, x: Tensor) -> Tensor:
    need(x.rank > 2 and fixed(x.shape[1]) % 2 == 0 and all(map(least, x.shape)))
    grouped = g.reshape(x, [x.shape[0], 2, product([fixed(x.shape[1]) // 2, *x.shape[2:]])])
    return g.reshape(g.InstanceNormalization(grouped, np.ones(2, x.dtype), np.zeros(2, x.dtype)), x.shape)


_WORK = (products.layer, windows.convolution, windows.transposed_convolution, windows.pool, reductions.layer_norm)
_POINTWISE = (formulas.scales_and_shifts, elementwise.arithmetic, elementwise.activation, elementwise.cast)
_ALONG_AXES = (indexing.gather, movement.cut, movement.pad, movement.concat, reductions.softmax, reductions.running_sum)
_VIEWS = (movement.transpose, movement.reshape, movement.cut, movement.concat, movement.expand)
# One is taken from each place.
_CHAINS = (
    ([_upsampled], [_pointwise, *_POINTWISE], _POINTWISE),
    ([windows.convolution], [_flattened], [products.layer, products.gemm, *_POINTWISE]),
    ([windows.convolution], [_shuffled_pixels, movement.shuffle_pixels], [_pointwise, *_POINTWISE]),
    ([windows.convolution], [_group_norm, _pool_of_whole_image, reductions.channel_norm], _POINTWISE),
    ([windows.convolution], _ALONG_AXES, [windows.convolution, windows.pool]),
    ([_padded_relu], [windows.pool, windows.convolution]),
    ([formulas.scales_and_shifts], [products.layer, _pointwise, windows.convolution], [formulas.scales_and_shifts]),
    ([movement.transpose], [*_ALONG_AXES, reductions.reduce, _weights_first], [movement.transpose]),
    ([movement.transpose], [movement.reshape], [movement.transpose], [movement.reshape, products.layer]),
    (_WORK, _VIEWS, [*_POINTWISE, reductions.reduce, reductions.softmax]),
    (_WORK, _POINTWISE, [_few_rows]),
    (_VIEWS, _VIEWS, [*_WORK, reductions.reduce, indexing.scatter, products.batched_product]),
    ([indexing.embedding], _POINTWISE),
)


@step(14)
def chain(g: Grower, x: Tensor) -> Tensor:
    for choices in g.pick(*_CHAINS):
        x = g.insist(g.pick(*choices), x)
    return x


@step(3)
def block_on_large_image(g: Grower, x: Tensor) -> Tensor:
    """Its intermediate images outgrow a small cache, so its layers run depth first."""
    sides = [g.pick(*[g.random.randint(18, 26)] * 4, g.free_dim()) for _ in range(2)]
    return g.insist(windows.block, g.input(np.float32, [1, g.pick(3, 8, 12, 16, 24), *sides]))


@step(2.5)
def wide_convolution(g: Grower, x: Tensor) -> Tensor:
    """With enough channels and pixels for Winograd's method."""
    kernel = g.pick([3, 3], [3, 3], [3, 3], [5, 5], [3, 5], [1, 3], [7, 1], [3], [5], [7], [2, 2], [4])
    inputs, outputs = (g.pick(16, 24, 31, 32, 40, 48) for _ in range(2))
    lengths = [g.pick(g.random.randint(7, 15), g.free_dim()) for _ in kernel] if len(kernel) > 1 else [g.pick(61, 128)]
    dilation, stride = g.pick(1, 1, 1, 2), g.pick(1, 1, 2) if len(kernel) == 1 else 1
    pads = [g.pick(size // 2 * dilation, g.random.randrange(size)) for size in kernel * 2]
    need(all(least(n) + a + z > (k - 1) * dilation for n, k, a, z in zip(lengths, kernel, pads, pads[len(kernel) :])))
    need(all(map(least, lengths)) and most(*lengths) < 1000)
    x = g.input(np.float32, [g.pick(1, 1, 2), inputs, *lengths])
    steps = {"dilations": [dilation] * len(kernel), "strides": [stride] * len(kernel)}
    return windows.convolved(g, x, [outputs, inputs, *kernel], pads=pads, **steps)
