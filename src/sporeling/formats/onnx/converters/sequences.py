"""Sequences and optionals."""

from __future__ import annotations

from sporeling.errors import ModelError
from sporeling.formats.onnx.registry import converter
from sporeling.formats.onnx.types import element_type
from sporeling.graph import OptionalType, TensorType, Type, Value
from sporeling.ops import lists
from sporeling.ops.builder import GraphBuilder


@converter("SequenceEmpty")
def sequence_empty(b: GraphBuilder, *, dtype: int = 1) -> Value:
    return b.apply(lists.ListMake(element_type(dtype)))


@converter("SequenceConstruct")
def sequence_construct(b: GraphBuilder, first: Value, *others: Value) -> Value:
    return b.apply(lists.ListMake(first.dtype), first, *others)


@converter("SequenceLength")
def sequence_length(b: GraphBuilder, items: Value) -> Value:
    return b.apply(lists.ListLength(), items)


@converter("SequenceAt")
def sequence_at(b: GraphBuilder, items: Value, position: Value) -> Value:
    return b.apply(lists.ListGet(), items, position)


@converter("SequenceInsert")
def sequence_insert(b: GraphBuilder, items: Value, item: Value, position: Value | None = None) -> Value:
    return b.apply(lists.ListInsert(), items, item, *filter(None, [position]))


@converter("SequenceErase")
def sequence_erase(b: GraphBuilder, items: Value, position: Value | None = None) -> Value:
    return b.apply(lists.ListErase(), items, *filter(None, [position]))


@converter("ConcatFromSequence")
def concat_from_sequence(b: GraphBuilder, items: Value, *, axis: int, new_axis: int = 0) -> Value:
    return b.apply(lists.ListConcat(axis, bool(new_axis)), items)


@converter("SplitToSequence")
def split_to_sequence(
    b: GraphBuilder, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> Value:
    return b.apply(lists.ListSplit(axis, bool(keepdims)), x, *filter(None, [split]))


@converter("Optional")
def optional(b: GraphBuilder, item: Value | None = None, *, type: Type | None = None) -> Value:
    held = item.type if item else type
    if held is None or isinstance(held, OptionalType):
        raise ModelError("it needs a tensor or a sequence, or the type of one")
    if isinstance(held, TensorType) and not item:
        held = held.with_shape([dim if isinstance(dim, int) else 0 for dim in held.shape])
    return b.apply(lists.OptionalMake(held), *filter(None, [item]))


@converter("OptionalHasElement")
def optional_has_element(b: GraphBuilder, x: Value | None = None) -> Value:
    if x and (isinstance(x.type, OptionalType) or x.is_unknown):
        return b.apply(lists.OptionalHas(), x)
    return b.constant(x is not None)


@converter("OptionalGetElement")
def optional_get_element(b: GraphBuilder, x: Value) -> Value:
    return b.apply(lists.OptionalGet(), x) if isinstance(x.type, OptionalType) or x.is_unknown else x
