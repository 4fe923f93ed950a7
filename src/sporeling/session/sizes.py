"""What `resize` makes of a model's inputs."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from sporeling.errors import InputError
from sporeling.runtime.signature import Port, check_names

Asked = dict[str, tuple[int, ...]]  # by input; -1 is a free size

_LARGEST = 1 << 47


def checked_shapes(ports: Sequence[Port], shapes: Any) -> Asked:
    by_name = {port.name: port for port in ports}
    if isinstance(shapes, list | tuple) and len(shapes) == len(ports):
        shapes = {name: shape for name, shape in zip(by_name, shapes) if shape is not None}
    if not isinstance(shapes, Mapping):
        raise InputError(f"expected a dict or a list of shapes for the inputs {list(by_name)}, got {shapes!r}")
    check_names(ports, shapes)
    return {name: _checked_shape(by_name[name], shape) for name, shape in shapes.items()}


def _checked_shape(port: Port, shape: Any) -> tuple[int, ...]:
    if port.dtype is None:
        raise InputError(f"cannot resize input {port.name!r}: it is not a tensor")
    try:
        if isinstance(shape, str | bytes | Mapping | set) or any(isinstance(size, bool) for size in shape):
            raise TypeError
        sizes = tuple(-1 if size is None or isinstance(size, str) else operator.index(size) for size in shape)
    except TypeError:
        sizes = (-2,)
    if not all(-1 <= size <= _LARGEST for size in sizes):
        raise InputError(
            f"cannot resize input {port.name!r}: expected whole sizes, or -1 for a free one, got {shape!r}"
        )
    return sizes


def shown(port: Port, asked: Asked) -> Port:
    if (sizes := asked.get(port.name)) is None:
        return port
    names = port.shape if port.shape is not None and len(port.shape) == len(sizes) else (0,) * len(sizes)
    free = (name if isinstance(name, str) else f"{port.name}_{axis}" for axis, name in enumerate(names))
    return port._replace(shape=tuple(name if size < 0 else size for size, name in zip(sizes, free)))


def accepted(port: Port, asked: Asked) -> Port:
    """What the file leaves free stays free."""
    if port.shape is None:
        return port
    resized = shown(port, asked)
    if resized.shape is None or len(resized.shape) != len(port.shape):
        return resized
    return port._replace(
        shape=tuple(old if isinstance(old, str) else new for old, new in zip(port.shape, resized.shape))
    )


def as_sizes(port: Port) -> tuple[int, ...]:
    return tuple(-1 if isinstance(size, str) else size for size in port.shape or ())


def loosened(sizes: tuple[int, ...], earlier: tuple[int, ...] | None) -> tuple[int, ...]:
    """One new size gets code of its own. An axis that changes again gets code for all sizes."""
    if earlier is None or len(earlier) != len(sizes):
        return sizes
    return tuple(size if size == old else -1 for size, old in zip(sizes, earlier))
