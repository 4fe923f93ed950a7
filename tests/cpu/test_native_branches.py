"""Independent branches on groups of threads, and on two devices."""

import ctypes
import random
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sporeling import InputError, RunError, Session
from sporeling.backends.cpu import CpuBackend
from sporeling.graph import TensorType
from sporeling.graph.dims import symbol
from sporeling.graph.types import FLOAT32, INT64
from sporeling.ops import structured
from sporeling.ops.custom import Kernel, apply_kernel
from sporeling.ops.interpret import interpret
from sporeling.runtime import native_layout as layout
from sporeling.runtime import overlap
from sporeling.runtime.context import Context
from tests.control.graphs import COUNT, build, floats
from tests.cpu.harness import Guarded, check_compiles
from tests.session.models import Choosy, model

WIDTH = 48


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def dense(b, x, seed):
    return b.map("tanh", b.matmul(x, b.constant(numbers(WIDTH, WIDTH, seed=seed) / 7)))


def towers(b, x, count=6, depth=3):
    tops = [x] * count
    for layer in range(depth):
        tops = [dense(b, top, layer * count + place) for place, top in enumerate(tops)]
    return tops


def run(program, arguments, threads, choice):
    """The results, and how many forks ran side by side."""
    context = Context(threads, choice)
    return program.run(arguments, context), context.scratch[program].words[layout.FORKS]


def tangle(seed):
    """Chains, joins, results that lie in a concatenation, and copies that several steps share."""

    def write(b, x):
        rng, values = random.Random(seed), [x]
        for number in range(40):
            p, q = (rng.choice(values[-rng.choice([1, 4, 99]) :]) for _ in range(2))
            match rng.randrange(7):
                case 0:
                    values.append(b.map("sub", p, q))
                case 1:
                    both = b.concat([p, q], 1)
                    values.append(b.matmul(both, b.constant(numbers(2 * WIDTH, WIDTH, seed=number) / 10)))
                case 2:
                    values.append(b.reshape(b.transpose(p, (1, 0)), p.shape))
                case 3:
                    values.append(b.map("sub", p, b.reduce("mean", q, [0])))
                case _:
                    values.append(dense(b, p, number))
        return values[-1:-20:-3]

    return build(write, floats(symbol(), WIDTH))


@pytest.mark.parametrize("seed", range(2, 8))
def test_random_graphs_give_the_same_bits_either_way(seed):
    graph = tangle(seed)
    program = CpuBackend().compile(graph)
    for rows in (1, 300):
        arguments = [numbers(rows, WIDTH)]
        expected, forks = run(program, arguments, 4, False)
        assert forks == 0
        for got, wanted in zip(expected, interpret(graph, arguments), strict=True):
            assert_allclose(got, wanted, atol=1e-4)
        for threads in (2, 3, 9):
            results, forks = run(program, arguments, threads, True)
            assert forks > 0
            np.testing.assert_equal(results, expected)


@pytest.mark.parametrize("joined", [False, True], ids=["outputs", "join"])
def test_the_model_forks_narrow_branches_and_shares_wide_steps(joined):
    def write(b, x):
        tops = towers(b, x)
        return [dense(b, b.reshape(b.concat(tops, 1), [-1, WIDTH]), 99)] if joined else tops

    graph = build(write, floats(symbol(), WIDTH))
    program = CpuBackend().compile(graph)
    cases = [(24, 2), (24, 1), (20_000, 2)]
    assert [run(program, [numbers(rows, WIDTH)], threads, None)[1] for rows, threads in cases] == [1, 0, 0]
    Guarded(graph).check(numbers(24, WIDTH))
    if joined:
        check_compiles(graph)


def test_a_branch_that_fails_names_its_node_and_the_next_run_works():
    def write(b, x, first, second):
        b.origin = "lookup"
        return [b.gather(top, index) for top, index in zip(towers(b, x, 2), (first, second))]

    program = CpuBackend().compile(build(write, floats(200, WIDTH), *[TensorType(INT64, (1,))] * 2))
    context, x = Context(4, True), numbers(200, WIDTH)
    for indices in ([[0], [200]], [[200], [0]]):
        with pytest.raises(RunError, match=r"'lookup'.*index 200 is out of range"):
            program.run([x, *np.array(indices)], context)
    arguments = [x, *np.array([[1], [2]])]
    np.testing.assert_equal(program.run(arguments, context), run(program, arguments, 1, False)[0])
    assert context.scratch[program].words[layout.FORKS] == 3


def test_forks_run_in_a_loop_which_can_be_stopped():
    def write(b, count, x):
        return structured.loop(
            b, count, None, [x], lambda b, _, __, xs: (None, [b.map("sub", *towers(b, xs[0], 2))], [])
        )

    program, x = CpuBackend().compile(build(write, COUNT, floats(30, WIDTH))), numbers(30, WIDTH)
    context = Context(2, True)
    threading.Timer(0.05, context.stop, [RunError("enough")]).start()
    with pytest.raises(RunError, match="enough"):
        program.run([np.array(2**62), x], context)
    results, forks = run(program, [np.array(5), x], 2, True)
    assert forks == 5
    np.testing.assert_equal(results, run(program, [np.array(5), x], 2, False)[0])


def test_overlapping_bands_of_a_convolution_are_branches():
    """As `SplitWithOverlap` and `Concat` prepare them in a `.ms` file."""
    text = """g (float[1, 8, 20, 20] x) => (y)
    <int64[1] first = {0}, int64[1] below = {11}, int64[1] above = {9}, int64[1] last = {20}, int64[1] rows = {2},
    float[8, 8, 3, 3] w = {WEIGHTS}> {
        top = Slice(x, first, below, rows)  bottom = Slice(x, above, last, rows)
        upper = Conv(top, w)  lower = Conv(bottom, w)  y = Concat<axis = 2>(upper, lower)
    }"""
    x, w = numbers(1, 8, 20, 20), numbers(8, 8, 3, 3)
    session = Session(model(text.replace("WEIGHTS", ", ".join(map(str, w.flat)))), threads=2, parallel_branches=True)
    whole = Session(model("g (float[] x, float[] w) => (y) { y = Conv(x, w) }"), devices=["reference"])
    assert_allclose(session.run([x])["y"], whole.run([x, w])["y"], atol=1e-4)
    assert [state.words[layout.FORKS] > 0 for state in session._gate.idle[0].scratch.values()] == [True]


def test_the_choice_is_checked():
    with pytest.raises(InputError, match="parallel_branches must be True, False or None, got 2"):
        Session(b"", parallel_branches=2)


TWO_SIDES = model("""g (float[160, 160] x) => (y) {
    stem = Relu(x)  near = MatMul(stem, x)  far = MatMul(x, stem)  late = Tanh(near)  y = Sub(late, far)
}""")


class Elsewhere(Choosy):
    """Takes one product, and notes the thread that runs it."""

    def __init__(self):
        super().__init__("elsewhere", lambda node: node.name == "matmul2")
        self.threads, self.before = [], lambda: None

    def compile(self, graph):
        function = super().compile(graph)

        def noted(*arguments):
            self.threads.append(threading.current_thread())
            self.before()
            return function(*arguments)

        return noted


@pytest.mark.parametrize("choice", [False, True])
def test_the_cpu_works_beside_another_device(choice):
    device, x = Elsewhere(), numbers(160, 160) / 9
    session = Session(TWO_SIDES, devices=[device, "cpu"], parallel_branches=choice)
    expected = np.tanh(x.clip(0) @ x) - x @ x.clip(0)
    assert_allclose(session.run([x])["y"], expected, atol=1e-5)
    assert (device.threads[-1] is not threading.current_thread()) == choice

    for device.before, complaint in ((session.cancel, "cancelled"), (lambda: 1 / 0, "division by zero")):
        with pytest.raises(RunError, match=complaint):
            session.run([x])
    device.before = lambda: None
    assert_allclose(session.run([x])["y"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("in_turn", "at_once", "kept"), [(1, 1.2, "at once"), (1, 2.5, "in turn"), (1e-5, 0, "in turn")]
)
def test_two_devices_overlap_only_if_that_was_quicker(monkeypatch, in_turn, at_once, kept):
    clock, ways = [0.0], []

    def spend(seconds, way):
        clock[0] += seconds
        ways.append(way)
        return [], []

    monkeypatch.setattr(overlap.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(overlap, "_at_once", lambda *_: spend(at_once, "at once"))
    pair = overlap.Overlap()
    for _ in range(9):
        pair.run(*[lambda context: spend(in_turn, "in turn")] * 2, (), Context(2))
    assert ways[-1] == kept


def test_generated_code_calls_a_native_kernel():
    seen = []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_void_p), ctypes.POINTER(ctypes.c_int64), ctypes.c_char_p)
    def add_to(tensors, shapes, attributes):
        seen.append((shapes[:6], attributes))
        size = shapes[1] * shapes[2]
        x, y = (np.ctypeslib.as_array((ctypes.c_float * size).from_address(tensors[i])) for i in range(2))
        y += 2 * x
        return -7 if size == 3 else 0

    kernel = Kernel(add_to, ctypes.cast(add_to, ctypes.c_void_p).value, lambda x, **_: (FLOAT32, x.shape), "mine")
    graph = build(
        lambda b, x: apply_kernel(b, "Twice", kernel, [b.transpose(x, (1, 0))], {"k": 2}, None), floats(symbol(), 3)
    )
    program, x = Guarded(graph), numbers(5, 3)
    assert_array_equal(program.run(x)[0], 2 * x.T)
    assert seen == [([2, 3, 5, 2, 3, 5], b'{"k": 2}')] and program.program.calls_python
    with pytest.raises(RunError, match=r"\(Twice\): its kernel failed with status -7"):
        program.run(x[:1])
