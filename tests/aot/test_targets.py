"""Objects for each system: their format, what they ask of it, and how they join other code."""

import platform
import re
import struct
import subprocess

import numpy as np
import pytest

import sporeling
from benchmarks.programs import DemoFailed
from tests.aot.harness import STRICT, assert_close, demo, needs, output_of
from tests.aot.test_models import DIGITS
from tests.session.models import AFFINE, model

VARIED = model("""
    g (float[n, 40] x, float[40, 40] w, int64 turns) => (float[n, 40] y, int64[2, k] places) <bool go = {1}> {
        y = Loop(turns, go, x) <body = body (int64 i, bool on, float[n, 40] old) => (bool on_, float[n, 40] new) {
            on_ = Identity(on)  p = MatMul(old, w)  new = Softmax(p)
        }>
        places = NonZero(x)
    }
""")
MEMORY = "memcpy memmove memset _*bzero"
POSIX = f"{MEMORY} clock_gettime sched_yield sysconf pthread_.* sem_.*"
LINUX, MACOS = f"{POSIX} getauxval", f"{POSIX} sysctlbyname dispatch_semaphore_.*"
WINDOWS = (
    f"{MEMORY} _*chkstk(_ms)? _fltused CreateThread CloseHandle CreateSemaphoreW WaitForSingleObject ReleaseSemaphore "
    "SwitchToThread QueryPerformance.* GetActiveProcessorCount SetThreadAffinityMask IsProcessorFeaturePresent"
)
EABI = "__aeabi_(u?[il]divmod|u?idiv|mem.*|unwind_cpp_pr0)"
X86_ELF, ARM64_ELF, ARM_ELF = (("elf", machine) for machine in (62, 183, 40))
TARGETS = [
    ("x86_64-linux-gnu", "x86-64-v4", X86_ELF, POSIX),
    ("x86_64-linux-android", None, X86_ELF, POSIX),
    ("x86_64-apple-macos", "x86-64-v3", ("mach-o", 0x01000007), MACOS),
    ("x86_64-pc-windows-msvc", "x86-64-v3", ("coff", 0x8664), WINDOWS),
    ("x86_64-w64-mingw32", None, ("coff", 0x8664), WINDOWS),
    ("aarch64-linux-android", "cortex-a55", ARM64_ELF, LINUX),
    ("arm64-apple-macos", "apple-m1", ("mach-o", 0x0100000C), MACOS),
    ("aarch64-pc-windows-msvc", "cortex-a76", ("coff", 0xAA64), WINDOWS),
    ("armv7a-linux-androideabi", None, ARM_ELF, f"{LINUX} {EABI}"),
    ("aarch64-none-elf", "cortex-a76", ARM64_ELF, MEMORY),
    ("arm-none-eabihf", "cortex-a7", ARM_ELF, f"{MEMORY} {EABI}"),
]


def kind_of(path):
    start = path.read_bytes()[:20]
    if start[:4] == b"\x7fELF":
        assert struct.unpack_from("<H", start, 16) == (1,)  # relocatable
        return "elf", struct.unpack_from("<H", start, 18)[0]
    if start[:4] == b"\xcf\xfa\xed\xfe":
        return "mach-o", struct.unpack_from("<I", start, 4)[0]
    return "coff", struct.unpack_from("<H", start)[0]


def symbols(path, option):
    needs("llvm-nm")
    names = [line.split()[-1] for line in output_of("llvm-nm", "--extern-only", option, path).splitlines()]
    return {name[1:] if kind_of(path)[0] == "mach-o" else name for name in names}


def strangers(path, allowed):
    return {name for name in symbols(path, "--undefined-only") if not re.fullmatch(allowed.replace(" ", "|"), name)}


@pytest.mark.parametrize(("target", "cpu", "kind", "allowed"), TARGETS, ids=[row[0] for row in TARGETS])
def test_format_and_symbols(target, cpu, kind, allowed, tmp_path):
    sporeling.compile(VARIED, tmp_path, target=target, cpu=cpu, prefix="net")
    path = tmp_path / "model.o"
    assert kind_of(path) == kind
    assert strangers(path, allowed) == set()
    own = {
        name for name in symbols(path, "--defined-only") if not re.match(r"__(real|[xyz]mm)@", name)
    }  # COFF's numbers
    assert own == {"net_input", "net_output", "net_measure", "net_run"}


BARE = """
#include "model.h"
static char workspace[MODEL_WORKSPACE_BYTES];
static float x[6] = {1, 0, 0, 0, 0, 1}, y[4];
static sporeling_context context = {{workspace, sizeof workspace}};
static sporeling_tensor input = {x, sizeof x}, output = {y, sizeof y};
void *memset(void *to, int byte, size_t n) { while (n--) ((volatile char *)to)[n] = byte; return to; }
void *memcpy(void *to, void *from, size_t n) { while (n--) ((volatile char *)to)[n] = ((char *)from)[n]; return to; }
void _start(void) {
    register long status __asm__("x0") = model_run(&context, &input, &output) ? 1 : (long)(y[0] + y[3]);
    __asm__ volatile("mov x8, 93; svc 0" : : "r"(status));
}
"""


def test_a_single_threaded_model_runs_without_any_library(tmp_path):
    needs("aarch64-linux-gnu-gcc", "qemu-aarch64")
    options = {"shapes": {"x": (2, 3)}, "single_threaded": True}
    sporeling.compile(AFFINE, tmp_path, target="aarch64-linux-gnu", cpu="cortex-a76", **options)
    (tmp_path / "bare.c").write_text(BARE)
    output_of("aarch64-linux-gnu-gcc", "-static", "-nostdlib", "-ffreestanding", "bare.c", "model.o", cwd=tmp_path)
    assert subprocess.run(["qemu-aarch64", tmp_path / "a.out"]).returncode == 11 + 26
    assert subprocess.run(["qemu-aarch64", "-cpu", "cortex-a53", tmp_path / "a.out"]).returncode == 1
    sporeling.compile(VARIED, tmp_path, target="x86_64-linux-gnu", single_threaded=True)
    assert strangers(tmp_path / "model.o", MEMORY) == set()


@pytest.mark.parametrize(
    ("toolchain", "cpu", "emulator", "lacks"),
    [
        ("aarch64", "cortex-a76", "qemu-aarch64 -cpu cortex-a53", "dotprod"),
        ("aarch64", "neoverse-v1", "qemu-aarch64 -cpu neoverse-n1", "bf16"),
        ("arm", "cortex-a7", "qemu-arm -cpu cortex-a8", "fp16"),
        ("host", "x86-64-v3", "qemu-x86_64 -cpu Nehalem", "avx"),
        ("host", "x86-64-v4", "qemu-x86_64 -cpu max", "avx512f"),
    ],
)
def test_a_processor_without_the_instructions_gets_an_error(toolchain, cpu, emulator, lacks, tmp_path):
    if toolchain == "host" and platform.machine() != "x86_64":
        pytest.skip("needs a compiler for x86-64")
    needs(emulator.split()[0])
    program = demo(AFFINE, tmp_path, toolchain, cpu=cpu)
    program.command = [*emulator.split(), "./demo"]
    with pytest.raises(DemoFailed, match=f"(?s)status 1: .*this processor lacks {lacks},"):
        program.run([np.zeros(3, np.float32)])


BOTH = """
#include <cstdio>
#include <vector>
#include "first/model.h"
#include "second/model.h"

int main() {
    float x[3] = {0, 1, 0}, y[2], z[2];
    sporeling_context context = {};
    sporeling_tensor in = {x, sizeof x, 0, 2, {1, 3}}, middle = {}, out = {};
    middle.data = y, middle.capacity = sizeof y, out.data = z, out.capacity = sizeof z;
    std::vector<char> workspace(100000);
    context.workspace.data = &workspace[1], context.workspace.capacity = workspace.size() - 1, context.threads = 2;
    if (first_run(&context, &in, &middle) || Second_run(&context, &middle, &out)) return std::puts(context.message);
    std::printf("%s %g %g %d", Second_output(0)->name, z[0], z[1], FIRST_INPUTS + SECOND_OUTPUTS);
}
"""
PROJECT = """
cmake_minimum_required(VERSION 3.13)
project(both C CXX)
add_subdirectory(first)
add_subdirectory(second)
add_executable(both both.cpp)
target_compile_options(both PRIVATE -Wall -Wextra -Werror -pedantic)
target_link_libraries(both PRIVATE sporeling_first sporeling_Second)
"""


def test_two_models_link_into_one_cpp_program_through_cmake(tmp_path):
    needs("cmake", "make", "g++")
    sporeling.compile(AFFINE, tmp_path / "first", prefix="first")
    sporeling.compile(
        model("g (float[1, 2] y) => (float[1, 2] z) { z = Neg(y) }"), tmp_path / "second", prefix="Second"
    )
    (tmp_path / "both.cpp").write_text(BOTH)
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    output_of("cmake", "-B", "build", cwd=tmp_path)
    output_of("cmake", "--build", "build", cwd=tmp_path)
    assert output_of(tmp_path / "build/both") == "z -13 -24 2"


def test_cmake_builds_the_demo_with_its_weights(tmp_path):
    needs("cmake", "make")
    program = demo(AFFINE, tmp_path, flags=("-std=c99", "-O2", *STRICT), separate_weights=True)
    output_of("cmake", "-B", "build", cwd=tmp_path)
    output_of("cmake", "--build", "build", cwd=tmp_path)
    (tmp_path / "model.weights").unlink()
    program.command = ["build/demo"]
    assert_close(program.run([np.float32([0, 1, 0])]), [np.float32([[13, 24]])])


def test_the_example_of_the_manual_runs(tmp_path):
    needs("gcc")
    (example,) = re.findall(r"```c\n(.*?)```", (DIGITS.parents[3] / "docs/compile.md").read_text(), re.DOTALL)
    (tmp_path / "example.c").write_text(example)
    sporeling.compile(DIGITS, tmp_path)
    output_of("gcc", "-std=c99", *STRICT, "example.c", "model.o", "-lm", "-lpthread", cwd=tmp_path)
    output_of(tmp_path / "a.out")
