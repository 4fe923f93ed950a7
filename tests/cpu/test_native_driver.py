"""Dimensions, checks, memory and the boundary of a straight graph."""

import ctypes
import gc
import json
import weakref
from dataclasses import dataclass
from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sporeling.backends.cpu import CpuBackend
from sporeling.backends.lowering.regions import Lifetime, plan_regions
from sporeling.backends.lowering.views import Buffer
from sporeling.errors import AssumptionFailed, InputError, RunError
from sporeling.graph import Check, Graph, Op, TensorType, Value, dims
from sporeling.graph.types import FLOAT32, INT64
from sporeling.ops.interpret import interpret
from sporeling.runtime import native_layout as layout
from sporeling.runtime.context import Context
from sporeling.runtime.native import NativeProgram
from tests.control.graphs import COUNT, build, floats
from tests.cpu.harness import Guarded, assert_same, check, check_compiles


def layers(b, x):
    """Many buffers of several sizes, some of which live long."""
    kept = []
    for depth in range(6):
        x = b.map("tanh", b.concat([x, b.reduce("sum", x, [1])], 1))
        x = b.map("sub", x, b.reduce("max", x, [depth % 2]))
        kept += [b.reduce("sum", x, [1])] * (depth % 3 == 0)
    return [b.concat([x, *kept], 1)]


def ones(*shape):
    return np.ones(shape, np.float32)


def blocks_of(program, context):
    block, found = context.scratch[program].words[layout.BLOCKS], {}
    while block:
        header = (ctypes.c_int64 * layout.HEADER_WORDS).from_address(block - 8 * layout.HEADER_WORDS)
        found[block], block = header[layout.CAPACITY], header[layout.FOLLOWING]
    return found


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 8), st.integers(1, 999)), max_size=40))
def test_buffers_that_share_a_region_never_live_together(specifications):
    lifetimes = {Buffer(size): Lifetime(first, first + length) for first, length, size in specifications}
    regions = plan_regions(lifetimes)
    assert sorted(id(buffer) for region in regions for buffer in region.buffers) == sorted(map(id, lifetimes))
    for region in regions:
        for a, b in combinations(sorted(lifetimes[buffer] for buffer in region.buffers), 2):
            assert a.last < b.first


def test_a_chain_takes_turns_between_two_regions():
    n = dims.symbol()
    assert len(plan_regions({Buffer(n * 4): Lifetime(time, time + 1) for time in range(50)})) == 2


@pytest.mark.parametrize("rows", [dims.symbol(), 33])
def test_an_arena_gives_numpys_results_and_is_kept(rows):
    graph = build(layers, floats(rows, 20))
    program, context = CpuBackend().compile(graph), Context(2)
    for length in [33] if rows == 33 else [5, 0, 700, 1, 33]:
        x = np.random.default_rng(length).standard_normal((length, 20), np.float32)
        if length:
            assert_same(program.run([x], context), interpret(graph, [x]), 1e-4, 1e-4)
    before = blocks_of(program, context)
    program.run([x], context)
    assert blocks_of(program, context) == before
    assert all(block % 64 == 0 for block in before)


def test_growing_inputs_leave_no_outgrown_arenas():
    program, context = CpuBackend().compile(build(layers, floats(dims.symbol(), 20))), Context()
    for length in (2000, 4000, 8000, 16000, 100):
        program.run([ones(length, 20)], context)
    assert sum(size >= 1 << 17 for size in blocks_of(program, context).values()) == 1


def test_dimensions_follow_pythons_arithmetic():
    def model(b, pair):
        m, n = b.dims(pair)
        return [b.from_dims([m // n, m % n, m // 3, m % -3, dims.minimum(m, n), dims.maximum(m * n - 2 * m, 7)])]

    program = Guarded(build(model, TensorType(INT64, (2,))))
    for pair in product([-7, -1, 0, 1, 3, 8], repeat=2):
        program.check(np.array(pair))


@pytest.mark.parametrize(
    ("length", "complaint"), [(2**32, "too large"), (2**22, "the limit on a tensor"), (2**62, "too large")]
)
def test_an_impossible_size_is_an_error(length, complaint):
    def model(b, x, count):
        n = dims.maximum(b.dims(count)[0], 0)
        return [b.map("neg", b.expand(x, [n, n * 1024]))]

    program, context = CpuBackend().compile(build(model, floats(1, 1), COUNT)), Context()
    with pytest.raises(RunError, match=complaint):
        program.run([ones(1, 1), np.array(length)], context)
    assert_same(program.run([ones(1, 1), np.array(2)], context), [-ones(2, 2048)])


@pytest.mark.parametrize(("axes", "complaint"), [([], "no memory for the outputs"), ([0, 1, 2], "out of memory")])
def test_a_result_that_cannot_be_allocated_is_an_error(axes, complaint):
    def model(b, x):
        return [b.reduce("sum", b.map("clip", x, b.unsqueeze(x, [1]), b.unsqueeze(x, [1, 2])), axes)]

    program, context = CpuBackend().compile(build(model, floats(dims.symbol()))), Context()
    with pytest.raises(RunError, match=complaint):
        program.run([ones(2**17)], context)
    assert program.run([ones(2)], context)[0].sum() == 8


@pytest.mark.parametrize(("assumed", "kind"), [(False, InputError), (True, AssumptionFailed)])
def test_a_check_fails_as_it_does_in_numpy(assumed, kind):
    n = dims.symbol()
    x = Value(floats(n))
    graph = Graph((x,), (x,), (), (Check(n, ">=", 3, "the {length}", 'odd {0} "name', assumed),), (n,))
    with pytest.raises(kind) as expected:
        interpret(graph, [ones(2)])
    with pytest.raises(kind) as native:
        Guarded(graph).run(ones(2))
    assert str(native.value) == str(expected.value)


def test_a_check_on_data_is_a_run_error():
    program = Guarded(build(lambda b, x, n: [b.narrow(x, 0, 0, b.dims(n)[0])], floats(4), COUNT))
    with pytest.raises(RunError, match="is 4, expected at least 9"):
        program.run(ones(4), 9)
    program.check(ones(4), 3)


def test_a_kernels_complaint_on_any_thread_names_the_node():
    def model(b, table, indices):
        b.origin = "look{up}"
        return [b.gather(table, indices)]

    program = Guarded(build(model, floats(5, 64), TensorType(INT64, (4000,))))
    for place in (0, 3999):
        with pytest.raises(RunError, match=r"node 'look\{up\}' \(Gather\).*77"):
            program.run(ones(5, 64), np.where(np.arange(4000) == place, 77, 1), threads=4)
    program.check(ones(5, 64), np.ones(4000, np.int64))


def test_results_share_no_memory():
    def model(b, x):
        y, constant = b.map("neg", x), b.constant(np.arange(40, dtype=np.float32))
        return [x, y, y, constant, b.reshape(y, [2, -1]), x, constant]

    x = ones(100)
    results = check(build(model, floats(100)), x)
    assert all(result.flags.writeable for result in results)
    assert not any(np.shares_memory(a, b) for a, b in combinations([x, *results], 2))


@dataclass(frozen=True)
class HalfInNumpy(Op):
    def infer(self, x):
        return x

    def reference(self, x):
        return x * FLOAT32.type(0.5)


def test_subnormals_are_flushed_in_kernels_only():
    graph = build(lambda b, x: [b.map("mul", x, 0.5), b.apply(HalfInNumpy(), x), b.map("mul", x, 0.25)], floats(90000))
    tiny = np.full(90000, np.finfo(np.float32).smallest_normal)
    before, in_numpy, after = Guarded(graph, native=False).run(tiny, threads=3)
    assert not before.any() and not after.any()
    assert in_numpy.all() and (tiny * FLOAT32.type(0.5)).all()


def test_an_image_survives_json_and_a_profile_counts_its_steps():
    graph, x = build(layers, floats(dims.symbol(), 20)), ones(3, 20)
    image = CpuBackend().compile(graph).image
    program = NativeProgram(image._replace(metadata=json.loads(json.dumps(image.metadata))))
    results, timings = program.profile([x], Context())
    assert_same(results, interpret(graph, [x]), 1e-5, 1e-5)
    assert [timing.calls for timing in timings] == [1] * len(program.steps)
    assert timings[0].flops == 60 and timings[0].bytes == 4 * 63


def test_memory_goes_with_its_context_at_once():
    program, context = CpuBackend().compile(build(lambda b, x: [b.apply(HalfInNumpy(), x)], floats(9))), Context()
    program.run([ones(9)], context)
    state = weakref.ref(context.scratch[program])
    gc.disable()
    try:
        del context
        assert state() is None
    finally:
        gc.enable()


def test_the_driver_compiles_for_other_machines():
    check_compiles(build(layers, floats(dims.symbol(), 20)))
