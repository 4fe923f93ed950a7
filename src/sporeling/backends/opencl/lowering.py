"""From a graph to OpenCL kernels and their launches."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from sporeling.backends.lowering.base import BaseLowering
from sporeling.backends.lowering.fusion import Group, fuse
from sporeling.backends.lowering.result import Result
from sporeling.backends.lowering.views import Buffer, View
from sporeling.backends.opencl.c_math import C_TYPES
from sporeling.backends.opencl.kernel import Kernel, Launch
from sporeling.backends.opencl.limits import Limits
from sporeling.backends.opencl.registry import GENERATORS, decline
from sporeling.errors import DeviceError
from sporeling.graph import Array, Dim, Graph, Node, Shape, TensorType, Value
from sporeling.graph.dims import symbols_of
from sporeling.graph.types import FLOAT16, FLOAT32
from sporeling.ops.elementwise import Elementwise
from sporeling.ops.low_precision import CompactMatMul
from sporeling.ops.products import MatMul
from sporeling.ops.symbolic import Bind
from sporeling.ops.windows import Conv

FAULT_WORDS = 4  # int32: the number of the complaint, the length of the axis, and the index in two halves
_PLAIN_GROUP = 64  # work-items of a kernel that shares nothing: whole warps and wavefronts everywhere
_LARGEST_HALF = float(np.finfo(np.float16).max)


class Table(NamedTuple):
    """Data that the host works out from `dims`, whenever they change."""

    dims: Shape
    make: Callable[..., Array]


@dataclass
class LoweredStep:
    name: str
    nodes: list[Node]
    launches: list[Launch] = field(default_factory=list)
    is_half: bool = False


@dataclass
class Lowered:
    graph: Graph
    inputs: list[Buffer]
    outputs: list[Buffer] = field(default_factory=list)  # each is filled by the steps, and holds nothing else
    steps: list[LoweredStep] = field(default_factory=list)
    sources: dict[str, str] = field(default_factory=dict)  # by the name of the kernel
    tables: dict[Buffer, Table] = field(default_factory=dict)
    fault: Buffer = field(default_factory=lambda: Buffer(4 * FAULT_WORDS))  # the first bad index of a run
    complaints: list[Node] = field(default_factory=list)  # the nodes that check indices, numbered from 1


class Lowering(BaseLowering):
    """What a generator works with. The float32 result of a node that `wants_half` may lie in a float16 view."""

    def __init__(self, graph: Graph, limits: Limits, wants_half: Callable[[str], bool] = lambda name: False) -> None:
        self.limits, self._wants_half = limits, wants_half
        for value in graph.inputs + graph.outputs:
            if not isinstance(value.type, TensorType) or value.dtype not in C_TYPES:
                raise DeviceError(f"OpenCL cannot hold {value.type}")
        for node in graph.nodes:
            if not isinstance(node.op, Bind):
                if reason := decline(node, limits):
                    raise DeviceError(f"node {node.name!r}: {reason}")
            elif node.inputs[0] not in graph.inputs:
                raise DeviceError(f"node {node.name!r}: a size would have to be read back from the device")
        super().__init__(graph, [part for group in _fused(graph) for part in _within_arguments(group, limits)], {})
        self.lowered = Lowered(graph, [self._views[value].buffer for value in graph.inputs])
        self.step = LoweredStep("", [])

    def weights(self, key: Hashable, make: Callable[[], Array]) -> View:
        """The constant of a product, which is float16 if the step is and its numbers fit."""

        def narrowed() -> Array:
            data = make()
            return data.astype(FLOAT16) if np.abs(data).max(initial=0) <= _LARGEST_HALF else data

        return self.constant((key, FLOAT16), narrowed) if self.step.is_half else self.constant(key, make)

    def table(self, type_: TensorType, dims: Shape, make: Callable[..., Array]) -> View:
        """`make(*dims)`, from the host. It may be longer than `type_` says."""
        if not symbols_of(dims):
            data = make(*dims)
            return View.whole(type_, self.constant((data.dtype, data.tobytes()), data.ravel).buffer)
        view = View.whole(type_)
        self.lowered.tables[view.buffer] = Table(dims, make)
        return view

    def home(self, value: Value) -> View:
        if self.step.is_half and value.dtype == FLOAT32 and value not in self.graph.outputs:
            return self.define(value, self.temporary(FLOAT16, value.shape))
        return super().home(value)

    def map(self, result: Result) -> None:
        from sporeling.backends.opencl.kernels.maps import write_map

        if result.destination.size != 0:
            write_map(self, result)

    @contextmanager
    def kernel(self, label: str, group_size: int | None = None, *, only_if: Dim = 1) -> Iterator[Kernel]:
        """Write a kernel, and launch it in the runs where `only_if` is 1 and not 0."""
        k = Kernel(group_size or min(_PLAIN_GROUP, self.limits.group_size))
        yield k
        k.groups *= only_if
        if k.groups != 0:
            launch, self.lowered.sources[launch.kernel] = k.finish(label)
            self.step.launches.append(launch)

    def run(self) -> Lowered:
        for group in self._groups:
            self._begin(LoweredStep((group.anchor or group.last).name, group.nodes, is_half=self._is_half(group)))
            self._lower(group)
        self._begin(LoweredStep("outputs", []))
        self.lowered.outputs = [self._output_buffer(value) for value in self.graph.outputs]
        self.lowered.steps = [step for step in self.lowered.steps if step.launches]
        return self.lowered

    def _is_half(self, group: Group) -> bool:
        """Layers with weights only: masks, scores and the sums of norms need the range of float32."""
        layer = group.anchor
        if layer is None or not isinstance(layer.op, Conv | MatMul | CompactMatMul):
            return False
        return layer.output.dtype == FLOAT32 and layer.inputs[1].data is not None and self._wants_half(layer.name)

    def _begin(self, step: LoweredStep) -> None:
        self.step = step
        self.lowered.steps.append(step)

    def _lower(self, group: Group) -> None:
        node = group.anchor
        if node is not None and not GENERATORS[type(node.op)].has_epilogue:
            return GENERATORS[type(node.op)].write(self, node.op, node)
        result = self.result_of(group, self.home(group.last.output))
        if node is None:
            self.map(result)
        elif result.destination.size != 0:
            GENERATORS[type(node.op)].write(self, node.op, node, result)


def _fused(graph: Graph) -> list[Group]:
    def has_epilogue(node: Node) -> bool:
        return not isinstance(node.op, Bind) and GENERATORS[type(node.op)].has_epilogue

    return [group for group in fuse(graph, lambda node: True, has_epilogue) if not isinstance(group.last.op, Bind)]


def _within_arguments(group: Group, limits: Limits) -> list[Group]:
    """Node by node, if the operands might need more than half of the bytes that a kernel's arguments may have."""
    if sum(16 + 4 * value.rank for value in group.operands) <= limits.argument_bytes // 2:
        return [group]
    return [Group(n, None, [n]) if isinstance(n.op, Elementwise) else Group(n, n) for n in group.nodes]
