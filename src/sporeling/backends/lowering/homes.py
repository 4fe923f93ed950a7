"""Places results where their readers want them, so that a concatenation or a transposition copies nothing."""

from __future__ import annotations

from itertools import accumulate

from sporeling.backends.lowering.fusion import Group
from sporeling.backends.lowering.views import View
from sporeling.graph import Graph, Op, TensorType, Value
from sporeling.graph.dims import product, symbols_of
from sporeling.ops.elementwise import Elementwise
from sporeling.ops.movement import Concat, Reshape, Transpose
from sporeling.ops.products import MatMul
from sporeling.ops.windows import Conv

_CONFLICTING_BYTES = 1024
_PADDING_BYTES = 64  # a cache line


def find_homes(graph: Graph, groups: list[Group]) -> dict[Value, View]:
    """Wishes only: a generator that cannot write to a strided view ignores them, and the reader then copies."""
    homes: dict[Value, View] = {}
    bound_here = graph.bound_symbols

    def offer(value: Value, view: View | None) -> None:
        if view is None or value.node is None or value in homes or not view.has_dense_rows:
            return
        # The place must be known when the value is computed.
        needed = symbols_of((view.buffer.size, view.offset, *view.strides)) & bound_here
        if needed <= symbols_of(value.shape):
            homes[value] = View(view.buffer, view.dtype, value.shape, view.strides, view.offset)

    for node in (group.last for group in reversed(groups)):
        op = node.op
        if not isinstance(op, Concat | Transpose | Reshape) or not isinstance(node.output.type, TensorType):
            continue
        first, home = node.inputs[0], homes.get(node.output)
        if isinstance(op, Concat):
            home = homes.setdefault(node.output, View.whole(node.output.tensor))
            lengths = [part.shape[op.axis] for part in node.inputs]
            for part, start, length in zip(node.inputs, accumulate(lengths, initial=0), lengths):
                if None not in graph.users[part]:
                    offer(part, home.narrowed(op.axis, start, length))
        elif len(graph.users[first]) > 1:
            continue
        elif isinstance(op, Reshape):
            offer(first, home and home.reshaped(first.shape))
        else:
            home = home or View.whole(node.output.tensor)
            offer(first, home.transposed([op.perm.index(axis) for axis in range(first.rank)]))
    for value in (group.last.output for group in groups if len(group.last.outputs) == 1):
        if _wants_padded_rows(graph, value):
            padded = value.tensor.with_dim(value.rank - 1, value.shape[-1] + _PADDING_BYTES // value.dtype.itemsize)
            offer(value, View.whole(padded))
    return homes


def _wants_padded_rows(graph: Graph, value: Value) -> bool:
    """Rows of a product that lie a large power of two apart would compete for a few sets of the cache."""
    if not isinstance(value.type, TensorType) or value.rank < 2:
        return False
    if value.shape[-1] * value.dtype.itemsize % _CONFLICTING_BYTES != 0 or product(value.shape[:-1]) == 1:
        return False
    readers = [user.op if user else None for user in graph.users.get(value, ())]
    products = [op for op in readers if isinstance(op, MatMul) or _is_pointwise(op)]
    return bool(products) and all(op in products or isinstance(op, Elementwise) for op in readers)


def _is_pointwise(op: Op | None) -> bool:
    return type(op) is Conv and all((window.size, window.before, window.after) == (1, 0, 0) for window in op.windows)
