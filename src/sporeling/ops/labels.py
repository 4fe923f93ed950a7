"""Keeps the names of a model's tensors on the values that hold them, however passes lay those out."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from sporeling.graph import Expr, Graph, Label, Op, Value
from sporeling.graph.types import is_float
from sporeling.ops.elementwise import Cast
from sporeling.ops.interpret import apply_reference
from sporeling.ops.movement import Reshape, Slice, Transpose
from sporeling.ops.shapes import inverse_perm


def label(value: Value, labels: Iterable[Label]) -> None:
    """What `value` is only another form of gets them too, since a pass may yet cancel the way between the two."""
    while value.data is None:
        known = {each.name for each in value.labels or ()}
        if not (labels := [each for each in labels if each.name not in known]):
            return
        value.labels = (*(value.labels or ()), *labels)
        if value.node is None or not _is_another_form(value.node.op, value):
            return
        labels = [Label(name, (value.node.op, *moves)) for name, moves in labels]
        value = value.node.inputs[0]


def _is_another_form(op: Op, value: Value) -> bool:
    if isinstance(op, Cast) and value.node is not None:  # half precision is computed in float32
        source = value.node.inputs[0].dtype
        return is_float(source) and is_float(op.dtype) and op.dtype.itemsize < source.itemsize
    return isinstance(op, Transpose | Reshape | Slice)


def label_all(graph: Graph) -> None:
    """Mark every value as one to show, if under no name. One that a pass moved to another layout takes its source's."""
    for each in dict.fromkeys((graph, *(inner for node in graph.walk() for inner in node.op.graphs))):
        for value in each.inputs:
            value.labels = value.labels or ()
        for node in each.nodes:
            for value in node.outputs:
                value.labels = value.labels or _undone(node.op, node.inputs)


def _undone(op: Op, inputs: tuple[Value, ...]) -> tuple[Label, ...]:
    if isinstance(op, Transpose):
        back: Op = Transpose(inverse_perm(op.perm))
    elif isinstance(op, Reshape):
        back = Reshape(inputs[0].shape)
    else:
        return ()
    return tuple(Label(name, (back, *moves)) for name, moves in inputs[0].labels or ())


def symbols_in(label: Label) -> frozenset[Expr]:
    return frozenset[Expr]().union(*(move.symbols for move in label.moves))


def restored(label: Label, content: Any, symbols: Mapping[Expr, int]) -> Any:
    """The model's tensor, from the content of a value with this label."""
    for move in label.moves:
        (content,) = apply_reference(move.resolve(symbols), [content])
    return content
