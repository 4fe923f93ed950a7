"""Measure the time from import to first answer and the peak memory, in new processes, beside the format's reference."""

from __future__ import annotations

import argparse
import compileall
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from benchmarks import results
from benchmarks.cases import Case, add_zoo_arguments, chosen_folders
from benchmarks.results import Row, add_json_argument
from benchmarks.runtimes import OURS, PEERS

UNSEEN_LENGTHS = (37, 53, 71, 90, 101, 115, 127)


def compile_bytecode() -> None:
    """As `pip install` does. An editable install has none where PYTHONDONTWRITEBYTECODE is set."""
    compileall.compile_dir(Path(find_spec(OURS).origin).parent, quiet=1)


def start(runtime: str, folder: Path, threads: int) -> Row:
    command = [sys.executable, "-m", "benchmarks.first_answer", runtime, str(folder), str(threads)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def new_length_cost(case: Case, threads: int) -> float:
    """The first run at a length over the median of its repeats; the median over several lengths."""
    import sporeling

    session = sporeling.Session(case.model, threads=threads)
    session.run(case.feeds)

    def timed(length: int) -> float:
        feeds = {name: array[:, :length] for name, array in case.feeds.items()}
        begin = time.perf_counter()
        session.run(feeds)
        return time.perf_counter() - begin

    return median(timed(length) / median(timed(length) for _ in range(5)) for length in UNSEEN_LENGTHS)


def measure(folder: Path, threads: int, repeats: int) -> Row:
    case = Case.load(folder)
    peer = PEERS[case.model.suffix][0]
    with tempfile.TemporaryDirectory() as os.environ["SPORELING_CACHE"]:
        start(peer, folder, threads)  # brings the file into the page cache
        row = {"model": case.name, "runtime": peer, "cold": start(OURS, folder, threads)}
        pairs = [(start(OURS, folder, threads), start(peer, folder, threads)) for _ in range(repeats)]
        for side, starts in zip(("warm", "peer"), zip(*pairs)):
            row[side] = {key: median(each[key] for each in starts) for key in starts[0]}
        if case.name == "minilm":
            row["new_length"] = new_length_cost(case, threads)
    return row


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.startup", description=__doc__)
    add_zoo_arguments(parser)
    parser.add_argument("--threads", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--repeats", type=int, default=3, help="warm starts of each model; default: %(default)s")
    add_json_argument(parser)
    arguments = parser.parse_intermixed_args()
    compile_bytecode()
    rows = []
    for folder in chosen_folders(parser, arguments):
        rows.append(measure(folder, arguments.threads, arguments.repeats))
        print(json.dumps(rows[-1]), file=sys.stderr)
    print(results.startup_table(rows))
    results.save(arguments.json, "startup", rows, dict.fromkeys([OURS, *(row["runtime"] for row in rows)]))


if __name__ == "__main__":
    main()
