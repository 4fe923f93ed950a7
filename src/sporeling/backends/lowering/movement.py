"""Operators that need no arithmetic: most are only another view of their input."""

from __future__ import annotations

from dataclasses import replace

from sporeling.backends.lowering.base import BaseLowering
from sporeling.graph import Dim, Node
from sporeling.ops.movement import Concat, Expand, Reshape, Slice, Transpose


def reshape(lowering: BaseLowering, op: Reshape, node: Node) -> None:
    lowering.define(node.output, lowering.reshaped(node.inputs[0], op.shape))


def transpose(lowering: BaseLowering, op: Transpose, node: Node) -> None:
    lowering.define(node.output, lowering.view(node.inputs[0]).transposed(op.perm))


def slice_(lowering: BaseLowering, op: Slice, node: Node) -> None:
    lowering.define(node.output, lowering.view(node.inputs[0]).sliced(op.starts, op.sizes, op.steps))


def expand(lowering: BaseLowering, op: Expand, node: Node) -> None:
    lowering.define(node.output, lowering.view(node.inputs[0]).broadcast(op.shape, symbols_stretch=True))


def concat(lowering: BaseLowering, op: Concat, node: Node) -> None:
    whole = lowering.home(node.output)
    start: Dim = 0
    for part in node.inputs:
        view = lowering.view(part)
        place = replace(whole.narrowed(op.axis, start, part.shape[op.axis]), shape=view.shape)
        if (view.buffer, view.offset, view.runs()) != (place.buffer, place.offset, place.runs()):
            lowering.copy(view, place)
        start += part.shape[op.axis]
