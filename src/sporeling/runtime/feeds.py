"""Turns what a caller gives into what a program takes, or says exactly what is wrong with it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sporeling.errors import InputError
from sporeling.runtime.borrowing import borrowed
from sporeling.runtime.resident import Resident
from sporeling.runtime.signature import Port, check_names, describe_dtype, describe_tensor

_Array = np.ndarray[Any, Any]


def to_arguments(ports: Sequence[Port], feeds: Any) -> list[Any]:
    """The inputs in order, converted. The shapes of tensors are left to `Port.check_shape`."""
    return [_convert(port, given) for port, given in zip(ports, _in_order(ports, feeds))]


def to_run(ports: Sequence[Port], feeds: Any) -> tuple[list[Any], tuple[tuple[int, ...] | None, ...], bool]:
    """The arguments, the `shape_of` each, and whether any is `Resident`."""
    arguments = to_arguments(ports, feeds)
    return arguments, tuple(map(shape_of, ports, arguments)), any(isinstance(x, Resident) for x in arguments)


def shape_of(port: Port, argument: Any) -> tuple[int, ...] | None:
    """What a plan may depend on: a tensor's shape, or a -1 for each axis of a list's items if the file omits them."""
    if isinstance(argument, np.ndarray | Resident):
        return argument.shape
    ranks = {item.ndim for item in argument or ()} if port.is_list and port.shape is None else set()
    return (-1,) * ranks.pop() if len(ranks) == 1 else None


def _in_order(ports: Sequence[Port], feeds: Any) -> Sequence[Any]:
    names = [port.name for port in ports]
    if isinstance(feeds, list | tuple):
        if len(feeds) != len(ports):
            raise InputError(f"expected a list with one item for each of the inputs {names}, got {len(feeds)} items")
        return feeds
    if not isinstance(feeds, Mapping):
        raise InputError(f"expected a dict or a list of the inputs {names}, got {type(feeds).__name__}")
    check_names(ports, feeds)
    if missing := [port for port in ports if port.name not in feeds and not port.is_optional]:
        raise InputError("missing input " + ", ".join(f"{port.name!r} ({port.describe()})" for port in missing))
    return [feeds.get(name) for name in names]


def _convert(port: Port, given: Any) -> Any:
    if given is None and (port.is_optional or port.dtype is None):
        return None
    if isinstance(given, Resident):
        if port.is_list or port.dtype is None or given.dtype != port.dtype:
            raise port.mismatch(describe_tensor(given.dtype, given.shape))
        given.check_use(is_output=False)
        return given
    if port.dtype is None:
        is_array = isinstance(given, np.ndarray | np.generic)
        return _tensor(port, given.dtype.newbyteorder("="), given) if is_array else given
    if not port.is_list:
        return _tensor(port, port.dtype, given)
    if not isinstance(given, list | tuple):
        raise port.mismatch(type(given).__name__)
    items = [_tensor(port, port.dtype, item) for item in given]
    for index, item in enumerate(items):
        port.check_shape(item.shape, f" as item {index}")
    return items


def _tensor(port: Port, dtype: np.dtype[Any], given: Any) -> _Array:
    """An array must have the right type already. Plain numbers have no type to respect, and only need to fit."""
    try:
        array = np.asarray(given, object) if dtype.hasobject else borrowed(given)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise port.mismatch(f"a {type(given).__name__} that makes no array: {error}") from None
    if dtype.hasobject:
        for item in array.flat:
            if not isinstance(item, str | bytes):
                raise port.mismatch(f"an element of type {type(item).__name__}")
    elif array.dtype != dtype and array.dtype.newbyteorder("=") != dtype:
        if isinstance(given, list | tuple | int | float | complex | np.generic):
            array = _fit(port, dtype, array, given)
        elif array.dtype.hasobject and array.ndim == 0:
            raise port.mismatch(type(given).__name__)
        else:
            raise port.mismatch(describe_tensor(array.dtype, array.shape))
    array = np.asarray(array, dtype, "C")
    return array if array.flags.aligned else array.copy()


def _fit(port: Port, dtype: np.dtype[Any], numbers: _Array, given: Any) -> _Array:
    """Fractions round to the nearest value of a floating type; nothing else may change."""
    if numbers.dtype.kind not in ("biufc" if dtype.kind == "c" else "biuf"):
        raise port.mismatch("elements that are not numbers of its range and kind")
    with np.errstate(all="ignore"):
        if "float" in dtype.name or dtype.kind == "c":
            fitted = numbers.astype(dtype)
            changed = np.isfinite(numbers) & ~np.isfinite(fitted)
        else:
            rounded, numbers = numbers, np.asarray(given, object)  # NumPy makes floats of some lists of large integers
            try:
                fitted = numbers.astype(dtype)
            except (OverflowError, ValueError, TypeError):
                fitted = rounded.astype(dtype)  # only to find the value that does not fit
            changed = np.asarray(fitted.astype(object) != numbers)
    if changed.any():
        raise port.mismatch(f"the value {numbers[changed][0]}, which {describe_dtype(dtype)} cannot hold")
    return fitted
