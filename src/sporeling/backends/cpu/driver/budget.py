"""Adds up the workspace that a run can need, from the places where its code allocates."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from sporeling.backends.cpu.driver.heap import ALIGNMENT, HEADER_BYTES
from sporeling.graph import Dim, Expr
from sporeling.graph.dims import maximum, round_up, substitute, symbols_of

Regions = Sequence[Sequence[Dim]]  # of one block, each as large as the largest of its sizes

_FIRST_GUESS = 64 << 10  # bytes for what cannot be counted


class Budget:
    """`known` are the symbols that the shapes of the inputs bind. Other sizes are guessed, and may run out."""

    def __init__(self, known: Iterable[Expr]) -> None:
        self._known = frozenset(known)
        self._blocks: Counter[Dim] = Counter()
        self._carriers: dict[Dim, set[int]] = defaultdict(set)  # the loops that may keep more blocks of a size
        self._cells: list[int] = []  # how many blocks each loop carries
        self._loops: list[int] = []  # those around the code being written
        self._scratch: dict[Dim, None] = {}
        self.is_complete = True

    def count(self, regions: Regions | None, *, is_arena: bool = False, may_recur: bool = False) -> bool:
        """Whether the size follows from the inputs' shapes, and only a known number of such blocks live at once."""
        if regions is None:
            self.is_complete = False
            return False
        size = sum(round_up(_largest([0, *sizes]), ALIGNMENT) for sizes in regions)
        unknown = symbols_of([size]) - self._known
        if unknown or may_recur:
            self.is_complete = False
            self._blocks[2 * substitute(size, dict.fromkeys(unknown, 1))] += 1
            return False
        self._blocks[size] += 1
        self._carriers[size].update(() if is_arena else self._loops)
        return True

    def count_scratch(self, size: Dim) -> None:
        if symbols_of([size]) <= self._known:
            self._scratch[size] = None
        else:
            self.is_complete = False

    @contextmanager
    def loop(self, cells: int) -> Iterator[None]:
        self._loops.append(len(self._cells))
        self._cells.append(cells)
        yield
        self._loops.pop()

    @property
    def blocks(self) -> Dim:
        """Their bytes, headers included."""
        total: Dim = 0 if self.is_complete else _FIRST_GUESS
        for size, count in self._blocks.items():
            carried = sum(self._cells[loop] for loop in self._carriers[size])
            total += (count + carried) * (maximum(size, ALIGNMENT) + HEADER_BYTES)
        return total

    @property
    def scratch(self) -> Dim:
        """The bytes of each thread's block."""
        return _largest([ALIGNMENT, *self._scratch])


def _largest(sizes: Sequence[Dim]) -> Dim:
    """By halves, since expressions may not nest deeply."""
    half = len(sizes) // 2
    return maximum(_largest(sizes[:half]), _largest(sizes[half:])) if half else sizes[0]
