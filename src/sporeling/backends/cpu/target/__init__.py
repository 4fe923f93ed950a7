"""The machine that code is written for."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache

from sporeling.backends.cpu.target import detection
from sporeling.backends.cpu.target.triples import (
    Architecture,
    System,
    architecture_of,
    host_triple,
    normalised,
    system_of,
)
from sporeling.errors import DeviceError, InputError

KIB = 1024
CACHE_LINE = 64  # bytes


@dataclass(frozen=True)
class Target:
    """Generators read the shape of the machine; only the compiler reads `triple`, `cpu` and `features`."""

    isa: str
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    l2_bytes: int = 512 * KIB
    extensions: frozenset[str] = frozenset()
    is_half_rate: bool = False  # one multiply-add of whole vectors in a cycle, in place of two
    has_slow_bf16_dots: bool = False  # they multiply fewer numbers in a cycle than float32 does

    def extended(self, *names: str) -> Target:
        """With some of the `EXTENSIONS` of its instruction set."""
        features = ",".join(filter(None, (self.features, *(f"+{name}" for name in names))))
        return replace(self, features=features, extensions=self.extensions.union(names))

    def enables(self, extension: str) -> bool:
        """Whether the compiler may use it. Tests give one machine the shape of another, and then it may not."""
        return f"+{extension}" in self.features.split(",")

    @property
    def lanes(self) -> int:
        """float32 numbers in a vector."""
        return self.vector_bytes // 4

    @property
    def architecture(self) -> Architecture:
        return architecture_of(self.triple)

    @property
    def system(self) -> System:
        return system_of(self.triple)

    @property
    def object_format(self) -> str:
        return {"macos": "mach-o", "windows": "coff"}.get(self.system, "elf")

    @property
    def pointer_bytes(self) -> int:
        return 4 if self.architecture == "arm" else 8

    @property
    def is_x86(self) -> bool:
        return self.architecture == "x86_64"

    @property
    def needs(self) -> tuple[str, ...]:
        """What a processor must have beyond its architecture, by LLVM's names."""
        base = ("neon",) if self.architecture == "arm" else _X86_NEEDS.get(self.cpu, ())
        return (*base, *sorted(self.extensions))

    @property
    def has_fma(self) -> bool:
        """32-bit NEON may have one, but only its unfused multiply-add can take a lane."""
        return self.isa not in ("sse2", "neon32")

    @property
    def converts_float16(self) -> bool:
        return self.isa not in ("sse2", "neon32") or self.enables("fp16")

    @property
    def computes_in_bfloat16(self) -> bool:
        return "bf16" in self.extensions or ("avx512bf16" in self.extensions and not self.has_slow_bf16_dots)

    @property
    def rounds_floats(self) -> bool:
        return self.isa not in ("sse2", "neon32")

    @property
    def is_avx2(self) -> bool:
        """In its instructions, and not only in its lanes and registers."""
        return self.isa == "avx2" and self.cpu in ("x86-64-v3", "x86-64-v4")

    @property
    def is_avx512(self) -> bool:
        return (self.isa, self.cpu) == ("avx512", "x86-64-v4")

    @property
    def is_avx(self) -> bool:
        return self.is_avx2 or self.is_avx512

    @property
    def multiplies_by_lane(self) -> bool:
        """Whether a multiply-add can take one lane of a register, so that scalars are best loaded as vectors."""
        return self.isa in ("neon", "neon32")


_X86, _ARM, _ARM32 = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu", "armv7a-unknown-linux-gnueabihf"

# LLVM is never told of a particular processor, so that code uses no instruction beyond `Target.needs`.
GENERIC = {
    "sse2": Target("sse2", _X86, "x86-64", "", 16, 16),
    "avx2": Target("avx2", _X86, "x86-64-v3", "", 32, 16),
    "avx512": Target("avx512", _X86, "x86-64-v4", "-prefer-256-bit", 64, 32, l2_bytes=1024 * KIB),
    "neon": Target("neon", _ARM, "generic", "+neon", 16, 32),
}
NEON32 = Target("neon32", _ARM32, "generic", "+neon", 16, 16)  # only ahead of time
EXTENSIONS = {
    "sse2": (),
    "avx2": ("avxvnni",),
    "avx512": ("avx512vnni", "avx512bf16", "avx512fp16"),
    "neon": ("dotprod", "i8mm", "bf16", "fullfp16"),
    "neon32": ("fp16", "hwdiv-arm"),
}
_V2 = ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe")
_X86_NEEDS = {
    "x86-64-v2": _V2,
    "x86-64-v3": _V3,
    "x86-64-v4": (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
}
_HALF_RATE_AVX512 = ("znver4", "icelake-client", "tigerlake", "rocketlake")
_SLOW_BF16_DOTS = ("sapphirerapids", "emeraldrapids", "graniterapids")
_LEAST_L2, _MOST_L2 = 32 * KIB, 2048 * KIB  # blocks of more gain nothing


def target_for(
    triple: str | None = None,
    cpu: str | None = None,
    *,
    features: str | Iterable[str] = (),
    l2_bytes: int | None = None,
) -> Target:
    """A processor of `processors.py` or "native", with changes such as "+dotprod,-i8mm".

    Without a triple, this machine's. Without a CPU, the least that the triple promises, or with neither, this one.
    """
    from sporeling.backends.cpu.target.processors import FEATURES, changed, processor_for

    is_native = cpu == "native" or (triple is None and cpu is None)
    triple = host_triple() if triple is None else normalised(triple)
    architecture = architecture_of(triple)
    if is_native:
        host = host_target()
        if host.architecture != architecture:
            raise InputError(f"the CPU 'native' is for {host.architecture} targets, not for {triple}")
        has, usual_l2 = FEATURES[architecture].keys() & {host.isa, *host.extensions}, host.l2_bytes
    else:
        processor = processor_for(triple, cpu)
        has, usual_l2 = set(processor.features), processor.l2_kib * KIB
    if l2_bytes is not None and not (isinstance(l2_bytes, int) and l2_bytes >= _LEAST_L2):
        raise InputError(f"the size of the L2 cache is {l2_bytes!r}, expected a number of bytes from {_LEAST_L2}")
    chosen = changed(has, features, architecture)
    if architecture == "x86_64":
        sse = replace(GENERIC["sse2"], cpu="x86-64-v2") if "sse4.2" in chosen else GENERIC["sse2"]
        base = next((GENERIC[isa] for isa in ("avx512", "avx2") if isa in chosen), sse)
    else:
        base = NEON32 if architecture == "arm" else GENERIC["neon"]
    target = base.extended(*(name for name in EXTENSIONS[base.isa] if name in chosen))
    if architecture == "aarch64" and not chosen:  # it may then run on a Cortex-A53, which has an erratum
        target = replace(target, features=f"{target.features},+fix-cortex-a53-835769")
    target = _at_rate_of(_host_name() if is_native else str(cpu).strip().lower(), target)
    return replace(target, triple=triple, l2_bytes=min(l2_bytes or usual_l2, _MOST_L2))


def _at_rate_of(processor: str, target: Target) -> Target:
    if target.isa != "avx512":
        return target
    return replace(target, is_half_rate=processor in _HALF_RATE_AVX512, has_slow_bf16_dots=processor in _SLOW_BF16_DOTS)


@cache
def _host_name() -> str:
    from llvmlite import binding

    return binding.get_host_cpu_name()


@cache
def runnable_isas() -> tuple[str, ...]:
    """The instruction sets that this CPU executes, the widest last."""
    from llvmlite import binding

    if architecture_of(host_triple()) == "aarch64":
        return ("neon",)
    features = binding.get_host_cpu_features()
    return tuple(isa for isa, target in GENERIC.items() if target.is_x86 and all(map(features.get, target.needs)))


@cache
def host_extensions(isa: str) -> tuple[str, ...]:
    if isa == "neon":
        return detection.arm_extensions()
    from llvmlite import binding

    features = binding.get_host_cpu_features()
    return tuple(name for name in EXTENSIONS[isa] if features.get(name))


def host_target(cap: str | None = None) -> Target:
    """This machine, with no wider instructions than `cap` (by default `SPORELING_ISA`) allows.

    A cap names an instruction set without its extensions.
    """
    cap = (cap or os.environ.get("SPORELING_ISA", "")).strip().lower()
    if cap and cap not in GENERIC:
        raise DeviceError(f"SPORELING_ISA is {cap!r}, expected one of {', '.join(GENERIC)}")
    isa = cap if cap in runnable_isas() else runnable_isas()[-1]
    target = GENERIC[isa] if cap == isa else GENERIC[isa].extended(*host_extensions(isa))
    l2_bytes = min(detection.l2_bytes() or target.l2_bytes, _MOST_L2)
    return replace(_at_rate_of(_host_name(), target), triple=host_triple(), l2_bytes=l2_bytes)
