"""Checks the arguments of a session."""

from __future__ import annotations

import numbers
import operator
import os
from typing import TYPE_CHECKING, Any

from sporeling.errors import InputError
from sporeling.runtime.host import usable_cores

if TYPE_CHECKING:
    from sporeling.runtime.arena import Arena
    from sporeling.runtime.cores import Cores
    from sporeling.session.config import Config

_MOST_THREADS = 1024


def checked_cores(cores: Any) -> Cores | None:
    if cores is None:
        return None
    from sporeling.runtime.cores import choose

    return choose(cores)


def checked_config(config: Any) -> Config | None:
    if config is None:
        return None
    from sporeling.session.config import Config, load_config

    if not isinstance(config, str | os.PathLike | Config):
        raise InputError(f"config must be the path of a configuration file, or None, got {config!r}")
    return config if isinstance(config, Config) else load_config(config)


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


def checked_outputs(names: Any) -> tuple[str, ...]:
    listed = [names] if isinstance(names, str) else names
    if not isinstance(listed, list | tuple) or not listed or not all(isinstance(name, str) for name in listed):
        raise InputError(f"outputs must be a list of one or more names of tensors or nodes, got {names!r}")
    return tuple(dict.fromkeys(listed))


def checked_arena(arena: Any) -> Arena | None:
    if arena is None:
        return None
    from sporeling.runtime.arena import Arena

    if not isinstance(arena, Arena):
        raise InputError(f"arena must be a sporeling.Arena or None, got {type(arena).__name__}")
    return arena


def checked_timeout(timeout: Any) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real) or not float(timeout) > 0:
        raise InputError(f"timeout must be a positive number of seconds, or None, got {timeout!r}")
    return float(timeout)
