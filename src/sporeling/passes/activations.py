"""Recognises activation functions that are spelled out."""

from __future__ import annotations

import math
from functools import partial

from sporeling.graph import Value
from sporeling.passes.facts import WIDE_FLOATS, scalar
from sporeling.passes.patterns import Pattern, call, spelled
from sporeling.passes.rewriter import Pass, Rewriter

activations = Pass()

clip, erf, exp, hard_sigmoid, log, log1p, relu, sigmoid, softplus, tanh = (
    partial(call, name)
    for name in ("clip", "erf", "exp", "hard_sigmoid", "log", "log1p", "relu", "sigmoid", "softplus", "tanh")
)

_ROOT = math.sqrt(2 / math.pi)


def _cubic(x: Pattern) -> Pattern:
    return (
        _ROOT * (x + 0.044715 * x * x * x)
        | _ROOT * x * (1 + 0.044715 * x * x)
        | x * (_ROOT + _ROOT * 0.044715 * x * x)
        | _ROOT * x + _ROOT * 0.044715 * x * x * x
    )


@spelled(
    activations,
    lambda x: 0.5 * x * (1 + erf(x / math.sqrt(2))),
    lambda x: x * (0.5 + 0.5 * erf(x / math.sqrt(2))),
)
def gelu(b: Rewriter, x: Value) -> Value:
    return b.map("gelu", x)


@spelled(activations, lambda x: 0.5 * x * (1 + tanh(_cubic(x))), lambda x: x * (0.5 + 0.5 * tanh(_cubic(x))))
def gelu_tanh(b: Rewriter, x: Value) -> Value:
    return b.map("gelu_tanh", x)


@spelled(activations, lambda x: x * sigmoid(x), lambda x: x / (1 + exp(-x)))
def swish(b: Rewriter, x: Value) -> Value:
    return b.map("swish", x)


@spelled(activations, lambda x: x * tanh(softplus(x) | log(1 + exp(x)) | log1p(exp(x))))
def mish(b: Rewriter, x: Value) -> Value:
    return b.map("mish", x)


def _has_sixths(x: Value) -> bool:
    """A sixth in half precision leaves more than 0 at -3, so there the spellings differ."""
    return x.dtype in WIDE_FLOATS


@spelled(activations, lambda x: x * hard_sigmoid(x, 1 / 6, 0.5), lambda x: x * clip(x + 3, 0, 6) / 6)
def hard_swish(b: Rewriter, x: Value) -> Value | None:
    return b.map("hard_swish", x) if _has_sixths(x) else None


@spelled(activations, lambda x: clip(x + 3, 0, 6) / 6)
def hard_sigmoid_from_relu6(b: Rewriter, x: Value) -> Value | None:
    return b.map("hard_sigmoid", x, 1 / 6, 0.5) if _has_sixths(x) else None


@spelled(activations, lambda x: clip(x / 6 + 0.5, 0, 1))
def hard_sigmoid_from_clip(b: Rewriter, x: Value) -> Value | None:
    return b.map("hard_sigmoid", x, 1 / 6, 0.5) if _has_sixths(x) else None


@spelled(activations, lambda x: call("max", x, 0))
def relu_from_max(b: Rewriter, x: Value) -> Value:
    return b.map("relu", x)


@spelled(activations, lambda x, high: call("min", relu(x), high), lambda x, high: relu(call("min", x, high)))
def clip_from_relu(b: Rewriter, x: Value, high: Value) -> Value | None:
    limit = scalar(high)
    return b.map("clip", x, 0, high) if limit is not None and limit > 0 else None
