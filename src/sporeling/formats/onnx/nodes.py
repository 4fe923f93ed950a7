"""The structure of a model: nodes in an order in which they can run, and the functions that they call."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from sporeling import limits
from sporeling.errors import ModelError, UnsupportedError
from sporeling.formats.onnx.messages import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    OperatorSetIdProto,
    SparseTensorProto,
    TensorProto,
)

FunctionKey = tuple[str, str]  # the qualified name and the overload

_DEEPEST_CALL = 64
_INLINED, _INLINED_PER_NODE = 100_000, 16


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def versions_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in imports}


def qualified(domain: str, name: str) -> str:
    return f"{domain}.{name}" if domain_of(domain) else str(name)


class SourceNode:
    def __init__(self, proto: NodeProto) -> None:
        self.proto = proto
        self.domain, self.operator = domain_of(proto.domain), qualified(proto.domain, proto.op_type)
        self.key: FunctionKey = (self.operator, proto.overload)
        self.inputs: list[str] = proto.input[:]
        self.outputs: list[str] = proto.output[:]
        self.name = str(proto.name or f"{proto.op_type}:{next(filter(None, self.outputs), '')}")
        self.attributes = {attribute.name: attribute for attribute in proto.attribute}
        self.blocks = {name: Block.of_graph(a.g) for name, a in self.attributes.items() if a.HasField("g")}
        self.captures = list(dict.fromkeys(name for block in self.blocks.values() for name in block.free))


@dataclass(frozen=True, eq=False)
class Block:
    """A graph or the body of a function."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    nodes: Sequence[SourceNode]
    free: Sequence[str]  # the names that it takes from the graphs around it
    stored: Mapping[str, TensorProto | SparseTensorProto]

    @staticmethod
    def of_graph(graph: GraphProto) -> Block:
        stored = {t.name: t for t in graph.initializer} | {t.values.name: t for t in graph.sparse_initializer}
        inputs, outputs = [info.name for info in graph.input], [info.name for info in graph.output]
        return Block(inputs, outputs, *_arrange(graph.node, {*stored, *inputs}, outputs), stored)

    @staticmethod
    def of_function(function: FunctionProto) -> Block:
        inputs, outputs = function.input[:], function.output[:]
        return Block(inputs, outputs, *_arrange(function.node, set(inputs), outputs), {})

    def walk(self) -> Iterator[SourceNode]:
        for node in self.nodes:
            yield node
            for block in node.blocks.values():
                yield from block.walk()


@dataclass(frozen=True)
class Function:
    block: Block
    versions: Mapping[str, int]
    defaults: Mapping[str, AttributeProto]

    @staticmethod
    def of(proto: FunctionProto) -> Function:
        defaults = {attribute.name: attribute for attribute in proto.attribute_proto}
        return Function(Block.of_function(proto), versions_of(proto.opset_import), defaults)


def check_calls(main: Block, functions: Mapping[FunctionKey, Function]) -> None:
    """Functions are inlined, which must come to an end."""
    sizes: dict[FunctionKey, int] = {}

    def size(block: Block, callers: tuple[FunctionKey, ...]) -> int:
        for node in block.walk():
            if node.key in callers:
                raise ModelError(f"the function {node.operator} calls itself")
            if node.key in functions and node.key not in sizes:
                if len(callers) == _DEEPEST_CALL:
                    raise UnsupportedError(f"functions are nested more than {_DEEPEST_CALL} deep")
                sizes[node.key] = size(functions[node.key].block, (*callers, node.key))
        return sum(1 + sizes.get(node.key, 0) for node in block.walk())

    stored = sum(1 for block in (main, *(function.block for function in functions.values())) for _ in block.walk())
    total, allowed = size(main, ()) if functions else stored, _INLINED + _INLINED_PER_NODE * stored
    if total > allowed:
        raise limits.LimitError(f"with its functions inlined the model has {total} nodes, and its limit is {allowed}")
    limits.expect_few_nodes(total)
    limits.count_nodes(max(stored, total // 4))  # inlined nodes cost the file nothing, so they earn fewer steps


def _arrange(
    protos: Sequence[NodeProto], given: set[str], outputs: Sequence[str]
) -> tuple[list[SourceNode], list[str]]:
    """The nodes, each after those that it reads and otherwise in the file's order; and the names that none defines."""
    limits.expect_few_nodes(len(protos))
    nodes = [SourceNode(proto) for proto in protos]
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in producers or name in given:
                raise ModelError(f"node {node.name!r} defines {name!r}, which is defined already")
            producers[name] = index
    readers: list[list[int]] = [[] for _ in nodes]
    waiting = [0] * len(nodes)
    for index, node in enumerate(nodes):
        for name in node.inputs + node.captures:
            if name in producers:
                readers[producers[name]].append(index)
                waiting[index] += 1
    ready, ordered = [index for index, count in enumerate(waiting) if not count], []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(nodes[index])
        for reader in readers[index]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if len(ordered) < len(nodes):
        stuck = next(node for node, count in zip(nodes, waiting) if count)
        raise ModelError(f"the graph has a cycle, on which node {stuck.name!r} depends")
    read = dict.fromkeys([name for node in ordered for name in node.inputs + node.captures] + list(outputs))
    return ordered, [name for name in read if name and name not in producers and name not in given]
