"""The two functions of each plan: one that measures what a run needs, and the run, which is a session's driver.

Both take a state and a boundary, and give 0, or 1 with the failure noted. See `driver/entry.py`.
"""

from __future__ import annotations

from typing import NamedTuple

from sporeling.aot.weights import DistinctWeights
from sporeling.backends.cpu.driver import entry, values
from sporeling.backends.cpu.driver.budget import Budget
from sporeling.backends.cpu.driver.frame import ZERO
from sporeling.backends.cpu.driver.heap import ALIGNMENT, HEADER_BYTES, WorkspaceModule
from sporeling.backends.cpu.driver.launches import Tables
from sporeling.backends.cpu.driver.writer import Writer
from sporeling.backends.cpu.ir import Index
from sporeling.backends.cpu.ir.system import put, words
from sporeling.backends.cpu.lowering import Shared
from sporeling.errors import UnsupportedError
from sporeling.graph import Dim, Graph
from sporeling.graph.dims import round_up, symbols_of
from sporeling.runtime import native_layout as layout

# A tensor of the boundary is the driver's three words, then these. One whose size depends on data has -1 bytes.
BYTES, BOX, SHAPE = range(3, 6)
# The answers of a measurement, in bytes of workspace.
FOR_BLOCKS, FOR_EACH_THREAD, ANSWERS = range(3)
THREAD_RECORD_BYTES = 8 * layout.WORKER_WORDS


class Routines(NamedTuple):
    measure: str
    run: str
    workspace: tuple[Dim, Dim]  # `FOR_BLOCKS` and `FOR_EACH_THREAD`
    is_counted: bool  # whether that is sure to be enough
    may_give_up_late: bool  # on an assumption that only the run can test


class Workshop:
    """What the plans of one program share."""

    def __init__(self, module: WorkspaceModule) -> None:
        self.module, self.weights = module, DistinctWeights()
        self.failures: list[tuple[str, str, str]] = []
        self._tables = Tables()

    def write(self, graph: Graph, outputs: int) -> Routines:
        """What follows the first `outputs` of the graph is the new state, which waits in the workspace."""
        w, first_failure = self._writer(), len(self.failures)
        w.budget = budget = Budget(entry.input_symbols(graph))
        run = entry.write_run(w, graph)
        if w.callbacks:
            listed = ", ".join(f"{node.name!r} ({node.op.kind})" for node in w.callbacks)
            raise UnsupportedError(f"cannot compile the model, because these nodes need NumPy or Python: {listed}")
        for value in graph.outputs[outputs:]:
            budget.count([[values.byte_size(value.type)]])
        each_thread = THREAD_RECORD_BYTES + HEADER_BYTES + round_up(budget.scratch, ALIGNMENT)
        workspace, assumptions = (ALIGNMENT + budget.blocks, each_thread), self._assumptions(first_failure)
        first_failure = len(self.failures)
        measure = self._write_measure(graph, workspace)
        return Routines(measure, run, workspace, budget.is_complete, self._assumptions(first_failure) < assumptions)

    def _assumptions(self, start: int) -> int:
        return sum(kind == "AssumptionFailed" for kind, *_ in self.failures[start:])

    def _writer(self) -> Writer:
        w = Writer(Shared(self.module), isolated=False)
        w.tables, w.weights, w.failures = self._tables, self.weights, self.failures
        return w

    def _write_measure(self, graph: Graph, workspace: tuple[Dim, Dim]) -> str:
        """It describes the outputs in the boundary, and leaves its answers where the state's `SHAPES` points."""
        w, known = self._writer(), entry.input_symbols(graph).keys()
        with w.f.at_entry():
            room = w.f.variable(w.state)  # until it is known how large the frame is
        w.frame, w.current.value = w.new_frame(), room.value
        w.frame[ZERO] = 0
        entry.read_inputs(w, graph)
        for check in graph.checks:
            if check.symbols <= known:
                w.test(check, from_inputs=True)

        def size(dim: Dim) -> Index:
            return w.frame.dim(dim) if symbols_of([dim]) <= known else -1

        for position, (value, is_known) in enumerate(zip(graph.outputs, entry.known_outputs(graph))):
            tensor = entry.tensor_at(w, len(graph.inputs) + position)
            put(tensor, entry.RANK, value.rank)
            put(tensor, BYTES, size(values.byte_size(value.type)) if is_known else -1)
            for axis, dim in enumerate(value.shape):
                put(tensor, SHAPE + axis, size(dim))
        for field, dim in enumerate(workspace):
            put(words(w.state.load(layout.SHAPES)), field, size(dim))
        w.f.leave(w.f.index(0))
        with w.f.at_entry():
            room.value = w.f.stack(w.frame.slots, w.state.dtype)
        return w.finish()
