"""Decides which back end runs each node, and cuts the graph into closed subgraphs."""

from __future__ import annotations

from sporeling.graph import Graph
from sporeling.schedule.backend import Backend, is_own
from sporeling.schedule.balance import balanced
from sporeling.schedule.branches import side_by_side
from sporeling.schedule.guests import Hosts
from sporeling.schedule.islands import arrange
from sporeling.schedule.looks import apart
from sporeling.schedule.placement import Choices
from sporeling.schedule.stages import Schedule, Stage, cut

__all__ = ["Backend", "Choices", "Schedule", "Stage", "schedule"]


def schedule(graph: Graph, choices: Choices) -> Schedule:
    """Each node goes to the first back end that accepts it."""
    placements, groups = arrange(graph, choices, is_nested=False)
    groups = side_by_side(balanced(graph, placements, choices) or groups, placements, choices.cpu)
    if graph.is_watched:
        groups = apart(groups, placements)
    return cut(graph, groups, placements, next(filter(is_own, choices.backends), None), Hosts(choices, placements))
