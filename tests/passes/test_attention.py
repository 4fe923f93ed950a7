"""Attention in the forms that exporters write, with the rows that see no key."""

import numpy as np
import pytest

from sporeling.graph import dims
from sporeling.ops.reduction import Softmax
from tests.passes.harness import H, N, W, count, kinds, only, optimized, random_arguments

LOWEST = float(np.finfo(np.float32).min)


def operands(b, keys=H):
    return b.tensor(N, 2, H, 4), b.tensor(N, 2, keys, 4), b.tensor(N, 2, keys, 3)


def scores(b, q, k):
    return b.matmul(q, b.move_axis(k, -1, -2))


def softmax(b, x):
    return b.apply(Softmax(x.rank - 1), x)


def hiding_a_row(b):
    """Arguments in which the last one, a mask, is False for the whole of one query."""
    arguments = random_arguments(b.finish([]))
    arguments[-1][0, 0, 1] = False
    return arguments


@pytest.mark.parametrize(
    "spell",
    [
        lambda b, q, k: b.div(scores(b, q, k), 4),
        lambda b, q, k: scores(b, b.mul(q, 0.25), k),
        lambda b, q, k: b.matmul(b.mul(q, 0.5), b.mul(b.move_axis(k, -1, -2), 0.5)),
    ],
)
def test_the_scale_is_found_anywhere(b, spell):
    q, k, v = operands(b, W)
    graph = optimized(b, b.matmul(softmax(b, spell(b, q, k)), v))
    assert len(graph.nodes) == 1
    assert only(graph, "Attention").op.scale == 0.25


def test_biases_are_summed_and_scaled(b):
    q, k, v = operands(b)
    biased = b.add(b.tensor(N, 1, 1, H), b.mul(b.add(scores(b, q, k), b.tensor(2, H, H)), 0.5))
    assert kinds(optimized(b, b.matmul(softmax(b, b.max(biased, LOWEST)), v)))[-1] == "Attention"


@pytest.mark.parametrize(("fill", "fused"), [(-np.inf, 1), (LOWEST, 1), (-1e9, 1), (-1e4, 0), (0, 0)])
@pytest.mark.parametrize("inverted", [False, True])
def test_a_selecting_mask_gives_what_it_gave(b, fill, fused, inverted):
    q, k, v = operands(b)
    x, mask = b.mul(scores(b, q, k), 50), b.tensor(N, 1, H, H, dtype=bool)
    masked = b.where(b.xor(mask, True), fill, x) if inverted else b.where(mask, x, fill)
    assert count(optimized(b, b.matmul(softmax(b, masked), v), arguments=hiding_a_row(b)), "Attention") == fused


def test_the_guard_against_rows_without_keys(b):
    q, k, v = operands(b)
    bias = b.where(b.tensor(N, 1, H, H, dtype=bool), b.constant(0, np.float32), -np.inf)
    weights = softmax(b, b.add(scores(b, q, k), bias))
    graph = optimized(b, b.matmul(b.where(b.is_nan(weights), 0, weights), v), arguments=hiding_a_row(b))
    fused = only(graph, "Attention").op
    assert fused.zero_masked and fused.zero_nan


def test_weights_that_are_wanted_are_computed_once(b):
    q, k, v = operands(b)
    weights = softmax(b, scores(b, q, k))
    assert "Attention" not in kinds(optimized(b, b.matmul(weights, v), weights))


def test_a_softmax_over_queries_is_no_attention(b):
    q, k, v = operands(b)
    assert "Attention" not in kinds(optimized(b, b.matmul(b.apply(Softmax(2), scores(b, q, k)), v)))


def positions(b, keys):
    return b.unsqueeze(b.iota(H), [1]), b.iota(keys)


def triangle(b, above=0):
    return b.slice(b.constant(np.tri(8, 8, above, np.float32)), {0: (0, H, 1), 1: (0, W, 1)})


SHOWN = {
    "comparison": (lambda b, query, key: b.less_equal(key, query), 0),
    "mirrored": (lambda b, query, key: b.greater(b.add(query, 3), key), 2),
    "cache": (
        lambda b, query, key: b.less_equal(key, b.add(query, b.from_dims([dims.maximum(W - H, 0)]))),
        dims.maximum(W - H, 0),
    ),
    "difference": (lambda b, query, key: b.less_equal(b.sub(key, query), 1), 1),
    "mirrored difference": (lambda b, query, key: b.greater_equal(b.sub(query, key), -1), 1),
    "buffer": (lambda b, query, key: b.cast(triangle(b, 1), bool), 1),
    "anti-causal": (lambda b, query, key: b.greater_equal(key, query), None),
    "no key for the first row": (lambda b, query, key: b.less(key, query), None),
}


@pytest.mark.parametrize("name", SHOWN)
def test_causality(b, name):
    spell, reach = SHOWN[name]
    q, k, v = operands(b, W)
    masked = b.where(spell(b, *positions(b, W)), scores(b, q, k), LOWEST)
    node = only(optimized(b, b.matmul(softmax(b, masked), v)), "Attention")
    assert (node.op.causal, len(node.inputs)) == (reach, 4 if reach is None else 3)


@pytest.mark.parametrize(("fill", "reach"), [(-np.inf, 0), (LOWEST, None)])
def test_causality_with_padding(b, fill, reach):
    q, k, v = operands(b)
    query, key = positions(b, H)
    shown = b.map("and", b.less_equal(key, query), b.tensor(N, 1, 1, H, dtype=bool))
    biased = b.add(scores(b, q, k), b.where(shown, b.constant(0, np.float32), fill))
    assert only(optimized(b, b.matmul(softmax(b, biased), v)), "Attention").op.causal == reach


@pytest.mark.parametrize(("bias", "reach"), [(np.triu(np.full((3, 3), -np.inf), 1), 0), (np.zeros((3, 3)), None)])
def test_a_constant_bias_is_dropped(b, bias, reach):
    x = b.tensor(N, 3, 4)
    biased = b.add(scores(b, x, x), b.constant(bias, np.float32))
    node = only(optimized(b, b.matmul(softmax(b, biased), x)), "Attention")
    assert (node.op.causal, len(node.inputs)) == (reach, 3)


def test_a_test_of_positions_that_always_holds_leaves_the_mask_small(b):
    q, k, v = operands(b)
    shown = b.map("and", b.greater_equal(positions(b, H)[0], 0), b.tensor(N, 1, 1, H, dtype=bool))
    node = only(optimized(b, b.matmul(softmax(b, b.where(shown, scores(b, q, k), LOWEST)), v)), "Attention")
    assert node.inputs[3].shape == (N, 1, 1, H)


def test_grouped_heads_share_their_keys(b):
    q = b.tensor(N, 6, H, 4)
    k, v = (b.reshape(b.expand(b.tensor(N, 2, 1, W, 4), (N, 2, 3, W, 4)), (N, 6, W, 4)) for _ in range(2))
    result = b.matmul(softmax(b, b.add(scores(b, q, k), b.tensor(N, 1, H, W))), v)
    graph = optimized(b, b.reshape(b.transpose(result, (0, 2, 1, 3)), (N, H, 24)))
    assert count(graph, "Expand") == 0
    assert graph.users[only(graph, "Attention").output][0].op.kind == "Transpose"


def test_heads_folded_into_the_batch_are_not_copied(b):
    q, k, v = (b.reshape(b.transpose(b.tensor(N, H, 2, 4), (0, 2, 1, 3)), (2 * N, H, 4)) for _ in range(3))
    biased = b.add(b.reshape(scores(b, q, k), (N, 2, H, H)), b.tensor(N, 1, H, H))
    result = b.matmul(softmax(b, b.reshape(biased, (2 * N, H, H))), v)
    graph = optimized(b, b.reshape(result, (N, 2, H, 4)))
    assert [node.op.kind for node in graph.nodes] == ["Transpose"] * 3 + ["Attention"]


@pytest.mark.parametrize(("swapped", "joins"), [(True, 0), (False, 1)])
def test_rotary_embedding_joins_nothing(b, swapped, joins):
    x = b.tensor(N, 2, H, 8)
    halves = b.split(x, -1, [4, 4])
    turned = b.concat([b.neg(halves[swapped]), halves[not swapped]], -1)
    assert count(optimized(b, b.add(b.mul(x, b.tensor(H, 8)), b.mul(turned, b.tensor(H, 8)))), "Concat") == joins
