"""Between the caller's tensors and the driver's boundary, which holds inputs, variables, outputs and new variables.

The variables rest in the caller's state: a word that names the model, then the shape and the elements of each. A state
that begins with 0 stands for their first values, which lie among the weights in the same form.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from sporeling.aot.interface import BAD_INPUT, TOO_SMALL, Buffer, Context, Described, Tensor, described
from sporeling.aot.messages import fail_if
from sporeling.aot.plans import Plans
from sporeling.aot.routines import BOX, BYTES, SHAPE
from sporeling.backends.cpu.driver import heap
from sporeling.backends.cpu.driver.entry import DATA, RANK, SIZES
from sporeling.backends.cpu.ir import Index, Pointer, Val, system
from sporeling.backends.cpu.ir.system import copy_bytes, put, words
from sporeling.graph import Array, Expr
from sporeling.graph.dims import LARGEST
from sporeling.graph.types import INT32, INT64
from sporeling.runtime import native_layout as layout
from sporeling.runtime.signature import Port

_FOREIGN_STATE = "the state is neither zero-filled nor as this model left it"


def first_state(variables: Sequence[Array]) -> bytes:
    parts = (part for array in variables for part in (np.array(array.shape, "<i8").tobytes(), array.tobytes()))
    return bytes(8) + b"".join(part + bytes(-len(part) % 8) for part in parts)


class Boundary:
    """Its methods leave the function with a status where they find a fault."""

    def __init__(self, plans: Plans, context: Context, inputs: Pointer, outputs: Pointer) -> None:
        self._f = f = inputs.function
        self._context, self._inputs, self._outputs = context, inputs, outputs
        self._input_count, self._output_count = len(plans.inputs), len(plans.outputs)
        self._variable_count = len(plans.state)
        self._first_output = self._input_count + self._variable_count
        self._first_update = self._first_output + self._output_count
        variables = [
            Port("", value.dtype, tuple("" if isinstance(dim, Expr) else dim for dim in value.shape))
            for value in plans.graphs[0].inputs[self._input_count :]
        ]
        self._input_ports, self._output_ports = described(f, plans.inputs), described(f, plans.outputs)
        self._variable_ports = described(f, variables)
        count = self._first_update + self._variable_count
        self._width = SHAPE + max(value.rank for graph in plans.graphs for value in graph.inputs + graph.outputs)
        self.table, self._records = f.stack(count, INT64), f.stack(count * self._width, INT64)
        with f.loop(count) as position:
            put(self.table, position, self._record(position))
            put(self._record(position), SIZES, self._record(position) + SHAPE)

    def _record(self, position: Index) -> Pointer:
        return self._records + position * self._width

    def size(self, position: int, axis: int) -> Val:
        return self._record(position).load(SHAPE + axis)

    @contextmanager
    def _each_input(self) -> Iterator[tuple[Tensor, Described, Pointer]]:
        with self._f.loop(self._input_count) as index:
            yield Tensor(self._inputs, index), Described(self._input_ports, index), self._record(index)

    @contextmanager
    def _each_output(self) -> Iterator[tuple[Tensor, Described, Pointer]]:
        with self._f.loop(self._output_count) as index:
            port = Described(self._output_ports, index)
            yield Tensor(self._outputs, index), port, self._record(self._first_output + index)

    def _refuse_if(self, condition: Val, template: str, *numbers: Index, name: Index = 0) -> None:
        fail_if(condition, self._context, BAD_INPUT, template, *numbers, name=name)

    # Before a run

    def read_shapes(self) -> None:
        f = self._f
        with self._each_input() as (tensor, port, record):
            rank = tensor.rank.load().to(INT64)
            wrong_rank = "input '{name}': the rank is {0}, expected {1}"
            self._refuse_if(rank.ne(0) & rank.ne(port.rank), wrong_rank, rank, port.rank, name=port.name)
            self._take_shape(record, port, f.select(rank.eq(0), port.shape, tensor.shape), is_variable=False)

    def _take_shape(self, record: Pointer, port: Described, shape: Pointer, *, is_variable: bool) -> None:
        f = self._f
        size, reach = f.variable(port.element_bytes), f.variable(port.element_bytes)  # the latter as if no axis were 0

        def refuse_if(condition: Val, template: str, *numbers: Index) -> None:
            told = _FOREIGN_STATE if is_variable else f"input '{{name}}': {template}"
            self._refuse_if(condition, told, *numbers, name=port.name)

        with f.loop(port.rank) as axis:
            given, declared = shape.load(axis), port.shape.load(axis)
            refuse_if((declared >= 0) & given.ne(declared), "axis {0} is {1}, expected {2}", axis, given, declared)
            refuse_if(given < 0, "axis {0} is free: give the rank, and a size that is not negative", axis)
            reach.value, overflows = system.checked("mul", reach.value, f.maximum(given, 1))
            refuse_if(overflows | (reach.value > LARGEST), "axis {0} is {1}, which makes it too large", axis, given)
            size.value *= given
            put(record, SHAPE + axis, given)
        put(record, BYTES, size.value)

    def read_variables(self, mark: int, first_values: Val, first_bytes: int) -> None:
        f, state = self._f, self._context.state
        self._refuse_if((state.data & 7).ne(0), "the state is not aligned to 8 bytes")
        found = words(f.select(state.capacity >= 8, state.data, first_values)).load()
        self._refuse_if(found.ne(0) & found.ne(mark), _FOREIGN_STATE)
        start = f.select(found.eq(0), first_values, state.data)
        unread, end = f.variable(start + 8), start + f.select(found.eq(0), first_bytes, state.capacity)
        with f.loop(self._variable_count) as index:
            port, record = Described(self._variable_ports, index), self._record(self._input_count + index)
            data = unread.value + 8 * port.rank
            self._refuse_if(data > end, _FOREIGN_STATE)
            self._take_shape(record, port, words(unread.value), is_variable=True)
            put(record, DATA, data)
            unread.value = data + _whole_words(record.load(BYTES))
            self._refuse_if(unread.value > end, _FOREIGN_STATE)

    def tell_sizes(self) -> Val:
        """Describe the outputs and the state to the caller. Gives the bytes of the state."""
        f = self._f
        with self._each_output() as (tensor, _, record):
            tensor.rank.store(record.load(RANK).to(INT32))
            tensor.ask_for(f.maximum(record.load(BYTES), 0))
            with f.loop(record.load(RANK)) as axis:
                tensor.shape.store(record.load(SHAPE + axis), axis)
        total = f.variable(f.index(8 * bool(self._variable_count)))
        with f.loop(self._variable_count) as index:
            record = self._record(self._first_update + index)
            total.value += 8 * record.load(RANK) + _whole_words(f.maximum(record.load(BYTES), 0))
        self._context.state.ask_for(total.value)
        return total.value

    def expect_room(self, state_bytes: Val) -> None:
        with self._each_output() as (tensor, port, record):
            self.expect(tensor, record.load(BYTES), "output '{name}'", name=port.name)
        self.expect(self._context.state, state_bytes, "the state")

    def expect(self, buffer: Buffer, size: Val, subject: str, *, name: Index = 0) -> None:
        told = f"{subject} has room for {{0}} bytes, and needs {{1}}"
        fail_if(buffer.capacity < size, self._context, TOO_SMALL, told, buffer.capacity, size, name=name)

    def read_data(self) -> None:
        with self._each_input() as (tensor, port, record):
            size, short = record.load(BYTES), "input '{name}' holds {0} bytes, expected {1}"
            self._refuse_if(tensor.capacity < size, short, tensor.capacity, size, name=port.name)
            self._expect_apart("input", tensor, port, size)
            put(record, DATA, self._somewhere(tensor))

    def place_results(self, state: Pointer) -> None:
        """Those whose sizes are known go straight to the caller, or for a variable, to the workspace."""
        f = self._f
        with self._each_output() as (tensor, port, record):
            is_boxed = record.load(BYTES) < 0
            size = f.select(is_boxed, tensor.capacity, record.load(BYTES))
            self._expect_apart("output", tensor, port, size)
            with f.loop(self._first_output) as position:
                other = self._record(position)
                shares = _overlap(tensor.data, size, other.load(DATA), other.load(BYTES))
                self._refuse_if(shares & ~is_boxed, "output '{name}' shares memory with an input", name=port.name)
            put(record, DATA, f.select(is_boxed, (record + BOX).address, self._somewhere(tensor)))
        with f.loop(self._variable_count) as index:
            record = self._record(self._first_update + index)
            for is_known in f.either(record.load(BYTES) >= 0):
                put(record, DATA, heap.carve(state, record.load(BYTES)) if is_known else record + BOX)

    def _somewhere(self, tensor: Tensor) -> Val:
        """An empty tensor may come without memory."""
        return self._f.select(tensor.data.eq(0), self.table.address, tensor.data)

    def _expect_apart(self, side: str, tensor: Tensor, port: Described, size: Val) -> None:
        crooked = f"{side} '{{name}}' is not aligned to its elements of {{0}} bytes"
        self._refuse_if((tensor.data & (port.element_bytes - 1)).ne(0), crooked, port.element_bytes, name=port.name)
        workspace = self._context.workspace
        shares = _overlap(tensor.data, size, workspace.data, workspace.capacity)
        self._refuse_if(shares, f"{side} '{{name}}' shares memory with the workspace", name=port.name)

    # After a run

    def deliver(self, mark: int) -> None:
        """The state changes only if all else has succeeded."""
        f = self._f
        with f.loop(self._first_output, self._first_update + self._variable_count) as position:
            record = self._record(position)
            with f.when(record.load(BYTES) < 0):
                block = words(record.load(BOX))
                put(record, DATA, block)
                put(record, BYTES, block.load(layout.LENGTH))
                with f.loop(record.load(RANK)) as axis:
                    put(record, SHAPE + axis, block.load(layout.SIZES + axis))
        self.expect_room(self.tell_sizes())
        with self._each_output() as (tensor, _, record), f.when(record.load(DATA).ne(self._somewhere(tensor))):
            copy_bytes(self._somewhere(tensor), record.load(DATA), record.load(BYTES))
        if self._variable_count:
            put(words(self._context.state.data), 0, mark)
            end = f.variable(self._context.state.data + 8)
            with f.loop(self._variable_count) as index:
                record = self._record(self._first_update + index)
                shape, elements = (record.load(SIZES), 8 * record.load(RANK)), (record.load(DATA), record.load(BYTES))
                for source, size in (shape, elements):
                    copy_bytes(end.value, source, size)
                    end.value += _whole_words(size)


def _whole_words(size: Val) -> Val:
    return (size + 7) & -8


def _overlap(first: Val, first_size: Val, second: Val, second_size: Val) -> Val:
    f = first.function
    return f.maximum(first, second) < f.minimum(first + first_size, second + second_size)
