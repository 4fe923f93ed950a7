"""Gathers and scatters in one form: a view of the data, which indices move."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from sporeling.backends.lowering.views import View
from sporeling.graph import Dim, DType, Shape
from sporeling.graph.types import BOOL
from sporeling.ops.formulas import FORMULAS, Formula
from sporeling.ops.indexing import Gather, GatherElements, GatherND, ScatterElements, ScatterND

_ON_BOOL = {"add": "or", "max": "or", "mul": "and", "min": "and"}


@dataclass(frozen=True)
class Pick:
    """Indices into an axis of the data, which has this `length` and `stride`."""

    indices: View
    length: Dim
    stride: Dim


@dataclass(frozen=True)
class Selection:
    """The elements of the data that indices select: where `data` points, moved by each pick. All have one shape."""

    data: View
    picks: list[Pick]

    @property
    def views(self) -> list[View]:
        return [self.data, *(pick.indices for pick in self.picks)]

    def with_views(self, change: Callable[[View], View]) -> Selection:
        return Selection(change(self.data), [replace(pick, indices=change(pick.indices)) for pick in self.picks])


def _spread(view: View, shape: Shape, axes: Iterable[int | None]) -> View:
    """`view` over `shape`, where each axis is the given one of its own, or one along which nothing changes."""
    return replace(view, shape=shape, strides=tuple(0 if axis is None else view.strides[axis] for axis in axes))


def select(op: Gather | GatherElements | GatherND, data: View, indices: View) -> Selection:
    shape = op.infer(data.type, indices.type).shape
    rank, own = len(data.shape), range(len(indices.shape))
    data_axes: list[int | None]
    index_axes: list[int | None]
    if isinstance(op, GatherElements):
        picked, index_axes = {op.axis: indices}, [*own]
        data_axes = [None if axis == op.axis else axis for axis in own]
    elif isinstance(op, Gather):
        picked, after = {op.axis: indices}, range(op.axis + 1, rank)
        index_axes = [*[None] * op.axis, *own, *[None] * len(after)]
        data_axes = [*range(op.axis), *[None] * len(own), *after]
    else:
        depth = indices.shape[-1]
        assert isinstance(depth, int)
        picked = {op.batch_dims + i: indices.narrowed(own[-1], i, 1) for i in range(depth)}
        after = range(op.batch_dims + depth, rank)
        index_axes = [*own[:-1], *[None] * len(after)]
        data_axes = [*range(op.batch_dims), *[None] * len(own[op.batch_dims : -1]), *after]
    picks = [Pick(_spread(view, shape, index_axes), data.shape[a], data.strides[a]) for a, view in picked.items()]
    return Selection(_spread(data, shape, data_axes), picks)


def select_places(op: ScatterElements | ScatterND, data: View, indices: View) -> Selection:
    """A scatter writes where the matching gather reads."""
    return select(GatherND() if isinstance(op, ScatterND) else GatherElements(op.axis), data, indices)


def reduction_of(op: ScatterElements | ScatterND, dtype: DType) -> Formula:
    """How an update joins the element that is there, unless the reduction is "none"."""
    return FORMULAS[_ON_BOOL[op.reduction] if dtype == BOOL else op.reduction]
