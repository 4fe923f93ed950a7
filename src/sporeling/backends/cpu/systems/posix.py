"""Systems with a C library and pthreads."""

from __future__ import annotations

from sporeling.backends.cpu.ir import Pointer, Val
from sporeling.backends.cpu.ir.system import call_c, increase, put, size_type, words
from sporeling.backends.cpu.systems.bare import System
from sporeling.graph.types import INT64

_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = 14


class _Posix(System):
    has_threads = True
    _CLOCK: int  # one that counts nanoseconds, and is never set
    _SC_NPROCESSORS_ONLN: int

    def allocate(self, size: Val, alignment: int | Val) -> Val:
        start = self.f.stack(1, INT64)
        put(start, 0, 0)
        status = call_c(self.f, "posix_memalign", start, self._size(alignment), self._size(size))
        return self.f.select(status.eq(0), start.load(), 0)

    def free(self, address: Val) -> None:
        self.f.call("free", words(address))

    def nanoseconds(self) -> Val:
        time = self.f.stack(2, size_type(self.f))  # on 32 bits, the symbol of this name keeps the old time_t
        call_c(self.f, "clock_gettime", self._int(self._CLOCK), time)
        return time.load(0).to(INT64) * 1_000_000_000 + time.load(1).to(INT64)

    def count_cores(self) -> Val:
        count = self.f.call_for(self._size(0), "sysconf", self._int(self._SC_NPROCESSORS_ONLN))
        return self.f.maximum(count.to(INT64), 1)

    def give_way(self) -> None:
        call_c(self.f, "sched_yield")

    def start_thread(self, routine: Val, argument: Pointer, bed: Pointer, cores: Val) -> Val:
        self._make_bed(bed)
        return call_c(self.f, "pthread_create", self.f.stack(1, INT64), self._null, words(routine), argument).eq(0)

    def after_fork(self, routine: Val) -> None:
        call_c(self.f, "pthread_atfork", self._null, self._null, words(routine))

    def _make_bed(self, bed: Pointer) -> None:
        raise NotImplementedError


class Linux(_Posix):
    _CLOCK = 1  # CLOCK_MONOTONIC
    _SC_NPROCESSORS_ONLN = 84

    def allocate(self, size: Val, alignment: int | Val) -> Val:
        is_huge = size >= _HUGE_PAGE
        start = super().allocate(size, self.f.select(is_huge, _HUGE_PAGE, alignment))
        with self.f.when(is_huge & start.ne(0)):  # whole pages: a header before the data must not cost another
            call_c(self.f, "madvise", words(start), self._size(size & -_HUGE_PAGE), self._int(_MADV_HUGEPAGE))
        return start

    def sleep(self, bed: Pointer) -> None:
        call_c(self.f, "sem_wait", bed)

    def wake(self, bed: Pointer) -> None:
        call_c(self.f, "sem_post", bed)

    def _make_bed(self, bed: Pointer) -> None:
        call_c(self.f, "sem_init", bed, self._int(0), self._int(0))


class Android(Linux):
    _SC_NPROCESSORS_ONLN = 97


class MacOS(_Posix):
    """It has no unnamed semaphores, and those of libdispatch do not survive a fork."""

    _CLOCK = 4  # CLOCK_MONOTONIC_RAW
    _SC_NPROCESSORS_ONLN = 58
    _MUTEX, _CONDITION, _CALLS = 0, 8, 14  # the words of a bed

    def sleep(self, bed: Pointer) -> None:
        call_c(self.f, "pthread_mutex_lock", bed + self._MUTEX)
        with self.f.when(bed.load(self._CALLS).eq(0)):
            call_c(self.f, "pthread_cond_wait", bed + self._CONDITION, bed + self._MUTEX)
        put(bed, self._CALLS, 0)
        call_c(self.f, "pthread_mutex_unlock", bed + self._MUTEX)

    def wake(self, bed: Pointer) -> None:
        call_c(self.f, "pthread_mutex_lock", bed + self._MUTEX)
        increase(bed, self._CALLS)
        call_c(self.f, "pthread_mutex_unlock", bed + self._MUTEX)
        call_c(self.f, "pthread_cond_signal", bed + self._CONDITION)

    def _make_bed(self, bed: Pointer) -> None:
        call_c(self.f, "pthread_mutex_init", bed + self._MUTEX, self._null)
        call_c(self.f, "pthread_cond_init", bed + self._CONDITION, self._null)
