"""Records the nodes of a graph into a builder, for arguments whose values and sizes may be better known."""

from __future__ import annotations

from collections.abc import Sequence

from sporeling.errors import ModelError
from sporeling.graph import Check, Dim, Expr, Graph, Node, TensorType, Value, dims
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.control import Control, Fail, tail
from sporeling.ops.joins import sizes_given, substituted, types_of
from sporeling.ops.labels import label
from sporeling.ops.lists import ListConcat, ListSplit
from sporeling.ops.movement import Reshape
from sporeling.ops.symbolic import Bind, Dims, contents
from sporeling.passes.facts import inputs_of, producer


class CannotReplay(Exception):
    """The new graph would not fail in the way that the old one does."""


class Replay:
    """One entry into one graph. It sees the symbols of the `outer` one, and gives those that it binds new names."""

    def __init__(self, b: GraphBuilder, outer: Replay | None = None) -> None:
        self.b = b
        self.values: dict[Value, Value] = {}
        self.sizes: dict[Expr, Dim] = dict(outer.sizes) if outer else {}

    def control(self, graph: Graph, node: Node, inputs: list[Value]) -> Sequence[Value | None]:
        """The results of a branch, loop or call; None for those that nothing needs."""
        raise NotImplementedError

    def run(self, graph: Graph, arguments: Sequence[Value], *, exact: bool = False) -> Sequence[Value]:
        """Unless `exact`, the results of a tail call come as they are, so that it stays one."""
        self._adopt(graph.parameters, graph.inputs, arguments)
        waiting = self._require(graph.checks)
        for node in graph.nodes:
            self.b.origin = node.name
            inputs = [self.values.get(value, value) for value in node.inputs]
            results = self.control(graph, node, inputs) if isinstance(node.op, Control) else self._plain(node, inputs)
            if not exact and node is graph.nodes[-1] and node is tail(graph):
                return [result for result in results if result is not None]
            self.b.origin = node.name
            self._adopt(node.op.binds, node.outputs, results)
            waiting = self._require(waiting) if node.op.binds else waiting
        return [self.values.get(value, value) for value in graph.outputs]

    def _plain(self, node: Node, inputs: list[Value]) -> Sequence[Value]:
        op = node.op
        if isinstance(op, Fail):
            raise ModelError(op.message)
        if isinstance(op, Bind) and (known := contents(inputs[0])) is not None:
            self.sizes.update(zip(op.targets, (dims.clamp(size, -dims.LARGEST, dims.LARGEST) for size in known.flat)))
            return ()
        if isinstance(op, ListConcat) and op.stack and (split := producer(inputs[0], ListSplit)):
            cut, (whole, *sizes) = split[0], inputs_of(inputs[0], ListSplit)
            if not cut.keepdims and not sizes:
                return [self.b.move_axis(whole, cut.axis, op.axis)]
        self.sizes.update((target, dims.symbol("", *dims.bounds(target))) for target in op.binds)
        types = types_of(node.outputs)
        if node.symbols or op.binds:
            op, types = substituted((op, types), self.sizes)
        if isinstance(op, Dims):
            return [self.b.from_dims(op.values, op.shape, op.dtype)]
        return self.b.fold_or_record(op, inputs, types)

    def _adopt(self, targets: Sequence[Expr], old: Sequence[Value], new: Sequence[Value | None]) -> None:
        """Let the new values stand for the old, and their sizes for the `targets`."""
        pairs = [(before, after) for before, after in zip(old, new) if after is not None]
        declared, given = types_of([before for before, _ in pairs]), types_of([after for _, after in pairs])
        self.sizes.update(sizes_given(targets, declared, given))
        for before, after in pairs:
            if isinstance(before.type, TensorType):
                expected = substituted(before.type, self.sizes)
                if not isinstance(after.type, TensorType) or after.rank != expected.rank:
                    raise CannotReplay
                if after.type != expected:  # equal sizes, spelled in another way
                    (after,) = self.b.record(Reshape(expected.shape), [after], [expected])
            self.values[before] = after
            if after.node is not None:
                after.name = after.name or before.name
            if before.labels:
                label(after, [each._replace(moves=substituted(each.moves, self.sizes)) for each in before.labels])

    def _require(self, checks: Sequence[Check]) -> list[Check]:
        """Take over the checks whose symbols are bound, and give the others."""
        waiting = []
        for check in checks:
            if not check.symbols <= self.sizes.keys():
                waiting.append(check)
                continue
            check = substituted(check, self.sizes)
            if check.verdict() is False:
                failure = f"node {check.node!r}: {check.complaint(check.given, check.expected)}"
                raise CannotReplay if check.assumed else ModelError(failure)
            self.b.require(check)
        return waiting
