"""Finds the range in which a tensor is quantised with the least error."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from sporeling.accuracy.bench import Arguments, Bench
from sporeling.accuracy.layers import Layer
from sporeling.graph import Array, Graph

_BINS = 1024
_SHARES = np.geomspace(1, 1 / 8, 25)  # of the extremes, that are tried as limits
_DIGITS = 6

Histogram = tuple[Array, Array]  # values, and how often each occurs


def calibrate(
    bench: Bench, graph: Graph, layers: Sequence[Layer], samples: Sequence[Arguments], report: Callable[[int], None]
) -> None:
    """Give each layer the range of its input, if that is always finite. `report` is told how many samples are done."""
    inputs = tuple(dict.fromkeys(node.inputs[0] for layer in layers for node in layer.nodes))
    program = bench.compile(graph=replace(graph, outputs=inputs).pruned())
    seen = []
    for sample in samples:
        seen.append(dict(zip(inputs, map(_histogram, bench.run(program, sample)))))
        report(len(seen))
    for layer in layers:
        histograms = [each[node.inputs[0]] for each in seen for node in layer.nodes]
        if all(histograms):
            layer.input_range = best_range(*map(np.concatenate, zip(*filter(None, histograms))))


def best_range(values: Array, counts: Array) -> tuple[float, float]:
    """Clipping the rare large values makes the steps finer for all the others."""
    low, high = min(values.min(), 0), max(values.max(), 0)
    reach = max(-low, high) * _SHARES[:, None]
    lows, highs = np.maximum(low, -reach), np.minimum(high, reach)
    clipped = np.square(values - values.clip(lows, highs)) @ counts
    rounded = np.square((highs - lows)[:, 0] / 255) / 12 * counts.sum()
    best = np.argmin(clipped + rounded)
    return float(f"{lows[best, 0]:.{_DIGITS}g}"), float(f"{highs[best, 0]:.{_DIGITS}g}")


def _histogram(x: Array) -> Histogram | None:
    """Without the zeros, which are exact in any range."""
    low, high = float(x.min(initial=0)), float(x.max(initial=0))
    if not high - low < 1e30:
        return None
    step = max((high - low) / (_BINS - 1), 1e-30)
    places = ((x[x != 0] - low) / step + 0.5).astype(np.intp)
    return np.linspace(low, high, _BINS), np.bincount(places, minlength=_BINS)[:_BINS].astype(np.float64)
