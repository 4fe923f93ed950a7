"""The way of one run: from the caller's inputs to a plan for their shapes, and on to the results."""

from __future__ import annotations

from _thread import get_ident
from typing import TYPE_CHECKING, Any

from numpy import ndarray

from sporeling.errors import AssumptionFailed, Error, InputError, MisfitOutput
from sporeling.runtime import watchdog
from sporeling.runtime.context import Context
from sporeling.runtime.forking import Turn
from sporeling.runtime.gate import Gate
from sporeling.runtime.program import Timing
from sporeling.runtime.signature import Port
from sporeling.session import options
from sporeling.session.planner import Planner, Shapes
from sporeling.session.plans import Plans
from sporeling.session.source import ModelSource
from sporeling.session.variant import Variant

if TYPE_CHECKING:
    from sporeling.runtime.arena import Arena
    from sporeling.runtime.destinations import Destinations
    from sporeling.session.callbacks import Watcher

_READY = 0x101  # NumPy's flags for C-contiguous and aligned


class Running:
    """The part of a `Session` that runs it."""

    def __init__(self, source: ModelSource, plans: Plans, gate: Gate, arena: Arena | None) -> None:
        self._source, self._plans, self._gate = source, plans, gate
        outline = plans.main.outline
        self._latest: Variant | None = None
        self._expected = [(port.name, None if _needs_a_look(port) else port.dtype) for port in outline.inputs]
        self._state = list(outline.state)
        self._turn = arena._turn if arena else Turn("the model's variables") if self._state else None

    def _run(
        self,
        feeds: Any,
        timeout: float | None,
        timings: list[Timing] | None,
        out: Any = None,
        steer: Any = None,
        outputs: Any = None,
        watcher: Watcher | None = None,
    ) -> dict[str, Any]:
        """With `timings`, the run is profiled, and the list receives one for each step of the plan.

        `steer` is called with the run's context, and with None before that context may serve another run.
        """
        # This is on the path of models that take microseconds: the usual case makes few calls.
        idle = self._gate.idle
        try:
            context = idle.pop()
        except IndexError:
            with self._source.named_in_errors():
                idle, context = self._gate.admit()
        try:
            context.thread = get_ident()
            if context.words[0]:
                context.reset()
            if steer is not None:
                steer(context)
            planner = self._plans.main
            names = planner.output_names
            if outputs is not None or watcher is not None:
                context.watcher, (planner, names) = watcher, self._plans.for_run(outputs, has_callbacks=bool(watcher))
            arguments, shapes, has_residents = self._arguments(feeds)
            if has_residents or out is not None:
                from sporeling.runtime.destinations import Destinations

                out = Destinations(out, names, planner.output_names, arguments)
            variant = planner.chosen.get(shapes) or self._plans.choose(planner, shapes)
            if timeout is not None:
                context.set_timeout(options.checked_timeout(timeout))
            if self._turn is None:
                results = self._attempt(planner, variant, arguments, shapes, context, timings, out)
            else:
                with self._turn:
                    results = self._attempt(planner, variant, arguments + self._state, shapes, context, timings, out)
                    self._state = results[len(planner.output_names) :]
            given = dict(zip(planner.output_names, results))
            return given if outputs is None else {name: given[name] for name in names}
        except Error as error:
            self._source.name_in(error)
            raise
        finally:
            try:
                if steer is not None:
                    steer(None)
                if timeout is not None:
                    context.reset()
            finally:
                context.watcher, context.thread = None, 0
                idle.append(context)

    def _arguments(self, feeds: Any) -> tuple[list[Any], Shapes, bool]:
        by_name = type(feeds) is dict
        if (by_name or type(feeds) is list) and len(feeds) == len(self._expected):
            arguments: list[Any] = []
            shapes: Shapes = ()
            for name, dtype in self._expected:
                x = feeds.get(name) if by_name else feeds[len(arguments)]
                if type(x) is not ndarray or dtype is None or x.dtype != dtype or x.flags.num & _READY != _READY:
                    break
                arguments.append(x)
                shapes += (x.shape,)
            else:
                return arguments, shapes, False
        from sporeling.runtime.feeds import to_run

        return to_run(self._plans.main.outline.inputs, feeds)

    def _attempt(
        self,
        planner: Planner,
        variant: Variant,
        arguments: list[Any],
        shapes: Shapes,
        context: Context,
        timings: list[Timing] | None,
        out: Destinations | None,
    ) -> list[Any]:
        """Run `variant`, and if these inputs break its assumptions, one that makes none."""
        self._latest = variant
        if (watch := variant.watch) is not None and not watch.is_intact():
            planner.mend(variant)
        if context.plan is not variant:
            context.turn_to(variant)
        watched = variant.has_control_flow or context.has_timeout
        try:
            if watched:
                watchdog.watch(context)
            if context.watcher is not None:
                context.watcher.follow(variant.program.steps)
            if out is not None:
                return out.run(variant.program, arguments, context)
            if timings is None:
                return variant.program.run(arguments, context)
            results, timings[:] = variant.program.profile(arguments, context)
            return results
        except InputError as error:
            if context.watcher is not None and context.watcher.has_raised:
                raise
            raise planner.misfit(shapes, error) from None
        except MisfitOutput as error:
            assert out is not None
            raise out.misfit(error) from None
        except AssumptionFailed as error:
            successor = planner.recover(variant, shapes, error)
        finally:
            if watched:
                watchdog.release(context)
        return self._attempt(planner, successor, arguments, shapes, context, timings, out)


def _needs_a_look(port: Port) -> bool:
    """Whether an array of the right element type may still be wrong."""
    return port.is_list or port.dtype is None or port.dtype.hasobject
