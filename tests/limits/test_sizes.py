"""Sizes that show only while running: none overflows, and a run that has no memory leaves its session as it was."""

import numpy as np
import pytest

import sporeling
from tests.limits.capped import capped
from tests.limits.onnx_bombs import graph, sizes

PADS = sizes("less", 1) + sizes("front", 0, 0) + "a = Sub(s, less) p = Concat<axis = 0>(front, a)"
NUMBERS = "zero = Constant<value_int = 0>() step = Constant<value_int = 1>()"
COUNT = "n = ReduceMax<keepdims = 0>(s)"
# Each makes `big` from the two sizes in `s`, with six ones for [2, 3].
GROWERS = {
    "Expand": "big = Expand(x, s)",
    "Tile": "big = Tile(x, s)",
    "ConstantOfShape": "c = ConstantOfShape(s) big = Add(c, x)",
    "Resize": 'big = Resize(x, "", "", s)',
    "Pad": f'{PADS} big = Pad<mode = "edge">(x, p)',
    "Range": f"{COUNT} r = Range(zero, n, step) f = Cast<to = 1>(r) big = Add(f, x)",
    "OneHot": f"{COUNT} v = Constant<value_floats = [1.0, 4.0]>() big = OneHot(x, n, v)",
}
VAST = [(2**32, 2**32), (2**33, 2**31), (2**48, 2**16), (2**62, 4), (2**63 - 1, 2**63 - 1), (2**45, 1)]


def outcomes(model, device, requests):
    session, found = sporeling.Session(model, devices=[device]), []
    for request in requests:
        try:
            found.append(session.run([np.ones((1, 1), np.float32), np.int64(request)])["y"].sum().item())
        except sporeling.RunError:
            found.append("RunError")
    return found


def growing(name, last):
    return graph(f"{NUMBERS} {GROWERS[name]} y = {last}(big)", "float[1, 1] x, int64[2] s").SerializeToString()


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("name", GROWERS)
def test_a_size_from_the_data_cannot_overflow(name, device):
    requests = [(2, 3), *VAST, (2, 3)]
    assert capped(outcomes, growing(name, "ReduceSum"), device, requests) == [6, *["RunError"] * len(VAST), 6]


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("last", ["Abs", "Softmax"], ids=["an output", "a result on the way"])
def test_memory_that_cannot_be_had(last, device):
    model = graph(
        f"{GROWERS['Expand']} a = {last}(big) y = {'Identity' if last == 'Abs' else 'ReduceSum'}(a)",
        "float[1, 1] x, int64[2] s",
    )
    right = 4 if last == "Abs" else 1
    requests = [(1, 4), (2**16, 2**16), (1, 4)]
    assert capped(outcomes, model.SerializeToString(), device, requests) == [right, "RunError", right]


def test_no_memory_while_loading(monkeypatch):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr("sporeling.session.build.optimize", fail)
    with pytest.raises(sporeling.RunError, match="out of memory while loading"):
        sporeling.Session(graph("y = Cosh(x)").SerializeToString(), devices=["reference"])
