"""Chooses among Winograd's algorithms and the direct convolution."""

from __future__ import annotations

import math
from itertools import product as combinations

from sporeling.backends.cpu.products.layers import Layer
from sporeling.backends.cpu.products.pixels import typical_side
from sporeling.backends.cpu.products.shallow import dot_cycles
from sporeling.backends.cpu.products.tiles import tile_for
from sporeling.backends.cpu.products.toom_cook import Transform
from sporeling.backends.cpu.products.winograd_tiles import Algorithm
from sporeling.backends.cpu.target import Target
from sporeling.graph import Dim, Graph
from sporeling.graph.dims import ceil_div, estimate, product, symbols_of
from sporeling.ops.windows import Conv, Window

_MOST_POINTS_IN_A_LINE, _MOST_POINTS_EACH_WAY = 8, 6  # more would lose over a decimal digit
_MOST_POINTS_EACH_PHASE = 4  # of a stride in a plane; more gain little, for much larger weights
_MEMORY_BYTES_PER_CYCLE = 5
_TRANSFORM_CYCLES = 3.5  # for a vector at one point
_CALL_STEPS = 6
_LEAST_GAIN = 1.1
_SHORTEST_SIGNAL, _TELLING_FACTOR = 32, 8
_LARGEST_WEIGHT = 1e18


def choose_winograd(target: Target, layer: Layer, graph: Graph | None = None) -> Algorithm | None:
    """The cheapest algorithm, counting arithmetic and the traffic of its larger weights, if it beats the direct one."""
    weights, (down, across) = layer.node.inputs[1].data, layer.windows
    if weights is None or layer.is_integer or layer.groups > 1 or layer.taps == 1:
        return None
    images = estimate(layer.shape[0], 1)
    sides = [typical_side(side) for side in layer.shape[1:3]]
    if graph and layer.shape[1] == 1 and not isinstance(layer.shape[2], int):
        sides[1] = max(sides[1], _implied_length(layer.shape[2], graph))
    row_cycles = tile_for(target, layer.outputs).row_cycles(layer.outputs)
    vectors = -(-layer.inputs // target.lanes) - (-layer.outputs // target.lanes)

    def cycles(arithmetic: float, matrices: int) -> float:
        arithmetic *= 2 if target.is_half_rate else 1
        traffic = 4 * matrices * layer.inputs * layer.outputs / _MEMORY_BYTES_PER_CYCLE
        return max(arithmetic, traffic) + min(arithmetic, traffic) / 3

    def cost(algorithm: Algorithm) -> float:
        tiles = images * estimate(product(tile_counts(layer, algorithm, *sides)))
        each = (layer.inputs + _CALL_STEPS) * row_cycles + vectors * _TRANSFORM_CYCLES
        return cycles(max(tiles, 4) * algorithm.points * each, algorithm.points)

    def transforms(window: Window) -> list[Transform]:
        in_a_plane = _MOST_POINTS_EACH_WAY if window.stride == 1 else _MOST_POINTS_EACH_PHASE
        return Transform.each_for(window, _MOST_POINTS_IN_A_LINE if 1 in (down.size, across.size) else in_a_plane)

    pairs = combinations(transforms(down), transforms(across))
    best = min((Algorithm(*pair) for pair in pairs), key=cost, default=None)
    dots = dot_cycles(target, down.size, across.size * layer.inputs, layer.outputs)
    direct = cycles(images * math.prod(sides) * min(layer.taps * layer.inputs * row_cycles, dots), layer.taps)
    if best is None or cost(best) * _LEAST_GAIN > direct:
        return None
    return best if max(weights.max(), -weights.min()) < _LARGEST_WEIGHT else None


def _implied_length(length: Dim, graph: Graph) -> int:
    """A signal that the layers shorten many times over must be long at first, for anything to be left of it."""
    symbols = symbols_of([length])
    lengths = (node.output.shape[1] for node in graph.nodes if isinstance(node.op, Conv) and node.output.rank == 3)
    related = [max(_if_long(each), 1) for each in (length, *lengths) if symbols_of([each]) == symbols]
    is_telling = max(related) // min(related) >= _TELLING_FACTOR
    return _SHORTEST_SIGNAL * (related[0] // min(related)) if is_telling else 0


def _if_long(length: Dim) -> int:
    return estimate(length, 1 << 20)


def tile_counts(layer: Layer, algorithm: Algorithm, height: Dim, width: Dim) -> list[Dim]:
    """A dilated window has tiles of dilated pixels, which interleave."""
    axes = zip((height, width), layer.windows, (algorithm.down, algorithm.across))
    return [ceil_div(length, each.outputs * window.dilation) * window.dilation for length, window, each in axes]
