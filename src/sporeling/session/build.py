"""The long way from a file to a program: read, optimise, schedule, compile. A warm start never comes here."""

from __future__ import annotations

import hashlib
import mmap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sporeling.backends import lineage
from sporeling.backends.reference import ReferenceProgram
from sporeling.errors import Error
from sporeling.formats import Model, ReadOptions, Source, read_model
from sporeling.graph import Graph, TensorType, Value
from sporeling.graph.dims import estimate
from sporeling.limits import within
from sporeling.ops.custom import Custom, Kernel
from sporeling.ops.labels import label_all
from sporeling.passes import optimize
from sporeling.passes.precision import Wishes
from sporeling.runtime.chain import Chain, Link
from sporeling.runtime.native import NativeProgram
from sporeling.runtime.program import Image, Program, Step
from sporeling.schedule import Choices, Schedule, Stage, schedule
from sporeling.schedule.backend import is_own
from sporeling.schedule.guests import Guest, WithGuests
from sporeling.schedule.looks import Watched
from sporeling.session.devices import Devices
from sporeling.session.kernels import Registration
from sporeling.session.precision import Precision
from sporeling.session.source import ModelSource
from sporeling.session.variant import WHOLE, Recipe, observer, reporter
from sporeling.session.wishes import NodePrecisions

Images = dict[str, Image]


def read(source: ModelSource, recipe: Recipe, kernels: Mapping[str, Registration] | None = None, **more: Any) -> Model:
    """`more` are other fields of `ReadOptions`."""
    reporter.get()("reading the model", 0, 0)
    path = None if source.home is None else Path(source.home)
    own = {operator: Kernel(*entry) for operator, entry in (kernels or {}).items()}
    options = ReadOptions(recipe.cautious, dict(recipe.shapes), source.signature, kernels=own)
    options = replace(options, outputs=recipe.outputs, labels=recipe.labels, **more)
    return read_model(Source(source.data(), path, source.fetch), options)


def optimised(model: Model, wishes: Wishes | None = None) -> Graph:
    with within(model.allowance.for_passes()):
        return optimize(model.graph, wishes)


def program(
    model: Model, devices: Devices, cached: Images, keep: Callable[[Images], Images], precision: Precision | None = None
) -> Program:
    """Stages whose images are `cached` are not compiled again. `keep` stores images, and gives better copies."""
    reporter.get()("optimising", 0, 0)
    choices = devices.choices((node.name for node in model.graph.walk()), model.tags)
    precisions = NodePrecisions(precision or Precision(), model.graph)
    for backend in (*choices.backends, *(pin.backend for pin in choices.pins.values())):
        if hasattr(backend, "precision_of"):
            backend.precision_of = lambda name: precisions.of(name).precision
    graph = optimize(model.graph, precisions.wishes(choices))
    if is_watched := model.graph.is_watched:
        label_all(graph)
    planned, built = place_and_build(graph, choices)
    programs = _programs(planned, built, devices, precisions, cached, keep)
    if line := lineage.current.get():
        line.images = [each.image for each in programs if isinstance(each, NativeProgram)]
    links = [
        Link(Watched(own, stage.graph) if is_watched and not _is_on_cpu(stage) else own, stage.reads, stage.writes)
        for own, stage in zip(programs, planned.stages)
    ]
    whole = _joined(links, planned, graph)
    whole.steps = tuple(map(precisions.explain, whole.steps))
    _leave_the_files(planned.stages, whole.steps)
    if observe := observer.get():
        observe(whole.steps, planned)
    return whole


def place_and_build(graph: Graph, choices: Choices) -> tuple[Schedule, dict[int, Program]]:
    """A schedule, with the programs of the stages on other devices. What a device fails to build is placed anew."""

    def attempt(part: Stage | Guest) -> Program | None:
        assert part.backend is not None
        try:
            return part.backend.compile(part.graph, reporter.get())
        except Exception as error:
            if is_own(part.backend):
                raise
            cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            choices.fail(part.backend, part.nodes, f"failed to build: {cause}")
            return None

    while True:
        planned = schedule(graph, choices)
        parts = {i: s for i, s in enumerate(planned.stages) if s.backend is not None and not is_own(s.backend)}
        built = {index: made for index, part in parts.items() if (made := attempt(part)) is not None}
        guests = {guest: made for guest in planned.guests if (made := attempt(guest)) is not None}
        if len(built) == len(parts) and len(guests) == len(planned.guests):
            for guest, made in guests.items():
                guest.program = made
            return planned, built


def _programs(
    planned: Schedule,
    built: Mapping[int, Program],
    devices: Devices,
    precisions: NodePrecisions,
    cached: Images,
    keep: Callable[[Images], Images],
) -> list[Program]:
    """One for each stage. Those of other devices are `built` already."""
    is_whole = len(planned.stages) == 1 and devices.are_plain
    keys = [WHOLE] if is_whole else [f"{i} {_fingerprint(stage.graph)}" for i, stage in enumerate(planned.stages)]
    programs: dict[str, Program] = {}
    fresh: Images = {}
    for index, (key, stage) in enumerate(zip(keys, planned.stages)):
        if index in built:
            programs[key] = built[index]
        elif stage.backend is None or not _is_on_cpu(stage):
            programs[key] = ReferenceProgram(stage.graph)
        elif key in cached and not planned.guests:
            programs[key] = NativeProgram(cached[key])
        else:
            programs[key] = made = stage.backend.compile(stage.graph, reporter.get())
            if isinstance(made, NativeProgram) and not made.calls_python:
                steps = [list(precisions.explain(step)) for step in made.steps]
                fresh[key] = made.image._replace(metadata={**made.image.metadata, "steps": steps})
    if fresh:
        reporter.get()("writing the cache", 0, 0)
        mapped = keep({key: cached[key] for key in keys if key in cached} | fresh)
        programs.update((key, NativeProgram(mapped[key])) for key in fresh if key in mapped)
    return list(programs.values())


def _is_on_cpu(stage: Stage) -> bool:
    return stage.backend is not None and stage.backend.name == "cpu"


def _joined(links: list[Link], planned: Schedule, graph: Graph) -> Program:
    providers = {(n.name, n.op.kind): n.op.kernel.provider for n in graph.walk() if isinstance(n.op, Custom)}

    def explained(step: Step) -> Step:
        if provider := providers.get((step.name, *step.ops)):  # type: ignore[arg-type]
            return step._replace(device=provider, reason="")
        reasons = (planned.reasons.get((step.name, kind)) for kind in step.ops)
        return step._replace(reason=next(filter(None, reasons), step.reason))

    steps = [step for link in links for step in link.program.steps]
    whole: Program = links[0].program if len(links) == 1 else Chain(links, planned.results, steps)
    if planned.guests:
        whole = WithGuests(whole, planned.guests)
    whole.steps = tuple(map(explained, whole.steps))
    return whole


def _leave_the_files(stages: Sequence[Stage], steps: Sequence[Step]) -> None:
    """Copy the mapped constants that NumPy reads in each run: the model's files may be overwritten meanwhile."""
    if not (names := {step.name for step in steps if step.device == "reference"}):
        return
    nodes = (node for stage in stages for node in stage.graph.walk() if node.name in names)
    for value in (value for node in nodes for value in node.inputs):
        owner: Any = value.data
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if value.data is not None and isinstance(getattr(owner, "obj", owner), mmap.mmap):
            value.data = value.data.copy()
            value.data.flags.writeable = False


def _fingerprint(graph: Graph) -> str:
    """Tells apart the stages of one model, should it ever be cut in another way than when it was cached."""
    numbers: dict[Value, int] = {}

    def describe(values: Sequence[Value]) -> list[Any]:
        shapes = (value.shape if isinstance(value.type, TensorType) else () for value in values)
        return [(numbers.setdefault(v, len(numbers)), [estimate(dim) for dim in s]) for v, s in zip(values, shapes)]

    nodes = [(node.name, node.op.kind, describe(node.inputs + node.outputs)) for node in graph.nodes]
    return hashlib.sha256(repr((nodes, describe(graph.inputs), describe(graph.outputs))).encode()).hexdigest()
