"""What generated code asks of the operating system: memory, threads and the time. Only this package names its calls."""

from __future__ import annotations

from sporeling.backends.cpu.ir import Function
from sporeling.backends.cpu.systems.bare import System
from sporeling.backends.cpu.systems.posix import Android, Linux, MacOS
from sporeling.backends.cpu.systems.windows import Windows

__all__ = ["System", "system_of"]

_SYSTEMS = {"linux": Linux, "android": Android, "macos": MacOS, "windows": Windows, "none": System}


def system_of(f: Function) -> System:
    """Its methods write their calls into `f`."""
    return _SYSTEMS[f.target.system if f.module.has_system else "none"](f)
