"""How the axes on the two sides of a Reshape correspond."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from sporeling.graph import Dim, Shape, Value, dims
from sporeling.ops.builder import GraphBuilder
from sporeling.passes.facts import padded_shape

_LARGEST_TILED_CONSTANT = 1 << 14  # elements

Groups = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Regrouping:
    """Each axis `before` and `after` the reshape is a run of the `fine` axes. An axis of length 1 is an empty run."""

    fine: Shape
    before: Groups
    after: Groups

    def shape(self, groups: Iterable[Iterable[int]]) -> Shape:
        return tuple(dims.product(self.fine[part] for part in group) for group in groups)

    def parts(self, axes: Iterable[int]) -> tuple[int, ...]:
        """The fine axes that these axes after the reshape consist of."""
        return tuple(part for axis in axes for part in self.after[axis])

    def axes_before(self, axes: Iterable[int]) -> tuple[int, ...] | None:
        """The axes before the reshape that hold just what these hold after it."""
        parts = set(self.parts(axes))
        found = tuple(axis for axis, group in enumerate(self.before) if parts.intersection(group))
        return found if parts == {part for axis in found for part in self.before[axis]} else None

    def shape_before(self, operand: Shape) -> Shape | None:
        """The shape that broadcasts before the reshape as that of an `operand` does after it."""
        axes = self.axes_before(self._long_axes(operand))
        return None if axes is None else self.shape(g if axis in axes else () for axis, g in enumerate(self.before))

    def operand_before(self, b: GraphBuilder, operand: Value) -> Value | None:
        """Likewise the operand itself. A small constant is repeated if it has to be."""
        if (shape := self.shape_before(operand.shape)) is not None:
            return b.reshape(operand, shape)
        varying = set(self.parts(self._long_axes(operand.shape)))
        groups = [group if varying.intersection(group) else () for group in self.before]
        size = dims.product(self.shape(groups))
        if operand.data is None or not isinstance(size, int) or size > _LARGEST_TILED_CONSTANT:
            return None
        needed = {part for group in groups for part in group}
        return b.reshape(b.expand(b.reshape(operand, self._only(varying)), self._only(needed)), self.shape(groups))

    def _long_axes(self, operand: Shape) -> list[int]:
        return [axis for axis, dim in enumerate(padded_shape(operand, len(self.after))) if dim != 1]

    def _only(self, parts: set[int]) -> Shape:
        return tuple(dim if part in parts else 1 for part, dim in enumerate(self.fine))


def regroup(before: Shape, after: Shape) -> Regrouping | None:
    """None unless the one shape becomes the other by splitting axes and then merging them."""
    if 0 in before or 0 in after:
        return None
    fine: list[Dim] = []
    rests = (list(before), list(after))
    groups: tuple[list[list[int]], ...] = tuple([[] for _ in rest] for rest in rests)
    while True:
        axes = [axis for rest in rests if (axis := _first_long_axis(rest)) is not None]
        if len(axes) < 2:
            return None if axes else Regrouping(tuple(fine), *(tuple(map(tuple, side)) for side in groups))
        lengths = [rest[axis] for rest, axis in zip(rests, axes)]
        for part in lengths:
            quotients = [quotient for length in lengths if (quotient := _quotient(length, part)) is not None]
            if len(quotients) == 2:
                break
        else:
            return None
        for rest, side, axis, quotient in zip(rests, groups, axes, quotients):
            rest[axis] = quotient
            side[axis].append(len(fine))
        fine.append(part)


def _first_long_axis(shape: list[Dim]) -> int | None:
    return next((axis for axis, dim in enumerate(shape) if dim != 1), None)


def _quotient(a: Dim, b: Dim) -> Dim | None:
    quotient = 1 if a == b else dims.exact_quotient(a, b)
    return None if isinstance(quotient, int) and quotient < 1 else quotient
