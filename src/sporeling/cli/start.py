"""How each command that runs a model begins."""

from __future__ import annotations

import time
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from sporeling.cli.feeds import gather_feeds
from sporeling.cli.images import Scaling
from sporeling.cli.options import cores_option, device_options, precision_option
from sporeling.cli.sizes import Sizes
from sporeling.cli.terminal import note, showing_progress, some
from sporeling.errors import InputError, RunError
from sporeling.session import Session
from sporeling.session.source import ModelSource
from sporeling.session.variant import as_declared

if TYPE_CHECKING:
    from sporeling.graph import Graph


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
    *,
    timeout: float | None = None,
    scaling: Scaling | None = None,
    pins: list[str] | None = None,
    precision: list[str] | None = None,
    cores: str | None = None,
) -> Started:
    """Load the model and its inputs, and run it once."""
    options = {"precision": precision_option(precision), "cores": cores_option(cores), **device_options(devices, pins)}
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


def _optimised(model: str) -> Graph:
    from sporeling.session import build

    return build.optimised(as_declared(partial(build.read, ModelSource(model))))
