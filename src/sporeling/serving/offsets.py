"""Follows indices that are made from a row's number. Exporters write `mask[row, i]` as `flat[row * length + i]`."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from sporeling.graph import Dim, Expr, Node, Value
from sporeling.graph.dims import at_least, symbols_of
from sporeling.graph.types import INT64
from sporeling.ops.elementwise import Map
from sporeling.ops.movement import Expand, Reshape
from sporeling.ops.symbolic import Iota, contents


class Offset(NamedTuple):
    """Each element is `stride` times its row's number, plus a number from `low` to `high` that all rows share."""

    stride: Dim
    low: Dim
    high: Dim

    def stays_in_row(self, share: Dim) -> bool:
        return self.stride == share and at_least(self.low, 0) and at_least(share, self.high + 1)


class Offsets:
    def __init__(self, count: Expr, resolve: Callable[[Dim], Dim]) -> None:
        self._count, self._resolve = count, resolve
        self._known: dict[Value, Offset] = {}

    def of(self, value: Value) -> Offset | None:
        """Only for a value that tells the rows apart by their numbers."""
        offset = self._known.get(value)
        return offset if offset is not None and offset.stride != 0 else None

    def follow(self, node: Node) -> None:
        if isinstance(node.op, Iota | Reshape | Expand | Map) and getattr(node.output.type, "dtype", None) == INT64:
            offset = self._result(node, list(map(self._operand, node.inputs)))
            if offset is not None and self._count not in symbols_of(offset):
                self._known[node.output] = offset

    def _operand(self, value: Value) -> Offset | None:
        if (items := contents(value)) is not None and items.size == 1:
            return Offset(0, *[self._resolve(items.item())] * 2)
        return self._known.get(value)

    def _result(self, node: Node, operands: list[Offset | None]) -> Offset | None:
        match node.op, operands:
            case Iota(count), _:
                count = self._resolve(count)
                return Offset(1, 0, 0) if count == self._count else Offset(0, 0, count - 1)
            case Reshape() | Expand(), [only]:
                return only
            case Map("add"), [Offset() as a, Offset() as b]:
                return Offset(*(x + y for x, y in zip(a, b)))
            case Map("mul"), [Offset() as a, Offset() as b]:
                for scaled, factor in ((a, b), (b, a)):
                    if factor.stride == 0 and factor.low == factor.high and at_least(factor.low, 0):
                        return Offset(*(x * factor.low for x in scaled))
        return None
