from typing import get_args

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sporeling.ops.resize import Coordinates, Resize, scaled_length
from tests.cpu.cases import Variant, everywhere, on_host, sample


@everywhere
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_channels_last(variant, mode):
    def build(b, x, skip):
        return b.map("add", b.apply(Resize((1, 2), (2 * x.shape[1], 2 * x.shape[2]), (2, 2), mode), x), skip)

    variant.check(build, sample(2, 9, 11, 43), sample(43), fixed=(43,))


@settings(max_examples=60)
@given(st.data(), st.sampled_from([(1, 2), (2, 3), (2,), (3, 0, 1)]), st.booleans(), st.booleans())
def test_all_modes(data, axes, by_scale, symbolic):
    scales = tuple(data.draw(st.sampled_from([0.2, 0.5, 0.75, 1, 1.5, 2, 3])) for _ in axes)
    options = {
        "mode": st.sampled_from(["nearest", "linear", "cubic"]),
        "coordinates": st.sampled_from(get_args(Coordinates)),
        "rounding": st.sampled_from(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
        "exclude_outside": st.booleans(),
        "antialias": st.booleans(),
    }
    chosen = data.draw(st.fixed_dictionaries(options))

    def build(b, x):
        sizes = tuple(scaled_length(x.shape[axis], scale) for axis, scale in zip(axes, scales))
        return b.apply(Resize(axes, sizes, scales if by_scale else None, **chosen), x)

    Variant(symbolic=symbolic).check(build, sample(2, 7, 10, 9))


@on_host
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_integers_round_and_saturate(variant, mode):
    x = np.random.default_rng(0).choice(np.array([0, 3, 255], np.uint8), (1, 6, 7, 3))
    variant.check(lambda b, x: b.apply(Resize((1, 2), (12, 14), None, mode), x), x)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_a_free_axis_that_keeps_its_length_keeps_its_infinities(mode):
    x = np.float32([[0.1, np.inf, -3.7]])
    program = Variant(symbolic=True).check(lambda b, x: b.apply(Resize((1,), (3,), mode=mode), x), x)
    np.testing.assert_array_equal(program.run(x)[0], x)
