"""Makes `import` give our modules under other packages' names."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

_displaced: dict[str, ModuleType] = {}  # the real modules that have been imported


def take_over(modules: Mapping[str, ModuleType]) -> None:
    """Give each module under its dotted name; packages come before what is in them.

    A package that is not listed, but holds something that is, keeps its other modules if it is installed.
    """
    for name, module in modules.items():
        if sys.modules.get(name) is module:
            continue
        if sys.modules.get(name) is not None:
            _displaced.update(_remove(name))
            warnings.warn(
                f"{name} was imported before install(): code that already holds it keeps the real one, and only later "
                "imports get Sporeling's. Call install() first, or start the program with `sporeling exec`.",
                RuntimeWarning,
                stacklevel=3,
            )
        _enter(name, module)


def stand_in(name: str, /, **members: Any) -> ModuleType:
    """A package that holds only `members`."""
    module = module_from_spec(ModuleSpec(name, None, origin="sporeling", is_package=True))
    vars(module).update(members)
    return module


def real_folders(package: str) -> list[str]:
    """Where the installed package lies. It is not imported, which may load its library."""
    spec = PathFinder.find_spec(package)
    return list((spec and spec.submodule_search_locations) or ())


def real_package(name: str) -> ModuleType:
    """Load a package whose name has been taken over, and leave the name taken."""
    if name not in _displaced:
        if (spec := PathFinder.find_spec(name)) is None or spec.loader is None:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        ours = _remove(name)
        try:
            sys.modules[name] = module = module_from_spec(spec)
            spec.loader.exec_module(module)
            _displaced[name] = module
        finally:
            _remove(name)
            sys.modules.update(ours)
    return _displaced[name]


def _remove(package: str) -> dict[str, ModuleType]:
    """Take a package and its modules out of `sys.modules`."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if f"{name}.".startswith(f"{package}.")}


def _enter(name: str, module: ModuleType) -> None:
    package, _, last = name.rpartition(".")
    if package:
        if sys.modules.get(package) is None:
            _enter(package, stand_in(package, __path__=[] if "." in package else real_folders(package)))
        setattr(sys.modules[package], last, module)
    sys.modules[name] = module
