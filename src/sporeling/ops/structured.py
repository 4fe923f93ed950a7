"""Branches, loops and calls, written as Python functions of a nested builder.

A body may use the values of the builders around it. It may be traced several times: types start as exact as the first
values are, and are generalised until they hold on every path.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from sporeling.errors import ModelError
from sporeling.graph import Check, Dim, DType, Graph, ListType, OptionalType, TensorType, Type, UnknownType, Value, dims
from sporeling.graph.types import BOOL, INT64, is_float
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.control import ENDLESS, Fail, Loop, Switch
from sporeling.ops.functions import NoResultYet, call
from sporeling.ops.joins import Joined, bound_in, conformed, substituted, types_of
from sporeling.ops.symbolic import as_dim

__all__ = ["branch", "call", "loop", "switch"]

Branch: TypeAlias = Callable[[GraphBuilder], Sequence[Value]]
Reconcile: TypeAlias = Callable[[Sequence[GraphBuilder], Sequence[list[Value]]], None]
Turn: TypeAlias = tuple[Value | None, Sequence[Value], Sequence[Value]]
LoopBody: TypeAlias = Callable[[GraphBuilder, Value, Value, Sequence[Value]], Turn]


def branch(
    b: GraphBuilder, condition: Value, then: Branch, otherwise: Branch, *, reconcile: Reconcile | None = None
) -> Sequence[Value]:
    """The condition has one element."""
    return switch(b, _scalar(b, condition, BOOL, "the condition"), [otherwise, then], reconcile)


def switch(
    b: GraphBuilder, index: Value, branches: Sequence[Branch], reconcile: Reconcile | None = None
) -> Sequence[Value]:
    """The results of `branches[index]`. A branch that raises a `ModelError` fails only the runs that take it.

    `reconcile` gets the builders and the results of the branches that can be taken, and may change or add results.
    """
    index, origin = _scalar(b, index, INT64, "the index of a branch"), b.origin
    known = as_dim(index)
    if not branches or (isinstance(known, int) and not 0 <= known < len(branches)):
        raise ModelError(f"index {known} is out of range for {len(branches)} branches")
    if isinstance(known, int):
        return branches[known](b)

    builders = [b.nested() for _ in branches]
    results: dict[int, list[Value]] = {}
    failures: dict[int, ModelError | NoResultYet] = {}
    # Last first: a recursive function mostly goes on in its "then", and learns its parameters' types there.
    for place in reversed(range(len(branches))):
        try:
            results[place] = list(branches[place](builders[place]))
        except (ModelError, NoResultYet) as failure:
            failures[place] = failure
    if not results:
        raise min(failures.values(), key=lambda failure: isinstance(failure, NoResultYet))
    if reconcile:
        reconcile([builders[place] for place in results], list(results.values()))

    joined = Joined.of(list(map(types_of, results.values())), set().union(*map(bound_in, builders)))
    likely = _likely_branch(results, joined)
    if known is not None and likely is not None and b.assume(Check(known, "==", likely, "the branch taken")):
        return branches[likely](b)

    # What every branch passes on unchanged need not go through them.
    first, *others = results.values()
    differing = [i for i, value in enumerate(first) if failures or any(row[i] is not value for row in others)]
    differing = differing or list(range(len(first)))
    results = {place: [row[i] for i in differing] for place, row in results.items()}
    joined = Joined(tuple(joined.types[i] for i in differing), joined.fresh)

    for place, reason in failures.items():
        builders[place] = b.nested()
        results[place] = list(_fail(builders[place], reason, joined))
    graphs = [
        inner.finish(conformed(inner, results[place], joined.types), name=f"{origin}/{place}")
        for place, inner in enumerate(builders)
    ]
    captured, closed = close_over(builders, graphs)
    op = Switch(closed, types=joined.types, fresh=joined.fresh)
    return _overlaid(first, differing, b.apply_many(op, index, *captured))


def _likely_branch(results: dict[int, list[Value]], joined: Joined) -> int | None:
    """Where ranks differ, the lowest: exporters write "squeeze this axis" as "if its length is 1", and mean it."""
    mixed = [place for place, type_ in enumerate(joined.types) if isinstance(type_, UnknownType)]
    if not mixed or not all(isinstance(row[place].type, TensorType) for row in results.values() for place in mixed):
        return None
    return min(results, key=lambda taken: sum(results[taken][place].rank for place in mixed))


def loop(
    b: GraphBuilder,
    trips: Value | None,
    condition: Value | None,
    carried: Sequence[Value],
    body: LoopBody,
    *,
    scan_dtypes: Sequence[DType] | None = None,
    may_peel: bool = True,
) -> Sequence[Value]:
    """The last carried values, then the scanned ones stacked on a new axis 0.

    `body(builder, turn, condition, carried)` gives the next condition (None to go on), the next carried values and
    those to scan. With `scan_dtypes`, a body that raises a `ModelError` fails only the runs that enter it.
    """
    true = b.constant(True)
    trips = b.constant(ENDLESS, INT64) if trips is None else _scalar(b, trips, INT64, "the trip count")
    condition = true if condition is None else _scalar(b, condition, BOOL, "the condition")
    count = as_dim(trips)
    may_be_skipped = as_dim(condition) != 1 or count is None or not dims.at_least(count, 1)

    everything = range(len(carried))
    moving, tried_fixing = list(everything), False  # the others are passed on unchanged, so the body captures them
    entry = Joined(types_of(carried), ())
    while True:
        inner = b.nested()
        turn, *inputs = map(inner.input, (TensorType(INT64, ()), *entry.types))
        given = _overlaid(carried, moving, inputs)
        try:
            going, updated, scanned = body(inner, turn, true, given)
        except (ModelError, NoResultYet) as failure:
            if scan_dtypes is None or not may_be_skipped:
                raise
            inner = b.nested()
            turn, *inputs = map(inner.input, (TensorType(INT64, ()), *entry.types))
            nothing = (TensorType(BOOL, ()), *(TensorType(dtype, ()) for dtype in scan_dtypes))
            going, *scanned = _fail(inner, failure, Joined(nothing, ()))
            given = updated = _overlaid(carried, moving, inputs)
        if len(updated) != len(carried):
            raise ModelError(f"the loop carries {len(carried)} values, but its body gives {len(updated)}")
        changed = [place for place in everything if updated[place] is not given[place]]
        if not set(changed) <= set(moving) or (not tried_fixing and 0 < len(changed) < len(moving)):
            moving = sorted({*moving, *changed}) if tried_fixing else changed
            entry, tried_fixing = Joined(types_of([carried[place] for place in moving]), ()), True
            continue
        updated = [updated[place] for place in moving]
        if (wider := entry.widened(types_of(updated), bound_in(inner))) is entry:
            break
        if may_peel and _changes_a_rank(entry.types, types_of(updated)) and _assume_a_turn(b, trips, condition):
            return _peeled(b, trips, carried, body, scan_dtypes)
        entry = wider

    going = true if going is None else _scalar(inner, going, BOOL, "the condition")
    outputs = [going, *conformed(inner, updated, entry.types), *scanned]
    captured, (graph,) = close_over([inner], [inner.finish(outputs, entry.fresh, f"{b.origin}/body")])
    last, items = entry.renewed(), Joined.of([types_of(scanned)], {*entry.fresh, *bound_in(inner)})
    if count is not None and as_dim(condition) == as_dim(going) == 1 and not dims.at_least(count, dims.LARGEST):
        length, counted = dims.maximum(count, 0), []
    else:
        length = turns = dims.symbol()
        counted = [turns] if scanned else []
    scans = tuple(_stacked(item, length) for item in items.types)
    op = Loop(graph, len(moving), types=last.types + scans, fresh=(*last.fresh, *counted, *items.fresh))
    first = conformed(b, [carried[place] for place in moving], entry.types)
    results = b.apply_many(op, trips, condition, *first, *captured)
    return [*_overlaid(carried, moving, results), *results[len(moving) :]]


def _changes_a_rank(before: Sequence[Type], after: Sequence[Type]) -> bool:
    pairs = ((x, y) for x, y in zip(before, after) if isinstance(x, TensorType) and isinstance(y, TensorType))
    return any(x.dtype == y.dtype and x.rank != y.rank for x, y in pairs)


def _assume_a_turn(b: GraphBuilder, trips: Value, condition: Value) -> bool:
    turns = dims.minimum(*b.dims(trips), *b.dims(b.cast(condition, INT64)))
    return b.assume(Check(turns, ">=", 1, "the number of turns"))


def _peeled(
    b: GraphBuilder, trips: Value, carried: Sequence[Value], body: LoopBody, scan_dtypes: Sequence[DType] | None
) -> Sequence[Value]:
    """With the first turn before the loop: a sum that starts as a scalar has its rank from then on."""
    origin = b.origin
    going, carried, firsts = body(b, b.constant(0, INT64), b.constant(True), carried)
    b.origin = origin

    def later(b: GraphBuilder, turn: Value, condition: Value, carried: Sequence[Value]) -> Turn:
        return body(b, b.map("add", turn, 1), condition, carried)

    results = loop(b, b.map("sub", trips, 1), going, carried, later, scan_dtypes=scan_dtypes, may_peel=False)

    def joined(b: GraphBuilder, parts: Sequence[Value]) -> list[Value]:
        first, rest = parts
        return [b.concat([b.unsqueeze(first, [0]), b.reshape(rest, (rest.shape[0], *first.shape))], 0)]

    scans = zip(firsts, results[len(carried) :])
    stacked = (b.attempt("Concat", joined, pair, lambda: [UnknownType()])[0] for pair in scans)
    return [*results[: len(carried)], *stacked]


def close_over(builders: Sequence[GraphBuilder], graphs: Sequence[Graph]) -> tuple[list[Value], tuple[Graph, ...]]:
    """The outer values that any of the graphs reads, and the graphs with all of those as their last inputs."""
    read = (outer for b, graph in zip(builders, graphs) for outer, own in b.captures.items() if own in graph.users)
    captured = list(dict.fromkeys(read))
    return captured, tuple(
        replace(graph, inputs=(*b.inputs, *(b.captures.get(outer) or Value(outer.type) for outer in captured)))
        for b, graph in zip(builders, graphs)
    )


def _overlaid(values: Sequence[Value], places: Sequence[int], others: Sequence[Value]) -> list[Value]:
    replacements = dict(zip(places, others))
    return [replacements.get(place, value) for place, value in enumerate(values)]


def _fail(b: GraphBuilder, reason: BaseException, results: Joined) -> Sequence[Value]:
    return b.apply_many(Fail(str(reason), substituted(results.types, dict.fromkeys(results.fresh, 0))))


def _stacked(item: Type, count: Dim) -> Type:
    if not isinstance(item, TensorType | UnknownType):
        raise ModelError(f"a scan output must be a tensor, got {item}")
    return item.with_shape((count, *item.shape)) if isinstance(item, TensorType) else item


def _scalar(b: GraphBuilder, value: Value, dtype: DType, subject: str) -> Value:
    def translate(b: GraphBuilder, inputs: Sequence[Value]) -> list[Value]:
        (x,) = inputs
        if isinstance(x.type, ListType | OptionalType) or (dtype != BOOL and is_float(x.dtype)):
            raise ModelError(f"{subject} must be {'a bool' if dtype == BOOL else 'an integer'}, got {x.type}")
        b.require(Check(x.size, "==", 1, f"the number of elements of {subject}"))
        return [b.cast(b.reshape(x, ()), dtype)]

    return b.attempt("Reshape", translate, [value], lambda: [TensorType(dtype, ())])[0]
