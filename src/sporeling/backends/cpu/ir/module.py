"""The functions and tables of one program."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from sporeling.backends.cpu.ir.function import Definition, Function
from sporeling.backends.cpu.target import Target


class Module:
    """Functions are named by their text, so equal ones are compiled once."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.has_system = True  # without one, the code starts no thread and asks for no memory
        self.definitions: dict[str, Definition] = {}
        self.routines: set[str] = set()  # the functions that are the same in every program
        self.on_definition: Callable[[str], None] | None = None  # is told the name of each finished function
        self._shared: dict[Hashable, str] = {}

    def shared(self, label: str, write: Callable[..., None], *settings: Hashable) -> str:
        """The name of the function that `write(function, *settings)` fills, written once for each setting."""
        key = (write, settings)
        if key not in self._shared:
            function = Function(self)
            write(function, *settings)
            self._shared[key] = function.finish(label)
        return self._shared[key]
