"""Decides which buffers take turns at one address."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from sporeling.backends.lowering.views import Buffer
from sporeling.graph import Dim
from sporeling.graph.dims import estimate


class Lifetime(NamedTuple):
    """The first and the last instruction that touch a buffer."""

    first: int
    last: int


@dataclass
class Region:
    """Buffers that take turns at one address. An arena is its regions, one above the other.

    Which buffers share does not depend on the symbols, so each run only has to find the largest and add them up.
    """

    buffers: list[Buffer] = field(default_factory=list)
    lifetimes: list[Lifetime] = field(default_factory=list)  # in order

    @property
    def sizes(self) -> list[Dim]:
        return list(dict.fromkeys(buffer.size for buffer in self.buffers))

    def idle_around(self, lifetime: Lifetime) -> int | None:
        """How many instructions lie between `lifetime` and its nearest neighbour here; None if they overlap."""
        place = bisect_left(self.lifetimes, lifetime)
        gaps = [lifetime.first - before.last for before in self.lifetimes[max(place - 1, 0) : place]]
        gaps += [after.first - lifetime.last for after in self.lifetimes[place : place + 1]]
        return min(gaps) if min(gaps) > 0 else None


def plan_regions(lifetimes: Mapping[Buffer, Lifetime]) -> list[Region]:
    """The largest buffers first, each into the region that is in use closest to its time, and so is in the cache."""
    regions: list[Region] = []
    typical = {size: estimate(size) for size in {buffer.size for buffer in lifetimes}}
    for buffer, lifetime in sorted(lifetimes.items(), key=lambda item: (-typical[item[0].size], item[1])):
        gaps = [(gap, place) for place, region in enumerate(regions) if (gap := region.idle_around(lifetime))]
        if not gaps:
            regions.append(Region())
        region = regions[min(gaps)[1] if gaps else -1]
        region.buffers.append(buffer)
        region.lifetimes.insert(bisect_left(region.lifetimes, lifetime), lifetime)
    return regions
