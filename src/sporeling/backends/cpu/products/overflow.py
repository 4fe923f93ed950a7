"""Keeps integer sums exact, by moving what could overflow out of the main weights into extra steps.

Without a dot-product instruction, x86 adds products of bytes in 16 bits. Such a sum is safe for any input if its
positive weights add up to 128 at most, and so do its negative ones. Trained weights are mostly small, so that holds
over several steps for nearly all of them, and a sum is widened only once for those steps.

Weights here are `[panel, run, step, column, element]`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sporeling.graph import Array

_SAFE_SUM = 128
_CYCLES_PER_STEP = {1: 1.0, 2: 0.86, 4: 0.77, 8: 0.72}  # by the steps that share a sum
_CYCLES_PER_EXTRA_STEP = 1.2
_CYCLES_PER_WIDENED_STEP = 1.35
_SAMPLED_WEIGHTS = 1 << 16


@dataclass(frozen=True)
class Split:
    main: Array
    places: Array  # of each extra step: its panel, run and step, in the order of the panels
    extras: Array  # [extra step, column, element]
    together: int = 1  # steps that share a sum of 16 bits


def split_for_bytes(weights: Array) -> Split:
    """For instructions that are exact, and only need each weight to fit a byte."""
    return _joined(weights, _peel(weights, _exceeds_a_byte, 127), 1)


def split_for_halves(weights: Array) -> Split:
    """For `dot_byte_halves`, and in its order. Only two weights of -128 can overflow one of its sums."""

    def is_unsafe(steps: Array) -> Any:
        return _exceeds_a_byte(steps) | (steps[..., :2] + steps[..., 2:] == -256).any((-2, -1))

    def in_halves(steps: Array) -> Array:
        return steps.reshape(*steps.shape[:-1], 2, 2).swapaxes(-3, -2).reshape(steps.shape)

    split = _joined(weights, _peel(weights, is_unsafe, 127), 1)
    return Split(in_halves(split.main), split.places, in_halves(split.extras))


def _exceeds_a_byte(steps: Array) -> Any:
    return ((steps > 127) | (steps < -128)).any((-2, -1))


def split_for_pairs(weights: Array, may_grow: bool = False) -> Split | None:
    """None for weights that `may_grow` to 16 bits, if so many are large that extra steps would cost more."""
    panels = min(max(_SAMPLED_WEIGHTS // weights[0].size, 1), len(weights))
    sample = weights[np.linspace(0, len(weights) - 1, panels).astype(int)]

    def cycles(together: int) -> float:
        extra_share = len(_split_in_groups(sample.copy(), together).extras) / np.prod(sample.shape[:3])
        return _CYCLES_PER_STEP[together] + _CYCLES_PER_EXTRA_STEP * float(extra_share)

    least, together = min((cycles(n), n) for n in _CYCLES_PER_STEP if n < 2 * weights.shape[2])
    return None if may_grow and least > _CYCLES_PER_WIDENED_STEP else _split_in_groups(weights, together)


def _loads(steps: Array) -> Array:
    """What the positive and the negative weights of each 16-bit sum come to, along the last axis."""
    first, second = (steps[..., start::2].reshape(*steps.shape[:-2], -1) for start in (0, 1))
    positive = np.maximum(first, 0) + np.maximum(second, 0)
    return np.concatenate([positive, positive - first - second], -1)


def _split_in_groups(weights: Array, together: int) -> Split:
    def is_unsafe_alone(steps: Array) -> Any:
        return _exceeds_a_byte(steps) | (_loads(steps) > _SAFE_SUM).any(-1)  # 128 is a safe sum, but no byte

    moved = _peel(weights, is_unsafe_alone, _SAFE_SUM // 2)
    if together > 1:
        loads = np.pad(_loads(weights), [(0, 0), (0, 0), (0, -weights.shape[2] % together), (0, 0)])
        groups = loads.reshape(*loads.shape[:2], -1, together, loads.shape[-1])
        places = np.argwhere((groups.sum(-2, np.int16) > _SAFE_SUM).any(-1))
        groups = groups[tuple(places.T)]
        while len(places):
            excess = np.maximum(groups.sum(-2, np.int16, keepdims=True) - _SAFE_SUM, 0)
            worst = np.minimum(groups, excess).sum(-1).argmax(-1)
            steps = places * (1, 1, together) + np.outer(worst, (0, 0, 1))
            moved.append((steps, weights[tuple(steps.T)]))
            weights[tuple(steps.T)] = groups[np.arange(len(worst)), worst] = 0
            is_unsafe = (groups.sum(-2, np.int16) > _SAFE_SUM).any(-1)
            places, groups = places[is_unsafe], groups[is_unsafe]
    return _joined(weights, moved, together)


def _peel(weights: Array, is_unsafe: Callable[[Array], Any], limit: int) -> list[tuple[Array, Array]]:
    """Clip the unsafe steps in place. Gives the places and the weights of safe steps that make up the difference."""
    moved, places = [], np.argwhere(is_unsafe(weights))
    rest = weights[tuple(places.T)]
    weights[tuple(places.T)] = part = rest.clip(-limit, limit)
    while (is_left := (rest := rest - part).any((-2, -1))).any():
        places, rest = places[is_left], rest[is_left]
        moved.append((places, part := rest.clip(-limit, limit)))
    return moved


def _joined(weights: Array, moved: list[tuple[Array, Array]], together: int) -> Split:
    nothing = np.zeros((0, 3), int), weights[0, 0, :0]
    places, extras = map(np.concatenate, zip(nothing, *moved))
    order = np.argsort(places[:, 0], kind="stable")
    return Split(weights.astype(np.int8), places[order], extras[order].astype(np.int8), together)
