"""The arguments that commands share, and what their texts mean."""

from __future__ import annotations

import math
import re
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from sporeling.cli.images import Scaling
from sporeling.errors import InputError
from sporeling.session.precision import checked_precision, names_a_file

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
Seconds = Annotated[float, typer.Option(min=0, max=86400, help="How long to measure.")]
Runs = Annotated[int | None, typer.Option("--runs", "-n", min=1, help="Measure this many runs instead.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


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


def share(option: str, text: str) -> float:
    try:
        number = float(text.strip().removesuffix("%")) / (100 if text.strip().endswith("%") else 1)
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise InputError(f"{option} takes a number that is not negative, such as 0.01 or 1%, got {text!r}")
    return number


def refuse_the_model(output: Path | None, model: str) -> None:
    if output is not None and output.exists() and Path(model).exists() and output.samefile(model):
        raise InputError(f"{output}: this is the model itself")


def _numbers(option: str, text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise InputError(f"{option} takes numbers with commas between them, got {text!r}") from None


def cores_option(text: str | None) -> list[int] | str | None:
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
