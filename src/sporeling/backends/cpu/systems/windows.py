"""64-bit Windows: kernel32 and the C runtime."""

from __future__ import annotations

from sporeling.backends.cpu.ir import Pointer, Val
from sporeling.backends.cpu.ir.system import call_c, words
from sporeling.backends.cpu.systems.bare import System
from sporeling.graph.types import INT64

_INFINITE = -1
_ALL_PROCESSOR_GROUPS = 0xFFFF
_SECOND = 1_000_000_000


class Windows(System):
    """A bed holds the handle of a semaphore."""

    has_threads = True

    def allocate(self, size: Val, alignment: int) -> Val:
        return self._call_for_word("_aligned_malloc", size, self._size(alignment))

    def free(self, address: Val) -> None:
        self.f.call("_aligned_free", words(address))

    def nanoseconds(self) -> Val:
        answers = self.f.stack(2, INT64)
        call_c(self.f, "QueryPerformanceCounter", answers)
        call_c(self.f, "QueryPerformanceFrequency", answers + 1)
        ticks, rate = answers.load(0), answers.load(1)
        return ticks // rate * _SECOND + ticks % rate * _SECOND // rate  # in two parts, of which neither overflows

    def count_cores(self) -> Val:
        return self.f.maximum(call_c(self.f, "GetActiveProcessorCount", self._int(_ALL_PROCESSOR_GROUPS)).to(INT64), 1)

    def give_way(self) -> None:
        call_c(self.f, "SwitchToThread")

    def start_thread(self, routine: Val, argument: Pointer, bed: Pointer, cores: Val) -> Val:
        f, null, zero = self.f, self._null, self._int(0)
        thread = f.variable(f.index(0))
        bed.store(self._call_for_word("CreateSemaphoreW", null, zero, self._int(1), null))
        with f.when(bed.load().ne(0)):
            thread.value = self._call_for_word("CreateThread", null, f.index(0), words(routine), argument, zero, null)
            with f.when(thread.value.ne(0) & cores.ne(0)):
                self._call_for_word("SetThreadAffinityMask", thread.value, cores)
            call_c(f, "CloseHandle", f.select(thread.value.ne(0), thread.value, bed.load()))
        return thread.value.ne(0)

    def sleep(self, bed: Pointer) -> None:
        call_c(self.f, "WaitForSingleObject", bed.load(), self._int(_INFINITE))

    def wake(self, bed: Pointer) -> None:
        call_c(self.f, "ReleaseSemaphore", bed.load(), self._int(1), self._null)

    def _call_for_word(self, name: str, *arguments: Val | Pointer) -> Val:
        return self.f.call_for(self.f.index(0), name, *arguments)
