"""The constant tensors of a file by name, and the arrays that a user has put in their places."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress

from sporeling.errors import ModelError, UnsupportedError
from sporeling.graph import Array
from sporeling.limits import allowance


class StoredWeights:
    """A reader declares them in the file's order before it translates, so that every reading gives the same names."""

    def __init__(self, updates: Mapping[str, Array] | None = None) -> None:
        self._updates = updates or {}
        self._names: dict[Hashable, str] = {}
        self._decoders: dict[str, Callable[[], Array]] = {}
        self._repeats: dict[str, int] = {}
        self.decoded: dict[str, Array] = {}  # from the file, so far

    def declare(self, key: Hashable, name: str, decode: Callable[[], Array]) -> None:
        """`key` is the reader's own handle. The second tensor of one name is known as `name#2`."""
        unique = name = str(name)
        while unique in self._decoders:
            self._repeats[name] = self._repeats.get(name, 1) + 1
            unique = f"{name}#{self._repeats[name]}"
        self._names[key], self._decoders[unique] = unique, decode

    def __contains__(self, key: Hashable) -> bool:
        return key in self._names

    def __getitem__(self, key: Hashable) -> Array:
        return self._named(self._names[key])

    def update_of(self, key: Hashable) -> Array | None:
        return self._updates.get(self._names[key])

    def by_name(self) -> dict[str, Array]:
        """But for damaged ones, which a model that was read does not use."""
        arrays = {}
        for name in self._decoders:
            with suppress(ModelError, UnsupportedError):
                arrays[name] = self._named(name)
        return arrays

    def _named(self, name: str) -> Array:
        if name in self._updates:
            return self._updates[name]
        if name not in self.decoded:
            self.decoded[name] = self._decoders[name]()
            allowance().arrays.spend(self.decoded[name].nbytes)  # many tensors may name the same bytes
        return self.decoded[name]
