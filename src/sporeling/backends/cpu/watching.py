"""Lowers a graph with a call back into Python before and after each step. The kernels stay what they are."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from sporeling.backends.cpu.instructions import Delegated, Instruction, Lowered, LoweredStep
from sporeling.backends.cpu.lowering import Lowering
from sporeling.backends.lowering.fusion import Group
from sporeling.backends.lowering.views import View
from sporeling.graph import Node, TensorType, Value
from sporeling.graph.types import symbols_of_type
from sporeling.ops.labels import symbols_in
from sporeling.schedule.looks import Look


class WatchedLowering(Lowering):
    def run(self) -> Lowered:
        lowered = super().run()
        if lowered.steps and not lowered.steps[-1].nodes:  # it copies the outputs
            self._watch(lowered.steps[-1], self.graph.outputs, self.graph.outputs)
        return lowered

    def _lower(self, group: Group) -> LoweredStep:
        step = super()._lower(group)
        if step.instructions:
            inside = {value for node in step.nodes for value in node.outputs}
            self._watch(step, (x for node in step.nodes for x in node.inputs if x not in inside), group.last.outputs)
        return step

    def _watch(self, step: LoweredStep, inputs: Iterable[Value], outputs: Iterable[Value]) -> None:
        step.before, step.after = self._look(step, False, inputs), self._look(step, True, outputs)

    def _look(self, step: LoweredStep, is_after: bool, values: Iterable[Value]) -> list[Instruction]:
        self._step = LoweredStep("", ())
        shown = tuple(value for value in dict.fromkeys(values) if value.labels)
        known = self.graph.free_symbols.union(self.graph.parameters, *(symbols_of_type(x.type) for x in shown))
        labels = tuple(tuple(each for each in x.labels or () if symbols_in(each) <= known) for x in shown)
        node = Node(Look(is_after, step.kinds, labels), shown, (), step.name)
        self.emit(Delegated(node, tuple(map(self._dense, shown)), ()))
        return self._step.instructions

    def _dense(self, value: Value) -> View | Value:
        if not isinstance(value.type, TensorType):
            return value
        view = self.view(value)  # `contiguous` would offer its copy to later steps, and so change them
        return view if view.is_contiguous else self.copy(view, self.temporary(view.dtype, view.shape))


def in_turn(stretches: list[list[list[LoweredStep]]]) -> list[list[list[LoweredStep]]]:
    """The same steps in the same order, each between its two looks, and no two side by side."""
    steps = (step for stretch in stretches for branch in stretch for step in branch)
    return [[[replace(step, instructions=[*step.before, *step.instructions, *step.after]) for step in steps]]]
