"""Shares the rounds of one long task among the threads of a launch: member 0 leads, and each has a part of a round.

A member may never come, or lose its core. So the leader does every part that nobody has begun.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sporeling.backends.cpu.ir import Pointer, Val, system
from sporeling.backends.cpu.ir.system import load_acquire, replace_if, store_release
from sporeling.backends.cpu.systems import system_of
from sporeling.graph.types import INT64

MOST_MEMBERS = 16
_LINE = 16  # words; neighbouring cache lines are fetched in pairs
WORDS = _LINE * MOST_MEMBERS

_ROUND, _NOTES = 0, 1  # in the leader's line
_BEGUN, _DONE = 0, 1  # in the others': the last round of that part
_OVER = -1
_PAUSES = 1000  # after so many, a waiting thread lets others have its core


class Team:
    """`board` is `WORDS` int64 that all members see, and are zero at first. A team of one leaves it alone."""

    def __init__(self, board: Pointer, members: Val) -> None:
        self._f = f = board.function
        own = f.stack(_LINE, INT64)
        own.store(f.index(0), _ROUND)
        self._board, self.members = f.select(members > 1, board, own), members
        self.notes = self._board + _NOTES  # a few words that the leader may write before a round

    @contextmanager
    def lead_round(self) -> Iterator[Val]:
        """A loop over the parts that fall to the leader. Afterwards all parts are done."""
        f, number = self._f, (self._board + _ROUND).load() + 1
        store_release(self._board + _ROUND, number)
        with f.loop(self.members) as part:
            line, is_mine = self._board + part * _LINE, f.variable(f.index(part).eq(0))
            with f.when(~is_mine.value):
                is_mine.value = replace_if(line + _BEGUN, number - 1, number)
            with f.when(is_mine.value):
                yield f.index(part)
                with f.when(f.index(part).ne(0)):
                    store_release(line + _DONE, number)
        with f.loop(1, self.members) as part, self._waiting() as leave_if:
            leave_if(load_acquire(self._board + (part * _LINE + _DONE)).eq(number))

    def dismiss(self) -> None:
        store_release(self._board + _ROUND, _OVER)

    @contextmanager
    def follow(self, member: Val) -> Iterator[None]:
        """A loop over the rounds in which `member` does its own part, until the team is dismissed."""
        line = self._board + member * _LINE
        with self._waiting() as leave_if:
            number = load_acquire(self._board + _ROUND)
            leave_if(number.eq(_OVER))
            with self._f.when(load_acquire(line + _BEGUN) < number):
                is_mine = replace_if(line + _BEGUN, number - 1, number)
                with self._f.when(is_mine):
                    yield
                    store_release(line + _DONE, number)

    @contextmanager
    def _waiting(self) -> Iterator[Callable[[Val], None]]:
        f = self._f
        turns = f.variable(f.index(0))
        with f.forever() as leave_if:
            yield leave_if
            system.pause(f)
            turns.value += 1
            with f.when((turns.value % _PAUSES).eq(0)):
                system_of(f).give_way()
