"""Hash tables, and the operators of text models."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sporeling.errors import ModelError, UnsupportedError
from sporeling.formats.tflite.file import Operator, pick
from sporeling.formats.tflite.operators.common import iota_along
from sporeling.formats.tflite.scope import Handle, Item, Scope, values
from sporeling.formats.tflite.table import Byte, operator
from sporeling.graph import Check, UnknownType, Value
from sporeling.graph.types import STRING
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.replies import ProjectionBits, SkipGrams
from sporeling.ops.shapes import expect_rank
from sporeling.ops.text import Find


def _looked_up(b: GraphBuilder, positions: Value, items: Value, default: Value) -> Value:
    """Position -1, of a key that is missing, finds the default."""
    return b.gather(b.concat([items, b.expand(b.reshape(default, ()), (1, *items.shape[1:]))], 0), positions)


@operator("HASHTABLE_LOOKUP", raw=True)
def lookup(b: GraphBuilder, op: Operator, queries: Value, keys: Value, items: Value) -> list[Value]:
    b.require(Check(items.shape[0], "==", keys.size, "the number of values"))
    positions = b.apply(Find(), queries, keys)
    found = _looked_up(b, positions, items, b.constant("" if items.dtype == STRING else 0, items.dtype))
    return [found, b.cast(b.map("greater_equal", positions, 0), np.uint8)]


@operator("HASHTABLE", scoped=True)
def table_handle(b: GraphBuilder, scope: Scope, *, number: int) -> Handle:
    return Handle(f"hash table {number}")


@operator("HASHTABLE_IMPORT", scoped=True)
def fill_table(b: GraphBuilder, scope: Scope, handle: Item, keys: Item, items: Item) -> list[Item]:
    first, second = values([keys, items])
    if not isinstance(handle, Handle) or first.data is None or second.data is None:
        raise UnsupportedError("a hash table can only be filled with constants")
    b.require(Check(second.size, "==", first.size, "the number of values"))
    scope.tables.setdefault(handle, (b.reshape(first, [-1]), b.reshape(second, [-1])))
    return []


def _table(scope: Scope, handle: Item) -> tuple[Value, Value]:
    if not isinstance(handle, Handle) or handle not in scope.tables:
        raise ModelError("its first input is not the handle of a hash table that has been filled")
    return scope.tables[handle]


@operator("HASHTABLE_FIND", scoped=True)
def find_in_table(b: GraphBuilder, scope: Scope, handle: Item, queries: Item, default: Item) -> Sequence[Value]:
    keys, items = _table(scope, handle)

    def find(builder: GraphBuilder, inputs: Sequence[Value]) -> list[Value]:
        return [_looked_up(builder, builder.apply(Find(), inputs[0], keys), items, inputs[1])]

    return b.attempt("HASHTABLE_FIND", find, values([queries, default]), lambda: [UnknownType(items.dtype)])


@operator("HASHTABLE_SIZE", scoped=True)
def table_size(b: GraphBuilder, scope: Scope, handle: Item) -> Value:
    return b.constant([len(set(_table(scope, handle)[0].constant().tolist()))], np.int64)


@operator("SKIP_GRAM")
def skip_gram(b: GraphBuilder, op: Operator, text: Value, *, size: int, most_skipped: int, shorter: bool) -> Value:
    return b.apply(SkipGrams(size, most_skipped, bool(shorter)), b.narrow(b.reshape(text, [-1]), 0, 0, 1))


@operator("LSH_PROJECTION", raw=True)
def lsh_projection(
    b: GraphBuilder, op: Operator, seeds: Value, items: Value, weights: Value | None = None, *, dense: Byte
) -> Value:
    """A row of `seeds` gives one bit for each. The sparse form joins them into a number, offset by the row."""
    expect_rank(seeds.tensor, 2, "the seeds")
    if items.dtype != np.int32:
        raise UnsupportedError(f"it hashes {items.dtype}, and only int32 is supported")
    weights = b.expand(weights or b.constant(1, np.float32), items.shape[:1])
    bits = b.apply(ProjectionBits(), seeds, b.reshape(items, (items.shape[0], -1)), weights)
    if pick((None, False, True), dense, "kind of projection"):
        return b.reshape(bits, [-1])
    count, width = seeds.shape
    digits = b.concat([b.cast(iota_along(b, count, 0, 2), np.int32), bits], 1)
    places = b.slice(b.iota(width + 1, np.int32), {0: (None, None, -1)})
    return b.reduce("sum", b.map("shift_left", digits, places), [1], keepdims=False)
