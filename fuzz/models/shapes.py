"""Dimensions as the generator knows them, with no help from the code under test."""

from __future__ import annotations

import math
from collections.abc import Iterable

RUNS = 3  # each model is run on so many sets of inputs

Dim = int | tuple[int, ...] | str  # fixed; free, with its size in each run; or decided by data
Shape = tuple[Dim, ...]

_GUESS = 16  # for a size that data decides


class Misfit(Exception):
    """A step cannot be taken from this tensor."""


def need(condition: object) -> None:
    if not condition:
        raise Misfit


def in_run(dim: Dim, run: int) -> int | str:
    return dim[run] if isinstance(dim, tuple) else dim


def sizes(dim: Dim) -> tuple[int, ...]:
    if isinstance(dim, str):
        raise Misfit
    return dim if isinstance(dim, tuple) else (dim,) * RUNS


def joined(each: Iterable[int]) -> Dim:
    found = tuple(each)
    return found[0] if len(set(found)) == 1 else found


def product(dims: Iterable[Dim]) -> Dim:
    return joined(map(math.prod, zip(sizes(1), *map(sizes, dims))))


def least(dim: Dim) -> int:
    return 0 if isinstance(dim, str) else min(sizes(dim))


def most(*dims: Dim) -> int:
    """The elements of a tensor in its largest run."""
    return max(sizes(product(_GUESS if isinstance(dim, str) else dim for dim in dims)))


def fixed(dim: Dim) -> int:
    if not isinstance(dim, int):
        raise Misfit
    return dim


def broadcasts_to(shape: Shape, joint: Shape) -> bool:
    return len(shape) <= len(joint) and all(dim in (1, to) for dim, to in zip(shape[::-1], joint[::-1]))
