"""What one model may ask for, so that a small file cannot fill memory or take hours to open. See `docs/limits.md`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from sporeling.errors import ModelError, RunError, UnsupportedError

MOST_NODES = 1_000_000
HIGHEST_RANK = 32  # NumPy's, where it broadcasts or iterates
LARGEST_TENSOR = 1 << 40  # bytes
DEEPEST_CALLS = 1000  # functions whose translation waits for that of another

_MIB = 1 << 20
_UNSTORED, _UNSTORED_PER_BYTE = 128 * _MIB, 1000
_TABLES, _ARRAYS, _STEPS, _FOLDED_BYTES, _FOLDED_WORK = 8 * _MIB, 512 * _MIB, 50_000, 256 * _MIB, 1 << 30  # at least


class LimitError(UnsupportedError):
    """No `ModelError`, which would be put off until a run takes the branch that it arose in."""


@dataclass
class Quota:
    """Grows with the model: by `rate` for each of its bytes or nodes."""

    complaint: str = ""
    allowed: float = math.inf
    rate: int = 0
    spent: float = 0

    def grow(self, count: float) -> None:
        self.allowed += self.rate * count

    def covers(self, amount: float) -> bool:
        return self.spent + amount <= self.allowed

    def note(self, amount: float) -> None:
        """For what has been spent already."""
        self.spent += amount

    def spend(self, amount: float) -> None:
        self.spent += amount
        if self.spent > self.allowed:
            raise LimitError(self.complaint.format(int(self.allowed)))


class Allowance:
    """For one reading of a model, or for one optimisation."""

    def __init__(self, file_bytes: float = math.inf, nodes: float = 0) -> None:
        self.file_bytes, self.nodes = 0.0, 0.0
        self.tables = Quota("the file's tables overlap: they come to more than the limit of {} bytes", _TABLES, 8)
        self.arrays = Quota("the model's constants expand to more than the limit of {} bytes", _ARRAYS, 128)
        self.steps = Quota("the model's calls, loops and operators expand past the limit of {} steps", _STEPS, 16)
        self.folded_bytes = Quota("", _FOLDED_BYTES, 64)  # folding stops short of it
        self.folded_work = Quota("loading the model would take more than the limit of {} operations", _FOLDED_WORK, 256)
        self.add_file(file_bytes)
        self.add_nodes(nodes)

    def add_file(self, size: float) -> None:
        self.file_bytes += size
        for quota in (self.tables, self.arrays, self.folded_bytes, self.folded_work):
            quota.grow(size)

    def add_nodes(self, count: float) -> None:
        self.nodes += count
        self.steps.grow(count)

    def for_passes(self) -> Allowance:
        """They may fold as much again. Their steps follow from those of the reading, which were counted."""
        return Allowance(self.file_bytes, math.inf)


_current: ContextVar[Allowance] = ContextVar("allowance", default=Allowance(math.inf, math.inf))  # noqa: B039
allowance = _current.get  # outside `within` it has no end


@contextmanager
def within(given: Allowance) -> Iterator[None]:
    """Also turns the end of Python's stack, or of memory, into one of our errors."""
    token = _current.set(given)
    try:
        yield
    except RecursionError:
        raise LimitError("the model's subgraphs, functions or dimensions are nested too deeply") from None
    except MemoryError as error:
        raise RunError(f"out of memory while loading the model{f': {error}' * bool(str(error))}") from None
    finally:
        _current.reset(token)


def expect_few_nodes(count: int) -> None:
    if count > MOST_NODES:
        raise LimitError(f"the model has {count} nodes or more, and the limit is {MOST_NODES}")


def count_nodes(count: int) -> None:
    """A reader tells how many nodes it is about to read."""
    allowance().add_nodes(count)
    if math.isfinite(total := allowance().nodes):
        expect_few_nodes(int(total))


def expect_rank(rank: int) -> None:
    if rank > HIGHEST_RANK:
        raise ModelError(f"a tensor has {rank} axes, and the limit is {HIGHEST_RANK}")


def expect_possible(shape: Sequence[object], dtype: np.dtype[np.generic]) -> None:
    """Sizes that are free or 0 count as 1, so no product of the others can overflow."""
    expect_rank(len(shape))
    size = dtype.itemsize
    for dim in shape:
        if isinstance(dim, int) and dim:
            size *= dim
    if abs(size) > LARGEST_TENSOR:
        raise ModelError(f"{dtype}{list(shape)} would take {size} bytes; the limit for a tensor is {LARGEST_TENSOR}")


def expect_modest(shape: Iterable[int], dtype: DTypeLike, stored: int = 0) -> None:
    """For an array that the file describes and does not store. `stored` bytes of the file stand behind it."""
    shape = list(shape)
    expect_rank(len(shape))
    size, allowed = math.prod(shape) * np.dtype(dtype).itemsize, _UNSTORED + _UNSTORED_PER_BYTE * stored
    if size > allowed:
        raise ModelError(f"{np.dtype(dtype)}{shape} would take {size} bytes; the file accounts for {allowed}")
    allowance().arrays.spend(max(size, 0))
