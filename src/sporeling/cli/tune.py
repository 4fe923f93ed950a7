"""`sporeling tune`"""

from __future__ import annotations

import json
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from sporeling.cli.options import (
    AsJson,
    Mean,
    ModelFile,
    Shapes,
    Std,
    Threads,
    image_scaling,
    share,
)
from sporeling.cli.samples import load_samples
from sporeling.cli.terminal import counted, duration, note, say, show_table, showing_progress, showing_stages
from sporeling.errors import InputError
from sporeling.session import Session
from sporeling.session.options import checked_threads

Samples = Annotated[
    list[Path],
    typer.Option("--inputs", help="Real inputs: .npz or .npy files, images, or a folder.", show_default=False),
]
MaxError = Annotated[
    str, typer.Option(help="As a share of each output's largest value: 0.01 or 1%.", metavar="E", show_default=False)
]


def tune(
    model: ModelFile,
    inputs: Samples,
    max_error: MaxError,
    more: Annotated[list[Path] | None, typer.Argument(help="More samples.", show_default=False)] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default the model's name with .plan.json, in this folder.")
    ] = None,
    shape: Shapes = None,
    mean: Mean = "0",
    std: Std = "1",
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Find the fastest mix of precisions that stays within an error, and write it as a plan for --precision."""
    from sporeling.accuracy.bench import Bench
    from sporeling.accuracy.layers import as_precision
    from sporeling.accuracy.tuner import Tuner
    from sporeling.session.plan_file import plan_text

    budget, scaling = share("--max-error", max_error), image_scaling(mean, std)
    output = output or Path(f"{Path(model).stem}.plan.json")
    _expect_writable(output, [Path(model), *inputs, *(more or ())])
    with showing_progress():
        session = Session(model, threads=threads)
        samples = load_samples(session.inputs, [*inputs, *(more or ())], shape or [], scaling)
        bench = Bench.of(session, samples)
    if len(samples) == 1:
        note("with one sample nothing is calibrated, and the error on other inputs is unknown: give 16 or more")
    with showing_stages() as report:
        tuned = Tuner(bench, budget, report).tune()
    measured = {
        "max_error": budget,
        "error": round(tuned.error, 6),
        "held_out_samples": tuned.held_out,
        "calibration_samples": tuned.calibrated_on,
        "threads": checked_threads(threads),
        "seconds_before": round(tuned.seconds_before, 8),
        "seconds_after": round(tuned.seconds_after, 8),
    }
    output.write_text(plan_text(as_precision(tuned.assignment, session._source.sha256()), measured), "utf-8")
    layers = Counter(setting.precision for setting in tuned.assignment.values())
    layers += Counter(fp32=tuned.layers - layers.total())
    if as_json:
        print(json.dumps({"model": model, "plan": str(output), "layers": layers, **measured}, indent=2))
        return
    say(f"{model}: {counted(tuned.layers, 'layer')}, {counted(checked_threads(threads), 'thread')}", "bold")
    say(f"calibrated on {counted(tuned.calibrated_on, 'sample')}; the error is that on {tuned.held_out} more")
    mix = ", ".join(f"{count} {word}" for word, count in layers.most_common())
    speed = f"{tuned.seconds_before / tuned.seconds_after:.2f}x"
    before = ("before", duration(tuned.seconds_before), "1.00x", "0", f"{tuned.layers} fp32")
    after = ("after", duration(tuned.seconds_after), speed, f"{tuned.error:.3g}", mix)
    show_table(["", ">time", ">speed", ">error", "layers"], [before, after])
    if not tuned.assignment:
        say("nothing is faster within this error" if tuned.layers else "it has no float32 layers to tune")
    say(f"wrote {output}; use it with --precision, or as Session's precision")


def _expect_writable(output: Path, sources: list[Path]) -> None:
    """Before the minutes of work."""
    if output.is_dir() or not output.absolute().parent.is_dir():
        raise InputError(f"{output}: the plan needs the name of a file in a folder that exists")
    if output.exists() and any(source.exists() and output.samefile(source) for source in sources):
        raise InputError(f"{output}: the plan would overwrite the model or a sample")
