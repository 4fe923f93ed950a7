"""Keeps the variants of one model, and picks the one for each set of input shapes.

The first variant is hopeful: it assumes what nearly always holds, and serves every size. Others are made only when
inputs call for them: a cautious one, one for each set of ranks that the file leaves open, and one for exact shapes
where that takes work away from NumPy.
"""

from __future__ import annotations

from sporeling.errors import AssumptionFailed, Error, InputError, ModelError, RunError, abridged
from sporeling.runtime.forking import Turn
from sporeling.runtime.signature import describe_tensor
from sporeling.session.variant import Recipe, Variant, Workshop, as_declared

Shapes = tuple[tuple[int, ...] | None, ...]  # of each input, as `runtime.feeds.shape_of` gives it

_MOST_VARIANTS = 8
_MOST_SHAPES = 1024
_MOST_INPUTS_NAMED = 6


class Planner:
    """The recipes of its variants all start from `base`."""

    def __init__(self, workshop: Workshop, base: Recipe) -> None:
        self.chosen: dict[Shapes, Variant] = {}  # only shapes that were checked, and variants that are compiled
        self.workshop, self.base = workshop, base
        self._variants: dict[Recipe, Variant] = {}  # the least recently needed first
        self._lock = Turn("the session's plans")
        self._exact_shapes_help = True
        with self.workshop.turn():
            self._first = as_declared(lambda recipe: Variant(workshop, recipe), base)
            self.outline = self._first.outline
            self.output_names = [port.name for port in self.outline.outputs]
            self._open_ranks = [port.shape is None for port in self.outline.inputs]
            if not any(self._open_ranks) and not self._may_gain_from_exact_shapes(self._first):
                self._first.compile()

    def variants(self) -> list[Variant]:
        """The general one comes first."""
        return [self._first, *self._variants.values()]

    def general(self) -> Variant:
        with self._lock:
            return self._first.compile()

    def choose(self, shapes: Shapes) -> Variant:
        """The compiled variant for inputs of these shapes, which must fit its ports."""
        with self._lock:
            return self._settle(shapes, self._hopeful(shapes) if self._ties_hold(shapes) else self._cautious(shapes))

    def recover(self, failed: Variant, shapes: Shapes, error: AssumptionFailed) -> Variant:
        """The variant to repeat a run with."""
        if failed.recipe.cautious:
            raise RunError(*error.args) from None
        with self._lock:
            return self._settle(shapes, self._cautious(shapes))

    def mend(self, variant: Variant) -> None:
        """Its entry in the cache was written to while it was mapped."""
        with self._lock:
            if variant.watch is not None and not variant.watch.is_intact():
                variant.renew()

    def misfit(self, shapes: Shapes, cause: Error) -> InputError:
        pairs = ((port, shape) for port, shape in zip(self.outline.inputs, shapes) if not port.is_list)
        given = [f"{port.name!r} {describe_tensor(port.dtype, shape)}" for port, shape in pairs if shape is not None]
        listed = abridged(given, _MOST_INPUTS_NAMED)
        return InputError(f"the model cannot take the input{'s' * (len(given) > 1)} {listed}: {cause}")

    def _ties_hold(self, shapes: Shapes) -> bool:
        sizes = ({shape[axis] for index, axis in tie if (shape := shapes[index])} for tie in self.outline.ties)
        return all(len(found) <= 1 for found in sizes)

    def _hopeful(self, shapes: Shapes) -> Variant:
        try:
            return self._best(self._ranked(shapes, self._first.recipe.cautious), shapes)
        except InputError:
            return self._cautious(shapes)

    def _cautious(self, shapes: Shapes) -> Variant:
        recipe = self._ranked(shapes, cautious=True)
        if recipe not in self._variants:  # wrong shapes are far likelier than rare ones, and are not worth a compile
            self._variant(self._exact(shapes), shapes)
        try:
            return self._best(recipe, shapes)
        except InputError:
            return self._variant(self._exact(shapes), shapes)

    def _best(self, recipe: Recipe, shapes: Shapes) -> Variant:
        symbolic = self._variant(recipe, shapes)
        if self._may_gain_from_exact_shapes(symbolic):
            exact = self._variant(self._exact(shapes), shapes)
            if exact.outline.late_nodes < symbolic.outline.late_nodes:
                return exact
            self._exact_shapes_help = False
        return symbolic

    def _may_gain_from_exact_shapes(self, variant: Variant) -> bool:
        free = any(isinstance(dim, str) for port in variant.outline.inputs for dim in port.shape or ())
        return self._exact_shapes_help and free and variant.outline.late_nodes > 0

    def _ranked(self, shapes: Shapes, cautious: bool) -> Recipe:
        ports = zip(self.outline.inputs, shapes, self._open_ranks)
        ranks = tuple((port.name, (-1,) * len(shape)) for port, shape, open_ in ports if open_ and shape is not None)
        return self.base._replace(cautious=cautious, shapes=self.base.shapes + ranks)

    def _exact(self, shapes: Shapes) -> Recipe:
        ports = zip(self.outline.inputs, shapes)
        exact = dict(self.base.shapes) | {port.name: shape for port, shape in ports if shape is not None}
        return self.base._replace(cautious=True, shapes=tuple(exact.items()))

    def _variant(self, recipe: Recipe, shapes: Shapes) -> Variant:
        if recipe == self._first.recipe:
            return self._first
        try:
            variant = self._variants.pop(recipe, None) or Variant(self.workshop, recipe)
        except ModelError as error:
            self.workshop.source.data()  # raises if the fault is the file's, which was good when it was first read
            raise self.misfit(shapes, error) from None
        self._variants[recipe] = variant
        if len(self._variants) > _MOST_VARIANTS:
            dropped = self._variants.pop(next(iter(self._variants)))
            self.chosen = {shapes: kept for shapes, kept in self.chosen.items() if kept is not dropped}
        return variant

    def _settle(self, shapes: Shapes, variant: Variant) -> Variant:
        if len(self.chosen) >= _MOST_SHAPES:
            self.chosen = {}
        self.chosen[shapes] = variant.compile()
        for other in self.variants():
            other.drop_model()
        return variant
