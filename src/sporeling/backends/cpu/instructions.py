"""A graph after lowering: what the driver turns into the one native call."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeAlias

from sporeling.backends.lowering.views import Buffer, View
from sporeling.graph import Dim, Expr, Graph, Node, Op, Shape, Value


@dataclass(frozen=True)
class Launch:
    kernel: str
    arguments: tuple[View | Dim, ...]  # a view stands for the address of its first element
    scratch_bytes: Dim  # for each thread
    cycles: Dim  # a rough cost on one core, which decides how many threads are worth it; 0 for one thread only
    complaints: tuple[str, ...]  # of `Kernel.fail_if`


@dataclass(frozen=True)
class ReadDims:
    """Bind symbols to the elements of a contiguous integer view, saturated to `dims.LARGEST` either way."""

    source: View
    targets: tuple[Expr, ...]


@dataclass(frozen=True)
class WriteDims:
    """Store dimensions as the elements of a contiguous view."""

    destination: View
    values: Shape


@dataclass(frozen=True)
class Delegated:
    """A node without a generator, which the driver runs itself: control flow, lists, a call back into NumPy.

    Tensors are contiguous views, and each result has a buffer of its own. Anything else stays its `Value`.
    """

    node: Node
    inputs: tuple[View | Value, ...]
    outputs: tuple[View | Value, ...]


@dataclass(frozen=True)
class Claim(Op):
    """Delegated: gives its input to be changed. That is a copy, unless nothing else needs the original."""


Instruction: TypeAlias = Launch | ReadDims | WriteDims | Delegated


@dataclass
class LoweredStep:
    """What the plan shows as one step."""

    name: str
    nodes: tuple[Node, ...]
    instructions: list[Instruction] = field(default_factory=list)
    flops: Dim = 0
    traffic: Dim = 0  # bytes read and written
    reads: frozenset[Buffer] = frozenset()  # where the inputs of its nodes lie
    writes: frozenset[Buffer] = frozenset()  # and where its results
    before: list[Instruction] = field(default_factory=list)  # for callbacks: see `watching`
    after: list[Instruction] = field(default_factory=list)

    @property
    def kinds(self) -> tuple[str, ...]:
        return tuple(node.op.kind for node in self.nodes) or ("Copy",)


@dataclass(frozen=True)
class Lowered:
    """Each tensor among the outputs has a buffer that the steps fill, and shares it with no input and no other."""

    graph: Graph
    inputs: tuple[Buffer | Value, ...]
    outputs: tuple[Buffer | Value, ...]
    steps: tuple[LoweredStep, ...]
