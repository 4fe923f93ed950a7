"""Finds the steps of a graph that can run side by side. Whether they do is decided in each run: see `forks`."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, TypeVar

from sporeling.backends.cpu.driver import forks
from sporeling.backends.cpu.instructions import Launch, LoweredStep
from sporeling.backends.lowering.regions import Lifetime
from sporeling.backends.lowering.views import Buffer, View
from sporeling.graph.dims import estimate
from sporeling.schedule.forks import split

K = TypeVar("K")
Branch = list[LoweredStep]
Stretch = list[Branch]  # independent branches, or a single one

_LARGEST_SHARE = 0.75  # of a fork's work in one branch
_LEAST_CYCLES = 4000


def stretches(steps: Sequence[LoweredStep], inputs: Collection[object]) -> Iterator[Stretch]:
    """All steps, in an order in which they can run. Outside forks that is the given one."""
    for can_move, run in groupby(steps, _only_launches):
        segment = list(run)
        if can_move:
            yield from ([[segment[i] for i in branch] for branch in found] for found in _split(segment, inputs))
        else:
            yield [segment]


def cycles_of(branch: Branch) -> int:
    """At typical sizes."""
    total = 0
    for step in branch:
        for launch in step.instructions:
            assert isinstance(launch, Launch)
            serial = forks.serial_cycles(estimate(step.flops), estimate(step.traffic)) // len(step.instructions)
            total += forks.CYCLES_PER_LAUNCH + (estimate(launch.cycles) or serial)
    return total


def over_forks(
    lifetimes: Mapping[K, Lifetime], found: Sequence[Stretch]
) -> tuple[dict[K, Lifetime], dict[Any, tuple[int, Lifetime]]]:
    """What lives in a fork at all lives through all of it. Also, what stays in one branch: see `plan_arena`."""
    places: dict[int, tuple[Lifetime, int]] = {}  # the fork and the branch of each instruction in one
    time = 0
    for stretch in found:
        numbers = [number for number, branch in enumerate(stretch) for step in branch for _ in step.instructions]
        if len(stretch) > 1:
            whole = Lifetime(time, time + len(numbers) - 1)
            places.update((at, (whole, number)) for at, number in enumerate(numbers, time))
        time += len(numbers)
    longer, private = {}, {}
    for key, lifetime in lifetimes.items():
        begin, end = places.get(lifetime.first), places.get(lifetime.last)
        longer[key] = Lifetime(begin[0].first if begin else lifetime.first, end[0].last if end else lifetime.last)
        if begin and begin == end:
            private[key] = begin[1], lifetime
    return longer, private


def _only_launches(step: LoweredStep) -> bool:
    return all(isinstance(each, Launch) and len(each.arguments) <= forks.MOST_ARGUMENTS for each in step.instructions)


def _split(steps: Sequence[LoweredStep], inputs: Collection[object]) -> Iterator[list[list[int]]]:
    needs, costs = _dependencies(steps, inputs), [cycles_of([step]) for step in steps]
    return split(needs, costs, _LEAST_CYCLES, _LARGEST_SHARE)


def _dependencies(steps: Sequence[LoweredStep], inputs: Collection[object]) -> list[set[int]]:
    """A step waits for all that wrote to its buffers, unless it only fills its own part of one, as for a concat."""
    writers: dict[Buffer, list[int]] = {}
    needs = []
    for index, step in enumerate(steps):
        arguments = (x for launch in step.instructions if isinstance(launch, Launch) for x in launch.arguments)
        touched = {x.buffer for x in arguments if isinstance(x, View) and x.buffer.data is None}
        read = touched - (step.writes - step.reads)
        needs.append({writer for buffer in read for writer in writers.get(buffer, ())})
        for buffer in touched:
            # Whoever first touches a buffer that holds none of its inputs made it, such as a copy that others use too.
            if buffer in step.writes or not (buffer in writers or buffer in step.reads or buffer in inputs):
                writers.setdefault(buffer, []).append(index)
    return needs
