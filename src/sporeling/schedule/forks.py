"""Finds independent branches among items that wait for one another. Items are numbers, in an order that can run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

_LOOKAHEAD = 1024  # items


def split(
    needs: Sequence[set[int]], costs: Sequence[int], least: int, largest_share: float
) -> Iterator[list[list[int]]]:
    """All items: as the branches of a fork, or else one at a time. It empties the sets of `needs`.

    A fork costs at least `least`. If one branch has more than `largest_share`, forks inside it are the better chance.
    """
    followers = defaultdict(list)
    for index, sources in enumerate(needs):
        for source in sources:
            followers[source].append(index)
    left = dict.fromkeys(range(len(needs)))
    ready = {index for index in left if not needs[index]}
    while left:
        branches = _grown(needs, islice(left, _LOOKAHEAD)) if len(ready) > 1 else []
        loads = [sum(costs[index] for index in branch) for branch in branches]
        if sum(loads) < least or max(loads) > largest_share * sum(loads):
            branches = [[min(ready)]]
        yield branches
        for index in (index for branch in branches for index in branch):
            del left[index]
            ready.discard(index)
            for follower in followers[index]:
                needs[follower].remove(index)
                if not needs[follower]:
                    ready.add(follower)


def _grown(needs: Sequence[set[int]], candidates: Iterator[int]) -> list[list[int]]:
    """Each item that is ready starts a branch. The branch takes every item that waits for nothing else."""
    branches: dict[int | None, list[int]] = defaultdict(list)
    root_of: dict[int, int | None] = {}
    for index in candidates:
        roots = set(map(root_of.get, needs[index])) or {index}
        if len(roots) == 1 and (root := roots.pop()) is not None:
            root_of[index] = root
            branches[root].append(index)
    return list(branches.values())
