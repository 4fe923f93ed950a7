"""Runs a graph as generated code with guards around every buffer, and compares it with NumPy.

from tests.cpu.harness import TARGETS, check

@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.isa)
def test_something(target):
    check(graph, x, y, target=target)

With EMULATE set to a name in `MACHINES`, that emulated machine takes the place of all targets.
"""

import ctypes
import os
from dataclasses import replace
from unittest.mock import patch

import numpy as np

from sporeling.backends.cpu import CpuBackend, backend
from sporeling.backends.cpu.target import GENERIC, Target, host_target, runnable_isas
from sporeling.ops.interpret import interpret
from sporeling.runtime import native_layout as layout
from sporeling.runtime.context import Context
from sporeling.runtime.native import NativeProgram
from tests.cpu.emulation.machines import MACHINES, EmulatedTarget
from tests.cpu.emulation.memory import shared_bytes
from tests.cpu.emulation.program import EmulatedProgram

HOST = host_target()
_RUNNABLE = [host_target(isa) for isa in reversed(runnable_isas())]
FOREIGN = [target for isa, target in GENERIC.items() if isa not in runnable_isas()]
# The lanes and registers of the other machines, in the instructions of this one, without its extensions.
_SHAPES = [replace(target, triple=HOST.triple, cpu=HOST.cpu, features=_RUNNABLE[0].features) for target in FOREIGN]
DEFAULT, TARGETS = HOST, _RUNNABLE + _SHAPES
if name := os.environ.get("EMULATE"):
    DEFAULT = MACHINES[name]
    TARGETS, FOREIGN = [DEFAULT], []

_GUARD = 512
_POISON = 0xFF  # NaN in every floating-point type
_HEADER = 8 * layout.HEADER_WORDS
_SPARE_HEADER = 24  # only a tensor of rank 8 or more writes its last bytes


def check(graph, *arrays, target: Target = DEFAULT, threads=2, rtol=1e-5, atol=1e-5, native=True):
    """Gives the results. With `native`, no step may be left to NumPy."""
    return Guarded(graph, target, native=native).check(*arrays, threads=threads, rtol=rtol, atol=atol)


def check_compiles(graph, targets=FOREIGN):
    """For the machines whose code cannot run here."""
    for target in targets:
        image, _ = _built(graph, target)
        assert image.code


def _built(graph, target, **options):
    with patch.object(backend, "link", target.emulator.link if isinstance(target, EmulatedTarget) else backend.link):
        return CpuBackend(target).build(graph, **options)


def assert_same(given, expected, rtol=0, atol=0):
    if expected is None or isinstance(expected, list):
        assert type(given) is type(expected) and len(given or ()) == len(expected or ())
        for a, b in zip(given or (), expected or ()):
            assert_same(a, b, rtol, atol)
    elif expected.dtype.kind == "f":
        np.testing.assert_allclose(given, expected, rtol=rtol, atol=atol, strict=True)
    else:
        np.testing.assert_array_equal(given, expected, strict=True)
        assert given.dtype != bool or given.tobytes() == (given.view(np.uint8) != 0).tobytes()


class Guarded:
    """Compiles once; `check` and `run` may then be called with many shapes."""

    def __init__(self, graph, target: Target = DEFAULT, *, native=True):
        self.graph = graph
        self._blocks, self._damage = {}, []
        built = _built(graph, target, isolated=True)
        if isinstance(target, EmulatedTarget):
            hooks = {"posix_memalign": self._allocate, "free": self._free, "madvise": lambda *_: 0}
            self.program, self._new_bytes = EmulatedProgram(target, *built, hooks), shared_bytes
        else:
            word = ctypes.c_int64
            self._hooks = {
                "posix_memalign": ctypes.CFUNCTYPE(ctypes.c_int, word, word, word)(self._allocate),
                "free": ctypes.CFUNCTYPE(None, word)(self._free),
                "madvise": ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0),
                "_aligned_malloc": ctypes.CFUNCTYPE(word, word, word)(self._allocate_on_windows),
                "_aligned_free": ctypes.CFUNCTYPE(None, word)(self._free),
            }
            addresses = {name: ctypes.cast(hook, ctypes.c_void_p).value for name, hook in self._hooks.items()}
            self.program, self._new_bytes = NativeProgram(*built, addresses), lambda size: np.empty(size, np.uint8)
        left_over = [step.reason for step in self.program.steps if step.device != "cpu"]
        assert not (native and left_over), left_over

    def check(self, *arrays, threads=2, rtol=1e-5, atol=1e-5):
        results = self.run(*arrays, threads=threads)
        assert_same(results, interpret(self.graph, [_as_argument(array) for array in arrays]), rtol, atol)
        return results

    def run(self, *arrays, threads=2):
        context, boundary = Context(threads), []
        state = self.program._state_in(context)
        state.words[layout.EXACT] = 1
        enter = self.program._enter

        def guarded_enter(pointer, given):
            copies = [_Fenced(array.nbytes, self._new_bytes).holding(array.dtype, array.shape) for array in given]
            for (_, copy), array in zip(copies[: len(arrays)], given):
                copy[...] = array
            status = enter(pointer, tuple(copy for _, copy in copies))
            for (_, copy), array in zip(copies[: len(arrays)], given):
                assert copy.tobytes() == array.tobytes(), "an input was written to"
            for (_, copy), array in zip(copies[len(arrays) :], given[len(arrays) :]):
                array[...] = copy
            boundary.extend(fence for fence, _ in copies)
            return status

        self.program._enter = guarded_enter
        try:
            results = self.program.run([_as_argument(array) for array in arrays], context)
            workers = ctypes.cast(state.words[layout.WORKERS], ctypes.POINTER(ctypes.c_int64))
            scratch = sum(workers[layout.WORKER_WORDS * index + 2] != 0 for index in range(threads))
            assert len(self._blocks) == scratch, "a block was never released"
        finally:
            self.program._enter = enter
            state.clear()
            self._damage += [f"{fence.size} bytes at the boundary" for fence in boundary if not fence.is_intact()]
            damage, self._damage = self._damage, []
            assert not damage, f"written outside of: {damage}"
        return results

    def _allocate(self, start, alignment, size, *_):
        if size > 1 << 32:
            return 12
        fence = _Fenced(size, self._new_bytes)
        ctypes.c_int64.from_address(start).value = address = fence.inside.ctypes.data
        self._blocks[address] = fence
        return 0

    def _allocate_on_windows(self, size, alignment):
        start = ctypes.c_int64()
        self._allocate(ctypes.addressof(start), alignment, size)
        return start.value

    def _free(self, address, *_):
        fence = self._blocks.pop(address, None)
        if fence is None:
            return self._damage.append("a block that was freed twice")
        if not fence.is_intact() or (fence.inside[_HEADER - _SPARE_HEADER : _HEADER] != _POISON).any():
            self._damage.append(f"a buffer of {fence.size - _HEADER} bytes")
        fence.inside[:] = _POISON


class _Fenced:
    def __init__(self, size, new_bytes):
        self.size = size
        self._memory = new_bytes(size + 2 * _GUARD + 64)
        self._memory[:] = _POISON
        self._start = _GUARD + -self._memory.ctypes.data % 64
        self.inside = self._memory[self._start : self._start + size]

    def holding(self, dtype, shape):
        return self, np.ndarray(shape, dtype, self._memory, self._start)

    def is_intact(self):
        around = self._memory[: self._start], self._memory[self._start + self.size :]
        return all((side == _POISON).all() for side in around)


def _as_argument(value):
    if value is None or isinstance(value, list):
        return value and [_as_argument(item) for item in value]
    return np.asarray(value, order="C")
