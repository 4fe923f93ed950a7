"""Generated code on other operating systems than this one. `scripts/wine.sh` runs Windows's for real."""

import ctypes
import errno
import mmap
import os
import re
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from sporeling import DeviceError, InputError
from sporeling.backends.cpu import CpuBackend
from sporeling.backends.cpu.driver import write_driver
from sporeling.backends.cpu.ir import Function, Module
from sporeling.backends.cpu.target import target_for
from sporeling.backends.cpu.toolchain import compiler, llvm
from sporeling.backends.cpu.toolchain.link import elf_request, link
from sporeling.graph.dims import symbol
from sporeling.graph.types import INT64
from sporeling.runtime import cores, host, macos, native_code
from sporeling.runtime.context import Context
from tests.control.graphs import build, floats
from tests.cpu.harness import HOST
from tests.cpu.test_native_threads import X, in_a_child

GRAPH = build(lambda b, x: [b.map("sub", x, b.reduce("max", x, [1]))], floats(symbol(), 200))
EXPECTED = X - X.max(1, keepdims=True)

ANYWHERE = {"memcpy", "memset"}
POSIX = {"posix_memalign", "free", "clock_gettime", "sched_yield", "pthread_create"}
PTHREADS = {f"pthread_mutex_{verb}" for verb in ("init", "lock", "unlock")}
PTHREADS |= {f"pthread_cond_{verb}" for verb in ("init", "wait", "signal")}
WINDOWS = {"_aligned_malloc", "_aligned_free", "QueryPerformanceCounter", "QueryPerformanceFrequency", "CloseHandle"}
WINDOWS |= {"CreateThread", "SwitchToThread", "SetThreadAffinityMask"}
WINDOWS |= {"CreateSemaphoreW", "WaitForSingleObject", "ReleaseSemaphore"}

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Linux stands in for macOS")
on_windows = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")


@pytest.mark.parametrize(
    ("triple", "calls"),
    [
        ("aarch64-linux-android", POSIX | {"madvise", "sem_init", "sem_wait", "sem_post"}),
        ("arm64-apple-macos", POSIX | PTHREADS),
        ("x86_64-pc-windows-msvc", WINDOWS),
        ("aarch64-pc-windows-msvc", WINDOWS),
        ("aarch64-none-elf", set()),
    ],
)
def test_code_calls_only_what_its_system_has(triple, calls):
    module = Module(target_for(triple))
    objects = compiler.compile_module(module, write_driver(GRAPH, module).entries.values())
    assert set(link(objects).imports) - ANYWHERE == calls


def greedy(target):
    """A function with a frame of several pages, and more live integers than there are registers."""
    f = Function(module := Module(target))
    x, frame = f.parameter(), f.stack(8192, INT64).opaque()
    for place in range(40):
        frame.store(x + place, 200 * place)
    f.keep_order()
    words = [frame.load(200 * place) for place in range(40)]
    f.keep_order()
    f.leave(sum(words[1:], words[0]))
    return module, f.finish("greedy")


@pytest.mark.parametrize(
    ("triple", "pattern", "is_there"),
    [
        ("aarch64-linux-gnu", r"\bx18\b", True),
        ("arm64-apple-macos", r"\b[wx]18\b", False),
        ("aarch64-pc-windows-msvc", r"\b[wx]18\b", False),
        ("aarch64-pc-windows-msvc", r"(str|ldr)\s+xzr, \[sp\]", True),
        ("x86_64-pc-windows-msvc", "__chkstk", True),
    ],
)
def test_code_in_elf_keeps_to_the_conventions_of_its_system(triple, pattern, is_there):
    module, name = greedy(target := target_for(triple))
    machine, ready = llvm.optimised(*elf_request(compiler.text_of(module, [name]), target))
    assert bool(re.search(pattern, machine.emit_assembly(ready))) == is_there


def load_greedy():
    module, name = greedy(HOST)
    linked = link(compiler.compile_module(module, [name]))

    def call(x):
        code = native_code.Code(linked.code, linked.imports, {})
        return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(code.address + linked.symbols[name])(x)

    return call


def test_a_large_frame_works_on_this_system():
    assert load_greedy()(1) == sum(range(1, 41))


@on_linux
def test_the_pool_of_macos_works_sleeps_and_wakes():
    def all_asleep():
        others = [task for task in Path("/proc/self/task").iterdir() if int(task.name) != os.getpid()]
        return [(task / "stat").read_text().rpartition(") ")[2][0] for task in others] == ["S"] * 2

    def wakings():
        statuses = [(task / "status").read_text() for task in Path("/proc/self/task").iterdir()]
        return [int(re.search(r"\nvoluntary_ctxt_switches:\s+(\d+)", status)[1]) for status in statuses][1:]

    def test():
        native_code._pools.clear()
        context, counts = Context(3), [[0, 0]]
        for _ in range(3):
            results, timings = program.profile([X], context)
            assert np.array_equal(results[0], EXPECTED) and all(0 < timing.seconds < 60 for timing in timings)
            while not (all_asleep() and all(now > then for now, then in zip(wakings(), counts[-1]))):
                time.sleep(0.01)
            counts.append(wakings())
        return True

    # Linux's C library has the same calls, and none of its types is larger.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native_code, "_pools", {})
        program = CpuBackend(replace(HOST, triple=f"{HOST.architecture}-apple-macosx11.0")).compile(GRAPH)
        assert in_a_child(test)


@pytest.fixture
def pretend_macos(monkeypatch):
    """Gives the list of the calls into its C library."""
    calls, facts = [], {b"machdep.cpu.brand_string": b"Apple M2\0", b"hw.perflevel0.logicalcpu": b"\6\0\0\0"}

    def sysctlbyname(name, value, size, *_):
        value.raw, size[0] = facts.get(name, b""), len(facts.get(name, b""))
        return 0 if name in facts else -1

    def invalidate(start, size):
        calls.append("invalidate")
        if not HOST.is_x86:
            first = ctypes.cast(start, ctypes.c_void_p).value
            clear = ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_size_t)(native_code.find_function("__clear_cache"))
            clear(first, first + size.value)

    def pretend():
        library = SimpleNamespace(
            sysctlbyname=sysctlbyname, pthread_jit_write_protect_np=calls.append, sys_icache_invalidate=invalidate
        )
        monkeypatch.setattr(macos, "library", lambda: library)
        monkeypatch.setattr(sys, "platform", "darwin")
        monkeypatch.delattr(os, "sched_setaffinity")
        return calls

    return pretend


@on_linux
@pytest.mark.parametrize(("is_entitled", "expected"), [(True, [0, 1, "invalidate"]), (False, ["invalidate"])])
def test_macos_maps_code_in_either_way(pretend_macos, monkeypatch, is_entitled, expected):
    def mapping(file, size, flags, *rest, real=mmap.mmap):
        if flags & 0x800 and not is_entitled:
            raise OSError(errno.EINVAL, "MAP_JIT")
        return real(file, size, flags & ~0x800, *rest)

    call, calls = load_greedy(), pretend_macos()
    monkeypatch.setattr(mmap, "mmap", mapping)
    assert call(1) == sum(range(1, 41)) and calls == expected


@on_linux
def test_macos_names_its_processor_and_counts_its_cores(pretend_macos):
    pretend_macos()
    assert host.cpu_identity().startswith("darwin Apple M2 ")
    assert cores.choose("big") == cores.choose("middle") == ((), 6)
    assert cores.choose("big").call(max, 1, 2) == 2
    with pytest.raises(InputError, match="this system cannot bind threads to the cores 0-1"):
        cores.choose([0, 1])


@on_linux
def test_a_system_that_forbids_new_code_is_named(monkeypatch):
    def refuse(*_):
        ctypes.set_errno(errno.EACCES)
        return -1

    monkeypatch.setattr(native_code, "_process", SimpleNamespace(mprotect=refuse))
    with pytest.raises(DeviceError, match=r"cannot make memory executable \(Permission denied\)"):
        native_code.Code(bytes(16), [], {})


@on_windows
def test_windows_binds_the_threads_of_a_pool_and_frees_the_caller():
    import psutil

    from sporeling.runtime import windows

    def mask_of(thread):
        system, mask = ctypes.CDLL("kernel32"), (ctypes.c_uint64 * 2)()
        handle = ctypes.c_void_p(system.OpenThread(0x800, 0, thread))
        assert system.GetThreadGroupAffinity(handle, mask) and system.CloseHandle(handle)
        return mask[0]

    program, allowed = CpuBackend().compile(GRAPH), host.allowed_cores()
    before = {thread.id for thread in psutil.Process().threads()}
    assert np.array_equal(program.run([X], Context(3, None, cores.choose([max(allowed)])))[0], EXPECTED)
    started = {thread.id for thread in psutil.Process().threads()} - before
    assert [mask_of(thread) for thread in started] == [1 << max(allowed)] * 2
    assert windows.move_thread(allowed) == allowed <= set(windows.core_speeds())
    assert set(cores.choose("big").numbers) <= allowed
