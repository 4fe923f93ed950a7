"""Pieces that shape rules share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from sporeling.errors import ModelError
from sporeling.graph import Check, Dim, Shape, TensorType
from sporeling.graph.dims import complexity
from sporeling.graph.types import STRING, describe_shape, is_float


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Only a literal 1 stretches. Other dimensions are taken to be equal: `GraphBuilder.align` sees to that."""
    rank = max(map(len, shapes))
    result: list[Dim] = []
    for dims in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes)):
        if len({dim for dim in dims if isinstance(dim, int)} - {1}) > 1:
            raise ModelError(f"shapes {' and '.join(map(describe_shape, shapes))} do not broadcast")
        result.append(min((dim for dim in dims if dim != 1), key=complexity, default=1))
    return tuple(result)


def expect_same_dtype(*types: TensorType) -> None:
    if len({type_.dtype for type_ in types}) > 1:
        raise ModelError(f"inputs must have one element type, got {', '.join(str(t.dtype) for t in types)}")


def expect_rank(type_: TensorType, rank: int, subject: str) -> None:
    if type_.rank != rank:
        raise ModelError(f"{subject} must have rank {rank}, got {type_}")


def numbers(dims: Sequence[Dim]) -> tuple[int, ...]:
    """Dimensions that are known to be plain integers, as those of a resolved operator are."""
    return tuple(int(dim) for dim in dims)  # type: ignore[arg-type]


def expect_float(x: TensorType) -> None:
    if not is_float(x.dtype):
        raise ModelError(f"expected floating-point numbers, got {x.dtype}")


def expect_text(*types: TensorType) -> None:
    for type_ in types:
        if type_.dtype != STRING:
            raise ModelError(f"expected strings, got {type_.dtype}")


def sizes_not_negative(shape: Shape) -> Iterator[Check]:
    return (Check(dim, ">=", 0, f"dimension {axis} of the result") for axis, dim in enumerate(shape))


def inverse_perm(perm: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))
