"""Triples, the table of processors, and what the operating system says of this one."""

import ctypes
import struct
import sys
from types import SimpleNamespace

import pytest

from sporeling.backends.cpu.target import GENERIC, KIB, detection, host_target, target_for, triples
from sporeling.backends.cpu.target.processors import PROCESSORS
from sporeling.backends.cpu.toolchain import llvm
from sporeling.errors import InputError

MAGIC = {"elf": (b"\x7fELF",), "mach-o": (b"\xcf\xfa\xed\xfe",), "coff": (b"\x64\x86", b"\x64\xaa")}


@pytest.mark.parametrize(
    ("given", "triple", "system"),
    [
        ("aarch64-linux-gnu", "aarch64-unknown-linux-gnu", "linux"),
        ("aarch64-none-linux-gnu", "aarch64-unknown-linux-gnu", "linux"),
        ("aarch64-poky-linux", "aarch64-unknown-linux-gnu", "linux"),
        ("x86_64-alpine-linux-musl", "x86_64-unknown-linux-musl", "linux"),
        ("aarch64-linux-android24", "aarch64-unknown-linux-android24", "android"),
        ("x86_64-linux-android", "x86_64-unknown-linux-android", "android"),
        ("arm64-apple-macos", "aarch64-apple-macosx11.0", "macos"),
        ("arm64-apple-darwin23.1.0", "aarch64-apple-macosx11.0", "macos"),
        ("x86_64-apple-macosx10.15", "x86_64-apple-macosx10.15", "macos"),
        ("x86_64-pc-windows-msvc", "x86_64-pc-windows-msvc", "windows"),
        ("x86_64-w64-mingw32", "x86_64-pc-windows-gnu", "windows"),
        ("ARM64-windows", "aarch64-pc-windows-msvc", "windows"),
        ("aarch64-none-elf", "aarch64-unknown-none-elf", "none"),
        ("x86_64-unknown-none", "x86_64-unknown-none-elf", "none"),
        ("arm-linux-gnueabihf", "armv7a-unknown-linux-gnueabihf", "linux"),
        ("armv7-unknown-linux-musleabi", "armv7a-unknown-linux-musleabi", "linux"),
        ("armv7a-linux-androideabi21", "armv7a-unknown-linux-androideabi21", "android"),
        ("arm-none-eabihf", "armv7a-unknown-none-eabihf", "none"),
    ],
)
def test_a_triple_gives_objects_of_its_format(given, triple, system):
    target = target_for(given)
    assert (target.triple, target.system, target.pointer_bytes) == (triple, system, 4 if "armv7" in triple else 8)
    assert target_for(triple) == target
    code = llvm.compile_object("define void @f() { ret void }", target.triple, target.cpu, target.features)
    assert code.startswith(MAGIC[target.object_format])


@pytest.mark.parametrize(
    "triple",
    ["", 7, "aarch64", "i686-linux-gnu", "arm-linux", "armv6-linux-gnueabihf", "arm-apple-macos", "x86_64-linux-elf"],
)
def test_other_triples_are_refused(triple):
    with pytest.raises(InputError, match=r"unknown target .* such as x86_64-linux-gnu"):
        target_for(triple)


def test_llvm_knows_every_processor(capfd):
    systems = {"x86_64": "linux", "aarch64": "linux", "arm": "linux-gnueabihf"}
    targets = [target_for(f"{name}-{systems[name]}", cpu) for name, table in PROCESSORS.items() for cpu in table]
    for machine in {(target.triple, target.cpu, target.features) for target in targets}:
        assert llvm.compile_object("define void @f() { ret void }", *machine)
    assert not capfd.readouterr().err


def test_processors_and_their_overrides():
    a76 = target_for("aarch64-linux-gnu", "Cortex-A76")
    assert (a76.needs, a76.l2_bytes) == (("dotprod", "fullfp16"), 256 * KIB)
    changed = target_for("aarch64-linux-gnu", "cortex-a76", features="-fullfp16,+i8mm", l2_bytes=512 * KIB)
    assert (changed.needs, changed.l2_bytes) == (("dotprod", "i8mm"), 512 * KIB)
    assert target_for("aarch64-linux-gnu", "neoverse-v2", features=["-dotprod"]).needs == ("bf16", "fullfp16")
    assert target_for("x86_64-linux-gnu", "znver4", features="-avx512", l2_bytes=512 * KIB) == GENERIC["avx2"]
    assert target_for("x86_64-linux-gnu", features="avx512vnni").isa == "avx512"
    assert target_for("arm-linux-gnueabihf", "cortex-a72").needs == ("neon", "fp16", "hwdiv-arm")


def test_defaults_are_what_every_machine_of_the_triple_has():
    assert target_for("x86_64-linux-gnu").needs == target_for("aarch64-linux-android").needs == ()
    assert target_for("arm64-apple-macos").needs == ("dotprod", "fullfp16")
    assert target_for() == target_for(cpu="native") == host_target()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cpu": "cortex-a67"}, "unknown CPU 'cortex-a67' .did you mean .* cortex-a76"),
        ({"cpu": "skylake"}, "'skylake' is for x86_64 targets, not for aarch64"),
        ({"cpu": "cortex-a7"}, "'cortex-a7' is for arm targets"),
        ({"features": "+avx2"}, "unknown feature '.avx2'; those for aarch64 are dotprod"),
        ({"l2_bytes": 512}, "L2 cache is 512, expected"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(InputError, match=message):
        target_for("aarch64-linux-gnu", **options)


def test_linux_tells_what_every_core_has(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    assert (detection.arm_extensions(str(tmp_path)), detection.l2_bytes(str(tmp_path))) == ((), None)
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/cpuinfo").write_text("Features\t: fp asimdhp asimddp i8mm\n\nFeatures\t: fp asimdhp asimddp\n")
    (cache := tmp_path / "sys/devices/system/cpu/cpu0/cache/index2").mkdir(parents=True)
    for name, text in {"level": "2", "type": "Unified", "size": "512K"}.items():
        (cache / name).write_text(text + "\n")
    assert detection.arm_extensions(str(tmp_path)) == ("dotprod", "fullfp16")
    assert detection.l2_bytes(str(tmp_path)) == 512 * KIB


def test_macos_tells_through_sysctl(monkeypatch):
    answers = {b"hw.optional.arm.FEAT_DotProd": 1, b"hw.optional.arm.FEAT_FP16": 1, b"hw.optional.arm.FEAT_I8MM": 0}
    answers |= {b"hw.perflevel0.l2cachesize": 12 << 20, b"hw.perflevel0.cpusperl2": 4}

    def sysctlbyname(name, value, *_):
        value[0] = answers.get(name, 99)
        return 0 if name in answers else -1

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(triples.platform, "machine", lambda: "arm64")
    monkeypatch.setattr(detection, "_libc", lambda: SimpleNamespace(sysctlbyname=sysctlbyname))
    assert (detection.arm_extensions(), detection.l2_bytes()) == (("dotprod", "fullfp16"), 3 << 20)
    assert triples.host_triple() == "aarch64-apple-macosx11.0"


def test_windows_tells_through_kernel32(monkeypatch):
    caches = [(1, 32 * KIB, 2), (2, 64 * KIB, 1), (2, 1280 * KIB, 0), (3, 24 << 20, 0)]
    data = struct.pack("<QI4x16x", 3, 0)
    data += b"".join(struct.pack("<QI4xBBHII4x", 3, 2, level, 8, 64, size, kind) for level, size, kind in caches)

    def describe(records, size):
        ctypes.memmove(records, data, len(data))
        size[0] = len(data)
        return 1

    kernel32 = SimpleNamespace(GetLogicalProcessorInformation=describe, IsProcessorFeaturePresent=lambda n: n == 43)
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(triples.platform, "machine", lambda: "AMD64")
    monkeypatch.setattr(detection, "_kernel32", lambda: kernel32)
    assert (detection.arm_extensions(), detection.l2_bytes()) == (("dotprod",), 1280 * KIB)
    assert triples.host_triple() == "x86_64-pc-windows-msvc"
