"""One reading of a model and its program, from the cache if it is there."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from sporeling.errors import ModelError
from sporeling.runtime.cache import Cache, Entry
from sporeling.runtime.cache_memory import FileWatch, watch_of
from sporeling.runtime.forking import unforked
from sporeling.runtime.host import cpu_identity
from sporeling.runtime.native import NativeProgram
from sporeling.runtime.program import Image, Program, Step
from sporeling.runtime.records import Record
from sporeling.runtime.signature import Port, dtype_named
from sporeling.session.devices import Devices
from sporeling.session.precision import Precision
from sporeling.session.source import ModelSource

if TYPE_CHECKING:
    from sporeling.formats import Model
    from sporeling.schedule import Schedule
    from sporeling.schedule.backend import Progress

T = TypeVar("T")

WHOLE = "whole"  # the key of an image that runs all of a model
_WORTH_A_COLLECTION = 4 << 20  # bytes of model

reporter: ContextVar[Progress] = ContextVar("reporter", default=lambda doing, done, total: None)
# Is shown the steps and the schedule of each plan. While it is set, nothing comes from the cache.
observer: ContextVar[Callable[[tuple[Step, ...], Schedule], None] | None] = ContextVar("observer", default=None)


class Recipe(Record):
    """How to read the model: see `ReadOptions`."""

    cautious: bool = False
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = ()
    outputs: tuple[str, ...] = ()
    labels: bool = False


class Outline(Record):
    """What a session must know of a model, apart from its program."""

    inputs: list[Port]
    outputs: list[Port]
    state: list[np.ndarray[Any, Any]]
    ties: list[list[tuple[int, int]]]  # groups of (input, axis) that are taken to have one size
    late_nodes: int  # how many nodes can only be translated while running
    has_control_flow: bool
    metadata: dict[str, str]
    header: dict[str, Any]  # see `Model.header`
    files: list[tuple[str, str]]  # the other files of the model, relative to its folder, each with its digest


class Workshop:
    """What the variants of one session share."""

    def __init__(self, source: ModelSource, precision: Precision, devices: Devices, *, caches: bool = True) -> None:
        self.source, self.precision, self.devices = source, precision, devices
        self.updates: dict[str, np.ndarray[Any, Any]] = {}  # the weights that differ from the file's
        self.weights: dict[str, Port] | None = None  # see `weights.ports_of`
        self._files: dict[str, str] = {}  # the digests of the model's other files, as first seen
        self._cache = Cache.open(source.cache_folder) if (key := devices.cache_key) and caches else None
        if self._cache is not None:
            self._digest = source.digest = self._cache.digest(source.data(), source.status)
            self._setting = (source.signature, precision, key, os.environ.get("SPORELING_ISA", ""), cpu_identity())

    def read(self, recipe: Recipe) -> Model:
        from sporeling.session import build

        return build.read(self.source, recipe, self.devices.kernels, weights=self.updates)

    def earlier(self, recipe: Recipe) -> Sequence[Image]:
        """Of a program that differs in little but its weights."""
        return ()

    def stop_caching(self) -> None:
        self._cache = None

    def digest_of(self, name: str) -> str:
        """Of a file next to the model; empty if it cannot be read."""
        if self._cache is None or self.source.home is None:
            return ""
        digest = self._cache.digest_of_file(os.path.join(os.path.dirname(self.source.home), name))
        if digest and self._files.setdefault(name, digest) != digest:
            raise ModelError(f"its data file {name!r} has changed since this session opened it")
        return digest

    def check_files(self, outline: Outline) -> None:
        """Raises if the model or one of its other files has been overwritten."""
        self.source.data()
        for name, _ in outline.files:
            self.digest_of(name)

    def turn(self) -> AbstractContextManager[None]:
        """Of several processes that start cold at once, one builds. The others wait in `load_after_others`."""
        return nullcontext() if self._cache is None else self._cache.turn()

    def load_after_others(self, recipe: Recipe) -> tuple[Outline, dict[str, Image]] | None:
        return self.load(recipe) if self._cache and self._cache.claim(self._digest, repr(self._setting)) else None

    def load(self, recipe: Recipe) -> tuple[Outline, dict[str, Image]] | None:
        entry = self._cache and not observer.get() and self._cache.load(*self._key(recipe))
        if not entry:
            return None
        outline, images = _unpack(entry)
        is_current = all(digest and self.digest_of(name) == digest for name, digest in outline.files)
        return (outline, images) if is_current else None

    def store(self, recipe: Recipe, outline: Outline, images: dict[str, Image]) -> dict[str, Image]:
        """Gives the images back as the cache holds them, where sessions and processes share them."""
        if self._cache is None or any(array.dtype.hasobject for array in outline.state):
            return {}
        self.check_files(outline)
        entry = self._cache.store(*self._key(recipe), _pack(outline, images), self.source.name)
        return _unpack(entry)[1] if entry else {}

    def _key(self, recipe: Recipe) -> tuple[str, str]:
        return self._digest, repr((recipe, self._setting))


class Variant:
    """Has its `outline` at once, and its `program` after `compile`."""

    program: Program

    def __init__(self, workshop: Workshop, recipe: Recipe) -> None:
        self.recipe, self._workshop = recipe, workshop
        self._model: Model | None = None
        self.images: Sequence[Image] = ()  # of the program's native stages
        self.watch: FileWatch | None = None  # of the cache's file, if they are mapped from it
        with workshop.turn():
            cached = workshop.load(recipe) or workshop.load_after_others(recipe)
            self.outline, self._images = cached or (self._read(), {})
        self.has_control_flow = self.outline.has_control_flow

    def compile(self) -> Variant:
        if not hasattr(self, "program"):
            self.renew()
        return self

    def renew(self) -> None:
        """Make the program, from the images that were loaded for it or else from the cache as it now stands."""
        with self._workshop.turn():
            if not self._images and (cached := self._workshop.load_after_others(self.recipe)):
                self._images = cached[1]
            self.images = list(self._images.values())
            self.program = NativeProgram(self._images[WHOLE]) if WHOLE in self._images else self._build()
        self.watch = _watch(self.images)
        if WHOLE not in self._images or self._model is not None:
            self._free_the_originals()
        self._workshop.source.release_pages()  # a warm start too may have read them all, for their hash
        self._images = {}

    def drop_model(self) -> None:
        """Free what was read for a compile that has not come."""
        self._model = None

    @unforked()
    def _read(self) -> Outline:
        from sporeling.session import outlining, wishes

        workshop, recipe = self._workshop, self.recipe
        self._model = workshop.read(recipe)
        outline = outlining.outline(self._model, workshop)
        if not recipe.shapes:
            whole = self._model
            if recipe.outputs and (workshop.precision.nodes or not workshop.devices.are_plain):
                whole = workshop.read(Recipe(recipe.cautious))
            wishes.check_fit(workshop.precision, workshop.source, whole.graph)
            workshop.devices.check_pins(node.name for node in whole.graph.walk())
        if outline.late_nodes or any(port.shape is None for port in outline.inputs):
            workshop.store(recipe, outline, {})  # it may never be compiled, yet every start asks about it
        return outline

    @unforked()
    def _build(self) -> Program:
        from sporeling.backends.lineage import Lineage
        from sporeling.limits import within
        from sporeling.session import build

        workshop = self._workshop
        model = self._model or workshop.read(self.recipe)
        earlier = workshop.earlier(self.recipe)
        if (watch := _watch(earlier)) and not watch.is_intact():
            earlier = ()
        lineage = Lineage(model.weights.decoded, earlier, is_updated=bool(workshop.updates))
        with lineage.in_effect(), within(model.allowance.for_passes()):
            program = build.program(model, workshop.devices, self._images, self._keep, workshop.precision)
        self.images = lineage.images
        return program

    def _free_the_originals(self) -> None:
        self._model = None
        if self.outline.files or self._workshop.source.size > _WORTH_A_COLLECTION:
            import gc

            gc.collect()  # graphs are cycles, and hold weights

    def _keep(self, images: dict[str, Image]) -> dict[str, Image]:
        return self._workshop.store(self.recipe, self.outline, images)


def as_declared(read: Callable[[Recipe], T], base: Recipe = Recipe()) -> T:  # noqa: B008
    """Read hopefully, unless the file gives one name to dimensions that can never be equal."""
    try:
        return read(base)
    except ModelError:
        return read(base._replace(cautious=True))


def _watch(images: Sequence[Image]) -> FileWatch | None:
    return watch_of(*(image.weights for image in images))


def _pack(outline: Outline, images: dict[str, Image]) -> Entry:
    record = {
        "ports": [[port.to_record() for port in side] for side in (outline.inputs, outline.outputs)],
        "state": [(array.dtype.name, array.shape) for array in outline.state],
        "rest": outline[3:],
        "images": {key: image.metadata for key, image in images.items()},
    }
    code = [image.code for image in images.values()]
    weights = [memoryview(blob) for image in images.values() for blob in (image.weights, image.notes)]
    return Entry(record, code, weights + [memoryview(array.tobytes()) for array in outline.state])


def _unpack(entry: Entry) -> tuple[Outline, dict[str, Image]]:
    record = entry.record
    parts = record["images"].values(), entry.code, entry.weights[::2], entry.weights[1::2]
    images = dict(zip(record["images"], map(Image, *parts)))
    inputs, outputs = ([Port.from_record(port) for port in side] for side in record["ports"])
    blobs = zip(record["state"], entry.weights[2 * len(images) :])
    state = [np.frombuffer(blob, dtype_named(dtype)).reshape(shape).copy() for (dtype, shape), blob in blobs]
    return Outline(inputs, outputs, state, *record["rest"]), images
