"""Target triples: from the spellings of GCC, Clang, Rust and the Android NDK to the one that LLVM is given."""

from __future__ import annotations

import platform
import re
import sys
from typing import Literal

from sporeling.errors import DeviceError, InputError

Architecture = Literal["x86_64", "aarch64", "arm"]
System = Literal["linux", "android", "macos", "windows", "none"]

_ARCHITECTURES: dict[Architecture, str] = {
    "x86_64": "x86_64|x86-64|amd64",
    "aarch64": "aarch64|arm64",
    "arm": "armv7-a|armv7[al]?|armv7hl|armv8l|arm",
}
_VERSION = r"(\d{1,2}(?:\.\d{1,2}){0,2})"
# What may follow the architecture and a vendor, and how LLVM spells it.
_SYSTEMS_64 = {
    r"(?:linux-)?android(\d\d)?": r"unknown-linux-android\1",
    r"linux-(gnu|musl)": r"unknown-linux-\1",
    r"linux": "unknown-linux-gnu",
    rf"macosx?|darwin{_VERSION}?": "apple-macosx11.0",
    rf"macosx?(?=[1-9]\d){_VERSION}": r"apple-macosx\1",
    r"windows(?:-msvc)?": "pc-windows-msvc",
    r"windows-gnu|mingw32": "pc-windows-gnu",
    r"none|elf|none-elf": "unknown-none-elf",
}
_SYSTEMS_32 = {
    r"(?:linux-)?android(?:eabi)?(\d\d)?": r"unknown-linux-androideabi\1",
    r"linux-((?:gnu|musl)eabi(?:hf)?)": r"unknown-linux-\1",
    r"(?:none-)?(eabi(?:hf)?)": r"unknown-none-\1",
}
_OTHER_SYSTEMS = r"(?!linux|windows|\w*bsd)"  # no vendor: "aarch64-linux-elf" is not bare metal
_EXAMPLES = (
    "x86_64-linux-gnu, aarch64-linux-gnu, aarch64-linux-android24, arm64-apple-macos, x86_64-pc-windows-msvc, "
    "aarch64-none-elf, arm-linux-gnueabihf, armv7a-linux-androideabi or arm-none-eabihf"
)


def normalised(triple: str) -> str:
    for architecture, spellings in _ARCHITECTURES.items():
        name, systems = ("armv7a", _SYSTEMS_32) if architecture == "arm" else (architecture, _SYSTEMS_64)
        for pattern, system in systems.items():
            whole = rf"(?:{spellings})-(?:{_OTHER_SYSTEMS}[a-z0-9_]+-)??(?:{pattern})"
            if found := re.fullmatch(whole, str(triple).strip().lower(), re.ASCII):
                return f"{name}-{found.expand(system)}"
    raise InputError(f"unknown target {triple!r}, expected a triple such as {_EXAMPLES}")


def architecture_of(triple: str) -> Architecture:
    """Of a normalised triple."""
    return next(name for name in _ARCHITECTURES if triple.startswith(name))


def system_of(triple: str) -> System:
    """Of a normalised triple. Bare metal is "none"."""
    systems: tuple[System, ...] = ("android", "linux", "macos", "windows")
    return next((name for name in systems if name in triple), "none")


def host_triple() -> str:
    machine = platform.machine().lower()
    if machine not in ("x86_64", "amd64", "aarch64", "arm64") or sys.maxsize < 1 << 32:
        raise DeviceError(
            f"no code generator for {8 * (sys.maxsize.bit_length() // 8 + 1)}-bit Python on {machine} processors; "
            "devices=['reference'] runs on NumPy"
        )
    system = {"darwin": "macos", "win32": "windows", "android": "android"}.get(sys.platform, "linux")
    return normalised(f"{machine}-{system}")
