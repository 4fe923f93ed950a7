"""Finds a device, and builds kernels for it."""

from __future__ import annotations

import hashlib
import os
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from typing import Any

import pyopencl as cl

from sporeling.backends import lineage
from sporeling.backends.opencl.limits import Limits
from sporeling.errors import DeviceError, Error
from sporeling.graph import Array
from sporeling.runtime.cache import Cache, Entry

_KINDS = {"GPU": cl.device_type.GPU, "ACCELERATOR": cl.device_type.ACCELERATOR, "CPU": cl.device_type.CPU}
_LARGEST_GROUP = 256
_LONGEST_LOG = 600
_opening = threading.Lock()


@contextmanager
def failing_as(kind: type[Error], doing: str) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise kind(f"OpenCL failed to {doing}: {' '.join(str(error).split())[:_LONGEST_LOG]}") from error


@cache
def _first_process() -> int:
    return os.getpid()


def refuse_after_fork(kind: type[Error]) -> None:
    """A driver's threads do not survive a fork, and waiting for them would never end."""
    if _first_process() != os.getpid():
        raise kind("OpenCL cannot be used in a process that was forked after its use; start processes with 'spawn'")


def _kind(device: Any) -> str:
    return next((name for name, bit in _KINDS.items() if device.type & bit), "CUSTOM")


def describe(device: Any) -> str:
    return f"{device.name.strip()} ({_kind(device)}, {device.platform.name.strip()} {device.driver_version.strip()})"


def all_devices() -> list[Any]:
    """Those of every platform that can compile kernels, GPUs first."""
    refuse_after_fork(DeviceError)
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise DeviceError(f"no OpenCL driver is installed ({error})") from None
    found = []
    for platform in platforms:
        with suppress(cl.Error):  # a driver without its hardware
            found += [device for device in platform.get_devices() if device.available and device.compiler_available]
    if not found:
        raise DeviceError(f"the OpenCL platforms {[platform.name for platform in platforms]} have no device")
    return sorted(found, key=lambda device: [*_KINDS, "CUSTOM"].index(_kind(device)))


def find_device(which: str, context: Any = None) -> Device:
    """`which` is a number, a kind, or a part of the name of a device or its platform."""
    if context is not None and not isinstance(context, cl.Context):
        raise DeviceError(f"the option 'context' must be a pyopencl.Context, got {type(context).__name__}")
    refuse_after_fork(DeviceError)
    with failing_as(DeviceError, "open the device"), _opening:
        devices = all_devices() if context is None else context.devices
        for index, device in enumerate(devices):
            if _matches(which, index, device):
                return _opened(context or _own_context(device), device)
        listed = "; ".join(f"{index}: {describe(device)}" for index, device in enumerate(devices))
    raise DeviceError(f"no OpenCL device matches {which!r} (there are {listed})")


def _matches(which: str, index: int, device: Any) -> bool:
    if which.isdecimal():
        return which == str(index)
    if which.upper() in _KINDS:
        return which.upper() == _kind(device)
    return which.casefold() in describe(device).casefold()


@cache
def _own_context(device: Any) -> Any:
    return cl.Context([device])


@lru_cache(maxsize=8)
def _opened(context: Any, device: Any) -> Device:
    return Device(context, device)


class Device:
    """A device in a context, with the kernels that were built there."""

    def __init__(self, context: Any, handle: Any) -> None:
        self.context, self.handle, self.description = context, handle, describe(handle)
        self.is_apart = _kind(handle) != "CPU"
        extensions = handle.extensions.split()
        if handle.profile != "FULL_PROFILE" and "cles_khr_int64" not in extensions:
            raise DeviceError(f"{self.description} has no 64-bit integers")
        group_size = min(handle.max_work_group_size, handle.max_work_item_sizes[0], _LARGEST_GROUP)
        self.limits = Limits(
            group_size=1 << (group_size.bit_length() - 1),
            local_bytes=handle.local_mem_size,
            argument_bytes=handle.max_parameter_size,
            has_half="cl_khr_fp16" in extensions,
            has_double="cl_khr_fp64" in extensions,
        )
        divides_exactly = handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = ["-w", *(["-cl-fp32-correctly-rounded-divide-sqrt"] if divides_exactly else [])]
        self._programs: dict[str, Any] = {}  # by the name of a kernel, which stands for its source
        self._lock = threading.Lock()

    def build(self, sources: Mapping[str, str]) -> None:
        """All that are new go into one program, since a driver's compiler takes long to start."""
        with self._lock:
            if new := [name for name in sources if name not in self._programs]:
                wanted = {"fp16": self.limits.has_half, "fp64": self.limits.has_double}
                pragmas = [f"#pragma OPENCL EXTENSION cl_khr_{name} : enable" for name, has in wanted.items() if has]
                program = self._program("\n".join([*pragmas, *(sources[name] for name in new)]))
                self._programs.update(dict.fromkeys(new, program))

    def kernel(self, name: str) -> Any:
        """A new object each time: it holds its arguments, so threads cannot share one."""
        with self._lock:
            return cl.Kernel(self._programs[name], name)

    def allocate(self, size: int) -> Any:
        if size > self.handle.max_mem_alloc_size:
            raise MemoryError(f"a tensor of {size} bytes does not fit {self.description}")
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, max(size, 1))

    def constant(self, data: Array) -> Any:
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        return cl.Buffer(self.context, flags, hostbuf=data) if data.size else self.allocate(0)

    def largest_group(self, name: str) -> int:
        return int(self.kernel(name).get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self.handle))

    def _program(self, source: str) -> Any:
        store, digest = Cache.open(), hashlib.sha256(source.encode()).hexdigest()
        setting = repr((self.description, self.handle.version, self.handle.platform.version, self._options))
        if store and (entry := store.load(digest, setting)):
            with suppress(cl.Error):  # the driver may have changed in a way that its version does not show
                return self._built(cl.Program(self.context, [self.handle], entry.code))
        program = self._built(cl.Program(self.context, source))
        if (line := lineage.current.get()) and line.is_updated:
            return program
        with suppress(cl.Error):
            if store and (binary := program.binaries[program.devices.index(self.handle)]):
                store.store(digest, setting, Entry({}, [bytes(binary)], []))
        return program

    def _built(self, program: Any) -> Any:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):  # some drivers always print a line
            return program.build(self._options, [self.handle], cache_dir=False)
