"""The kernels that users have registered."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

from sporeling.errors import InputError
from sporeling.runtime.program import OWN_DEVICES

DEFAULT_PROVIDER = "custom"

Registration = tuple[Any, int | None, Callable[..., Any] | None, str]  # the fields of `ops.custom.Kernel`

_registered: dict[object, tuple[str, Registration]] = {}  # each with its operator, the oldest first


def register_kernel(
    operator: str,
    kernel: Callable[..., Any] | int,
    shape_rule: Callable[..., Any] | None = None,
    *,
    domain: str = "",
    provider: str = DEFAULT_PROVIDER,
) -> Callable[[], None]:
    """Have the sessions made from now on run `kernel` for an operator. Gives a function that takes this back.

    `operator` and `domain` are as the model's file has them. `kernel(*arrays, **attributes)` gives the results; a
    `ctypes` function or an address is called as native code. `shape_rule(*types, **attributes)` gives each result's
    `(dtype, shape)`, and may be left out for an operator that Sporeling has. A `provider` other than the default
    serves only the sessions that list it among their devices.
    """
    for name, text in {"operator": operator, "domain": domain, "provider": provider}.items():
        if not isinstance(text, str) or not (text or name == "domain"):
            raise InputError(f"{name} must be a name, got {text!r}")
    if provider in OWN_DEVICES:
        raise InputError(f"the provider {provider!r} is Sporeling's own; choose another name")
    if shape_rule is not None and not callable(shape_rule):
        raise InputError(f"shape_rule must be a function, got {shape_rule!r}")
    key = object()
    name = operator if domain in ("", "ai.onnx") else f"{domain}.{operator}"
    _registered[key] = name, (kernel, _address_of(kernel), shape_rule, provider)

    def unregister() -> None:
        _registered.pop(key, None)

    return unregister


def providers() -> list[str]:
    return list(dict.fromkeys(provider for _, (*_, provider) in list(_registered.values())))


def kernels_for(devices: Sequence[str]) -> dict[str, Registration]:
    """By operator. The earlier device wins, the default provider comes last, and of equals the latest wins."""
    listed = list(_registered.values())
    ranked = [*devices, DEFAULT_PROVIDER]
    return {name: entry for provider in reversed(ranked) for name, entry in listed if entry[-1] == provider}


def _address_of(kernel: Any) -> int | None:
    if isinstance(kernel, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        address = ctypes.cast(kernel, ctypes.c_void_p).value or 0
    elif isinstance(kernel, int) and not isinstance(kernel, bool):
        address = kernel
    elif callable(kernel):
        return None
    else:
        raise InputError(f"kernel must be a function, a ctypes function or an address, got {kernel!r}")
    if not 4096 <= address < 2**64:
        raise InputError(f"{address} is not the address of a function")
    return address
