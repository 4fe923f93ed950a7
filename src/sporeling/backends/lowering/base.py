"""The part of lowering that knows no machine: a view for each value, constants, temporaries and copies."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable

import numpy as np

from sporeling.backends.lowering.fusion import Group
from sporeling.backends.lowering.homes import find_homes
from sporeling.backends.lowering.result import Result, at_least_1d
from sporeling.backends.lowering.views import Buffer, View
from sporeling.graph import Array, DType, Graph, Shape, TensorType, Value


class BaseLowering(ABC):
    """A back end adds the writing of kernels. Several graphs may share their `constants`."""

    def __init__(self, graph: Graph, groups: list[Group], constants: dict[Hashable, View]) -> None:
        self.graph, self._groups, self._constants = graph, groups, constants
        self._homes = find_homes(graph, groups)
        self._views = {value: View.whole(value.tensor) for value in graph.inputs if isinstance(value.type, TensorType)}
        self._copies: dict[View, View] = {}
        self._filled: set[Buffer] = set()  # by this graph's steps, and so free to serve as an output

    @abstractmethod
    def map(self, result: Result) -> None:
        """Compute a result that has no anchor."""

    def view(self, value: Value) -> View:
        """With any strides."""
        data = value.data
        return self._views[value] if data is None else self.constant(value, lambda: data)

    def contiguous(self, source: Value | View) -> View:
        view = self.view(source) if isinstance(source, Value) else source
        if view.is_contiguous:
            return view
        if view not in self._copies:
            self._copies[view] = self.copy(view, self.temporary(view.dtype, view.shape))
        return self._copies[view]

    def reshaped(self, source: Value | View, shape: Shape) -> View:
        view = self.view(source) if isinstance(source, Value) else source
        result = view.reshaped(shape) or self.contiguous(view).reshaped(shape)
        assert result is not None
        return result

    def constant(self, key: Hashable, make: Callable[[], Array]) -> View:
        """Data that goes with the weights, made once for each key."""
        if key not in self._constants:
            data = np.asarray(make(), order="C")
            self._constants[key] = View.whole(TensorType(data.dtype, data.shape), Buffer(data.nbytes, data))
        return self._constants[key]

    def temporary(self, dtype: DType, shape: Shape) -> View:
        view = View.whole(TensorType(dtype, shape))
        self._filled.add(view.buffer)
        return view

    def allocate(self, value: Value) -> View:
        """A contiguous place for a result."""
        return self.define(value, self.temporary(value.dtype, value.shape))

    def home(self, value: Value) -> View:
        """A place for a result, with any strides: where its readers would have it."""
        if value not in self._homes:
            return self.allocate(value)
        self._filled.add(self._homes[value].buffer)
        return self.define(value, self._homes[value])

    def define(self, value: Value, view: View) -> View:
        self._views[value] = view
        return view

    def copy(self, source: View, destination: View) -> View:
        """`source` broadcasts to the shape of `destination`."""
        self.map(Result.copy(source, destination))
        return destination

    def result_of(self, group: Group, destination: View) -> Result:
        anchor = group.anchor.output if group.anchor else None
        shape = destination.shape if anchor is None else anchor.shape
        operands = {value: at_least_1d(self.view(value).broadcast(shape)) for value in group.operands}
        final = group.last.output
        return Result(at_least_1d(destination.broadcast(shape)), final, anchor, tuple(group.elementwise), operands)

    def _output_buffer(self, value: Value) -> Buffer:
        """One that holds the value and nothing else, and is no other output's."""
        view = self.view(value)
        is_whole = view.is_contiguous and view.offset == 0 and view.buffer.size == view.size * value.dtype.itemsize
        if not (is_whole and view.dtype == value.dtype and view.buffer in self._filled):
            view = self.copy(view, self.temporary(value.dtype, view.shape))
        self._filled.remove(view.buffer)
        return view.buffer
