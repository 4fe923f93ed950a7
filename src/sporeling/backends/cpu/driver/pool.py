"""The process's threads. A run holds those that are free, offers each a launch, and withdraws what was not taken up.

So nobody ever waits for a thread that has not begun, and runs that overlap cannot block each other.
"""

from __future__ import annotations

from sporeling.backends.cpu import worker
from sporeling.backends.cpu.ir import Function, Pointer, Val, system
from sporeling.backends.cpu.ir.system import Subroutine, load_acquire, put, replace_if, store_release, words
from sporeling.backends.cpu.systems import system_of
from sporeling.graph.types import INT64
from sporeling.runtime import native_layout as layout

_STATUS, _KERNEL, _ARGUMENTS, _WORKER, _ASLEEP = range(5)
_USE, _BED = 8, 16
_IDLE, _OFFERED, _RUNNING = range(3)
_ABSENT, _FREE, _HELD = range(3)

_PAUSES = 200  # a few microseconds; after each such round a waiting thread lets others have its core
_PATIENCE_IN_RUN, _PATIENCE_AFTER_RUN = 2_000_000, 100_000  # nanoseconds without work before a thread sleeps


@Subroutine
def nanoseconds(f: Function, _: Pointer) -> Val:
    return system_of(f).nanoseconds()


def record_of(state: Pointer, index: Val | int) -> Pointer:
    return state.load_pointer(layout.WORKERS, INT64) + index * layout.WORKER_WORDS


@Subroutine
def own_pool(f: Function, _: Pointer) -> Val:
    """The address of the pool of a program that runs without Python. Any number of threads may be the first to ask."""
    pool = system.zeroed_words(f, "pool", layout.POOL_WORDS)
    with f.when(load_acquire(pool + layout.SERVE).eq(0)):
        system_of(f).after_fork(_forget_threads.address_in(f))  # before any thread can start; twice does no harm
        store_release(pool + layout.CORES, system_of(f).count_cores())
        store_release(pool + layout.SERVE, serve.address_in(f))
    return pool.address


@Subroutine
def _forget_threads(f: Function) -> None:
    pool = system.zeroed_words(f, "pool", layout.POOL_WORDS)
    system.zero_bytes((pool + layout.SEATS_TAKEN).address, 8 * (layout.POOL_WORDS - layout.SEATS_TAKEN))


@Subroutine
def serve(f: Function, seat: Pointer) -> None:
    """The life of a thread."""
    system.flush_subnormals(f)
    with f.forever():
        _await_offer(seat)
        with f.when(replace_if(seat + _STATUS, _OFFERED, _RUNNING)):
            system.call_address(seat.load(_KERNEL), words(seat.load(_ARGUMENTS)), words(seat.load(_WORKER)))
            store_release(seat + _STATUS, _IDLE)


@Subroutine
def _await_offer(f: Function, seat: Pointer) -> None:
    since = f.variable(f.index(0))
    with f.forever():
        with f.loop(_PAUSES):
            with f.when(load_acquire(seat + _STATUS).eq(_OFFERED)):
                f.leave()
            system.pause(f)
        system_of(f).give_way()
        now = nanoseconds(seat)
        since.value = f.select(since.value.eq(0), now, since.value)
        patience = f.select(load_acquire(seat + _USE).eq(_HELD), _PATIENCE_IN_RUN, _PATIENCE_AFTER_RUN)
        with f.when(now - since.value > patience):
            system.update(seat + _ASLEEP, "xchg", 1)
            with f.when(system.update(seat + _STATUS, "add", 0).ne(_OFFERED)):
                system_of(f).sleep(seat + _BED)
            since.value = f.index(0)


@Subroutine
def recruit(f: Function, state: Pointer, wanted: Val) -> Val:
    """Hold up to `wanted` threads until `dismiss`, starting new ones if need be. Gives how many are held."""
    if not system_of(f).has_threads:
        return f.index(0)
    pool = state.load_pointer(layout.POOL, INT64)
    most = f.minimum(f.maximum(wanted, pool.load(layout.CORES) - 1), layout.MOST_THREADS - 1)
    with f.loop(f.maximum(most, load_acquire(pool + layout.SEATS_TAKEN))) as place:
        held = state.load(layout.HELPERS)
        with f.when(held >= wanted):
            f.leave(held)
        seat, is_mine = pool + (place + 1) * layout.SEAT_WORDS, f.variable(f.index(0))
        for exists in f.either(load_acquire(pool + layout.SEATS_TAKEN) > place):
            if exists:
                with f.when(load_acquire(seat + _USE).eq(_FREE)):
                    is_mine.value = replace_if(seat + _USE, _FREE, _HELD).to(INT64)
            else:
                with f.when(replace_if(pool + layout.SEATS_TAKEN, place, place + 1)):
                    is_mine.value = _start_thread(pool, seat)
        with f.when(is_mine.value.ne(0)):
            put(record_of(state, system.increase(state, layout.HELPERS)), worker.SEAT, seat)
    return state.load(layout.HELPERS)


def _start_thread(pool: Pointer, seat: Pointer) -> Val:
    """A seat whose thread the system refuses stays absent."""
    f = pool.function
    started = system_of(f).start_thread(pool.load(layout.SERVE), seat, seat + _BED, pool.load(layout.CORE_MASK))
    store_release(seat + _USE, f.select(started, _HELD, _ABSENT))
    return started.to(INT64)


@Subroutine
def dismiss(f: Function, state: Pointer) -> None:
    if not system_of(f).has_threads:
        return
    with f.loop(1, state.load(layout.HELPERS) + 1) as index:
        # Not a plain store: a fork in a callback has emptied the seat.
        replace_if(words(record_of(state, index).load(worker.SEAT)) + _USE, _HELD, _FREE)
    put(state, layout.HELPERS, 0)


@Subroutine
def run_together(f: Function, own: Pointer, kernel: Val, arguments: Pointer, count: Val, stride: Val) -> None:
    """On this thread, whose record is `own`, and on those of every `stride`th record after it."""
    if not system_of(f).has_threads:
        return system.call_address(kernel, arguments, own)
    with f.loop(1, count) as index:
        record = own + index * stride * layout.WORKER_WORDS
        seat = words(record.load(worker.SEAT))
        for field, value in ((_KERNEL, kernel), (_ARGUMENTS, arguments.address), (_WORKER, record.address)):
            put(seat, field, value)
        system.update(seat + _STATUS, "xchg", _OFFERED)
        with f.when(system.update(seat + _ASLEEP, "xchg", 0).ne(0)):
            system_of(f).wake(seat + _BED)
    system.call_address(kernel, arguments, own)
    with f.loop(1, count) as index:
        status = words(own.load(index * stride * layout.WORKER_WORDS + worker.SEAT)) + _STATUS
        with f.when(load_acquire(status).eq(_OFFERED)):
            replace_if(status, _OFFERED, _IDLE)
        waited = f.variable(f.index(0))
        with f.forever() as leave_if:
            leave_if(load_acquire(status).eq(_IDLE))
            system.pause(f)
            waited.value += 1
            with f.when((waited.value % (8 * _PAUSES)).eq(0)):
                system_of(f).give_way()
