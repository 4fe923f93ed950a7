"""Values, nodes and graphs. A finished graph is never edited: passes build a new one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from sporeling.graph.checks import Check
from sporeling.graph.dims import Dim, Expr, Shape, is_symbol
from sporeling.graph.op import Op
from sporeling.graph.types import Array, DType, TensorType, Type, UnknownType, symbols_of_type, unwrapped


class NotStatic(Exception):
    """A translation needs a rank or a constant that shows only while running. See `GraphBuilder.attempt`."""


class Label(NamedTuple):
    """The tensor of this name in the model's file is what these operators, in turn, make of a value."""

    name: str
    moves: tuple[Op, ...] = ()


@dataclass(eq=False, slots=True)
class Value:
    """A graph input, a node's result (`node`) or a constant (`data`). Constants belong to no graph."""

    type: Type
    name: str = ""
    node: Node | None = None
    data: Array | None = None
    labels: tuple[Label, ...] | None = None  # only in a plan for callbacks: see `ops.labels`

    @property
    def tensor(self) -> TensorType:
        if not isinstance(self.type, TensorType):
            raise NotStatic(f"{self.name or 'a value'} is {self.type}, not a tensor of known rank")
        return self.type

    @property
    def dtype(self) -> DType:
        known = unwrapped(self.type)
        if known.dtype is None:
            raise NotStatic(f"the type of {self.name or 'a value'} is unknown")
        return known.dtype

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def rank(self) -> int:
        return self.tensor.rank

    @property
    def size(self) -> Dim:
        return self.tensor.size

    @property
    def op(self) -> Op | None:
        return None if self.node is None else self.node.op

    @property
    def is_unknown(self) -> bool:
        return isinstance(self.type, UnknownType)

    def constant(self) -> Array:
        if self.data is None:
            raise NotStatic(f"{self.name or 'a value'} is computed, not a constant")
        return self.data

    def __repr__(self) -> str:
        return f"<{self.name or ('constant' if self.data is not None else 'value')}: {self.type}>"


@dataclass(eq=False)
class Node:
    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    name: str  # of the node in the model file that it came from; not unique

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    @cached_property
    def symbols(self) -> frozenset[Expr]:
        """The symbols that must have values before this node runs."""
        found = self.op.symbols.union(*(symbols_of_type(value.type) for value in self.inputs + self.outputs))
        return found - set(self.op.binds)

    def __repr__(self) -> str:
        return f"<{self.op.kind} {self.name!r}>"


@dataclass(eq=False)
class Graph:
    """A function from `inputs` to `outputs`, with `nodes` in an order in which they can run.

    Values of an enclosing graph come in as inputs. Its symbols are simply visible. `parameters` are the symbols
    that each entry binds anew, each from an input that has it as a whole dimension.
    """

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    checks: tuple[Check, ...] = ()
    parameters: tuple[Expr, ...] = ()
    name: str = field(default="main")

    @property
    def bound_symbols(self) -> frozenset[Expr]:
        """Those that the nodes bind."""
        return frozenset(symbol for node in self.nodes for symbol in node.op.binds)

    @property
    def local_symbols(self) -> frozenset[Expr]:
        return self.bound_symbols.union(self.parameters)

    @cached_property
    def free_symbols(self) -> frozenset[Expr]:
        """The symbols that an enclosing graph binds."""
        used = frozenset[Expr]().union(
            *(node.symbols for node in self.nodes),
            *(check.symbols for check in self.checks),
            *(symbols_of_type(value.type) for value in self.inputs + self.outputs),
        )
        return used - self.local_symbols

    @cached_property
    def users(self) -> dict[Value, list[Node | None]]:
        """Who reads each value, once for each use; None stands for the graph's outputs."""
        users: dict[Value, list[Node | None]] = {}
        for node in self.nodes:
            for value in node.inputs:
                users.setdefault(value, []).append(node)
        for value in self.outputs:
            users.setdefault(value, []).append(None)
        return users

    @property
    def is_watched(self) -> bool:
        """Whether callbacks are to see its steps."""
        values = (*self.inputs, *(value for node in self.nodes for value in node.outputs))
        return any(value.labels is not None for value in values)

    def pruned(self) -> Graph:
        """Without the nodes that neither the outputs nor the checks need."""
        needed: set[Value | Expr] = set(self.outputs)
        needed.update(*(check.symbols for check in self.checks), *(symbols_of_type(x.type) for x in self.outputs))
        live = []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs + node.op.binds):
                live.append(node)
                needed.update(node.inputs, node.symbols)
        return replace(self, nodes=tuple(reversed(live)))

    def walk(self) -> Iterator[Node]:
        """Every node, those of nested graphs too. A graph that is used twice, or by itself, is visited once."""
        pending, seen = [self], {self}
        while pending:
            for node in pending.pop().nodes:
                yield node
                pending += [graph for graph in dict.fromkeys(node.op.graphs) if graph not in seen]
                seen.update(node.op.graphs)

    def __str__(self) -> str:
        labels: dict[Value, str] = {}

        def label(value: Value) -> str:
            if value.data is not None:
                return str(value.data.tolist()) if value.data.size <= 4 else f"const {value.type}"
            return labels.setdefault(value, f"%{len(labels)}")

        def declare(values: tuple[Value, ...]) -> str:
            return ", ".join(f"{label(value)}: {value.type}" for value in values)

        lines = [f"graph {self.name}({declare(self.inputs)})"]
        for node in self.nodes:
            op = node.op.kind if node.op.graphs else node.op
            lines.append(f"  {declare(node.outputs)} = {op} ({', '.join(map(label, node.inputs))})  # {node.name}")
        return "\n".join([*lines, f"  return {', '.join(map(label, self.outputs))}"])


def whole_symbols(values: tuple[Value, ...]) -> tuple[Expr, ...]:
    """The symbols that stand as whole dimensions of these tensors, in order."""
    types = (unwrapped(value.type) for value in values)
    dims = (dim for type_ in types if isinstance(type_, TensorType) for dim in type_.shape)
    return tuple(dict.fromkeys(dim for dim in dims if isinstance(dim, Expr) and is_symbol(dim)))
