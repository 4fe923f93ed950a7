"""The file's own names for tensors and nodes, for callers who want to see what lies between inputs and outputs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from sporeling.errors import InputError
from sporeling.formats.model import ReadOptions
from sporeling.graph import Label, Value
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.labels import label


class Names:
    """Is made with the outermost builder, and found again from those nested in it."""

    def __init__(self, b: GraphBuilder, options: ReadOptions) -> None:
        self._root, self._asked, self._labels = b, options.outputs, options.labels
        self._tensors: dict[str, Value] = {}
        self._nodes: dict[str, list[str]] = {}
        self._nested: set[str] = set()
        if self._asked or self._labels:
            b.shared[Names] = self

    @staticmethod
    def note(b: GraphBuilder, node: str, tensors: Iterable[tuple[str, Any]]) -> None:
        """The results of `node`; without one, inputs or weights."""
        if (names := b.shared.get(Names)) is not None:
            names._add(b, node, {name: value for name, value in tensors if name and isinstance(value, Value)})

    def _add(self, b: GraphBuilder, node: str, tensors: dict[str, Value]) -> None:
        for name, value in tensors.items() if self._labels else ():
            label(value, [Label(name)])
        if b is self._root:
            self._tensors |= tensors
            self._nodes |= {node: list(tensors)} if node and tensors else {}
        else:
            self._nested.update(tensors, [node])

    def outputs(self, own: Mapping[str, Value]) -> dict[str, Value]:
        """Those that were asked for, or else the model's `own`."""
        for name, value in own.items() if self._labels else ():
            label(value, [Label(name)])
        tensors, chosen = self._tensors | dict(own), {}
        for name in self._asked or own:
            if name in tensors:
                chosen[name] = tensors[name]
            elif name in self._nodes:
                results = self._nodes[name]
                chosen |= {name if len(results) == 1 else result: self._tensors[result] for result in results}
            elif name in self._nested:
                raise InputError(f"{name!r} lies inside a loop or a branch, so only the callback `after` can see it")
            else:
                known = [*tensors, *self._nodes]
                near = get_close_matches(name, known) or list(own)
                raise InputError(f"the model has no tensor or node {name!r}; it has {', '.join(map(repr, near))}")
        return chosen
