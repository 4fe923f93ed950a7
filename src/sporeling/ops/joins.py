"""Where paths of control meet: the most exact types that hold the values of them all."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from sporeling.errors import ModelError
from sporeling.graph import Dim, Expr, ListType, OptionalType, TensorType, Type, UnknownType, Value
from sporeling.graph.dims import substitute, symbol, symbols_of
from sporeling.graph.op import map_dims
from sporeling.graph.types import unwrapped
from sporeling.ops.lists import OptionalMake, join_lists
from sporeling.ops.recorder import Recorder

T = TypeVar("T")


def substituted(item: T, values: Mapping[Expr, Dim]) -> T:
    """A type, check or operator, or a tuple of them, with symbols replaced."""
    return map_dims(item, lambda dim: substitute(dim, values)) if values else item


@dataclass(frozen=True)
class Joined:
    """Types in which `fresh` symbols stand for the sizes that vary. Sizes that vary together share one."""

    types: tuple[Type, ...]
    fresh: tuple[Expr, ...]

    @staticmethod
    def of(rows: Sequence[Sequence[Type]], hidden: Collection[Expr] = ()) -> Joined:
        """Join the rows, place by place. Dimensions that hold `hidden` symbols count as varying."""
        if len(counts := {len(row) for row in rows}) > 1:
            raise ModelError(f"paths that meet give different numbers of values: {sorted(counts)}")
        fresh: dict[tuple[Dim, ...], Expr] = {}

        def is_visible(dim: Dim | None) -> bool:
            return symbols_of([dim]).isdisjoint(hidden)

        def join_dims(dims: tuple[Dim, ...]) -> Dim:
            return dims[0] if len(set(dims)) == 1 and is_visible(dims[0]) else fresh.setdefault(dims, symbol())

        def join(types: Sequence[Any]) -> Any:
            if any(isinstance(type_, OptionalType) for type_ in types):
                return OptionalType(join([unwrapped(type_) for type_ in types]))
            dtypes, kinds = {type_.dtype for type_ in types}, set(map(type, types))
            if len(dtypes) > 1:
                return UnknownType()
            if kinds == {ListType}:
                joint = join_lists(*types)
                shape = joint.item_shape and tuple(dim if is_visible(dim) else None for dim in joint.item_shape)
                return ListType(joint.dtype, shape, joint.blank)
            if kinds == {TensorType} and len({type_.rank for type_ in types}) == 1:
                return TensorType(dtypes.pop(), tuple(map(join_dims, zip(*(type_.shape for type_ in types)))))
            return UnknownType(*dtypes)

        joined = tuple(map(join, zip(*rows)))
        return Joined(joined, tuple(fresh.values()))

    def widened(self, types: Sequence[Type], hidden: Collection[Expr] = ()) -> Joined:
        """Types that hold these too: the very same object, if it does already."""
        wider = Joined.of([self.types, types], {*hidden, *self.fresh})
        return self if self.is_like(wider) else wider

    def is_like(self, other: Joined) -> bool:
        """Whether the two are equal but for which fresh symbols they use."""
        renaming = dict(zip(self.fresh, other.fresh))
        return len(self.fresh) == len(other.fresh) and substituted(self.types, renaming) == other.types

    def renewed(self, values: Mapping[Expr, Dim] | None = None) -> Joined:
        """With new fresh symbols, and `values` in place of other symbols."""
        fresh = tuple(symbol() for _ in self.fresh)
        return Joined(substituted(self.types, {**(values or {}), **dict(zip(self.fresh, fresh))}), fresh)


def types_of(values: Sequence[Value]) -> tuple[Type, ...]:
    return tuple(value.type for value in values)


def bound_in(b: Recorder) -> set[Expr]:
    """The symbols that the recorded nodes bind, which have no meaning outside their graph."""
    return {target for node in b.nodes for target in node.op.binds}


def sizes_given(parameters: Collection[Expr], declared: Sequence[Type], given: Sequence[Type]) -> dict[Expr, Dim]:
    """What the parameters in the declared types stand for, when values of the given types are passed."""
    sizes: dict[Expr, Dim] = {}
    for pair in zip(declared, given):
        wanted, actual = (unwrapped(type_) for type_ in pair)
        if isinstance(wanted, TensorType) and isinstance(actual, TensorType):
            sizes.update((p, d) for p, d in zip(wanted.shape, actual.shape) if isinstance(p, Expr) and p in parameters)
    return sizes


def conformed(b: Recorder, values: Sequence[Value], types: Sequence[Type]) -> list[Value]:
    """The values, each wrapped if its place holds an optional."""

    def conform(value: Value, type_: Type) -> Value:
        if isinstance(value.type, OptionalType) or not isinstance(type_, OptionalType):
            return value
        return b.record(OptionalMake(value.type), [value], [OptionalType(value.type)])[0]

    return list(map(conform, values, types))
