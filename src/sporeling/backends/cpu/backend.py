"""The CPU back end as the scheduler sees it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from sporeling.backends import lineage
from sporeling.backends.cpu.driver import HANDLERS, make_callback, write_driver
from sporeling.backends.cpu.generate import decline
from sporeling.backends.cpu.ir import NATIVE_DTYPES, Module, is_narrow
from sporeling.backends.cpu.target import Target, host_target
from sporeling.backends.cpu.toolchain.compiler import Compilation, Compiled
from sporeling.backends.cpu.toolchain.link import link
from sporeling.backends.cpu.updates.notes import Notes
from sporeling.backends.cpu.updates.repacking import Repacking
from sporeling.errors import UnsupportedError
from sporeling.graph import Graph, ListType, Node, OptionalType, TensorType, Type
from sporeling.graph.dims import symbols_of
from sporeling.runtime.native import NativeProgram
from sporeling.runtime.native_layout import HIGHEST_RANK
from sporeling.runtime.program import Image
from sporeling.schedule.backend import Progress


class CpuBackend:
    name = "cpu"

    def __init__(self, target: Target | None = None) -> None:
        self.target = target or host_target()

    def decline(self, node: Node) -> str | None:
        if type(node.op) not in HANDLERS:
            ranks = [
                value.rank for value in node.outputs if isinstance(value.type, TensorType) and symbols_of(value.shape)
            ]
            too_high = max(ranks, default=0) > HIGHEST_RANK
            return f"generated code cannot hold a varying shape of rank {max(ranks)}" if too_high else decline(node)
        inside = [node, *(inner for graph in node.op.graphs for inner in graph.walk())]
        graphs = {graph for each in inside for graph in each.op.graphs}
        for holder in (*inside, *graphs):
            for value in holder.inputs + holder.outputs:  # type: ignore[attr-defined]
                if not _can_hold(value.type):
                    return f"generated code cannot hold {value.type}"
        return None

    def compile(self, graph: Graph, progress: Progress | None = None) -> NativeProgram:
        return NativeProgram(*self.build(graph, progress))

    def build(
        self, graph: Graph, progress: Progress | None = None, *, isolated: bool = False
    ) -> tuple[Image, Callable[..., Any] | None]:
        """What `NativeProgram` takes. The target need not be this machine."""
        for value in graph.inputs + graph.outputs:
            if value.is_unknown or value.dtype.hasobject:
                raise UnsupportedError(f"generated code cannot hold {value.type}")
        module, (repacking, objects) = Module(self.target), self._inheritance()
        with Compilation(module, objects) as compilation:
            driver = write_driver(graph, module, isolated=isolated, repacking=repacking)
            weights = driver.weights.gather()
            linked = compilation.with_numbers(link(compilation.finish(driver.entries.values(), progress)))
        entries = {role: linked.symbols[name] for role, name in driver.entries.items()}
        image = Image({**driver.metadata, "entries": entries, "imports": linked.imports}, linked.code, weights)
        if repacking:
            image = image._replace(notes=Notes(self._machine, compilation.objects, repacking.ledger).to_bytes())
        needs_python = driver.callbacks or driver.kept
        return image, partial(make_callback, driver.callbacks, driver.kept) if needs_python else None

    @property
    def _machine(self) -> str:
        return f"{self.target.triple} {self.target.cpu} {self.target.features} {self.target.vector_bytes}"

    def _inheritance(self) -> tuple[Repacking | None, list[Compiled]]:
        """The packed weights and the objects of the program that this one replaces."""
        if (line := lineage.current.get()) is None:
            return None, []
        earlier = next(line.earlier, None)
        if earlier is None or (notes := Notes.of(earlier.notes)) is None or notes.machine != self._machine:
            return Repacking(line), []
        return Repacking(line, notes.ledger, earlier.weights), notes.objects


def _can_hold(type_: Type) -> bool:
    match type_:
        case TensorType(dtype, shape) | ListType(dtype, shape):
            return (dtype in NATIVE_DTYPES or is_narrow(dtype)) and len(shape or ()) <= HIGHEST_RANK
        case OptionalType(item):
            return _can_hold(item)
    return False
