"""Translates subgraphs, operator by operator."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from sporeling.errors import ModelError
from sporeling.formats.names import Names
from sporeling.formats.tflite.file import Operator, Subgraph, Tensor, blaming
from sporeling.formats.tflite.kernels import kernel_row
from sporeling.formats.tflite.quantization import as_signed, to_real, to_stored
from sporeling.formats.tflite.table import TABLE, Row
from sporeling.graph import UnknownType, Value
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.custom import Kernels

_DEEPEST = 32  # subgraphs inside one another


@dataclass(frozen=True)
class Handle:
    """Names a variable or a hash table. Handles are followed while reading, and never reach the graph."""

    name: str


Item: TypeAlias = Value | Handle


@dataclass
class Scope:
    """What outlives an operator. A variable is known by its handle or, as a recurrent layer's state, by its tensor."""

    variables: dict[Hashable, Value] = field(default_factory=dict)
    tables: dict[Handle, tuple[Value, Value]] = field(default_factory=dict)
    running: list[Subgraph] = field(default_factory=list)
    kernels: Kernels = field(default_factory=dict)

    def fork(self) -> Scope:
        """For a branch or a loop's body, whose assignments stay its own."""
        return Scope(dict(self.variables), self.tables, list(self.running), self.kernels)

    def call(self, b: GraphBuilder, subgraph: Subgraph, arguments: Sequence[Item]) -> list[Item]:
        if len(arguments) != len(subgraph.inputs):
            raise ModelError(f"subgraph {subgraph.name!r} takes {len(subgraph.inputs)} inputs, got {len(arguments)}")
        return self.run(b, subgraph, dict(zip(subgraph.inputs, arguments)), subgraph.outputs)

    def run(self, b: GraphBuilder, subgraph: Subgraph, known: dict[Tensor, Item], wanted: list[Tensor]) -> list[Item]:
        if subgraph in self.running or len(self.running) > _DEEPEST:
            raise ModelError(f"subgraph {subgraph.name!r} runs itself, or lies more than {_DEEPEST} deep")

        def read(tensor: Tensor) -> Item:
            if tensor not in known and tensor in self.variables:
                return self.variables[tensor]
            if tensor not in known:
                if tensor.data is None:
                    raise ModelError(f"tensor {tensor.name!r} is read before it is written")
                known[tensor] = b.constant(tensor.data, name=tensor.name)
            return known[tensor]

        origin = b.origin
        self.running.append(subgraph)
        for op in subgraph.operators:
            b.begin(op.name, len(op.inputs))
            with blaming(f"node {op.name!r} ({op.kind})"):
                results = self._translate(b, op, [read(tensor) if tensor else None for tensor in op.inputs])
            for tensor, result in zip(op.outputs, results):
                known[tensor] = result
                if isinstance(result, Value) and result.node is not None and not result.name:
                    result.name = tensor.name
            Names.note(b, "", ((tensor.name, known.get(tensor)) for tensor in op.inputs if tensor))
            Names.note(b, op.name, ((tensor.name, known[tensor]) for tensor in op.outputs))
        self.running.pop()
        b.origin = origin
        return [read(tensor) for tensor in wanted]

    def _translate(self, b: GraphBuilder, op: Operator, inputs: list[Item | None]) -> Sequence[Item]:
        row = kernel_row(self.kernels[op.kind], op, _apply) if op.kind in self.kernels else TABLE[op.kind]
        row.check_inputs(inputs)
        if row.scoped:
            return _counted(row.translate(b, self, *inputs, **row.options(op)), len(op.outputs))
        updated = [tensor for index, tensor in enumerate(op.inputs) if index in row.updates and tensor]
        given = values(item for item in inputs if item is not None)
        targets = op.outputs + updated
        results = b.attempt(
            op.kind,
            lambda builder, present: _apply(builder, row, op, present, targets),
            given,
            lambda: [UnknownType(tensor.dtype) for tensor in targets],
        )
        self.variables.update(pair for pair in zip(updated, results[len(op.outputs) :]) if pair[0] in self.variables)
        return results


def values(items: Iterable[Item]) -> list[Value]:
    found = []
    for item in items:
        if isinstance(item, Handle):
            raise ModelError(f"expected a tensor, got the handle of {item.name}")
        found.append(item)
    return found


def _apply(b: GraphBuilder, row: Row, op: Operator, present: Sequence[Value], targets: list[Tensor]) -> list[Value]:
    def prepare(x: Value, tensor: Tensor) -> Value:
        x = as_signed(b, x, tensor, op) if row.weighted else x
        # Wider integers are indices, or biases, which their operators scale.
        return x if row.raw or tensor.dtype.itemsize > 2 else to_real(b, x, tensor)

    remaining = iter(present)
    inputs = [tensor and prepare(next(remaining), tensor) for tensor in op.inputs]
    results = values(_counted(row.translate(b, op, *inputs, **row.options(op)), len(targets)))
    return [to_stored(b, result, tensor) for result, tensor in zip(results, targets)]


def _counted(result: Item | Sequence[Item], expected: int) -> Sequence[Item]:
    results = result if isinstance(result, Sequence) else [result]
    if len(results) != expected:
        raise ModelError(f"it gives {len(results)} results, but the file expects {expected}")
    return results
