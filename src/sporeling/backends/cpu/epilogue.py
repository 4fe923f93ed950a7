"""Where a kernel's numbers go: through the elementwise nodes that were fused into it, then into memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy

from sporeling.backends.cpu.ir import Count, Index, Pointer, Val
from sporeling.backends.cpu.kernel import Kernel
from sporeling.backends.cpu.numerics import quantizing
from sporeling.backends.cpu.numerics.narrow_floats import widened
from sporeling.backends.cpu.numerics.vector_math import VectorMath
from sporeling.backends.cpu.target import CACHE_LINE
from sporeling.backends.lowering.result import Result
from sporeling.backends.lowering.views import View
from sporeling.graph import Value
from sporeling.graph.types import is_float
from sporeling.ops.elementwise import Elementwise, Map, Quantize

_OUTER = slice(None, -1)


class Writer:
    """A `Result` inside one kernel. With `stores=False` the kernel names each row's destination itself."""

    def __init__(self, k: Kernel, result: Result, *, stores: bool = True) -> None:
        self.k, self.result = k, result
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


class Row:
    def __init__(self, writer: Writer, locate: Callable[[View], Index], into: Pointer | None) -> None:
        self._k, self._result, self._scalars = writer.k, writer.result, writer.scalars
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
        self._write(column, self.compute(column, supplied.lanes, count, supplied), count)

    def fill(self, column: Index, lanes: int, count: Count = None) -> None:
        """As `store`, for a result that has no anchor."""
        self._write(column, self.compute(column, lanes, count), count)

    def compute(self, column: Index, lanes: int, count: Count = None, supplied: Val | None = None) -> Val:
        result, math = self._result, VectorMath(self._k)
        known = {value: scalar.splat(lanes) for value, scalar in self._scalars.items()}
        if result.anchor is not None and supplied is not None:
            known[result.anchor] = supplied
        for value, pointer in self._operands.items():
            stride = self._step(result.operands[value])
            known[value] = pointer.load(0 if stride == 0 else column * stride, lanes, count, stride)
        # A quantised model gives the same integers on every machine, so it rounds as NumPy does.
        self._k.fuses_products = not result.is_quantized
        for node in result.nodes:
            assert isinstance(node.op, Elementwise)
            operands = [widened(known[value]) for value in node.inputs]
            if isinstance(node.op, Quantize) and quantizing.is_quick(node):
                known[node.output] = quantizing.quantized(node.op, *operands)
            else:
                known[node.output] = math.cast(node.op.compute(math, *operands), node.output.dtype)
        self._k.fuses_products = True
        return known[result.final]

    def _step(self, view: View) -> Index:
        return 1 if view.shape[-1] == 1 else self._k.dim(view.strides[-1])

    def _write(self, column: Index, vector: Val, count: Count) -> None:
        self._into.store(vector, column * self._stride, count, self._stride)


def _may_be_trained(constant: Value, result: Result) -> bool:
    """A scale or a shift is loaded whatever it is, so that updating it leaves the kernel as it is."""
    readers = (node.op for node in result.nodes if constant in node.inputs)
    return is_float(constant.dtype) and all(op in (Map("add"), Map("sub"), Map("mul")) for op in readers)


def _is_round(number: float) -> bool:
    """Round numbers go into the code. Others are loaded, so that layers which differ only in them share a kernel."""
    return number * 2 % 1 == 0
