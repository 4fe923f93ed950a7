"""Random numbers. They follow the distributions, not LiteRT's generator."""

from __future__ import annotations

from typing import Literal

from sporeling.formats.tflite.file import Operator
from sporeling.formats.tflite.table import Long, operator
from sporeling.graph import Value
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.random import Random
from sporeling.ops.reduction import Accumulate, Softmax
from sporeling.ops.shapes import expect_rank


def _seed(first: int, second: int) -> int | None:
    return (first * 1_000_003 + second) % 2**63 if first or second else None


@operator("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
def random(b: GraphBuilder, op: Operator, shape: Value, *, seed: Long, seed2: Long) -> Value:
    distribution: Literal["uniform", "normal"] = "uniform" if op.kind == "RANDOM_UNIFORM" else "normal"
    return b.apply(Random(distribution, b.dims(shape), op.dtype, _seed(seed, seed2)))


@operator("MULTINOMIAL")
def multinomial(b: GraphBuilder, op: Operator, logits: Value, count: Value, *, seed: Long, seed2: Long) -> Value:
    """A class is drawn by counting the running sums of the probabilities that a uniform number reaches."""
    expect_rank(logits.tensor, 2, "the logits")
    sums = b.apply(Accumulate("sum", 2), b.unsqueeze(b.apply(Softmax(1), logits), [1]))
    draws = b.apply(Random("uniform", (logits.shape[0], *b.dims(count), 1), logits.dtype, _seed(seed, seed2)))
    reached = b.map("less_equal", sums, b.map("mul", draws, b.slice(sums, {2: (-1, None, 1)})))
    return b.reduce("sum", b.cast(b.slice(reached, {2: (None, -1, 1)}), op.dtype), [2], keepdims=False)
