"""Programs that run one after another, as one program. Two independent neighbours may run at once."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from sporeling.errors import InputError, RunError
from sporeling.runtime.context import Context
from sporeling.runtime.overlap import Overlap
from sporeling.runtime.program import Program, Step, Timing
from sporeling.runtime.resident import Resident, delivered, run_resident


class Link(NamedTuple):
    """A program with the numbered slots that it reads and writes."""

    program: Program
    reads: tuple[int, ...]
    writes: tuple[int, ...]


class Chain:
    """The arguments fill the first slots. The first link holds every check that their shapes decide."""

    def __init__(self, links: Sequence[Link], results: Sequence[int], steps: Sequence[Step]) -> None:
        self.steps = tuple(steps)
        self._links, self._results = links, results
        last_reader = {slot: index for index, link in enumerate(links) for slot in link.reads}
        kept = set(results)
        self._spent = [{s for s in link.reads if last_reader[s] == i} - kept for i, link in enumerate(links)]
        self._overlaps: dict[int, Overlap] = {}  # by the place of the first of the two
        for i in range(1, len(links) - 1):
            if i - 1 not in self._overlaps and _can_overlap(links[i], links[i + 1]):
                self._overlaps[i] = Overlap()

    def run(self, arguments: Sequence[Any], context: Context) -> list[Any]:
        overlaps = {} if context.watcher else self._overlaps
        return self._follow(arguments, context, lambda program, given: program.run(given, context), overlaps)

    def run_resident(self, arguments: Sequence[Any], context: Context, out: Mapping[int, Resident]) -> list[Any]:
        """The link that computes a result writes it to the caller's tensor, unless a later link reads it."""
        read = {slot for link in self._links for slot in link.reads}
        homes = {self._results[place]: tensor for place, tensor in out.items() if self._results[place] not in read}
        links = iter(self._links)

        def call(program: Program, given: list[Any]) -> list[Any]:
            writes = next(links).writes
            if not writes and not program.steps:  # it looks only at shapes
                return program.run(given, context)
            return run_resident(program, given, context, {i: homes[s] for i, s in enumerate(writes) if s in homes})

        return delivered(self._follow(arguments, context, call, {}), out)

    def profile(self, arguments: Sequence[Any], context: Context) -> tuple[list[Any], list[Timing]]:
        timings: list[Timing] = []

        def timed(program: Program, given: list[Any]) -> list[Any]:
            results, own = program.profile(given, context)
            timings.extend(own)
            return results

        return self._follow(arguments, context, timed, {}), timings

    def _follow(
        self,
        arguments: Sequence[Any],
        context: Context,
        call: Callable[[Program, list[Any]], list[Any]],
        overlaps: dict[int, Overlap],
    ) -> list[Any]:
        slots = dict(enumerate(arguments))
        for place, (link, spent) in enumerate(zip(self._links, self._spent)):
            context.check()
            try:
                if place in overlaps:
                    _run_both(overlaps[place], link, self._links[place + 1], slots, context)
                elif place - 1 not in overlaps:
                    slots.update(zip(link.writes, call(link.program, [slots[slot] for slot in link.reads])))
            except InputError as error:
                if link is self._links[0]:
                    raise
                raise RunError(*error.args) from None  # this link's inputs are not the caller's
            for slot in spent:
                del slots[slot]
        return [slots[slot] for slot in self._results]


def _can_overlap(first: Link, second: Link) -> bool:
    own, others = ({step.device for step in link.program.steps} for link in (first, second))
    return bool(own and others) and own.isdisjoint(others) and set(first.writes).isdisjoint(second.reads)


def _run_both(overlap: Overlap, first: Link, second: Link, slots: dict[int, Any], context: Context) -> None:
    given = [[slots[slot] for slot in link.reads] for link in (first, second)]
    shapes = tuple(getattr(x, "shape", None) for x in given[0] + given[1])
    work = (partial(link.program.run, arguments) for link, arguments in zip((first, second), given))
    for link, results in zip((first, second), overlap.run(next(work), next(work), shapes, context)):
        slots.update(zip(link.writes, results))
