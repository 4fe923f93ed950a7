"""Branches, loops, calls and lists in machine code. The guarded runs also show that nothing leaks."""

import threading
from dataclasses import dataclass

import numpy as np
import pytest

from sporeling.backends.cpu import CpuBackend
from sporeling.errors import RunError
from sporeling.graph import ListType, Op, OptionalType, TensorType
from sporeling.graph.dims import symbol
from sporeling.graph.types import FLOAT32, INT64, STRING
from sporeling.ops import lists, structured
from sporeling.ops.control import DEEPEST_RECURSION, Fail
from sporeling.ops.indexing import ScatterND
from sporeling.ops.interpret import interpret
from sporeling.runtime import native_layout as layout
from sporeling.runtime.context import Context
from tests.control.graphs import COUNT, FLAG, build, floats
from tests.control.programs import assert_agrees, random_program
from tests.cpu.harness import Guarded, check_compiles


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def repeat(b, count, carried, body):
    return structured.loop(b, count, None, carried, lambda b, turn, _, values: (None, body(b, turn, *values), []))


def run_and_count_blocks(graph, *arguments):
    program, context = CpuBackend().compile(graph), Context()
    results = program.run([np.asarray(argument) for argument in arguments], context)
    return results, context.scratch[program].words[layout.BLOCK_COUNT]


def sum_to(in_tail):
    def function(b, arguments):
        n, total = arguments

        def deeper(b):
            (result,) = structured.call(
                b, "sum", function, [b.map("sub", n, 1), b.map("add", total, n) if in_tail else total]
            )
            return [result if in_tail else b.map("add", result, n)]

        return structured.branch(b, b.map("greater", n, 0), deeper, lambda b: [total])

    return build(lambda b, *arguments: structured.call(b, "sum", function, arguments), COUNT, COUNT)


@pytest.mark.parametrize("seed", range(100, 108))
def test_random_programs_agree_when_blocks_are_used_again(seed):
    graph, cases = random_program(seed)
    program, context = CpuBackend().compile(graph), Context(2)
    assert_agrees(lambda arguments: program.run(arguments, context), cases)


def test_control_flow_compiles_for_other_machines():
    check_compiles(sum_to(in_tail=False))


def test_tail_calls_take_constant_memory():
    (total,), blocks = run_and_count_blocks(sum_to(in_tail=True), 3_000_000, 0)
    assert total == 3_000_000 * 3_000_001 // 2 and 0 < blocks < 8


def test_recursion_ends_at_the_stated_depth_even_on_a_small_stack():
    program, context, outcomes = CpuBackend().compile(sum_to(in_tail=False)), Context(), []

    def work():
        for depth in (DEEPEST_RECURSION + 1, DEEPEST_RECURSION):
            try:
                outcomes.append(program.run([np.array(depth), np.array(0)], context)[0])
            except RunError as error:
                outcomes.append(str(error))

    usual = threading.stack_size(256 << 10)
    thread = threading.Thread(target=work)
    thread.start()
    threading.stack_size(usual)
    thread.join()
    assert f"more than {DEEPEST_RECURSION} calls deep" in outcomes[0]
    assert outcomes[1] == sum(range(DEEPEST_RECURSION + 1))
    assert context.scratch[program].words[layout.BLOCK_COUNT] == 0


@pytest.mark.parametrize("length", [1, 3, 100])
def test_carried_values_may_swap_repeat_and_grow(length):
    def model(b, count, x, y):
        def body(b, turn, p, q, r, growing):
            return [q, p, p, b.concat([growing, b.map("add", q, x)], 0)]

        return repeat(b, count, [x, y, b.map("neg", x), y], body)

    program = Guarded(build(model, COUNT, floats(length), floats(length)))
    for count in (-1, 0, 1, 2, 5):
        program.check(count, ramp(length), ramp(length) * 3)


def test_what_passes_through_a_loop_and_a_branch_is_not_copied():
    def model(b, count, x, y):
        def body(b, turn, p, q):
            return structured.branch(b, b.map("less", turn, 2), lambda b: [q, p], lambda b: [p, q])

        return repeat(b, count, [x, y], body)

    (p, q), blocks = run_and_count_blocks(build(model, COUNT, floats(999), floats(999)), 1, ramp(999), -ramp(999))
    assert (p[1], q[1], blocks) == (-1, 1, 1)


def test_a_scatter_changes_a_carried_tensor_in_place():
    def model(b, count, x):
        def body(b, turn, table):
            return [b.apply(ScatterND(), table, b.reshape(turn, [1]), b.cast(b.map("neg", turn), FLOAT32))]

        return repeat(b, count, [x], body)

    graph, x = build(model, COUNT, floats(999)), ramp(999)
    (filled,), blocks = run_and_count_blocks(graph, 999, x)
    assert (filled[-1], x[-1], blocks) == (-998, 998, 2)  # the frame, and one copy of the caller's array
    Guarded(graph).check(5, x)


def test_scan_outputs_grow_and_must_keep_their_shape():
    def model(b, count, steady, x):
        def body(b, turn, _, carried):
            part = b.slice(x, {0: (None, b.dims(b.map("max", turn, steady))[0], 1)})
            return b.map("less", turn, 300), [], [turn, part]

        return structured.loop(b, count, None, [], body)

    program = Guarded(build(model, COUNT, COUNT, floats(30)))
    for count in (0, 1, 1000):
        program.check(count, 30, ramp(30))
    with pytest.raises(RunError, match="scan output changes: axis 0 from 2 to 3"):
        program.run(9, 2, ramp(30))


def test_appending_changes_a_list_in_place_only_if_nobody_else_holds_it():
    def model(b, count, x):
        first = b.apply(lists.ListMake(FLOAT32), x)

        def body(b, turn, items):
            longer = lambda b: [b.apply(lists.ListInsert(), items, x)]  # noqa: E731
            return structured.branch(b, b.map("greater", turn, 0), longer, lambda b: [items])

        (last,) = repeat(b, count, [first], body)
        return [first, b.apply(lists.ListConcat(1, stack=True), last)]

    graph = build(model, COUNT, floats(2))
    Guarded(graph).check(9, ramp(2))
    # Copying the list in each turn would move a terabyte.
    (first, stacked), _ = run_and_count_blocks(graph, 500_000, ramp(2))
    assert len(first) == 1 and stacked.shape == (2, 500_000)


def test_lists_cross_the_boundary():
    def model(b, items, x, at):
        changed = [(lists.ListInsert(), x, at), (lists.ListErase(), at), (lists.ListSet(), at, x), (lists.ListErase(),)]
        read = [(lists.ListGet(), at), (lists.ListLength(),), (lists.ListConcat(1),)]
        return [items, items, *(b.apply(op, items, *rest) for op, *rest in changed + read)]

    program = Guarded(build(model, ListType(FLOAT32, (2, None)), floats(2, 9), COUNT))
    items = [ramp(2, 3), ramp(2, 0), ramp(2, 50)]
    for at in range(-3, 3):
        program.check(items, ramp(2, 9), at)
    for at in (-4, 3, 2**63 - 1, -(2**63)):
        with pytest.raises(RunError, match=f"position {at} is out of range for a list of length 3"):
            program.run(items, ramp(2, 9), at)
    with pytest.raises(RunError, match="has 12 bytes, expected 24"):
        program.run([ramp(1, 3)], ramp(2, 9), 0)


@pytest.mark.parametrize("sizes", [None, 2, 7, [0, 4, 1]])
@pytest.mark.parametrize("keepdims", [False, True])
def test_splitting(sizes, keepdims):
    def model(b, x):
        return [b.apply(lists.ListSplit(1, keepdims), x, *([] if sizes is None else [b.constant(sizes)]))]

    program = Guarded(build(model, floats(symbol(), 5, 3)))
    for rows in (0, 2):
        program.check(ramp(rows, 5, 3))


@pytest.mark.parametrize("sizes", [0, [2, 2], [6, -1], [3, 3]])
def test_parts_that_do_not_add_up_are_an_error(sizes):
    with pytest.raises(RunError, match="cannot cut an axis of length 5"):
        Guarded(build(lambda b, x: [b.apply(lists.ListSplit(0), x, b.constant(sizes))], floats(5))).run(ramp(5))


@pytest.mark.parametrize("item_shape", [(2,), None])
def test_reserved_items(item_shape):
    def model(b, count, at, x):
        items = b.apply(lists.ListSet(), b.apply(lists.ListReserve(FLOAT32, item_shape), count), at, x)
        return [b.apply(lists.ListConcat(0, stack=True), items)]

    program = Guarded(build(model, COUNT, COUNT, floats(2)))
    program.check(*((3, 1) if item_shape else (1, 0)), ramp(2))
    program.check(0, 0, ramp(2))
    with pytest.raises(RunError, match="never set"):
        program.run(1, 4, ramp(2))
    with pytest.raises(RunError, match="cannot reserve a list of length -1"):
        program.run(-1, 0, ramp(2))


def test_optionals():
    def model(b, maybe, x):
        def present(b):
            value = b.map("neg", b.apply(lists.OptionalGet(), maybe))
            return [value, b.apply(lists.OptionalMake(value.type), value)]

        def absent(b):
            return [x, b.apply(lists.OptionalMake(x.type))]

        return [maybe, *structured.branch(b, b.apply(lists.OptionalHas(), maybe), present, absent)]

    program = Guarded(build(model, OptionalType(floats(symbol())), floats(3)))
    for maybe in (None, ramp(0), ramp(70), None):
        program.check(maybe, ramp(3))
    with pytest.raises(RunError, match="the optional is absent"):
        Guarded(build(lambda b, o: [b.apply(lists.OptionalGet(), o)], OptionalType(floats(2)))).run(None)


def test_only_the_branch_that_is_taken_can_fail():
    def model(b, index, x):
        return structured.switch(b, index, [lambda b: [x], lambda b: b.apply_many(Fail("no {luck}", (x.type,)))])

    program = Guarded(build(model, COUNT, floats(50)))
    for index, complaint in ((1, "no {luck}"), (2, "index 2 is out of range for 2 branches"), (-1, "index -1")):
        with pytest.raises(RunError, match=complaint):
            program.run(index, ramp(50))
        program.check(0, ramp(50))


def test_a_kernel_in_line_can_complain():
    graph = build(
        lambda b, n, x: repeat(b, n, [b.gather(x, n)], lambda b, turn, _: [b.gather(x, b.map("mul", turn, 2))]),
        COUNT,
        floats(4),
    )
    program = Guarded(graph)
    with pytest.raises(RunError, match=r"Gather.*4"):
        program.run(3, ramp(4))
    program.check(2, ramp(4))


@dataclass(frozen=True)
class Positives(Op):
    """No generator knows it, and the size of its result depends on the data."""

    count: object

    @property
    def binds(self):
        return (self.count,)

    def infer(self, x):
        return x.with_shape([self.count])

    def reference(self, x):
        if np.isnan(x).any():
            raise KeyboardInterrupt
        return x[x > 0]


def test_a_node_that_only_numpy_runs_works_in_a_loop():
    def model(b, count, x):
        return repeat(b, count, [x], lambda b, turn, x: [b.apply(Positives(symbol()), b.map("sub", x, 1))])

    graph = build(model, COUNT, floats(40))
    assert CpuBackend().decline(graph.nodes[-1]) is None
    program = Guarded(graph, native=False)
    with pytest.raises(KeyboardInterrupt):
        program.run(3, ramp(40) * np.nan)
    program.check(5, ramp(40))
    _, timings = program.program.profile([np.array(5), ramp(40)], Context())
    steps = [(step.device, step.reason, timing.calls) for step, timing in zip(program.program.steps, timings)]
    assert steps == [("cpu", "", 1), ("cpu", "", 5), ("reference", "no generator for Positives", 5)]
    assert program.program.calls_python


def test_a_branch_with_strings_is_declined():
    text = TensorType(STRING, (1,))
    graph = build(lambda b, c, x, y: structured.branch(b, c, lambda b: [x], lambda b: [y]), FLAG, text, text)
    assert "cannot hold object[1]" in CpuBackend().decline(graph.nodes[-1])


@pytest.mark.parametrize("by_calls", [False, True])
def test_a_run_without_end_can_be_stopped(by_calls):
    counting = build(lambda b, n, x: repeat(b, n, [x], lambda b, turn, x: [b.map("add", x, turn)]), COUNT, COUNT)
    graph = sum_to(in_tail=True) if by_calls else counting
    program, context = CpuBackend().compile(graph), Context()
    threading.Timer(0.05, context.stop, [RunError("enough")]).start()
    with pytest.raises(RunError, match="enough"):
        program.run([np.array(2**62), np.array(0)], context)
    arguments = [np.array(10, INT64), np.array(0, INT64)]
    assert program.run(arguments, Context()) == interpret(graph, arguments)
