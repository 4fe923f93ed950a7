"""The instructions of the loops where time goes, for machines on which nobody may have timed them."""

import shutil

import ml_dtypes
import numpy as np
import pytest

from benchmarks.arm_loops import fma_shares
from benchmarks.assembly import inner_loops
from sporeling.backends.cpu.target import GENERIC, target_for
from sporeling.ops.low_precision import IntegerMatMul
from sporeling.ops.products import Attention
from sporeling.ops.windows import Conv, Window
from sporeling.passes import optimize
from sporeling.passes.precision import Choice
from sporeling.session.wishes import wishes_for
from tests.cpu.cases import Variant, sample
from tests.cpu.test_compact_weights import compact
from tests.cpu.test_integer_products import POINT, SAME3, conv, levels, requantized, weights_of

SIZE = 512
STRIDED3, SAME5 = Window(3, 2, 1, 1, 1), Window(5, 1, 1, 2, 2)


def product(kind, rows, weights="medium"):
    if kind == "int8":
        constants = weights_of(weights, SIZE, SIZE), np.uint8(3)
        return Variant().graph(
            lambda b, x: b.apply(IntegerMatMul(), x, *map(b.constant, constants)), levels(rows, SIZE)
        )
    if kind == "float32":
        return Variant().graph(lambda b, x: b.matmul(x, b.constant(sample(SIZE, SIZE))), sample(rows, SIZE))
    dtype = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}[kind]
    return Variant().graph(compact(dtype, SIZE, SIZE, is_loose=True), sample(rows, SIZE))


def network(kind):
    """A first layer, depthwise and pointwise layers of a mobile network, a strided window and Winograd's."""

    def layer(b, x, outputs, window, groups=1):
        if kind == "int8":
            return requantized(b, conv(b, x, outputs, window, window, groups=groups))
        weights = sample(outputs, window.size, window.size, x.shape[-1] // groups)
        return b.map("relu", b.apply(Conv((window, window), groups), x, b.constant(weights)))

    def build(b, x):
        x = layer(b, x if kind == "int8" else b.transpose(x, (0, 2, 3, 1)), 32, STRIDED3)
        for outputs, window in ((96, SAME3), (24, STRIDED3), (64, SAME5)):
            x = layer(b, layer(b, x, x.shape[-1], window, x.shape[-1]), outputs, POINT)
        return layer(b, layer(b, x, 64, SAME3), 128, STRIDED3)

    return Variant().graph(build, levels(1, 112, 112, 3) if kind == "int8" else sample(1, 3, 112, 112))


def sum_loops(graphs, target):
    loops = [loop for graph in graphs for loop in inner_loops(graph, target) if loop.sums_products]
    assert len(loops) >= len(graphs)
    assert not {loop.function: loop.stack_accesses for loop in loops if loop.stack_accesses}
    return loops


@pytest.mark.parametrize(
    ("name", "kind", "instruction"),
    [
        ("neon", "float32", ".s["),
        ("neon", "int8", "sadalp"),
        ("neon+dotprod", "int8", ".4b["),
        ("neon+dotprod+i8mm", "int8", "usmmla"),
        ("neon+fullfp16", "float16", ".h["),
        ("neon+bf16", "bfloat16", "bfdot"),
        ("avx2+avxvnni", "int8", "{vex} vpdpbusd"),
        ("avx512", "float32", "vfmadd231ps"),
        ("avx512+avx512vnni", "int8", "vpdpbusd"),
        ("avx512+avx512fp16", "float16", "vfmadd231ph"),
        ("avx512+avx512bf16", "bfloat16", "vdpbf16ps"),
    ],
)
def test_products_use_their_instruction_and_no_stack(name, kind, instruction):
    isa, *extensions = name.split("+")
    least = 1 / 5 if instruction == "sadalp" else 1 / 3  # it is one of three
    for rows in (96,) if "float16" in kind else (96, 1):  # a single row widens its half-precision weights
        loops = inner_loops(product(kind, rows), GENERIC[isa].extended(*extensions))
        busiest = max(loops, key=lambda loop: sum(instruction in line for line in loop.instructions))
        assert sum(instruction in line for line in busiest.instructions) >= least * len(busiest.instructions)
        assert not busiest.stack_accesses


@pytest.mark.parametrize(("cpu", "is_used"), [("znver4", True), ("sapphirerapids", False)])
def test_bfloat16_dot_products_serve_only_where_they_beat_float32(cpu, is_used):
    loops = inner_loops(product("bfloat16", 96), target_for("x86_64-linux-gnu", cpu))
    assert any("vdpbf16ps" in line for loop in loops for line in loop.instructions) == is_used


@pytest.mark.parametrize("weights", ["small", "medium"])
def test_sums_stay_in_the_registers_without_vnni(weights):
    loops = inner_loops(product("int8", 96, weights), GENERIC["avx512"])
    assert not max(loops, key=lambda loop: sum("vpmaddubsw" in line for line in loop.instructions)).stack_accesses


@pytest.mark.parametrize("cpu", ["cortex-a53", "cortex-a76", "neoverse-v2"])
def test_no_loop_of_an_integer_network_touches_the_stack(cpu):
    sum_loops([network("int8")], target_for("aarch64-linux-gnu", cpu))


def test_a_tall_tile_of_a_window_stays_in_the_registers_with_vnni():
    graph = Variant().graph(lambda b, x: conv(b, x, SIZE, SAME3, SAME3), levels(1, 7, 7, SIZE))
    loops = inner_loops(graph, target_for("x86_64-linux-gnu", "znver4"))
    summing = [loop for loop in loops if any("vpdpbusd" in line for line in loop.instructions)]
    assert summing and not any(loop.stack_accesses for loop in summing)


def test_avx512_multiplies_the_last_eight_columns_in_half_a_register():
    graph = Variant().graph(lambda b, x: b.matmul(x, b.constant(sample(96, 24))), sample(64, 96))
    busiest = max(inner_loops(graph, GENERIC["avx512"]), key=lambda loop: len(loop.instructions))
    whole, half = (sum("vfmadd" in line and size in line for line in busiest.instructions) for size in ("zmm", "ymm"))
    assert whole == half > 0
    assert all("(" in line for line in busiest.instructions if "vbroadcast" in line)


@pytest.mark.parametrize(("cpu", "is_halved"), [("cortex-a76", True), ("cortex-a72", False)])
def test_fp16_computes_a_large_pointwise_layer_in_half_precision_where_it_can(cpu, is_halved):
    target, weights = target_for("aarch64-linux-gnu", cpu), sample(256, 1, 1, 128)
    graph = Variant().graph(lambda b, x: b.apply(Conv((POINT, POINT)), x, b.constant(weights)), sample(1, 28, 28, 128))
    loops = sum_loops([optimize(graph, wishes_for(target, lambda _: Choice("fp16"), {}))], target)
    assert {".h[" in line for loop in loops for line in loop.multiplies} == {is_halved}


def test_no_loop_of_32_bit_arm_touches_the_stack():
    graphs = [each for kind in ("float32", "int8") for each in (network(kind), product(kind, 1), product(kind, 96))]
    sum_loops(graphs, target_for("arm-linux-gnueabihf", "cortex-a7"))


def test_float32_loops_touch_no_stack_and_keep_a_cortex_a76_busy():
    attention = Variant().graph(lambda b, x: b.apply(Attention(0.125), x, x, x), sample(2, 50, 64))
    graphs = [network("float32"), product("float32", 96), product("float32", 1), attention]
    loops = sum_loops(graphs, target_for("aarch64-linux-gnu", "cortex-a76"))
    assert {"chain", "matmul", "tile", "winograd_direct"} <= {loop.kind for loop in loops}
    if not shutil.which("llvm-mca"):
        pytest.skip("needs llvm-mca")
    rated = [loop for loop in loops if loop.kind != "winograd_direct"]  # it runs only for NaN and infinities
    assert min(fma_shares("llvm-mca", "cortex-a76", rated)) >= 0.9


@pytest.mark.parametrize("isa", ["avx2", "avx512"])
@pytest.mark.parametrize("columns", [80, 96])
def test_a_tile_in_line_works_out_no_addresses(isa, columns):
    graph = Variant(symbolic=True).graph(
        lambda b, x: b.matmul(x, b.constant(sample(200, columns))), sample(9, 200), fixed=(200,)
    )
    loops = inner_loops(graph, GENERIC[isa])
    busiest = max(loops, key=lambda loop: sum("vfmadd" in line for line in loop.instructions))
    assert sum(not line.startswith("v") for line in busiest.instructions) < 10
    assert not busiest.stack_accesses
