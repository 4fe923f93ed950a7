"""Where the values of one graph lie, and when its code allocates and releases them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

from sporeling.backends.cpu.driver import branches
from sporeling.backends.cpu.driver.frame import WEIGHTS, ZERO, Place, is_small
from sporeling.backends.cpu.driver.heap import ALIGNMENT
from sporeling.backends.cpu.driver.memory import plan_arena
from sporeling.backends.cpu.driver.values import Held
from sporeling.backends.cpu.driver.writer import Writer
from sporeling.backends.cpu.instructions import Delegated, Instruction, Launch, ReadDims, WriteDims
from sporeling.backends.lowering.regions import Lifetime
from sporeling.backends.lowering.views import Buffer, View
from sporeling.graph import Dim, Expr, Value
from sporeling.graph.dims import LARGEST, symbols_of

Storage = Buffer | Value  # a list or an optional stands for itself


class Storages:
    """Times count the instructions. The inputs are there at -1, and the results are needed after the last."""

    def __init__(
        self, w: Writer, stretches: Sequence[branches.Stretch], inputs: Mapping[Storage, Place], results: list[Storage]
    ) -> None:
        self._w, self._places = w, dict(inputs)
        steps = (step for stretch in stretches for branch in stretch for step in branch)
        self.instructions = [instruction for step in steps for instruction in step.instructions]
        lifetimes: dict[Storage, Lifetime] = {}
        for time, used in enumerate((inputs, *map(_touched, self.instructions), results), -1):
            for key in used:
                lifetimes[key] = Lifetime(lifetimes[key].first if key in lifetimes else time, time)
        self._lifetimes, self._private = branches.over_forks(lifetimes, stretches)
        self._allocations: dict[int, list[list[Buffer]]] = defaultdict(list)  # each list of buffers is one block
        self._releases: dict[int, list[int]] = defaultdict(list)  # the slots of the blocks that an instruction ends

    def plan(self, destinations: Mapping[Storage, Place]) -> None:
        """Decide what to allocate before each instruction. What kernels compute goes straight to its destination.

        There is an arena for the sizes known on entry, and one for each instruction that makes more of them known.
        A buffer that another graph may keep is a block by itself.
        """
        by_driver = [each for each in self.instructions if isinstance(each, Delegated)]
        delegated = {key for each in by_driver for key in storages_of(each.outputs)}
        passed_on = {key for each in by_driver for key in storages_of(each.inputs)}
        bound_at = {symbol: time for time, each in enumerate(self.instructions) for symbol in bound_by(each)}
        self._places.update((key, place) for key, place in destinations.items() if key not in delegated)
        groups: dict[object, list[Buffer]] = defaultdict(list)
        for key, lifetime in self._lifetimes.items():
            if not isinstance(key, Buffer) or key.data is not None or key in self._places or key in delegated:
                continue
            if is_small(key.size) and not self._w.isolated:
                self._places[key] = self._w.frame.room(key.size)
            elif self._w.isolated or key in passed_on or lifetime.last == len(self.instructions):
                groups[key].append(key)
            else:
                groups[max((bound_at.get(symbol, -1) for symbol in symbols_of([key.size])), default=-1)].append(key)
        for group in groups.values():
            self._allocations[min(self._lifetimes[buffer].first for buffer in group)].append(group)

    def allocate(self, time: int) -> None:
        w, frame = self._w, self._w.frame
        for group in self._allocations.pop(time, ()):
            w.flush()
            if len(group) == 1:
                slot = frame.keep(w.allocate_one(group[0].size))
                self._places[group[0]] = Place(slot, 0, slot)
            else:
                slot = self._allocate_arena(group)
            self._releases[max(self._lifetimes[buffer].last for buffer in group)].append(slot)

    def release(self, time: int) -> None:
        for slot in self._releases.pop(time, ()):
            self._w.flush()
            self._w.release(self._w.frame[slot])

    def ends_at(self, time: int, held: Held) -> bool:
        return held.place.owner in self._releases.get(time, ())

    def adopt(self, storage: Storage, place: Place) -> None:
        """A result of the driver's own, whose reference now belongs to the graph."""
        self._places[storage] = place
        self.own(storage)

    def own(self, storage: Storage) -> None:
        owner = self._places[storage].owner
        if owner is not None and owner != ZERO:
            self._releases[self._lifetimes[storage].last].append(owner)

    def place(self, storage: Storage) -> Place:
        if isinstance(storage, Buffer) and storage.data is not None:
            return Place(WEIGHTS, self._w.weights.offset_of(storage), ZERO)
        return self._places[storage]

    def held(self, item: View | Value) -> Held:
        if isinstance(item, Value):
            return Held(item.type, self._places[item])
        return Held(item.type, self.place(item.buffer), item.offset * item.dtype.itemsize)

    def _allocate_arena(self, buffers: list[Buffer]) -> int:
        w, frame = self._w, self._w.frame
        regions = plan_arena({buffer: self._lifetimes[buffer] for buffer in buffers}, self._private)
        arena, fixed, varying = frame.reserve(), 0, []
        for region in regions:
            known = [min(size, LARGEST) for size in region.sizes if not isinstance(size, Expr)]
            if len(known) < len(region.sizes):
                varying.append(region)
                continue
            self._places.update(dict.fromkeys(region.buffers, Place(arena, fixed)))
            fixed += -(-max(known) // ALIGNMENT) * ALIGNMENT
        offsets = [w.f.index(fixed)]
        for region in varying:
            largest = w.f.minimum(reduce(w.f.maximum, map(frame.dim, region.sizes), 0), LARGEST)
            offsets.append(offsets[-1] + ((largest + (ALIGNMENT - 1)) & -ALIGNMENT))
        frame[arena] = block = w.allocate(offsets[-1], [region.sizes for region in regions])
        for region, offset in zip(varying, offsets):
            self._places.update(dict.fromkeys(region.buffers, Place(frame.keep(block + offset))))
        return arena


def storages_of(items: Sequence[View | Value | Dim]) -> Iterator[Storage]:
    return (item.buffer if isinstance(item, View) else item for item in items if isinstance(item, View | Value))


def _touched(instruction: Instruction) -> Iterator[Storage]:
    match instruction:
        case Launch(arguments=items):
            return storages_of(items)
        case ReadDims(source=view) | WriteDims(destination=view):
            return storages_of([view])
    return storages_of(instruction.inputs + instruction.outputs)


def bound_by(instruction: Instruction) -> Sequence[Expr]:
    if isinstance(instruction, ReadDims):
        return instruction.targets
    return instruction.node.op.binds if isinstance(instruction, Delegated) else ()
