"""Joins the inputs of several requests into one batch, and gives each its own rows of the outputs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from sporeling.errors import InputError
from sporeling.serving.request import Outputs
from sporeling.serving.rows import MOST_ROWS, MixesRows, row_axes
from sporeling.session import Session, build
from sporeling.session.precision import Precision
from sporeling.session.variant import as_declared
from sporeling.session.wishes import NodePrecisions


class Batcher:
    """Raises `MixesRows` unless that is sound for the session as it now stands."""

    def __init__(self, session: Session) -> None:
        workshop = session._planner.workshop
        model = as_declared(workshop.read, session._planner.base)
        if model.state:
            raise MixesRows("the model has variables")
        graph = model.graph
        if workshop.precision != Precision():  # int8 may take its range from the whole of a tensor
            choices = workshop.devices.choices((node.name for node in graph.walk()), model.tags)
            graph = build.optimised(model, NodePrecisions(workshop.precision, graph).wishes(choices))
        workshop.source.release_pages()
        self._ranks = [value.rank for value in graph.inputs]
        self._input_axes, axes = row_axes(graph.pruned())
        self.output_axes = dict(zip(model.outputs, axes))
        for port, axis in zip(session._plans._accepted, self._input_axes):
            if axis is not None and port.shape is not None and not isinstance(port.shape[axis], str):
                raise MixesRows(f"input {port.name!r} has a fixed number of rows")

    def sort(self, arguments: Sequence[Any]) -> tuple[Hashable, int]:
        """What requests must have in common to be joined, or None; and the number of rows."""
        if not all(isinstance(x, np.ndarray) and x.ndim == rank for x, rank in zip(arguments, self._ranks)):
            return None, 1
        pairs = list(zip(arguments, self._input_axes))
        rows, *others = {x.shape[axis] for x, axis in pairs if axis is not None}
        if others or not rows:
            return None, 1
        traits = (_content(x) if axis is None else x.shape[:axis] + x.shape[axis + 1 :] for x, axis in pairs)
        return (self, *traits), rows

    def made(self, kind: Any) -> bool:
        return kind[0] is self

    def join(self, requests: Sequence[Sequence[Any]]) -> list[Any]:
        columns = zip(zip(*requests), self._input_axes)
        joined = [parts[0] if axis is None else np.concatenate(parts, axis) for parts, axis in columns]
        if any(axis is not None and x.shape[axis] > MOST_ROWS for x, axis in zip(joined, self._input_axes)):
            raise InputError(f"a batch may have at most {MOST_ROWS} rows")
        return joined

    def split(self, outputs: Outputs, rows: Sequence[int]) -> list[Outputs]:
        """Copies, so that no request holds the memory of another."""
        cuts = np.cumsum(rows[:-1])
        columns = (
            [array] * len(rows) if axis is None else np.split(array, cuts, axis)
            for array, axis in zip(outputs.values(), self.output_axes.values())
        )
        return [{name: part.copy() for name, part in zip(outputs, parts)} for parts in zip(*columns)]


def _content(array: np.ndarray[Any, Any]) -> Hashable:
    return array.shape, tuple(array.flat) if array.dtype.hasobject else array.tobytes()
