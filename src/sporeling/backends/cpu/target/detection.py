"""What the operating system says of this machine's processor."""

from __future__ import annotations

import ctypes
import struct
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

# Each extension's name in /proc/cpuinfo and for sysctl, and its number for IsProcessorFeaturePresent.
ARM_EXTENSIONS = {
    "dotprod": ("asimddp", "FEAT_DotProd", 43),
    "i8mm": ("i8mm", "FEAT_I8MM", 66),
    "bf16": ("bf16", "FEAT_BF16", 68),
    "fullfp16": ("asimdhp", "FEAT_FP16", 67),
}
_PROCESSOR_INFORMATION = struct.Struct("<8xI4xB3xII4x")  # relationship; then a cache's level, size and type
_RELATION_CACHE, _INSTRUCTION_CACHE = 2, 1


def arm_extensions(root: str = "") -> tuple[str, ...]:
    """Those that every core has. LLVM reports only some of them."""
    names = ARM_EXTENSIONS.items()
    if sys.platform == "darwin":
        return tuple(name for name, (_, key, _) in names if _sysctl(f"hw.optional.arm.{key}"))
    if sys.platform == "win32":
        return tuple(name for name, (_, _, number) in names if _kernel32().IsProcessorFeaturePresent(number))
    with suppress(OSError):
        lines = Path(f"{root}/proc/cpuinfo").read_text().splitlines()
        cores = [line.split() for line in lines if line.startswith("Features")]
        return tuple(name for name, (key, _, _) in names if cores and all(key in core for core in cores))
    return ()


def l2_bytes(root: str = "") -> int | None:
    if sys.platform == "darwin":
        shared = _sysctl("hw.perflevel0.l2cachesize") // max(_sysctl("hw.perflevel0.cpusperl2"), 1)
        return shared or _sysctl("hw.l2cachesize") or None
    if sys.platform == "win32":
        return _windows_l2_bytes()
    for folder in Path(f"{root}/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with suppress(OSError, ValueError):
            level, kind, size = ((folder / name).read_text().strip() for name in ("level", "type", "size"))
            if int(level) == 2 and kind != "Instruction":
                return int(size.removesuffix("K")) << 10
    return None


def _sysctl(name: str) -> int:
    """0 if the system does not know the name."""
    value, size = ctypes.c_uint64(), ctypes.c_size_t(8)
    status = _libc().sysctlbyname(name.encode(), ctypes.pointer(value), ctypes.pointer(size), None, ctypes.c_size_t(0))
    return 0 if status else value.value


def _windows_l2_bytes() -> int | None:
    records = ctypes.create_string_buffer(1024 * _PROCESSOR_INFORMATION.size)  # it tells of 64 processors at most
    size = ctypes.c_uint32(len(records))
    if _kernel32().GetLogicalProcessorInformation(records, ctypes.pointer(size)):
        for relation, level, cache_bytes, kind in _PROCESSOR_INFORMATION.iter_unpack(records.raw[: size.value]):
            if relation == _RELATION_CACHE and level == 2 and kind != _INSTRUCTION_CACHE:
                return cache_bytes
    return None


def _libc() -> Any:
    return ctypes.CDLL(None)


def _kernel32() -> Any:
    return ctypes.WinDLL("kernel32")  # type: ignore[attr-defined, unused-ignore]
