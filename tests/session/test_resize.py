import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sporeling import InputError, Session
from sporeling.session import build
from tests.session.models import ADD, AFFINE, model

BODY = """
    <float[2, 1, 3, 3] k = {1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 0, 1, 0, -4, 0, 1, 0, 1}, float[2, 3] w = {1, 2, 3, 4, 5, 6}>
    { c = Conv<pads = [1, 1, 1, 1]>(x, k)  r = Relu(c)  p = GlobalAveragePool(r)  f = Flatten(p)  y = MatMul(f, w) }
"""
FIXED = model("net (float[1, 1, 4, 4] x) => (float[1, 3] y)" + BODY)
FREE = model("net (float[n, 1, h, w] x) => (float[n, 3] y)" + BODY)
FLAT = model("flat (float[1, 6] x) => (float[2, 3] y) <int64[2] s = {2, 3}> { y = Reshape(x, s) }")


def sample(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype("f4")


def check(session, *shape):
    (expected,) = onnxruntime.InferenceSession(FREE).run(None, {"x": sample(*shape)})
    np.testing.assert_allclose(session.run([sample(*shape)])["y"], expected, rtol=1e-4, atol=1e-4)


def test_a_fixed_input_takes_its_new_shape_and_no_other(devices):
    session = Session(FIXED, devices=devices)
    session.resize({"x": (3, 1, 6, 5)})
    assert (session.inputs[0].shape, session.outputs[0].shape) == ((3, 1, 6, 5), (3, 3))
    check(session, 3, 1, 6, 5)
    with pytest.raises(InputError, match=r"expected float32\[3, 1, 6, 5\], got float32\[1, 1, 4, 4\]"):
        session.run([sample(1, 1, 4, 4)])
    session.resize([(1, 1, 4, 4)])
    check(session, 1, 1, 4, 4)


@settings(max_examples=4, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 2), st.sampled_from([4, 7]), st.just(4)), max_size=6))
def test_any_series_of_good_and_bad_shapes_leaves_the_last_good_one(shapes):
    session, current = Session(FIXED), (1, 1, 4, 4)
    for shape in shapes:
        if shape[1] == 1:
            session.resize({"x": (current := shape)})
        else:
            with pytest.raises(InputError, match="conv0"):
                session.resize({"x": shape})
        assert (session.inputs[0].shape, session.outputs[0].shape) == (current, (current[0], 3))
        check(session, *current)


def test_the_error_names_the_input_the_node_and_both_shapes():
    session = Session(FLAT)
    with pytest.raises(InputError, match=r"input 'x' from float32\[1, 6\] to float32\[4, 6\]: node 'reshape0'"):
        session.resize({"x": (4, 6)})
    assert session.run([sample(1, 6)])["y"].shape == (2, 3)
    session.resize({"x": (6,)})
    assert session.run([sample(6)])["y"].shape == (2, 3)


def test_free_sizes_that_do_not_fit_together_are_refused():
    session = Session(ADD)
    session.resize({"a": [3], "b": [1]})
    assert session.outputs[0].shape == (3,)
    with pytest.raises(InputError, match=r"input 'b' from float32\[1\] to float32\[2\]: node 'add0'"):
        session.resize({"b": [2]})
    assert [port.shape for port in session.inputs] == [(3,), (1,)]


def test_free_dimensions_stay_free_and_nothing_is_read_again(monkeypatch):
    session = Session(AFFINE)
    monkeypatch.setattr(build, "read", None)
    session.resize({"x": (5, 3)})
    assert session.outputs[0].shape == (5, 2)
    assert session.run([sample(2, 3)])["y"].shape == (2, 2)


def test_an_axis_that_keeps_changing_is_compiled_twice_in_all(monkeypatch):
    session = Session(FIXED)
    for batch in (2, 3):
        session.resize({"x": (batch, 1, 4, 4)})
    monkeypatch.setattr(build, "read", None)
    for batch in (9, 1, 2):
        session.resize({"x": (batch, 1, 4, 4)})
        check(session, batch, 1, 4, 4)


def test_a_fixed_size_can_be_set_free():
    session = Session(FIXED)
    session.resize({"x": (-1, 1, None, 4)})
    assert session.inputs[0].shape == ("x_0", 1, "x_2", 4)
    check(session, 2, 1, 9, 4)


@pytest.mark.parametrize(
    "shapes",
    [{"z": (1,)}, {"x": 3}, {"x": "13"}, {"x": (1.5, 3)}, {"x": (-2, 3)}, {"x": (True, 3)}, {"x": (2**70, 3)}, [], 5],
)
def test_what_is_no_shape_is_refused(shapes):
    with pytest.raises(InputError, match="'x'"):
        Session(AFFINE).resize(shapes)
