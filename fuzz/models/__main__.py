"""python -m fuzz.models --seeds 0:1000"""

from __future__ import annotations

import argparse
import os
from collections import Counter
from functools import partial

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENBLAS_NUM_THREADS="1")  # before NumPy and the peer are imported

from fuzz.arguments import keep, named_cases, parser_for
from fuzz.models.case import Case, generate
from fuzz.models.shrink import describe, shrink
from fuzz.models.trial import INVALID, trial
from fuzz.supervisor import Fault, Supervisor

_REPORT_EVERY = 100  # models


def main() -> int:
    parser = parser_for("models", "Compare machine code with NumPy.", range(200))
    parser.add_argument("--whole", action="store_true", help="do not shrink failing cases")
    parser.add_argument("--peer", action="store_true", help="also compare with ONNX Runtime; its faults show too")
    parser.add_argument("--passes", action="store_true", help="run the optimised graph on NumPy, which is quicker")
    options = parser.parse_args()
    counts: Counter[str] = Counter()
    with Supervisor(partial(trial, with_peer=options.peer)) as supervisor:
        for name, case in named_cases(options.cases, options.seeds, generate):
            case = case._replace(device="reference") if options.passes else case
            fault = supervisor(case)
            counts[fault.kind if fault else "right"] += 1
            if fault and fault.kind == INVALID:
                print(f"{name} is not a valid model: {fault.detail}", flush=True)
            elif fault:
                _report(name, case, fault, supervisor, options)
            if counts.total() % _REPORT_EVERY == 0:
                print(f"up to {name}: {dict(counts)}", flush=True)
    print(f"{counts.total()} models: {dict(counts)}")
    return int(bool(counts.keys() - {"right", INVALID}))


def _report(name: str, case: Case, fault: Fault, supervisor: Supervisor, options: argparse.Namespace) -> None:
    print(f"{name} FAILS, {fault.kind}: {fault.detail}", flush=True)
    if not options.whole and fault.kind != "hang":
        case = shrink(case, lambda smaller: (found := supervisor(smaller)) and found.kind == fault.kind)
        print(f"{describe(case)}\n{(supervisor(case) or fault).detail.splitlines()[-1]}\n", flush=True)
    keep(options.keep, name, case)


if __name__ == "__main__":
    raise SystemExit(main())
