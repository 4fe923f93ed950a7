import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sporeling.ops.reduction import Accumulate, ArgReduce, Normalize, Reduce, Softmax
from tests.cpu.cases import Variant, everywhere, on_each_target, on_host, sample, with_edges
from tests.cpu.harness import check_compiles


def one_of_each(axis):
    operators = [Reduce("mean", (axis,)), Reduce("max", (axis,)), ArgReduce("min", axis), Accumulate("sum", axis)]
    operators += [Softmax(axis), Normalize((axis,), 1e-5)]
    return lambda b, x: [b.apply(op, x) for op in operators]


@everywhere
@pytest.mark.parametrize("axis", [1, 2])
def test_along_and_across(variant, axis):
    program = variant.check(one_of_each(axis), with_edges(sample(3, 75, 109)))
    for shape in [(2, 1, 1), (0, 2, 3), (1, 16, 64), (2, 700, 5)] if variant.symbolic else []:
        program.check(sample(*shape))


def test_compiles_for_other_machines():
    check_compiles(Variant(symbolic=True).graph(one_of_each(1), sample(3, 75)))


@settings(max_examples=120)
@given(st.data(), st.lists(st.sampled_from([1, 2, 3, 5, 8, 33]), min_size=1, max_size=4), st.booleans())
def test_any_axes_of_any_view(data, shape, symbolic):
    rank, flags = len(shape), st.booleans()
    axes = tuple(sorted(data.draw(st.sets(st.integers(0, rank - 1), min_size=1))))
    axis = st.just(axes[0])
    op = data.draw(
        st.builds(Reduce, st.sampled_from(["sum", "mean", "prod", "min", "max"]), st.just(axes))
        | st.builds(ArgReduce, st.sampled_from(["min", "max"]), axis, flags)
        | st.builds(Accumulate, st.sampled_from(["sum", "prod"]), axis, flags, flags)
        | st.builds(Softmax, axis, flags)
        | st.builds(Normalize, st.just(axes), st.just(1e-3), flags)
    )
    dtype = data.draw(st.sampled_from(["f4", "f8"] + ["i4", "u1", "i8"] * (not isinstance(op, Softmax | Normalize))))
    order = data.draw(st.permutations(range(rank)))
    steps = {data.draw(st.integers(0, rank - 1)): (None, None, data.draw(st.sampled_from([1, 1, -1, 2])))}

    def build(b, x, bias):
        result = b.apply(op, b.transpose(b.slice(x, steps), order))
        return b.map("add", result, b.cast(bias, result.dtype))

    x = sample(*shape, dtype=dtype)
    Variant(symbolic=symbolic).check(build, x, sample(1, dtype=dtype), atol=1e-5 + 1e-7 * x.size**0.5)


@on_host
@pytest.mark.parametrize(("shape", "axes"), [((3000001,), (0,)), ((1, 700, 400, 9), (1, 2)), ((20, 100003), (1,))])
def test_long_sums_stay_accurate(variant, shape, axes):
    x = np.full(shape, 0.1, np.float32)
    variant.check(lambda b, x: [b.reduce(name, x, axes) for name in ("sum", "mean")], x, rtol=3e-6, atol=0)


@on_host
def test_norms_bear_a_large_offset(variant):
    x = np.stack([np.full(777, 1000.1, np.float32), sample(777) + 100])

    def build(b, x, gain):
        return b.map("mul", b.apply(Normalize((1,), 1e-5), x), gain)

    variant.check(build, x, sample(777), atol=2e-5)


@on_each_target
@pytest.mark.parametrize(("channels", "axes"), [((37,), (1, 2)), ((7, 6), (1, 2, 4))], ids=["instance", "group"])
def test_norms_of_images(variant, channels, axes):
    def build(b, x):
        return b.map("mul", b.apply(Normalize(axes, 1e-5), x), b.constant(sample(*channels)))

    x = sample(3, 11, 13, *channels)
    x[0], x[1], x[2] = 1000.1, x[1] + 100, with_edges(x[2])
    program = variant.check(build, x, fixed=channels, atol=3e-5)
    for shape in [(1, 1, 2), (2, 0, 3), (0, 2, 2), (1, 16, 8)]:
        program.check(sample(*shape, *channels))


@on_host
def test_masked_softmax(variant):
    x = sample(3, 21)
    x[0], x[1, 2:] = -np.inf, -np.inf
    program = variant.check(lambda b, x: [b.apply(Softmax(1, log), x) for log in (False, True)], x)
    assert not program.run(x)[0][1, 2:].any()


@on_host
@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_empty_lines(variant, dtype):
    def build(b, x):
        norms = [b.apply(op, x) for op in (Softmax(1), Normalize((1,), 1e-5)) if dtype == "f4"]
        return norms + [b.reduce(name, x, [1]) for name in ("sum", "mean", "prod", "min", "max")]

    variant.check(build, sample(3, 0, dtype=dtype))


@on_host
def test_any_and_all(variant):
    x = np.random.default_rng(0).random((37, 70)) < 0.02
    variant.check(lambda b, x: [b.reduce("max", x, [1]), b.reduce("min", b.map("not", x), [0])], x)
