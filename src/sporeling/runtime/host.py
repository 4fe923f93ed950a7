"""Facts about this machine that must be cheap to learn, and so come without LLVM."""

from __future__ import annotations

import os
import sys

_CPU_FIELDS = ("vendor_id", "cpu family", "model", "flags", "cache size", "Features", "CPU implementer", "CPU part")


def allowed_cores() -> set[int]:
    """Those of the affinity mask."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    if sys.platform == "win32":
        from sporeling.runtime import windows

        cores = windows.allowed_cores()
    return set(cores or range(os.cpu_count() or 1))


def usable_cores(root: str = "") -> int:
    """How many cores the affinity mask and the container's CPU quota leave to this process."""
    return max(1, min([len(allowed_cores()), *_quotas(root)]))


def cpu_identity() -> str:
    """Differs between two processors whenever their machine code may."""
    from numpy._core._multiarray_umath import __cpu_features__

    return " ".join([sys.platform, *_cpu_model(), *(name for name, present in __cpu_features__.items() if present)])


def _cpu_model() -> list[str]:
    if sys.platform == "win32":
        return [os.environ.get("PROCESSOR_IDENTIFIER", "")]
    if sys.platform == "darwin":
        from sporeling.runtime.macos import sysctl

        return [sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode(errors="replace")]
    first_core = read_text("/proc/cpuinfo").partition("\n\n")[0]
    return [line for line in first_core.splitlines() if line.startswith(_CPU_FIELDS)]


def _quotas(root: str) -> list[int]:
    """The limits, in whole cores, of this process's control groups and of their ancestors."""
    found = []
    for line in read_text(f"{root}/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        parts = group.rstrip("/").split("/")
        for depth in range(1, len(parts) + 1):
            folder = f"{root}/sys/fs/cgroup/{controllers}{'/'.join(parts[:depth])}"
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            match " ".join(read_text(f"{folder}/{name}") for name in names).split():
                case [quota, period] if quota.isdigit():
                    found.append(int(quota) // int(period))  # down: threads that spin would use up a part of a core
    return found


def read_text(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read(4096))
    except OSError:
        return ""
