"""Makes the back end that a request names. One that cannot be had is `Absent`, and declines every node."""

from __future__ import annotations

import os
from importlib import import_module
from typing import Any

from sporeling.backends.foreign import Absent, ForeignBackend
from sporeling.backends.reference import ReferenceBackend
from sporeling.errors import DeviceError, InputError
from sporeling.runtime.program import OWN_DEVICES
from sporeling.schedule import Backend
from sporeling.session.devices import OPTIONAL, Request, entry_points, is_backend, is_ours

_LOST_IN_A_FORK = ("opencl", "openvino")  # their threads are the process's, and a child would wait for them for ever

_opened_by: dict[str, int] = {}  # the process


def open_backend(request: Request, threads: int, precision: str) -> Backend | None:
    """None for a name that only provides kernels."""
    name, backend = request.name, request.backend
    if backend is None:
        if name in OWN_DEVICES:
            return import_module("sporeling.backends.cpu").CpuBackend() if name == "cpu" else ReferenceBackend()
        if name in _LOST_IN_A_FORK and _opened_by.setdefault(name, os.getpid()) != os.getpid():
            return Absent(name, "it was opened before this process was forked")
        try:
            backend = _optional(request, threads, precision) if name in OPTIONAL else _plug_in(request)
        except InputError:
            raise
        except Exception as error:  # drivers and plug-ins fail in their own ways
            return Absent(name, str(error) if isinstance(error, DeviceError) else f"{type(error).__name__}: {error}")
    return backend if backend is None or is_ours(backend) else ForeignBackend(backend)


def _optional(request: Request, threads: int, precision: str) -> Any:
    module, options = import_module(OPTIONAL[request.name]), dict(request.options)
    if request.name == "opencl":
        return module.open_device(request.which, options, precision)
    return module.Runtime(request.which, options, precision, threads)


def _plug_in(request: Request) -> Any:
    if (entry := entry_points().get(request.name)) is None:
        return None
    backend = entry.load()(*[request.which] * bool(request.which), **dict(request.options))
    if not is_backend(backend) or backend.name in OWN_DEVICES:
        raise DeviceError(f"its entry point gave {backend!r}, not a Backend with a name of its own")
    return backend
