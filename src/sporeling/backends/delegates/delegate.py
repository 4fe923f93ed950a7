"""What all delegates share: asking the runtime what it supports, and having it build a subgraph."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import onnx

from sporeling.backends.delegates import operators as operators  # fills the writer's table
from sporeling.backends.delegates.program import DelegateProgram, Engine, brief
from sporeling.backends.delegates.writer import RULES, Unwritable, Writer, Written
from sporeling.errors import DeviceError
from sporeling.graph import Graph, Node, TensorType
from sporeling.ops.interpret import Symbols
from sporeling.schedule.backend import Progress
from sporeling.schedule.copying import Copy

_LARGEST_MESSAGE = 1 << 30  # bytes of weights; protobuf stops at twice this


class Delegate:
    """A subclass speaks to one runtime."""

    name: str
    kind: str | None = None  # "gpu" or "npu", for the tags in a model's file and for balancing
    precision = "fp32"
    checks_indices = False
    gains_from_fixed_shapes = False
    largest_integer: int | None = None  # if the runtime narrows int64

    def __init__(self) -> None:
        self._answers: dict[Hashable, str | None] = {}

    def ask(self, model: bytes | str) -> str | None:
        """Why the runtime cannot run all of this model. It may raise instead."""
        raise NotImplementedError

    def build(self, model: bytes | str) -> Engine:
        raise NotImplementedError

    def decline(self, node: Node) -> str | None:
        values = node.inputs + node.outputs
        if type(node.op) not in RULES:
            return f"{node.op.kind} cannot be handed over as ONNX"
        for value in values:
            if not isinstance(value.type, TensorType) or value.dtype.kind not in "biuf" or value.dtype.isbuiltin != 1:
                return f"{value.type} cannot be handed over"
            if value.size == 0:
                return "one of its tensors is empty"
        alone = Copy(value for value in node.inputs if value.data is None)
        alone.add(node.op, node.inputs, node.outputs, node.name)
        try:
            model = Writer(alone.finish(node.outputs, (), ()), checks_indices=self.checks_indices).write().model
        except Unwritable as reason:
            return str(reason)
        question = _outline(model, exact=self.kind == "npu")
        if question not in self._answers:
            self._answers[question] = self._answer(model)
        return self._answers[question]

    def compile(self, graph: Graph, progress: Progress | None = None) -> DelegateProgram:
        if progress:
            progress(f"building for {self.name}", 0, 0)
        return DelegateProgram(self, graph, *self.engine(graph, {}))

    def engine(self, graph: Graph, fixed: Symbols) -> tuple[Written, Engine]:
        try:
            written = Writer(graph, checks_indices=self.checks_indices, fixed=fixed).write()
            with _handed_over(written.model) as model:
                return written, self.build(model)
        except Exception as error:
            raise DeviceError(brief(error)) from error

    def _answer(self, model: onnx.ModelProto) -> str | None:
        try:
            with _handed_over(model) as handed:
                return self.ask(handed)
        except Exception as error:  # runtimes have no common kind of error
            return brief(error)


def _outline(model: onnx.ModelProto, *, exact: bool) -> Hashable:
    """What a runtime's answer depends on. Asking is slow, and sizes matter only where memory is tight."""
    graph, tensors = model.graph, (port.type.tensor_type for port in model.graph.input)
    given = [(each.elem_type, [dim.dim_value for dim in each.shape.dim]) for each in tensors]
    given += [(each.data_type, list(each.dims)) for each in graph.initializer]
    kinds = ((dtype, *(size if exact else size > 0 for size in shape)) for dtype, shape in given)
    nodes = (
        (node.op_type, *(a.SerializeToString() for a in node.attribute if exact or a.name != "group"))
        for node in graph.node
    )
    return (*kinds, *nodes)


@contextmanager
def _handed_over(model: onnx.ModelProto) -> Iterator[bytes | str]:
    """The model's bytes, or the path of one that is too large for them."""
    if sum(len(tensor.raw_data) for tensor in model.graph.initializer) < _LARGEST_MESSAGE:
        yield model.SerializeToString()
        return
    with tempfile.TemporaryDirectory(prefix="sporeling-", ignore_cleanup_errors=True) as folder:
        onnx.save_model(model, path := os.path.join(folder, "model.onnx"), save_as_external_data=True)
        yield path
