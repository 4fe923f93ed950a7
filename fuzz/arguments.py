"""What both searches take on the command line: seeds or kept cases, and a folder for the cases that fail."""

from __future__ import annotations

import argparse
import pickle
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any


def parser_for(search: str, description: str, seeds: range) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m fuzz.{search}", description=description)
    parser.add_argument("cases", nargs="*", type=Path, help="files that --keep wrote, to run in place of seeds")
    parser.add_argument("--seeds", type=seed_range, default=seeds, metavar="FIRST:END")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="write each failing case there, as a pickle")
    return parser


def seed_range(text: str) -> range:
    """For `argparse`: `A:B` leaves B out, and `A` is one seed."""
    first, colon, end = text.partition(":")
    try:
        return range(int(first), int(end) if colon else int(first) + 1)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a seed or FIRST:END, got {text!r}") from None


def named_cases(kept: list[Path], seeds: Iterable[int], generate: Callable[[int], Any]) -> Iterator[tuple[str, Any]]:
    """Those that were kept, if any are given, or else those of the seeds."""
    if kept:
        return ((path.stem, pickle.loads(path.read_bytes())) for path in kept)
    return ((f"seed-{seed}", generate(seed)) for seed in seeds)


def keep(folder: Path | None, name: str, case: Any) -> None:
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(case))
