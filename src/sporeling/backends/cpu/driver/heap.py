"""A run's memory: blocks with counted references, which are kept for the next use when the last one goes.

All blocks are chained, so a run that fails lets go of nothing: its caller clears the heap.
In a `WorkspaceModule` they are carved from the caller's memory instead, and every run begins with an empty heap.
"""

from __future__ import annotations

from sporeling.backends.cpu import worker
from sporeling.backends.cpu.driver.pool import record_of
from sporeling.backends.cpu.ir import Function, Index, Module, Pointer, Val, system
from sporeling.backends.cpu.ir.system import Subroutine, increase, put, words
from sporeling.backends.cpu.systems import system_of
from sporeling.runtime import native_layout as layout
from sporeling.runtime.native_layout import CAPACITY, FOLLOWING, LENGTH, PREVIOUS, RANK, REFERENCES

ALIGNMENT = 64
HEADER_BYTES = 8 * layout.HEADER_WORDS
_NEXT_FREE = LENGTH
_LARGE, _LARGEST = 17, 47  # powers of two. A large block also serves any smaller large request.
UNCARVED, WORKSPACE_END = layout.BLOCKS, layout.BLOCK_COUNT  # a workspace has no chain, and uses its words


class WorkspaceModule(Module):
    """Its code asks the system for no memory."""


def _power_for(size: Val) -> Val:
    return 64 - system.leading_zeros(size.function.maximum(size, ALIGNMENT) - 1)


def note_failure(state: Pointer, failure: Index, first: Index = 0, second: Index = 0) -> None:
    for field, value in ((layout.FAILURE, failure), (layout.FIRST, first), (layout.SECOND, second)):
        put(state, field, value)


@Subroutine
def allocate(f: Function, state: Pointer, size: Val) -> Val:
    """A block with one reference, or 0 with the failure noted."""
    _expect_possible(state, size)
    power = _power_for(size)
    if isinstance(f.module, WorkspaceModule):
        return carve(state, f.index(1) << power)
    put(state, layout.LARGEST_REQUEST, f.maximum(size, state.load(layout.LARGEST_REQUEST)))
    with f.loop(power, f.select(power < _LARGE, power, _LARGEST) + 1) as found:
        block = state.load(layout.FREE_LISTS + found)
        with f.when(block.ne(0)):
            put(state, layout.FREE_LISTS + found, words(block).load(_NEXT_FREE))
            put(words(block), REFERENCES, 1)
            put(words(block), RANK, 0)
            f.leave(block)
    return _obtain(state, size, power)


@Subroutine
def carve(f: Function, state: Pointer, size: Val) -> Val:
    """As `allocate`, in a workspace. A block only ever serves one size, which is what lets a `Budget` count them."""
    _expect_possible(state, size)
    capacity = (f.maximum(size, 1) + (ALIGNMENT - 1)) & -ALIGNMENT
    link = f.variable(_free_list(state, capacity))
    with f.forever() as leave_if:
        block = link.value.load()
        leave_if(block.eq(0) | f.select(block.eq(0), state, words(block) + CAPACITY).load().eq(capacity))
        link.value = words(block) + _NEXT_FREE
    found = f.variable(link.value.load())
    for is_new in f.either(found.value.eq(0)):
        if is_new:
            found.value = state.load(UNCARVED) + HEADER_BYTES
            with f.when(increase(state, UNCARVED, HEADER_BYTES + capacity) > state.load(WORKSPACE_END)):
                note_failure(state, layout.NO_MEMORY, size)
                f.leave(f.index(0))
        else:
            link.value.store(words(found.value).load(_NEXT_FREE))
    for field, value in ((REFERENCES, 1), (CAPACITY, capacity), (RANK, 0)):
        put(words(found.value), field, value)
    return found.value


def _expect_possible(state: Pointer, size: Val) -> None:
    with state.function.when((size < 0) | (size > 1 << _LARGEST)):
        note_failure(state, layout.NO_MEMORY, size)
        state.function.leave(state.function.index(0))


def _free_list(state: Pointer, capacity: Val) -> Pointer:
    power = _power_for(capacity)
    if isinstance(state.function.module, WorkspaceModule):  # the few blocks of other sizes share the first list
        power = state.function.select((capacity & (capacity - 1)).eq(0), power, 0)
    return state + (layout.FREE_LISTS + power)


@Subroutine
def _obtain(f: Function, state: Pointer, size: Val, power: Val) -> Val:
    # Sizes have grown, so the large blocks that are too small now would only pile up.
    with f.loop(_LARGE, power) as smaller, f.forever() as leave_if:
        old = state.load(layout.FREE_LISTS + smaller)
        leave_if(old.eq(0))
        put(state, layout.FREE_LISTS + smaller, words(old).load(_NEXT_FREE))
        _give_back(state, old)
    capacity = f.select(state.load(layout.EXACT).ne(0), size, f.index(1) << power)
    start = system_of(f).allocate(capacity + HEADER_BYTES, ALIGNMENT)
    with f.when(start.eq(0)):
        note_failure(state, layout.NO_MEMORY, size)
        f.leave(f.index(0))
    block, first = start + HEADER_BYTES, state.load(layout.BLOCKS)
    for field, value in ((REFERENCES, 1), (CAPACITY, capacity), (PREVIOUS, 0), (FOLLOWING, first), (RANK, 0)):
        put(words(block), field, value)
    with f.when(first.ne(0)):
        put(words(first), PREVIOUS, block)
    put(state, layout.BLOCKS, block)
    increase(state, layout.BLOCK_COUNT)
    return block


@Subroutine
def _give_back(f: Function, state: Pointer, block: Val) -> None:
    previous, following = words(block).load(PREVIOUS), words(block).load(FOLLOWING)
    f.select(previous.eq(0), state + layout.BLOCKS, words(previous) + FOLLOWING).store(following)
    with f.when(following.ne(0)):
        put(words(following), PREVIOUS, previous)
    increase(state, layout.BLOCK_COUNT, -1)
    system_of(f).free(block - HEADER_BYTES)


@Subroutine
def retain(f: Function, block: Val) -> None:
    with f.when(block.ne(0)):
        increase(words(block), REFERENCES)


@Subroutine
def release(f: Function, state: Pointer, block: Val) -> None:
    with f.when(block.ne(0)):
        header = words(block)
        with f.when(header.load(RANK).eq(layout.LIST) & header.load(REFERENCES).eq(1)):
            _release_items(state, header)
        _drop(state, block)


@Subroutine
def _release_items(f: Function, state: Pointer, items: Pointer) -> None:
    with f.loop(items.load(LENGTH)) as place:
        item = items.load(place)
        with f.when(item.ne(0)):
            _drop(state, item)


def _drop(state: Pointer, block: Val) -> None:
    f, header = state.function, words(block)
    with f.when(increase(header, REFERENCES, -1).eq(0)):
        for is_exact in f.either(not isinstance(f.module, WorkspaceModule) and state.load(layout.EXACT).ne(0)):
            if is_exact:
                _give_back(state, block)
            else:
                free_list = _free_list(state, header.load(CAPACITY))
                put(header, _NEXT_FREE, free_list.load())
                free_list.store(block)


@Subroutine
def grown(f: Function, state: Pointer, block: Val, used: Val, size: Val) -> Val:
    """`block` if it has room for `size` bytes, else a larger one in its place with its first `used` bytes; or 0."""
    capacity = words(block).load(CAPACITY)
    with f.when(size <= capacity):
        f.leave(block)
    larger = allocate(state, f.maximum(size, 2 * capacity))
    with f.when(larger.ne(0)):
        system.copy_bytes(larger, block, used)
        release(state, block)
    return larger


@Subroutine
def clear(f: Function, state: Pointer) -> None:
    with f.forever() as leave_if:
        block = state.load(layout.BLOCKS)
        leave_if(block.eq(0))
        _give_back(state, block)
    system.zero_bytes((state + layout.FREE_LISTS).address, 8 * (layout.STATE_WORDS - layout.FREE_LISTS))
    with f.loop(layout.MOST_THREADS) as index:
        record = record_of(state, index)
        with f.when(record.load(worker.SCRATCH).ne(0)):
            put(record, worker.SCRATCH, 0)
            put(record, worker.SCRATCH_BYTES, 0)
