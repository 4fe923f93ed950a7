"""`sporeling mslite-benchmark`: the flags, data files and lines of MindSpore Lite's `benchmark` tool."""

from __future__ import annotations

import os
import sys
import warnings

import typer

from sporeling.cli.terminal import complain, note, printable
from sporeling.errors import Error

# Typer hands over every word: the tool's flags are not of its kind.
SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}

_FAILED = 255  # the tool's -1


def mslite_benchmark(context: typer.Context) -> None:
    """Time a model or check its accuracy, with the flags of MindSpore Lite's benchmark tool."""
    from sporeling.cli.mslite.flags import parse_flags, usage
    from sporeling.cli.mslite.runs import run_benchmark

    if {"--help", "-h", "--help=true"} & set(context.args):
        print(usage())
        return
    name = None
    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
        try:
            flags = parse_flags(context.args)
            name = printable(os.path.basename(flags.modelFile))
            run_benchmark(flags)
        except (Error, OSError, MemoryError) as error:
            sys.stdout.flush()
            complain(error)
            print("Benchmark init Error : -1" if name is None else f"Run Benchmark {name} Failed : -1", file=sys.stderr)
            raise typer.Exit(_FAILED) from None
    print(f"Run Benchmark {name} Success.")
