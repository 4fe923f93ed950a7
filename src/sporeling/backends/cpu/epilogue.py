"""Where a kernel's numbers go: through the elementwise nodes that were fused into it, then into memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy

from sporeling.backends.cpu.ir import Count, Index, Pointer, Val, joined
from sporeling.backends.cpu.kernel import Kernel
from sporeling.backends.cpu.numerics import quantizing
from sporeling.backends.cpu.numerics.narrow_floats import widened
from sporeling.backends.cpu.numerics.vector_math import VectorMath
from sporeling.backends.cpu.target import CACHE_LINE, Target
from sporeling.backends.lowering.result import Result
from sporeling.backends.lowering.views import View
from sporeling.graph import Value
from sporeling.graph.types import FLOAT32, is_float
from sporeling.ops.elementwise import Elementwise, Map, Quantize

_OUTER = slice(None, -1)
SHORT_CHAIN = 6  # nodes, over which the processor overlaps several vectors by itself


class Writer:
    """A `Result` inside one kernel. With `stores=False` the kernel names each row's destination itself."""

    def __init__(self, k: Kernel, result: Result, *, stores: bool = True) -> None:
        self.k, self.result, self.together = k, result, rows_together(k.target, result)
        self.destination = k.pointer(result.destination) if stores else None
        self.scalars: dict[Value, Val] = {}
        self.pointers: dict[Value, Pointer] = {}
        for value, view in result.operands.items():
            number = value.data.item() if value.data is not None and value.data.size == 1 else None
            if number is not None and _is_round(number) and not _may_be_trained(value, result):
                self.scalars[value] = k.constant(number, view.dtype)
            else:
                self.pointers[value] = k.pointer(view)

    def row(self, index: Index, into: Pointer | None = None) -> Row:
        """The row at a flat position over all axes but the last."""
        return Row(self, lambda view: self.k.offset(view, index, _OUTER), into)

    def row_at(self, coordinates: Sequence[Index], into: Pointer | None = None) -> Row:
        """The row at a coordinate for each axis but the last, which needs no division."""
        return Row(self, lambda view: self.k.offset_at(view, coordinates), into)

    def store(self, rows: Sequence[Row], column: Index, supplied: Sequence[Val], count: Count = None) -> None:
        """As `Row.store` for each of the rows, side by side."""
        lanes, size = supplied[0].lanes, 1 << (len(rows).bit_length() - 1)
        each = [row.inputs(column, lanes, count, vector) for row, vector in zip(rows[:size], supplied)]
        final = self.compute({value: joined([inputs[value] for inputs in each]) for value in each[0]}, size * lanes)
        for first, row in zip(range(0, final.lanes, lanes), rows):
            row.write(column, final.shuffle(range(first, first + lanes)) if size > 1 else final, count)
        if size < len(rows):
            self.store(rows[size:], column, supplied[size:], count)

    def compute(self, inputs: dict[Value, Val], lanes: int) -> Val:
        result, math = self.result, VectorMath(self.k)
        known = {value: scalar.splat(lanes) for value, scalar in self.scalars.items()} | inputs
        keeps_in_step = self.together > 1 and len(result.nodes) > SHORT_CHAIN
        # A quantised model gives the same integers on every machine, so it rounds as NumPy does.
        self.k.fuses_products = not result.is_quantized
        for node in result.nodes:
            assert isinstance(node.op, Elementwise)
            operands = [widened(known[value]) for value in node.inputs]
            if isinstance(node.op, Quantize) and quantizing.is_quick(node):
                vector = quantizing.quantized(node.op, *operands, fits_int32=quantizing.fits_int32(node, result.nodes))
            else:
                vector = math.cast(node.op.compute(math, *operands), node.output.dtype)
            known[node.output] = self.k.abreast(vector) if keeps_in_step and vector.dtype == FLOAT32 else vector
        self.k.fuses_products = True
        return known[result.final]


def rows_together(target: Target, result: Result) -> int:
    """How many rows to finish side by side. Requantising is a long chain, at each link of which one row would wait."""
    return 4 if target.is_avx and result.is_quantized else 1


class Row:
    def __init__(self, writer: Writer, locate: Callable[[View], Index], into: Pointer | None) -> None:
        self.writer, self._k, self._result = writer, writer.k, writer.result
        self._stride: Index = 1
        self._is_diverted = into is not None
        if into is None:
            assert writer.destination is not None
            into, self._stride = (
                writer.destination + locate(self._result.destination),
                self._step(self._result.destination),
            )
        self._into = into
        self._operands = {value: at + locate(self._result.operands[value]) for value, at in writer.pointers.items()}

    @property
    def lanes(self) -> int:
        """How many elements to store at a time. Two vectors overlap their latencies, and pack into bytes together."""
        return min(2 * self._k.target.lanes, 16)

    def following(self, distance: Index, pitch: Index | None = None) -> Row:
        """The row `distance` further along the last axis but one. `pitch` is for a destination of the kernel's own."""
        row, views = copy(self), self._result.operands

        def moved(pointer: Pointer, view: View) -> Pointer:
            return pointer + distance * self._k.dim(view.strides[-2]) if distance != 0 else pointer

        row._into = moved(self._into, self._result.destination) if pitch is None else self._into + distance * pitch
        row._operands = {value: moved(pointer, views[value]) for value, pointer in self._operands.items()}
        return row

    def prefetch(self, column: Index, count: int) -> None:
        """Ask for the elements from `column` on of each tensor that is too large to be in the L2 cache."""
        result = self._result
        places = [(pointer, result.operands[value]) for value, pointer in self._operands.items()]
        for pointer, view in places if self._is_diverted else [(self._into, result.destination), *places]:
            if view.strides[-1] == 1 and view.strides[-2] != 0 and view.outgrows(self._k.target.l2_bytes):
                for offset in range(0, count, CACHE_LINE // view.dtype.itemsize):
                    pointer.prefetch(column + offset, level=2)

    def store(self, column: Index, supplied: Val, count: Count = None) -> None:
        """Finish the elements from `column` on, one for each lane of `supplied`, and write them."""
        self.writer.store([self], column, [supplied], count)

    def fill(self, column: Index, lanes: int, count: Count = None) -> None:
        """As `store`, for a result that has no anchor."""
        self.write(column, self.compute(column, lanes, count), count)

    def compute(self, column: Index, lanes: int, count: Count = None) -> Val:
        return self.writer.compute(self.inputs(column, lanes, count), lanes)

    def inputs(self, column: Index, lanes: int, count: Count, supplied: Val | None = None) -> dict[Value, Val]:
        result, known = self._result, {}
        if result.anchor is not None and supplied is not None:
            known[result.anchor] = supplied
        for value, pointer in self._operands.items():
            stride = self._step(result.operands[value])
            known[value] = pointer.load(0 if stride == 0 else column * stride, lanes, count, stride)
        return known

    def _step(self, view: View) -> Index:
        return 1 if view.shape[-1] == 1 else self._k.dim(view.strides[-1])

    def write(self, column: Index, vector: Val, count: Count) -> None:
        self._into.store(vector, column * self._stride, count, self._stride)


def _may_be_trained(constant: Value, result: Result) -> bool:
    """A scale or a shift is loaded whatever it is, so that updating it leaves the kernel as it is."""
    readers = (node.op for node in result.nodes if constant in node.inputs)
    return is_float(constant.dtype) and all(op in (Map("add"), Map("sub"), Map("mul")) for op in readers)


def _is_round(number: float) -> bool:
    """Round numbers go into the code. Others are loaded, so that layers which differ only in them share a kernel."""
    return number * 2 % 1 == 0
