"""Well-known convolutional networks with seeded weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np

from benchmarks.zoo.exported import export
from benchmarks.zoo.inputs import calibration_photos, imagenet, photo
from benchmarks.zoo.sources import Built

if TYPE_CHECKING:
    from torch import Tensor


class SeededLayers:
    """Layers with seeded weights. A first pass over photos scales each channel as batch norm would."""

    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.layers: list[tuple[Tensor, Tensor]] = []
        self.fitted: Iterator[tuple[Tensor, Tensor]] | None = None

    def normal(self, *shape: int) -> Tensor:
        import torch

        return torch.from_numpy(self.random.standard_normal(shape, np.float32))

    def conv(self, x: Tensor, width: int, side: int, stride: int = 1, groups: int = 1, gain: float = 1.0) -> Tensor:
        from torch.nn import functional as F

        apply = partial(F.conv2d, x, stride=stride, padding=side // 2, groups=groups)
        if self.fitted:
            return apply(*next(self.fitted))
        kernel = self.normal(width, x.shape[1] // groups, side, side)
        y = apply(kernel)
        spread = y.std((0, 2, 3))
        scale = gain / (spread + 0.1 * spread.mean())
        bias = gain * (0.6 + 0.3 * self.normal(width)) - y.mean((0, 2, 3)) * scale
        self.layers.append((kernel * scale[:, None, None, None], bias))
        return apply(*self.layers[-1])

    def classify(self, x: Tensor) -> Tensor:
        from torch.nn import functional as F

        x = F.adaptive_avg_pool2d(x, 1).flatten(1)
        if self.fitted:
            return F.linear(x, *next(self.fitted))
        self.layers.append((self.normal(1000, x.shape[1]) * 2 / x.shape[1] ** 0.5, self.normal(1000) / 10))
        return F.linear(x, *self.layers[-1])


def mobilenet_v2(net: SeededLayers, x: Tensor) -> Tensor:
    x, width = net.conv(x, 32, 3, 2).clamp(0, 6), 32
    stages = ((16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))
    for stage, (out, repeats, stride) in enumerate(stages):
        for index in range(repeats):
            hidden = width * 6 if stage else width
            y = net.conv(x, hidden, 1).clamp(0, 6) if stage else x
            y = net.conv(y, hidden, 3, 1 if index else stride, hidden).clamp(0, 6)
            x, width = x + net.conv(y, out, 1, gain=0.3) if index else net.conv(y, out, 1), out
    return net.classify(net.conv(x, 1280, 1).clamp(0, 6))


def googlenet(net: SeededLayers, x: Tensor) -> Tensor:
    from torch import cat
    from torch.nn.functional import max_pool2d

    stages = (  # widths per module: 1x1, 3x3 reduce, 3x3, 5x5 reduce, 5x5, pool projection
        ((64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)),
        (
            (192, 96, 208, 16, 48, 64),
            (160, 112, 224, 24, 64, 64),
            (128, 128, 256, 24, 64, 64),
            (112, 144, 288, 32, 64, 64),
            (256, 160, 320, 32, 128, 128),
        ),
        ((256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)),
    )
    x = max_pool2d(net.conv(x, 64, 7, 2).relu(), 3, 2, ceil_mode=True)
    x = net.conv(net.conv(x, 64, 1).relu(), 192, 3).relu()
    for stage in stages:
        x = max_pool2d(x, 3, 2, ceil_mode=True)
        for one, reduce3, three, reduce5, five, pooled in stage:
            branches = [
                net.conv(x, one, 1).relu(),
                net.conv(net.conv(x, reduce3, 1).relu(), three, 3).relu(),
                net.conv(net.conv(x, reduce5, 1).relu(), five, 5).relu(),
                net.conv(max_pool2d(x, 3, 1, 1), pooled, 1).relu(),
            ]
            x = cat(branches, 1)
    return net.classify(x)


@cache
def seeded(architecture: Callable[[SeededLayers, Tensor], Tensor]) -> Built:
    import torch

    net = SeededLayers()
    architecture(net, torch.from_numpy(np.concatenate([imagenet(image) for image in calibration_photos()])))

    def forward(x: Tensor) -> Tensor:
        net.fitted = iter(net.layers)
        return architecture(net, x)

    return export(forward, {"input": imagenet(photo("cat"))}, ["logits"])
