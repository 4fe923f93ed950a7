"""What a back end gives, and the runtime runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from sporeling.runtime.records import Record

if TYPE_CHECKING:
    from sporeling.runtime.context import Context

OWN_DEVICES = ("cpu", "reference")  # generated code, and NumPy


class Step(Record):
    """One unit of work: a kernel with everything that was fused into it."""

    name: str
    ops: tuple[str, ...]
    device: str  # "cpu" only when generated code runs it, "reference" when NumPy does
    precision: str  # "fp32"
    reason: str = ""  # why a device of higher priority did not take it


class Timing(Record):
    """What one step did in one run, summed over its calls. A loop's or a branch's time leaves out its inner steps."""

    seconds: float = 0.0
    calls: int = 0
    flops: int = 0
    bytes: int = 0  # of its inputs, weights and results


class Image(Record):
    """A native program as data. From the cache, `weights` is a read-only mapping that starts on a page."""

    metadata: dict[str, Any]  # what JSON can hold; tuples may come back as lists
    code: bytes
    weights: memoryview
    notes: bytes | memoryview = b""  # the back end's own, for when the weights are updated


class Program(Protocol):
    """Several threads may run one program at once, each with its own `Context`."""

    steps: tuple[Step, ...]

    def run(self, arguments: Sequence[Any], context: Context) -> list[Any]:
        """Tensors are arrays, lists are lists of arrays, and an absent optional is None.

        Arrays come in aligned, C-contiguous and of the graph's input types; a symbol has one size wherever it stands.
        They are only read. Results are like that too, writable, and share no memory with anything else.
        A check that fails raises its `Check.failure`, and a run that was told to stop raises `context.stop_error()`.
        """

    def profile(self, arguments: Sequence[Any], context: Context) -> tuple[list[Any], list[Timing]]:
        """As `run`, with a timing for each of `steps`."""
