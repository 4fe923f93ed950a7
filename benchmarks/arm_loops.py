"""The inner loops of the products that models generate for Arm: their stack accesses, and llvm-mca's estimate.

A loop's share is the rate of its float32 multiply-adds over that of a loop of nothing else, with all data in the L1
cache. LLVM schedules "cortex-a76" with the tables of the Cortex-A57. From LLVM 17 on it has tables for "neoverse-n1",
which is the A76's core.
"""

from __future__ import annotations

import argparse
import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from benchmarks.assembly import Loop, loops_of, product_functions
from benchmarks.cases import Case, add_zoo_arguments, chosen_folders
from benchmarks.results import markdown
from sporeling.backends.cpu.target import Target, target_for
from sporeling.formats import ReadOptions, Source, read_model
from sporeling.graph import Graph
from sporeling.passes import optimize
from sporeling.passes.precision import Choice
from sporeling.session.wishes import wishes_for

_MODELS = ("cortex-a76", "neoverse-n1")
_PEAK = Loop("peak", tuple(f"fmla v{n}.4s, v30.4s, v31.s[0]" for n in range(24)))
_TURNS = 200


def graph_of(path: Path, target: Target, precision: str) -> Graph:
    model = read_model(Source(path.read_bytes(), path), ReadOptions())
    return optimize(model.graph, wishes_for(target, lambda _: Choice(precision), {}))


def fma_shares(program: str, model: str, loops: Sequence[Loop]) -> list[float]:
    def region(loop: Loop) -> str:
        lines = (re.sub(r"\.L\w+", "start", line) for line in loop.instructions)
        return "\n".join(["# LLVM-MCA-BEGIN", *lines, "# LLVM-MCA-END"])

    command = [program, "-mtriple=aarch64", f"-mcpu={model}", f"-iterations={_TURNS}", "-all-views=0", "-summary-view"]
    text = "\n".join(["start:", *map(region, [_PEAK, *loops]), ""])
    report = subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout
    cycles = map(int, re.findall(r"Total Cycles: +(\d+)", report))
    peak, *rates = (len(loop.multiplies) / count for loop, count in zip([_PEAK, *loops], cycles, strict=True))
    return [rate / peak for rate in rates]


def work_of(loop: Loop) -> str:
    if not loop.sums_products:
        return "epilogues and transforms"
    if any(re.search(r"\.[48]h|[su]cvtf|dot|mmla|\.s(8|16) ", line) for line in loop.instructions):
        return "narrower numbers"
    return "float32, bound by loads" if loop.is_bound_by_loads else "float32"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.arm_loops", description=__doc__)
    add_zoo_arguments(parser)
    parser.add_argument("--target", default="aarch64-linux-gnu")
    parser.add_argument("--cpu", default="cortex-a76")
    parser.add_argument("--precision", default="fp32", choices=["fp32", "fp16", "bf16", "int8"])
    parser.add_argument("--mca", metavar="PROGRAM", default="llvm-mca")
    parser.add_argument("--show", action="store_true", help="print the loops that touch the stack or are under 90%%")
    arguments = parser.parse_args()
    target = target_for(arguments.target, arguments.cpu)
    if target.is_x86 or target.object_format == "mach-o":
        parser.error("the target must be Arm, and not Apple's, whose assembly has another syntax")
    models = _MODELS if target.architecture == "aarch64" else ()
    if models and not shutil.which(arguments.mca):
        parser.error(f"{arguments.mca} is not installed")

    seen: set[str] = set()
    kinds: dict[tuple[str, str], dict[tuple[str, ...], Loop]] = defaultdict(dict)
    for folder in chosen_folders(parser, arguments):
        module, names = product_functions(graph_of(Case.load(folder).model, target, arguments.precision), target)
        for loop in loops_of(module, [name for name in names if name not in seen]):
            if loop.multiplies:
                kinds[loop.kind, work_of(loop)][loop.instructions] = loop
        seen.update(names)

    rows = []
    for (kind, work), distinct in sorted(kinds.items()):
        loops = list(distinct.values())
        shares = [fma_shares(arguments.mca, model, loops) for model in models if work.startswith("float32")]
        cells = [f"{min(each):.0%} / {median(each):.0%} / {sum(s < 0.9 for s in each)}" for each in shares]
        spilling = sum(bool(loop.stack_accesses) for loop in loops)
        rows.append([kind, work, str(len(loops)), str(spilling), *cells])
        rows[-1] += [""] * (len(models) - len(cells))
        for loop, *own in zip(loops, *shares):
            if arguments.show and (loop.stack_accesses or min(own, default=1) < 0.9):
                print(loop.function, *(f"{share:.0%}" for share in own), "\n   ", "\n    ".join(loop.instructions))
    if models:
        about = subprocess.run([arguments.mca, "--version"], capture_output=True, text=True, check=True).stdout
        print("llvm-mca of", *re.findall(r"LLVM version \S+", about), end="\n\n")
    rated = [f"{model}: least / median / loops under 90%" for model in models]
    print(markdown(["kernel", "work", "loops", "with stack accesses", *rated], rows))


if __name__ == "__main__":
    main()
