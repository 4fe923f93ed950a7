"""ONNX Runtime's Python interface over `Session`. After `install()`, `import onnxruntime` gives this module."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from sporeling.compat import _imports
from sporeling.compat.onnxruntime import capi
from sporeling.compat.onnxruntime.capi import onnxruntime_pybind11_state as _state
from sporeling.compat.onnxruntime.capi.build_and_package_info import __version__ as __version__
from sporeling.compat.onnxruntime.capi.onnxruntime_pybind11_state import *  # noqa: F403

_NAME = "onnxruntime"


def install() -> None:
    """Take over the import name `onnxruntime`, whether or not the real package is installed."""
    ours = sys.modules[__name__]
    if sys.modules.get(_NAME) is ours:
        return
    if sys.modules.get(_NAME) is not None:
        folders = getattr(sys.modules[_NAME], "__path__", ())
    else:
        folders = getattr(find_spec(_NAME), "submodule_search_locations", None) or ()
    # Tools such as `onnxruntime.quantization` are plain Python, and work on top of this module.
    ours.__path__ = [*ours.__path__, *folders]
    parts = ("onnxruntime_pybind11_state", "_pybind_state", "onnxruntime_inference_collection")
    modules = {_NAME: ours, f"{_NAME}.capi": capi} | {f"{_NAME}.capi.{part}": _state for part in parts}
    _imports.take_over(modules | {f"{_NAME}.capi.build_and_package_info": capi.build_and_package_info})


def _real_package() -> ModuleType:
    """For the device "onnxruntime", which must not come back to Sporeling."""
    if _NAME not in _imports.displaced:
        ours = _imports.remove(_NAME)
        try:
            import_module(_NAME)
            _imports.displaced.update(_imports.remove(_NAME))
        finally:
            sys.modules.update(ours)
    return _imports.displaced[_NAME]
