"""Lists of tensors, and optionals. Both are values: an operator gives a new list, and leaves its input as it is.

Positions are integer tensors of one element, and count from the end when negative. An item that was reserved but never
set is None, and reading it is an error.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from sporeling.errors import ModelError, RunError
from sporeling.graph import Array, Check, Dim, DType, Expr, ListType, Op, OptionalType, TensorType, Type, UnknownType
from sporeling.graph.dims import symbol
from sporeling.graph.types import BOOL, INT64, is_integer, unwrapped
from sporeling.ops.shapes import normal_axis, numbers

Items = list[Array | None]
LONGEST_LIST = 2**28  # that a count or a position from the data may ask for


def join_lists(*lists: ListType) -> ListType:
    """The type of a list that may hold the items of any of these."""
    if len({each.dtype for each in lists}) > 1:
        raise ModelError(f"a list's items must have one element type, got {', '.join(str(x.dtype) for x in lists)}")
    shapes = [each.item_shape for each in lists if not each.blank]
    if not shapes:
        return lists[0]
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes) or len(set(map(len, known))) > 1:
        return ListType(lists[0].dtype)
    return ListType(lists[0].dtype, tuple(dims[0] if len(set(dims)) == 1 else None for dims in zip(*known)))


def _expect_list(type_: Type) -> ListType:
    if not isinstance(type_, ListType):
        raise ModelError(f"expected a list, got {type_}")
    return type_


def _list_of(item: Type) -> ListType:
    if not isinstance(item, TensorType):
        raise ModelError(f"a list holds tensors, got {item}")
    return ListType(item.dtype, item.shape)


def _with_item(items: Type, item: Type) -> ListType:
    # Files do not always say what an empty list will hold.
    return _list_of(item) if _expect_list(items).blank else join_lists(_expect_list(items), _list_of(item))


def _one_integer(*positions: Type) -> Iterator[Check]:
    for position in positions:
        if not isinstance(position, TensorType) or not is_integer(position.dtype):
            raise ModelError(f"a position or a count must be an integer, got {position}")
        yield Check(position.size, "==", 1, "the number of elements of a position or a count")


def _place(position: Array, items: Items, last: int) -> int:
    place = position.item()
    if not -len(items) <= place <= last:
        raise RunError(f"position {place} is out of range for a list of length {len(items)}")
    return place + len(items) if place < 0 else place


def _read(item: Array | None) -> Array:
    if item is None:
        raise RunError("an item of the list was never set")
    return item


@dataclass(frozen=True)
class ListMake(Op):
    dtype: DType

    def infer(self, *items: Type) -> ListType:
        return join_lists(*map(_list_of, items)) if items else ListType(self.dtype, blank=True)

    def reference(self, *items: Array) -> Items:
        return list(items)


@dataclass(frozen=True)
class ListReserve(Op):
    """`count` items: zeros if `item_shape` is complete, else unset."""

    dtype: DType
    item_shape: tuple[Dim | None, ...] | None = None

    @property
    def fills(self) -> bool:
        return self.item_shape is not None and None not in self.item_shape

    def infer(self, count: Type) -> ListType:
        return ListType(self.dtype, self.item_shape, blank=not self.fills)

    def requires(self, count: Type) -> Iterator[Check]:
        return _one_integer(count)

    def reference(self, count: Array) -> Items:
        if not 0 <= count.item() <= LONGEST_LIST:
            raise RunError(f"cannot reserve a list of length {count.item()}")
        shape: Any = self.item_shape
        return [np.zeros(shape, self.dtype) if self.fills else None] * count.item()


@dataclass(frozen=True)
class ListLength(Op):
    def infer(self, items: Type) -> TensorType:
        _expect_list(items)
        return TensorType(INT64, ())

    def reference(self, items: Items) -> Array:
        return np.array(len(items), np.int64)


@dataclass(frozen=True)
class ListSet(Op):
    """`(list, position, item)`. A position past the end makes the list grow, with unset items in the gap."""

    def infer(self, items: Type, position: Type, item: Type) -> ListType:
        return _with_item(items, item)

    def requires(self, items: Type, position: Type, item: Type) -> Iterator[Check]:
        return _one_integer(position)

    def reference(self, items: Items, position: Array, item: Array) -> Items:
        place = _place(position, items, LONGEST_LIST)
        changed = items + [None] * (place + 1 - len(items))
        changed[place] = item
        return changed


@dataclass(frozen=True)
class ListInsert(Op):
    """`(list, item[, position])`; at the end without a position."""

    def infer(self, items: Type, item: Type, *position: Type) -> ListType:
        return _with_item(items, item)

    def requires(self, items: Type, item: Type, *position: Type) -> Iterator[Check]:
        return _one_integer(*position)

    def reference(self, items: Items, item: Array, *position: Array) -> Items:
        changed = items.copy()
        changed.insert(_place(position[0], items, len(items)) if position else len(items), item)
        return changed


@dataclass(frozen=True)
class ListErase(Op):
    """`(list[, position])`; the last item without a position."""

    def infer(self, items: Type, *position: Type) -> ListType:
        return _expect_list(items)

    def requires(self, items: Type, *position: Type) -> Iterator[Check]:
        return _one_integer(*position)

    def reference(self, items: Items, *position: Array) -> Items:
        place = _place(position[0] if position else np.array(-1), items, len(items) - 1)
        return items[:place] + items[place + 1 :]


@dataclass(frozen=True, kw_only=True)
class FromList(Op):
    """Gives a tensor of type `result`, whose `fresh` symbols stand for the sizes that the list's type leaves open."""

    result: TensorType | UnknownType | None = None  # `prepared` fills these in
    fresh: tuple[Expr, ...] = ()

    @property
    def binds(self) -> tuple[Expr, ...]:
        return self.fresh

    def open_shape(self, items: ListType) -> Sequence[Dim | None] | None:
        raise NotImplementedError

    def prepared(self, *types: Type) -> Self:
        items = _expect_list(types[0])
        if (shape := self.open_shape(items)) is None:
            return replace(self, result=UnknownType(items.dtype))
        fresh = {axis: symbol() for axis, dim in enumerate(shape) if dim is None}
        result = TensorType(items.dtype, tuple(fresh[axis] if dim is None else dim for axis, dim in enumerate(shape)))
        return replace(self, result=result, fresh=tuple(fresh.values()))

    def infer(self, *types: Type) -> Type | None:
        return self.result


@dataclass(frozen=True)
class ListGet(FromList):
    """`(list, position)`."""

    def open_shape(self, items: ListType) -> Sequence[Dim | None] | None:
        if items.blank:
            raise ModelError("the list has no item to read")
        return items.item_shape

    def requires(self, items: Type, position: Type) -> Iterator[Check]:
        return _one_integer(position)

    def reference(self, items: Items, position: Array) -> Array:
        return _read(items[_place(position, items, len(items) - 1)])


@dataclass(frozen=True)
class ListConcat(FromList):
    """The items joined along `axis`, which with `stack` is a new one. Without items, the fresh sizes are 0."""

    axis: int = 0
    stack: bool = False

    def prepared(self, *types: Type) -> Self:
        op = super().prepared(*types)
        return replace(op, axis=normal_axis(op.axis, op.result.rank)) if isinstance(op.result, TensorType) else op

    def open_shape(self, items: ListType) -> Sequence[Dim | None] | None:
        if (shape := items.item_shape) is None:
            return [None] * (max(self.axis, ~self.axis) + 1) if items.blank else None
        axis = normal_axis(self.axis, len(shape) + self.stack)
        return (*shape[:axis], None, *shape[axis + (not self.stack) :])

    def reference(self, items: Items) -> Array:
        if not items:
            result: Any = self.result
            shape = result.shape if isinstance(result, TensorType) else (0,)
            return np.zeros(numbers([0 if dim in self.fresh else dim for dim in shape]), result.dtype)
        try:
            return (np.stack if self.stack else np.concatenate)([_read(item) for item in items], self.axis)
        except ValueError as error:
            raise RunError(f"the items of the list do not fit together: {error}") from error


@dataclass(frozen=True)
class ListSplit(Op):
    """`(x[, sizes])` cut along `axis`.

    A vector of sizes lists the parts. A scalar is the size of every part, but the last may be smaller. Without sizes
    each part is one slice, which loses the axis unless `keepdims`.
    """

    axis: int = 0
    keepdims: bool = True

    def prepared(self, *types: Type) -> Self:
        return replace(self, axis=normal_axis(self.axis, len(_list_of(types[0]).item_shape or ())))

    def infer(self, x: TensorType, *sizes: TensorType) -> ListType:
        if any(not is_integer(each.dtype) or each.rank > 1 for each in sizes):
            raise ModelError(f"the sizes of the parts must be an integer or a vector of them, got {sizes[0]}")
        middle = (None,) if sizes else (1,) if self.keepdims else ()
        return ListType(x.dtype, (*x.shape[: self.axis], *middle, *x.shape[self.axis + 1 :]))

    def reference(self, x: Array, *given: Array) -> Items:
        length, before = x.shape[self.axis], (slice(None),) * self.axis
        if not given and not self.keepdims:
            return [x[(*before, place, ...)] for place in range(length)]  # type: ignore[arg-type]
        sizes = given[0].tolist() if given else 1
        if isinstance(sizes, int) and sizes > 0:
            sizes = [min(sizes, length - start) for start in range(0, length, sizes)]
        if isinstance(sizes, int) or min(sizes, default=0) < 0 or sum(sizes) != length:
            raise RunError(f"cannot cut an axis of length {length} into parts of {sizes}")
        return [x[(*before, slice(end - size, end))] for size, end in zip(sizes, np.cumsum(sizes))]


@dataclass(frozen=True)
class OptionalMake(Op):
    """Its input as an optional; without an input, an absent `item_type`."""

    item_type: TensorType | ListType | UnknownType

    def prepared(self, *types: Type) -> Self:
        if any(isinstance(type_, OptionalType) for type_ in types):
            raise ModelError("an optional cannot hold an optional")
        return replace(self, item_type=types[0]) if types else self  # type: ignore[arg-type]

    def infer(self, *item: Type) -> OptionalType:
        return OptionalType(self.item_type)

    def reference(self, *item: Any) -> Any:
        return item[0] if item else None


@dataclass(frozen=True)
class OptionalHas(Op):
    def infer(self, optional: Type) -> TensorType:
        return TensorType(BOOL, ())

    def reference(self, optional: Any) -> Array:
        return np.array(optional is not None)


@dataclass(frozen=True)
class OptionalGet(Op):
    def infer(self, optional: Type) -> Type:
        return unwrapped(optional)

    def reference(self, optional: Any) -> Any:
        if optional is None:
            raise RunError("the optional is absent")
        return optional
