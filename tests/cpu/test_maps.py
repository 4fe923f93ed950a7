import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sporeling.ops.movement import Pad
from tests.cpu.cases import Variant, everywhere, on_host, sample


@everywhere
@pytest.mark.parametrize(
    ("shape", "other"),
    [
        ((), ()),
        ((20011,), (1,)),
        ((3, 9001), (9001,)),
        ((2, 37, 3), (3,)),
        ((70, 2), (70, 1)),
        ((5, 6, 19), (5, 1, 19)),
    ],
)
def test_broadcasting(variant, shape, other):
    variant.check(lambda b, x, y: b.map("relu", b.map("add", x, y)), sample(*shape), sample(*other), fixed=(2, 3))


@everywhere
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2, 3, 301), "f4"), ((2, 301, 3), "u1"), ((2, 49, 300), "f4"), ((2, 6, 33), "i8"), ((1, 4, 45), "?")],
)
def test_transposing(variant, shape, dtype):
    def build(b, x):
        return b.transpose(x, [0, 2, 1])

    variant.check(build, sample(*shape, dtype=dtype), fixed=(3, 4))


@on_host
def test_a_view_that_is_expanded_and_then_reshaped(variant):
    def build(b, x):
        return b.reshape(b.expand(b.transpose(x, [2, 1, 0]), (x.shape[2], 3, x.shape[0])), (3 * x.size,))

    variant.check(build, sample(5, 1, 19))


def test_one_transposition_serves_all_sizes():
    def build(b, x, y):
        return b.map("sub", b.transpose(x, [1, 0]), y)

    program = Variant(symbolic=True).check(build, sample(2, 3), sample(3, 2))
    for rows, columns in [(0, 9), (9, 0), (1, 1), (7, 40), (8, 8), (17, 257), (260, 15)]:
        program.check(sample(rows, columns), sample(columns, rows))


@settings(max_examples=40)
@given(st.data(), st.lists(st.sampled_from([1, 2, 3, 4, 5, 8, 17, 40]), min_size=1, max_size=3), st.booleans())
def test_any_view(data, shape, symbolic):
    order = data.draw(st.permutations(range(len(shape))))
    steps = {axis: (None, None, data.draw(st.sampled_from([1, 1, -1, 2, 3, -2, 5]))) for axis in order}

    def build(b, x):
        view = b.transpose(b.slice(x, steps), order)
        return view, b.map("neg", view)

    Variant(symbolic=symbolic).check(build, sample(*shape, dtype=data.draw(st.sampled_from(["f4", "i1", "i8"]))))


@on_host
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
@pytest.mark.parametrize(
    ("shape", "before", "after"),
    [
        ((2, 5, 7, 3), (0, 1, 2, 0), (0, 2, 0, 0)),
        ((3, 1, 21), (0, 4, 30), (7, 0, 1)),
        ((40, 30, 19), (1, 0, 0), (1, 0, 0)),
    ],
)
def test_pad(variant, mode, shape, before, after):
    variant.check(lambda b, x: b.map("abs", b.pad(x, before, after, mode, -1.5)), sample(*shape))


@everywhere
def test_pad_of_a_view_and_of_nothing(variant):
    def build(b, x, fill):
        return b.apply(Pad((2, 0), (1, 19)), b.transpose(x, [1, 0]), fill)

    for x in sample(21, 5, dtype="i1"), sample(0, 5, dtype="i1"):
        variant.check(build, x, np.array(7, "i1"))


@everywhere
def test_iota(variant):
    variant.check(lambda b, x: [b.iota(x.shape[0]), b.map("add", b.iota(x.shape[0], np.float32), x)], sample(9003))
