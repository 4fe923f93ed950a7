"""The arguments that commands share, and the start that those which run a model have in common."""

from __future__ import annotations

import re
import shlex
import time
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from sporeling.cli.feeds import gather_feeds
from sporeling.cli.images import Scaling
from sporeling.cli.sizes import Sizes
from sporeling.cli.terminal import note, showing_progress, some
from sporeling.errors import InputError, RunError
from sporeling.session import Session
from sporeling.session.precision import checked_precision, names_a_file
from sporeling.session.source import ModelSource
from sporeling.session.variant import as_declared

if TYPE_CHECKING:
    from sporeling.graph import Graph

ModelFile = Annotated[str, typer.Argument(help="An ONNX, TFLite, MindIR or .ms file, or hf://OWNER/REPOSITORY/FILE.")]
InputFiles = Annotated[
    list[str] | None,
    typer.Argument(help="FILE or NAME=FILE: .npy, .npz, an image or raw bytes. Other inputs are random."),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", help="INPUT=1,3,224,224 for a whole shape, or DIMENSION=128. May be repeated."),
]
Threads = Annotated[int | None, typer.Option("--threads", "-t", help="By default, the cores that may be used.")]
Cores = Annotated[str | None, typer.Option(help="Bind the threads to cores such as 0,2-3, or to big or middle ones.")]
Devices = Annotated[
    list[str] | None,
    typer.Option(
        "--device", help="A name from `sporeling devices`, or 'NAME OPTION=VALUE ...'. Repeat it by priority."
    ),
]
Pins = Annotated[list[str] | None, typer.Option("--pin", help="NODE=DEVICE, where NODE may hold *. May be repeated.")]
Precisions = Annotated[
    list[str] | None,
    typer.Option("--precision", help="fp32, fp16, bf16, int8 or a plan file; and NODE=PRECISION, as often as needed."),
]
Mean = Annotated[str, typer.Option(help="Subtracted from an image's pixels, which go from 0 to 1.")]
Std = Annotated[str, typer.Option(help="Divides them after that. Both take one number or R,G,B.")]
Timeout = Annotated[float | None, typer.Option(help="Stop a run that takes more seconds than this.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class Started(NamedTuple):
    session: Session
    feeds: dict[str, Any]
    outputs: dict[str, Any]
    load_seconds: float
    first_run_seconds: float


def start(
    model: str,
    inputs: list[str] | None,
    shapes: list[str] | None,
    threads: int | None,
    devices: list[str] | None,
    timeout: float | None = None,
    scaling: Scaling | None = None,
    pins: list[str] | None = None,
    precision: list[str] | None = None,
    cores: str | None = None,
) -> Started:
    """Load the model and its inputs, and run it once."""
    options = {"precision": precision_option(precision), "cores": _cores(cores), **device_options(devices, pins)}
    began = time.perf_counter()
    with showing_progress():
        session = Session(model, threads=threads, **options)
    load_seconds = time.perf_counter() - began
    sizes = Sizes(session.inputs, shapes or [])
    while True:
        feeds, invented = gather_feeds(session.inputs, inputs or [], sizes, scaling or Scaling())
        began = time.perf_counter()
        try:
            with showing_progress():
                outputs = session.run(feeds, timeout=timeout)
        except (InputError, RunError) as error:
            if invented and sizes.may_improve and sizes.reconcile(_optimised(model), session.inputs):
                continue
            if invented:
                error.args = (f"{error} (the inputs were random: give files, or sizes with --shape)",)
            raise
        first_run_seconds = time.perf_counter() - began
        if invented:
            note(f"random inputs: {some(invented)}")
        return Started(session, feeds, outputs, load_seconds, first_run_seconds)


def device_options(devices: list[str] | None, pins: list[str] | None) -> dict[str, Any]:
    """The `devices` and the `pin` of a session."""
    if wrong := [pin for pin in pins or () if "=" not in pin]:
        raise InputError(f"--pin takes NODE=DEVICE, got {wrong[0]!r}")
    return {"devices": list(map(_device, devices or ["cpu"])), "pin": dict(pin.rsplit("=", 1) for pin in pins or ())}


def precision_option(options: list[str] | None) -> Any:
    """The `precision` of a session."""
    whole = [text for text in options or () if "=" not in text or names_a_file(text)]
    if len(whole) > 1:
        raise InputError(f"--precision is given twice for the whole model: {whole[0]!r} and {whole[1]!r}")
    base = checked_precision(whole[0] if whole else "fp32")
    named = checked_precision(dict(text.rsplit("=", 1) for text in options or () if text not in whole))
    default = named.default if f"*={named.default}" in (options or ()) else base.default
    return base._replace(default=default, nodes=tuple(dict(base.nodes + named.nodes).items()))


def image_scaling(mean: str, std: str) -> Scaling:
    scaling = Scaling(_numbers("--mean", mean), _numbers("--std", std))
    if 0 in scaling.std:
        raise InputError("--std must not be 0")
    return scaling


def _numbers(option: str, text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise InputError(f"{option} takes numbers with commas between them, got {text!r}") from None


def _cores(text: str | None) -> list[int] | str | None:
    if text is None or text in ("big", "middle"):
        return text
    found = [re.fullmatch(r"\s*(\d{1,4})(?:-(\d{1,4}))?\s*", part) for part in text.split(",")]
    spans = [range(int(each[1]), int(each[2] or each[1]) + 1) if each else () for each in found]
    if not all(spans):
        raise InputError(f"--cores takes big, middle, or numbers such as 0,2-3, got {text!r}")
    return [core for span in spans for core in span]


def _device(text: str) -> tuple[str, dict[str, str]]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise InputError(f"--device {text!r}: {error}") from None
    options = dict(word.split("=", 1) for word in words if "=" in word)
    return " ".join(word for word in words if "=" not in word), options


def _optimised(model: str) -> Graph:
    from sporeling.session import build

    return build.optimised(as_declared(partial(build.read, ModelSource(model))))
