"""Runs a model on the rows of a table, which is a dict of columns."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from sporeling.errors import InputError, UnsupportedError
from sporeling.runtime.feeds import to_arguments
from sporeling.runtime.signature import Port
from sporeling.serving.batching import Batcher
from sporeling.serving.request import Outputs
from sporeling.serving.rows import MixesRows
from sporeling.session import Session

Table = dict[str, Any]


class TableModel:
    """Each row gets the answer that it would get alone, however the table was cut into batches."""

    def __init__(self, session: Session, columns: Mapping[str, str], keep: Sequence[str] | None) -> None:
        refuse_variables(session)
        names = [port.name for port in session.inputs]
        if unknown := [name for name in columns if name not in names]:
            raise InputError(f"columns: the model has no input {unknown[0]!r}; its inputs are {names}")
        self._session, self._ports, self._keep = session, session.inputs, keep
        self._columns = [columns.get(name, name) for name in names]
        self._batcher: Batcher | None = None
        with suppress(MixesRows):
            self._batcher = Batcher(session)

    def __call__(self, table: Table) -> Table:
        needed = [column for port, column in zip(self._ports, self._columns) if not port.is_optional]
        if missing := [name for name in (*needed, *(self._keep or ())) if name not in table]:
            raise InputError(f"there is no column {missing[0]!r}; the columns are {list(table)}")
        count = len(next(iter(table.values())))
        columns = [table[name] if name in table else [None] * count for name in self._columns]
        rows = [[_cell(port, column[row]) for port, column in zip(self._ports, columns)] for row in range(count)]
        answers = self._answers([to_arguments(self._ports, list(map(_with_batch_axis, self._ports, r))) for r in rows])
        result = dict(table) if self._keep is None else {name: table[name] for name in self._keep}
        were_single = [any(map(_lacks_batch_axis, self._ports, row)) for row in rows]
        for port in self._session.outputs:
            cells, has_axis = zip((answer[port.name] for answer in answers), were_single), self._has_batch_axis(port)
            result[port.name] = _column([x[0] if has_axis and one and len(x) == 1 else x for x, one in cells])
        return result

    def _has_batch_axis(self, output: Port) -> bool:
        """Not by the look of a result: a list of detections may have the length 1 in one row."""
        if self._batcher is not None and self._batcher.output_axes[output.name] == 0:
            return True
        batches = {port.shape[0] for port in self._ports if port.shape and isinstance(port.shape[0], str)}
        return not output.is_list and not output.is_optional and (output.shape or (0,))[0] in {1, *batches}

    def _answers(self, requests: list[list[Any]]) -> list[Outputs]:
        if (batcher := self._batcher) is None:
            return list(map(self._session.run, requests))
        groups: dict[Hashable, dict[int, int]] = defaultdict(dict)  # the rows of each request, by its place
        for place, (kind, rows) in enumerate(map(batcher.sort, requests)):
            groups[kind][place] = rows
        answers = {place: self._session.run(requests[place]) for place in groups.pop(None, ())}
        for group in groups.values():
            outputs = self._session.run(batcher.join([requests[place] for place in group]))
            answers.update(zip(group, batcher.split(outputs, list(group.values()))))
        return [answers[place] for place in range(len(requests))]


def refuse_variables(session: Session) -> None:
    if session._state:
        raise UnsupportedError("the model has variables, so its answers would depend on which worker saw what before")


def _cell(port: Port, cell: Any) -> Any:
    """Tables are apt to widen numbers to 64 bits. Floats are rounded back; other values must fit exactly."""
    if not isinstance(cell, np.ndarray) or port.dtype is None or cell.dtype == port.dtype:
        return cell
    if cell.dtype.kind == port.dtype.kind == "f":
        with suppress(FloatingPointError), np.errstate(over="raise"):
            return cell.astype(port.dtype)
    return cell.tolist()


def _lacks_batch_axis(port: Port, cell: Any) -> bool:
    if cell is None or port.is_list or port.shape is None:
        return False
    try:
        return np.ndim(cell) == len(port.shape) - 1
    except ValueError:  # ragged, which the session says better
        return False


def _with_batch_axis(port: Port, cell: Any) -> Any:
    if not _lacks_batch_axis(port, cell):
        return cell
    return cell[None] if isinstance(cell, np.ndarray) else [cell]


def _column(cells: list[Any]) -> Any:
    shapes = {cell.shape if isinstance(cell, np.ndarray | np.generic) else None for cell in cells}
    return np.stack(cells) if len(shapes) == 1 and None not in shapes else np.fromiter(cells, object, len(cells))
