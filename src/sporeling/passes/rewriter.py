"""A pass records a graph anew, node by node. Its rules look back at what is rebuilt, and may offer something better."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sporeling.errors import ModelError
from sporeling.graph import Check, Dim, Graph, Node, NotStatic, Op, TensorType, Type, UnknownType, Value
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.elementwise import Map
from sporeling.ops.labels import label
from sporeling.ops.movement import Expand, Reshape
from sporeling.ops.shapes import broadcast_shapes
from sporeling.ops.symbolic import Dims

# What rules record goes through the rules again. These two bounds keep a pass linear and its stack shallow.
_DEEPEST_REWRITE = 24
_MOST_REWRITES_PER_NODE = 200

Trigger = type[Op] | str
Replacement = Value | Sequence[Value] | None


@dataclass(frozen=True)
class Rule:
    """`rewrite(b, op, *inputs)` gives values equal to the operator's results, or None to decline."""

    name: str
    triggers: tuple[Trigger, ...]
    rewrite: Callable[..., Replacement]


class Pass:
    """Rules, tried in the order of their definition. The first that does not decline wins."""

    def __init__(self, *included: Pass, defers_widening: bool = False) -> None:
        self.defers_widening = defers_widening
        self.rules: list[Rule] = [rule for other in included for rule in other.rules]
        self._by_kind: dict[tuple[type[Op], str], list[Rule]] = {}

    def rule(self, *triggers: Trigger) -> Callable[[Callable[..., Replacement]], Callable[..., Replacement]]:
        """Add a rule for operators of these classes, or for the `Map`s of these names."""

        def add(rewrite: Callable[..., Replacement]) -> Callable[..., Replacement]:
            self.rules.append(Rule(rewrite.__name__, triggers, rewrite))
            return rewrite

        return add

    def rules_for(self, op: Op) -> list[Rule]:
        kind = (type(op), op.function if isinstance(op, Map) else "")
        if kind not in self._by_kind:
            answers_to = {*kind[0].__mro__, kind[1]}
            self._by_kind[kind] = [rule for rule in self.rules if not answers_to.isdisjoint(rule.triggers)]
        return self._by_kind[kind]

    def __call__(self, graph: Graph) -> Graph:
        """Rewrite this graph, and not those nested in it. If no rule applies, the very same graph comes back."""
        with np.errstate(all="ignore"):  # rules compute with constants, which may be any numbers
            return Rewriter(graph, self).rebuild()


class Rewriter(GraphBuilder):
    """The builder that rules write with. The graph has been checked already, so it adds no check and no assumption."""

    def __init__(self, source: Graph, rules: Pass) -> None:
        super().__init__(cautious=True)
        self.source, self.rules, self.defers_widening = source, rules, rules.defers_widening
        self.checks = {check: check for check in source.checks}
        self.node: Node  # of the source, being rebuilt
        self.result: Value  # of the operator that a rule is called for: not recorded, only there to be looked at
        self.rebuilt: dict[Value, Value] = {}  # from the values of the source
        self.fired: list[str] = []
        self._uses: dict[Value, int] = {}  # by live rebuilt nodes, and by the source's nodes still to come
        self._studies: dict[Callable[[Graph], Any], Any] = {}
        self._depth = self._allowance = 0

    def rebuild(self) -> Graph:
        for value in self.source.inputs:
            self._stand_for(value, self.input(value.type, value.name))
        for node in self.source.nodes:
            self.node, self.origin, self._allowance = node, node.name, _MOST_REWRITES_PER_NODE
            inputs = [self.rebuilt.get(value, value) for value in node.inputs]
            for old, new in zip(node.outputs, self._emit(node.op, inputs, [value.type for value in node.outputs])):
                self._stand_for(old, new)
            for value in inputs if node.outputs else ():
                self._count(value, -1)
        if not self.fired:
            return self.source
        outputs = [self.rebuilt.get(value, value) for value in self.source.outputs]
        return self.finish(outputs, self.source.parameters, self.source.name)

    # What rules may ask

    def uses(self, value: Value) -> int:
        """How often a computed value is read, by the node at hand too. Only speed may depend on this."""
        return self._uses.get(value, 0)

    def is_private(self, value: Value) -> bool:
        """Whether the value disappears once its one reader does."""
        return self.uses(value) <= 1

    def study(self, analysis: Callable[[Graph], Any]) -> Any:
        """`analysis(source)`, computed once: for rules that have to look ahead from `node`."""
        if analysis not in self._studies:
            self._studies[analysis] = analysis(self.source)
        return self._studies[analysis]

    # Recording

    def apply_many(self, op: Op, *inputs: Value) -> tuple[Value, ...]:
        given = [value.type for value in inputs]
        op = op.prepared(*given)
        return self._emit(op, inputs, op.result_types(*given))

    def align(self, values: Sequence[Value], keep: int = 0) -> list[Value]:
        return list(values)  # dimensions that a checked graph joins are equal, however they are spelled

    def expand(self, x: Value, shape: Iterable[Dim]) -> Value:
        joint = broadcast_shapes(x.shape, tuple(shape))
        is_stretched = x.shape.count(1) + len(joint) - x.rank > joint.count(1)
        return self.apply(Expand(joint), x) if is_stretched else self.reshape(x, joint)

    def require(self, check: Check) -> None:
        pass

    def keep_checks(self, checks: Iterable[Check]) -> None:
        """Take over the checks of a graph that is inlined here."""
        self.checks.update({check: check for check in checks})

    def _emit(self, op: Op, inputs: Sequence[Value], types: Sequence[Type]) -> tuple[Value, ...]:
        known = all(value.data is not None or isinstance(value.op, Dims) for value in inputs)
        if known and inputs and not op.binds and (folded := self._fold(op, inputs, types)):
            self.fired.append("fold")
            return tuple(map(self._spelled_as, folded, types))
        return self._rewrite(op, inputs, types) or self.record(op, inputs, types)

    def _rewrite(self, op: Op, inputs: Sequence[Value], types: Sequence[Type]) -> tuple[Value, ...] | None:
        rules = self.rules.rules_for(op)
        if not rules or self._depth == _DEEPEST_REWRITE or self._allowance <= 0:
            return None
        origin = self.origin
        result = Value(types[0] if types else UnknownType(), node=Node(op, tuple(inputs), (), origin))
        for rule in rules:
            self._depth, self.result = self._depth + 1, result
            try:
                found = rule.rewrite(self, op, *inputs)
            except (NotStatic, ModelError):  # it met a list, an unknown rank, or shapes that no run can reach
                found = None
            finally:
                self._depth, self.origin = self._depth - 1, origin
            if found is not None:
                self._allowance -= 1
                self.fired.append(rule.name)
                return tuple(map(self._spelled_as, [found] if isinstance(found, Value) else found, types))
        return None

    def _spelled_as(self, value: Value, type_: Type) -> Value:
        """Equal dimensions can be written differently. Readers and callers rely on the way that they know."""
        if isinstance(type_, TensorType) and isinstance(value.type, TensorType) and value.type != type_:
            source = value.node.inputs[0] if value.node and isinstance(value.op, Reshape) else value
            return source if source.type == type_ else self.record(Reshape(type_.shape), [source], [type_])[0]
        return value

    def _stand_for(self, old: Value, new: Value) -> None:
        self.rebuilt[old] = new
        if new.node is not None:
            new.name = new.name or old.name
        if old.labels:
            label(new, old.labels)
        self._count(new, len(self.source.users.get(old, ())))

    def _count(self, value: Value, change: int) -> None:
        """A node holds on to its inputs for as long as one of its results is used."""
        pending = [(value, change)]
        while pending:
            value, change = pending.pop()
            if value.data is not None:
                continue
            before = self._uses.get(value, 0)
            self._uses[value] = before + change
            if value.node is not None and (before == 0) != (before + change == 0):
                pending += [(read, 1 if before == 0 else -1) for read in value.node.inputs]
