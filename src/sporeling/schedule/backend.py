"""What a back end is, as the scheduler sees it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, runtime_checkable

from sporeling.graph import Graph, Node
from sporeling.runtime.program import OWN_DEVICES, Program

Progress = Callable[[str, int, int], None]  # what is being done, how much of it is done, how much there is


@runtime_checkable
class Backend(Protocol):
    name: str

    def decline(self, node: Node) -> str | None:
        """Why this back end cannot run `node`, or None if it can."""

    def compile(self, graph: Graph, progress: Progress | None = None) -> Program:
        """A program for a graph without free symbols, whose nodes this back end accepted.

        Symbols that no input has as a whole dimension come from a `Bind` and leave through a `Dims`, which every back
        end must run. An output may be an input, a constant or another output. If this raises, the nodes fall back.
        """


def is_own(backend: Backend | None) -> bool:
    """Whether it is generated code or NumPy. These work in the host's memory, and can call on other devices."""
    return backend is not None and backend.name in OWN_DEVICES
