"""Gives back to the CPU what would cost more to copy to a device than to compute."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from sporeling.graph import Graph, Node, Value
from sporeling.ops.indexing import Gather
from sporeling.ops.movement import Slice
from sporeling.schedule.backend import Backend, is_own
from sporeling.schedule.costs import crossing_values, elements, work_of
from sporeling.schedule.grouping import group
from sporeling.schedule.placement import Choices, Placement, place

# In arithmetic operations: what it takes to copy one element, and to make a call at all. Both are low, since the user
# has asked for the device.
_COPY, _CALL = 2, 32
_SMALL_PART = 8


def arrange(graph: Graph, choices: Choices, *, is_nested: bool) -> tuple[dict[Node, Placement], list[list[Node]]]:
    """The place of each node, and the groups in the order in which they run."""
    placements = place(graph, choices, is_nested=is_nested)
    groups, cpu = group(placements), choices.cpu
    if cpu is None or (len(groups) == 1 and not is_nested):
        return placements, groups
    if _pick_on_the_host(placements, choices, cpu, is_nested=is_nested):
        groups = group(placements)
    has_changed = False
    for nodes in groups:
        backend = placements[nodes[0]].backend
        if backend is None or is_own(backend):
            continue
        for island in _islands(graph, nodes):
            crossing = crossing_values(graph, island)
            work, copied = sum(map(work_of, island)), sum(map(elements, crossing))
            if work >= _COPY * copied + _CALL or not (is_nested or _has_neighbours(graph, island, crossing)):
                continue
            if any(choices.is_pinned(node, backend) or node.op.graphs or cpu.decline(node) for node in island):
                continue
            reason = f"{backend.name}: too little work to repay its copies"
            for node in island:
                placements[node] = Placement(cpu, "; ".join(filter(None, (placements[node].reason, reason))))
            has_changed = True
    return placements, group(placements) if has_changed else groups


def _pick_on_the_host(placements: dict[Node, Placement], choices: Choices, cpu: Backend, *, is_nested: bool) -> bool:
    """Cut a small part out of a value before it is copied, as a loop does with each item of a sequence."""
    moved = False
    for node, (backend, _) in placements.items():
        if backend is None or is_own(backend) or not isinstance(node.op, Gather | Slice):
            continue
        whole = node.inputs[0]
        is_on_host = is_own(placements[whole.node].backend) if whole.node in placements else is_nested
        is_small = whole.data is None and _SMALL_PART * elements(node.output) <= elements(whole)
        if is_on_host and is_small and not choices.is_pinned(node, backend) and cpu.decline(node) is None:
            placements[node], moved = Placement(cpu, f"{backend.name}: it would need a copy of the whole"), True
    return moved


def _has_neighbours(graph: Graph, island: set[Node], crossing: set[Value]) -> bool:
    """Whether it exchanges values with other nodes, and not only with the caller."""
    others = (node for x in crossing for node in (graph.users[x] if x.node in island else [x.node]))
    return any(node is not None and node not in island for node in others)


def _islands(graph: Graph, nodes: Sequence[Node]) -> Iterator[set[Node]]:
    """The parts of a group that hang together."""
    left = set(nodes)
    for first in nodes:
        if first in left:
            left.remove(first)
            island = [first]
            for node in island:  # which grows meanwhile
                readers = (user for value in node.outputs for user in graph.users.get(value, ()))
                for neighbour in (*(value.node for value in node.inputs), *readers):
                    if neighbour is not None and neighbour in left:
                        left.remove(neighbour)
                        island.append(neighbour)
            yield set(island)
