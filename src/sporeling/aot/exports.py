"""The four functions of the C interface."""

from __future__ import annotations

from typing import NamedTuple

from sporeling.aot import processor
from sporeling.aot.boundary import Boundary
from sporeling.aot.interface import BAD_INPUT, BAD_WEIGHTS, OK, RUN_FAILED, TOO_SMALL, Context, Described, described
from sporeling.aot.messages import ASSUMPTION_FAILED, fail_if, report, say
from sporeling.aot.plans import Plans
from sporeling.aot.routines import ANSWERS, FOR_BLOCKS, FOR_EACH_THREAD, THREAD_RECORD_BYTES, Routines
from sporeling.aot.weights import HEADING_BYTES, MAGIC
from sporeling.backends.cpu import worker
from sporeling.backends.cpu.driver import heap, pool
from sporeling.backends.cpu.ir import Function, Module, Val, linkage, system
from sporeling.backends.cpu.ir.system import BYTE, put, words
from sporeling.backends.cpu.systems import system_of
from sporeling.graph.dims import LARGEST
from sporeling.graph.types import INT32, INT64
from sporeling.runtime import native_layout as layout
from sporeling.runtime.signature import Port
from sporeling.session.outlining import ties_of

_CONTEXT_WORDS = 16  # more than the driver reads of its own context, where zeros ask for nothing special


class Program(NamedTuple):
    plans: Plans
    routines: list[Routines]  # of each plan
    failures: list[tuple[str, str, str]]
    heading: bytes  # of the weights
    weight_bytes: int  # with that heading
    holds_weights: bool
    first_state: tuple[int, int]  # where it lies among the weights, and its bytes


def write_exports(module: Module, program: Program, prefix: str) -> dict[str, str]:
    """Gives the function of each symbol."""
    call = _Call(Function(module), program).write()
    exports = {
        "input": _describe(Function(module), "input", program.plans.inputs),
        "output": _describe(Function(module), "output", program.plans.outputs),
        "measure": _guard(Function(module), call, runs=False),
        "run": _guard(Function(module), call, runs=True),
    }
    for name in (*exports.values(), processor.check.name_in(module), say.name_in(module)):
        linkage.keep_to_the_oldest(module, name)
    return {f"{prefix}_{role}": name for role, name in exports.items()}


def _describe(f: Function, label: str, ports: list[Port]) -> str:
    index = f.parameter(INT32).to(INT64)
    address = f.select((index >= 0) & (index < len(ports)), Described(described(f, ports), index).start.address, 0)
    f.leave(address.to(system.size_type(f)))
    return f.finish(label)


def _guard(f: Function, call: str, *, runs: bool) -> str:
    """Nothing past this function runs on a processor that lacks an instruction."""
    context, inputs, outputs = (f.pointer_parameter(BYTE) for _ in range(3))
    status = f.variable(f.index(BAD_INPUT))
    with f.when(context.address.ne(0)):
        status.value = processor.check(context)
        with f.when(status.value.eq(OK)):
            status.value = f.call_for(f.index(0), call, context, inputs, outputs, int(runs))
        with f.when(status.value.eq(OK)):
            Context(context).message.store(f.constant(0, BYTE))
    f.leave(f.select(status.value.eq(ASSUMPTION_FAILED), BAD_INPUT, status.value).to(INT32))
    return f.finish("guard")


class _Call:
    """`status call(context, inputs, outputs, runs)`: a run is a measurement that goes on."""

    def __init__(self, f: Function, program: Program) -> None:
        self._f, self._program, plans = f, program, program.plans
        start, inputs, outputs = (f.pointer_parameter(BYTE) for _ in range(3))
        self._context, self._runs = Context(start), f.parameter().ne(0)
        for side, array, ports in (("inputs", inputs, plans.inputs), ("outputs", outputs, plans.outputs)):
            fail_if(array.address.eq(0) if ports else False, self._context, BAD_INPUT, f"the {side} are NULL")
        self._boundary = Boundary(plans, self._context, inputs, outputs)
        self._state, self._answers = f.stack(layout.STATE_WORDS, INT64), f.stack(ANSWERS, INT64)
        self._mark = int.from_bytes(program.heading[len(MAGIC) :][:7]) | 1
        self._threads, self._weights = self._count_threads(), self._find_weights()

    def write(self) -> str:
        f, boundary, program = self._f, self._boundary, self._program
        boundary.read_shapes()
        if program.plans.state:
            boundary.read_variables(self._mark, self._weights + program.first_state[0], program.first_state[1])
        with f.when(self._runs):
            boundary.read_data()
        is_cautious, spare = f.variable(self._breaks_a_tie()), self._for_a_second_attempt()
        with f.forever():
            status = self._attempt(is_cautious.value, spare)
            with f.when(len(program.routines) == 1 or is_cautious.value | status.ne(ASSUMPTION_FAILED)):
                f.leave(status)
            is_cautious.value = f.index(1).ne(0)
        return f.finish("call")

    def _count_threads(self) -> Val:
        f, asked = self._f, self._context.threads.load().to(INT64)
        fail_if(asked < 0, self._context, BAD_INPUT, "the number of threads is {0}, expected 0 or more", asked)
        return f.clamp(asked, 1, layout.MOST_THREADS) if system_of(f).has_threads else f.index(1)

    def _find_weights(self) -> Val:
        f, program, given = self._f, self._program, self._context.weights
        given.ask_for(0 if program.holds_weights else program.weight_bytes)
        if program.holds_weights:
            blank = program.weight_bytes - HEADING_BYTES
            return linkage.data(f, program.heading, blank, heap.ALIGNMENT).address + HEADING_BYTES

        def refuse_if(condition: Val, template: str) -> None:
            fail_if(condition, self._context, BAD_WEIGHTS, template, given.capacity, program.weight_bytes)

        with f.when(bool(program.plans.state) or self._runs):
            refuse_if(given.capacity < program.weight_bytes, "the weights have {0} bytes, expected {1}")
            refuse_if((given.data % heap.ALIGNMENT).ne(0), f"the weights are not aligned to {heap.ALIGNMENT} bytes")
            with f.loop(HEADING_BYTES // 8) as word:
                differs = words(given.data).load(word).ne(linkage.data(f, program.heading).of(INT64).load(word))
                refuse_if(differs, "the weights are not those that were written with this code")
        return given.data + HEADING_BYTES

    def _breaks_a_tie(self) -> Val:
        """Whether inputs differ in dimensions of one name."""
        f, plans = self._f, self._program.plans
        broken = f.index(0).ne(0)
        for first, *others in ties_of(plans.graphs[0].inputs):
            expected = self._boundary.size(*first)
            for position, axis in others:
                size = self._boundary.size(position, axis)
                if len(plans.graphs) == 1 and position < len(plans.inputs):
                    told = "input '{name}': axis {0} is {1}, and another of its name is {2}"
                    name = linkage.text(f, plans.inputs[position].name).address
                    fail_if(size.ne(expected), self._context, BAD_INPUT, told, axis, size, expected, name=name)
                broken |= size.ne(expected)
        return broken

    def _for_a_second_attempt(self) -> Val:
        """The workspace that the cautious plan needs, where the first may give up in the middle of a run."""
        f, routines = self._f, self._program.routines
        if len(routines) == 1 or not routines[0].may_give_up_late:
            return f.index(0)
        self._begin()
        failed = f.call_for(f.index(0), routines[1].measure, self._state, self._boundary.table.address)
        return f.select(failed.eq(0), self._workspace_bytes(), 0)

    def _attempt(self, is_cautious: Val, spare: Val) -> Val:
        """Gives the status, if the driver fails."""
        f, boundary, context, state = self._f, self._boundary, self._context, self._state
        self._begin()
        with f.when(self._enter(is_cautious, "measure").eq(0)):
            needed, state_bytes = f.maximum(self._workspace_bytes(), spare), boundary.tell_sizes()
            context.workspace.ask_for(needed)
            with f.when(~self._runs):
                f.leave(f.index(OK))
            boundary.expect(context.workspace, needed, "the workspace")
            boundary.expect_room(state_bytes)
            self._furnish()
            boundary.place_results(state)
            with f.when(self._enter(is_cautious, "run").eq(0)):
                boundary.deliver(self._mark)
                f.leave(f.index(OK))
        failure, first, second = (state.load(field) for field in (layout.FAILURE, layout.FIRST, layout.SECOND))
        with f.when(failure.eq(layout.NO_MEMORY)):
            fail_if(
                (first < 0) | (first > LARGEST // 2), context, RUN_FAILED, "a tensor of {0} bytes is too large", first
            )
            more = 2 * f.maximum(context.workspace.capacity, state.load(heap.UNCARVED) - context.workspace.data)
            context.workspace.ask_for(more)
            fail_if(True, context, TOO_SMALL, "the workspace is too small for these data: try {0} bytes", more)
        return report(context, self._program.failures, failure - layout.OWN_FAILURES, first, second)

    def _begin(self) -> None:
        system.zero_bytes(self._state.address, 8 * layout.STATE_WORDS)
        put(self._state, layout.SHAPES, self._answers)

    def _enter(self, is_cautious: Val, role: str) -> Val:
        f, routines = self._f, self._program.routines
        sample = f.constant(0, INT32 if role == "run" else INT64)
        failed = f.variable(sample)
        for chosen in f.either(len(routines) > 1 and is_cautious):
            failed.value = f.call_for(
                sample, getattr(routines[chosen], role), self._state, self._boundary.table.address
            )
        return failed.value

    def _workspace_bytes(self) -> Val:
        blocks, each = (self._f.minimum(self._answers.load(i), LARGEST) for i in (FOR_BLOCKS, FOR_EACH_THREAD))
        return blocks + self._threads * each

    def _furnish(self) -> None:
        """Make the state that a session would keep, with the threads' records at the start of the workspace."""
        f, state, workspace = self._f, self._state, self._context.workspace
        start, records = (workspace.data + (heap.ALIGNMENT - 1)) & -heap.ALIGNMENT, self._threads * THREAD_RECORD_BYTES
        settings = f.stack(_CONTEXT_WORDS, INT64)
        system.zero_bytes(start, records)
        system.zero_bytes(settings.address, 8 * _CONTEXT_WORDS)
        put(settings, layout.THREADS, self._threads)
        for field, value in (
            (layout.SHAPES, f.index(0)),
            (layout.CONTEXT, settings.address),
            (layout.WEIGHTS, self._weights),
            (layout.WORKERS, start),
            (heap.UNCARVED, start + records),
            (heap.WORKSPACE_END, workspace.data + workspace.capacity),
        ):
            put(state, field, value)
        if system_of(f).has_threads:
            with f.when(self._threads > 1):
                put(state, layout.POOL, pool.own_pool(state))
        scratch = self._answers.load(FOR_EACH_THREAD) - (THREAD_RECORD_BYTES + heap.HEADER_BYTES)
        with f.loop(self._threads) as index:
            put(pool.record_of(state, index), worker.SCRATCH, heap.carve(state, scratch))
            put(pool.record_of(state, index), worker.SCRATCH_BYTES, scratch)
