"""The tool's data: inputs, which are raw or random, and the text file of expected outputs."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sporeling.errors import InputError
from sporeling.runtime.signature import Port
from sporeling.session.config_file import read_lines, unquoted, warn
from sporeling.session.precision import meant_by

Array = np.ndarray[Any, Any]
Lines = Iterator[tuple[str, str]]  # each with its place

_RANDOM_INTEGERS = {"int8": (-127, 127), "uint8": (0, 254)}


class Expected(NamedTuple):
    values: Array  # float32 or text, in the file's shape
    place: str


def load_inputs(ports: Sequence[Port], files: str) -> list[Array]:
    for port in ports:
        if port.dtype is None or port.is_list:
            raise InputError(f"input {port.name!r} is {port.describe()}, which only `sporeling run` can give")
        if port.shape is None or any(isinstance(size, str) for size in port.shape):
            sizes = ",".join(str(size) if isinstance(size, int) else "1" for size in port.shape or (1,))
            raise InputError(
                f"input {port.name!r} is {port.describe()}: give its sizes, as in --inputShape={port.name}:{sizes}"
            )
    if not files:
        random = np.random.default_rng(0)
        return [_random(port.dtype, port.shape, random) for port in ports]
    paths = [path.strip() for path in files.split(",") if path.strip()]
    if not all(map(os.path.exists, paths)):  # white space parts the names too, unless it is in them
        paths = files.replace(",", " ").split()
    if len(paths) != len(ports):
        raise InputError(f"--inDataFile has {len(paths)} files, and the model takes {[port.name for port in ports]}")
    return list(map(_from_file, paths, ports))


def _from_file(path: str, port: Any) -> Array:
    if port.dtype.hasobject:
        texts = np.array(["\n".join(read_lines(path))], object)
        if math.prod(port.shape) != 1:
            raise InputError(f"{path}: a file holds one string, and input {port.name!r} is {port.describe()}")
        return texts.reshape(port.shape)
    size = math.prod(port.shape) * port.dtype.itemsize
    with open(path, "rb") as file:
        data = file.read(size + 1)
    if len(data) != size:
        found = max(os.path.getsize(path), len(data))
        raise InputError(f"{path}: input {port.name!r} is {port.describe()}, {size} bytes, but the file has {found}")
    return np.frombuffer(data, port.dtype).reshape(port.shape)


def _random(dtype: Any, shape: Any, random: np.random.Generator) -> Array:
    try:
        if dtype.hasobject:
            return np.full(shape, "text", object)
        if "int" in dtype.name or dtype.kind == "b":
            least, most = _RANDOM_INTEGERS.get(dtype.name, (0, 1))
            return np.asarray(random.integers(least, most + 1, shape, np.int16), dtype)
        return np.asarray(random.uniform(0.1, 1, shape), dtype)
    except ValueError as error:
        raise InputError(f"cannot make an input of shape {list(shape)}: {error}") from None


def read_expected(path: str, outputs: Sequence[Port], aliases: Sequence[str]) -> dict[str, Expected]:
    """For each output a line `name rank d0 d1 ...`, and then its values, on any number of lines."""
    ports = dict(zip(aliases, outputs)) | {port.name: port for port in outputs}
    lines = ((f"{path}, line {number}", line) for number, line in enumerate(read_lines(path), 1))
    expected: dict[str, Expected] = {}
    for place, line in lines:
        if _is_blank(line) and not any(line.startswith(f"{name} ") for name in ports):
            continue
        name, shape = _heading(line.strip(), ports, place)
        is_text = (dtype := ports[name].dtype) is not None and dtype.hasobject
        values = (_texts if is_text else _numbers)(lines, math.prod(shape))
        if len(values) != math.prod(shape):
            raise InputError(f"{place}: {name!r} has the shape {list(shape)}, and {len(values)} values follow")
        if name in expected:
            warn(f"{place}: {name!r} has no effect: it was given before ({expected[name].place}), and that counts")
        expected.setdefault(name, Expected(values.reshape(shape), place))
    if missing := [port.name for port in outputs if port.name not in expected]:
        raise InputError(f"{path}: the file lacks the model's output {missing[0]!r}")
    return expected


def _is_blank(line: str) -> bool:
    return line.lstrip()[:1] in ("", "#")


def _heading(line: str, ports: Mapping[str, Port], place: str) -> tuple[str, tuple[int, ...]]:
    """A name may hold spaces, so each gap is tried as its end."""
    for gap in re.finditer(r"\s+", line[: max(map(len, ports)) + 3]):
        if (name := meant_by(unquoted(line[: gap.start()]), ports)) is not None:
            words = line[gap.end() :].split()
            sizes = [int(word) for word in words if re.fullmatch("[0-9]{1,15}", word)]
            if len(sizes) == len(words) and sizes[:1] == [len(sizes) - 1] and all(sizes[1:]) and len(sizes) <= 64:
                return ports[name].name, tuple(sizes[1:])
    raise InputError(
        f"{place}: expected an output's name, its rank and as many sizes above 0, got {line[:80]!r}; "
        f"the outputs are {list(dict.fromkeys(port.name for port in ports.values()))}"
    )


def _texts(lines: Lines, count: int) -> Array:
    return np.array([line for _, (_, line) in zip(range(count), lines)], object)


def _numbers(lines: Lines, count: int) -> Array:
    numbers: list[float] = []
    for place, line in lines:
        # A comma before a space can only part two numbers. Any other may be a decimal one.
        for word in () if _is_blank(line) else line.replace("\u2212", "-").split():
            try:
                numbers.append(float(word.rstrip(",;").replace("_", " ")))
            except ValueError:
                raise InputError(
                    f"{place}: value {len(numbers) + 1} of {count} is {word[:40]!r}; "
                    "expected numbers with a decimal point, and spaces between them"
                ) from None
        if len(numbers) >= count:
            break
    with np.errstate(over="ignore"):
        return np.array(numbers, np.float32)
