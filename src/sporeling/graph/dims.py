"""Dimensions: integers, or polynomials over symbols and the atoms `//`, `%`, `min` and `max`.

Expressions are kept in a normal form, so `==` is a cheap test that is never wrongly true. Whatever reduces to a
number comes back as a plain `int`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

from sporeling.limits import LimitError

LARGEST = 2**48  # no size, and no number that a size is computed from, is larger
_MOST_CROSS_TERMS = 16  # longer sums are not multiplied out: products of products would grow exponentially
_MOST_TERMS, _HIGHEST_DEGREE, _MOST_BITS = 4096, 256, 4096
_SHALLOW = 32  # atoms inside one another, which recursion can follow
_LONGEST_SHOWN = 200  # atoms; those that share their operands would be written out exponentially often
_BEYOND = 2**64  # a run fails before an atom gets there

Dim: TypeAlias = "int | Expr"
Shape: TypeAlias = "tuple[Dim, ...]"
_Monomial: TypeAlias = "tuple[Atom, ...]"

_serials = itertools.count()
_atoms: WeakValueDictionary[tuple[str, Dim, Dim], Atom] = WeakValueDictionary()


class Atom:
    """A factor that arithmetic cannot look into: a symbol (no operands), or `kind` applied to two operands."""

    __slots__ = ("__weakref__", "depth", "high", "kind", "length", "low", "operands", "serial", "symbols")

    def __init__(self, kind: str, operands: tuple[Dim, ...], low: int, high: int) -> None:
        self.kind, self.operands, self.low, self.high = kind, operands, low, high
        self.serial = next(_serials)
        self.symbols: frozenset[Expr] = symbols_of(operands)
        inner = [atom for operand in operands if isinstance(operand, Expr) for atom in _atoms_of(operand)]
        self.depth: int = 1 + max((atom.depth for atom in inner), default=0)
        self.length: int = min(1 + sum(atom.length for atom in inner), _LONGEST_SHOWN + 1)

    def __lt__(self, other: Atom) -> bool:
        return self.serial < other.serial

    def __repr__(self) -> str:
        if not self.operands:
            return self.kind
        if self.length > _LONGEST_SHOWN:
            return f"size{self.serial}"
        if self.kind in ("min", "max"):
            return f"{self.kind}{self.operands}"
        left, right = (f"({x})" if isinstance(x, Expr) and x.atom is None else str(x) for x in self.operands)
        return f"({left} {self.kind} {right})"


class Expr:
    """A sum of terms, each a product of atoms with an integer coefficient."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: tuple[tuple[_Monomial, int], ...]) -> None:
        if len(terms) > _MOST_TERMS or len(terms[0][0]) > _HIGHEST_DEGREE:
            raise _too_complex(f"has more than {_MOST_TERMS} terms, or more than {_HIGHEST_DEGREE} factors in one")
        self.terms = terms
        self._hash = hash(terms)

    @property
    def atom(self) -> Atom | None:
        """The atom that this expression consists of, if it is no more than that."""
        (monomial, coefficient), *rest = self.terms
        return monomial[0] if not rest and coefficient == 1 and len(monomial) == 1 else None

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __bool__(self) -> bool:
        raise TypeError(f"the symbolic dimension {self} has no truth value")

    def __add__(self, other: Dim) -> Dim:
        return _sum((*self.terms, *_terms(other)))

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, Expr) and (len(self.terms) - 1) * (len(other.terms) - 1) > _MOST_CROSS_TERMS:
            return _sealed(self) * _sealed(other)
        return _sum((tuple(sorted(m + n)), _bounded(c * d)) for m, c in self.terms for n, d in _terms(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_div(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floor_div(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return modulo(self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return modulo(other, self)

    def __repr__(self) -> str:
        def term(monomial: _Monomial, coefficient: int) -> str:
            factors = [] if abs(coefficient) == 1 and monomial else [str(abs(coefficient))]
            return ("- " if coefficient < 0 else "+ ") + "*".join(factors + [repr(atom) for atom in monomial])

        return " ".join(term(*item) for item in self.terms).removeprefix("+ ")


def symbol(name: str = "", low: int = 0, high: int = LARGEST) -> Expr:
    """A new symbol. Its name is only for people: two symbols of one name are different."""
    atom = Atom(name, (), low, high)
    atom.kind = name or f"n{atom.serial}"
    return _of(atom)


def is_symbol(dim: object) -> bool:
    return isinstance(dim, Expr) and dim.atom is not None and not dim.atom.operands


def symbols_of(dims: Iterable[object]) -> frozenset[Expr]:
    found: set[Expr] = set()
    for dim in dims:
        if isinstance(dim, Expr):
            for atom in _atoms_of(dim):
                found |= atom.symbols if atom.operands else {_of(atom)}
    return frozenset(found)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
        if type(result) is int:
            _bounded(result)
    return result


def floor_div(a: Dim, b: Dim) -> Dim:
    """`a // b`, rounding down. Common factors cancel; else a zero divisor gives zero, which suits empty tensors."""
    if a == 0 or b == 0:
        return 0
    if not isinstance(b, Expr):
        return _divide_by_number(a, int(b)) if isinstance(a, Expr) else a // b
    if (quotient := exact_quotient(a, b)) is not None:
        return quotient
    low, high = bounds(a)
    reach = max(-low, high)
    return _apply("//", a, b, 0 if low >= 0 and bounds(b)[0] >= 0 else -reach, reach)


def ceil_div(a: Dim, b: Dim) -> Dim:
    """`a / b` rounded up, for a positive `b`."""
    return floor_div(a + b - 1, b)


def round_up(a: Dim, multiple: int) -> Dim:
    return ceil_div(a, multiple) * multiple


def modulo(a: Dim, b: Dim) -> Dim:
    """`a % b` with the sign of `b`; zero when `b` is zero."""
    if not isinstance(a, Expr) and not isinstance(b, Expr):
        return a % b if b else 0
    if b == 0 or exact_quotient(a, b) is not None:
        return 0
    low, high = bounds(b)
    return _apply("%", a, b, min(low + 1, 0), max(high - 1, 0))


def minimum(a: Dim, b: Dim) -> Dim:
    if at_least(b, a):
        return a
    if at_least(a, b):
        return b
    return _extreme(min, a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    if at_least(a, b):
        return a
    if at_least(b, a):
        return b
    return _extreme(max, a, b)


def clamp(a: Dim, low: Dim, high: Dim) -> Dim:
    return minimum(maximum(a, low), high)


def less(a: Dim, b: Dim) -> Dim:
    """1 where `a < b`, else 0."""
    return clamp(b - a, 0, 1)


def equal(a: Dim, b: Dim) -> Dim:
    """1 where `a == b`, else 0."""
    return 1 - minimum(maximum(maximum(a - b, b - a), 0), 1)


def select(condition: Dim, a: Dim, b: Dim) -> Dim:
    """`a` where `condition` is 1, `b` where it is 0."""
    return b + condition * (a - b)


def broadcast(a: Dim, b: Dim) -> Dim:
    """`b` where `a` is 1, else `a`. As one atom, so that it cancels in quotients as a symbol does."""
    size = select(equal(a, 1), b, a)
    if not isinstance(size, Expr) or size in (a, b):
        return size
    lows, highs = zip(bounds(a), bounds(b))
    return _apply("//", size, 1, min(lows), max(highs))


def bounds(dim: Dim) -> tuple[int, int]:
    """The least and the greatest value that `dim` may take."""
    total_low = total_high = 0
    for monomial, coefficient in _terms(dim):
        low = high = coefficient
        for atom in monomial:
            corners = (low * atom.low, low * atom.high, high * atom.low, high * atom.high)
            low, high = min(corners), max(corners)
        total_low, total_high = total_low + low, total_high + high
    return total_low, total_high


def largest_factor(dim: Dim) -> int:
    return max((abs(coefficient) for monomial, coefficient in _terms(dim) if monomial), default=0)


def at_least(a: Dim, b: Dim, effort: int = 2) -> bool:
    """Whether `a >= b` can be proved."""
    difference = a - b
    low, high = bounds(difference)
    if low >= 0 or high < 0 or effort == 0:
        return low >= 0
    for monomial, coefficient in _terms(difference):
        if len(monomial) == 1 and monomial[0].operands and monomial[0].kind in ("min", "max"):
            rest = difference - _of(monomial[0]) * coefficient
            cases = (at_least(rest + operand * coefficient, 0, effort - 1) for operand in monomial[0].operands)
            return any(cases) if (monomial[0].kind == "max") == (coefficient > 0) else all(cases)
    return False


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """The polynomial `q` with `a == q * b`, if there is one."""
    if b == 0:
        return None
    leading, scale = _terms(b)[0]
    quotient: Dim = 0
    while a != 0:
        monomial, coefficient = _terms(a)[0]
        factors = list(monomial)
        for atom in leading:
            if atom not in factors:
                return None
            factors.remove(atom)
        if coefficient % scale:
            return None
        step = _sum([(tuple(factors), coefficient // scale)])
        quotient, a = quotient + step, a - step * b
    return quotient


def depth(dim: Dim) -> int:
    return max(atom.depth for atom in _atoms_of(dim)) if isinstance(dim, Expr) else 0


def complexity(dim: Dim) -> int:
    """A rough size of the expression, for choosing among equal ones; 0 for a number."""
    return sum(3 if atom.operands else 1 for atom in _atoms_of(dim)) + len(dim.terms) if isinstance(dim, Expr) else 0


_OPERATIONS: Mapping[str, Callable[[Any, Any], Any]] = {"//": floor_div, "%": modulo, "min": minimum, "max": maximum}


def deep_atoms(expr: Expr, is_known: Callable[[Atom], bool]) -> list[Atom]:
    """To be evaluated in this order, which needs no deep recursion."""
    found, pending = set(), [expr]
    while pending:
        for atom in _atoms_of(pending.pop()):
            if atom.depth > _SHALLOW and atom not in found and not is_known(atom):
                found.add(atom)
                pending += [operand for operand in atom.operands if isinstance(operand, Expr)]
    return sorted(found)


def substitute(dim: Dim, values: Mapping[Expr, Dim] | Mapping[Expr, int]) -> Dim:
    """`dim` with the given symbols replaced."""
    known: dict[Atom, Dim] = {}

    def of_atom(atom: Atom) -> Dim:
        if atom not in known:
            if atom.operands:
                known[atom] = _OPERATIONS[atom.kind](*map(of_dim, atom.operands))
            else:
                known[atom] = values.get(_of(atom), _of(atom))
        return known[atom]

    def of_dim(dim: Dim) -> Dim:
        return sum(product(map(of_atom, monomial)) * coefficient for monomial, coefficient in _terms(dim))

    if not isinstance(dim, Expr):
        return dim
    for atom in deep_atoms(dim, known.__contains__):
        of_atom(atom)
    return of_dim(dim)


def evaluate(dim: Dim, values: Mapping[Expr, int]) -> int:
    result = substitute(dim, values)
    if isinstance(result, Expr):
        raise KeyError(f"{dim} holds symbols that have no value")
    return result


def estimate(dim: Dim, typical: int = 64) -> int:
    """`dim` with every symbol at a typical size: for heuristics, never for results."""
    return evaluate(dim, dict.fromkeys(symbols_of([dim]), typical))


def _too_complex(reason: str) -> LimitError:
    return LimitError(f"a dimension that the model computes {reason}")


def _bounded(number: int) -> int:
    if number.bit_length() > _MOST_BITS:
        raise _too_complex(f"has more than {_MOST_BITS} bits")
    return number


def _of(atom: Atom) -> Expr:
    return Expr((((atom,), 1),))


def _atoms_of(expr: Expr) -> Iterable[Atom]:
    return (atom for monomial, _ in expr.terms for atom in monomial)


def _terms(dim: Dim) -> tuple[tuple[_Monomial, int], ...]:
    return dim.terms if isinstance(dim, Expr) else (((), int(dim)),)


def _order(dim: Dim) -> list[tuple[list[int], int]]:
    return [([atom.serial for atom in monomial], coefficient) for monomial, coefficient in _terms(dim)]


def _sum(terms: Iterable[tuple[_Monomial, int]]) -> Dim:
    merged: dict[_Monomial, int] = {}
    for monomial, coefficient in terms:
        merged[monomial] = merged.get(monomial, 0) + coefficient
    # Highest degree first: `exact_quotient` needs an order that multiplying preserves.
    kept = sorted((item for item in merged.items() if item[1]), key=lambda item: (-len(item[0]), item[0]))
    if not kept:
        return 0
    return Expr(tuple(kept)) if kept[0][0] else kept[0][1]


def _apply(kind: str, a: Dim, b: Dim, low: int, high: int) -> Dim:
    if low == high:
        return low
    low, high = max(min(low, _BEYOND - 1), -_BEYOND), min(max(high, 1 - _BEYOND), _BEYOND)
    return _of(_atoms.setdefault((kind, a, b), Atom(kind, (a, b), low, high)))


def _sealed(expr: Expr) -> Dim:
    return _apply("//", expr, 1, *bounds(expr))


def _extreme(pick: Callable[[int, int], int], a: Dim, b: Dim) -> Dim:
    first, second = sorted((a, b), key=_order)
    low, high = map(pick, bounds(a), bounds(b))
    return _apply(pick.__name__, first, second, low, high)


def _divide_by_number(a: Expr, b: int) -> Dim:
    if b < 0:
        return floor_div(-a, -b)
    whole = _sum((m, c // b) for m, c in a.terms if not m or c % b == 0)
    rest = a - whole * b
    if not isinstance(rest, Expr):
        return whole
    if (common := math.gcd(b, *(c for m, c in rest.terms if m))) > 1:
        return whole + floor_div(_sum((m, c // common) for m, c in rest.terms), b // common)
    offset = dict(rest.terms).get((), 0)
    inner = rest - offset
    if isinstance(inner, Expr) and inner.atom is not None and inner.atom.operands and inner.atom.kind == "//":
        numerator, divisor = inner.atom.operands
        if isinstance(divisor, int):
            return whole + floor_div(numerator + offset * divisor, divisor * b)
    low, high = bounds(rest)
    return whole + _apply("//", rest, b, low // b, high // b)
