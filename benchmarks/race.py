"""Race Sporeling against its peers: each in its own process, in short interleaved turns, with outputs checked."""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import results
from benchmarks.cases import Case, add_zoo_arguments, chosen_folders
from benchmarks.contestant import Contestant, Failed, lineup
from benchmarks.results import Row, add_json_argument
from benchmarks.runtimes import OURS, PEERS, RUNTIMES

ROUNDS = 7
TOLERANCES = {"fp32": 0.0, "fp16": 0.01}  # and 0.05 for the others


def relative_error(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The largest difference, over the largest magnitude of its output. Infinite for a NaN, a wrong shape or type."""
    if [(x.shape, x.dtype) for x in outputs] != [(x.shape, x.dtype) for x in expected]:
        return np.inf
    pairs = ((got.astype(np.float64), wanted.astype(np.float64)) for got, wanted in zip(outputs, expected))
    errors = [np.abs(got - wanted).max(initial=0) / (np.abs(wanted).max(initial=0) or 1) for got, wanted in pairs]
    return float(np.nan_to_num(np.max(errors), nan=np.inf, posinf=np.inf))


def race(case: Case, threads: int, contestants: Sequence[Contestant], seconds: float) -> Row:
    """The first contestant is the reference. One that fails, or whose outputs differ from it, is not timed."""
    outputs, devices, failures = {}, {}, {}
    for contestant in contestants:
        contestant.send("load", case, threads)
    for contestant in contestants:
        try:
            outputs[contestant.runtime], devices[contestant.runtime] = contestant.receive()
        except Failed as failure:
            failures[contestant.runtime] = str(failure)

    expected = outputs.get(contestants[0].runtime)
    errors = {name: relative_error(given, expected) for name, given in outputs.items()} if expected else {}
    allowed = {name: max(case.tolerance, case.our_tolerance if name.startswith(OURS) else 0) for name in errors}
    failures |= {name: f"outputs differ by {error:.1e}" for name, error in errors.items() if error > allowed[name]}

    turns: dict[str, list[float]] = {name: [] for name in errors if name not in failures}
    for round_ in range(ROUNDS):
        for contestant in contestants[:: -1 if round_ % 2 else 1]:
            if contestant.runtime in turns:
                try:
                    turns[contestant.runtime].append(contestant.ask("turn", seconds / ROUNDS))
                except Failed as failure:
                    failures[contestant.runtime] = str(failure)
                    del turns[contestant.runtime]
    return {
        "model": case.name,
        "threads": threads,
        "seconds": {name: statistics.median(times) for name, times in turns.items()},
        "errors": errors,
        "devices": next((counts for name, counts in devices.items() if name.startswith(OURS)), {}),
        "failures": failures,
    }


def add_race_arguments(parser: argparse.ArgumentParser, threads: str) -> None:
    def counts(text: str) -> list[int]:
        return [int(word) for word in text.split(",")]

    def peers(text: str) -> list[str]:
        if not set(text.split(",")) <= RUNTIMES.keys():
            raise ValueError(text)
        return text.split(",")

    parser.add_argument("--threads", type=counts, default=threads, help="default: %(default)s")
    about = "some of onnxruntime,openvino,litert; the reference of a model's format always runs"
    parser.add_argument("--peers", type=peers, default=list(RUNTIMES), help=about)
    parser.add_argument("--seconds", type=float, default=1.4, help="for each runtime and model; default: %(default)s")
    add_json_argument(parser)


def race_all(cases: Iterable[Case], arguments: argparse.Namespace) -> int:
    """Print the table. The exit status is 1 if Sporeling has no time for some model."""
    rows = []
    with lineup() as contestant:
        for case in cases:
            reference, *others = PEERS[case.model.suffix]
            runtimes = [reference, OURS, *(name for name in others if name in arguments.peers)]
            for threads in arguments.threads:
                rows.append(row := race(case, threads, [contestant(name) for name in runtimes], arguments.seconds))
                times = [f"{name} {time * 1e3:.4g} ms" for name, time in row["seconds"].items()]
                print(f"{case.name} on {threads}:", "; ".join(times + results.race_remarks(row)), file=sys.stderr)
    print(results.race_table(rows))
    results.save(arguments.json, "race", rows, dict.fromkeys(name for row in rows for name in row["seconds"]))
    return 0 if all(OURS in row["seconds"] for row in rows) else 1


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.race", description=__doc__)
    add_zoo_arguments(parser)
    add_race_arguments(parser, threads="1,2")
    parser.add_argument("--batch", type=int, default=1, help="repeat the inputs along their first axis")
    parser.add_argument("--precision", default="fp32", help="Sporeling's: fp16, bf16, int8 or a plan file")
    parser.add_argument("--max-error", type=float, help="at that precision; default: 0.01 for fp16, or else 0.05")
    arguments = parser.parse_intermixed_args()
    allowed = TOLERANCES.get(arguments.precision, 0.05) if arguments.max_error is None else arguments.max_error
    loaded = map(Case.load, chosen_folders(parser, arguments))
    cases = (replace(case, precision=arguments.precision, our_tolerance=allowed) for case in loaded)
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.batch > 1:
            cases = (case.batched(arguments.batch, Path(scratch)) for case in cases)
        return race_all(cases, arguments)


if __name__ == "__main__":
    sys.exit(main())
