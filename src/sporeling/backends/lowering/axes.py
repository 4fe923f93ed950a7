"""The axes along which a kernel walks its views."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from sporeling.backends.lowering.views import View
from sporeling.graph import Dim
from sporeling.graph.dims import estimate, product


@dataclass(frozen=True)
class Axes:
    """Fewer axes for views that are walked together. Each stands for a group of theirs; an empty group has length 1."""

    groups: tuple[tuple[int, ...], ...]

    @staticmethod
    def merging(views: Sequence[View], order: Iterable[int], kinds: Sequence[Hashable] | None = None) -> Axes:
        """Drops the axes of length 1, and merges neighbours in `order` that are of one kind, where all views allow."""
        groups: list[tuple[int, ...]] = []
        for axis in order:
            if views[0].shape[axis] == 1:
                continue
            if groups and (kinds is None or kinds[groups[-1][-1]] == kinds[axis]):
                outer = groups[-1][-1]
                if all(view.strides[outer] == view.shape[axis] * view.strides[axis] for view in views):
                    groups[-1] += (axis,)
                    continue
            groups.append((axis,))
        return Axes(tuple(groups) or ((),))

    def __call__(self, view: View) -> View:
        shape = tuple(product(view.shape[axis] for axis in group) for group in self.groups)
        return replace(view, shape=shape, strides=tuple(view.strides[g[-1]] if g else 0 for g in self.groups))


def memory_order(view: View) -> list[int]:
    """The axes from the longest stride to the shortest, after those that are broadcast."""
    return sorted(range(len(view.shape)), key=lambda axis: -abs(estimate(view.strides[axis]) or float("inf")))


def is_within(dim: Dim, most: int) -> bool:
    return isinstance(dim, int) and abs(dim) <= most
