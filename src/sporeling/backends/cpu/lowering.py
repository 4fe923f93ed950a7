"""From a graph to kernels and their launches."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from sporeling.backends.cpu import registry
from sporeling.backends.cpu.fusion import Group
from sporeling.backends.cpu.homes import find_homes
from sporeling.backends.cpu.instructions import Delegated, Instruction, Launch, Lowered, LoweredStep
from sporeling.backends.cpu.ir import Module
from sporeling.backends.cpu.kernel import Kernel
from sporeling.backends.cpu.result import Result, at_least_1d
from sporeling.backends.cpu.views import Buffer, View
from sporeling.graph import Array, Dim, DType, Graph, Node, Shape, TensorType, Value
from sporeling.ops.elementwise import Cast
from sporeling.ops.indexing import Gather

if TYPE_CHECKING:
    from sporeling.backends.cpu.repacking import Repacking


@dataclass
class Shared:
    """What all graphs of one program have in common: their kernels, and their constants."""

    module: Module
    constants: dict[Hashable, View] = field(default_factory=dict)
    repeats: bool = False  # whether the graph being lowered is in a loop or a function
    repacking: Repacking | None = None


class Lowering:
    """What a generator works with: the views of values, new buffers and constants, and kernels to launch."""

    group: Group  # the one being lowered

    def __init__(self, shared: Shared, graph: Graph, groups: list[Group]) -> None:
        self.shared, self.graph, self.target = shared, graph, shared.module.target
        self._groups = groups
        self._homes = find_homes(graph, groups)
        self._views = {value: View.whole(value.tensor) for value in graph.inputs if isinstance(value.type, TensorType)}
        self._copies: dict[View, View] = {}
        self._filled: set[Buffer] = set()  # by this graph's steps, and so free to serve as an output
        self._step = LoweredStep("", ())

    def view(self, value: Value) -> View:
        """With any strides."""
        data = value.data
        return self._views[value] if data is None else self.constant(value, lambda: data)

    def contiguous(self, source: Value | View) -> View:
        view = self.view(source) if isinstance(source, Value) else source
        if view.is_contiguous:
            return view
        if view not in self._copies:
            self._copies[view] = self.copy(view, self.temporary(view.dtype, view.shape))
        return self._copies[view]

    def dense_rows(self, source: Value | View) -> View:
        """With adjacent elements along the last axis."""
        view = self.view(source) if isinstance(source, Value) else source
        return view if view.has_dense_rows else self.contiguous(view)

    def reshaped(self, source: Value | View, shape: Shape) -> View:
        view = self.view(source) if isinstance(source, Value) else source
        result = view.reshaped(shape) or self.contiguous(view).reshaped(shape)
        assert result is not None
        return result

    def constant(self, key: Hashable, make: Callable[[], Array]) -> View:
        """Data that goes with the weights, made once for each key.

        The key must hold all that the data depends on: after an update of other weights, `make` is not called again.
        """
        if key not in self.shared.constants:
            repacking = self.shared.repacking
            packed = repacking.recall(key) if repacking else None
            data = np.asarray(make(), order="C") if packed is None else packed
            buffer = Buffer(data.nbytes, data)
            self.shared.constants[key] = View.whole(TensorType(data.dtype, data.shape), buffer)
            if repacking:
                repacking.note(key, buffer)
        return self.shared.constants[key]

    def finding(self, key: Hashable, find: Callable[[], tuple[int, ...]]) -> tuple[int, ...]:
        """Numbers that take a look at the weights in `key`, and are remembered as a `constant` is."""
        return self.shared.repacking.finding(key, find) if self.shared.repacking else find()

    def temporary(self, dtype: DType, shape: Shape) -> View:
        view = View.whole(TensorType(dtype, shape))
        self._filled.add(view.buffer)
        return view

    def allocate(self, value: Value) -> View:
        """A contiguous place for a result."""
        return self.define(value, self.temporary(value.dtype, value.shape))

    def home(self, value: Value) -> View:
        """A place for a result, with any strides: where its readers would have it."""
        if value not in self._homes:
            return self.allocate(value)
        self._filled.add(self._homes[value].buffer)
        return self.define(value, self._homes[value])

    def define(self, value: Value, view: View) -> View:
        self._views[value] = view
        return view

    def emit(self, instruction: Instruction) -> None:
        self._step.instructions.append(instruction)

    @contextmanager
    def kernel(self, label: str, cycles: Dim = 0) -> Iterator[Kernel]:
        """Write a kernel, and launch it. `cycles` is its rough cost on one core."""
        k = Kernel(self.shared.module)
        yield k
        parallel = cycles if k.has_tasks else 0
        self.emit(Launch(k.finish(label), tuple(k.arguments), k.scratch_bytes, parallel, tuple(k.complaints)))

    def copy(self, source: View, destination: View) -> View:
        """`source` broadcasts to the shape of `destination`."""
        self.map(Result.copy(source, destination))
        return destination

    def cast(self, source: View, dtype: DType) -> View:
        given, converted = Value(source.type), Value(TensorType(dtype, source.shape))
        node, destination = Node(Cast(dtype), (given,), (converted,), ""), self.temporary(dtype, source.shape)
        self.map(Result(destination, converted, None, (node,), {given: source}))
        return destination

    def map(self, result: Result) -> None:
        """Compute a result that has no anchor."""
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

    def result_of(self, group: Group, destination: View) -> Result:
        anchor = group.anchor.output if group.anchor else None
        shape = destination.shape if anchor is None else anchor.shape
        operands = {value: at_least_1d(self.view(value).broadcast(shape)) for value in group.operands}
        final = group.last.output
        return Result(at_least_1d(destination.broadcast(shape)), final, anchor, tuple(group.elementwise), operands)

    def run(self) -> Lowered:
        inputs = tuple(self._views[value].buffer if value in self._views else value for value in self.graph.inputs)
        steps = [self._lower(group) for group in self._groups]
        self._step = LoweredStep("outputs", ())
        outputs = tuple(self._output(value) for value in self.graph.outputs)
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
        touched = {value for node in nodes for value in node.inputs} - inside | set(group.last.outputs)
        self._step.reads, self._step.writes = (
            frozenset(self._views[value].buffer for value in values if value in self._views)
            for values in (touched - inside, group.last.outputs)
        )
        self._step.flops = sum(node.op.flops(*(value.type for value in node.inputs)) for node in nodes)
        if anchor and isinstance(anchor.op, Gather):  # it reads no more of its table than it writes
            touched = touched - {anchor.inputs[0]} | {Value(anchor.output.type)}
        self._step.traffic = sum(value.size * value.dtype.itemsize for value in touched)
        return self._step

    def _delegate(self, node: Node) -> None:
        inputs = tuple(self.contiguous(v) if isinstance(v.type, TensorType) else v for v in node.inputs)
        outputs = tuple(self.allocate(v) if isinstance(v.type, TensorType) else v for v in node.outputs)
        self.emit(Delegated(node, inputs, outputs))

    def _output(self, value: Value) -> Buffer | Value:
        if not isinstance(value.type, TensorType):
            return value
        view = self.view(value)
        is_whole = view.is_contiguous and view.offset == 0 and view.buffer.size == view.size * view.dtype.itemsize
        if not is_whole or view.buffer not in self._filled:
            view = self.copy(view, self.temporary(view.dtype, view.shape))
        self._filled.remove(view.buffer)
        return view.buffer
