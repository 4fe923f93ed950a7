"""The errors that users catch, and two that only pass between Sporeling's own parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any


class Error(Exception):
    """The base of every error that Sporeling raises."""


class ModelError(Error):
    """The model file is missing, damaged or inconsistent."""


class UnsupportedError(Error):
    """The model or the option is valid, but Sporeling cannot run it."""


class InputError(Error, ValueError):
    """An input or an argument has the wrong name, type, rank or size."""


class DeviceError(Error):
    """A device is unknown or absent, or the devices asked for cannot run the whole model."""


class RunError(Error):
    """A run failed or was stopped. The session stays usable."""


class QueueFull(RunError):
    """A runner has no room for another request."""


class AssumptionFailed(Error):
    """The inputs may be valid, but this plan was made for others. The session plans again and repeats the run."""


class MisfitOutput(Exception):
    """Holds a tensor of `out` and a description of its result. An `InputError` would be blamed on the inputs."""


def abridged(items: Sequence[Any], most: int, describe: Callable[[Any], str] = str, separator: str = ", ") -> str:
    """For a message, as in "a, b and 3 more"."""
    more = len(items) - most
    return separator.join(map(describe, items[:most])) + (f" and {more} more" if more > 0 else "")
