"""The `sporeling` command."""

from __future__ import annotations

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from sporeling.cli import (
    bench,
    cache,
    check,
    compile,
    demo,
    devices,
    draw,
    execute,
    inspect,
    mslite,
    profile,
    run,
    tune,
)
from sporeling.cli.terminal import complain
from sporeling.errors import Error

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    run.run,
    bench.bench,
    profile.profile,
    tune.tune,
    compile.compile,
    check.check,
    inspect.inspect,
    draw.draw,
    devices.devices,
    cache.cache,
    demo.demo,
):
    app.command()(command)
app.command("exec", context_settings=execute.SETTINGS)(execute.execute)
app.command(context_settings=mslite.SETTINGS)(mslite.mslite_benchmark)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"sporeling {version('sporeling')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Run ONNX, TFLite, MindIR and .ms models on machine code written for this processor."""


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="sporeling")
    except (Error, OSError, MemoryError) as error:
        complain(error)
        sys.exit(1)
