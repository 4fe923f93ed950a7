"""The words in which an activation keeps its symbols, addresses and small tensors, and the arithmetic on dimensions.

No value stays in a register from one instruction to the next, so a call can leave the code and come back by a jump.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

from sporeling.backends.cpu.driver.launches import Operand
from sporeling.backends.cpu.ir import Index, Pointer, Val, Variable, system
from sporeling.graph import Dim, Expr
from sporeling.graph.dims import Atom, deep_atoms, is_symbol

ZERO, SELF, WEIGHTS, CALLER, RESUME, DEPTH, _RESERVED = range(7)
SMALL = 64  # bytes. A tensor known to be no larger lies in the frame, and is passed by value.


class Place(NamedTuple):
    """Where a value lies: `offset` bytes past the address in slot `base`."""

    base: int
    offset: int = 0
    owner: int | None = None  # the slot of the block to retain for it: ZERO if it lasts the run, None if it cannot last


def is_small(size: Dim) -> bool:
    return not isinstance(size, Expr) and size <= SMALL


class Frame:
    def __init__(self, current: Variable[Pointer], on_overflow: Callable[[Val], None]) -> None:
        self._current, self._on_overflow = current, on_overflow
        self.slots = _RESERVED
        self._symbols: dict[Expr, int] = {}
        self._computed: ChainMap[tuple[Expr | Atom, bool], int] = ChainMap()

    def reserve(self, count: int = 1) -> int:
        self.slots += count
        return self.slots - count

    def room(self, size: Dim) -> Place:
        """For a small tensor."""
        assert not isinstance(size, Expr)
        return Place(SELF, 8 * self.reserve(-(-size // 8)))

    def place_of(self, slot: int) -> Place:
        """A slot as an int64 scalar."""
        return Place(SELF, 8 * slot)

    def __getitem__(self, slot: int) -> Val:
        return self._current.value.load(slot)

    def __setitem__(self, slot: int, value: Index) -> None:
        system.put(self._current.value, slot, value)

    def keep(self, value: Index) -> int:
        slot = self.reserve()
        self[slot] = value
        return slot

    def address(self, place: Place) -> Val:
        return self.read(Operand(place.offset, place.base))

    def read(self, operand: Operand) -> Val:
        frame = self._current.value
        terms = (frame.address if slot == SELF else self[slot] for slot in operand[1:] if slot != ZERO)
        return frame.function.index(sum(terms) + operand.number)

    # Dimensions

    def slot_of(self, symbol: Expr) -> int:
        if symbol not in self._symbols:
            self._symbols[symbol] = self.reserve()
        return self._symbols[symbol]

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is computed inside is forgotten afterwards: for code that may be skipped, or rebinds its symbols."""
        self._computed = self._computed.new_child()
        yield
        self._computed = self._computed.parents

    def dim(self, dim: Dim) -> Val:
        """The run fails if `dim` overflows."""
        if isinstance(dim, Expr):
            return self[self._slot(dim, exact=True)]
        f = self._current.value.function
        if not -(2**63) <= dim < 2**63:
            self._on_overflow(f.index(1).ne(0))
        return f.index(int(dim))

    def operand(self, dim: Dim, *, exact: bool = False) -> Operand:
        """Unless `exact` it wraps around, as offsets into empty tensors and costs may."""
        return Operand(0, self._slot(dim, exact)) if isinstance(dim, Expr) else Operand(int(dim))

    def _slot(self, expr: Expr, exact: bool) -> int:
        if is_symbol(expr):
            return self._symbols[expr]
        for atom in deep_atoms(expr, lambda atom: (atom, True) in self._computed):
            self._atom_slot(atom)
        if expr.atom is not None:
            return self._atom_slot(expr.atom)
        known = self._computed.get((expr, True)) or self._computed.get((expr, exact))
        if known is None:
            known = self._computed[expr, exact] = self.keep(self._polynomial(expr, exact))
        return known

    def _polynomial(self, expr: Expr, exact: bool) -> Val:
        f, overflows = self._current.value.function, []

        def combine(operation: str, operands: list[Val]) -> Val:
            result = operands[0]
            for operand in operands[1:]:
                if exact:
                    result, overflow = system.checked(operation, result, operand)
                    overflows.append(overflow)
                else:
                    result = result.binary(operation, operand)
            return result

        terms = []
        for monomial, coefficient in expr.terms:
            factors = [self[self._atom_slot(atom)] for atom in monomial]
            if coefficient != 1 or not factors:
                factors.append(f.index(coefficient))
            terms.append(combine("mul", factors))
        total = combine("add", terms)
        if overflows:
            self._on_overflow(reduce(Val.__or__, overflows))
        return total

    def _atom_slot(self, atom: Atom) -> int:
        if not atom.operands:
            return self._symbols[Expr((((atom,), 1),))]
        if (atom, True) not in self._computed:
            a, b = map(self.dim, atom.operands)
            self._computed[atom, True] = self.keep(_OPERATIONS[atom.kind](a, b))
        return self._computed[atom, True]


def _divide(a: Val, b: Val) -> tuple[Val, Val]:
    """Python's `divmod`, with zeros for a divisor of zero."""
    f = a.function
    is_trivial = b.eq(0) | b.eq(-1)  # the processor traps on both
    divisor = f.select(is_trivial, 1, b)
    quotient, rest = a.binary("sdiv", divisor), a.binary("srem", divisor)
    is_short = rest.ne(0) & ((rest ^ divisor) < 0)
    return f.select(is_trivial, a * b, f.select(is_short, quotient - 1, quotient)), f.select(is_short, rest + b, rest)


_OPERATIONS: dict[str, Callable[[Val, Val], Val]] = {
    "//": lambda a, b: _divide(a, b)[0],
    "%": lambda a, b: _divide(a, b)[1],
    "min": lambda a, b: a.function.minimum(a, b),
    "max": lambda a, b: a.function.maximum(a, b),
}
