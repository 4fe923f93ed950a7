"""The last resort for a node that cannot be translated until its inputs' ranks or values are known."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sporeling.errors import InputError, ModelError, RunError
from sporeling.graph import Expr, ListType, NotStatic, OptionalType, TensorType, Type, UnknownType, Value
from sporeling.graph.core import whole_symbols
from sporeling.graph.types import FLOAT32, symbols_of_type, unwrapped
from sporeling.ops.interpret import Nested, interpret
from sporeling.ops.recorder import Recorder


@dataclass(frozen=True, eq=False)
class Late(Nested):
    """Translates its node anew at each run, with the actual inputs as constants, and interprets the result."""

    source_kind: str
    origin: str
    reason: str
    translate: Callable[..., Sequence[Value]]
    make_builder: Callable[..., Recorder]
    input_types: tuple[Type, ...]
    types: tuple[Type, ...]

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @property
    def kind(self) -> str:
        return self.source_kind

    @property
    def binds(self) -> tuple[Expr, ...]:
        """The symbols among the results' dimensions that the inputs do not have."""
        given = frozenset[Expr]().union(*map(symbols_of_type, self.input_types))
        return tuple(dim for dim in whole_symbols(tuple(map(Value, self.types))) if dim not in given)

    def infer(self, *types: Type) -> tuple[Type, ...]:
        return self.types

    def run(self, symbols: Mapping[Expr, int], *values: Any) -> tuple[Any, ...]:
        builder = self.make_builder(cautious=True)
        builder.origin = self.origin
        inputs, arguments = [], []
        for content, declared in zip(values, self.input_types):
            if isinstance(content, np.ndarray) and not isinstance(declared, OptionalType):
                inputs.append(builder.constant(content))
            else:
                inputs.append(builder.input(_type_of(content, declared)))
                arguments.append(content)
        try:
            results = tuple(interpret(builder.finish(self.translate(builder, inputs)), arguments))
            for result, expected in zip(results, self.types):
                if isinstance(expected, TensorType) and not _fits(result, expected):
                    raise ModelError(f"a result is {_type_of(result, expected)}, expected {expected}")
            return results
        except (ModelError, InputError, NotStatic) as error:
            raise RunError(f"node {self.origin!r} ({self.kind}): {error}") from error


def _fits(content: Any, type_: TensorType) -> bool:
    if not isinstance(content, np.ndarray) or (content.dtype, content.ndim) != (type_.dtype, type_.rank):
        return False
    return all(isinstance(dim, Expr) or dim == size for dim, size in zip(type_.shape, content.shape))


def _type_of(content: Any, declared: Type) -> Type:
    if isinstance(declared, OptionalType) or content is None:
        item = unwrapped(declared)
        inner = item if content is None else _type_of(content, item)
        assert not isinstance(inner, OptionalType)
        return OptionalType(inner)
    if isinstance(content, np.ndarray):
        return TensorType(content.dtype, content.shape)
    if not isinstance(content, list) or not all(isinstance(item, np.ndarray) for item in content):
        return UnknownType()
    shapes = [item.shape for item in content]
    if len({len(shape) for shape in shapes}) != 1:
        return ListType(content[0].dtype if content else declared.dtype or FLOAT32)
    return ListType(content[0].dtype, tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes)))
