"""The devices that a session was asked for. Nothing is imported or opened until a graph has to be placed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from sporeling.errors import DeviceError, InputError
from sporeling.runtime.forking import abandon
from sporeling.runtime.program import OWN_DEVICES
from sporeling.runtime.records import Record
from sporeling.session import kernels

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    from sporeling.schedule import Backend, Choices

ENTRY_POINTS = "sporeling.backends"
OPTIONAL = {
    "opencl": "sporeling.backends.opencl",
    "openvino": "sporeling.backends.delegates.openvino",
    "onnxruntime": "sporeling.backends.delegates.onnxruntime",
}


class Request(Record):
    """`name:which` with its options, or a back end that the user made."""

    name: str
    which: str = ""
    options: tuple[tuple[str, Any], ...] = ()
    backend: Any = None


class Devices:
    def __init__(
        self,
        devices: Any,
        pin: Any = None,
        threads: int = 1,
        precision: str = "fp32",
        parallel_branches: bool | None = None,
    ) -> None:
        is_one = not isinstance(devices, list | tuple) or _has_options(devices)
        self._requests = [_request(device) for device in ([devices] if is_one else devices)]
        if not self._requests:
            raise DeviceError(f"the list of devices is empty; choose from {_known()}")
        self.names = tuple(request.name for request in self._requests)
        if "cpu" in self.names and "reference" not in self.names:
            self._requests.append(Request("reference"))
        if not isinstance(pin, Mapping | None) or not all(isinstance(name, str) for name in pin or ()):
            raise InputError(f"pin must be a dict from the names of nodes to devices, got {pin!r}")
        self._pins = {name: self._listed(_request(device)) for name, device in (pin or {}).items()}
        self._all = (*self._requests, *self._pins.values())
        self._threads, self._precision = threads, precision
        self._parallel_branches = parallel_branches
        self._speeds: dict[int, Any] = {}  # measured once, so that all plans of a session agree
        self._opened: dict[int, Backend | None] = {}
        self.kernels = kernels.kernels_for(self.names)
        # Only then does the model alone decide the plan, so that a warm start need not read it.
        self.are_plain = self.names[0] == "cpu" and set(self.names) <= set(OWN_DEVICES) and not self._pins

    @property
    def cache_key(self) -> Any:
        """None if no code will be generated, or nothing can be said of a back end."""
        if "cpu" not in self.names or any(request.backend is not None for request in self._all):
            return None
        return [request[:2] for request in self._all], list(self._pins), sorted(self.kernels)

    @cached_property
    def backends(self) -> list[Backend]:
        return [backend for backend in map(self._backend, self._requests) if backend is not None]

    @property
    def have_drivers(self) -> bool:
        return any(request.name in OPTIONAL for request in self._all)

    def after_fork(self) -> None:
        """They will be opened anew."""
        abandon(self._opened)
        self._opened, self._speeds = {}, {}
        vars(self).pop("backends", None)

    def choices(self, nodes: Iterable[str], tags: Mapping[str, str]) -> Choices:
        """For a model with these node names. `tags` give the kind of device that its file wants for a node."""
        from sporeling.schedule.placement import Choices, Pin

        by_kind = {_kind(backend): backend for backend in reversed(self.backends)}
        tagged = (
            (name, kind) for name, kind in tags.items() if kind in by_kind and by_kind[kind] is not self.backends[0]
        )
        pins = {name: Pin(by_kind[kind], f"the file tags it for the {kind.upper()}") for name, kind in tagged}
        names = list(dict.fromkeys(nodes)) if self._pins else []
        for pattern, request in self._pins.items():
            if (backend := self._backend(request)) is None:
                raise DeviceError(f"nodes cannot be pinned to {request.name!r}, which only provides kernels")
            pins.update(dict.fromkeys(_matches(pattern, names), Pin(backend, f"pinned to {backend.name}")))
        return Choices(self.backends, pins, {}, self._threads, self._parallel_branches, self._speeds)

    def check_pins(self, nodes: Iterable[str]) -> None:
        names = list(dict.fromkeys(nodes)) if self._pins else []
        for pattern in self._pins:
            if not _matches(pattern, names):
                from difflib import get_close_matches

                near = ", ".join(map(repr, get_close_matches(pattern, names) or names[:3]))
                raise InputError(f"cannot pin {pattern!r}: no node that does any work has this name; there are {near}")

    def _listed(self, request: Request) -> Request:
        """The device of the list that a pin means, or else a device of its own."""
        for other in self._requests:
            is_meant = not request.options and request.which in ("", other.which)
            if request.name == other.name and (other.backend is request.backend or not request.backend) and is_meant:
                return other
        return request

    def _backend(self, request: Request) -> Backend | None:
        from sporeling.session.opening import open_backend

        key = next(place for place, other in enumerate(self._all) if _are_equal(other, request))
        if key not in self._opened:
            self._opened[key] = open_backend(request, self._threads, self._precision)
        return self._opened[key]


def _are_equal(a: Request, b: Request) -> bool:
    return a is b or (a[:2] == b[:2] and a.backend is b.backend and not a.options and not b.options)


def _kind(backend: Backend) -> str | None:
    return {"cpu": "cpu", "opencl": "gpu"}.get(backend.name) or getattr(backend, "kind", None)


def _matches(pattern: str, names: list[str]) -> list[str]:
    from fnmatch import fnmatchcase

    return [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]


def _has_options(device: Any) -> bool:
    return isinstance(device, list | tuple) and len(device) == 2 and isinstance(device[1], Mapping)


def _request(device: Any) -> Request:
    device, options = device if _has_options(device) else (device, {})
    if not isinstance(device, str):
        if options or not is_backend(device):
            raise DeviceError(f"a device must be a name, a name with a dict of options, or a Backend, got {device!r}")
        if device.name in OWN_DEVICES and not is_ours(device):
            raise DeviceError(f"the name {device.name!r} is Sporeling's own; give the back end another")
        return Request(device.name, backend=device)
    name, _, which = device.partition(":")
    if name in OWN_DEVICES and (which or options):
        raise DeviceError(f"the device {name!r} takes no options, got {device!r} with {dict(options)}")
    if name not in (*OWN_DEVICES, *OPTIONAL, *kernels.providers()) and name not in entry_points():
        raise DeviceError(f"the device {device!r} is unknown; choose from {_known()}")
    if not all(isinstance(key, str) for key in options):
        raise DeviceError(f"the options of {device!r} must have names, got {dict(options)}")
    return Request(name, which, tuple(options.items()))


def is_backend(item: Any) -> bool:
    has_methods = all(callable(getattr(item, method, None)) for method in ("decline", "compile"))
    return has_methods and isinstance(getattr(item, "name", None), str) and not isinstance(item, type)


def is_ours(backend: Any) -> bool:
    return type(backend).__module__.startswith("sporeling.backends.")


def entry_points() -> dict[str, EntryPoint]:
    from importlib import metadata

    return {entry.name: entry for entry in metadata.entry_points(group=ENTRY_POINTS)}


def _known() -> list[str]:
    return list(dict.fromkeys([*OWN_DEVICES, *OPTIONAL, *entry_points(), *kernels.providers()]))
