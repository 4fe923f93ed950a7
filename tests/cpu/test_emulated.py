"""Code for other machines, executed by an emulator."""

import os
import struct
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import sporeling
from sporeling.backends.cpu.ir import Function, Module, system
from sporeling.backends.cpu.ir.function import Definition
from sporeling.backends.cpu.toolchain import compiler
from sporeling.backends.cpu.toolchain.link import link
from sporeling.formats import ReadOptions, Source, read_model
from sporeling.passes import optimize
from tests.cpu.cases import Variant, sample
from tests.cpu.emulation import memory
from tests.cpu.emulation.machines import MACHINES
from tests.cpu.harness import Guarded
from tests.cpu.test_compact_weights import compact
from tests.cpu.test_integer_products import EXACT, POINT, SAME3, conv, levels, requantized
from tests.cpu.test_narrow_floats import mixed

ROOT, DEMO = Path(__file__).parents[2], Path(sporeling.__file__).parent / "demo"
NEWEST_ARM = "neon+dotprod+i8mm+bf16+fullfp16"
# 32-bit machines need a process of their own, which EMULATE tells to share memory at a low address.
WITHIN_REACH = [name for name, target in MACHINES.items() if 1 << 8 * target.pointer_bytes > memory.START]
KERNEL_TESTS = [
    *(f"tests/cpu/test_{name}.py" for name in ("attention", "compact_weights", "convolution", "indexing", "maps")),
    *(f"tests/cpu/test_{name}.py" for name in ("integer_products", "matmul", "narrow_floats", "plain_products")),
    *(f"tests/cpu/test_{name}.py" for name in ("reductions", "resize", "selection", "vector_math")),
    "tests/control/test_generated.py",
]
# Bochs 2.7 gets these instructions wrong.
BOCHS_FAULTS = [
    "test_narrow_floats.py::test_every_number_and_every_tie_converts_exactly[float16",  # vcvtps2ph of a tie
    "test_narrow_floats.py::test_each_node_rounds[float16",
    "test_vector_math.py::test_formulas_of_other_types_at_the_edges[int64]",  # vpsravq by 64
    "test_vector_math.py::test_casts[float64]",  # vcvttpd2uqq of 2**63
]


def machine(name):
    target = MACHINES[name]
    if not target.emulator.is_installed():
        pytest.skip(f"needs {target.emulator.needs}")
    return target


def run_tests(name, *arguments):
    machine(name)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *arguments]
    done = subprocess.run(command, cwd=ROOT, env={**os.environ, "EMULATE": name}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("name", [name for name in WITHIN_REACH if "+" not in name])
def test_the_demo_reads_its_digit(name):
    model = read_model(Source((DEMO / "digits.onnx").read_bytes(), None), ReadOptions())
    (scores,) = Guarded(optimize(model.graph), machine(name)).check(np.load(DEMO / "digit.npy"), rtol=1e-4, atol=1e-4)
    assert scores.argmax() == 7


def test_the_driver_on_arm():
    run_tests("neon", "tests/cpu/test_native_driver.py")


def test_a_case_of_each_kernel_test_on_arm():
    run_tests("neon", "-p", "tests.cpu.emulation.sampling", "-m", "not slow", "-k", "not compiles", *KERNEL_TESTS)


def test_small_models_on_32_bit_arm():
    run_tests("neon32", __file__, "-m", "not slow", "-k", "neon32")


@pytest.mark.parametrize("name", WITHIN_REACH)
def test_integer_layers_are_exact(name):
    def build(b, x):
        wide = requantized(b, conv(b, x, 37, SAME3, SAME3, kind="extreme"))
        return conv(b, wide, 37, SAME3, SAME3, groups=37), conv(b, wide, 21, POINT, POINT, kind="nine bits")

    Variant(machine(name)).check(build, levels(1, 9, 19, 21), **EXACT)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_arithmetic_on_arm(dtype):
    Variant(machine(NEWEST_ARM)).check(compact(dtype, 402, 50, is_loose=True), sample(9, 402), rtol=0, atol=0.02)


def test_each_node_rounds_where_the_machine_could_fuse_halves():
    Variant(machine(NEWEST_ARM)).check(mixed, sample(21, 37, dtype="f2"), sample(5, dtype="i8"), **EXACT)


@pytest.mark.parametrize("offset", [0xFF4, 0xFF8, 0xFFC])
def test_arm_finds_a_table_from_the_end_of_a_page(offset):
    """There, the linker must have replaced the ADRP."""
    target = machine("neon")
    f = Function(module := Module(target))
    system.define_numbers(module, "numbers", [0, 42])
    f.leave(system.table(f, "numbers").load(f.parameter()))
    name = f.finish("read")
    text, callees = module.definitions[name].text, module.definitions[name].callees
    module.definitions[name] = Definition(text.replace(" {", f" prefix [{offset} x i8] zeroinitializer {{"), callees)
    code, symbols, _ = link(compiler.compile_module(module, [name]))
    assert symbols[name] == offset and struct.unpack_from("<I", code, offset)[0] >> 31 == (offset < 0xFF8)
    emulator = target.emulator(target.model)
    assert emulator.call(emulator.load(code) + offset, 1) == 42
    emulator.close()


@pytest.mark.slow
@pytest.mark.parametrize("name", MACHINES)
def test_every_generator(name):
    if MACHINES[name].extensions:
        files = [f"tests/cpu/test_{kind}.py" for kind in ("integer_products", "compact_weights", "narrow_floats")]
    elif name == "neon32":
        files = KERNEL_TESTS
    else:
        files = ["tests/cpu", "tests/control/test_generated.py", "--ignore", __file__]
    faulty = BOCHS_FAULTS if name.startswith("avx512") else []
    run_tests(name, *files, *(f"--deselect=tests/cpu/{test}" for test in faulty))
