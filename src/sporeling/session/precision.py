"""What a user may give as a session's precision: a word, a word for each name or pattern, or a plan file."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from typing import Any

from sporeling.errors import InputError
from sporeling.runtime.records import Record

WORDS = ("fp32", "fp16", "bf16", "int8")


class Setting(Record):
    precision: str
    weight_bits: int = 8
    input_range: tuple[float, float] | None = None


class Precision(Record):
    """Its `repr` is part of the cache's key."""

    default: str = "fp32"
    nodes: tuple[tuple[str, Setting], ...] = ()  # by name or pattern
    model_hash: str = ""  # of the one model that a plan is for
    hints: tuple[tuple[str, str], ...] = ()  # from a configuration file: they yield to `nodes`, and may name no node


def checked_precision(precision: Any) -> Precision:
    if isinstance(precision, Precision):
        return precision
    if isinstance(precision, str) and precision in WORDS:
        return Precision(precision)
    if isinstance(precision, Mapping):
        return _by_node(precision)
    if isinstance(precision, os.PathLike) or (isinstance(precision, str) and names_a_file(precision)):
        from sporeling.session.plan_file import read_plan

        return read_plan(os.fsdecode(precision))
    raise InputError(
        f"precision must be one of {list(WORDS)}, a dict from node names to those, or the path of a plan file, "
        f"got {precision!r}"
    )


def names_a_file(text: str) -> bool:
    return text.lower().endswith(".json") or os.path.isfile(text)


def meant_by(name: str, names: Collection[str]) -> str | None:
    """A name as people type it: if none of `names` is equal, the only one that differs just in letter case."""
    if name in names:
        return name
    alike = [other for other in names if other.casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else None


def _by_node(words: Mapping[Any, Any]) -> Precision:
    for name, word in words.items():
        if not isinstance(name, str):
            raise InputError(f"the keys of precision must be node names or patterns, got {name!r}")
        if not isinstance(word, str) or word not in WORDS:
            raise InputError(f"the precision of {name!r} must be one of {list(WORDS)}, got {word!r}")
    nodes = tuple((name, Setting(word)) for name, word in words.items() if name != "*")
    return Precision(words.get("*", "fp32"), nodes)
