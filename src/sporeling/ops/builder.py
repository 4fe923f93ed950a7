"""The vocabulary in which readers and passes write graphs: NumPy-like calls that become exact operators."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from sporeling.errors import ModelError
from sporeling.graph import Check, Dim, Expr, NotStatic, Shape, Type, Value, dims
from sporeling.graph.types import describe_shape
from sporeling.limits import expect_rank
from sporeling.ops.elementwise import Cast, Elementwise, Map, Where
from sporeling.ops.indexing import Gather
from sporeling.ops.late import Late
from sporeling.ops.movement import Concat, Expand, Pad, Reshape, Slice, Transpose
from sporeling.ops.products import MatMul
from sporeling.ops.recorder import Recorder
from sporeling.ops.reduction import Reduce, ReduceFunction
from sporeling.ops.shapes import broadcast_shapes, normal_axis
from sporeling.ops.symbolic import Iota

Operand: TypeAlias = Value | float | int | bool
Range: TypeAlias = "tuple[Dim | None, Dim | None, Dim]"

_TO_THE_END = 2**31 - 1  # exporters write this, or more, for an open end
_PRACTICALLY_THE_END = 10**9  # and some write this


class GraphBuilder(Recorder):
    """Axes may be negative. Calls that would change nothing give their input back."""

    def attempt(
        self,
        kind: str,
        translate: Callable[[Any, Sequence[Value]], Sequence[Value]],
        inputs: Sequence[Value],
        late_types: Callable[[], Sequence[Type]],
    ) -> Sequence[Value]:
        """`translate(self, inputs)`; if that raises `NotStatic`, a node that translates itself at each run.

        `translate` must use no values but `inputs` and constants. Results of unknown rank are `UnknownType`.
        """
        origin = self.origin
        try:
            return translate(self, inputs)
        except NotStatic as reason:
            self.origin = origin
            given = tuple(value.type for value in inputs)
            late = Late(kind, origin, str(reason), translate, type(self), given, tuple(late_types()))
            return self.apply_many(late, *inputs)

    # Elementwise

    def map(self, function: str, *operands: Operand) -> Value:
        """One of `FORMULAS`. Python numbers take the type of the other operands."""
        return self.elementwise(Map(function), *self._values(operands))

    def where(self, condition: Value, a: Operand, b: Operand) -> Value:
        return self.elementwise(Where(), condition, *self._values((a, b)))

    def cast(self, x: Value, dtype: DTypeLike) -> Value:
        return x if x.dtype == dtype else self.apply(Cast(np.dtype(dtype)), x)

    def elementwise(self, op: Elementwise, *operands: Value) -> Value:
        return self.apply(op, *self.align(operands))

    def align(self, values: Sequence[Value], keep: int = 0) -> list[Value]:
        """Make the values broadcast by literal ones alone, apart from their last `keep` axes."""
        shapes = [value.shape[: value.rank - keep] for value in values]
        joint = self.broadcast_shape(*shapes)
        aligned = []
        for value, shape in zip(values, shapes):
            pairs = list(zip(shape, joint[len(joint) - len(shape) :]))
            if not all(dim == 1 or self.assume(Check(dim, "==", to, "a broadcast dimension")) for dim, to in pairs):
                stretched = (*(1 if dim == 1 else to for dim, to in pairs), *value.shape[len(shape) :])
                value = self.apply(Expand(stretched), value)
            aligned.append(value)
        return aligned

    def broadcast_shape(self, *shapes: Shape) -> Shape:
        expect_rank(max(map(len, shapes)))
        joint = list(broadcast_shapes(*shapes))
        for shape in shapes:
            for axis, dim in enumerate(shape, len(joint) - len(shape)):
                equal = dim == 1 or self.assume(Check(dim, "==", joint[axis], "a broadcast dimension"))
                if not equal:
                    joint[axis] = self._broadcast_size(joint[axis], dim)
        return tuple(joint)

    def _broadcast_size(self, a: Dim, b: Dim) -> Dim:
        """Sizes that have met before give no new expression: a model's layers would nest them without end."""
        sources: dict[Dim, frozenset[Dim]] = self.shared.setdefault(broadcast_shapes, {})
        of_a, of_b = (sources.get(dim, frozenset([dim])) for dim in (a, b))
        if of_b <= of_a or of_a <= of_b:
            return a if of_b <= of_a else b
        size = dims.broadcast(a, b)
        if isinstance(size, Expr) and size not in (a, b):
            sources[size] = of_a | of_b
        return size

    def _values(self, operands: Sequence[Operand]) -> list[Value]:
        dtype = next(operand.dtype for operand in operands if isinstance(operand, Value))
        return [operand if isinstance(operand, Value) else self.constant(operand, dtype) for operand in operands]

    # Shapes

    def reshape(self, x: Value, shape: Iterable[Dim]) -> Value:
        """To exactly `shape`, where one literal -1 stands for the rest."""
        target = [dim if isinstance(dim, Expr) else int(dim) for dim in shape]
        expect_rank(len(target))
        if target.count(-1) > 1:
            raise ModelError(f"the shape {describe_shape(tuple(target))} holds -1 more than once")
        if -1 in target:
            target[target.index(-1)] = _remaining(x.shape, [dim for dim in target if dim != -1])
        if tuple(target) == x.shape:
            return x
        if x.node is not None and isinstance(x.op, Reshape):
            return self.reshape(x.node.inputs[0], target)
        return self.apply(Reshape(tuple(target)), x)

    def reshape_as_asked(self, x: Value, asked: Sequence[Dim], *, zero_copies: bool) -> Value:
        """To a shape from a model, whose symbolic entries may turn out to be -1, or a 0 that copies a dimension."""
        expect_rank(len(asked))
        target: list[Dim] = []
        for axis, dim in enumerate(asked):
            if zero_copies and dim == 0 and axis >= x.rank:
                raise ModelError(
                    f"the 0 in the shape {describe_shape(tuple(asked))} has no dimension of {x.type} to copy"
                )
            may_copy = zero_copies and axis < x.rank and dim != x.shape[axis]
            if may_copy and (dim == 0 or (isinstance(dim, Expr) and not self._is_size(dim, least=1))):
                dim = dims.select(dims.equal(dim, 0), x.shape[axis], dim)
            target.append(dim)
        unsure = [isinstance(dim, Expr) and dim not in x.shape and not self._is_size(dim, least=0) for dim in asked]
        if any(unsure) and -1 not in target:
            rest = dims.floor_div(x.size, -dims.product(target))
            target = [dims.select(dims.equal(d, -1), rest, d) if maybe else d for d, maybe in zip(target, unsure)]
        return self.reshape(x, target)

    def _is_size(self, dim: Expr, least: int) -> bool:
        # A number straight from a tensor is as likely to be -1 as not, so nothing is assumed of it.
        from_data = dims.is_symbol(dim) and dims.bounds(dim)[0] < 0
        return not from_data and self.assume(Check(dim, ">=", least, "an entry of the new shape"))

    def unsqueeze(self, x: Value, axes: Iterable[int]) -> Value:
        asked = list(axes)
        expect_rank(x.rank + len(asked))
        added = _distinct_axes(asked, x.rank + len(asked))
        kept = iter(x.shape)
        return self.reshape(x, [1 if axis in added else next(kept) for axis in range(x.rank + len(added))])

    def squeeze(self, x: Value, axes: Iterable[int] | None = None) -> Value:
        if axes is None:
            for dim in x.shape:
                if isinstance(dim, Expr) and not self.assume(Check(dim, ">=", 2, "a dimension that is not squeezed")):
                    raise NotStatic(f"which axes of {x.type} have length 1 is not known")
            axes = [axis for axis, dim in enumerate(x.shape) if dim == 1]
        dropped = _distinct_axes(axes, x.rank)
        for axis in dropped:
            self.require(Check(x.shape[axis], "==", 1, f"the length of squeezed axis {axis}"))
        return self.reshape(x, [dim for axis, dim in enumerate(x.shape) if axis not in dropped])

    def transpose(self, x: Value, perm: Iterable[int]) -> Value:
        order = tuple(normal_axis(axis, x.rank) for axis in perm)
        if order == tuple(range(x.rank)):
            return x
        if x.node is not None and isinstance(x.op, Transpose) and sorted(order) == list(range(x.rank)):
            return self.transpose(x.node.inputs[0], [x.op.perm[axis] for axis in order])
        return self.apply(Transpose(order), x)

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        order = list(range(x.rank))
        order.insert(normal_axis(destination, x.rank), order.pop(normal_axis(source, x.rank)))
        return self.transpose(x, order)

    def expand(self, x: Value, shape: Iterable[Dim]) -> Value:
        """Broadcast `x` and `shape` against each other."""
        joint = self.broadcast_shape(x.shape, tuple(shape))
        return x if joint == x.shape else self.apply(Expand(joint), x)

    def tile(self, x: Value, repeats: Sequence[Dim]) -> Value:
        if len(repeats) != x.rank:
            raise ModelError(f"expected {x.rank} repeat counts for {x.type}, got {len(repeats)}")
        spaced = self.reshape(x, [item for dim in x.shape for item in (1, dim)])
        repeated = self.apply(Expand(tuple(item for pair in zip(repeats, x.shape) for item in pair)), spaced)
        return self.reshape(repeated, [count * dim for count, dim in zip(repeats, x.shape)])

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        if not parts:
            raise ModelError("there is nothing to concatenate")
        axis = normal_axis(axis, parts[0].rank)
        kept = [part for part in parts if part.shape[axis : axis + 1] != (0,)] or parts[:1]
        return kept[0] if len(kept) == 1 else self.apply(Concat(axis), *kept)

    def slice(self, x: Value, ranges: Mapping[int, Range]) -> Value:
        """Python's `start:stop:step` along each of the given axes."""
        cuts: list[tuple[Dim, Dim, Dim]] = [(0, dim, 1) for dim in x.shape]
        for axis, (start, stop, step) in ranges.items():
            axis = normal_axis(axis, x.rank)
            self.require(Check(dims.maximum(step, -step), ">=", 1, "the size of a slice's step"))
            cuts[axis] = self._cut(x.shape[axis], start, stop, dims.clamp(step, -dims.LARGEST, dims.LARGEST))
        return self._sliced(x, cuts)

    def _cut(self, length: Dim, start: Dim | None, stop: Dim | None, step: Dim) -> tuple[Dim, Dim, Dim]:
        back = dims.less(step, 0)

        def position(index: Dim | None, default: Dim) -> Dim:
            if index is None:
                return default
            if isinstance(index, int) and abs(index) >= _TO_THE_END and isinstance(length, Expr):
                return length - back if index > 0 else -back
            is_far = isinstance(index, int) and index >= _PRACTICALLY_THE_END
            if is_far and self.assume(Check(index, ">=", length, "the end of a slice")):
                return length - back
            return dims.clamp(index + dims.less(index, 0) * length, -back, length - back)

        first, last = position(start, back * (length - 1)), position(stop, length - back * (length + 1))
        direction = 1 - 2 * back
        return first, dims.maximum(dims.ceil_div((last - first) * direction, step * direction), 0), step

    def narrow(self, x: Value, axis: int, start: Dim, size: Dim) -> Value:
        """`size` elements from `start` on, all of which must exist."""
        axis = normal_axis(axis, x.rank)
        self.require(Check(dims.minimum(start, size), ">=", 0, "the start or the size of a part"))
        self.require(Check(x.shape[axis], ">=", start + size, f"the length of axis {axis}"))
        return self._sliced(x, [(start, size, 1) if i == axis else (0, dim, 1) for i, dim in enumerate(x.shape)])

    def _sliced(self, x: Value, cuts: list[tuple[Dim, Dim, Dim]]) -> Value:
        if all(cut == (0, dim, 1) for cut, dim in zip(cuts, x.shape)):
            return x
        return self.apply(Slice(*zip(*cuts)), x)

    def split(self, x: Value, axis: int, sizes: Sequence[Dim]) -> list[Value]:
        self.require(Check(sum(sizes), "==", x.shape[normal_axis(axis, x.rank)], "the sum of the parts' sizes"))
        return [self.narrow(x, axis, start, size) for start, size in zip(accumulate(sizes, initial=0), sizes)]

    def pad(
        self, x: Value, before: Sequence[Dim], after: Sequence[Dim], mode: Any = "constant", fill: Operand = 0
    ) -> Value:
        """Negative pads crop, before the others are added."""
        if not len(before) == len(after) == x.rank:
            raise ModelError(f"expected {x.rank} pairs of pads for {x.type}, got {len(before)}")
        for axis, (a, b) in enumerate(zip(before, after)):
            start = dims.maximum(-a, 0)
            x = self.narrow(x, axis, start, x.shape[axis] - start + dims.minimum(b, 0))
        op = Pad(tuple(dims.maximum(a, 0) for a in before), tuple(dims.maximum(b, 0) for b in after), mode)
        if all(amount == 0 for amount in op.before + op.after):
            return x
        return self.apply(op, x, self.reshape(self._values((x, fill))[1], ()))

    # Computation

    def iota(self, count: Dim, dtype: DTypeLike = np.int64) -> Value:
        return self.cast(self.apply(Iota(count)), dtype)

    def range(self, start: Value, stop: Value, step: Value) -> Value:
        start, stop, step = (self.reshape(x, ()) for x in (start, stop, step))
        if start.dtype.kind == "i":
            count = self.map(
                "neg", self.map("floor_div", *(self.cast(x, np.int64) for x in (self.map("sub", start, stop), step)))
            )
        else:
            distance, stride = (self.cast(x, np.float64) for x in (self.map("sub", stop, start), step))
            count = self.cast(self.map("ceil", self.map("div", distance, stride)), np.int64)
        steps = self.iota(dims.maximum(self.dims(count)[0], 0), start.dtype)
        return self.map("add", self.map("mul", steps, step), start)

    def gather(self, x: Value, indices: Value, axis: int = 0) -> Value:
        return self.apply(Gather(normal_axis(axis, x.rank)), x, indices)

    def reduce(self, function: ReduceFunction, x: Value, axes: Iterable[int], *, keepdims: bool = True) -> Value:
        reduced = tuple(sorted({normal_axis(axis, x.rank) for axis in axes}))
        result = self.apply(Reduce(function, reduced), x) if reduced else x
        return result if keepdims else self.squeeze(result, reduced)

    def matmul(self, a: Value, b: Value) -> Value:
        """As `numpy.matmul`, vectors included."""
        if a.rank == 1:
            return self.squeeze(self.matmul(self.unsqueeze(a, [0]), b), [-1 if b.rank == 1 else -2])
        if b.rank == 1:
            return self.squeeze(self.matmul(a, self.unsqueeze(b, [1])), [-1])
        return self.apply(MatMul(), *self.align([a, b], keep=2))


def _distinct_axes(axes: Iterable[int], rank: int) -> list[int]:
    normal = [normal_axis(axis, rank) for axis in axes]
    if len(set(normal)) < len(normal):
        raise ModelError(f"the axes {normal} hold one twice")
    return normal


def _remaining(shape: Shape, known: list[Dim]) -> Dim:
    """What -1 stands for. Equal dimensions cancel first, which keeps the result simple, and right when they are 0."""
    left = list(shape)
    divisors = []
    for dim in known:
        if dim in left:
            left.remove(dim)
        else:
            divisors.append(dim)
    return dims.floor_div(dims.product(left), dims.product(divisors))
