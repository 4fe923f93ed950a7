"""Shares out the branches of a fork between the CPU and another device, so that both finish at about one time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from sporeling.graph import Graph, Node, Value
from sporeling.schedule.backend import Backend, is_own
from sporeling.schedule.branches import LEAST_WORK
from sporeling.schedule.costs import crossing_values, elements, work_of
from sporeling.schedule.forks import split
from sporeling.schedule.grouping import dependencies, group
from sporeling.schedule.placement import Choices, Placement
from sporeling.schedule.speeds import Speed, measure

_LEAST_GAIN = 1 / 8
_HAND_OVER = 1e-4  # seconds, to start a thread and wait for it


class _Branch(NamedTuple):
    nodes: list[Node]
    side: int  # 0 for the CPU, 1 for the device
    may_move: bool


def balanced(graph: Graph, placements: dict[Node, Placement], choices: Choices) -> list[list[Node]] | None:
    """Moves branches in `placements`, if any. Gives the groups, with each fork's two sides as neighbours."""
    cpu, device = choices.cpu, next((each for each in choices.backends if _is_worth_sharing_with(each, choices)), None)
    if cpu is None or device is None:
        return None
    groups: list[list[Node]] = []
    between: dict[Node, Placement] = {}
    for branches in _stretches(placements):
        sides = _shared_out(graph, branches, (cpu, device), placements, choices) if len(branches) > 1 else None
        if sides is None:
            between |= {node: placements[node] for nodes in branches for node in nodes}
            continue
        for backend, nodes in zip((cpu, device), sides):
            moved = (node for node in nodes if placements[node].backend is not backend)
            placements |= dict.fromkeys(
                moved, Placement(backend, f"to balance the branches over cpu and {device.name}")
            )
        groups += [*group(between), *reversed(sides)]
        between = {}
    return groups + group(between) if groups else None


def _is_worth_sharing_with(backend: Backend, choices: Choices) -> bool:
    """A device that is the same processor has no time to add."""
    is_apart = getattr(backend, "kind", None) in ("gpu", "npu") and choices.threads > 1
    return not is_own(backend) and (is_apart if choices.parallel_branches is None else choices.parallel_branches)


def _stretches(placements: Mapping[Node, Placement]) -> Iterator[list[list[Node]]]:
    nodes = list(placements)
    places = {node: place for place, node in enumerate(nodes)}
    needs = [{places[source] for source in sources} for sources in dependencies(placements).values()]
    for branches in split(needs, list(map(work_of, nodes)), 2 * LEAST_WORK, 1 - _LEAST_GAIN):
        yield [[nodes[place] for place in branch] for branch in branches]


def _shared_out(
    graph: Graph,
    fork: list[list[Node]],
    pair: tuple[Backend, Backend],
    placements: Mapping[Node, Placement],
    choices: Choices,
) -> tuple[list[Node], list[Node]] | None:
    """The nodes for the CPU and those for the device, if that is better than what they have."""
    branches = []
    for nodes in fork:
        sides = [side for side in (0, 1) if all(placements[node].backend is pair[side] for node in nodes)]
        if not sides or any(node.op.binds for node in nodes):
            return None
        branches.append(_Branch(nodes, sides[0], all(_may_move(node, pair[1 - sides[0]], choices) for node in nodes)))
    if not any(branch.may_move for branch in branches):
        return None
    near, far = (_speed_of(backend, choices) for backend in pair)
    if near is None or far is None:
        return None
    inner = [[_seconds(branch.nodes, speed) for speed in (near, far)] for branch in branches]
    copies = [_bytes(crossing_values(graph, branch.nodes)) * far.copied_byte for branch in branches]
    costs = [(here, there + copy) for (here, there), copy in zip(inner, copies)]
    chosen, seconds = _assigned(branches, costs)
    if len(set(chosen)) == 1 and choices.parallel_branches:
        movable = (i for i, branch in enumerate(branches) if branch.may_move)
        chosen[min(movable, key=lambda i: costs[i][1 - chosen[0]])] = 1 - chosen[0]
    if len(set(chosen)) == 1 or chosen == [branch.side for branch in branches]:
        return None
    before = max(sum(own[side] for own, branch in zip(inner, branches) if branch.side == side) for side in (0, 1))
    if not choices.parallel_branches and seconds + 2 * far.call + near.call + _HAND_OVER > (1 - _LEAST_GAIN) * before:
        return None
    here, there = ([node for nodes, own in zip(fork, chosen) if own == side for node in nodes] for side in (0, 1))
    return here, there


def _assigned(branches: list[_Branch], costs: list[tuple[float, float]]) -> tuple[list[int], float]:
    """The longest first, each to the side on which it ends sooner. Also gives the time at which the last one ends."""
    loads, chosen = [0.0, 0.0], [branch.side for branch in branches]
    for i in sorted(range(len(branches)), key=lambda i: (branches[i].may_move, -min(costs[i]))):
        if branches[i].may_move:
            chosen[i] = int(loads[1] + costs[i][1] < loads[0] + costs[i][0])
        loads[chosen[i]] += costs[i][chosen[i]]
    return chosen, max(loads)


def _may_move(node: Node, backend: Backend, choices: Choices) -> bool:
    is_held = node.name in choices.pins or node.op.graphs or (id(backend), node) in choices.failures
    return not is_held and backend.decline(node) is None


def _speed_of(backend: Backend, choices: Choices) -> Speed | None:
    if id(backend) not in choices.speeds:
        choices.speeds[id(backend)] = measure(backend, choices.threads)
    return choices.speeds[id(backend)]


def _seconds(nodes: list[Node], speed: Speed) -> float:
    touched = (value for node in nodes for value in node.inputs + node.outputs)
    return sum(map(work_of, nodes)) * speed.operation + _bytes(set(touched)) * speed.byte


def _bytes(values: Iterable[Value]) -> int:
    return sum(count * value.dtype.itemsize for value in values if (count := elements(value)))
