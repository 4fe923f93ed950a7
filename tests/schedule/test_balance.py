import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sporeling import Session
from sporeling.backends.reference import ReferenceBackend
from sporeling.schedule import balance, speeds
from sporeling.schedule.speeds import Speed
from tests.session.models import Choosy, model

FUNCTIONS = ["Tanh", "Sin", "Cos", "Atan", "Softsign", "Sigmoid"]
X = np.random.default_rng(0).standard_normal((200, 200)).astype("f4") / 14


def towers(depths):
    lines = ["stem = Neg(x)"]
    for tower, (depth, function) in enumerate(zip(depths, FUNCTIONS)):
        lines.append(f"t{tower}_0 = {function}(stem)")
        lines += [f"t{tower}_{layer + 1} = MatMul(t{tower}_{layer}, x)" for layer in range(depth)]
    ends = ", ".join(f"t{tower}_{depth}" for tower, depth in enumerate(depths))
    return model(f"m (float[200, 200] x) => (y) {{ {'  '.join(lines)}  y = Concat<axis = 0>({ends}) }}")


class Accelerator(Choosy):
    kind = "gpu"

    def __init__(self):
        super().__init__("accelerator")
        self.threads = set()

    def compile(self, graph):
        function = super().compile(graph)
        return lambda *arguments: self.threads.add(threading.current_thread()) or function(*arguments)


def planned(depths, ratio, *, call=1e-6, device=None, order=1, **options):
    """The products on the CPU and on a device that is `ratio` times as fast."""

    def measure(backend, threads):
        return Speed(1e-6, 1e-9, 0, 0) if backend.name == "cpu" else Speed(call, 1e-9 / ratio, 0, 1e-11)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(balance, "measure", measure)
        session = Session(towers(depths), devices=[device or Accelerator(), "cpu"][::order], threads=2, **options)
    expected = Session(towers(depths), devices=["reference"]).run([X])["y"]
    np.testing.assert_allclose(session.run([X])["y"], expected, atol=1e-5)
    counts = {"cpu": 0, "accelerator": 0}
    for step in session.plan.steps:
        counts[step.device] += step.ops.count("MatMul")
    return tuple(counts.values()), session


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("ratio", "shares"), [(1, (3, 3)), (2.1, (2, 4)), (0.49, (4, 2))])
def test_each_side_gets_work_by_its_speed(ratio, shares, order):
    found, session = planned([1] * 6, ratio, order=order)
    assert found == shares
    assert any("to balance the branches" in step.reason for step in session.plan.steps)


def test_long_branches_are_placed_first():
    assert planned([1, 1, 1, 3], 1)[0] == (3, 3)


@pytest.mark.parametrize(
    "options",
    [
        {"ratio": 50},
        {"ratio": 0.02},
        {"ratio": 1, "call": 0.1},
        {"ratio": 1, "parallel_branches": False},
        {"ratio": 1, "device": Choosy("accelerator")},
    ],
)
def test_nothing_moves_without_a_gain_from_working_at_once(options):
    assert planned([1] * 4, **options)[0] == (0, 4)


def test_forcing_splits_any_fork_and_runs_its_sides_at_once():
    device = Accelerator()
    assert planned([1] * 4, 50, device=device, parallel_branches=True)[0] == (1, 3)
    assert len(device.threads) == 2


def test_pinned_nodes_stay():
    device = Accelerator()
    assert planned([1] * 4, 1, device=device, pin={"matmul*": device})[0] == (0, 4)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 3), min_size=2, max_size=4), st.floats(0.2, 5), st.sampled_from([None, True]))
def test_any_split_gives_the_references_answer(depths, ratio, choice):
    assert sum(planned(depths, ratio, parallel_branches=choice)[0]) == sum(depths)


def test_speeds_are_measured_where_the_graphs_run():
    assert all(0 < seconds < float("inf") for seconds in speeds.measure(ReferenceBackend(), 1))
    assert speeds.measure(Choosy(accepts=lambda node: False), 1) is None
