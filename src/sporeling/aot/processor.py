"""Tests whether the processor has the instructions that the code was written for."""

from __future__ import annotations

from functools import partial

from sporeling.aot.interface import OK, WRONG_CPU, Context
from sporeling.aot.messages import fail_if
from sporeling.backends.cpu.ir import Function, Pointer, Val, linkage, system
from sporeling.backends.cpu.ir.system import BYTE, Subroutine, size_type
from sporeling.backends.cpu.target.detection import ARM_EXTENSIONS
from sporeling.graph.types import INT32, INT64

_EAX, _EBX, _ECX, _EDX = range(4)
_CPUID = {  # leaf, subleaf, register and bit
    **{name: (1, 0, _ECX, bit) for name, bit in {"sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20}.items()},
    **{name: (1, 0, _ECX, bit) for name, bit in {"movbe": 22, "popcnt": 23, "avx": 28, "f16c": 29}.items()},
    **{name: (7, 0, _EBX, bit) for name, bit in {"bmi": 3, "avx2": 5, "bmi2": 8}.items()},
    **{f"avx512{name}": (7, 0, _EBX, bit) for name, bit in {"f": 16, "dq": 17, "cd": 28, "bw": 30, "vl": 31}.items()},
    "avx512vnni": (7, 0, _ECX, 11),
    "avx512fp16": (7, 0, _EDX, 23),
    "avxvnni": (7, 1, _EAX, 4),
    "avx512bf16": (7, 1, _EAX, 5),
    "lzcnt": (0x80000001, 0, _ECX, 5),
}
_OSXSAVE = 1 << 27
_SAVED_REGISTERS = {"avx": 0x06, "avx512f": 0xE6}
_HWCAP, _HWCAP2 = 16, 26
_CAPABILITIES = {  # the entry of Linux's auxiliary vector, and the bit
    "fullfp16": (_HWCAP, 10),
    "dotprod": (_HWCAP, 20),
    "i8mm": (_HWCAP2, 13),
    "bf16": (_HWCAP2, 14),
    "neon": (_HWCAP, 12),
    "fp16": (_HWCAP, 16),  # VFPv4, which is all that Linux tells of it
    "hwdiv-arm": (_HWCAP, 17),
}
_REGISTERS = {  # the register, where its field of four bits begins, and the least value
    "fullfp16": ("id_aa64pfr0_el1", 20, 1),
    "dotprod": ("id_aa64isar0_el1", 44, 1),
    "i8mm": ("id_aa64isar1_el1", 52, 1),
    "bf16": ("id_aa64isar1_el1", 44, 1),
    "neon": ("mvfr1", 16, 1),
    "fp16": ("mvfr1", 20, 1),
    "hwdiv-arm": ("cp15:0:c0:c2:0", 24, 2),  # ID_ISAR0
}
_ONLY_SIGNED = 8  # a field from here on is negative, and means that the unit is absent


@Subroutine
def check(f: Function, context: Pointer) -> Val:
    """Gives a status. Asking can take as long as a small model's run, so a good answer is remembered."""
    if f.target.needs:
        has_passed = system.zeroed_words(f, "cpu_fits", 1).of(INT32)
        with f.when(linkage.load_shared(has_passed).eq(0)):
            for feature in f.target.needs:
                complaint = f"this processor lacks {feature}, which the model was compiled for"
                fail_if(~_has(f, feature), Context(context), WRONG_CPU, complaint)
            linkage.store_shared(has_passed, f.constant(1, INT32))
    return f.index(OK)


def _has(f: Function, feature: str) -> Val:
    target = f.target
    if target.is_x86:
        return _by_cpuid(f, feature)
    if target.system == "macos":
        return _by_sysctl(f, f"hw.optional.arm.{ARM_EXTENSIONS[feature][1]}")
    if target.system == "windows":
        is_present = partial(f.call_for, f.constant(0, INT32), "IsProcessorFeaturePresent")
        # Windows 10 has no number for half precision, which every core with dot products has.
        return is_present(f.constant(ARM_EXTENSIONS["dotprod" if feature == "fullfp16" else feature][2], INT32)).ne(0)
    # Linux answers for AArch64's registers since 4.11, which is too recent to count on where the C library is at hand.
    if target.system == "none" or (target.system, target.pointer_bytes, f.module.has_system) == ("linux", 8, False):
        register, start, least = _REGISTERS[feature]
        field = (linkage.system_register(f, register) >> start) & 15
        return (field >= least) & (field < _ONLY_SIGNED)
    entry, bit = _CAPABILITIES[feature]
    return (f.call_for(f.constant(0, size_type(f)), "getauxval", f.constant(entry, size_type(f))) & (1 << bit)).ne(0)


def _by_cpuid(f: Function, feature: str) -> Val:
    leaf, subleaf, register, bit = _CPUID[feature]
    found = f.variable((linkage.cpuid(f, leaf, subleaf).load(register) & (1 << bit)).ne(0))
    if leaf == 7:  # an older processor answers with another leaf
        found.value &= (linkage.cpuid(f, 0).load(_EAX) >= leaf) & (linkage.cpuid(f, leaf).load(_EAX) >= subleaf)
    if feature in _SAVED_REGISTERS and f.target.system != "macos":  # which saves them from their first use on
        found.value &= (linkage.cpuid(f, 1).load(_ECX) & _OSXSAVE).ne(0)
        with f.when(found.value):
            found.value = (linkage.saved_registers(f) & _SAVED_REGISTERS[feature]).eq(_SAVED_REGISTERS[feature])
    return found.value


def _by_sysctl(f: Function, name: str) -> Val:
    value, size = f.stack(1, INT64), f.stack(1, INT64)
    system.put(value, 0, 0)
    system.put(size, 0, 8)
    nothing = f.as_pointer(f.index(0), BYTE)
    f.call_for(f.constant(0, INT32), "sysctlbyname", linkage.text(f, name), value, size, nothing, 0)
    return value.load().ne(0)
