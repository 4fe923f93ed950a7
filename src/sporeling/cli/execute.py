"""`sporeling exec`"""

from __future__ import annotations

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from sporeling import compat

# Everything from the script's name on is the program's own.
SETTINGS: dict[str, Any] = {"ignore_unknown_options": True, "allow_interspersed_args": False}

_FLAGS = re.compile(r"-([^-cmWX]*)([cmWX]?)(.*)", re.DOTALL)  # Python's: plain ones, then one that takes a value


def execute(
    program: Annotated[
        list[str], typer.Argument(metavar="ARGUMENT", help="A script or -m MODULE, then its arguments.")
    ],
) -> None:
    """Run a Python program with Sporeling in place of ONNX Runtime, LiteRT and MindSpore Lite."""
    if deaf := set(_python_flags(program)) & set("EIS"):
        raise typer.BadParameter(f"with -{min(deaf)}, Python would start without the drop-in interfaces")
    folders = [os.fspath(Path(compat.__file__).with_name("_startup")), os.environ.get("PYTHONPATH")]
    command = [sys.executable, *program]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
    if os.name == "nt":  # where `exec` would not wait for the program
        raise typer.Exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)


def _python_flags(arguments: list[str]) -> str:
    """The letters of the options that come before the program."""
    letters, remaining = "", iter(arguments)
    for argument in remaining:
        if argument == "-" or not (found := _FLAGS.fullmatch(argument)):
            break
        plain, valued, value = found.groups()
        letters += plain
        if valued in ("c", "m"):
            break
        if valued and not value:
            next(remaining, None)
    return letters
