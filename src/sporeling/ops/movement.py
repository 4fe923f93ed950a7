"""Operators that rearrange elements. Their attributes are exact: `GraphBuilder` resolves -1, negative axes and such."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sporeling.errors import ModelError
from sporeling.graph import Array, Check, Dim, Op, Shape, TensorType
from sporeling.graph.dims import complexity, equal, maximum, minimum
from sporeling.graph.types import describe_shape
from sporeling.limits import LARGEST_TENSOR, expect_possible
from sporeling.ops.shapes import expect_rank, expect_same_dtype, numbers, sizes_not_negative

_LONGEST_SHOWN = 5  # the complexity of a dimension in a message


@dataclass(frozen=True)
class Reshape(Op):
    shape: Shape
    moves_data = True

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape(self.shape)

    def requires(self, x: TensorType) -> Iterator[Check]:
        yield from sizes_not_negative(self.shape)
        shown = describe_shape(tuple(None if complexity(dim) > _LONGEST_SHOWN else dim for dim in self.shape))
        yield Check(x.size, "==", self.infer(x).size, f"the number of elements for {shown}")

    def reference(self, x: Array) -> Array:
        return x.reshape(numbers(self.shape))


@dataclass(frozen=True)
class Transpose(Op):
    perm: tuple[int, ...]
    moves_data = True

    def infer(self, x: TensorType) -> TensorType:
        if sorted(self.perm) != list(range(x.rank)):
            raise ModelError(f"{list(self.perm)} is not a permutation of the axes of {x}")
        return x.with_shape([x.shape[axis] for axis in self.perm])

    def reference(self, x: Array) -> Array:
        return x.transpose(self.perm)


@dataclass(frozen=True)
class Slice(Op):
    """Along each axis, `size` elements from `start` on, `step` apart. All of them lie inside the input."""

    starts: Shape
    sizes: Shape
    steps: Shape
    moves_data = True

    def infer(self, x: TensorType) -> TensorType:
        expect_rank(x, len(self.sizes), "the input")
        return x.with_shape(self.sizes)

    def reference(self, x: Array) -> Array:
        ranges = zip(numbers(self.starts), numbers(self.sizes), numbers(self.steps))
        for axis, (start, size, step) in enumerate(ranges):
            before = (slice(None),) * axis
            x = x[(*before, slice(start, None, step))][(*before, slice(size))]
        return x


@dataclass(frozen=True)
class Expand(Op):
    """Broadcast to `shape`. Here alone, a symbolic dimension that turns out to be 1 stretches too."""

    shape: Shape
    moves_data = True

    def infer(self, x: TensorType) -> TensorType:
        if x.rank > len(self.shape):
            raise ModelError(f"cannot broadcast {x} to {describe_shape(self.shape)}")
        return x.with_shape(self.shape)

    def requires(self, x: TensorType) -> Iterator[Check]:
        yield from sizes_not_negative(self.shape)
        for axis, (given, wanted) in enumerate(zip(x.shape, self.shape[len(self.shape) - x.rank :])):
            if given not in (1, wanted):
                stretched = given + equal(given, 1) * (wanted - 1)
                yield Check(stretched, "==", wanted, f"dimension {axis} of a broadcast input")

    def within_limit(self, x: TensorType, node: str) -> Check:
        """The result may be a view, so no allocation would fail before its size overflows."""
        return Check(LARGEST_TENSOR, ">=", self.infer(x).size * x.dtype.itemsize, "the limit on a tensor's bytes", node)

    def reference(self, x: Array) -> Array:
        expect_possible(numbers(self.shape), x.dtype)
        return np.broadcast_to(x, numbers(self.shape))


@dataclass(frozen=True)
class Concat(Op):
    axis: int
    moves_data = True

    def infer(self, *parts: TensorType) -> TensorType:
        expect_same_dtype(*parts)
        for part in parts:
            expect_rank(part, parts[0].rank, "each input")
        shared = parts[0].with_shape([min(dims, key=complexity) for dims in zip(*(part.shape for part in parts))])
        return shared.with_dim(self.axis, sum(part.shape[self.axis] for part in parts))

    def requires(self, *parts: TensorType) -> Iterator[Check]:
        result = self.infer(*parts)
        for index, part in enumerate(parts):
            for axis in range(result.rank):
                if axis != self.axis:
                    yield Check(part.shape[axis], "==", result.shape[axis], f"dimension {axis} of input {index}")

    def reference(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)


@dataclass(frozen=True)
class Pad(Op):
    """Takes the input and a scalar, which only the constant mode reads. Pads are not negative."""

    before: Shape
    after: Shape
    mode: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant"

    def infer(self, x: TensorType, fill: TensorType) -> TensorType:
        expect_same_dtype(x, fill)
        expect_rank(x, len(self.before), "the input")
        expect_rank(fill, 0, "the fill value")
        return x.with_shape([a + dim + b for a, dim, b in zip(self.before, x.shape, self.after)])

    def requires(self, x: TensorType, fill: TensorType) -> Iterator[Check]:
        for axis, (before, dim, after) in enumerate(zip(self.before, x.shape, self.after)):
            yield Check(minimum(before, after), ">=", 0, f"the padding of axis {axis}")
            if self.mode != "constant":
                yield Check(dim, ">=", minimum(maximum(before, after), 1), f"the length of padded axis {axis}")

    def flops(self, x: TensorType, fill: TensorType) -> Dim:
        return 0

    def reference(self, x: Array, fill: Array) -> Array:
        before, after = numbers(self.before), numbers(self.after)
        if self.mode != "constant" and x.ndim:
            return np.pad(x, list(zip(before, after)), self.mode)
        result = np.full([a + dim + b for a, dim, b in zip(before, x.shape, after)], fill[()], x.dtype)
        result[None][(slice(None), *(slice(a, a + dim) for a, dim in zip(before, x.shape)))] = x
        return result
