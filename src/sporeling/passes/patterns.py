"""Patterns are written as the formula that they match.

The matcher copes with the order of operands, with the association of products, and with constants that were rounded.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeAlias

from sporeling.graph import Value
from sporeling.graph.types import FLOAT64, is_float
from sporeling.ops.elementwise import Map
from sporeling.ops.reduction import Reduce
from sporeling.passes.facts import inputs_of, scalar
from sporeling.passes.rewriter import Pass, Rewriter

# By the bytes in a float. Constants are written down with six digits or more, but float64 is there for the others.
_TOLERANCE = {2: 1e-3, 4: 5e-6, 8: 1e-15}
_ROUNDING, _ROUNDING_OF_FLOAT64 = 2e-7, 4e-16
_MOST_FACTORS = 8
_COMMUTATIVE = ("add", "min", "max")

Bound: TypeAlias = dict[str, Any]
Term: TypeAlias = "Pattern | float"


@dataclass(frozen=True)
class Factors:
    """`coefficient` times the `items`, each of which has the power 1 or -1."""

    coefficient: float
    items: tuple[tuple[Value, int], ...]
    scalars: int  # how many constants went into the coefficient

    def multiply(self, b: Rewriter, result: Value) -> Value:
        for value, power in self.items:
            result = b.map("mul" if power == 1 else "div", result, value)
        is_one = abs(self.coefficient - 1) < (_ROUNDING_OF_FLOAT64 if result.dtype == FLOAT64 else _ROUNDING)
        return result if is_one else b.map("mul", result, self.coefficient)


def factorize(b: Rewriter, value: Value) -> Factors:
    """A float as a product, looking into those inner products that nothing else reads."""
    items: list[tuple[Value, int]] = []
    coefficient, scalars = 1.0, 0
    pending = [(value, 1)]
    while pending:
        part, power = pending.pop()
        may_open = part is value or (b.is_private(part) and len(items) + len(pending) + scalars < _MOST_FACTORS)
        if (number := scalar(part)) and _is_moderate(number) and _is_moderate(coefficient * number**power):
            coefficient, scalars = coefficient * number**power, scalars + 1
        elif may_open and (pair := inputs_of(part, "mul")):
            pending += [(pair[1], power), (pair[0], power)]
        elif may_open and (pair := inputs_of(part, "div")):
            pending += [(pair[1], -power), (pair[0], power)]
        elif may_open and (single := inputs_of(part, "neg")):
            coefficient, scalars = -coefficient, scalars + 1
            pending.append((single[0], power))
        else:
            items.append((part, power))
    return Factors(coefficient, tuple(items), scalars)


def _is_moderate(number: float) -> bool:
    """Other factors are there to overflow, or to mask."""
    return 2**-24 < abs(number) < 2**24


def is_close(number: float | None, wanted: float, like: Value) -> bool:
    tolerance = _TOLERANCE.get(like.dtype.itemsize, 0)
    return number is not None and math.isclose(number, wanted, rel_tol=tolerance)


class Pattern:
    def matches(self, b: Rewriter, value: Value, bound: Bound) -> Iterator[Bound]:
        """Each way in which `value` fits, as `bound` with the variables added that were not in it."""
        raise NotImplementedError

    def __add__(self, other: Term) -> Pattern:
        return call("add", self, other)

    def __sub__(self, other: Term) -> Pattern:
        return call("sub", self, other)

    def __mul__(self, other: Term) -> Pattern:
        left, right = _as_product(self), _as_product(other)
        return Product(left.coefficient * right.coefficient, left.items + right.items)

    def __truediv__(self, other: Term) -> Pattern:
        divisor = _as_product(other)
        return self * Product(1 / divisor.coefficient, tuple((item, -power) for item, power in divisor.items))

    def __rtruediv__(self, other: float) -> Pattern:
        return _as_product(other) / self

    def __neg__(self) -> Pattern:
        return self * -1

    def __or__(self, other: Pattern) -> Pattern:
        return Either(self, other)

    __radd__ = __add__
    __rmul__ = __mul__


@dataclass(frozen=True)
class Variable(Pattern):
    name: str

    def matches(self, b: Rewriter, value: Value, bound: Bound) -> Iterator[Bound]:
        if bound.get(self.name, value) is value:
            yield {**bound, self.name: value}


@dataclass(frozen=True)
class Number(Pattern):
    number: float

    def matches(self, b: Rewriter, value: Value, bound: Bound) -> Iterator[Bound]:
        if is_close(scalar(value), self.number, value):
            yield bound


@dataclass(frozen=True)
class Either(Pattern):
    first: Pattern
    second: Pattern

    def matches(self, b: Rewriter, value: Value, bound: Bound) -> Iterator[Bound]:
        yield from self.first.matches(b, value, bound)
        yield from self.second.matches(b, value, bound)


@dataclass(frozen=True)
class Call(Pattern):
    function: str
    arguments: tuple[Pattern, ...]

    def matches(self, b: Rewriter, value: Value, bound: Bound) -> Iterator[Bound]:
        if given := inputs_of(value, self.function):
            yield from _each_matches(b, self.arguments, given, bound)
            if self.function in _COMMUTATIVE:
                yield from _each_matches(b, self.arguments, given[::-1], bound)


@dataclass(frozen=True)
class Reduction(Pattern):
    """All the reductions of one pattern are over the same axes, which are bound to `axes`."""

    function: str
    argument: Pattern

    def matches(self, b: Rewriter, value: Value, bound: Bound) -> Iterator[Bound]:
        op = value.op
        if isinstance(op, Reduce) and op.function == self.function and bound.get("axes", op.axes) == op.axes:
            yield from self.argument.matches(b, inputs_of(value, Reduce)[0], {**bound, "axes": op.axes})


@dataclass(frozen=True)
class Product(Pattern):
    coefficient: float
    items: tuple[tuple[Pattern, int], ...]

    def matches(self, b: Rewriter, value: Value, bound: Bound) -> Iterator[Bound]:
        factors = factorize(b, value)
        if len(factors.items) == len(self.items) and is_close(factors.coefficient, self.coefficient, value):
            yield from (found for found, _ in self.among(b, factors, bound))

    def among(self, b: Rewriter, factors: Factors, bound: Bound) -> Iterator[tuple[Bound, Factors]]:
        """Each way in which some of the factors fit, with what is left of them."""
        if not self.items:
            yield bound, Factors(factors.coefficient / self.coefficient, factors.items, factors.scalars)
            return
        (pattern, wanted), others = self.items[-1], Product(self.coefficient, self.items[:-1])
        for index, (value, power) in enumerate(factors.items):
            for found in pattern.matches(b, value, bound) if power == wanted else ():
                rest = factors.items[:index] + factors.items[index + 1 :]
                yield from others.among(b, Factors(factors.coefficient, rest, factors.scalars), found)


def call(function: str, *arguments: Term) -> Pattern:
    return Call(function, tuple(term if isinstance(term, Pattern) else Number(term) for term in arguments))


def whole(product: Pattern) -> Pattern:
    """A product that is read several times, and so stays one factor of the products that it is in."""
    return Either(product, product)


def spelled(rules: Pass, *formulas: Callable[..., Pattern]) -> Callable[[Callable[..., Value | None]], None]:
    """Add a rule for floats that are computed by one of the formulas. It is called with their variables, by name.

    A product also matches within a longer one, whose other factors then multiply the rule's result.
    """
    patterns = [formula(*map(Variable, inspect.signature(formula).parameters)) for formula in formulas]
    triggers = {name for p in patterns for name in ([p.function] if isinstance(p, Call) else ["mul", "div"])}

    def add(build: Callable[..., Value | None]) -> None:
        @rules.rule(*triggers)
        @wraps(build)
        def rewrite(b: Rewriter, op: Map, *inputs: Value) -> Value | None:
            if not is_float(inputs[0].dtype):
                return None
            value = b.result
            for pattern in patterns:
                for bound, rest in _at_root(b, pattern, value):
                    if (result := build(b, **bound)) is not None:
                        return rest.multiply(b, result)
            return None

    return add


def _at_root(b: Rewriter, pattern: Pattern, value: Value) -> Iterator[tuple[Bound, Factors]]:
    if not isinstance(pattern, Product):
        return ((bound, Factors(1, (), 0)) for bound in pattern.matches(b, value, {}))
    return pattern.among(b, factorize(b, value), {})


def _each_matches(b: Rewriter, patterns: Sequence[Pattern], values: Sequence[Value], bound: Bound) -> Iterator[Bound]:
    if not patterns:
        yield bound
        return
    for found in patterns[0].matches(b, values[0], bound):
        yield from _each_matches(b, patterns[1:], values[1:], found)


def _as_product(term: Term) -> Product:
    if isinstance(term, Product):
        return term
    return Product(1, ((term, 1),)) if isinstance(term, Pattern) else Product(term, ())
