"""A session's planners: one for its inputs as they now stand, and others for the runs that want to see more."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sporeling.errors import AssumptionFailed, InputError, ModelError, UnsupportedError
from sporeling.runtime.forking import Turn
from sporeling.runtime.signature import Port
from sporeling.session.options import checked_outputs
from sporeling.session.planner import Planner, Shapes
from sporeling.session.variant import Recipe, Variant, Workshop

if TYPE_CHECKING:
    from sporeling.session.sizes import Asked

_MOST_PLANNERS = 4


class Plans:
    """`resized` and `anew` give other plans, and leave these as they are. That makes a change all or nothing."""

    def __init__(self, workshop: Workshop, outputs: tuple[str, ...] = ()) -> None:
        self.workshop = workshop
        self.asked: Asked = {}  # by `resize`
        self._read_as: Asked = {}  # the latest shape for each input that has left the file's
        self._planners: dict[Recipe, Planner] = {}  # the least recently needed first
        self._turn = Turn("the session's plans")
        self.main = self._planner(Recipe(outputs=outputs))
        self.inputs, self.outputs = self.main.outline.inputs, self.main.outline.outputs
        self._declared = self._accepted = self.inputs

    def for_run(self, outputs: Any, *, has_callbacks: bool) -> tuple[Planner, list[str]]:
        """The planner, and the names of the results to give."""
        names = self.main.output_names if outputs is None else list(checked_outputs(outputs))
        is_subset = set(names) <= set(self.main.output_names)
        base = self.main.base._replace(
            outputs=self.main.base.outputs if is_subset else tuple(names), labels=has_callbacks
        )
        planner = self.main if base == self.main.base else self._planner(base)
        return planner, names if is_subset else planner.output_names

    def choose(self, planner: Planner, shapes: Shapes) -> Variant:
        """Each planner takes at least the shapes that the session does."""
        for port, shape in zip(self._accepted, shapes):
            if shape is not None:
                port.check_shape(shape)
        return planner.choose(shapes)

    def variants(self) -> list[Variant]:
        return [variant for planner in (*self._planners.values(), self.main) for variant in planner.variants()]

    def anew(self, workshop: Workshop) -> Plans:
        """With the same shapes and outputs, from another workshop."""
        plans = self._copy()
        plans.workshop, plans._planners = workshop, {}
        plans.main = plans._planner(self.main.base)
        plans.outputs = plans._outputs() if self.asked else plans.main.outline.outputs
        return plans

    def checked_shapes(self, shapes: Any) -> Asked:
        from sporeling.session import sizes

        return sizes.checked_shapes(self._declared, shapes)

    def has_shapes(self, changes: Asked) -> bool:
        from sporeling.session import sizes

        return self.inputs == [sizes.shown(port, self.asked | changes) for port in self._declared]

    def resized(self, changes: Asked) -> Plans:
        """Call it while nothing runs."""
        from sporeling.session import sizes

        if self.has_shapes(changes):
            return self
        plans = self._copy()
        plans.asked, plans._read_as = self.asked | changes, dict(self._read_as)
        plans.inputs = [sizes.shown(port, plans.asked) for port in self._declared]
        plans._accepted = [sizes.accepted(port, plans.asked) for port in self._declared]
        moved = {new.name: sizes.as_sizes(new) for old, new in zip(self._declared, plans._accepted) if old != new}
        plans._read_as |= {name: sizes.loosened(shape, self._read_as.get(name)) for name, shape in moved.items()}
        try:
            plans.main = plans._first_planner([{name: plans._read_as[name] for name in moved}, moved])
            plans.outputs = plans._outputs()
        except (ModelError, InputError, UnsupportedError) as error:
            self.workshop.source.data()  # raises if the fault is the file's
            pairs = ((old, new) for old, new in zip(self.inputs, plans.inputs) if old != new)
            listed = " and ".join(f"input {a.name!r} from {a.describe()} to {b.describe()}" for a, b in pairs)
            raise InputError(f"cannot resize {listed}: {error}") from None
        finally:
            for planner in {self.main, plans.main, *self._planners.values()}:
                planner.chosen = {}
        return plans

    def close(self) -> None:
        """Keeps only the descriptions of the inputs and outputs."""
        self._planners.clear()
        for name in ("main", "workshop"):
            vars(self).pop(name, None)

    def _copy(self) -> Plans:
        from copy import copy  # a warm start does without

        return copy(self)

    def _first_planner(self, candidates: Sequence[Asked]) -> Planner:
        *loose, exact = dict.fromkeys(self.main.base._replace(shapes=tuple(each.items())) for each in candidates)
        for recipe in loose:
            try:
                return self._planner(recipe)
            except (ModelError, UnsupportedError):
                pass
        return self._planner(exact)

    def _planner(self, base: Recipe) -> Planner:
        with self._turn:
            planner = self._planners.pop(base, None) or Planner(self.workshop, base)
            self._planners[base] = planner
            if len(self._planners) > _MOST_PLANNERS:
                del self._planners[next(iter(self._planners))]
            return planner

    def _outputs(self) -> list[Port]:
        """Raises if the graph cannot take the inputs."""
        from sporeling.session.sizes import as_sizes

        outline = self.main.outline
        sizes = {port.name: as_sizes(port) for port in self.inputs if port.shape is not None}
        if sizes == {port.name: as_sizes(port) for port in outline.inputs if port.shape is not None}:
            return outline.outputs
        is_known = all(
            port.shape is not None and not port.is_list and -1 not in sizes[port.name] for port in self.inputs
        )
        if is_known and (measured := self._measured(tuple(sizes.values()))):
            return measured
        exact = self.main.base._replace(cautious=True, shapes=tuple(sizes.items()))
        return Variant(self.workshop, exact).outline.outputs

    def _measured(self, shapes: tuple[tuple[int, ...], ...]) -> list[Port] | None:
        """From the compiled code, which is far quicker than reading the model. It cannot say as well what is wrong."""
        try:
            variant = self.main.choose(shapes)
            measure = getattr(variant.program, "result_shapes", None)
            found = measure and measure([*shapes, *(array.shape for array in variant.outline.state)])
        except (AssumptionFailed, InputError):
            return None
        return found and [port._replace(shape=shape) for port, shape in zip(variant.outline.outputs, found)]
