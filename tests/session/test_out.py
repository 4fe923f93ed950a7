"""The caller's memory, as inputs and as outputs."""

import array
import ctypes

import ml_dtypes
import numpy as np
import pytest

from sporeling import InputError, Session
from sporeling.runtime.feeds import to_arguments
from tests.session.models import AFFINE, MIXED, model

X, Y = np.float32([[1, 0, 2]]), [[21, 34]]
TWO = model("""
    two (float[2, 2] x) => (float[2, 2] square, int64[2, k] places) { square = MatMul(x, x)  places = NonZero(x) }
""")


class Foreign:
    """Offers DLPack and nothing else."""

    def __init__(self, data, code=None):
        self.data, self.code = data, code

    def __dlpack__(self, **options):
        capsule = self.data.__dlpack__(**({} if self.code else options))
        if self.code:
            pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
            tensor = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
            ctypes.c_uint8.from_address(tensor + 20).value = self.code
        return capsule

    def __dlpack_device__(self):
        return self.data.__dlpack_device__()


@pytest.mark.parametrize("wrap", [Foreign, memoryview])
def test_inputs_are_read_and_outputs_filled_where_they_lie(wrap, devices):
    session, y = Session(AFFINE, devices=devices), np.zeros((1, 2), "f4")
    assert np.shares_memory(to_arguments(session.inputs, [wrap(X)])[0], X)
    given = wrap(y)
    assert session.run([wrap(X)], out={"y": given})["y"] is given
    assert y.tolist() == Y


def test_bfloat16_comes_through_dlpack():
    session = Session(model("m (bfloat16[2] x) => (float[2] y) { y = Cast<to = 1>(x) }"))
    x = np.array([1.5, -2], ml_dtypes.bfloat16)
    assert session.run([Foreign(x.view("u2"), code=4)])["y"].tolist() == [1.5, -2]


def test_plain_buffers_are_vectors():
    session = Session(model("m (uint8[n] a, float[n] b) => (float[n] y) { c = Cast<to = 1>(a)  y = Add(c, b) }"))
    assert session.run([b"\1\2", array.array("f", [10, 20])])["y"].tolist() == [11, 22]


def test_a_strided_array_and_a_result_of_unknown_size_are_filled(devices):
    square, places = np.zeros((2, 4), "f4")[:, ::2], np.zeros((2, 3), "i8")
    Session(TWO, devices=devices).run([[[1, 2], [0, 3]]], out=[square, places])
    assert square.tolist() == [[1, 8], [0, 9]] and places.tolist() == [[0, 0, 1], [0, 1, 1]]


def test_an_input_may_be_its_own_output():
    x = np.float32([[1, 2], [3, 4]])
    Session(TWO).run([x], out={"square": x})
    assert x.tolist() == [[7, 10], [15, 22]]


def test_a_model_on_several_devices_fills_them_too():
    y = np.zeros(2, "f4")
    assert Session(MIXED).run([[1, 2], ["a", "b"]], out={"y": y})["twice"].tolist() == ["aa", "bb"]
    assert y.tolist() == [2, 4]


def test_later_runs_leave_earlier_results_alone():
    session, y = Session(AFFINE), np.zeros((1, 2), "f4")
    first = session.run([X])["y"]
    session.run([X], out=[y])
    session.run([2 * X])
    assert first.tolist() == y.tolist() == Y


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (np.zeros((2, 2), "f4"), r"'y' is float32\[1, 2\], but its tensor in `out` is float32\[2, 2\]"),
        (np.zeros((1, 2), "f8"), r"is float64\[1, 2\]"),
        (np.broadcast_to(np.float32(0), (1, 2)), "cannot be written to"),
        ([[0.0, 0.0]], "must be an array"),
    ],
)
def test_an_unfit_array_is_refused_and_left_alone(given, message, devices):
    with pytest.raises(InputError, match=message):
        Session(AFFINE, devices=devices).run([X], out={"y": given})
    assert not np.any(given)


def test_an_array_fits_a_result_that_only_the_cautious_plan_gives():
    session = Session(
        model("""
        m (float[1] x, int64[1] start, float[n] other) => (y) <int64[1] end = {9}>
        { cut = Slice(x, start, end)  y = Add(other, cut) }
    """)
    )
    y = np.zeros(0, "f4")
    assert session.run([[1], [5], [2]], out=[y])["y"] is y
