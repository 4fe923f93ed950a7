"""From a seed to a damaged file, and its trial under caps on memory and processor time."""

from __future__ import annotations

import os
import resource
import signal
import warnings
from collections.abc import Callable
from random import Random
from typing import NamedTuple

import psutil

from fuzz.files import models, settings
from fuzz.files.seeds import Seed

_MOST_SECONDS = 10  # of processor time, which a busy machine does not stretch
_MOST_BYTES = 1 << 30  # beyond what the process has already


class Parser(NamedTuple):
    share: int  # of each hundred seeds
    native: float  # the share of its files that go on to machine code, besides those with a node of a new sort
    make: Callable[[str, Random], Seed] = models.make
    trial: Callable[[Seed, bool], list[str]] = models.trial


PARSERS = {
    "ms": Parser(22, 0.01),
    "mindir": Parser(10, 0.005),
    "tflite": Parser(20, 0.01),
    "onnx": Parser(16, 0.01),
    "onnx-spec": Parser(17, 0.01),
    "config": Parser(5, 0, settings.make_config, settings.try_config),
    "plan": Parser(5, 0.01, settings.make_plan, settings.try_plan),
    "cache": Parser(5, 0.005, settings.make_entry, settings.try_entry),
}
_TURNS = [kind for kind, parser in PARSERS.items() for _ in range(parser.share)]


class Case(NamedTuple):
    kind: str
    mutant: Seed
    native: bool


class Slow(BaseException):
    """No `Exception`, or a reader might take it for the file's fault."""


def kind_of(seed: int) -> str:
    return _TURNS[seed % len(_TURNS)]


def generate(seed: int) -> Case:
    kind, chance = kind_of(seed), Random(seed)
    with warnings.catch_warnings(action="ignore"):
        return Case(kind, PARSERS[kind].make(kind, chance), chance.random() < PARSERS[kind].native)


def trial(case: Case) -> list[str]:
    """How far the file got. Call it in a process of its own, which keeps the caps. A warning is a fault too."""
    os.environ["SPORELING_CACHE"] = os.devnull
    if resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + _MOST_BYTES,) * 2)
    signal.signal(signal.SIGPROF, _give_up)
    signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS)
    try:
        with warnings.catch_warnings(action="error"):
            return PARSERS[case.kind].trial(case.mutant, case.native)
    except Slow as error:
        raise TimeoutError(f"more than {_MOST_SECONDS} s").with_traceback(error.__traceback__) from None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _give_up(*_: object) -> None:
    raise Slow
