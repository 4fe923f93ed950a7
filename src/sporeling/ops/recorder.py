"""Records nodes into a graph, with shape inference, checks, folding and shared subexpressions as it goes."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from sporeling import limits
from sporeling.errors import ModelError, RunError
from sporeling.graph import Array, Check, Dim, DType, Expr, Graph, Node, NotStatic, Op, Shape, TensorType, Type, Value
from sporeling.graph.core import whole_symbols
from sporeling.graph.dims import LARGEST, symbol
from sporeling.graph.types import INT64, is_float, is_integer
from sporeling.ops.elementwise import Cast, Dequantize, Elementwise
from sporeling.ops.interpret import Nested, apply_reference
from sporeling.ops.movement import Reshape, Slice, Transpose
from sporeling.ops.symbolic import Bind, Dims, contents, fold_dims

_LARGEST_GROWN_CONSTANT = 1 << 20  # elements; a larger result of smaller constants is computed while running
_LARGEST_SHARED_CONSTANT = 16  # elements; small constants are told apart by content, so that equal nodes merge
_LARGEST_CAST_WEIGHTS = 1 << 16  # elements
_LONGEST_WIDENING = 12  # nodes
_MOST_SIZES = 1024  # in one tensor that is known only while running
_VALUES_IN_A_STEP, _LETTERS_IN_A_STEP = 8, 256  # a name holds those of all the calls around it
_ALWAYS_FOLDED = 1024  # numbers; later nodes may need them as sizes or indices


class Recorder:
    """A nested recorder (see `nested`) may use the values of those around it: they become its `captures`.

    A hopeful recorder assumes what nearly always holds, such as that two symbolic dimensions which broadcast are
    equal, and leaves a check behind. A `cautious` one assumes nothing, and gives slower graphs.
    """

    defers_widening = True  # weights stay in the few bits that they are stored in, until a pass has seen their readers

    def __init__(self, *, cautious: bool = False, parent: Recorder | None = None) -> None:
        self.cautious, self.parent = cautious, parent
        self.origin: str = parent.origin if parent else ""  # the name of the model's node being translated
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []
        self.checks: dict[Hashable, Check] = {}
        self.captures: dict[Value, Value] = {}  # from a value of the parent to the input that stands for it
        self._own: set[Value] = set()
        self._results: dict[Hashable, tuple[Value, ...]] = {}
        self._bound: dict[Value, Shape] = {}
        self._constants: dict[Hashable, Value] = parent._constants if parent else {}
        self.shared: dict[Hashable, Any] = parent.shared if parent else {}  # by all the recorders of one model

    def begin(self, origin: str, operands: int) -> None:
        """What follows translates the model's node of this name."""
        self.origin = origin
        limits.allowance().steps.spend(1 + operands / _VALUES_IN_A_STEP + len(origin) / _LETTERS_IN_A_STEP)

    def nested(self) -> Self:
        limits.allowance().steps.spend(1)
        return type(self)(cautious=self.cautious, parent=self)

    def input(self, type_: Type, name: str = "") -> Value:
        if isinstance(type_, TensorType):
            limits.expect_possible(type_.shape, type_.dtype)
        value = Value(type_, name)
        self.inputs.append(value)
        self._own.add(value)
        return value

    def constant(self, data: Any, dtype: DTypeLike | None = None, name: str = "") -> Value:
        """The array is not copied, and is never written to."""
        with np.errstate(over="ignore"):  # a mask's fill may be too large for float16
            array = np.asarray(data, dtype)
        limits.expect_rank(array.ndim)
        value = Value(TensorType(array.dtype, array.shape), name, data=array)
        may_be_trained = array.size > 1 and is_float(array.dtype)  # two equal biases may yet be updated apart
        if array.size > _LARGEST_SHARED_CONSTANT or array.dtype.hasobject or may_be_trained:
            return value
        return self._constants.setdefault((array.dtype, array.shape, array.tobytes()), value)

    def apply(self, op: Op, *inputs: Value) -> Value:
        (result,) = self.apply_many(op, *inputs)
        return result

    def apply_many(self, op: Op, *inputs: Value) -> tuple[Value, ...]:
        if not isinstance(op, Nested) and any(value.is_unknown for value in inputs):
            raise NotStatic(f"an input of {op.kind} has an unknown rank")
        given = [value.type for value in inputs]
        op = op.prepared(*given)
        types = op.result_types(*given)
        for check in op.requires(*given):
            self.require(check)
        limits.allowance().steps.spend((1 + len(types)) / _VALUES_IN_A_STEP)
        for type_ in types:
            if isinstance(type_, TensorType):
                limits.expect_possible(type_.shape, type_.dtype)
        return self.fold_or_record(op, inputs, types)

    def fold_or_record(self, op: Op, inputs: Sequence[Value], types: Sequence[Type]) -> tuple[Value, ...]:
        return self._fold(op, inputs, types) or self.record(op, inputs, types)

    def record(self, op: Op, inputs: Sequence[Value], types: Sequence[Type]) -> tuple[Value, ...]:
        """Add a node whose result types are known, unless an equal one is there already."""
        local = tuple(map(self.capture, inputs))
        key = (op, local) if op.pure and not isinstance(op, Nested) else object()
        if key not in self._results:
            node = Node(op, local, tuple(Value(type_) for type_ in types), self.origin)
            for value in node.outputs:
                value.node = node
            self.nodes.append(node)
            self._own.update(node.outputs)
            self._results[key] = node.outputs
        return self._results[key]

    def capture(self, value: Value) -> Value:
        """`value` as this graph sees it."""
        if value.data is not None or value in self._own:
            return value
        if isinstance(value.op, Dims):
            return self.record(value.op, (), [value.type])[0]
        if value.node is not None and self.defers_widening and _is_widened(value, _LONGEST_WIDENING):
            return self.record(value.node.op, value.node.inputs, [value.type])[0]
        if self.parent is None:
            raise AssertionError(f"{value} belongs to another graph")
        outer = self.parent.capture(value)
        if outer not in self.captures:
            self.captures[outer] = Value(outer.type, outer.name, labels=outer.labels)
            self._own.add(self.captures[outer])
        return self.captures[outer]

    def require(self, check: Check) -> None:
        verdict = check.verdict()
        if verdict is False:
            raise ModelError(check.complaint(check.given, check.expected))
        if verdict is None:
            key = (check.given - check.expected, check.relation)
            self.checks.setdefault(key, replace(check, node=check.node or self.origin))

    def assume(self, check: Check) -> bool:
        """Whether the graph may rely on `check`: it is proved, or a hopeful recorder will have it tested."""
        verdict = check.verdict()
        if verdict is None and not self.cautious:
            self.require(replace(check, assumed=True))
            return True
        return bool(verdict)

    def from_dims(self, values: Iterable[Dim], shape: tuple[int, ...] | None = None, dtype: DType = INT64) -> Value:
        """A tensor that holds these dimensions; a vector unless `shape` is given."""
        items = tuple(dim if isinstance(dim, Expr) else int(dim) for dim in values)
        op = Dims(items, (len(items),) if shape is None else shape, dtype)
        if op.symbols:
            return self.record(op, (), [op.infer()])[0]
        return self.constant(op.reference())

    def dims(self, value: Value) -> Shape:
        """The elements of an integer tensor, flat, as dimensions. What only the data decides gets new symbols."""
        if value.data is not None:
            if value.dtype.kind == "c":
                raise ModelError(f"expected sizes or indices, got {value.type}")
            return tuple(int(item) for item in value.data.flat)
        if (known := contents(value)) is not None:
            return tuple(known.flat)
        if value not in self._bound:
            if not isinstance(count := value.size, int):
                raise NotStatic(f"the length of {value.name or 'a list of sizes'} is not fixed")
            if count > _MOST_SIZES:
                raise ModelError(f"expected a list of at most {_MOST_SIZES} sizes, got {value.type}")
            targets = tuple(symbol(low=-LARGEST) for _ in range(count))
            self.apply_many(Bind(targets), value if is_integer(value.dtype) else self.apply(Cast(INT64), value))
            self._bound[value] = targets
        return self._bound[value]

    def finish(self, outputs: Sequence[Value], parameters: Sequence[Expr] | None = None, name: str = "main") -> Graph:
        """The graph, without dead nodes. Its inputs are the declared ones, then the captures.

        `parameters` default to every whole symbol of the inputs in an outermost graph, and to none in a nested one.
        """
        results = tuple(map(self.capture, outputs))
        inputs = (*self.inputs, *self.captures.values())
        if parameters is None:
            parameters = () if self.parent else whole_symbols(inputs)
        return Graph(inputs, results, tuple(self.nodes), tuple(self.checks.values()), tuple(parameters), name).pruned()

    def _fold(self, op: Op, inputs: Sequence[Value], types: Sequence[Type]) -> tuple[Value, ...] | None:
        tensors = [type_ for type_ in types if isinstance(type_, TensorType)]
        if not (op.pure and op.folds) or isinstance(op, Nested) or not tensors or len(tensors) < len(types):
            return None
        if self.defers_widening and inputs and _widens_weights(op, inputs[0]):
            return None
        try:
            arrays = [value.data for value in inputs if value.data is not None]
            if len(arrays) == len(inputs) and not op.symbols:
                allowed = max(_LARGEST_GROWN_CONSTANT, 4 * sum(array.size for array in arrays))
                if all(isinstance(t.size, Expr) or t.size <= allowed for t in tensors):
                    results = _within_allowance(op, inputs, tensors)
                    return None if results is None else tuple(map(self.constant, results))
            elif len(tensors) == 1 and (folded := fold_dims(op, inputs, tensors[0])) is not None:
                return (self.from_dims(folded.flat, folded.shape, tensors[0].dtype),)
        except (RunError, MemoryError):
            pass  # the node may never run; if it does, it fails then, under its own name
        return None


def _within_allowance(op: Op, inputs: Sequence[Value], types: Sequence[TensorType]) -> tuple[Array, ...] | None:
    """The results for constant inputs; None once the model has had its share of folding."""
    arrays, budget = [value.constant() for value in inputs], limits.allowance()
    sizes = [(type_.size, type_.dtype.itemsize) for type_ in types if isinstance(type_.size, int)]
    work = op.flops(*(value.type for value in inputs))
    work = max(work if isinstance(work, int) else 0, sum(size for size, _ in sizes))
    has_texts = any(type_.dtype.hasobject for type_ in types)
    if max(work, sum(array.size for array in arrays)) <= _ALWAYS_FOLDED and not has_texts:
        return apply_reference(op, arrays)
    size = sum(count * width for count, width in sizes)
    if has_texts:  # at worst, each result joins the longest of each input
        longest = (max(map(sys.getsizeof, array.flat), default=0) for array in arrays if array.dtype.hasobject)
        size += sum(longest) * (work if not op.moves_data else 0)
    if not (budget.folded_bytes.covers(size) and budget.folded_work.covers(work)):
        return None
    results = apply_reference(op, arrays)
    if not isinstance(op, Reshape | Slice | Transpose) or not np.may_share_memory(results[0], arrays[0]):
        budget.folded_bytes.note(max(size, sum(result.nbytes for result in results)))
        budget.folded_work.note(work)
    return results


def _widens_weights(op: Op, stored: Value) -> bool:
    data = stored.data
    if data is None or data.ndim < 2 or data.itemsize > 2:
        return False
    if isinstance(op, Cast):
        return data.size > _LARGEST_CAST_WEIGHTS and op.dtype.itemsize > data.itemsize
    return isinstance(op, Dequantize) and data.itemsize == 1


def _is_widened(value: Value, depth: int) -> bool:
    """Whether `value` would be a constant, had its widening not been put off. A body then widens it for itself."""
    node = value.node
    if node is None or depth == 0 or not (node.op.moves_data or isinstance(node.op, Elementwise)):
        return False
    computed = [x for x in node.inputs if x.data is None]
    if not computed:
        return bool(node.inputs) and _widens_weights(node.op, node.inputs[0])
    return len(computed) == 1 and _is_widened(computed[0], depth - 1)
