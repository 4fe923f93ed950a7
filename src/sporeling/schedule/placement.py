"""Which back end runs each node, and why not a better one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sporeling.errors import DeviceError, abridged
from sporeling.graph import Graph, Node
from sporeling.ops.custom import Custom
from sporeling.ops.symbolic import Bind, Dims
from sporeling.schedule.backend import Backend, is_own
from sporeling.schedule.speeds import Speed

_MOST_NODES_NAMED = 10


class Placement(NamedTuple):
    backend: Backend | None  # None for what needs no device: a `Bind`, or a user's kernel
    reason: str  # why those before it did not take it


class Pin(NamedTuple):
    backend: Backend
    reason: str


@dataclass
class Choices:
    """The back ends by priority, and the exceptions to that order."""

    backends: Sequence[Backend]
    pins: Mapping[str, Pin] = field(default_factory=dict)  # by node name
    failures: dict[tuple[int, Node], str] = field(default_factory=dict)  # by the `id` of a back end
    threads: int = 1
    parallel_branches: bool | None = None
    speeds: dict[int, Speed | None] = field(default_factory=dict)  # those measured so far, by the same `id`

    def fail(self, backend: Backend, nodes: Sequence[Node], reason: str) -> None:
        self.failures.update({(id(backend), node): reason for node in nodes})

    @property
    def cpu(self) -> Backend | None:
        return next((backend for backend in self.backends if backend.name == "cpu"), None)

    def is_pinned(self, node: Node, backend: Backend | None) -> bool:
        return node.name in self.pins and self.pins[node.name].backend is backend


def place(graph: Graph, choices: Choices, *, is_nested: bool = False) -> dict[Node, Placement]:
    """In graph order. `Dims` nodes have no place: each subgraph computes those that it needs."""
    placements: dict[Node, Placement] = {}
    left_over, cpu = [], choices.cpu
    for node in graph.nodes:
        if isinstance(node.op, Dims):
            continue
        if isinstance(node.op, Bind):  # no work, but the host needs its numbers
            source = placements.get(node.inputs[0].node)  # type: ignore[arg-type]
            placements[node] = Placement(source.backend if source and is_own(source.backend) else cpu, "")
        elif isinstance(node.op, Custom):
            placements[node] = Placement(cpu if cpu and cpu.decline(node) is None else None, "")
        else:
            placements[node] = _first_taker(node, choices, is_nested)
            if placements[node].backend is None:
                left_over.append(f"{node.name!r} ({node.op.kind}; {placements[node].reason})")
    if left_over:
        listed = abridged(left_over, _MOST_NODES_NAMED)
        raise DeviceError(f"no device takes the nodes {listed}; add 'cpu' to the devices to run them there")
    return placements


def reasons_of(placements: Mapping[Node, Placement]) -> dict[tuple[str, str], str]:
    return {(node.name, node.op.kind): why for node, (_, why) in placements.items() if why}


def _first_taker(node: Node, choices: Choices, is_nested: bool) -> Placement:
    candidates = choices.backends
    reasons: list[str] = []
    if pin := choices.pins.get(node.name):
        candidates = [pin.backend, *(backend for backend in candidates if backend is not pin.backend)]
    for backend in candidates:
        reason = choices.failures.get((id(backend), node)) or backend.decline(node)
        if reason is None and is_nested and node.op.binds and not is_own(backend):
            reason = "the loop or branch around it needs the sizes that it finds"
        if reason is None:
            return Placement(backend, pin.reason if pin and backend is pin.backend else "; ".join(reasons))
        reasons.append(f"{backend.name}: {reason}")
    return Placement(None, "; ".join(reasons))
