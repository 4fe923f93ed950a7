"""Binds a session's work to some cores. Only sessions that ask for it import this."""

from __future__ import annotations

import _thread
import operator
import os
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

from sporeling.errors import InputError, RunError
from sporeling.runtime.host import allowed_cores, read_text

T = TypeVar("T")

_KINDS = ("big", "middle")
_ALIKE = 0.9  # cores of one design differ a little in their top frequencies

_caller = _thread._local()  # `cores` are those that a thread had before it was bound


class Cores(NamedTuple):
    numbers: tuple[int, ...]  # in order; none where the system does not let threads choose
    threads: int  # that they have room for

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """With the calling thread on these cores. The threads that it starts meanwhile stay there."""
        if not self.numbers:
            return function(*arguments)
        _caller.cores = before = _move_thread(self.numbers)
        try:
            return function(*arguments)
        finally:
            _move_thread(before)

    def step_out(self, function: Callable[..., T], *arguments: Any) -> T:
        """Within `call`, on the thread's own cores: other code may start threads that others will use."""
        if not self.numbers:
            return function(*arguments)
        _move_thread(before := _caller.cores)
        try:
            return function(*arguments)
        finally:
            _caller.cores = before
            _move_thread(self.numbers)


def choose(wanted: Any, root: str = "") -> Cores:
    """From a list of numbers, "big" or "middle"."""
    is_kind = isinstance(wanted, str) and wanted in _KINDS
    numbers = set() if is_kind else _listed(wanted)
    if sys.platform != "win32" and not hasattr(os, "sched_setaffinity"):
        if not is_kind:
            raise InputError(f"this system cannot bind threads to the cores {_ranges(numbers)}; leave `cores` out")
        return Cores((), _count_of_kind(wanted))
    allowed = allowed_cores()
    if is_kind:
        speeds = _speeds(root)
        of_allowed = {core: speeds.get(core, 0) for core in allowed}
        numbers = _of_kind(wanted, speeds) & allowed or _of_kind(wanted, of_allowed)
    elif outside := numbers - allowed:
        raise InputError(f"cores has {_ranges(outside)}, but this process may use only the cores {_ranges(allowed)}")
    return Cores(tuple(sorted(numbers)), len(numbers))


def _listed(wanted: Any) -> set[int]:
    try:
        items = [] if isinstance(wanted, str | bytes | Mapping) else list(wanted)
        numbers = {operator.index(item) for item in items}
        if numbers and min(numbers) >= 0 and not any(isinstance(item, bool) for item in items):
            return numbers
    except TypeError:
        pass
    raise InputError(f"cores must be a list of core numbers, 'big', 'middle' or None, got {wanted!r}")


def _ranges(numbers: Collection[int]) -> str:
    """As in "0-3, 6"."""
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts))


def _of_kind(kind: str, speeds: Mapping[int, int]) -> set[int]:
    """Middle cores are neither the fastest nor the slowest. Of two sorts they are the slower, and of one sort, all."""
    sorts: list[set[int]] = []
    left = dict(speeds)
    while left:
        least = _ALIKE * max(left.values())
        sorts.append({core for core, speed in left.items() if speed >= least})
        left = {core: speed for core, speed in left.items() if speed < least}
    return set().union(*(sorts[:1] if kind == "big" else sorts[1:-1] or sorts[-1:]))


def _speeds(root: str) -> dict[int, int]:
    """Of the machine's cores, in any unit."""
    if sys.platform == "win32":
        from sporeling.runtime import windows

        return windows.core_speeds()
    folder = f"{root}/sys/devices/system/cpu"
    try:
        cores = [int(name[3:]) for name in os.listdir(folder) if name.startswith("cpu") and name[3:].isdecimal()]
    except OSError:
        return {}
    # Where the kernel does not know the capacities, it calls them all equal.
    for name in ("cpu_capacity", "cpufreq/cpuinfo_max_freq"):
        texts = {core: read_text(f"{folder}/cpu{core}/{name}").strip() for core in cores}
        speeds = {core: int(text) for core, text in texts.items() if text.isdecimal()}
        if len(set(speeds.values())) > 1:
            return speeds
    return {}


def _count_of_kind(kind: str) -> int:
    """macOS places threads by itself, so a kind of core only says how many to use."""
    counts: list[int] = []
    if sys.platform == "darwin":
        from sporeling.runtime.macos import sysctl

        counts = [int.from_bytes(sysctl(f"hw.perflevel{level}.logicalcpu"), "little") for level in (0, 1)]
    return next(filter(None, counts if kind == "big" else counts[::-1]), len(allowed_cores()))


def _move_thread(cores: Collection[int]) -> set[int]:
    """Gives the cores that the calling thread had."""
    try:
        if sys.platform == "win32":
            from sporeling.runtime import windows

            return windows.move_thread(cores)
        before = os.sched_getaffinity(0)
        os.sched_setaffinity(0, cores)
        return before
    except OSError as error:
        raise RunError(f"cannot bind a thread to the cores {_ranges(cores)}: {error.strerror}") from None
