"""Sporeling: an inference runtime that writes machine code for each model."""

from typing import TYPE_CHECKING, Any

from sporeling.errors import DeviceError, Error, InputError, ModelError, QueueFull, RunError, UnsupportedError
from sporeling.session import Session
from sporeling.session.kernels import register_kernel

if TYPE_CHECKING:
    from sporeling.aot import compile
    from sporeling.runtime.arena import Arena
    from sporeling.serving.runner import Runner

__all__ = [
    "Arena",
    "DeviceError",
    "Error",
    "InputError",
    "ModelError",
    "QueueFull",
    "RunError",
    "Runner",
    "Session",
    "UnsupportedError",
    "compile",
    "register_kernel",
]


# A warm start does without these.
_LATE = {"Arena": "sporeling.runtime.arena", "Runner": "sporeling.serving.runner", "compile": "sporeling.aot"}


def __getattr__(name: str) -> Any:
    if name not in _LATE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(__import__(_LATE[name], fromlist=[name]), name)
