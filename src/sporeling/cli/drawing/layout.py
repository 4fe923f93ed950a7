"""Lays a plan out as boxes in the order in which they run, each in its subgraph."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from sporeling.graph import Graph, Node, Value
from sporeling.ops.symbolic import Bind, Dims
from sporeling.runtime.program import OWN_DEVICES, Step, Timing
from sporeling.schedule import Schedule
from sporeling.schedule.guests import Visit

_COLOURS = {
    "cpu": "#2f9e6e",
    "reference": "#d08a1d",
    "opencl": "#d1495b",
    "openvino": "#7b5cd6",
    "onnxruntime": "#2b7fd4",
}
_OTHER_COLOURS = ("#1a9ba8", "#c2569b", "#8a8f2a", "#b3622d")
NEUTRAL = "#8a93a0"


@dataclass(eq=False)
class Subgraph:
    device: str
    precision: str
    inside: tuple[str, ...]  # the loops, branches and calls around it
    boxes: list[Box] = field(default_factory=list)
    seconds: float | None = None

    @property
    def title(self) -> str:
        return f"{self.device} · {self.precision}" + "".join(f" · in {name}" for name in self.inside)


@dataclass(eq=False)
class Box:
    """A step, a node of a step that cannot be seen into, a view, or an input or an output of the model."""

    title: str
    name: str
    types: str
    operators: int = 0
    reason: str = ""
    seconds: float | None = None
    calls: int = 1
    is_step: bool = True
    sources: list[Box] = field(default_factory=list)
    subgraph: Subgraph | None = None


@dataclass
class Drawing:
    title: str
    boxes: list[Box]
    subgraphs: list[Subgraph]

    def colour(self, subgraph: Subgraph | None) -> str:
        if subgraph is None:
            return NEUTRAL
        others = [device for device in dict.fromkeys(each.device for each in self.subgraphs) if device not in _COLOURS]
        return _COLOURS.get(subgraph.device) or _OTHER_COLOURS[others.index(subgraph.device) % len(_OTHER_COLOURS)]


@dataclass(frozen=True)
class _Home:
    graph: Graph
    device: str
    inside: tuple[str, ...]


def lay_out(
    title: str,
    schedule: Schedule,
    steps: Sequence[Step],
    timings: Sequence[Timing] | None,
    inputs: Sequence[str],
    outputs: Sequence[str],
) -> Drawing:
    flat = _Flattened(schedule)
    owners = _owners(flat.homes, steps)
    members = defaultdict(list)
    for node in flat.homes:
        owner = steps[owners[node]] if node in owners else None
        is_opaque = owner is not None and owner.device not in OWN_DEVICES and _fills(flat, node, owner)
        members[node if is_opaque or node not in owners else owners[node]].append(node)
    position = {node: index for index, node in enumerate(flat.homes)}

    boxes: list[Box] = []
    subgraphs: list[Subgraph] = []
    makers: dict[Value, Box] = {}
    names = dict(zip(flat.inputs, inputs))
    timed: set[int] = set()

    def maker(value: Value) -> list[Box]:
        value = flat.origin(value)
        if value in flat.inputs and value not in makers:
            makers[value] = Box("input" if value in names else "state", names.get(value, value.name), str(value.type))
            boxes.append(makers[value])
        return [makers[value]] if value in makers else []

    last_graph = None
    for nodes in sorted(members.values(), key=lambda nodes: position[nodes[-1]]):
        home, index = flat.homes[nodes[0]], owners.get(nodes[0])
        step = None if index is None else steps[index]
        types = ", ".join(str(value.type) for value in nodes[-1].outputs)
        box = Box(" + ".join(node.op.kind for node in nodes), nodes[0].name, types, len(nodes), is_step=bool(step))
        if step and len(nodes) == len(step.ops):
            box.name, box.reason = step.name, step.reason
        box.reason = schedule.reasons.get((nodes[0].name, nodes[0].op.kind), box.reason)
        box.reason = "" if step and step.device not in (home.device, *OWN_DEVICES) else box.reason
        box.sources = list(dict.fromkeys(source for node in nodes for x in node.inputs for source in maker(x)))
        makers.update(dict.fromkeys((value for node in nodes for value in node.outputs), box))
        makers.update(dict.fromkeys((x for g in nodes[-1].op.graphs for x in g.inputs), box))

        latest = subgraphs[-1] if home.graph is last_graph else None
        setting = (step.device, step.precision) if step else (home.device, latest.precision if latest else "fp32")
        if latest is None or (latest.device, latest.precision) != setting:
            subgraphs.append(latest := Subgraph(*setting, home.inside))
        box.subgraph, last_graph = latest, home.graph
        latest.boxes.append(box)
        boxes.append(box)
        if timings and step and index is not None and index not in timed and timings[index].calls:
            timed.add(index)
            latest.seconds = (latest.seconds or 0) + timings[index].seconds
            if len(nodes) == len(step.ops):
                box.seconds, box.calls = timings[index].seconds, timings[index].calls
    for name, value in zip(outputs, flat.outputs):
        sources = maker(value)
        boxes.append(Box("output", name, str(value.type), sources=sources))
    return Drawing(title, boxes, subgraphs)


def _fills(flat: _Flattened, node: Node, step: Step) -> bool:
    return len(step.ops) == flat.sizes[flat.homes[node].graph]


class _Flattened:
    """The nodes of all stages, bodies and guests, with the values that stand for one another."""

    def __init__(self, schedule: Schedule) -> None:
        self.homes: dict[Node, _Home] = {}
        self._aliases: dict[Value, Value] = {}
        self._seen: set[Graph] = set()
        self.inputs = dict.fromkeys(schedule.stages[0].graph.inputs)
        slots = dict(enumerate(self.inputs))
        for stage in schedule.stages:
            if stage is not schedule.stages[0]:
                self._aliases.update(zip(stage.graph.inputs, (slots[slot] for slot in stage.reads)))
            self._add(_Home(stage.graph, stage.backend.name if stage.backend else "reference", ()))
            slots.update(zip(stage.writes, stage.graph.outputs))
        self.outputs = [slots[slot] for slot in schedule.results]
        self.sizes = Counter(home.graph for home in self.homes.values())

    def origin(self, value: Value) -> Value:
        while value in self._aliases:
            value = self._aliases[value]
        return value

    def _add(self, home: _Home) -> None:
        for node in home.graph.nodes:
            if isinstance(node.op, Visit):
                guest = node.op.guest
                self._aliases.update([*zip(guest.graph.inputs, node.inputs), *zip(node.outputs, guest.graph.outputs)])
                self._add(_Home(guest.graph, guest.backend.name, home.inside))
            elif not isinstance(node.op, Bind | Dims):
                self.homes[node] = home
                for number, graph in enumerate(node.op.graphs):
                    if graph not in self._seen:
                        self._seen.add(graph)
                        label = f"branch {number} of {node.name}" if len(node.op.graphs) > 1 else node.name
                        self._add(_Home(graph, home.device, (*home.inside[-1:], label)))


def _owners(homes: dict[Node, _Home], steps: Sequence[Step]) -> dict[Node, int]:
    """Which step each node is part of. A step has the name of one of its nodes, and they hang together."""
    owners: dict[Node, int] = {}
    named, alike = defaultdict(list), defaultdict(list)
    for node, home in homes.items():
        named[node.name].append(node)
        alike[home.graph, node.op.kind].append(node)
    for index, step in enumerate(steps):
        free = (node for kind in step.ops for node in named[step.name] if node.op.kind == kind and node not in owners)
        if (first := next(free, None)) is None:
            continue
        graph, wanted, found = homes[first].graph, Counter(step.ops), [first]
        owners[first] = index
        wanted[first.op.kind] -= 1
        while wanted.total():
            readers = (user for node in reversed(found) for x in node.outputs for user in graph.users.get(x, ()))
            makers = (x.node for node in found for x in node.inputs)
            others = (node for kind in +wanted for node in alike[graph, kind])
            near = (n for group in (readers, makers, others) for n in group if n in homes and n not in owners)
            if (member := next((n for n in near if n is not None and wanted[n.op.kind] > 0), None)) is None:
                break
            owners[member] = index
            wanted[member.op.kind] -= 1
            found.append(member)
    return owners
