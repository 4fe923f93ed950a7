"""Joins convolutions and pools whose intermediate images are too large for the cache, so that they run as a chain."""

from __future__ import annotations

from sporeling.backends.cpu.products.chains import Geometry
from sporeling.backends.cpu.products.layers import Layer
from sporeling.backends.cpu.products.pixels import typical_side
from sporeling.backends.cpu.products.winograd_costs import choose_winograd
from sporeling.backends.cpu.target import Target
from sporeling.backends.lowering.fusion import Group
from sporeling.graph import Graph

_MOST_LAYERS = 4
_SAVED_CYCLES_PER_BYTE = 0.15  # by not writing an image beyond the L2 cache and reading it back


def chain_layers(target: Target, graph: Graph, groups: list[Group]) -> list[Group]:
    """The groups that are left, once others have become their feeders. The largest images are saved first."""
    layers = {group: layer for group in groups if (layer := Layer.of(group.anchor)) and _may_chain(target, layer)}
    producers = {group.last.output: group for group in layers}
    links = [
        (producers[x], group)
        for group, layer in layers.items()
        if (x := layer.node.inputs[0]) in producers and list(graph.users[x]) == [layer.node] and _may_follow(layer)
    ]
    chains = {group: [group] for group in layers}
    for feeder, group in sorted(links, key=lambda link: -_input_bytes(layers[link[1]])):
        joined = chains[feeder] + chains[group]
        parts = [[layers[each] for each in chain] for chain in (joined, chains[feeder], chains[group])]
        size = _input_bytes(layers[group])
        has_window = layers[feeder].is_sliding or layers[group].is_sliding
        if has_window and size > target.l2_bytes // 2 and len(joined) <= _MOST_LAYERS:
            together, *apart = (_repeated_cycles(target, part) for part in parts)
            if together - sum(apart) < size * _SAVED_CYCLES_PER_BYTE:
                group.feeder = feeder
                chains.update(dict.fromkeys(joined, joined))
    return [group for group in groups if group not in chains or chains[group][-1] is group]


def _may_chain(target: Target, layer: Layer) -> bool:
    if layer.is_sliding:
        return True
    is_light = layer.weight_bytes <= target.l2_bytes // 2
    return layer.groups == 1 and is_light and choose_winograd(target, layer) is None


def _may_follow(layer: Layer) -> bool:
    return layer.inputs == layer.outputs if layer.is_sliding else layer.is_pointwise


def _input_bytes(layer: Layer) -> int:
    height, width = (typical_side(side) for side in layer.input_shape[1:3])
    return height * width * layer.inputs * layer.node.inputs[0].dtype.itemsize


def _repeated_cycles(target: Target, layers: list[Layer]) -> float:
    """What a chain computes twice, where its strips meet and where the lines of two threads do."""
    geometry = Geometry.fitting(target, layers)
    if geometry is None:
        return float("inf")
    height, width = (typical_side(side) for side in layers[-1].shape[1:3])
    seams = (min(height - 1, 1), -(-width // geometry.sizes[-1][1]) - 1)
    total, halos = 0.0, (0, 0)
    for layer in reversed(layers):
        sides = [typical_side(side) for side in layer.shape[1:3]]
        total += layer.pixel_cycles * (seams[0] * halos[0] * sides[1] + seams[1] * halos[1] * sides[0])
        down, across = (max(halo * w.stride + w.span - w.stride, 0) for halo, w in zip(halos, layer.windows))
        halos = down, across
    return total
