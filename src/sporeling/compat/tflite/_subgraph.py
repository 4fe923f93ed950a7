"""The tensors of one subgraph as LiteRT shows them, and the sessions that compute them."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakSet

import numpy as np

from sporeling.compat._models import same_model
from sporeling.errors import Error, InputError
from sporeling.formats import ReadOptions, Source, read_model
from sporeling.formats.tflite.details import tensor_details
from sporeling.formats.tflite.file import Cut, Subgraph, Tensor
from sporeling.graph import Array, TensorType
from sporeling.runtime.signature import describe_dtype, describe_tensor
from sporeling.session import Session
from sporeling.session.source import ModelSource

Shape = tuple[int, ...]


class _Loan:
    """Lives as long as any array that was made from it."""

    def __init__(self, array: Array) -> None:
        self._array, self.__array_interface__ = array, array.reshape(-1).view(np.uint8).__array_interface__


@dataclass
class Shared:
    """What the subgraphs of one interpreter have in common."""

    source: ModelSource
    threads: int | None
    keeps_all: bool
    variables: dict[str, Array] = field(default_factory=dict)  # by key; absent ones have their first value
    loans: WeakSet[_Loan] = field(default_factory=WeakSet)

    def check_no_views(self) -> None:
        if self.loans:
            raise RuntimeError("an array from tensor() is still held; keep only the function that tensor() returns")


class _Program:
    """A session that gives the tensors `wanted`."""

    def __init__(self, subgraph: Subgraph, wanted: list[Tensor], shared: Shared) -> None:
        is_usual = subgraph.index == 0 and wanted == subgraph.outputs  # and shares the cache with a plain session
        cut: Any = None if is_usual else Cut(subgraph.index, tuple(tensor.index for tensor in wanted))
        self._session = Session(same_model(shared.source), threads=shared.threads, signature=cut)
        self.wanted, self.input_names = wanted, [port.name for port in self._session.inputs]
        self.first_values: dict[str, Array] = dict(zip(self._session._header["variables"], self._session._state))
        self._converted = [tensor.shape for tensor in subgraph.inputs]

    def fit(self, shapes: list[Shape]) -> dict[Tensor, Shape]:
        """Resize, and give the shapes that are known before a run."""
        try:
            self._session.resize(shapes)
        except InputError:
            if shapes != self._converted:
                raise
            return {}  # the file has 1 for each free size, and programs allocate once before they resize
        found: Any = zip(self.wanted, (port.shape for port in self._session.outputs))
        return {tensor: shape for tensor, shape in found if shape is not None and str not in map(type, shape)}

    def run(self, inputs: list[Array], variables: dict[str, Array]) -> dict[Tensor, Array]:
        if self.first_values:  # signatures share variables, so they are kept outside the sessions
            self._session._state = [variables.get(key, first) for key, first in self.first_values.items()]
        results = self._session.run(inputs)
        if self.first_values:
            variables.update(zip(self.first_values, self._session._state))
        return dict(zip(self.wanted, results.values()))


class SubgraphRunner:
    def __init__(self, subgraph: Subgraph, shared: Shared) -> None:
        self.subgraph, self._shared = subgraph, shared
        self._program: _Program | None = None
        self._is_allocated = False
        self._shapes: dict[Tensor, Shape] = {}  # those that may differ from the file's
        self._inputs: dict[Tensor, Array] = {}
        self._results: dict[Tensor, Array] = {}
        self._before: dict[str, Array] | None = None  # the variables before the latest run, while it can be repeated

    def tensor_at(self, index: int) -> Tensor:
        if not 0 <= operator.index(index) < len(self.subgraph.tensors):
            raise ValueError(f"the model has no tensor {index}, only {len(self.subgraph.tensors)} of them")
        return self.subgraph.tensors[index]

    def details(self, tensor: Tensor) -> dict[str, Any]:
        try:
            return tensor_details(
                tensor, self._results[tensor].shape if tensor in self._results else self._shape(tensor)
            )
        except Error as error:
            raise ValueError(str(error)) from error

    def all_details(self) -> list[dict[str, Any]]:
        shapes = [self._shape(tensor) for tensor in self.subgraph.inputs]
        if self._is_allocated and self._program and shapes != [tensor.shape for tensor in self.subgraph.inputs]:
            cut: Any = Cut(self.subgraph.index, tuple(tensor.index for tensor in self._computed))
            options = ReadOptions(shapes=dict(zip(self._program.input_names, shapes)), signature=cut)
            types = read_model(Source(self._shared.source.data()), options).outputs.values()
            known: Any = ((t, type_.shape) for t, type_ in zip(self._computed, types) if isinstance(type_, TensorType))
            self._shapes |= {tensor: shape for tensor, shape in known if all(type(dim) is int for dim in shape)}
        return list(map(self.details, self.subgraph.tensors))

    def resize(self, index: int, shape: Shape, strict: bool) -> None:
        self._shared.check_no_views()
        tensor = next((tensor for tensor in self.subgraph.inputs if tensor.index == index), None)
        if tensor is None:
            if any(other.index == index for other in self.subgraph.outputs):
                return  # programs resize outputs too, whose shapes then follow from the inputs all the same
            raise RuntimeError(f"tensor {index} is no input; those are {[t.index for t in self.subgraph.inputs]}")
        allowed = tensor.signature if strict else (-1,) * len(shape)
        if len(shape) != len(allowed) or any(new < 0 or old not in (-1, new) for old, new in zip(allowed, shape)):
            raise RuntimeError(f"input {tensor.name!r} of shape {list(tensor.signature)} cannot become {list(shape)}")
        if shape != self._shape(tensor):
            self._shapes[tensor], self._is_allocated = shape, False
            self._inputs.pop(tensor, None)

    def allocate(self) -> None:
        self._shared.check_no_views()
        if self._is_allocated:
            return
        inputs = self.subgraph.inputs
        try:
            if self._program is None:
                wanted = self._computed if self._shared.keeps_all else self.subgraph.outputs
                self._program = _Program(self.subgraph, wanted, self._shared)
            shapes = {tensor: self._shape(tensor) for tensor in inputs}
            self._shapes = self._program.fit([shapes[tensor] for tensor in inputs]) | shapes
            self._inputs = {t: self._inputs[t] if t in self._inputs else self._blank(t) for t in inputs}
        except (Error, MemoryError, ValueError) as error:
            raise RuntimeError(str(error)) from error
        self._is_allocated, self._results, self._before = True, {}, None
        self.reset_variables()

    def invoke(self) -> None:
        self._shared.check_no_views()
        if not self._is_allocated or self._program is None:
            raise RuntimeError("call allocate_tensors() before the first invoke(), and after each resize")
        before = self._shared.variables.copy()
        try:
            self._results = self._program.run(self._arguments(), self._shared.variables)
        except Error as error:
            raise RuntimeError(str(error)) from error
        self._before = before

    def reset_variables(self) -> None:
        for tensor in self._variables:
            self._shared.variables.pop(tensor.key, None)

    def set(self, tensor: Tensor, value: Any) -> None:
        target, array = self._writable(tensor), np.asarray(value)
        has_type = array.dtype == target.dtype or describe_dtype(array.dtype) == describe_dtype(target.dtype)
        if not has_type or array.shape != target.shape:
            expected, got = (describe_tensor(x.dtype, x.shape) for x in (target, array))
            raise ValueError(f"tensor {tensor.index} ({tensor.name!r}): expected {expected}, got {got}")
        target[...] = _each(_as_text, array) if target.dtype.hasobject else array

    def get(self, tensor: Tensor) -> Any:
        """A copy; as in LiteRT, a scalar is no array."""
        array = self._stored(tensor)
        copy = _each(_as_bytes, array) if array.dtype.hasobject else array.copy()
        return copy if copy.ndim else copy[()]

    def view(self, index: int) -> Array:
        tensor = self.tensor_at(index)
        array = self._stored(tensor)
        if array.dtype.hasobject:
            return self.get(tensor)
        self._shared.loans.add(loan := _Loan(self._writable(tensor) if tensor.data is None else array))
        return np.asarray(loan).view(array.dtype).reshape(array.shape)

    def _arguments(self) -> list[Array]:
        """A file may list one tensor as several inputs."""
        return [self._inputs[tensor] for tensor in self.subgraph.inputs]

    def _shape(self, tensor: Tensor) -> Shape:
        return self._shapes.get(tensor, tensor.shape)

    def _blank(self, tensor: Tensor) -> Array:
        shape = self._shape(tensor)
        return np.full(shape, "", object) if tensor.dtype.hasobject else np.zeros(shape, tensor.dtype)

    def _writable(self, tensor: Tensor) -> Array:
        array = self._stored(tensor)
        if tensor in self._inputs or tensor.is_variable:
            self._before = None
        elif tensor.data is not None:
            raise ValueError(f"tensor {tensor.index} ({tensor.name!r}) is a constant; see Session.update_weights")
        return array

    def _stored(self, tensor: Tensor) -> Array:
        if self._is_allocated and (array := self._inputs.get(tensor, self._results.get(tensor))) is not None:
            return array
        try:
            if tensor.data is not None and not tensor.is_variable:
                return tensor.data
            if not self._is_allocated or self._program is None:
                raise ValueError(
                    f"tensor {tensor.index} ({tensor.name!r}) has no memory: call allocate_tensors() first"
                )
            if tensor.key in self._program.first_values:
                return self._shared.variables.setdefault(tensor.key, self._program.first_values[tensor.key].copy())
            if tensor in self._program.wanted:
                return self._results.setdefault(tensor, self._blank(tensor))
            return self._intermediate(tensor)
        except Error as error:
            raise ValueError(str(error)) from error

    def _intermediate(self, tensor: Tensor) -> Array:
        """Fused kernels never store it, so the run is repeated by a plan that keeps everything."""
        if self._before is None or tensor not in self._computed:
            raise ValueError(
                f"tensor {tensor.index} ({tensor.name!r}) has no value: an inner tensor has one from invoke() until "
                "an input is written, or always with experimental_preserve_all_tensors=True"
            )
        inputs = self._arguments()
        self._thorough.fit([array.shape for array in inputs])
        self._results = self._thorough.run(inputs, self._before.copy()) | self._results
        return self._results[tensor]

    @cached_property
    def _thorough(self) -> _Program:
        return _Program(self.subgraph, self._computed, self._shared)

    @cached_property
    def _computed(self) -> list[Tensor]:
        results = (tensor for op in self.subgraph.operators for tensor in op.outputs if not tensor.is_resource)
        return list(dict.fromkeys([*self.subgraph.outputs, *results]))

    @cached_property
    def _variables(self) -> list[Tensor]:
        return [tensor for tensor in self.subgraph.tensors if tensor.is_variable]


def _as_text(item: Any) -> str:
    if not isinstance(item, str | bytes):
        raise ValueError(f"expected strings, got an element of type {type(item).__name__}")
    return str(item) if isinstance(item, str) else item.decode(errors="surrogateescape")


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _each(function: Any, array: Array) -> Array:
    return np.fromiter(map(function, array.flat), object, array.size).reshape(array.shape)
