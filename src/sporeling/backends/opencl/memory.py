"""The buffers of a program: which share a region of the arena, and how large all are for one set of sizes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial

from sporeling.backends.lowering.regions import Lifetime, plan_regions
from sporeling.backends.lowering.views import Buffer
from sporeling.backends.opencl.limits import MOST_BYTES
from sporeling.backends.opencl.lowering import Lowered
from sporeling.errors import RunError
from sporeling.graph import Array, Expr
from sporeling.graph.dims import evaluate


@dataclass(frozen=True, eq=False)
class Sizes:
    """All that follows from the values of the symbols."""

    symbols: Mapping[Expr, int]
    regions: list[int]  # bytes
    tables: dict[Buffer, Array]
    arguments: list[list[Buffer | int]]  # of each launch
    work_items: list[int]
    output_shapes: list[tuple[int, ...]]


class Layout:
    """Each region is an OpenCL buffer of its own, since a device may limit one to a quarter of its memory."""

    def __init__(self, lowered: Lowered) -> None:
        self.launches = [launch for step in lowered.steps for launch in step.launches]
        self._names = [step.name for step in lowered.steps for _ in step.launches]
        self._tables, self._output_shapes = lowered.tables, [value.shape for value in lowered.graph.outputs]
        end = len(self.launches)
        uses = [(-1, lowered.inputs), *enumerate(launch.arguments for launch in self.launches), (end, lowered.outputs)]
        lifetimes: dict[Buffer, Lifetime] = {lowered.fault: Lifetime(-1, end)}
        for time, arguments in uses:
            for buffer in (item for item in arguments if isinstance(item, Buffer) and item is not lowered.fault):
                lifetimes[buffer] = Lifetime(lifetimes[buffer].first if buffer in lifetimes else time, time)
        self.constants = [buffer for buffer in lifetimes if buffer.data is not None]
        shared = {key: span for key, span in lifetimes.items() if key.data is None and key not in self._tables}
        self.regions = [region.buffers for region in plan_regions(shared)] + [[table] for table in self._tables]

    def sizes(self, symbols: Mapping[Expr, int]) -> Sizes:
        number = cache(partial(evaluate, values=symbols))
        arguments, work_items = [], []
        for name, launch in zip(self._names, self.launches):
            work_items.append(number(launch.groups) * launch.group_size)
            arguments.append([item if isinstance(item, Buffer) else number(item) for item in launch.arguments])
            counts = (number(item.size) if isinstance(item, Buffer) else abs(item) for item in arguments[-1])
            if work_items[-1] and (largest := max(counts)) > MOST_BYTES:
                raise RunError(f"node {name!r} counts up to {largest}, and OpenCL kernels only up to {MOST_BYTES}")
        tables = {buffer: table.make(*map(number, table.dims)) for buffer, table in self._tables.items()}
        regions = [max(tables[b].nbytes if b in tables else number(b.size) for b in group) for group in self.regions]
        shapes = [tuple(map(number, shape)) for shape in self._output_shapes]
        return Sizes(symbols, regions, tables, arguments, work_items, shapes)
