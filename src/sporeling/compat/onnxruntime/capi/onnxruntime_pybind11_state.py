"""All the classes and functions of the interface."""

# ruff: noqa: F401

import warnings as _warnings

from sporeling.compat.onnxruntime import _options
from sporeling.compat.onnxruntime._binding import IOBinding
from sporeling.compat.onnxruntime._errors import *  # noqa: F403
from sporeling.compat.onnxruntime._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from sporeling.compat.onnxruntime._ports import NodeArg
from sporeling.compat.onnxruntime._session import InferenceSession, ModelMetadata
from sporeling.compat.onnxruntime._values import OrtValue
from sporeling.compat.onnxruntime.capi.build_and_package_info import __version__


def get_available_providers() -> list[str]:
    return [_options.CPU]


get_all_providers = get_available_providers


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"Sporeling, with the interface of ONNX Runtime {__version__}"


def set_default_logger_severity(severity: int) -> None:
    if not 0 <= severity <= 4:
        raise RuntimeError(f"the severity must be from 0 (verbose) to 4 (fatal), got {severity}")


def set_seed(seed: int) -> None:
    _warnings.warn("set_seed has no effect in Sporeling; give the random operators a `seed` attribute", stacklevel=2)


def _nothing_to_set(*arguments: object, **keywords: object) -> None:
    """Sporeling keeps no log, sends no telemetry and loads no vendor's library."""


set_default_logger_verbosity = disable_telemetry_events = enable_telemetry_events = preload_dlls = _nothing_to_set
