"""Compiles a model ahead of time, into an object file with a C interface."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from sporeling.aot import folder as names
from sporeling.aot.demo import demo_text
from sporeling.aot.folder import expect_usable, stamped, write_files
from sporeling.aot.header import cmake_text, header_text
from sporeling.aot.objects import build_object
from sporeling.aot.plans import Reader
from sporeling.backends.cpu.target import target_for
from sporeling.errors import Error, InputError
from sporeling.session.options import checked_outputs
from sporeling.session.precision import checked_precision
from sporeling.session.source import ModelSource

__all__ = ["compile"]


def compile(
    model: str | os.PathLike[str] | bytes | bytearray | memoryview,
    folder: str | os.PathLike[str],
    *,
    target: str | None = None,
    cpu: str | None = None,
    features: str | Iterable[str] = (),
    l2_bytes: int | None = None,
    precision: str | Mapping[str, str] | os.PathLike[str] = "fp32",
    shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
    signature: str | None = None,
    prefix: str = "model",
    separate_weights: bool = False,
    single_threaded: bool = False,
) -> list[Path]:
    """Write `model.o`, `model.h`, `main.c` and `CMakeLists.txt` into `folder`, and give the paths of those written.

    `target` is a triple and `cpu` a processor's name, both this machine's by default; `features` and `l2_bytes` change
    what that processor has. `shapes` fixes those of inputs, with -1 for a size that stays free. `prefix` begins each
    symbol. `separate_weights` puts them into `model.weights`. A `single_threaded` object needs no operating system.
    The other arguments are those of `Session`.
    """
    if not isinstance(prefix, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", prefix):
        raise InputError(f"the prefix must be ASCII letters, digits and underscores, from a letter on; got {prefix!r}")
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise InputError(f"the folder must be a path, got {folder!r}")
    machine, place = target_for(target, cpu, features=features, l2_bytes=l2_bytes), Path(folder)
    options = checked_precision(precision), () if outputs is None else checked_outputs(outputs)
    source = ModelSource(model, signature)
    expect_usable(place, source.path, writes_weights=separate_weights)
    has_threads = not single_threaded and machine.system != "none"
    try:
        plans = Reader(source, machine, *options).plans(shapes)
        built = build_object(plans, machine, prefix, has_threads=has_threads, holds_weights=not separate_weights)
    except Error as error:
        source.name_in(error)
        raise
    files = {
        names.OBJECT: built.object,
        **({names.WEIGHTS: built.weights} if built.weights else {}),
        names.HEADER: stamped(header_text(prefix, plans, built, machine), "/* {} */"),
        names.DEMO: stamped(demo_text(prefix), "/* {} */"),
        names.CMAKE: stamped(cmake_text(prefix, machine, has_threads, separate_weights), "# {}"),
    }
    written = write_files(place, files)
    for kept in (place / name for name in files if place / name not in written):
        warnings.warn(f"{kept} is your own or has been edited, and stays as it is", stacklevel=2)
    if plans.gap:
        warnings.warn(
            f"the code assumes what is usual for this model's shapes, because a plan for all others {plans.gap}; "
            "other inputs get an error",
            stacklevel=2,
        )
    return written
