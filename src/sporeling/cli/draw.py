"""`sporeling draw`"""

from __future__ import annotations

import sys
from enum import StrEnum
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sporeling.cli.options import (
    Devices,
    InputFiles,
    ModelFile,
    Pins,
    Precisions,
    Shapes,
    Threads,
    device_options,
    precision_option,
    refuse_the_model,
)
from sporeling.cli.start import start
from sporeling.cli.terminal import note, showing_progress
from sporeling.cli.timing import median_timings, turns
from sporeling.errors import InputError
from sporeling.runtime.program import Step
from sporeling.session import Session
from sporeling.session.variant import observer

if TYPE_CHECKING:
    from sporeling.schedule import Schedule

_SECONDS, _MOST_RUNS = 1, 200


class Format(StrEnum):
    DOT = "dot"
    SVG = "svg"
    HTML = "html"


_SUFFIXES = {".dot": Format.DOT, ".gv": Format.DOT, ".svg": Format.SVG, ".html": Format.HTML, ".htm": Format.HTML}


def draw(
    model: ModelFile,
    inputs: InputFiles = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .dot, .svg or .html file. By default, standard output.")
    ] = None,
    format_: Annotated[Format | None, typer.Option("--format", help="By default the file's suffix, or dot.")] = None,
    times: Annotated[bool, typer.Option("--times", help="Run the model, and show each step's time.")] = False,
    shape: Shapes = None,
    threads: Threads = None,
    precision: Precisions = None,
    device: Devices = None,
    pin: Pins = None,
) -> None:
    """Draw a model's plan: subgraphs by device and precision, shapes, fusions, and the reason for each fallback."""
    from sporeling.cli.drawing import dot, layout, page, svg

    format_ = format_ or (_SUFFIXES.get(output.suffix.lower()) if output else Format.DOT)
    if format_ is None:
        raise InputError(f"{output}: the name must end in .dot, .svg or .html, unless --format is given")
    refuse_the_model(output, model)
    schedules: dict[tuple[Step, ...], Schedule] = {}
    token = observer.set(schedules.__setitem__)
    try:
        if times or inputs or shape:
            session, feeds, *_ = start(model, inputs, shape, threads, device, pins=pin, precision=precision)
        else:
            with showing_progress():
                session = Session(
                    model, threads=threads, precision=precision_option(precision), **device_options(device, pin)
                )
        steps = session.plan.steps
    finally:
        observer.reset(token)
    names = ([port.name for port in side] for side in (session.inputs, session.outputs))
    timings = median_timings(session, feeds, islice(turns(_SECONDS, None), _MOST_RUNS))[0] if times else None
    drawing = layout.lay_out(Path(model).name, schedules[steps], steps, timings, *names)
    text = {Format.DOT: dot.to_dot, Format.SVG: svg.to_svg, Format.HTML: page.to_html}[format_](drawing)
    if output is None:
        sys.stdout.buffer.write(text.encode())
    else:
        output.write_bytes(text.encode())
        note(f"wrote {output}")
