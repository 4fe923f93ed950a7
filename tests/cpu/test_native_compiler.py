"""Compiling in several processes, and linking."""

import ctypes
import struct
import subprocess
import sys

import numpy as np
import pytest

from sporeling.backends.cpu.ir import Function, Module, system
from sporeling.backends.cpu.target import GENERIC
from sporeling.backends.cpu.toolchain import compiler, llvm
from sporeling.backends.cpu.toolchain.link import elf_request, link
from sporeling.errors import DeviceError
from sporeling.graph.types import FLOAT64
from sporeling.runtime.native_code import Code
from tests.cpu.harness import HOST

SLEEP = "import time; print(end='N', flush=True); time.sleep(600)"  # says that it is ready, in marshal's form


def chain(target, length=6):
    """`f(x)` adds a number from a table to the sine of `x`, and then 1 for each further function."""
    module = Module(target)
    system.define_numbers(module, "offsets", [0, 40])
    f = Function(module)
    x = f.parameter(FLOAT64)
    f.leave(f.call_for(x, "sin", x) + system.table(f, "offsets").load(1).to(FLOAT64))
    name = f.finish("first")
    for _ in range(length):
        f = Function(module)
        x = f.parameter(FLOAT64)
        f.leave(f.call_for(x, name, x) + 1)
        name = f.finish("next")
    return module, name


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(compiler, "_BATCH_LINES", 1)
    monkeypatch.setattr(compiler, "_LINES_PER_PROCESS", 1)
    monkeypatch.setattr(compiler, "usable_cores", lambda: 2)


@pytest.mark.parametrize(
    "script", [None, "pass", "print('noise')", "print(end='N', flush=True); input(); input()", SLEEP]
)
def test_the_result_is_right_whatever_the_other_process_does(small_batches, monkeypatch, script):
    if script:
        command, pipe = [sys.executable, "-c", script], subprocess.PIPE
        monkeypatch.setattr(compiler, "_start_process", lambda: subprocess.Popen(command, stdin=pipe, stdout=pipe))
    (module, name), reports = chain(HOST), []
    linked = link(compiler.compile_module(module, [name], lambda *report: reports.append(report)))
    code = Code(linked.code, linked.imports, {})
    function = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(code.address + linked.symbols[name])
    assert function(0.5) == pytest.approx(np.sin(0.5) + 46)
    assert linked.imports == ["sin"] and reports[-1][1] == reports[-1][2] > 6


def test_another_process_compiles_while_the_module_is_written(small_batches, monkeypatch):
    monkeypatch.setattr(compiler, "_EARLY_LINES", 0)
    module = Module(HOST)
    with compiler.Compilation(module) as compilation:
        f = Function(module)
        f.leave(f.parameter() + 1)
        name = f.finish("next")
        Function(module).finish("unused")
        with compilation._progressed:
            assert compilation._progressed.wait_for(lambda: compilation._objects, 60)
        expected = llvm.compile_object(*elf_request(compiler.text_of(module, [name]), HOST))
        assert compilation.finish([name]) == [expected]


def test_arm_calls_reach_their_function_or_its_stub(small_batches):
    module, name = chain(GENERIC["neon"], length=1)
    linked = link(compiler.compile_module(module, [name]))

    def first_call(at):
        while (word := struct.unpack_from("<i", linked.code, at)[0]) >> 26 & 0x3F != 0x25:
            at += 4
        return at + 4 * ((word & 0x1FFFFFF) - (word & 0x2000000))

    first = first_call(linked.symbols[name])
    assert first == next(at for other, at in linked.symbols.items() if other.startswith("first"))
    stub = first_call(first)
    assert stub + 4 * (struct.unpack_from("<I", linked.code, stub)[0] >> 5 & 0x7FFFF) == len(linked.code) - 8


def test_a_function_that_the_system_lacks_is_named():
    with pytest.raises(DeviceError, match="no_such_function"):
        Code(bytes(16), ["no_such_function"], {})
