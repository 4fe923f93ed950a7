"""`sporeling check`"""

from __future__ import annotations

import json
import math
from typing import Annotated

import typer

from sporeling.cli.options import AsJson, Devices, InputFiles, ModelFile, Pins, Precisions, Shapes, Threads, share
from sporeling.cli.start import start
from sporeling.cli.terminal import counted, say, show_table, showing_stages

Tolerance = Annotated[
    str | None,
    typer.Option(help="As a share of a tensor's largest value. By default 0.001, or more for a plan in fewer bits."),
]

_TOLERANCES = {"fp32": 0.001, "fp16": 0.01, "bf16": 0.05, "int8": 0.05, "int4": 0.05}


def check(
    model: ModelFile,
    inputs: InputFiles = None,
    shape: Shapes = None,
    tolerance: Tolerance = None,
    threads: Threads = None,
    precision: Precisions = None,
    device: Devices = None,
    pin: Pins = None,
    as_json: AsJson = False,
) -> None:
    """Run a model's plan beside NumPy, and name the first node where they part. The exit status is 1 if they do."""
    from sporeling.accuracy.bench import Bench
    from sporeling.accuracy.parting import Comparison

    given = None if tolerance is None else share("--tolerance", tolerance)
    session, feeds, *_ = start(model, inputs, shape, threads, device, pins=pin, precision=precision)
    steps = session.plan.steps
    usual = max((_TOLERANCES.get(step.precision, 0) for step in steps), default=0)
    limit = max(usual, _TOLERANCES["fp32"]) if given is None else given
    with showing_stages() as report:
        comparison = Comparison(Bench.of(session, {model: feeds}), session._planner.workshop.precision, report)
        parting = comparison.first_parting(limit)
    agrees = max(comparison.errors.values(), default=0) <= limit
    if as_json:
        errors = {name: error if math.isfinite(error) else None for name, error in comparison.errors.items()}
        node = parting and parting.nodes[0].name
        print(json.dumps({"tolerance": limit, "agrees": agrees, "errors": errors, "node": node}, indent=2))
        raise typer.Exit(int(not agrees))
    say(f"{model}: {counted(len(steps), 'step')} beside NumPy, within {limit:g} of each tensor's largest value", "bold")
    show_table(["output", ">error"], [(name, f"{error:.3g}") for name, error in comparison.errors.items()])
    if parting is None:
        say("they agree" if agrees else "they part")
        raise typer.Exit(int(not agrees))
    name, kinds = parting.nodes[0].name, ", ".join(dict.fromkeys(node.op.kind for node in parting.nodes))
    say(f"they part at node {name!r} ({kinds}): the error goes from {parting.error_before:.3g} to {parting.error:.3g}")
    if not all(node.op.pure for node in parting.nodes):
        say("it draws random numbers, so that is to be expected")
    for step in [step for step in steps if step.name == name][-1:]:
        say(f"its step is {' '.join(step.ops)}, on {step.device} in {step.precision}")
    raise typer.Exit(1)
