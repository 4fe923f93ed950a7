import numpy as np
import pytest

from sporeling.ops.products import Attention
from tests.cpu.cases import Variant, everywhere, on_each_target, on_host, sample
from tests.cpu.harness import check_compiles


def attend(causal=False, **settings):
    def build(b, q, k, *rest):
        return b.apply(Attention(0.3, k.shape[-2] - q.shape[-2] if causal else None, **settings), q, k, *rest)

    return build


def heads(queries, keys, depth=21, width=35):
    return sample(2, queries, depth), sample(2, keys, depth, seed=1), sample(2, keys, width, seed=2)


@on_each_target
@pytest.mark.parametrize("causal", [False, True])
def test_lengths_around_blocks_and_panels(variant, causal):
    program = variant.compile(attend(causal, zero_masked=True), *heads(5, 6), fixed=(21, 35))
    for queries, keys in ((1, 1), (1, 130), (3, 17), (4, 3), (37, 64), (50, 9), (100, 531), (0, 5)):
        program.check(*heads(queries, keys), threads=1 + queries % 4)


@on_host
@pytest.mark.parametrize("width", [24, 40, 80])
def test_values_that_leave_a_part_of_a_panel(variant, width):
    variant.check(attend(), *heads(13, 300, width=width))


@everywhere
def test_grouped_heads_with_a_bias_and_an_epilogue(variant):
    def build(b, q, k, v, bias):
        return b.transpose(b.map("relu", attend()(b, q, k, v, bias)), [0, 2, 1, 3])

    variant.check(build, sample(2, 3, 41, 16), sample(2, 1, 19, 16), sample(2, 1, 19, 8, seed=1), sample(3, 1, 19))


@on_host
@pytest.mark.parametrize("guard", [{}, {"zero_masked": True}, {"zero_nan": True}], ids=str)
@pytest.mark.parametrize("queries", [3, 9])
def test_masked_rows_nan_and_infinity(variant, guard, queries):
    bias = np.zeros((2, queries, 20), np.float32)
    bias[0, 0], bias[0, 1, 3:], bias[0, 2] = -np.inf, -np.inf, np.finfo(np.float32).min
    bias[1, 0, 19], bias[1, 1, 2] = np.nan, np.inf
    q, k, v = heads(queries, 20)
    v[1, 4, 5] = np.inf
    variant.check(attend(**guard), q, k, v, bias)


@pytest.mark.parametrize("queries", [2, 7])
def test_no_keys(queries):
    (result,) = Variant(symbolic=True).compile(attend(), *heads(5, 6)).run(*heads(queries, 0))
    assert result.shape == (2, queries, 35) and not result.any()


def test_compiles_for_other_machines():
    check_compiles(Variant(symbolic=True).graph(attend(causal=True), *heads(5, 6), fixed=(21, 35)))


@on_host
def test_small_weights_after_a_large_one_all_count(variant):
    keys = np.full((1, 4096, 1), -17 / 0.3, np.float32)  # each weighs less than half of the first's last bit
    keys[0, 0] = 0
    ones = np.ones((1, 4096, 8), np.float32)
    variant.check(attend(), ones[:, :8, :1].copy(), keys, ones, rtol=0, atol=2e-5)
