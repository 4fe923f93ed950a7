"""The one function that a program is, while it is being written, and all that is collected beside it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sporeling.backends.cpu.driver import forks, heap, launches, pool
from sporeling.backends.cpu.driver.frame import SELF, WEIGHTS, ZERO, Frame
from sporeling.backends.cpu.driver.launches import NOTHING, Operand
from sporeling.backends.cpu.driver.memory import Weights
from sporeling.backends.cpu.ir import Function, Index, Val, system
from sporeling.backends.cpu.lowering import Shared
from sporeling.graph import Check, Dim, Node
from sporeling.graph.types import INT64
from sporeling.runtime import native_layout as layout
from sporeling.runtime.program import Step

if TYPE_CHECKING:
    from sporeling.backends.cpu.driver.budget import Budget, Regions


class Writer:
    """`isolated` gives every buffer a block of its own, around which a test can put guards."""

    frame: Frame  # of the function being written
    budget: Budget | None = None  # of a program that runs in its caller's workspace

    def __init__(self, shared: Shared, *, isolated: bool) -> None:
        self.shared, self.isolated = shared, isolated
        self.f = f = Function(shared.module)
        self.state, self.boundary = f.pointer_parameter(INT64), f.parameter()
        self.current = f.variable(self.state)  # the frame
        self.failed = f.fresh("failed")
        self.tables, self.weights = launches.Tables(), shared.repacking or Weights()
        self.steps: list[Step] = []
        self.failures: list[tuple[str, str, str]] = []  # the error's class, plain text, then a template
        self.callbacks: list[Node] = []
        self.kept: list[object] = []  # what the code holds an address of, and which keeps it out of the cache
        self.functions: Any = None  # see `calls.Functions`
        self._frames: dict[Frame, int] = {}  # where among the numbers its size in bytes will stand
        with f.at_entry():
            self._arguments = f.variable(self.state)  # until `finish` knows how many there are
        self._waiting: int | None = None  # the first row that no code launches yet

    # Frames

    def new_frame(self) -> Frame:
        self.flush()
        too_large = self.failure("a size computed from the shapes is too large")
        frame = Frame(self.current, lambda overflow: self.fail_if(overflow, too_large))
        self._frames[frame] = len(self.tables.numbers)
        self.tables.numbers.append(0)
        return frame

    def enter(self, frame: Frame) -> None:
        """Make a new activation of `frame` the current one."""
        size = system.table(self.f, "numbers").load(self._frames[frame])
        is_counted_later = self.budget is not None and frame is self._first_frame
        block = self.obtained(heap.carve(self.state, size)) if is_counted_later else self.allocate(size)
        self.current.value = system.words(block)
        for slot, value in ((ZERO, 0), (SELF, block), (WEIGHTS, self.state.load(layout.WEIGHTS))):
            frame[slot] = value

    @property
    def _first_frame(self) -> Frame:
        return next(iter(self._frames))

    def finish(self) -> str:
        self.f.jump(self.failed)
        self.f.label(self.failed)
        self.f.leave(self.f.index(1))
        for frame, position in self._frames.items():
            self.tables.numbers[position] = 8 * frame.slots
        self.tables.define(self.shared.module)
        if self.budget:
            self.budget.count([[8 * self._first_frame.slots]])
        with self.f.at_entry():
            self._arguments.value = self.f.stack(self.tables.most_arguments + 1, INT64)
        return self.f.finish("drive")

    # Launches

    def launch(self, row: launches.Row) -> None:
        """It waits for `flush`. Only arithmetic on dimensions may be written before that."""
        if self._waiting is None:
            self._waiting = len(self.tables.numbers)
        self.tables.add(row)

    def launch_in_line(self, row: launches.Row, *, may_complain: bool) -> None:
        self.flush()
        if row.step != launches.NO_STEP:
            self.charge(row.step, 1, row.flops, row.traffic)
        arguments = self.f.stack(len(row.arguments), INT64)
        for place, argument in enumerate(row.arguments):
            arguments.store(self.frame.read(argument), place)
        system.call_in_line(self.f, row.kernel, arguments, pool.record_of(self.state, 0))
        if may_complain:
            with launches.on_complaint(self.state, row.failures):
                self.jump(self.failed)

    def flush(self) -> None:
        if self._waiting is not None:
            rows = self._waiting, len(self.tables.numbers)
            self.give_up_if(launches.launch_rows(self.state, self.current.value, self._arguments.value, *rows).ne(0))
            self._waiting = None

    @property
    def next_row(self) -> int:
        return len(self.tables.numbers)

    def flush_as_fork(self, spans: Sequence[tuple[int, int]]) -> None:
        """The waiting rows are these independent branches, and no others."""
        start, table, frame = self._waiting, self.next_row, self.current.value
        self.tables.numbers += forks.table_of(spans)
        status = forks.try_fork(self.state, frame, system.table(self.f, "numbers") + table)
        self.give_up_if(status > 0)
        with self.f.when(status < 0):
            self.give_up_if(launches.launch_rows(self.state, frame, self._arguments.value, start or 0, table).ne(0))
        self._waiting = None

    def poll(self) -> None:
        with self.f.when(launches.wants_attention(self.state)):
            self.give_up_if(launches.must_stop(self.state).ne(0))

    def charge(self, step: int, calls: int, flops: Operand = NOTHING, traffic: Operand = NOTHING) -> None:
        with self.f.when(self.state.load(layout.TIMINGS).ne(0)):
            launches.charge(self.state, step, calls, self.frame.read(flops), self.frame.read(traffic))

    # Memory

    def allocate(self, size: Index, regions: Regions | None = None) -> Val:
        """`regions` say how `size` comes about. They are left out for a block that a list may keep."""
        budget, may_recur = self.budget, self.frame is not self._first_frame
        is_counted = budget and budget.count(regions, is_arena=len(regions or ()) > 1, may_recur=may_recur)
        return self.obtained((heap.carve if is_counted else heap.allocate)(self.state, size))

    def allocate_one(self, size: Dim) -> Val:
        return self.allocate(self.frame.dim(size), [[size]])

    def obtained(self, block: Val) -> Val:
        self.give_up_if(block.eq(0))
        return block

    def release(self, block: Val) -> None:
        heap.release(self.state, block)

    # Failures

    def failure(self, text: str, template: str = "", kind: str = "RunError") -> int:
        self.failures.append((kind, text, template))
        return layout.OWN_FAILURES + len(self.failures) - 1

    def complaint(self, node: Node, template: str) -> int:
        return self.failure(f"node {node.name!r} ({node.op.kind}): ", template)

    def give_up_if(self, condition: Val) -> None:
        """For a failure that is noted already."""
        stay = self.f.fresh("stay")
        self.f.branch(condition, self.failed, stay)
        self.f.label(stay)

    def fail_if(self, condition: Val | bool, failure: int, first: Index = 0, second: Index = 0) -> None:
        with self.f.when(condition):
            heap.note_failure(self.state, failure, first, second)
            self.jump(self.failed)

    def jump(self, label: str) -> None:
        self.f.jump(label)
        self.f.label(self.f.fresh("dead"))

    def test(self, check: Check, *, from_inputs: bool) -> None:
        placeholders: Any = ("{0}", "{1}")
        error = check.failure(*placeholders, from_inputs=from_inputs)
        text, first, rest = str(error).rpartition("{0}")
        given, expected = self.frame.dim(check.given), self.frame.dim(check.expected)
        fails = given.ne(expected) if check.relation == "==" else given < expected
        self.fail_if(fails, self.failure(text, first + rest, type(error).__name__), given, expected)
