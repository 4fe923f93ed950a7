"""Run `sporeling tune` on models of the zoo, with samples made from the zoo's photos and text."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import results
from benchmarks.cases import Case, Feeds, add_zoo_arguments, chosen_folders
from benchmarks.results import Row, add_json_argument
from benchmarks.runtimes import OURS
from benchmarks.zoo import inputs

_TEXTS = 16


def samples(folder: Path) -> Iterator[Feeds]:
    """Crops of the photos for a model of ImageNet, and for one of text its tokens, from other starts."""
    feeds = dict(np.load(folder / "inputs.npz"))
    if "text" not in json.loads((folder / "meta.json").read_text())["tags"]:
        ((name, image),) = feeds.items()
        yield from ({name: inputs.imagenet(photo, image.shape[:1:-1])} for photo in inputs.calibration_photos())
        return
    ids = feeds["input_ids"]
    for shift in np.linspace(0, ids.shape[1], _TEXTS, endpoint=False).astype(int):
        yield feeds | {"input_ids": np.hstack([ids[:, :1], np.roll(ids[:, 1:-1], shift, 1), ids[:, -1:]])}


def tune(folder: Path, max_error: str, threads: int, scratch: Path) -> Row:
    scratch.mkdir()
    for index, feeds in enumerate(samples(folder)):
        np.savez(scratch / f"{index:02}.npz", **feeds)
    options = ["--inputs", scratch, "--max-error", max_error, "--threads", str(threads), "--output", f"{scratch}.json"]
    began = time.perf_counter()
    printed = subprocess.check_output(
        [sys.executable, "-m", "sporeling", "tune", Case.load(folder).model, *options, "--json"]
    )
    report = json.loads(printed) | {"model": folder.name, "tuning_seconds": time.perf_counter() - began}
    return {key: value for key, value in report.items() if key != "plan"}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.tuning", description=__doc__)
    add_zoo_arguments(parser)
    parser.set_defaults(models=["minilm", "resnet50"])
    parser.add_argument("--max-error", default="0.05", help="one or more, with commas; default: %(default)s")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the samples and the plans in this empty folder")
    add_json_argument(parser)
    arguments = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = [
            tune(folder, error, arguments.threads, Path(arguments.keep or scratch, f"{folder.name}-{error}"))
            for folder in chosen_folders(parser, arguments)
            for error in arguments.max_error.split(",")
        ]
    print(results.tuning_table(rows))
    results.save(arguments.json, "tuning", rows, [OURS])


if __name__ == "__main__":
    main()
