"""Puts our interpreter into `tf.lite`: into the real TensorFlow when that is imported, or else into a stand-in."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from sporeling.compat._imports import stand_in, take_over

_NAME = "tensorflow"
_VERSION = "2.20.0"


def install(ours: ModuleType) -> None:
    if sys.modules.get(_NAME) is not None:
        _patch(sys.modules[_NAME], ours)
    elif not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder(ours))


class _Finder:
    """Also the loader of what it finds. TensorFlow takes seconds to import, so that is left to the program."""

    def __init__(self, ours: ModuleType) -> None:
        self._ours, self._is_searching = ours, False
        self._real_loader: Any = None

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != _NAME or self._is_searching:
            return None
        self._is_searching = True
        try:
            real = find_spec(name)
        finally:
            self._is_searching = False
        if real is not None and real.loader is not None:
            self._real_loader, real.loader = real.loader, self  # type: ignore[assignment]
            return real
        self._real_loader = None
        return ModuleSpec(name, self, origin="sporeling", is_package=True) if _asker_wants_lite() else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        if self._real_loader is None:
            _fill(module, self._ours)
        else:
            module.__loader__ = module.__spec__.loader = self._real_loader
            self._real_loader.exec_module(module)
            _patch(sys.modules[_NAME], self._ours)


def _asker_wants_lite() -> bool:
    """Installed libraries try the import to learn whether all of TensorFlow is there; a stand-in would mislead them."""
    frame: FrameType | None = sys._getframe()
    while frame and str(frame.f_globals.get("__name__")).startswith(("importlib", "sporeling.", "sitecustomize")):
        frame = frame.f_back
    file = Path(frame.f_code.co_filename if frame else "")
    if {"site-packages", "dist-packages"}.isdisjoint(file.parts) or not file.is_file():
        return True
    return any(use in file.read_bytes() for use in (b".lite", b"import lite"))


def _fill(tensorflow: ModuleType, ours: ModuleType) -> None:
    def missing(name: str) -> None:
        raise AttributeError(
            f"tensorflow.{name}: TensorFlow is not installed, and Sporeling has only tf.lite.Interpreter"
        )

    vars(tensorflow).update(__version__=_VERSION, __getattr__=missing)
    experimental = {"load_delegate": ours.load_delegate, "OpResolverType": ours.OpResolverType}
    packages = {"lite": {"Interpreter": ours.Interpreter}, "lite.experimental": experimental, "lite.python": {}}
    modules = {f"{_NAME}.{name}": stand_in(f"{_NAME}.{name}", **members) for name, members in packages.items()}
    take_over(modules | {f"{_NAME}.lite.python.interpreter": ours})


def _patch(tensorflow: ModuleType, ours: ModuleType) -> None:
    """TensorFlow's converter has taken its own interpreter by now, and keeps it."""
    places: list[Any] = [getattr(tensorflow, "lite", None), sys.modules.get(f"{_NAME}.lite.python.interpreter")]
    for place in filter(None, places):
        place.Interpreter = ours.Interpreter
