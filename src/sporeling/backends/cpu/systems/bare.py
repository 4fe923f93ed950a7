"""What every system offers, and how little of it there is without one."""

from __future__ import annotations

from sporeling.backends.cpu.ir import Function, Index, Pointer, Val
from sporeling.backends.cpu.ir.system import size_type
from sporeling.graph.types import BOOL, INT32, INT64


class System:
    """No operating system: one thread, no memory to be had, and a clock that stands still.

    A *bed* is 16 words that serve as a semaphore, on which one thread sleeps.
    """

    has_threads = False

    def __init__(self, f: Function) -> None:
        self.f = f

    def allocate(self, size: Val, alignment: int) -> Val:
        """The address of `size` bytes, or 0."""
        return self.f.index(0)

    def free(self, address: Val) -> None:
        pass

    def nanoseconds(self) -> Val:
        return self.f.index(0)

    def count_cores(self) -> Val:
        return self.f.index(1)

    def give_way(self) -> None:
        """Let another thread have this core."""

    def start_thread(self, routine: Val, argument: Pointer, bed: Pointer, cores: Val) -> Val:
        """Whether there is now a thread in `routine(argument)`, and a bed for it.

        Where a thread does not inherit the cores of the one that starts it, it gets the mask `cores`, unless that is 0.
        """
        return self.f.constant(False, BOOL)

    def sleep(self, bed: Pointer) -> None:
        """Until `wake`, which may have come already. It may also end for no reason."""

    def wake(self, bed: Pointer) -> None:
        pass

    def after_fork(self, routine: Val) -> None:
        """Have the child of each `fork` call `routine()`."""

    # C's types

    @property
    def _null(self) -> Pointer:
        return Pointer(self.f, "null", INT64)

    def _int(self, number: int) -> Val:
        return self.f.constant(number, INT32)

    def _size(self, size: Index) -> Val:
        """As a `size_t`. What that cannot hold becomes a size that no allocator grants."""
        dtype = size_type(self.f)
        return self.f.index(size if dtype == INT64 else self.f.minimum(size, 2**32 - 1)).to(dtype)
