"""Updates weights by name. The model is read and planned anew, so the result is that of an edited file.

What makes that quick is the back end's: each new program takes code and packed weights over from the one before.
"""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sporeling.errors import InputError, ModelError, UnsupportedError, abridged
from sporeling.formats import Model
from sporeling.graph import Array
from sporeling.ops.control import Fail
from sporeling.runtime.feeds import to_arguments
from sporeling.runtime.forking import unforked
from sporeling.runtime.program import Image
from sporeling.runtime.signature import Port, describe_dtype
from sporeling.session import build
from sporeling.session.plans import Plans
from sporeling.session.variant import Recipe, Workshop

_MOST_PREDECESSORS = 16
_MOST_NAMED = 4


class _Weight(Port):
    def mismatch(self, given: str) -> InputError:
        assert self.dtype is not None
        return InputError(f"weight {self.name!r}: expected elements of {describe_dtype(self.dtype)}, got {given}")


class _UpdatedWorkshop(Workshop):
    """It looks into the cache for programs to start from, and never writes there."""

    def __init__(self, plans: Plans, changes: Mapping[str, Array]) -> None:
        before, ports = plans.workshop, ports_of(plans.workshop)
        super().__init__(before.source, before.precision, before.devices, caches=False)
        self.updates = {**before.updates, **changes}
        self.weights = ports | {name: ports[name]._replace(shape=array.shape) for name, array in changes.items()}
        self._original: Workshop = before
        self._earlier = {each.recipe: each.images for each in plans.variants() if each.images}
        if isinstance(before, _UpdatedWorkshop):
            self._original = before._original
            self._earlier = dict(list(before._earlier.items())[-_MOST_PREDECESSORS:]) | self._earlier
        self.nearest: Sequence[Image] = ()  # for a plan that has no predecessor of its own
        self.replaced: Workshop | None = before  # until the update is accepted

    def digest_of(self, name: str) -> str:
        return self._original.digest_of(name)

    def earlier(self, recipe: Recipe) -> Sequence[Image]:
        if recipe in self._earlier:
            return self._earlier.pop(recipe)
        cached = self._original.load(recipe)
        return list(cached[1].values()) if cached and cached[1] else self.nearest

    def read(self, recipe: Recipe) -> Model:
        """A file may have a branch that cannot work and is never entered. An update may not make another."""
        model = super().read(recipe)
        if self.replaced and (failures := _failures(model)):
            for node in failures.keys() - _failures(self.replaced.read(recipe)).keys():
                raise ModelError(failures[node])
        return model


@unforked()
def ports_of(workshop: Workshop) -> dict[str, Port]:
    if workshop.weights is None:
        stored = build.read(workshop.source, Recipe(), workshop.devices.kernels, only_weights=True).weights
        workshop.weights = {name: Port(name, array.dtype, array.shape) for name, array in stored.by_name().items()}
    return workshop.weights


def updated(plans: Plans, given: Any) -> Plans:
    """Other plans; these stay as they are."""
    if not isinstance(given, Mapping):
        raise InputError(f"expected a dict from the names of weights to arrays, got {type(given).__name__}")
    if not given:
        return plans
    ports = ports_of(plans.workshop)
    if unknown := [name for name in given if name not in ports]:
        raise InputError(abridged(unknown, _MOST_NAMED, lambda name: _not_found(name, ports), "; "))
    changes = {name: _own_copy(ports[name], value) for name, value in given.items()}
    workshop = _UpdatedWorkshop(plans, changes)
    try:
        successor = plans.anew(workshop)
        if workshop.weights != ports:
            _read_for_known_ranks(plans, workshop)
    except (ModelError, InputError, UnsupportedError) as error:
        workshop.check_files(plans.main.outline)  # the fault may be theirs
        raise InputError(f"cannot update {_described(ports, ports_of(workshop), changes)}: {error}") from None
    workshop.replaced, workshop.nearest = None, successor.main.variants()[0].images
    return successor


def carried_state(state: list[Array], before: Plans, after: Plans) -> list[Array]:
    """Variables keep their values, but for those whose first value was updated."""
    old, new = before.main.outline.state, after.main.outline.state
    if len(old) != len(new):
        return list(new)
    return [now if a.shape == b.shape and a.tobytes() == b.tobytes() else b for now, a, b in zip(state, old, new)]


def _own_copy(port: Port, value: Any) -> Array:
    (array,) = to_arguments([_Weight(*port)], [value])
    if not isinstance(array, np.ndarray):
        raise _Weight(*port).mismatch("a tensor on a device")
    array = np.array(array, order="C")
    if array.dtype.hasobject:  # as readers give text
        texts = [item.decode(errors="surrogateescape") if isinstance(item, bytes) else item for item in array.flat]
        array = np.array(texts, object).reshape(array.shape)
    array.flags.writeable = False
    return array


def _read_for_known_ranks(plans: Plans, workshop: Workshop) -> None:
    """Where the file leaves ranks open, only those of earlier runs show whether the weights fit together."""
    base = set(plans.main.base.shapes)
    for variant in plans.main.variants()[1:]:
        ranks = [shape for _, shape in set(variant.recipe.shapes) - base]
        if ranks and all(size < 0 for shape in ranks for size in shape):
            workshop.read(variant.recipe)


def _failures(model: Model) -> dict[str, str]:
    return {node.name: node.op.message for node in model.graph.walk() if isinstance(node.op, Fail)}


def _not_found(name: Any, ports: Mapping[str, Port]) -> str:
    lowered = {known.lower(): known for known in ports}
    close = [lowered[each] for each in difflib.get_close_matches(str(name).lower(), lowered)]
    hint = f"did you mean {' or '.join(map(repr, close))}?" if close else "see Session.weights"
    return f"the model has no weight {name!r} ({hint})"


def _described(old: Mapping[str, Port], new: Mapping[str, Port], changes: Mapping[str, Array]) -> str:
    """The weights with a new shape are the likely cause."""
    shaped = [f"{n!r} from {old[n].describe()} to {new[n].describe()}" for n in changes if old[n] != new[n]]
    items = shaped or list(map(repr, changes))
    return f"weight{'s' * (len(items) > 1)} {abridged(items, _MOST_NAMED)}"
