"""What every operator provides."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from sporeling.graph.checks import Check
from sporeling.graph.dims import Dim, Expr, substitute, symbols_of
from sporeling.graph.types import TensorType, Type

if TYPE_CHECKING:
    from sporeling.graph.core import Graph


@dataclass(frozen=True)
class Op:
    """An operator with its attributes, as a frozen dataclass. Attributes may hold symbolic dimensions.

    `infer`, `requires` and `flops` take the types of the inputs, `reference` takes their values. An operator with
    several results (or none) gives a tuple from `infer` and `reference`.
    """

    pure: ClassVar[bool] = True  # equal inputs give equal results, so it may be folded and shared
    moves_data: ClassVar[bool] = False  # only rearranges elements, so `reference` works on arrays of dimensions too

    if TYPE_CHECKING:  # each operator names its own inputs

        def infer(self, *types: Any, **_: Any) -> Any: ...
        def reference(self, *values: Any, **_: Any) -> Any: ...

    def requires(self, *types: Any, **_: Any) -> Iterable[Check]:
        """Conditions on the inputs' dimensions."""
        return ()

    def flops(self, *types: Any, **_: Any) -> Dim:
        """Arithmetic operations in one run; a multiply-add counts as two."""
        return 0 if self.moves_data or not types or not isinstance(types[0], TensorType) else types[0].size

    def parts_read(self, *types: Any, **_: Any) -> tuple[TensorType, ...]:
        """As much of each input as one run reads."""
        return types

    @property
    def folds(self) -> bool:
        """False where `reference` may take far longer than `flops` says, which a load must not wait for."""
        return True

    @property
    def kind(self) -> str:
        return type(self).__name__

    @property
    def binds(self) -> tuple[Expr, ...]:
        """Symbols that get their values when this operator runs: each is a whole dimension of one of its results."""
        return ()

    @property
    def graphs(self) -> tuple[Graph, ...]:
        """The branches or the body that this operator runs."""
        return ()

    def with_graphs(self, graphs: tuple[Graph, ...]) -> Self:
        return self

    def prepared(self, *types: Type) -> Self:
        """The operator to record for inputs of these types, where its attributes follow from them."""
        return self

    def result_types(self, *types: Type) -> tuple[Type, ...]:
        result = self.infer(*types)
        return result if isinstance(result, tuple) else (result,)

    @property
    def symbols(self) -> frozenset[Expr]:
        """The symbols that the attributes read, graphs included."""
        return symbols_of(_dims_in(self)).union(*(graph.free_symbols for graph in self.graphs)) - set(self.binds)

    def resolve(self, values: Mapping[Expr, int]) -> Self:
        """The same operator with numbers in place of the symbols that it reads."""
        known = {symbol: values[symbol] for symbol in self.symbols if symbol in values}
        return map_dims(self, lambda dim: substitute(dim, known)) if known else self


def _is_record(item: object) -> bool:
    return is_dataclass(item) and type(item).__dataclass_params__.frozen  # type: ignore[union-attr]


def _dims_in(item: Any) -> Iterator[Expr]:
    if isinstance(item, Expr):
        yield item
    elif isinstance(item, tuple):
        for part in item:
            yield from _dims_in(part)
    elif _is_record(item):
        for field in fields(item):
            yield from _dims_in(getattr(item, field.name))


def map_dims(item: Any, change: Callable[[Expr], Dim]) -> Any:
    if isinstance(item, Expr):
        return change(item)
    if isinstance(item, tuple):
        return tuple(map_dims(part, change) for part in item)
    if _is_record(item):
        return replace(item, **{field.name: map_dims(getattr(item, field.name), change) for field in fields(item)})
    return item
