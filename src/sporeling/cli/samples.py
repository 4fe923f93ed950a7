"""Many sets of inputs, from files and folders."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sporeling.cli.feeds import gather_feeds, load_arrays
from sporeling.cli.images import Scaling
from sporeling.cli.sizes import Sizes
from sporeling.errors import InputError
from sporeling.runtime.signature import Port

Feeds = dict[str, Any]


def load_samples(ports: Sequence[Port], paths: Sequence[Path], shapes: list[str], scaling: Scaling) -> dict[str, Feeds]:
    """By a label for each. A file holds one sample, or several along the first axis of its arrays."""
    files = [file for path in paths for file in _files(path)]
    samples: dict[str, Feeds] = {}
    for file in files:
        if file.suffix.lower() in (".npy", ".npz"):
            feeds = _by_name(ports, file)
        elif not ports:
            raise InputError(f"{file}: the model has no inputs")
        else:
            feeds, invented = gather_feeds(ports, [f"{ports[0].name}={file}"], Sizes(ports, shapes), scaling)
            if invented:
                raise InputError(f"{file}: the model has several inputs, so a sample must be an .npz file with all")
        parts = _unstacked(ports, feeds, is_alone=len(files) == 1)
        samples |= {f"{file}[{index}]" if len(parts) > 1 else str(file): part for index, part in enumerate(parts)}
    if not samples:
        raise InputError(f"there are no samples in {', '.join(map(str, paths))}")
    return samples


def _files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for file in sorted(path.iterdir()):
        if file.is_file() and not file.name.startswith(".") and file.name.lower() not in ("thumbs.db", "desktop.ini"):
            yield file


def _by_name(ports: Sequence[Port], file: Path) -> Feeds:
    arrays, names = load_arrays(file), [port.name for port in ports]
    is_unnamed = all(key.startswith("arr_") for key in arrays) or len(arrays) == len(names) == 1 or "" in arrays
    if is_unnamed and len(arrays) <= len(names) and not arrays.keys() & names:
        arrays = dict(zip(names, arrays.values()))
    if missing := [port.name for port in ports if port.name not in arrays and not port.is_optional]:
        raise InputError(f"{file}: it has no array for input {missing[0]!r}; it holds {list(arrays)}")
    return {name: arrays[name] for name in names if name in arrays}  # labels and the like are left


def _unstacked(ports: Sequence[Port], feeds: Feeds, *, is_alone: bool) -> list[Feeds]:
    given = [(port, feeds[port.name]) for port in ports if port.name in feeds]
    shaped = [(port.shape, array) for port, array in given if port.shape is not None and not port.is_list]
    lengths = {len(array) if array.ndim else -1 for _, array in given} if len(shaped) == len(given) else set()
    if len(lengths) == 1 and (count := lengths.pop()) >= 0:
        if all(array.ndim == len(shape) + 1 for shape, array in shaped):
            return [{name: array[index, ...] for name, array in feeds.items()} for index in range(count)]
        firsts = [shape[0] for shape, array in shaped if array.ndim == len(shape)]
        if len(firsts) == len(shaped) and all(first == 1 or (is_alone and isinstance(first, str)) for first in firsts):
            return [{name: array[index : index + 1] for name, array in feeds.items()} for index in range(count)]
    return [feeds | {port.name: list(array) for port, array in given if port.is_list and not isinstance(array, list)}]
