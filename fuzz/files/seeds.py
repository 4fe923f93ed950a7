"""The sound models that mutants are made from: the recorded cases, and those that the readers' tests build."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import sporeling

TESTS = Path(__file__).parents[2] / "tests"

_LARGEST = 48 << 10  # bytes; a larger file is mostly weights
_BUILDERS = {
    "ms": ["ms.test_control", "ms.test_primitives", "ms.test_weights"],
    "mindir": [],
    "tflite": [f"formats.tflite.test_{part}" for part in ("file", "landmarks", "operators", "state", "weights")],
    "onnx": [f"onnx.test_{part}" for part in ("classical", "edges", "microsoft", "reader", "standard")],
}


class Seed(NamedTuple):
    name: str
    content: bytes
    feeds: list[Any]  # in the order of the inputs; may be empty
    folder: Path | None = None  # of its external weights


@cache
def seeds(kind: str) -> list[Seed]:
    found = _specified() if kind == "onnx-spec" else itertools.chain(_recorded(kind), *map(_built, _BUILDERS[kind]))
    return list({seed.content: seed for seed in found if len(seed.content) <= _LARGEST}.values())


def _recorded(suffix: str) -> Iterator[Seed]:
    from tests.ms.test_cases import recorded

    for path in sorted(TESTS.glob(f"ms/*/*/model.{suffix}")):
        home = path.parent if "external" in path.parent.name else None
        yield Seed(path.parent.name, path.read_bytes(), recorded(path.parent)[0], home)


def _specified() -> Iterator[Seed]:
    """ONNX's own cases, and programs with control flow."""
    from tests.control.onnx_programs import random_model
    from tests.onnx.test_node_cases import cases, plain

    for case in sorted(cases(), key=lambda case: case.name):
        yield Seed(case.name, case.model.SerializeToString(), plain(case.data_sets[0][0]))
    for number in range(100):
        content, feeds = random_model(number)
        yield Seed(f"program {number}", content, list(feeds[0].values()))


class _Caught(BaseException):
    """Ends a test at its first run."""


def _built(module: str) -> list[Seed]:
    """Calls each test of the module with a stand-in for `Session`, which keeps what it is given."""
    found: list[Seed] = []

    class Catcher:
        def __init__(self, model: Any, **_: Any) -> None:
            if not isinstance(model, bytes):
                raise _Caught
            found.append(Seed(name, model, []))

        def run(self, feeds: Any, **_: Any) -> None:
            found[-1].feeds.extend(feeds.values() if isinstance(feeds, dict) else feeds)
            raise _Caught

        def __getattr__(self, _: str) -> None:
            raise _Caught

    for name, test in vars(import_module(f"tests.{module}")).items():
        for arguments in _arguments(test) if name.startswith("test_") else ():
            with mock.patch.object(sporeling, "Session", Catcher), suppress(BaseException):
                test(**arguments)
    return found


def _arguments(test: Callable[..., None]) -> Iterator[dict[str, Any]]:
    """None for a test that needs a fixture, or draws its own examples."""
    tables = []
    for mark in getattr(test, "pytestmark", ()):
        if mark.name == "parametrize":
            names, rows = mark.args
            names = names.replace(",", " ").split() if isinstance(names, str) else names
            rows = (row.values if hasattr(row, "marks") else row if len(names) > 1 else [row] for row in rows)
            tables.append([dict(zip(names, row)) for row in rows])
    for parts in () if hasattr(test, "hypothesis") else itertools.product(*tables):
        arguments = {name: value for part in parts for name, value in part.items()}
        if arguments.keys() == inspect.signature(test).parameters.keys():
            yield arguments
