"""Checks of arguments. MindSpore Lite raises only Python's own errors, and programs catch those."""

from __future__ import annotations

from typing import Any

from sporeling.errors import Error


def of_type(name: str, value: Any, *kinds: type) -> Any:
    if not isinstance(value, kinds):
        raise TypeError(f"{name} must be {' or '.join(kind.__name__ for kind in kinds)}, got {type(value).__name__}")
    return value


def list_of(name: str, items: Any, *kinds: type, containers: tuple[type, ...] = (list, tuple)) -> list[Any]:
    for index, item in enumerate(of_type(name, items, *containers)):
        if not isinstance(item, kinds):
            of_type(f"{name}[{index}]", item, *kinds)
    return list(items)


def count(name: str, value: Any) -> int:
    if of_type(name, value, int) < 0:
        raise ValueError(f"{name} must not be negative, got {value}")
    return int(value)


def sections(name: str, value: Any) -> dict[str, dict[str, str]]:
    for section, entries in of_type(name, value, dict).items():
        of_type(f"each section's name in {name}", section, str)
        for key, text in of_type(f"{name}[{section!r}]", entries, dict).items():
            of_type(f"each key of {name}[{section!r}]", key, str)
            of_type(f"{name}[{section!r}][{key!r}]", text, str)
    return {section: dict(entries) for section, entries in value.items()}


class Failing:
    """Turns Sporeling's errors into a `RuntimeError`."""

    def __init__(self, action: str) -> None:
        self._action = action

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: Any, error: BaseException | None, _traceback: Any) -> None:
        if isinstance(error, Error):
            raise RuntimeError(f"{self._action} failed! {error}") from error
