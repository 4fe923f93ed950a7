"""`sporeling exec` puts this folder on PYTHONPATH, so Python runs this file in the program and in its children.

Nothing of Sporeling's is imported until the program asks for one of the names: it may want to set NumPy's environment
variables first.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

_DROP_INS = {"onnxruntime": "onnxruntime", "mindspore_lite": "mindspore_lite"}
_DROP_INS |= dict.fromkeys(("ai_edge_litert", "tflite_runtime", "tensorflow"), "tflite")


class _Installer:
    """Finds each name once, and loads it by calling its drop-in's `install()`."""

    def __init__(self) -> None:
        self._waiting = dict(_DROP_INS)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._waiting or find_spec("sporeling") is None:  # a child may be another Python
            return None
        if name == "tensorflow":  # of which the drop-in replaces only a part, through a finder of its own
            self._install(name)
            return find_spec(name)
        return ModuleSpec(name, self, origin="sporeling", is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        del sys.modules[placeholder.__name__]
        self._install(placeholder.__name__)

    def _install(self, name: str) -> None:
        self._waiting = {other: module for other, module in self._waiting.items() if module != _DROP_INS[name]}
        import_module(f"sporeling.compat.{_DROP_INS[name]}").install()


def _run_the_hidden_one() -> None:
    """The environment may have a `sitecustomize` of its own."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    ours = sys.modules.pop(__name__)
    try:
        if find_spec(__name__) is not None:
            import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Installer())
    _run_the_hidden_one()
