"""A short search with random models, and proof that it would notice a fault."""

import numpy as np
import onnx
import pytest

from fuzz.models.case import generate
from fuzz.models.grower import STEPS, Grower
from fuzz.models.oracle import Oracle
from fuzz.models.shrink import describe, shrink
from fuzz.models.trial import trial
from fuzz.supervisor import Supervisor
from sporeling.backends.cpu.numerics.vector_math import VectorMath
from tests.onnx.models import f32, one_node, parsed


def faults(seeds, device):
    with Supervisor(lambda seed: trial(generate(seed)._replace(device=device))) as supervisor:
        return {seed: fault for seed, fault in supervisor.search(seeds) if fault}


def test_machine_code_gives_what_numpy_gives():
    assert faults(range(50), "cpu") == {}


def test_passes_change_no_result():
    assert faults(range(50, 200), "reference") == {}


@pytest.mark.slow
def test_many_models():
    assert faults(range(200, 2200), "cpu") == {}


def test_a_seed_gives_one_model():
    first, second = generate(5), generate(5)
    assert first.model == second.model != generate(6).model
    np.testing.assert_equal(first.feeds, second.feeds)


@pytest.mark.parametrize("step", STEPS, ids=lambda step: step.take.__name__)
def test_every_step_can_be_taken(step):
    def fits(g):
        return any(g._attempt(lambda: step.take(g, g._any_input())) for _ in range(10))

    assert any(fits(Grower(seed)) for seed in range(100))


def operators(case):
    return [node.op_type for node in onnx.load_from_string(case.model).graph.node]


def first_with(operator):
    return (case for case in map(generate, range(1000)) if operator in operators(case))


def test_a_fault_in_a_kernel_is_found_and_shrunk(monkeypatch):
    right = VectorMath.tanh
    monkeypatch.setattr(VectorMath, "tanh", lambda self, x: right(self, x) * 1.0001)
    case = next(case for case in first_with("Tanh") if len(case.model) < 2000 and trial(case))
    small = shrink(case, lambda smaller: (fault := trial(smaller)) and fault.kind == "wrong")
    assert operators(small) == ["Tanh"]
    assert [x.size for feeds in small.feeds for x in feeds.values()] == [1]
    assert small.device == "cpu" and "Tanh" in describe(small)


def objection(model, feeds, result):
    oracle = Oracle(model, feeds)
    return oracle.objection(dict.fromkeys(oracle.expected, result))


def test_the_tolerance_follows_the_conditioning():
    model, feeds = one_node("Sub", [f32([1000.5, 1.5]), f32([1000, 1])])
    assert objection(model, feeds, f32([0.5001, 0.5000001])) is None
    assert "at (1,)" in objection(model, feeds, f32([0.5, 0.5001]))


def test_only_an_element_next_to_a_step_may_cross_it():
    model = parsed("m (float[2] x) => (float[2] y) { square = Mul(x, x) y = Floor(square) }").SerializeToString()
    feeds = {"x": f32([2, 2.001])}
    assert objection(model, feeds, f32([3, 4])) is None
    assert objection(model, feeds, f32([4, 3]))


@pytest.mark.parametrize(
    "result", [f32([1, np.nextafter(f32(2), 3)]), f32([1, np.nan]), f32([[1, 2]]), np.array([1.0, 2])]
)
def test_an_exact_result_must_be_exact(result):
    model, feeds = one_node("Abs", [f32([-1, 2])])
    assert objection(model, feeds, f32([1, 2])) is None
    assert objection(model, feeds, result)


def test_a_sum_may_cancel_exactly():
    model = parsed("m (float[2] a, float[2] b) => (bool[2] y) { rest = Sub(a, b) y = Cast<to = 9>(rest) }")
    feeds = {"a": f32([1, 1]), "b": f32([1.0000001, 1.001])}
    assert objection(model.SerializeToString(), feeds, np.array([False, True])) is None
    assert objection(model.SerializeToString(), feeds, np.array([True, False]))
