"""Merges the integer or compact products of one input, such as those for queries, keys and values, with their ends."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import accumulate

import numpy as np

from sporeling.graph import Graph, Node, Op, Value
from sporeling.ops.elementwise import Elementwise
from sporeling.ops.low_precision import CompactMatMul, IntegerMatMul
from sporeling.ops.movement import Reshape
from sporeling.ops.shapes import numbers
from sporeling.passes.facts import inputs_of, padded_shape
from sporeling.passes.rewriter import Pass, Rewriter
from sporeling.passes.siblings import needs_its_epilogue

merged_products = Pass()

_LONGEST_OPERAND = 3  # nodes

Family = tuple[Value, ...]  # values of the source that are computed side by side


@merged_products.rule(IntegerMatMul, CompactMatMul, Elementwise)
def merge_narrow_products(b: Rewriter, op: Op, *inputs: Value) -> Value | None:
    family = b.study(_families).pop(b.node.output, None) if len(b.node.outputs) == 1 else None
    if family is None:
        return None
    widths = numbers(tuple(x.shape[-1] for x in family))
    start = list(accumulate(widths, initial=0))[family.index(b.node.output)]
    return b.narrow(_merged(b, family, widths), -1, start, b.node.output.shape[-1])


def _merged(b: Rewriter, family: Family, widths: Sequence[int]) -> Value:
    first = family[0]
    if _is_shared(family):
        shared = b.rebuilt.get(first, first)
        return b.reshape(shared, ()) if shared.size == 1 else shared
    if (_merged, family) not in b.shared:
        if first.node is None:
            result = b.constant(np.concatenate([np.resize(x.constant(), n) for x, n in zip(family, widths)]))
        elif not isinstance(first.op, Elementwise):
            x, *others = zip(*(each.node.inputs for each in family if each.node))
            b.origin = first.node.name
            result = b.apply(first.node.op, b.rebuilt[x[0]], *(_side_by_side(b, column) for column in others))
        else:
            inputs = [_merged(b, column, widths) for column in _operands(family)]
            b.origin = first.node.name
            result = b.apply(first.node.op, *inputs)
        b.shared[_merged, family] = result
    return b.shared[_merged, family]


def _side_by_side(b: Rewriter, matrices: Family) -> Value:
    """Or the zero point that all products have."""
    if matrices[0].rank == 0:
        return b.rebuilt.get(matrices[0], matrices[0])
    if (_side_by_side, matrices) not in b.shared:  # layers that repeat with the same weights keep sharing them
        b.shared[_side_by_side, matrices] = b.constant(np.concatenate([x.constant() for x in matrices], 1))
    return b.shared[_side_by_side, matrices]


def _operands(family: Family) -> list[Family]:
    def plain(x: Value) -> Value:
        return inputs_of(x, Reshape)[0] if x.size == 1 and isinstance(x.op, Reshape) else x

    return list(zip(*(map(plain, x.node.inputs) for x in family if x.node)))


def _is_shared(family: Family) -> bool:
    """One value that is the same for every column."""
    return len(set(family)) == 1 and padded_shape(family[0].shape, 1)[-1] == 1


def _families(graph: Graph) -> dict[Value, Family]:
    """For each value that ends a merged chain, all that end it."""
    products: dict[Hashable, list[Value]] = {}
    for node in graph.nodes:
        if isinstance(node.op, IntegerMatMul | CompactMatMul) and node.inputs[0].data is None:
            x, weights, *others = node.inputs
            zero = others if isinstance(node.op, IntegerMatMul) else []
            are_constant = all(each.data is not None for each in (weights, *others) if each not in zero)
            if are_constant and weights.rank == 2 and weights.shape[1] != 1:
                products.setdefault((node.op, x, weights.dtype, *zero), []).append(node.output)
    positions = {node: position for position, node in enumerate(graph.nodes)}
    found = (_extended(graph, tuple(family), positions) for family in products.values() if len(family) > 1)
    return {value: family for family in found for value in family}


def _extended(graph: Graph, family: Family, positions: dict[Node, int]) -> Family:
    """Through the elementwise nodes that all have in common. Empty if merging would cost one of them its epilogue."""

    def merges(values: Family, depth: int) -> bool:
        if not set(values).isdisjoint(family) or len({x.dtype for x in values}) > 1:
            return values == family
        if _is_shared(values):  # it must be there when the first of the chains ends
            return values[0].node is None or positions[values[0].node] < earliest
        if all(x.data is not None for x in values):
            return all(x.size == padded_shape(x.shape, 1)[-1] for x in values)
        is_alike = len({x.op for x in values}) == 1 and isinstance(values[0].op, Elementwise)
        return depth > 0 and is_alike and all(merges(column, depth - 1) for column in _operands(values))

    while True:
        readers = [users[0] for x in family if len(users := graph.users[x]) == 1 and users[0]]
        following = tuple(node.output for node in readers if isinstance(node.op, Elementwise))
        earliest = min((positions[node] for node in readers), default=0)
        if [x.shape for x in following] != [x.shape for x in family] or len(set(following)) < len(family):
            break
        if family not in _operands(following) or not merges(following, _LONGEST_OPERAND):
            break
        family = following
    return () if following and needs_its_epilogue(family[0]) else family
