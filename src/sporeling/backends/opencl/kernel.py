"""Writes the source of one kernel. Only numbers and names of our own go into it, never a text from a model."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

from sporeling.backends.lowering.result import Result
from sporeling.backends.lowering.views import Buffer, View
from sporeling.backends.opencl.c_math import C_TYPES, CMath, Scalar
from sporeling.graph import Dim, Shape
from sporeling.graph.dims import ceil_div, product
from sporeling.graph.types import FLOAT16
from sporeling.ops.elementwise import Elementwise
from sporeling.ops.numpy_math import working_dtype


@dataclass(frozen=True)
class Launch:
    kernel: str
    arguments: tuple[Buffer | Dim, ...]
    groups: Dim  # none is launched if this turns out to be 0
    group_size: int


class Kernel:
    """Sizes and strides are arguments, so layers that differ only in them share a kernel, whatever the input."""

    def __init__(self, group_size: int) -> None:
        self.group_size = group_size
        self.groups: Dim = 0
        self.m = CMath(self.let)
        self._parameters: list[str] = []
        self._arguments: list[Buffer | Dim] = []
        self._lines: list[str] = []
        self._depth = 1
        self._serials = count()

    def argument(self, given: Buffer | Dim, c_type: str = "int") -> str:
        name = f"a{len(self._arguments)}"
        self._parameters.append(f"{c_type} {name}")
        self._arguments.append(given)
        return name

    def dim(self, dim: Dim) -> str:
        """0 and 1 go into the source, where they save work."""
        return str(dim) if dim in (0, 1) else self.argument(dim)

    def tensor(self, view: View, *, writes: bool = False) -> Tensor:
        return Tensor(self, view, writes)

    def name(self) -> str:
        return f"v{next(self._serials)}"

    def line(self, *lines: str) -> None:
        self._lines += ["  " * self._depth + line for line in lines]

    def let(self, expression: str, c_type: str = "int") -> str:
        name = self.name()
        self.line(f"{c_type} {name} = {expression};")
        return name

    def local(self, c_type: str, length: int) -> str:
        """An array that the work-group shares."""
        name = self.name()
        self._lines.insert(0, f"  __local {c_type} {name}[{length}] __attribute__((aligned(16)));")
        return name

    def barrier(self) -> None:
        self.line("barrier(CLK_LOCAL_MEM_FENCE);")

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header + " {")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    @contextmanager
    def loop(self, stop: str | int, start: str | int = 0, step: int = 1) -> Iterator[str]:
        index = self.name()
        with self.block(f"for (int {index} = {start}; {index} < {stop}; {index} += {step})"):
            yield index

    def unravel(self, flat: str, shape: Shape) -> list[str]:
        """The coordinates of a position that is not negative."""
        coordinates = ["0"] * len(shape)
        axes = [axis for axis, length in enumerate(shape) if length != 1]
        for axis in axes[:0:-1]:
            length = f"max({self.dim(shape[axis])}, 1)"
            coordinates[axis] = self.let(f"(uint)({flat}) % {length}")
            flat = self.let(f"(uint)({flat}) / {length}")
        if axes:
            coordinates[axes[0]] = flat
        return coordinates

    def items(self, shape: Shape) -> list[str]:
        """One work-item for each position, whose coordinates these are. Not for a kernel with barriers."""
        self.groups = ceil_div(product(shape), self.group_size)
        flat = self.let("get_global_id(0)")
        self.line(f"if ({flat} >= {self.argument(product(shape))}) return;")
        return self.unravel(flat, shape)

    def grid(self, shape: Shape) -> list[str]:
        """One work-group for each position."""
        self.groups = product(shape)
        return self.unravel(self.let("get_group_id(0)"), shape)

    def seat(self, across: int) -> tuple[str, str]:
        """The row and the column of this work-item, if the group has rows of this length."""
        return self.let(f"get_local_id(0) / {across}"), self.let(f"get_local_id(0) % {across}")

    def finish(self, label: str) -> tuple[Launch, str]:
        attribute = f"__attribute__((reqd_work_group_size({self.group_size}, 1, 1)))"
        rest = "\n".join([f"({', '.join(self._parameters)}) {{", *self._lines, "}"])
        name = f"{label}_{hashlib.sha256((attribute + rest).encode()).hexdigest()[:20]}"
        launch = Launch(name, tuple(self._arguments), self.groups, self.group_size)
        return launch, f"__kernel {attribute}\nvoid {name}{rest}\n"


class Tensor:
    """A view inside a kernel. Values come and go in its working type."""

    def __init__(self, k: Kernel, view: View, writes: bool) -> None:
        self._k, self.view, self.dtype = k, view, working_dtype(view.dtype)
        self._pointer = k.argument(view.buffer, f"__global {'' if writes else 'const '}{C_TYPES[view.dtype]} *")
        self._start = k.argument(view.offset)
        self._strides: dict[int, str] = {}

    def offset(self, coordinates: Sequence[str], first: int = 0) -> str:
        """Of coordinates along the axes from `first` on, which may count from the end."""
        terms = []
        for axis, coordinate in enumerate(coordinates, first % max(len(self.view.shape), 1)):
            if coordinate != "0" and self.view.shape[axis] != 1 and self.view.strides[axis] != 0:
                if axis not in self._strides:
                    self._strides[axis] = self._k.dim(self.view.strides[axis])
                terms.append(f"({coordinate}) * {self._strides[axis]}")
        return " + ".join(terms) or "0"

    def element(self, offset: str) -> str:
        """An expression, which reads nothing where a condition skips it."""
        place = f"{self._start} + {offset}"
        return f"vload_half({place}, {self._pointer})" if self.view.dtype == FLOAT16 else f"{self._pointer}[{place}]"

    def load(self, coordinates: Sequence[str]) -> Scalar:
        return self._k.m.new(self.element(self.offset(coordinates)), self.dtype)

    def store(self, offset: str, value: Scalar) -> None:
        place = f"{self._start} + {offset}"
        if self.view.dtype == FLOAT16:
            self._k.line(f"vstore_half_rte({value}, {place}, {self._pointer});")
        else:
            self._k.line(f"{self._pointer}[{place}] = {value};")


class Output:
    """A `Result` inside a kernel: the fused elementwise nodes, and the store."""

    def __init__(self, k: Kernel, result: Result) -> None:
        self._m, self._result = k.m, result
        self._destination = k.tensor(result.destination, writes=True)
        self._operands = {value: k.tensor(view) for value, view in result.operands.items()}

    def store(self, coordinates: Sequence[str], supplied: Scalar | None = None) -> None:
        result, m = self._result, self._m
        known = {value: tensor.load(coordinates) for value, tensor in self._operands.items()}
        if result.anchor is not None and supplied is not None:
            known[result.anchor] = m.cast(supplied, result.anchor.dtype)
        for node in result.nodes:
            assert isinstance(node.op, Elementwise)
            computed = node.op.compute(m, *(known[value] for value in node.inputs))
            known[node.output] = m.cast(computed, node.output.dtype)
        self._destination.store(self._destination.offset(coordinates), known[result.final])
