"""The linear models and support vector machines of `ai.onnx.ml`.

The standard says little about models of two classes that hold one score. They follow ONNX Runtime, which exporters
write for.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from sporeling.formats.composites.basics import plus, scaled
from sporeling.formats.onnx.converters.features import given_list, rows
from sporeling.formats.onnx.converters.reductions import sum_of_squares
from sporeling.formats.onnx.registry import Floats, Ints, Strings, choose, converter, one_of
from sporeling.graph import Array, Value
from sporeling.graph.types import FLOAT32, FLOAT64
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.classical import Couple, Probit
from sporeling.ops.reduction import ArgReduce, Softmax


def _softmax_of_nonzero(b: GraphBuilder, x: Value) -> Value:
    is_zero = b.map("less_equal", b.map("abs", x), 1e-7)
    return b.where(is_zero, 0, b.apply(Softmax(1), b.where(is_zero, -np.inf, x)))


TRANSFORMS: dict[str, Callable[[GraphBuilder, Value], Value]] = {
    "NONE": lambda b, x: x,
    "SOFTMAX": lambda b, x: b.apply(Softmax(1), x),
    "LOGISTIC": lambda b, x: b.map("sigmoid", x),
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": lambda b, x: b.apply(Probit(), x),
}


def transformed(b: GraphBuilder, scores: Value, post_transform: str) -> Value:
    return choose("post_transform", post_transform, TRANSFORMS)(b, scores)


def best_label(b: GraphBuilder, labels: Array, scores: Value) -> Value:
    return b.gather(b.constant(labels), b.squeeze(b.apply(ArgReduce("max", 1), scores), [1]))


def both_classes(b: GraphBuilder, score: Value, total: float) -> Value:
    """From the second class's score, when the two add up to `total`."""
    return b.concat([b.map("sub", total, score), score], 1)


def _products(b: GraphBuilder, x: Value, vectors: Floats, count: int) -> Value:
    return b.matmul(x, b.constant(np.array(vectors, x.dtype).reshape(count, -1).T))


def _linear(b: GraphBuilder, x: Value, coefficients: Floats, intercepts: Floats, count: int) -> Value:
    scores = _products(b, rows(b, b.cast(x, FLOAT32)), coefficients, count)
    return plus(b, scores, b.constant(intercepts, FLOAT32) if intercepts else None)


@converter("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    b: GraphBuilder,
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Value:
    return transformed(b, _linear(b, x, coefficients, intercepts, targets), post_transform)


@converter("ai.onnx.ml.LinearClassifier", ignored=["multi_class"])
def linear_classifier(
    b: GraphBuilder,
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    post_transform: str = "NONE",
) -> list[Value]:
    labels = given_list("labels", ints=classlabels_ints, strings=classlabels_strings)
    scores = _linear(b, x, coefficients, intercepts, len(intercepts) or len(labels))
    if len(intercepts) == 1 and len(labels) == 2:
        scores = both_classes(b, scores, 0)
    return [best_label(b, labels, scores), transformed(b, scores, post_transform)]


def _kernel(
    b: GraphBuilder,
    x: Value,
    vectors: Floats,
    count: int,
    *,
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (0, 0, 0),
) -> Value:
    gamma, offset, degree = kernel_params
    x = rows(b, b.cast(x, FLOAT32))
    if one_of("kernel_type", kernel_type, "LINEAR", "POLY", "RBF", "SIGMOID") == "RBF":
        # |x - v|² as |x|² - 2 x·v + |v|² cancels, so it is taken in float64.
        x, lengths = b.cast(x, FLOAT64), np.square(np.reshape(vectors, (count, -1))).sum(1)
        squares = plus(
            b, scaled(b, _products(b, x, vectors, count), -2), sum_of_squares(b, x, [1]), b.constant(lengths)
        )
        return b.map("exp", b.cast(scaled(b, squares, -gamma), FLOAT32))
    if kernel_type == "LINEAR":
        return _products(b, x, vectors, count)
    inner = b.map("add", scaled(b, _products(b, x, vectors, count), gamma), offset)
    return b.map("pow", inner, degree) if kernel_type == "POLY" else b.map("tanh", inner)


@converter("ai.onnx.ml.SVMRegressor", shared=_kernel)
def svm_regressor(
    b: GraphBuilder,
    x: Value,
    *,
    coefficients: Floats,
    rho: Floats,
    support_vectors: Floats = (),
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    **kernel: Any,
) -> Value:
    features = _kernel(b, x, support_vectors, n_supports, **kernel) if n_supports else x
    scores = _linear(b, features, coefficients, rho[:1], 1)
    if one_class:
        scores = b.where(b.map("greater", scores, 0), b.constant(1, FLOAT32), -1)
    return transformed(b, scores, post_transform)


@converter("ai.onnx.ml.SVMClassifier", shared=_kernel)
def svm_classifier(
    b: GraphBuilder,
    x: Value,
    *,
    coefficients: Floats,
    rho: Floats,
    support_vectors: Floats = (),
    vectors_per_class: Ints = (),
    prob_a: Floats = (),
    prob_b: Floats = (),
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    post_transform: str = "NONE",
    **kernel: Any,
) -> list[Value]:
    labels, count = given_list("labels", ints=classlabels_ints, strings=classlabels_strings), sum(vectors_per_class)
    if not count:
        scores = _linear(b, x, coefficients, rho[:1], len(labels))
        return [best_label(b, labels, scores), transformed(b, scores, post_transform)]

    # Each pair of classes has a contest, which the vectors of those two decide.
    table = np.reshape(coefficients, (len(labels) - 1, count))
    owners = np.repeat(np.arange(len(labels)), vectors_per_class)
    first, second = np.triu_indices(len(labels), 1)
    weights = table[second - 1] * (owners == first[:, None]) + table[first] * (owners == second[:, None])
    scores = _linear(b, _kernel(b, x, support_vectors, count, **kernel), weights, rho, len(first))
    winners = b.unsqueeze(b.where(b.map("greater", scores, 0), b.constant(first), b.constant(second)), [2])
    votes = b.reduce("sum", b.cast(b.map("equal", winners, b.iota(len(labels))), FLOAT32), [1], keepdims=False)
    if prob_a:
        slope, offset = (b.constant(np.negative(numbers), FLOAT32) for numbers in (prob_a, prob_b))
        chances = b.map("sigmoid", b.map("add", b.map("mul", scores, slope), offset))
        scores = b.apply(Couple(len(labels)), b.map("clip", chances, 1e-7, 1 - 1e-7))
    elif len(labels) == 2:
        scores = both_classes(b, scores, 0)
    return [best_label(b, labels, votes), transformed(b, scores, post_transform)]
