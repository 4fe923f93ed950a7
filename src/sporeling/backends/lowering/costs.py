"""What a profile says of the work of nodes that run as one kernel."""

from __future__ import annotations

from collections.abc import Sequence

from sporeling.graph import Dim, Node


def cost_of(nodes: Sequence[Node]) -> tuple[Dim, Dim]:
    """Operations, and bytes read and written. Only the last node's results reach memory."""
    inside = {value for node in nodes for value in node.outputs}
    moved = {value: value.tensor for last in nodes[-1:] for value in last.outputs}
    flops: Dim = 0
    for node in nodes:
        types = [value.tensor for value in node.inputs]
        flops += node.op.flops(*types)
        moved.update(pair for pair in zip(node.inputs, node.op.parts_read(*types)) if pair[0] not in inside)
    return flops, sum(type_.size * type_.dtype.itemsize for type_ in moved.values())
