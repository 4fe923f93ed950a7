"""`sporeling compile`"""

from __future__ import annotations

import re
import warnings
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from sporeling.cli.options import ModelFile, Precisions, precision_option
from sporeling.cli.sizes import Sizes
from sporeling.cli.terminal import note, quantity, show_table, showing_progress
from sporeling.errors import Error, InputError
from sporeling.session.source import ModelSource
from sporeling.session.variant import as_declared


def compile(
    model: ModelFile,
    folder: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Where the files go.")],
    target: Annotated[
        str | None, typer.Option(metavar="TRIPLE", help="Such as aarch64-linux-gnu. By default, this machine.")
    ] = None,
    cpu: Annotated[
        str | None, typer.Option(metavar="NAME", help="Such as cortex-a76. By default, any of the target's.")
    ] = None,
    features: Annotated[list[str] | None, typer.Option(help="Changes to the CPU's, such as +dotprod,-i8mm.")] = None,
    l2: Annotated[str | None, typer.Option(metavar="SIZE", help="A core's L2 cache, such as 256K.")] = None,
    precision: Precisions = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(help="Fixes INPUT=1,3,224,224 (-1 stays free) or DIMENSION=128. May be repeated."),
    ] = None,
    outputs: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A tensor or node to give instead. May be repeated.")
    ] = None,
    signature: Annotated[str | None, typer.Option(help="Which entry of a TFLite model.")] = None,
    prefix: Annotated[str, typer.Option(help="Begins each symbol.")] = "model",
    separate_weights: Annotated[
        bool, typer.Option("--separate-weights", help="Put them into model.weights, to be mapped.")
    ] = False,
    single_threaded: Annotated[
        bool, typer.Option("--single-threaded", help="Leave out threads, and so all need of an operating system.")
    ] = False,
) -> None:
    """Write an object file with a C interface, for a machine without Python."""
    from sporeling import aot

    with warnings.catch_warnings(record=True) as remarks, showing_progress():
        warnings.simplefilter("always", UserWarning)
        written = aot.compile(
            model,
            folder,
            target=target,
            cpu=cpu,
            features=",".join(features or ()),
            l2_bytes=None if l2 is None else _bytes(l2),
            precision=precision_option(precision),
            shapes=_shapes(ModelSource(model, signature), shape) if shape else None,
            outputs=outputs or None,
            signature=signature,
            prefix=prefix,
            separate_weights=separate_weights,
            single_threaded=single_threaded,
        )
    for remark in remarks:
        note(str(remark.message))
    show_table(["file", ">size"], [(str(path), quantity(path.stat().st_size, "B")) for path in written])


def _bytes(text: str) -> int:
    if not (match := re.fullmatch(r"(\d{1,12}) ?([KM]?)(?:i?B)?", text.strip(), re.IGNORECASE)):
        raise InputError(f"--l2 takes a size such as 512K or 1M, got {text!r}")
    return int(match[1]) << {"": 0, "K": 10, "M": 20}[match[2].upper()]


def _shapes(source: ModelSource, options: list[str]) -> dict[str, tuple[int, ...]]:
    """A whole shape replaces the declared one, as with `Session.resize`."""
    from sporeling.session import build, outlining

    try:
        ports = outlining.ports(as_declared(partial(build.read, source)))[0]
    except Error as error:
        source.name_in(error)
        raise
    names = {port.name: port.name for port in ports} | ({"": ports[0].name} if len(ports) == 1 else {})
    whole, others = {}, []
    for option in options:
        name, _, text = option.rpartition("=")
        if name in names and re.fullmatch(r"((-1|\d{1,15})([,x](-1|\d{1,15}))*)?", text):
            whole[names[name]] = tuple(map(int, re.findall(r"-?\d+", text)))
        else:
            others.append(option)
    sizes = Sizes(ports, others)
    for port in ports:
        if port.name in whole and len(whole[port.name]) == len(port.shape or ()):
            sizes.learn(port, whole[port.name])
    known = {port.name: sizes.known(port) for port in ports if port.shape is not None}
    named = {name: tuple(-1 if size is None else size for size in shape) for name, shape in known.items()}
    return named | whole
