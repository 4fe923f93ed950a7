"""The tree ensembles of `ai.onnx.ml`: `Forest` finds the leaves, whose weights are then gathered and combined."""

from __future__ import annotations

from typing import Any

import numpy as np

from sporeling.errors import ModelError
from sporeling.formats.composites.basics import plus, widened
from sporeling.formats.onnx.converters.features import given_list, rows
from sporeling.formats.onnx.converters.predictors import TRANSFORMS, best_label, both_classes, transformed
from sporeling.formats.onnx.registry import Floats, Ints, Strings, choose, converter
from sporeling.graph import Array, Value
from sporeling.graph.types import FLOAT32, FLOAT64, INT64, is_float
from sporeling.limits import expect_modest
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.classical import IS_MEMBER, Forest

_TESTS = {f"BRANCH_{name}": code for code, name in enumerate(["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"])} | {"LEAF": 0}
_AGGREGATES: dict[str, tuple[np.ufunc, float]] = {
    "AVERAGE": (np.add, 0),
    "SUM": (np.add, 0),
    "MIN": (np.minimum, np.inf),
    "MAX": (np.maximum, -np.inf),
}


def _scores(
    b: GraphBuilder, x: Value, forest: Forest, votes: tuple[Any, Any, Any], width: int, aggregate: str
) -> Value:
    """`votes` lists leaves, the targets that they vote for, and the weights. A target without any scores 0."""
    (combine, nothing), (leaves, targets, weights) = choose("aggregate_function", aggregate, _AGGREGATES), votes
    if not len(leaves) == len(targets) == len(weights) or not all(0 <= target < width for target in targets):
        raise ModelError(f"expected a target below {width} and a weight for each of {len(leaves)} votes")
    shape = int(max(leaves, default=0)) + 2, width  # the last row is for leaves without votes
    expect_modest(shape, FLOAT64, 8 * len(weights))
    table = np.full(shape, nothing, FLOAT64)
    combine.at(table, (leaves, targets), weights)
    reached = b.map("min", b.apply(forest, rows(b, x)), len(table) - 1)
    function: Any = "mean" if aggregate == "AVERAGE" else aggregate.lower()
    scores = b.reduce(function, b.gather(b.constant(table), reached), [1], keepdims=False)
    return b.where(b.map("equal", scores, nothing), 0, scores) if nothing else scores


@converter("ai.onnx.ml.TreeEnsemble", ignored=["nodes_hitrates"])
def tree_ensemble(
    b: GraphBuilder,
    x: Value,
    *,
    tree_roots: Ints,
    nodes_featureids: Ints,
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_truenodeids: Ints,
    nodes_trueleafs: Ints,
    nodes_falsenodeids: Ints,
    nodes_falseleafs: Ints,
    leaf_targetids: Ints,
    leaf_weights: Array,
    n_targets: int,
    nodes_missing_value_tracks_true: Ints = (),
    membership_values: Array | None = None,
    aggregate_function: int = 1,
    post_transform: int = 0,
) -> Value:
    ids, is_leaf = (
        np.array([nodes_falsenodeids, nodes_truenodeids], INT64).T,
        np.array([nodes_falseleafs, nodes_trueleafs]).T,
    )
    if (ids < 0).any() or min(tree_roots, default=0) < 0 or (ids[is_leaf != 0] >= len(leaf_targetids)).any():
        raise ModelError("a tree names a node or a leaf that does not exist")
    listed = np.zeros(0) if membership_values is None else membership_values.astype(FLOAT64)
    sets, askers = np.split(listed, np.flatnonzero(np.isnan(listed))), np.flatnonzero(nodes_modes == IS_MEMBER)
    forest = Forest(
        np.array(tree_roots, INT64),
        np.array(nodes_featureids, INT64),
        nodes_modes.astype(INT64),
        nodes_splits.astype(FLOAT64),
        np.where(is_leaf, ~ids, ids),
        np.array(nodes_missing_value_tracks_true or [0] * len(ids), bool),
        dict(zip(askers, sets[: len(askers)], strict=True)),
    )
    aggregate = choose("aggregate_function", aggregate_function, dict(enumerate(_AGGREGATES)))
    votes = np.arange(len(leaf_targetids)), leaf_targetids, leaf_weights.astype(FLOAT64)
    scores = _scores(b, widened(b, x), forest, votes, n_targets, aggregate)
    return b.cast(choose("post_transform", post_transform, dict(enumerate(TRANSFORMS.values())))(b, scores), x.dtype)


def _listed_scores(
    b: GraphBuilder,
    x: Value,
    votes: tuple[Ints, Ints, Ints, Array],
    width: int,
    aggregate: str,
    *,
    nodes_treeids: Ints,
    nodes_nodeids: Ints,
    nodes_featureids: Ints,
    nodes_modes: Strings,
    nodes_truenodeids: Ints,
    nodes_falsenodeids: Ints,
    nodes_values: Floats = (),
    nodes_values_as_tensor: Array | None = None,
    nodes_missing_value_tracks_true: Ints = (),
) -> Value:
    """The older operators list leaves among the nodes, and name each node by its tree and its id."""
    names = zip(nodes_treeids, nodes_nodeids, nodes_modes, strict=True)
    link = {(tree, node): ~place if mode == "LEAF" else place for place, (tree, node, mode) in enumerate(names)}
    roots = {tree: place for (tree, _), place in reversed(link.items())}
    children = zip(nodes_treeids, nodes_falsenodeids, nodes_truenodeids, nodes_modes, strict=True)
    try:
        links = [(-1, -1) if mode == "LEAF" else (link[tree, no], link[tree, yes]) for tree, no, yes, mode in children]
        leaves = np.array([~link[name] for name in zip(*votes[:2], strict=True)], INT64)
    except KeyError as error:
        raise ModelError(f"there is no (tree, node) {error}") from error
    if (leaves < 0).any():
        raise ModelError("a node that has a weight is no leaf")
    forest = Forest(
        np.array(sorted(roots.values()), INT64),
        np.array(nodes_featureids, INT64) * [mode != "LEAF" for mode in nodes_modes],
        np.array([choose("nodes_modes", mode, _TESTS) for mode in nodes_modes], INT64),
        given_list("thresholds", nodes_values, tensor=nodes_values_as_tensor),
        np.array(links, INT64),
        np.array(nodes_missing_value_tracks_true or [0] * len(links), bool),
        {},
    )
    return _scores(b, x if is_float(x.dtype) else b.cast(x, FLOAT64), forest, (leaves, *votes[2:]), width, aggregate)


_STATISTICS = ["nodes_hitrates", "nodes_hitrates_as_tensor"]


@converter("ai.onnx.ml.TreeEnsembleRegressor", shared=_listed_scores, ignored=_STATISTICS)
def tree_regressor(
    b: GraphBuilder,
    x: Value,
    *,
    n_targets: int,
    target_treeids: Ints,
    target_nodeids: Ints,
    target_ids: Ints,
    target_weights: Floats = (),
    target_weights_as_tensor: Array | None = None,
    base_values: Floats = (),
    base_values_as_tensor: Array | None = None,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **nodes: Any,
) -> Value:
    weights = given_list("weights", target_weights, tensor=target_weights_as_tensor)
    scores = _listed_scores(
        b, x, (target_treeids, target_nodeids, target_ids, weights), n_targets, aggregate_function, **nodes
    )
    base = b.constant(_base(base_values, base_values_as_tensor))
    return b.cast(transformed(b, plus(b, scores, base), post_transform), FLOAT32)


@converter("ai.onnx.ml.TreeEnsembleClassifier", shared=_listed_scores, ignored=_STATISTICS)
def tree_classifier(
    b: GraphBuilder,
    x: Value,
    *,
    class_treeids: Ints,
    class_nodeids: Ints,
    class_ids: Ints,
    class_weights: Floats = (),
    class_weights_as_tensor: Array | None = None,
    base_values: Floats = (),
    base_values_as_tensor: Array | None = None,
    classlabels_int64s: Ints = (),
    classlabels_strings: Strings = (),
    post_transform: str = "NONE",
    **nodes: Any,
) -> list[Value]:
    labels = given_list("labels", ints=classlabels_int64s, strings=classlabels_strings)
    weights = given_list("weights", class_weights, tensor=class_weights_as_tensor)
    base = _base(base_values, base_values_as_tensor)
    if len(labels) == 2 and len(set(class_ids)) == 1:  # one score: a probability, or a margin
        score = _listed_scores(b, x, (class_treeids, class_nodeids, [0] * len(class_ids), weights), 1, "SUM", **nodes)
        is_probability = (weights >= 0).all() and post_transform == "NONE" and len(base) < 2
        scores = both_classes(b, plus(b, score, b.constant(base[-1:])), int(is_probability))
    else:
        scores = _listed_scores(b, x, (class_treeids, class_nodeids, class_ids, weights), len(labels), "SUM", **nodes)
        scores = plus(b, scores, b.constant(base))
    return [best_label(b, labels, scores), b.cast(transformed(b, scores, post_transform), FLOAT32)]


def _base(numbers: Floats, tensor: Array | None) -> Array:
    return np.array(numbers or [0], FLOAT64) if tensor is None else tensor.ravel()
