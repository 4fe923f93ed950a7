"""An ONNX graph in the making. ONNX's own shape inference judges each node, once for each run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import count
from random import Random
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from fuzz.models.shapes import RUNS, Dim, Misfit, Shape, in_run, joined, most, need

MICROSOFT = "com.microsoft"
_HIGHEST_RANK = 7
_LARGEST_TELLING_CONSTANT = 16  # elements; shape inference reads no larger one


def code(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _operator(name: str, swapped: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def apply(x: Tensor, other: Any) -> Tensor:
        is_swapped = swapped != (name in ("Add", "Mul") and x.sketch.chance(0.3))
        return x.sketch.node(name, *((other, x) if is_swapped else (x, other)))

    return apply


@dataclass(eq=False)
class Tensor:
    sketch: Sketch = field(repr=False)
    name: str
    dtype: np.dtype
    shape: Shape
    data: np.ndarray | None = None

    __add__, __sub__, __mul__, __truediv__, __matmul__ = map(_operator, ("Add", "Sub", "Mul", "Div", "MatMul"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_operator(name, True) for name in ("Add", "Sub", "Mul", "Div"))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype.name

    def with_dim(self, axis: int, dim: Dim) -> Shape:
        return tuple(dim if i == axis % self.rank else old for i, old in enumerate(self.shape))


class Sketch:
    """`sketch.Relu(x)` adds a node. A number takes the type of the tensor beside it, and a list is int64."""

    def __init__(self, random: Random, opset: int, largest: int) -> None:
        self.random, self.opset, self.largest = random, opset, largest
        self.nodes: list[onnx.NodeProto] = []
        self.visible: list[Tensor] = []
        self.stored: list[onnx.TensorProto] = []
        self._names = (f"v{number}" for number in count())

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        if not operator[0].isupper():
            raise AttributeError(operator)
        return partial(self.node, operator)

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def pick(self, *choices: Any) -> Any:
        return self.random.choice(choices)

    def name(self) -> str:
        return next(self._names)

    def tensor(self, dtype: Any, shape: Sequence[Dim], name: str = "") -> Tensor:
        """Makes a value known that an input or a node gives."""
        need(len(shape) <= _HIGHEST_RANK and most(*shape) <= self.largest)
        self.visible.append(Tensor(self, name or self.name(), np.dtype(dtype), tuple(shape)))
        return self.visible[-1]

    def constant(self, data: Any, dtype: Any = None) -> Tensor:
        array = np.asarray(data).astype(dtype) if dtype is not None else np.asarray(data)
        self.stored.append(numpy_helper.from_array(array, self.name()))
        return Tensor(self, self.stored[-1].name, array.dtype, array.shape, array)

    def node(self, operator: str, *inputs: Any, outputs: int = 1, shape: Any = None, **attributes: Any) -> Any:
        """`shape` is for a first result whose shape ONNX cannot infer."""
        operands = self._operands(inputs)
        proto = self.untyped(operator, operands, outputs, **attributes)
        given = [x for x in operands if x is not None]
        is_free = any(isinstance(dim, tuple) for x in given for dim in x.shape)
        runs = [self._infer(proto, given, run) for run in range(RUNS if is_free and shape is None else 1)]
        results = []
        for name in proto.output:
            types = [run[name].tensor_type for run in runs]
            need(shape is not None or types[0].HasField("shape"))
            dims = shape if shape is not None else [self._dim(each) for each in zip(*(t.shape.dim for t in types))]
            results.append(self.tensor(helper.tensor_dtype_to_np_dtype(types[0].elem_type), dims, name))
        return results if outputs > 1 else results[0]

    def untyped(self, operator: str, inputs: Sequence[Any], outputs: int = 1, **attributes: Any) -> onnx.NodeProto:
        """A node that the caller vouches for. An input may be the name of a sequence."""
        names = [x if isinstance(x, str) else x.name if x else "" for x in self._operands(inputs)]
        results = [self.name() for _ in range(outputs)]
        self.nodes.append(helper.make_node(operator, names, results, results[0], **attributes))
        return self.nodes[-1]

    def vouched(self, operator: str, *inputs: Any, dtype: Any, shape: Sequence[Dim], **attributes: Any) -> Tensor:
        return self.tensor(dtype, shape, self.untyped(operator, inputs, **attributes).output[0])

    def microsoft(self, operator: str, x: Tensor, *others: Any, shape: Any = None, **attributes: Any) -> Tensor:
        """An operator of ONNX Runtime's. Its result has the type of `x`, and by default its shape."""
        return self.vouched(operator, x, *others, dtype=x.dtype, shape=shape or x.shape, domain=MICROSOFT, **attributes)

    @contextmanager
    def nested(self) -> Iterator[list[onnx.NodeProto]]:
        """Gives the nodes that are added meanwhile, which see the values around them."""
        outer = self.nodes, self.visible
        self.nodes, self.visible = [], list(self.visible)
        try:
            yield self.nodes
        finally:
            self.nodes, self.visible = outer

    def _operands(self, inputs: Sequence[Any]) -> list[Any]:
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        dtype = next((x.dtype for x in tensors if x.dtype != bool), np.float32)

        def operand(x: Any) -> Any:
            if x is None or isinstance(x, Tensor | str):
                return x
            is_typed = isinstance(x, np.ndarray | np.generic)
            return self.constant(x, None if is_typed else np.int64 if isinstance(x, list) else dtype)

        return list(map(operand, inputs))

    def _infer(self, proto: onnx.NodeProto, given: list[Tensor], run: int) -> dict[str, onnx.TypeProto]:
        types = {x.name: _type(x.dtype, tuple(in_run(dim, run) for dim in x.shape)) for x in given}
        telling = (x for x in given if x.data is not None and x.data.size <= _LARGEST_TELLING_CONSTANT)
        data = {x.name: numpy_helper.from_array(x.data) for x in telling}
        try:
            return shape_inference.infer_node_outputs(_schema(proto.op_type, self.opset), proto, types, data)
        except (onnx.defs.SchemaError, onnx.checker.ValidationError, shape_inference.InferenceError) as error:
            raise Misfit from error

    def _dim(self, each: Sequence[Any]) -> Dim:
        if all(dim.HasField("dim_value") for dim in each):
            need(all(dim.dim_value >= 0 for dim in each))
            return joined(dim.dim_value for dim in each)
        return each[0].dim_param if len({dim.dim_param for dim in each}) == 1 and each[0].dim_param else self.name()


_schema = cache(onnx.defs.get_schema)


def _type(dtype: np.dtype, shape: tuple[int | str, ...]) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(code(dtype), shape)
