"""Operators that need no arithmetic: views, concatenation, and dimensions as data."""

from __future__ import annotations

from sporeling.backends.cpu.instructions import ReadDims, WriteDims
from sporeling.backends.cpu.lowering import Lowering
from sporeling.backends.cpu.registry import generator
from sporeling.backends.lowering import movement
from sporeling.graph import Node
from sporeling.ops.movement import Concat, Expand, Reshape, Slice, Transpose
from sporeling.ops.symbolic import Bind, Dims

generator(Reshape, narrow=True)(movement.reshape)
generator(Transpose, narrow=True)(movement.transpose)
generator(Slice, narrow=True)(movement.slice_)
generator(Expand, narrow=True)(movement.expand)
generator(Concat, narrow=True)(movement.concat)


@generator(Dims)
def write_dims(lowering: Lowering, op: Dims, node: Node) -> None:
    lowering.emit(WriteDims(lowering.allocate(node.output), op.values))


@generator(Bind)
def read_dims(lowering: Lowering, op: Bind, node: Node) -> None:
    lowering.emit(ReadDims(lowering.contiguous(node.inputs[0]), op.targets))
