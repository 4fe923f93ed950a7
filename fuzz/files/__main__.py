"""python -m fuzz.files --seeds 0:1000"""

from __future__ import annotations

import gc
import json
import os
from collections import Counter, defaultdict

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENBLAS_NUM_THREADS="1")  # before NumPy and the peers are imported

from fuzz.arguments import keep, named_cases, parser_for
from fuzz.files.search import PARSERS, generate, kind_of, trial
from fuzz.supervisor import Fault, Supervisor

_REPORT_EVERY = 1000  # files


def main() -> int:
    parser = parser_for("files", "Give damaged files to the parsers.", range(1000))
    parser.add_argument("--only", nargs="+", choices=PARSERS, default=PARSERS, help="skip the other parsers' seeds")
    parser.add_argument("--native", action="store_true", help="compile every model that can be read")
    options = parser.parse_args()
    seeds = (seed for seed in options.seeds if kind_of(seed) in options.only)
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    gc.set_threshold(20_000)  # the seeds are millions of objects
    with Supervisor(trial) as supervisor:
        for done, (name, case) in enumerate(named_cases(options.cases, seeds, generate), 1):
            outcome = supervisor(case := case._replace(native=case.native or options.native))
            counts[case.kind].update(["files", *(["FAULTS"] if isinstance(outcome, Fault) else outcome)])
            if isinstance(outcome, Fault):
                print(f"{name} ({case.kind}, {case.mutant.name}) FAILS, {outcome.kind}: {outcome.detail}", flush=True)
                keep(options.keep, name, case)
            if done % _REPORT_EVERY == 0:
                _report(f"up to {name}", counts)
    _report("in all", counts)
    return int(any(count["FAULTS"] for count in counts.values()))


def _report(heading: str, counts: dict[str, Counter[str]]) -> None:
    rows = (f"  {kind}: {json.dumps(dict(count.most_common()))}" for kind, count in counts.items())
    print(f"{heading}: {sum(count['files'] for count in counts.values())} files", *rows, sep="\n", flush=True)


if __name__ == "__main__":
    raise SystemExit(main())
