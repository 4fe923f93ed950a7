"""Closures exist only while translating: what is left of one at run time is the tensors that it holds.

An item is a `Value`, a `Closure`, a `Choice`, a tuple of items, or something static such as a number or a text.
Its skeleton is the item with its values taken out, and a function is translated once for each skeleton it is given.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from sporeling.errors import ModelError
from sporeling.formats.ms.program import Function
from sporeling.formats.ms.table import as_value
from sporeling.graph import ListType, Type, Value
from sporeling.graph.types import BOOL
from sporeling.limits import allowance
from sporeling.ops import structured
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.lists import ListMake

_HOLE = object()
_ITEMS_IN_A_STEP = 32


@dataclass(frozen=True)
class Closure:
    function: Function
    arguments: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Choice:
    """One of several closures. A bool selector picks the first when it is true; a number is a position."""

    selector: Any
    options: tuple[Any, ...]


def map_leaves(item: Any, change: Callable[[Any], Any]) -> Any:
    match item:
        case tuple():
            allowance().steps.spend(len(item) / _ITEMS_IN_A_STEP)  # tuples that share their parts can be vast
            return tuple(map_leaves(part, change) for part in item)
        case Closure(function, arguments):
            return Closure(function, map_leaves(arguments, change))
        case Choice(selector, options):
            return Choice(change(selector), map_leaves(options, change))
    return change(item)


def take_apart(item: Any) -> tuple[Any, list[Value]]:
    values: list[Value] = []

    def take(leaf: Any) -> Any:
        if not isinstance(leaf, Value):
            return leaf
        values.append(leaf)
        return _HOLE

    return map_leaves(item, take), values


def put_together(skeleton: Any, values: Sequence[Value]) -> Any:
    left = iter(values)
    return map_leaves(skeleton, lambda leaf: next(left) if leaf is _HOLE else leaf)


def with_tensors(b: GraphBuilder, item: Any) -> Any:
    """A number as a constant, so that items which differ only in it have one skeleton."""
    return as_value(b, item) if isinstance(item, bool | int | float) else item


def select(b: GraphBuilder, selector: Value, options: tuple[Any, ...]) -> Any:
    """The item that `selector` picks among items that all exist already."""
    if all(option == options[0] for option in options):
        return options[0]
    if all(isinstance(option, tuple) and len(option) == len(options[0]) for option in options):
        return tuple(select(b, selector, column) for column in zip(*options))
    if all(isinstance(option, Closure | Choice) for option in options):
        return Choice(selector, options)
    values = [as_value(b, option) for option in options]
    return _fork(b, selector, [partial(lambda value, _: [value], value) for value in values])[0]


class _SkeletonsDiffer(Exception):
    pass


def fork(b: GraphBuilder, selector: Value, paths: Sequence[Callable[[GraphBuilder], Any]]) -> Any:
    """The item given by the path that `selector` picks. No other path runs."""
    skeletons = set()

    def follow(path: Callable[[GraphBuilder], Any], inner: GraphBuilder) -> list[Value]:
        skeleton, values = take_apart(map_leaves(path(inner), partial(with_tensors, inner)))
        skeletons.add(skeleton)
        if len(skeletons) > 1:
            raise _SkeletonsDiffer
        return values

    try:
        values = _fork(b, selector, [partial(follow, path) for path in paths])
    except _SkeletonsDiffer:
        return _fork_unlike(b, selector, paths)
    return put_together(skeletons.pop(), values)


def _fork_unlike(b: GraphBuilder, selector: Value, paths: Sequence[Callable[[GraphBuilder], Any]]) -> Any:
    """The paths give different closures: each gives its own values, and blanks in place of those of the others."""
    sketches = [take_apart(path(b.nested())) for path in paths]

    def follow(taken: int, inner: GraphBuilder) -> list[Value]:
        groups = [[_blank(inner, value.type) for value in values] for _, values in sketches]
        groups[taken] = take_apart(paths[taken](inner))[1]
        return [value for group in groups for value in group]

    values = _fork(b, selector, [partial(follow, index) for index in range(len(paths))])
    return select(b, selector, put_together(tuple(skeleton for skeleton, _ in sketches), values))


def _blank(b: GraphBuilder, type_: Type) -> Value:
    if isinstance(type_, ListType):
        return b.apply(ListMake(type_.dtype))
    tensor = Value(type_).tensor
    return b.expand(b.constant(np.zeros((), tensor.dtype)), [d if isinstance(d, int) else 0 for d in tensor.shape])


def _fork(b: GraphBuilder, selector: Value, paths: Sequence[Callable[[GraphBuilder], list[Value]]]) -> Sequence[Value]:
    if selector.dtype != BOOL:
        return structured.switch(b, selector, paths)
    if len(paths) != 2:
        raise ModelError(f"a condition picks one of two closures, got {len(paths)}")
    return structured.branch(b, selector, *paths)
