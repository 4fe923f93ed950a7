"""Writes the code of one graph: its checks and its instructions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sporeling.backends.cpu.driver import branches, values
from sporeling.backends.cpu.driver.frame import Place, is_small
from sporeling.backends.cpu.driver.launches import NO_STEP, Row
from sporeling.backends.cpu.driver.storage import Storage, Storages, bound_by, storages_of
from sporeling.backends.cpu.driver.values import Held
from sporeling.backends.cpu.driver.writer import Writer
from sporeling.backends.cpu.generate import decline, lower
from sporeling.backends.cpu.instructions import Delegated, Instruction, Launch, LoweredStep, ReadDims, WriteDims
from sporeling.backends.cpu.watching import in_turn
from sporeling.backends.lowering.views import Buffer, View
from sporeling.backends.precisions import precision_of
from sporeling.graph import Graph, Node, Op, Value
from sporeling.graph.dims import LARGEST, symbols_of
from sporeling.ops.control import tail
from sporeling.ops.movement import Expand
from sporeling.runtime import native_layout as layout
from sporeling.runtime.program import Step

_LONGEST_IN_LINE = 150  # instructions

Handler = Callable[["Body", Any, Node, Sequence[Held]], Sequence[Place]]

HANDLERS: dict[type[Op], Handler] = {}  # of the operators that the driver runs itself; `Op` stands for all others


def handles(op: type[Op]) -> Callable[[Handler], Handler]:
    """Register `write(body, op, node, inputs)`, which binds the node's symbols and gives the places of its results."""
    return lambda write: HANDLERS.setdefault(op, write)


class Body:
    """The graph owns a reference to each of its inputs, but for the `borrowed` last ones. Its parameters are bound.

    With `returns`, it is the end of a function: that writes the return, unless a tail call takes its place.
    """

    def __init__(
        self,
        w: Writer,
        graph: Graph,
        inputs: Sequence[Place],
        *,
        borrowed: int = 0,
        returns: Callable[[Body], None] | None = None,
    ) -> None:
        self.w, self.graph, self.returns = w, graph, returns
        # An output that is an input, a constant or another output needs no copy here.
        computed = tuple(dict.fromkeys(value for value in graph.outputs if value.node is not None))
        lowered = lower(replace(graph, outputs=computed), w.shared)
        self._stretches = list(branches.stretches(lowered.steps, set(lowered.inputs)))
        if graph.is_watched:
            self._stretches = in_turn(self._stretches)
        self._storage = dict(zip((*graph.inputs, *computed), (*lowered.inputs, *lowered.outputs)))
        results = [self._storage[value] for value in graph.outputs if value.data is None]
        self._memory = Storages(w, self._stretches, dict(zip(lowered.inputs, inputs)), results)
        views = (n.op.within_limit(n.inputs[0].tensor, n.name) for n in graph.nodes if isinstance(n.op, Expand))
        self._checks = [*graph.checks, *dict.fromkeys(check for check in views if check.symbols)]
        self._unbound = set(graph.bound_symbols)
        self._time = -1
        self.step = NO_STEP
        for storage in lowered.inputs[: len(inputs) - borrowed]:
            self._memory.own(storage)

    def test_checks(self, *, from_inputs: bool = False) -> None:
        """Those whose symbols have become known."""
        ready = [check for check in self._checks if self._unbound.isdisjoint(check.symbols)]
        self._checks = [check for check in self._checks if not self._unbound.isdisjoint(check.symbols)]
        for check in ready:
            self.w.test(check, from_inputs=from_inputs)

    def write(self, destinations: Mapping[Value, Place] | None = None) -> None:
        """Outputs that kernels compute go straight to their `destinations`."""
        self.test_checks()
        self.let_go()
        self._memory.plan({self._storage[x]: place for x, place in (destinations or {}).items() if x.node is not None})
        for stretch in self._stretches:
            if len(stretch) > 1:
                self._write_fork(stretch)
            else:
                self._write_steps(stretch[0])
        self._time += 1
        self._memory.allocate(self._time)
        self.w.flush()
        if self.returns:
            self.returns(self)

    def results(self) -> list[Held]:
        """They last until `let_go`."""
        return [Held(value.type, self._memory.place(self._result_storage(value))) for value in self.graph.outputs]

    def let_go(self) -> None:
        """Release what no later instruction needs."""
        self._memory.release(self._time)

    def is_last_use(self, held: Held) -> bool:
        """Whether this graph's own reference to the block of `held` ends with the current instruction."""
        return self._memory.ends_at(self._time, held)

    def ends_function(self, node: Node) -> bool:
        return (
            self.returns is not None and node is tail(self.graph) and self._time == len(self._memory.instructions) - 1
        )

    def _result_storage(self, value: Value) -> Storage:
        if value.data is None:
            return self._storage[value]
        constant = View.whole(value.tensor, Buffer(value.data.nbytes, np.asarray(value.data, order="C")))
        return self.w.shared.constants.setdefault(value, constant).buffer

    def _write_steps(self, steps: branches.Branch) -> None:
        for step in steps:
            self._add_step(step)
            for position, instruction in enumerate(step.instructions):
                self._time += 1
                self._memory.allocate(self._time)
                self._write(instruction, step, is_first=position == 0)
                self.let_go()

    def _write_fork(self, stretch: branches.Stretch) -> None:
        w, spans = self.w, []
        w.flush()
        self._memory.allocate(self._time + 1)
        for branch in stretch:
            start = w.next_row
            for step in branch:
                self._add_step(step)
                for position, launch in enumerate(step.instructions):
                    assert isinstance(launch, Launch)
                    self._time += 1
                    w.launch(self._row(launch, step, position == 0))
            spans.append((-branches.cycles_of(branch), start, w.next_row))
        w.flush_as_fork([span[1:] for span in sorted(spans)])
        self.let_go()

    def _add_step(self, step: LoweredStep) -> None:
        last = step.instructions[-1 - len(step.after)]
        in_numpy = isinstance(last, Delegated) and type(last.node.op) not in HANDLERS
        reason = decline(step.nodes[0]) if in_numpy else None
        self.step = len(self.w.steps)
        self.w.steps.append(
            Step(step.name, step.kinds, "reference" if in_numpy else "cpu", precision_of(step.nodes), reason or "")
        )

    def _write(self, instruction: Instruction, step: LoweredStep, *, is_first: bool) -> None:
        w, frame = self.w, self.w.frame
        if isinstance(instruction, Launch):
            row = self._row(instruction, step, is_first)
            if w.shared.repeats and self._is_tiny(instruction):
                return w.launch_in_line(row, may_complain=bool(instruction.complaints))
            return w.launch(row)
        w.flush()
        if is_first:
            w.charge(self.step, calls=1)
        if isinstance(instruction, ReadDims):
            source = w.f.as_pointer(values.address(w, self._memory.held(instruction.source)), instruction.source.dtype)
            for position, symbol in enumerate(instruction.targets):
                frame[frame.slot_of(symbol)] = w.f.clamp(values.as_int64(source.load(position)), -LARGEST, LARGEST)
        elif isinstance(instruction, WriteDims):
            view = instruction.destination
            destination = w.f.as_pointer(values.address(w, self._memory.held(view)), view.dtype)
            for position, dim in enumerate(instruction.values):
                destination.store(frame.dim(dim).to(view.dtype), position)
        else:
            node = instruction.node
            handler = HANDLERS.get(type(node.op)) or HANDLERS[Op]
            places = handler(self, node.op, node, [self._memory.held(item) for item in instruction.inputs])
            for key, place in zip(storages_of(instruction.outputs), places, strict=True):
                self._memory.adopt(key, place)
        if bound := bound_by(instruction):
            self._unbound.difference_update(bound)
            self.test_checks()

    def _row(self, launch: Launch, step: LoweredStep, is_first: bool) -> Row:
        w, frame = self.w, self.w.frame
        failures = layout.OWN_FAILURES + len(w.failures)
        for complaint in launch.complaints:
            w.complaint(next((node for node in step.nodes if node.name == step.name), step.nodes[0]), complaint)
        if w.budget:
            w.budget.count_scratch(launch.scratch_bytes)
        # The work of a step that binds symbols is not known when it begins.
        costs = [cost if self._unbound.isdisjoint(symbols_of([cost])) else 0 for cost in (step.flops, step.traffic)]
        return Row(
            launch.kernel,
            failures,
            self.step if is_first else NO_STEP,
            frame.operand(launch.scratch_bytes, exact=True),
            frame.operand(launch.cycles),
            frame.operand(costs[0]),
            frame.operand(costs[1]),
            [
                values.operand(w, self._memory.held(x)) if isinstance(x, View) else frame.operand(x)
                for x in launch.arguments
            ],
        )

    def _is_tiny(self, launch: Launch) -> bool:
        """Whether reading its row would take longer than its work."""
        views = [view for view in launch.arguments if isinstance(view, View)]
        is_short = self.w.shared.module.definitions[launch.kernel].text.count("\n") <= _LONGEST_IN_LINE
        return (
            is_short and launch.scratch_bytes == 0 and all(is_small(view.size * view.dtype.itemsize) for view in views)
        )
