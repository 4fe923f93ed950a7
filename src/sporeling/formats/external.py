"""Weights that lie in files beside the model. They are mapped, not copied."""

from __future__ import annotations

import mmap
from collections.abc import Callable
from pathlib import Path

from sporeling.errors import ModelError
from sporeling.formats.model import Source
from sporeling.limits import allowance


class ExternalFiles:
    def __init__(self, source: Source) -> None:
        self._model, self._fetch = source.path, source.fetch
        self._mapped: dict[Path, memoryview] = {}

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(self._mapped)

    def read(self, location: str, offset: int, length: int | None) -> memoryview:
        """Without a length, up to the end of the file."""
        try:
            return part_of(self._map(location), location, offset, length)
        except (OSError, RuntimeError, ValueError) as error:  # the second is for a loop of links
            raise ModelError(f"its data file {location!r} cannot be read: {error}") from error

    def _map(self, location: str) -> memoryview:
        if self._model is None:
            raise ModelError(f"its data is in the file {location!r}; open the model by its path, not as bytes")
        path = external_path(self._model, location, self._fetch)
        if path not in self._mapped:
            with path.open("rb") as file:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
            self._mapped[path] = memoryview(mapped)
            allowance().add_file(len(mapped))
        return self._mapped[path]


def part_of(data: memoryview, location: str, offset: int, length: int | None) -> memoryview:
    length = len(data) - offset if length is None else length
    if min(offset, length) < 0 or offset + length > len(data):
        raise ModelError(f"bytes {offset} to {offset + length} lie outside {location!r}, which has {len(data)}")
    return data[offset : offset + length]


def external_path(model: Path, location: str, fetch: Callable[[str], object] | None = None) -> Path:
    """The file must lie in the model's folder. Links may also lead to the folder that the model's own link leads to,
    and in a Hugging Face cache to its stores of content."""
    path = model.absolute().parent / location
    folders = (model.absolute().parent.resolve(), model.resolve().parent, *_hub_stores(model))
    named_inside = not Path(location).is_absolute() and ".." not in Path(location).parts
    if fetch and named_inside and not path.exists():
        fetch(location)
    if not named_inside or not any(path.resolve().is_relative_to(folder) for folder in folders):
        raise ModelError(f"its data file {location!r} lies outside the model's folder")
    if not path.is_file():
        raise ModelError(f"its data file {str(path)!r} is missing")
    return path


def _hub_stores(model: Path) -> list[Path]:
    """A file of CACHE/models--OWNER--NAME/snapshots is a link into the repository's `blobs`, or on into the cache's."""
    folders = model.absolute().parent.resolve().parents
    repositories = [folder.parent for folder in folders if folder.name == "snapshots" and "--" in folder.parent.name]
    return [owner / "blobs" for repository in repositories for owner in (repository, repository.parent)]
