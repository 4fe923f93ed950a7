"""Sums that take more than one step."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sporeling.graph import Value
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.windows import Pool, Window


def log_sum_exp(b: GraphBuilder, x: Value, axes: Sequence[int]) -> Value:
    largest = b.reduce("max", x, axes)
    shift = b.where(b.map("less", b.map("abs", largest), np.inf), largest, 0)
    return b.map("add", b.map("log", b.reduce("sum", b.map("exp", b.map("sub", x, shift)), axes)), shift)


def nearby_squares(b: GraphBuilder, x: Value, before: int, after: int) -> Value:
    """The sum of squares in a window along the last axis, which a local response norm divides by."""
    lines = b.reshape(b.map("mul", x, x), (-1, *x.shape[-1:], 1))
    return b.reshape(b.apply(Pool("sum", (Window(before + 1 + after, before=before, after=after),)), lines), x.shape)
