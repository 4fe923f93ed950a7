"""From a graph to kernels and their launches."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from sporeling.backends.cpu import registry
from sporeling.backends.cpu.instructions import Delegated, Instruction, Launch, Lowered, LoweredStep
from sporeling.backends.cpu.ir import Module
from sporeling.backends.cpu.kernel import Kernel
from sporeling.backends.lowering.base import BaseLowering
from sporeling.backends.lowering.costs import cost_of
from sporeling.backends.lowering.fusion import Group
from sporeling.backends.lowering.result import Result
from sporeling.backends.lowering.views import View
from sporeling.graph import Array, Dim, DType, Graph, Node, TensorType, Value
from sporeling.graph.dims import at_least
from sporeling.ops.elementwise import Cast
from sporeling.ops.products import Attention

if TYPE_CHECKING:
    from sporeling.backends.cpu.updates.repacking import Repacking


@dataclass
class Shared:
    """What all graphs of one program have in common: their kernels, and their constants."""

    module: Module
    constants: dict[Hashable, View] = field(default_factory=dict)
    findings: dict[Hashable, tuple[int, ...]] = field(default_factory=dict)
    repeats: bool = False  # whether the graph being lowered is in a loop or a function
    repacking: Repacking | None = None


class Lowering(BaseLowering):
    """What a generator works with: the views of values, new buffers and constants, and kernels to launch."""

    group: Group  # the one being lowered

    def __init__(self, shared: Shared, graph: Graph, groups: list[Group]) -> None:
        super().__init__(graph, groups, shared.constants)
        self.shared, self.target = shared, shared.module.target
        self._step = LoweredStep("", ())

    @cached_property
    def is_decoder(self) -> bool:
        """Whether the graph attends to a growing cache of keys. Then most of its runs are for one token."""
        attentions = (node for node in self.graph.nodes if isinstance(node.op, Attention))
        lengths = ([x.shape[-2] for x in node.inputs[:2]] for node in attentions)
        return any(not isinstance(keys - queries, int) and at_least(keys, queries) for queries, keys in lengths)

    def dense_rows(self, source: Value | View) -> View:
        """With adjacent elements along the last axis."""
        view = self.view(source) if isinstance(source, Value) else source
        return view if view.has_dense_rows else self.contiguous(view)

    def constant(self, key: Hashable, make: Callable[[], Array]) -> View:
        """The key must hold all that the data depends on: after an update of other weights, `make` is not called."""
        if (repacking := self.shared.repacking) is None or key in self._constants:
            return super().constant(key, make)
        packed = repacking.recall(key)
        view = super().constant(key, make if packed is None else lambda: packed)
        repacking.note(key, view.buffer)
        return view

    def finding(self, key: Hashable, find: Callable[[], tuple[int, ...]]) -> tuple[int, ...]:
        """Numbers that take a look at the weights in `key`, and are remembered as a `constant` is."""
        findings, repacking = self.shared.findings, self.shared.repacking
        if key not in findings:
            findings[key] = repacking.finding(key, find) if repacking else find()
        return findings[key]

    def emit(self, instruction: Instruction) -> None:
        self._step.instructions.append(instruction)

    @contextmanager
    def kernel(self, label: str, cycles: Dim = 0) -> Iterator[Kernel]:
        """Write a kernel, and launch it. `cycles` is its rough cost on one core."""
        k = Kernel(self.shared.module)
        yield k
        parallel = cycles if k.has_tasks else 0
        self.emit(Launch(k.finish(label), tuple(k.arguments), k.scratch_bytes, parallel, tuple(k.complaints)))

    def cast(self, source: View, dtype: DType) -> View:
        given, converted = Value(source.type), Value(TensorType(dtype, source.shape))
        node, destination = Node(Cast(dtype), (given,), (converted,), ""), self.temporary(dtype, source.shape)
        self.map(Result(destination, converted, None, (node,), {given: source}))
        return destination

    def map(self, result: Result) -> None:
        from sporeling.backends.cpu.kernels.maps import write_map

        if result.destination.size != 0:
            write_map(self, result)

    def staged(self, result: Result, write: Callable[[View], None]) -> None:
        """For a kernel that cannot use `result` as it is: `write` fills a contiguous view, and a map does the rest."""
        assert result.anchor is not None
        if not result.nodes and result.destination.is_contiguous:
            return write(result.destination)
        between = self.temporary(result.anchor.dtype, result.shape)
        write(between)
        self.map(
            Result(result.destination, result.final, None, result.nodes, {**result.operands, result.anchor: between})
        )

    def run(self) -> Lowered:
        inputs = tuple(self._views[value].buffer if value in self._views else value for value in self.graph.inputs)
        steps = [self._lower(group) for group in self._groups]
        self._step = LoweredStep("outputs", ())
        outputs = tuple(self._output_buffer(x) if isinstance(x.type, TensorType) else x for x in self.graph.outputs)
        return Lowered(self.graph, inputs, outputs, tuple(step for step in (*steps, self._step) if step.instructions))

    def _lower(self, group: Group) -> LoweredStep:
        nodes, anchor = tuple(group.nodes), group.anchor
        self.group = group
        self._step = LoweredStep((anchor or group.last).name, nodes)
        if anchor is None:
            self.map(self.result_of(group, self.home(group.last.output)))
        elif (found := registry.find(anchor.op)) is None or registry.decline(anchor):
            self._delegate(anchor)
            return self._step
        elif not found.has_epilogue:
            found.write(self, anchor.op, anchor)
        elif (destination := self.home(group.last.output)).size != 0:
            found.write(self, anchor.op, anchor, self.result_of(group, destination))
        inside = {value for node in nodes for value in node.outputs}
        self._step.reads, self._step.writes = (
            frozenset(self._views[value].buffer for value in values if value in self._views)
            for values in ({value for node in nodes for value in node.inputs} - inside, group.last.outputs)
        )
        self._step.flops, self._step.traffic = cost_of(nodes)
        return self._step

    def _delegate(self, node: Node) -> None:
        inputs = tuple(self.contiguous(v) if isinstance(v.type, TensorType) else v for v in node.inputs)
        outputs = tuple(self.allocate(v) if isinstance(v.type, TensorType) else v for v in node.outputs)
        self.emit(Delegated(node, inputs, outputs))
