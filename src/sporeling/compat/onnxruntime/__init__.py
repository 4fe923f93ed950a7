"""ONNX Runtime's Python interface over `Session`. After `install()`, `import onnxruntime` gives this module."""

from __future__ import annotations

import sys
from types import ModuleType

from sporeling.compat import _imports
from sporeling.compat.onnxruntime import _errors, capi
from sporeling.compat.onnxruntime.capi import onnxruntime_pybind11_state as _state
from sporeling.compat.onnxruntime.capi.build_and_package_info import __version__ as __version__
from sporeling.compat.onnxruntime.capi.onnxruntime_pybind11_state import *  # noqa: F403

# Without the error classes, of which `NotImplemented` would hide Python's own.
__all__ = [name for name in dir(_state) if not name.startswith("_") and name not in dir(_errors)]

_NAME = "onnxruntime"


def install() -> None:
    """Take over the import name `onnxruntime`, whether or not the real package is installed."""
    ours = sys.modules[__name__]
    if sys.modules.get(_NAME) is ours:
        return
    # Tools such as `onnxruntime.quantization` are plain Python, and work on top of this module.
    ours.__path__ = [*ours.__path__, *_imports.real_folders(_NAME)]
    parts = ("onnxruntime_pybind11_state", "_pybind_state", "onnxruntime_inference_collection")
    modules = {_NAME: ours, f"{_NAME}.capi": capi} | {f"{_NAME}.capi.{part}": _state for part in parts}
    _imports.take_over(modules | {f"{_NAME}.capi.build_and_package_info": capi.build_and_package_info})


def _real_package() -> ModuleType:
    """For the device "onnxruntime", which must not come back to Sporeling."""
    return _imports.real_package(_NAME)
