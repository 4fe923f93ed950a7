"""Checks the arguments of a session."""

from __future__ import annotations

import numbers
import operator
from typing import TYPE_CHECKING, Any

from sporeling.errors import InputError
from sporeling.runtime.host import usable_cores

if TYPE_CHECKING:
    from sporeling.runtime.cores import Cores

_MOST_THREADS = 1024


def checked_cores(cores: Any) -> Cores | None:
    if cores is None:
        return None
    from sporeling.runtime.cores import choose

    return choose(cores)


def checked_threads(threads: Any, cores: Cores | None = None) -> int:
    if threads is None:
        return min(cores.threads if cores else usable_cores(), _MOST_THREADS)
    if isinstance(threads, bool) or not hasattr(threads, "__index__") or not 1 <= threads <= _MOST_THREADS:
        raise InputError(f"threads must be a whole number from 1 to {_MOST_THREADS}, or None, got {threads!r}")
    return operator.index(threads)


def checked_parallel_branches(choice: Any) -> bool | None:
    if choice is not None and not isinstance(choice, bool):
        raise InputError(f"parallel_branches must be True, False or None, got {choice!r}")
    return choice


def checked_timeout(timeout: Any) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real) or not float(timeout) > 0:
        raise InputError(f"timeout must be a positive number of seconds, or None, got {timeout!r}")
    return float(timeout)
