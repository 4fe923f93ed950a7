"""Working memory that several models share."""

from __future__ import annotations

import _thread
from typing import TYPE_CHECKING, Any

from sporeling.runtime.forking import Turn, abandon, survivors

if TYPE_CHECKING:
    from sporeling.runtime.native_state import Heap, State


class Arena:
    """Sessions that are given one arena need only as much working memory as the largest of them. They take turns."""

    def __init__(self) -> None:
        self._turn = Turn("an arena")
        self._state: State | None = None
        self._user = 0
        survivors.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Arena, ()

    def _lend(self, heap: Heap) -> State:
        """The state that owns the blocks. All programs' heaps work alike, so any one may serve to free them."""
        from sporeling.runtime.native_state import State

        if self._state is None:
            self._state = State(heap)
        self._user = _thread.get_ident()
        return self._state

    def after_fork(self) -> None:
        if self._state is not None and self._user != _thread.get_ident():
            abandon(self._state)
            self._state = None
