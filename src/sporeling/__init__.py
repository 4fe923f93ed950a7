"""Sporeling: an inference runtime that writes machine code for each model."""

from typing import TYPE_CHECKING

from sporeling.errors import DeviceError, Error, InputError, ModelError, QueueFull, RunError, UnsupportedError
from sporeling.runtime.arena import Arena
from sporeling.session import Session
from sporeling.session.kernels import register_kernel

if TYPE_CHECKING:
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
    "register_kernel",
]


def __getattr__(name: str) -> "type[Runner]":
    if name != "Runner":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from sporeling.serving.runner import Runner  # with threads and futures, which a warm start does without

    return Runner
