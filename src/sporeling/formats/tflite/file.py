"""The tables of a TFLite file. Each part is verified when it is first asked for."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from sporeling.errors import ModelError, UnsupportedError
from sporeling.formats.flatbuffer import Table, copied
from sporeling.formats.tflite.buffers import elements, sparse_positions
from sporeling.formats.tflite.schema import BUILTINS, DTYPES, PACKED_BITS, RESOURCE
from sporeling.formats.weights import StoredWeights
from sporeling.graph import Array, DType
from sporeling.limits import HIGHEST_RANK, count_nodes, expect_modest

T = TypeVar("T")

_VERSION = 3
BLOCKWISE = 2
NO_FIELDS = Table(memoryview(b"\4\0\4\0\4\0\0\0"), 4)


def pick(items: Sequence[T], index: int, noun: str) -> T:
    if not 0 <= index < len(items):
        raise ModelError(f"there is no {noun} {index}, only {len(items)} of them")
    return items[index]


@contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Say where an error arose. Numbers that make no sense together fail in NumPy and Python too."""
    try:
        yield
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"{subject}: {error}") from error
    except (ArithmeticError, LookupError, MemoryError, TypeError, ValueError) as error:
        raise ModelError(f"{subject} is malformed: {error}") from error


@dataclass(frozen=True)
class Quantization:
    """Both arrays broadcast against the tensor."""

    scale: Array
    zero: Array


class Tensor:
    _weights = StoredWeights()

    def __init__(self, table: Table, index: int, subgraph: Subgraph) -> None:
        self._table, self._subgraph = table, subgraph
        self.index, self.key = index, f"tensor {index} of subgraph {subgraph.index}"
        self._code, self._buffer = table.scalar(1, np.int8), table.scalar(2, np.uint32)
        self.name = table.text(3) or f"tensor_{index}"
        self.is_resource = self._code == RESOURCE
        self.is_variable: bool = table.scalar(5, np.bool_, False)
        self.has_rank: bool = table.scalar(8, np.bool_, False)  # older files never say so

    @property
    def dtype(self) -> DType:
        if self._code not in DTYPES:
            raise UnsupportedError(f"tensor {self.name!r} has the element type {self._code}, which holds no numbers")
        return DTYPES[self._code]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """As converted: an open dimension has some length, mostly 1."""
        return tuple(1 if dim == -1 else dim for dim in self._dims(0))

    @cached_property
    def signature(self) -> tuple[int, ...]:
        """The shape with -1 for each open dimension."""
        return self._dims(7) or self._dims(0)

    def _dims(self, slot: int) -> tuple[int, ...]:
        dims = tuple(self._table.vector(slot, np.int32).tolist())
        if min(dims, default=0) < -1 or len(dims) > HIGHEST_RANK:
            raise ModelError(f"tensor {self.name!r} has the impossible shape {list(dims[: HIGHEST_RANK + 1])}")
        return dims

    @cached_property
    def data(self) -> Array | None:
        """The value of a constant."""
        return self._weights[self] if self in self._weights else self._decode()

    def declare_in(self, weights: StoredWeights) -> None:
        """If it is a constant, its value and its shape are from now on those that `weights` has for it."""
        with suppress(ModelError):  # it is reported if the tensor is read
            if self._table.table(6) is not None or len(self._subgraph.file.buffer(self._buffer)):
                weights.declare(self, self.name, lambda: np.asarray(self._decode()))
                self._weights = weights
                if (update := weights.update_of(self)) is not None:
                    self.shape = self.signature = update.shape

    def _decode(self) -> Array | None:
        with blaming(f"tensor {self.name!r}"):
            if self._table.scalar(10, np.uint32):
                raise UnsupportedError("its data is in another file")
            raw, sparsity = self._subgraph.file.weights(self._buffer), self._table.table(6)
            size, bits = math.prod(self.shape), PACKED_BITS.get(self._code)
            if sparsity is not None:
                expect_modest(self.shape, np.int64, len(raw))  # as many positions may be worked out
                dense = np.zeros(size, self.dtype)
                positions = sparse_positions(sparsity, self.shape)
                dense[positions] = elements(raw, len(positions), self.dtype, bits)
                return dense.reshape(self.shape)
            if size == 0:
                return np.zeros(self.shape, self.dtype)
            return elements(raw, size, self.dtype, bits).reshape(self.shape) if len(raw) else None

    @cached_property
    def quantization(self) -> Quantization | None:
        table = self._table.table(4)
        if table is None or self.dtype.kind not in "iu":
            return None
        with blaming(f"the quantisation of tensor {self.name!r}"):
            if kind := table.scalar(4, np.uint8):
                if kind != BLOCKWISE:
                    raise UnsupportedError("only scales for each tensor, channel or block are supported")
                return self._blockwise(table.table(5) or NO_FIELDS)
            scale, zero = table.vector(2, np.float32), table.vector(3, np.int64)
            if not scale.any():
                return None
            shape = [1] * len(self.shape) if len(scale) > 1 else []
            if len(scale) > 1:
                axis = table.scalar(6, np.int32) if len(shape) > 1 else 0  # some biases have their weights' axis
                shape[axis] = pick(self.shape, axis, "axis")
            if len(scale) != math.prod(shape) or len(zero) not in (0, 1, len(scale)):
                raise ModelError(f"{len(scale)} scales and {len(zero)} zero points do not fit {list(self.shape)}")
            zero = zero if len(zero) else np.zeros(1, np.int64)
            if not np.isfinite(scale).all() or (zero.astype(self.dtype) != zero).any():
                raise ModelError(f"a scale is not finite, or a zero point does not fit {self.dtype}")
            return Quantization(scale.reshape(shape).copy(), zero.astype(self.dtype).reshape(shape * (len(zero) > 1)))

    def _blockwise(self, details: Table) -> Quantization:
        block = details.scalar(2, np.int32)

        def spread(slot: int, dtype: DType) -> Array:
            data = pick(self._subgraph.tensors, details.scalar(slot, np.int32), "tensor").data
            if data is None or data.size * block != math.prod(self.shape):
                raise ModelError(f"expected a constant for each block of {block} elements")
            expect_modest(self.shape, dtype, data.nbytes + len(self._subgraph.file.buffer(self._buffer)))
            return data.real.astype(dtype).ravel().repeat(block).reshape(self.shape)

        zero = np.zeros((), self.dtype) if details.scalar(1, np.int32) < 0 else spread(1, self.dtype)
        return Quantization(spread(0, np.dtype(np.float32)), zero)


class Operator:
    def __init__(self, table: Table, subgraph: Subgraph) -> None:
        self._table, self.file = table, subgraph.file
        self.kind, self.version = pick(self.file.kinds, table.scalar(0, np.uint32), "operator code")
        self.inputs = [None if i == -1 else pick(subgraph.tensors, i, "tensor") for i in table.vector(1, np.int32)]
        self.outputs = subgraph.listed(table, 2)
        self.options = table.table(4) or table.table(12) or NO_FIELDS
        self.name = self.outputs[0].name if self.outputs else self.kind  # operators have no names of their own

    @property
    def dtype(self) -> DType:
        """That of the first output."""
        return pick(self.outputs, 0, "output").dtype

    @property
    def custom_options(self) -> bytes:
        return copied(self.file.stored(self._table, inline=5, offset=9))


class Subgraph:
    def __init__(self, table: Table, index: int, file: File) -> None:
        self.index, self.file = index, file
        count_nodes(table.count(3))
        self.tensors = [Tensor(tensor, index, self) for index, tensor in enumerate(table.tables(0))]
        self.inputs, self.outputs = self.listed(table, 1), self.listed(table, 2)
        self.operators = [Operator(operator, self) for operator in table.tables(3)]
        self.name = table.text(4)

    def listed(self, table: Table, slot: int) -> list[Tensor]:
        return [pick(self.tensors, index, "tensor") for index in table.vector(slot, np.int32)]


@dataclass(frozen=True)
class Signature:
    """An entry into the model, with names for the inputs and the outputs that it has."""

    subgraph: Subgraph
    inputs: list[tuple[str, Tensor]]
    outputs: list[tuple[str, Tensor]]


class Cut(NamedTuple):
    """In place of a signature's key: any subgraph, with any of its tensors as outputs."""

    subgraph: int
    outputs: tuple[int, ...]


class File:
    def __init__(self, data: memoryview) -> None:
        self._bytes, self._root = np.frombuffer(data, np.uint8), Table.root(data)
        self.size = len(data)
        if (version := self._root.scalar(0, np.uint32)) != _VERSION:
            raise ModelError(f"the file has version {version} of TFLite's schema, expected {_VERSION}")
        self.kinds = [(_kind(code), code.scalar(2, np.int32, 1)) for code in self._root.tables(1)]
        self._buffers, self._subgraphs = self._root.tables(4), self._root.tables(2)
        self._parsed: dict[int, Subgraph] = {}
        self.weight_bytes: dict[int, int] = {}  # of each buffer that a tensor has read
        self.signatures = {table.text(2): table for table in self._root.tables(7)}

    def subgraph(self, index: int) -> Subgraph:
        if index not in self._parsed:
            self._parsed[index] = Subgraph(pick(self._subgraphs, index, "subgraph"), index, self)
        return self._parsed[index]

    def subgraphs(self) -> list[Subgraph]:
        return list(map(self.subgraph, range(len(self._subgraphs))))

    def verify(self) -> None:
        """Check now that the tables and the buffers are all there."""
        for key in (None, *self.signatures):
            self.signature(key)
        for subgraph in self.subgraphs():
            for tensor in subgraph.tensors:
                self.buffer(tensor._table.scalar(2, np.uint32))

    def signature(self, key: str | Cut | None) -> Signature:
        """Without a key: the first subgraph, under the names of its tensors."""
        if not isinstance(key, str):
            graph = self.subgraph(0 if key is None else key.subgraph)
            wanted = graph.outputs if key is None else [pick(graph.tensors, index, "tensor") for index in key.outputs]
            return Signature(graph, [(t.name, t) for t in graph.inputs], [(t.name, t) for t in wanted])
        subgraph = self.subgraph(self.signatures[key].scalar(4, np.uint32))
        inputs, outputs = (
            [(port.text(0), pick(subgraph.tensors, port.scalar(1, np.uint32), "tensor")) for port in ports]
            for ports in map(self.signatures[key].tables, (0, 1))
        )
        return Signature(subgraph, inputs, outputs)

    def buffer(self, index: int) -> Array:
        return self.stored(pick(self._buffers, index, "buffer"), inline=0, offset=1) if index else self._bytes[:0]

    def weights(self, index: int) -> Array:
        raw = self.buffer(index)
        self.weight_bytes[index] = len(raw)
        return raw

    def stored(self, table: Table, *, inline: int, offset: int) -> Array:
        """Bytes that are either a vector in `table` or, as in files over 2 GB, an offset and a size after it."""
        start, size = table.scalar(offset, np.uint64), table.scalar(offset + 1, np.uint64)
        if start <= 1:
            return table.vector(inline, np.uint8)
        if start + size > len(self._bytes):
            raise ModelError(f"the file is cut short: it has {len(self._bytes)} bytes, and refers to {size} at {start}")
        return self._bytes[start : start + size]

    @property
    def metadata(self) -> dict[str, str]:
        """The entries that are text as they are, and the others by their size."""
        found = {"description": self._root.text(3), "signatures": ", ".join(self.signatures)}
        for entry in self._root.tables(6):
            raw = self.buffer(entry.scalar(1, np.uint32))
            text = copied(raw).rstrip(b"\0").decode(errors="replace")
            found[entry.text(0)] = text if text.isprintable() else f"{len(raw)} bytes"
        return {key: value for key, value in found.items() if value}


def _kind(code: Table) -> str:
    number = max(code.scalar(0, np.int8), code.scalar(3, np.int32))  # the older field ends at 127
    name = BUILTINS.get(number, f"BUILTIN_{number}")
    return code.text(1) if name == "CUSTOM" else name
