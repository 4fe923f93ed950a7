"""Sets apart the work that the CPU can do while another device does its own. `runtime.overlap` then runs both."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from sporeling.graph import Node
from sporeling.schedule.backend import Backend
from sporeling.schedule.costs import work_of
from sporeling.schedule.grouping import dependencies
from sporeling.schedule.placement import Placement

LEAST_WORK = 5_000_000  # operations on each side; less does not repay a thread and one more subgraph


def side_by_side(
    groups: Sequence[list[Node]], placements: Mapping[Node, Placement], cpu: Backend | None
) -> list[list[Node]]:
    """The groups, where each of another device is followed by the neighbouring CPU nodes that are independent of it."""
    if cpu is None or len(groups) < 2:
        return list(groups)
    needs, done, waiting = dependencies(placements), list[list[Node]](), list(reversed(groups))

    def on_cpu(stack: list[list[Node]]) -> list[Node]:
        return stack[-1] if stack and placements[stack[-1][0]].backend is cpu else []

    while waiting:
        nodes = waiting.pop()
        if placements[nodes[0]].backend in (cpu, None) or not _is_much(nodes):
            done.append(nodes)
            continue
        before, after = on_cpu(done), on_cpu(waiting)
        needed, dependent = set[Node]().union(*(needs[node] for node in nodes)), set(nodes)
        for node in reversed(before):
            needed.update(needs[node] if node in needed else ())
        for node in after:
            dependent.update(() if dependent.isdisjoint(needs[node]) else [node])
        free = {node for node in before if node not in needed} | {node for node in after if node not in dependent}
        if not _is_much(list(free)):
            done.append(nodes)
            continue
        for stack, neighbours in ((done, before), (waiting, after)):
            if neighbours:
                rest = [node for node in neighbours if node not in free]
                stack[-1:] = [rest] if rest else []
        done += [nodes, [node for node in placements if node in free]]
    return done


def _is_much(nodes: Sequence[Node]) -> bool:
    return sum(map(work_of, nodes)) >= LEAST_WORK
