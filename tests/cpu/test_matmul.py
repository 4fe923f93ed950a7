from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sporeling.backends.cpu import peak
from sporeling.backends.cpu.ir import Function, Module
from sporeling.backends.cpu.products.tiles import Runs, multiply_rows, tiles_of
from sporeling.backends.cpu.target import GENERIC
from sporeling.backends.cpu.toolchain import llvm
from sporeling.backends.cpu.toolchain.compiler import text_of
from sporeling.graph.types import INT64
from tests.cpu.cases import Variant, everywhere, on_each_target, on_host, sample, with_edges
from tests.cpu.harness import DEFAULT, HOST, check_compiles

SUMS = {"rtol": 1e-4, "atol": 1e-4}


def dense_layer(weights):
    def build(b, x, shortcut):
        bias = b.constant(sample(weights.shape[-1]))
        return b.map("relu", b.map("add", b.map("add", b.matmul(x, b.constant(weights)), bias), shortcut))

    return build


@on_each_target
@pytest.mark.parametrize(("depth", "columns"), [(19, 77), (1401, 331), (90, 1)], ids=["shallow", "deep", "dots"])
def test_every_number_of_rows_around_a_tile(variant, depth, columns):
    build = dense_layer(sample(depth, columns))
    program = variant.compile(build, sample(2, depth), sample(2, columns), fixed=(depth, columns))
    for rows in (*range(18), 49, 301):
        program.check(sample(rows, depth), sample(rows, columns), threads=1 + rows % 3, **SUMS)


@on_host
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 300, 203), (5, 1, 1), (13, 0, 9), (7, 16, 24), (300, 258, 8), (3, 2700, 400), (21, 75, 2)],
)
def test_constant_weights(variant, rows, depth, columns):
    arrays = sample(2, rows, depth), sample(2, rows, columns)
    variant.check(dense_layer(sample(depth, columns)), *arrays, fixed=(depth, columns), **SUMS)


@everywhere
def test_weights_that_come_with_the_run_and_batches_that_broadcast(variant):
    def build(b, x, y):
        return b.map("tanh", b.matmul(x, b.transpose(y, [0, 2, 1])))

    variant.check(build, sample(2, 1, 9, 19), sample(3, 75, 19))


def test_one_program_takes_any_shape():
    program = Variant(symbolic=True).compile(lambda b, x, y: b.matmul(x, y), sample(2, 3, 4), sample(2, 4, 5))
    sizes = st.one_of(st.integers(0, 35), st.integers(250, 700), st.just(1400))

    @settings(max_examples=40, derandomize=True, deadline=None)
    @given(st.integers(0, 2), sizes, sizes, sizes, st.integers(1, 5))
    def check(batch, rows, depth, columns, threads):
        program.check(sample(batch, rows, depth), sample(batch, depth, columns), threads=threads, **SUMS)

    check()


@on_host
def test_rows_that_lie_apart_and_results_inside_a_concatenation(variant):
    def build(b, x):
        heads = b.transpose(b.narrow(x, 3, 2, 170), [0, 2, 1, 3])
        return b.concat([b.matmul(heads, b.constant(sample(170, columns))) for columns in (5, 33)], 3)

    variant.check(build, sample(2, 11, 3, 175), fixed=(175,), **SUMS)


@on_host
@pytest.mark.parametrize("depth", [10, 4000])
def test_nan_and_infinity_stay_in_their_rows_and_columns(variant, depth):
    build = dense_layer(with_edges(sample(depth, 21)))
    variant.check(build, with_edges(sample(15, depth)), sample(15, 21), fixed=(depth, 21), **SUMS)


def test_small_caches_make_many_passes():
    variant = Variant(replace(DEFAULT, l2_bytes=32768))
    variant.check(dense_layer(sample(500, 230)), sample(70, 500), sample(70, 230), **SUMS)


def test_compiles_for_other_machines():
    for depth in (19, 3000):
        arrays = sample(9, depth), sample(9, 77)
        check_compiles(Variant(symbolic=True).graph(dense_layer(sample(depth, 77)), *arrays, fixed=(depth, 77)))


@pytest.mark.parametrize("isa", ["avx2", "avx512", "neon"])
def test_sums_never_leave_the_registers(isa):
    target = GENERIC[isa]
    for tile in tiles_of(target):
        f = Function(module := Module(target))
        rows, data = (f.pointer_parameter(INT64), f.parameter()), f.pointer_parameter()
        multiply_rows(f, tile, rows, Runs(f.parameter()), data, (data, tile.width))
        machine, ready = llvm.optimised(
            text_of(module, list(module.definitions)), target.triple, target.cpu, target.features
        )
        loops = [block for block in machine.emit_assembly(ready).split(".LBB") if "fmadd" in block or "fmla" in block]
        spills = [line for block in loops for line in block.splitlines() if "sp" in line and is_vector_move(line)]
        assert loops and not spills, tile


def is_vector_move(line):
    return "ymm" in line or "zmm" in line or "\tq" in line


def test_the_machine_has_limits():
    assert all(np.isfinite(limit) and limit > 0 for limit in peak.measure(HOST, 2))
