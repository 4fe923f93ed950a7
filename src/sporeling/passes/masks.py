"""Finds causality in the bias of an attention, so that its kernel can skip the keys that lie ahead."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sporeling.graph import Array, Dim, Shape, Value, dims
from sporeling.ops.elementwise import Elementwise, Map, Where
from sporeling.ops.movement import Expand, Reshape, Slice
from sporeling.ops.products import Attention
from sporeling.passes.facts import fills, inputs_of, padded_shape, producer, scalar, unexpanded
from sporeling.passes.lookups import progression
from sporeling.passes.rewriter import Pass, Rewriter

masks = Pass()

ABSORBING = -1e30  # a score that is added to this, or less, is rounded away
NEGLIGIBLE = -1e9  # beside any real score, this has the weight 0

# `key <relation> query + n` hides or shows the keys up to `query + n + shift`.
_RELATIONS = {"less_equal": (True, 0), "less": (True, -1), "greater": (False, 0), "greater_equal": (False, -1)}
_MIRRORED = {"less_equal": "greater_equal", "less": "greater", "greater": "less", "greater_equal": "less_equal"}


@masks.rule(Attention)
def drop_zero_bias(b: Rewriter, op: Attention, q: Value, k: Value, v: Value, *bias: Value) -> Value | None:
    if not bias or bias[0].data is None or bias[0].data.any():
        return None
    return b.expand(b.apply(op, q, k, v), op.infer(q.tensor, k.tensor, v.tensor, bias[0].tensor).shape)


@masks.rule(Attention)
def find_causality(b: Rewriter, op: Attention, q: Value, k: Value, v: Value, *bias: Value) -> Value | None:
    if not bias or op.causal is not None or not _is_square(bias[0], (q.shape[-2], k.shape[-2])):
        return None
    if not (found := _in_constant(bias[0]) or _in_choice(b, bias[0]) or _in_sum(b, bias[0])):
        return None
    reach, fill, rest = found
    # A finite fill gives a row whose keys are all hidden the mean of the values, which causality does not.
    if fill != -math.inf and (rest or not dims.at_least(reach, 0)):
        return None
    result = op.infer(q.tensor, k.tensor, v.tensor, bias[0].tensor).shape
    return b.expand(b.apply(replace(op, causal=reach), q, k, v, *rest), result)


def _is_square(x: Value, scores: Shape) -> bool:
    """Whether `x` has an element for each pair of a query and a key."""
    return x.rank >= 2 and fills(x.shape[-2:], scores[-2:])


class _Causality(NamedTuple):
    reach: Dim  # how far ahead a query sees
    fill: float  # what hides the other keys
    rest: list[Value]  # what remains of the bias, if anything


def _in_sum(b: Rewriter, bias: Value) -> _Causality | None:
    terms = inputs_of(bias, "add")
    for term, other in (terms, terms[::-1]) if terms else ():
        found = _is_square(term, bias.shape) and (_in_constant(term) or _in_choice(b, term))
        if found and not found.rest:
            return found._replace(rest=[other])
    return None


def _in_constant(bias: Value) -> _Causality | None:
    if bias.data is None:
        return None
    hidden = bias.data <= np.float32(NEGLIGIBLE)  # float16 cannot hold it
    reach = _reach_of_constant(~hidden)
    if reach is None or not hidden.any() or bias.data[~hidden].any():
        return None
    return _Causality(reach, float(bias.data[hidden].max()), [])


def _in_choice(b: Rewriter, bias: Value) -> _Causality | None:
    if not (choice := inputs_of(bias, Where)):
        return None
    condition, yes, no = choice
    for shows, kept, fill in ((True, yes, scalar(no)), (False, no, scalar(yes))):
        if fill is None or not fill <= NEGLIGIBLE:
            continue
        masks = inputs_of(condition, "and" if shows else "or") or (condition,)
        for index, mask in enumerate(masks):
            if _is_square(mask, bias.shape) and (reach := _reach(b, mask, shows)) is not None:
                rest = b.where(masks[1 - index], yes, no) if len(masks) == 2 else kept
                return _Causality(reach, fill, [] if scalar(rest) == 0 else [rest])
    return None


def _reach(b: Rewriter, mask: Value, shows: bool) -> Dim | None:
    """The `n` for which `mask == shows` just where `key <= query + n`."""
    mask = _plain(b, mask)
    if mask.data is not None:
        return _reach_of_constant(mask.data == shows)
    if (found := _cut_from_constant(mask)) and mask.rank >= 2:
        cut, whole = found[0], _reach_of_constant(found[1] == shows)
        return None if whole is None or cut.steps[-2:] != (1, 1) else whole + cut.starts[-2] - cut.starts[-1]
    if not isinstance(mask.op, Map) or mask.op.function not in _RELATIONS or mask.rank < 2:
        return None
    relation, (left, right) = mask.op.function, inputs_of(mask, Map)
    shift: Dim = 0
    if (difference := inputs_of(left, "sub")) and right.size == 1 and (limit := progression(right)):
        (left, right), shift = difference, limit[0]
    for name, keys, queries, sign in ((relation, left, right, 1), (_MIRRORED[relation], right, left, -1)):
        first_key, first_query = _first_position(keys, mask, -1), _first_position(queries, mask, -2)
        if first_key is not None and first_query is not None and _RELATIONS[name][0] == shows:
            return first_query - first_key + sign * shift + _RELATIONS[name][1]
    return None


def _cut_from_constant(mask: Value) -> tuple[Slice, Array] | None:
    """Models keep one large triangle, cut a piece off it, and perhaps cast that or compare it with 0."""
    part, *others = inputs_of(mask, Elementwise) or (mask,)
    found = producer(part, Slice)
    if not found or found[1].data is None or part.shape != mask.shape or any(scalar(x) is None for x in others):
        return None
    whole = found[1].data
    if isinstance(mask.op, Elementwise):
        whole = mask.op.reference(whole, *(x.constant() for x in others))
    return found[0], whole


def _plain(b: Rewriter, mask: Value) -> Value:
    """Without the views that only add or stretch batch axes."""
    while isinstance(mask.op, Reshape | Expand):
        source = unexpanded(b, mask) if isinstance(mask.op, Expand) else inputs_of(mask, Reshape)[0]
        if source is mask or source.shape[-2:] != mask.shape[-2:]:
            break
        mask = source
    return mask


def _reach_of_constant(shown: Array) -> int | None:
    if shown.ndim < 2 or shown.size == 0:
        return None
    rows, columns = shown.shape[-2:]
    first = shown[(0,) * (shown.ndim - 2)]
    reach = int(first[0].sum()) - 1 if first[0, 0] else int(first[:, 0].sum()) - rows
    return reach if (shown == np.tri(rows, columns, reach, bool)).all() else None


def _first_position(positions: Value, mask: Value, axis: int) -> Dim | None:
    """Where integers start that count up along one axis of the mask."""
    shape = padded_shape(positions.shape, 2)
    found = progression(positions) if shape[axis] == positions.size == mask.shape[axis] else None
    return found[0] if found and found[1] == 1 else None
