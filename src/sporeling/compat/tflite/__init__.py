"""LiteRT's `Interpreter` over `Session`. After `install()`, the usual imports of it give this one."""

from __future__ import annotations

import sys

from sporeling.compat import _imports
from sporeling.compat.tflite import _tensorflow
from sporeling.compat.tflite._interpreter import Delegate, Interpreter, OpResolverType, SignatureRunner, load_delegate

__all__ = ["Delegate", "Interpreter", "OpResolverType", "SignatureRunner", "install", "load_delegate"]

_VERSIONS = {"ai_edge_litert": "2.4.1", "tflite_runtime": "2.14.0"}


def install() -> None:
    """Take over `ai_edge_litert.interpreter`, `tflite_runtime.interpreter` and `tf.lite.Interpreter`."""
    _imports.take_over({f"{package}.interpreter": sys.modules[__name__] for package in _VERSIONS})
    for package, version in _VERSIONS.items():
        vars(sys.modules[package]).setdefault("__version__", version)
    _tensorflow.install(sys.modules[__name__])
