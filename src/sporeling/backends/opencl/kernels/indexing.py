"""Gathers and scatters. Every index is checked, and a bad one touches no memory."""

from __future__ import annotations

from collections.abc import Sequence

from sporeling.backends.lowering.axes import Axes
from sporeling.backends.lowering.result import Result
from sporeling.backends.lowering.selections import Selection, reduction_of, select, select_places
from sporeling.backends.opencl.kernel import Kernel, Output
from sporeling.backends.opencl.lowering import Lowering
from sporeling.backends.opencl.registry import generator
from sporeling.graph import Node
from sporeling.ops.indexing import Gather, GatherElements, GatherND, ScatterElements, ScatterND


def _checked_offset(k: Kernel, lowering: Lowering, node: Node, selection: Selection, at: Sequence[str]) -> str:
    """How far the indices at `at` move the data. The work-item ends at a bad one, and the first to do so reports it."""
    lowered = lowering.lowered
    lowered.complaints.append(node)
    fault, complaint = k.argument(lowered.fault, "__global int *"), k.argument(len(lowered.complaints))
    moves = []
    for pick in selection.picks:
        given, length = k.let(k.tensor(pick.indices).load(at).text, "long"), k.argument(pick.length)
        index = (
            k.let(f"{given} < 0 ? {given} + {length} : {given}", "long") if pick.indices.dtype.kind == "i" else given
        )
        with k.block(f"if ({index} < 0 || {index} >= {length})"):
            with k.block(f"if (atomic_cmpxchg({fault}, 0, {complaint}) == 0)"):
                k.line(f"{fault}[1] = {length};", f"((__global long *){fault})[1] = {given};")
            k.line("return;")
        moves.append(f"(int){index} * {k.dim(pick.stride)}")
    return " + ".join(moves) or "0"


@generator(Gather, GatherElements, GatherND, epilogue=True)
def gather(lowering: Lowering, op: Gather | GatherElements | GatherND, node: Node, result: Result) -> None:
    selection = select(op, *map(lowering.view, node.inputs))
    merge = Axes.merging([*selection.views, *result.views], range(node.output.rank))
    selection, result = selection.with_views(merge), result.with_views(merge)
    with lowering.kernel("gather") as k:
        data, at = k.tensor(selection.data), k.items(result.shape)
        offset = f"{data.offset(at)} + {_checked_offset(k, lowering, node, selection, at)}"
        Output(k, result).store(at, k.m.new(data.element(offset), data.dtype))


@generator(ScatterElements, ScatterND)
def scatter(lowering: Lowering, op: ScatterElements | ScatterND, node: Node) -> None:
    """Updates that may meet at one place belong to one work-item, which applies them in order."""
    given, indices, updates = map(lowering.view, node.inputs)
    copy = lowering.define(node.output, lowering.copy(given, lowering.temporary(node.output.dtype, given.shape)))
    selection = select_places(op, copy, indices)
    ordered = range(len(indices.shape) - 1) if isinstance(op, ScatterND) else [op.axis]
    apart = [axis for axis in range(len(updates.shape)) if axis not in ordered]
    axes = Axes(tuple((axis,) for axis in (*apart, *ordered)))
    selection, updates = selection.with_views(axes), axes(updates)
    with lowering.kernel("scatter") as k:
        data, source = k.tensor(selection.data, writes=True), k.tensor(updates)
        own, turns = k.items(updates.shape[: len(apart)]), updates.type.with_shape(updates.shape[len(apart) :])
        with k.loop(k.argument(turns.size)) as turn:
            at = [*own, *k.unravel(turn, turns.shape)]
            offset = k.let(f"{data.offset(at)} + {_checked_offset(k, lowering, node, selection, at)}")
            value = source.load(at)
            if op.reduction != "none":
                formula = reduction_of(op, data.dtype)
                value = formula.compute(k.m, k.m.new(data.element(offset), data.dtype), value)
            data.store(offset, value)
