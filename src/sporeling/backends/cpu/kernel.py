"""A kernel: one function that every thread of a launch enters, with its arguments, tasks and scratch memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sporeling.backends.cpu import worker
from sporeling.backends.cpu.ir import Function, Index, Module, Pointer, Val
from sporeling.backends.lowering.views import View
from sporeling.graph import Dim, DType, Expr
from sporeling.graph.dims import round_up
from sporeling.graph.types import FLOAT32, INT64

_TASKS_PER_WORKER = 4  # enough to even out a slow core, few enough to keep each one long


class Kernel(Function):
    """`void kernel(i64* arguments, worker*)`. What is constant goes into the code, what is symbolic is an argument.

    Every result must be the same however the tasks fall to threads, and for any number of `workers`.
    """

    may_spill_vectors = True

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self._table = self.pointer_parameter(INT64)
        self._worker = self.pointer_parameter(INT64)
        self.arguments: list[View | Dim] = []  # a view stands for the address of its first element
        self.scratch_bytes: Dim = 0
        self.complaints: list[str] = []
        self.has_tasks = False
        self._pointers: dict[View, Pointer] = {}
        self._dims: dict[Dim, Val] = {}

    def dim(self, dim: Dim) -> Index:
        return self.size(dim) if isinstance(dim, Expr) else int(dim)

    def size(self, dim: Dim) -> Val:
        """An argument even if it is constant, so that kernels which differ only in it are compiled once."""
        if dim not in self._dims:
            with self.at_entry():
                self._dims[dim] = self._table.load(self._add_argument(dim))
        return self._dims[dim]

    def dims(self, dims: Sequence[Dim]) -> list[Index]:
        return [self.dim(dim) for dim in dims]

    def pointer(self, view: View) -> Pointer:
        if view not in self._pointers:
            with self.at_entry():
                self._pointers[view] = self._table.load_pointer(self._add_argument(view), view.dtype)
        return self._pointers[view]

    def scratch(self, count: Dim, dtype: DType = FLOAT32) -> Pointer:
        """Uninitialised memory of this thread's own, aligned to 64 bytes. It lasts over the thread's tasks."""
        start = self.dim(self.scratch_bytes)
        self.scratch_bytes += round_up(count * dtype.itemsize, 64)
        with self.at_entry():
            return (worker.scratch(self._worker) + start).of(dtype)

    @property
    def workers(self) -> Val:
        """How many threads take part in this launch."""
        return worker.count(self._worker)

    @property
    def wanted_tasks(self) -> Val:
        workers = self.workers
        return self.select(workers > 1, workers * _TASKS_PER_WORKER, 1)

    @contextmanager
    def tasks(self, count: Index) -> Iterator[Val]:
        """A loop over `range(count)`, shared among the threads. A kernel has one at most; without, it runs on one."""
        assert not self.has_tasks
        self.has_tasks = True
        with worker.tasks(self._worker, self.index(count)) as task:
            yield task

    @contextmanager
    def share(self, total: Index, multiple: int = 1) -> Iterator[tuple[Val, Val]]:
        """Tasks that cover `range(total)`, as (start, stop). Each starts at a multiple of `multiple`."""
        length = self.maximum(self.ceil_div(self.index(total), self.wanted_tasks * multiple), 1) * multiple
        with self.tasks(self.ceil_div(total, length)) as task:
            yield task * length, self.minimum((task + 1) * length, total)

    def fail_if(self, condition: Val, complaint: str, first: Index = 0, second: Index = 0) -> None:
        """End the run with a `RunError` that names the node. `complaint` may show the numbers as {0} and {1}."""
        self.complaints.append(complaint)
        with self.when(condition):
            worker.fail(self._worker, len(self.complaints) - 1, self.index(first), self.index(second))
            self.leave()

    def offset(self, view: View, flat: Index, axes: slice = slice(None)) -> Index:
        """Where in `view` the element lies whose row-major position over `axes` is `flat`."""
        runs = view.runs(axes)
        total: Index = 0
        for position, (length, stride) in reversed(list(enumerate(runs))):
            if all(outer == 0 for _, outer in runs[: position + 1]) or length == 0:
                break
            if stride != 0:
                total = total + (flat % self.dim(length) if position else flat) * self.dim(stride)
            if position:
                flat = flat // self.dim(length)
        return total

    def offset_at(self, view: View, coordinates: Sequence[Index]) -> Index:
        """Where in `view` the element at these leading coordinates lies."""
        terms = zip(coordinates, view.shape, view.strides)
        return sum(index * self.dim(stride) for index, length, stride in terms if stride != 0 and length != 1)

    def _add_argument(self, argument: View | Dim) -> int:
        self.arguments.append(argument)
        return len(self.arguments) - 1
