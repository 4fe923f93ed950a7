"""A loaded model, ready to run."""

from __future__ import annotations

import _thread
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy import ndarray

from sporeling.errors import AssumptionFailed, Error, InputError, RunError
from sporeling.runtime import watchdog
from sporeling.runtime.context import Context
from sporeling.runtime.program import Step, Timing
from sporeling.runtime.resident import MisfitOutput, Resident, checked_out, run_resident
from sporeling.runtime.signature import Port
from sporeling.session.devices import Devices
from sporeling.session.options import checked_parallel_branches, checked_threads, checked_timeout
from sporeling.session.planner import Planner, Shapes
from sporeling.session.precision import checked_precision
from sporeling.session.source import ModelSource
from sporeling.session.variant import Variant

if TYPE_CHECKING:
    from sporeling.schedule import Backend

    Device = str | tuple[str, Mapping[str, Any]] | Backend

__all__ = ["Plan", "Session"]

Feeds = Mapping[str, Any] | Sequence[Any]

_READY = 0x101  # NumPy's flags for C-contiguous and aligned


class Plan(NamedTuple):
    """How a model runs."""

    steps: tuple[Step, ...]


class Session:
    """Loads a model, plans it for this machine, and runs it.

    `model` is a path or the bytes of an ONNX, TFLite, MindIR or `.ms` file. `threads` defaults to the cores that this
    process may use. Each node goes to the first of `devices` that takes it; with "cpu", NumPy takes what is left.
    `pin` gives some nodes, by name or by a pattern such as "/head/*", a device to try before those.
    `precision` is "fp32", "fp16", "bf16" or "int8", a dict from names or patterns to those, or the path of a plan file.
    `signature` picks one of the entries of a TFLite model by its key.
    Independent branches run side by side where that is quicker; `parallel_branches` forces that or turns it off.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes | bytearray | memoryview,
        *,
        threads: int | None = None,
        precision: str | Mapping[str, str] | os.PathLike[str] = "fp32",
        devices: Sequence[Device] = ("cpu",),
        pin: Mapping[str, Device] | None = None,
        signature: str | None = None,
        parallel_branches: bool | None = None,
    ) -> None:
        self._threads = checked_threads(threads)
        self._parallel_branches = checked_parallel_branches(parallel_branches)
        wanted = checked_precision(precision)
        options = wanted, Devices(devices, pin, self._threads, wanted.default)
        self._source = ModelSource(model, signature)
        try:
            self._planner = Planner(self._source, *options)
        except Error as error:
            self._source.name_in(error)
            raise
        outline = self._planner.outline
        self._latest: Variant | None = None
        self._expected = [(port.name, None if _needs_a_look(port) else port.dtype) for port in outline.inputs]
        self._output_names = [port.name for port in outline.outputs]
        self._state = list(outline.state)
        self._state_lock = _thread.allocate_lock()
        self._contexts: list[Context] = []
        self._idle: list[Context] = []

    @property
    def inputs(self) -> list[Port]:
        """Each has a `name`, a `dtype` and a `shape`, in which a free dimension is a `str`."""
        return list(self._planner.outline.inputs)

    @property
    def outputs(self) -> list[Port]:
        """As `inputs`, in the order of the results of `run`."""
        return list(self._planner.outline.outputs)

    @property
    def metadata(self) -> dict[str, str]:
        """What the file says about itself, such as its producer, and the entries that its author added."""
        return dict(self._planner.outline.metadata)

    @property
    def _header(self) -> dict[str, Any]:
        return self._planner.outline.header

    @property
    def plan(self) -> Plan:
        """The plan of the latest run; before the first, the plan for the inputs as the file declares them."""
        try:
            return Plan((self._latest or self._planner.general()).program.steps)
        except Error as error:
            self._source.name_in(error)
            raise

    def run(
        self, feeds: Feeds, *, timeout: float | None = None, out: Mapping[str, Resident] | None = None
    ) -> dict[str, Any]:
        """Run the model on a dict of inputs, or a list in the order of `inputs`. The caller owns the results.

        Any number of threads may call this at once. After `timeout` seconds the run ends with a `RunError`.
        An input may be a `sporeling.opencl.Tensor`, and `out` gives such tensors for outputs to go to.
        """
        return self._run(feeds, timeout, None, out)

    def cancel(self) -> None:
        """End the runs that are under way, each with a `RunError`. Later runs are not affected."""
        for context in self._contexts:
            context.stop(RunError("the run was cancelled"))

    def __repr__(self) -> str:
        ports = (", ".join(f"{port.name}: {port.describe()}" for port in side) for side in (self.inputs, self.outputs))
        return "<sporeling.Session {}({}) -> ({})>".format(self._source.label, *ports)

    def _run(
        self, feeds: Any, timeout: float | None, timings: list[Timing] | None, out: Any = None, steer: Any = None
    ) -> dict[str, Any]:
        """With `timings`, the run is profiled, and the list receives one for each step of the plan.

        `steer` is called with the run's context, and with None before that context may serve another run.
        """
        # This is on the path of models that take microseconds: the usual case makes few calls.
        try:
            context = self._idle.pop()
        except IndexError:
            self._contexts.append(context := Context(self._threads, self._parallel_branches))
        if context.words[0]:
            context.reset()
        try:
            if steer is not None:
                steer(context)
            arguments, shapes, has_residents = self._arguments(feeds)
            if has_residents or out is not None:
                out = checked_out({} if out is None else out, self._output_names, arguments)
            variant = self._planner.chosen.get(shapes) or self._planner.choose(shapes)
            if timeout is not None:
                context.set_timeout(checked_timeout(timeout))
            if not self._state:
                results = self._attempt(variant, arguments, shapes, context, timeout, timings, out)
            else:
                with self._state_lock:
                    results = self._attempt(variant, arguments + self._state, shapes, context, timeout, timings, out)
                    self._state = results[len(self._output_names) :]
            return dict(zip(self._output_names, results))
        except Error as error:
            self._source.name_in(error)
            raise
        finally:
            if steer is not None:
                steer(None)
            if timeout is not None:
                context.reset()
            self._idle.append(context)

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
        from sporeling.runtime.feeds import shape_of, to_arguments

        ports = self._planner.outline.inputs
        arguments = to_arguments(ports, feeds)
        return arguments, tuple(map(shape_of, ports, arguments)), any(isinstance(x, Resident) for x in arguments)

    def _attempt(
        self,
        variant: Variant,
        arguments: list[Any],
        shapes: Shapes,
        context: Context,
        timeout: float | None,
        timings: list[Timing] | None,
        out: dict[int, Resident] | None,
    ) -> list[Any]:
        """Run `variant`, and if these inputs break its assumptions, one that makes none."""
        self._latest = variant
        watched = variant.has_control_flow or timeout is not None
        try:
            if watched:
                watchdog.watch(context)
            if out is not None:
                return run_resident(variant.program, arguments, context, out)
            if timings is None:
                return variant.program.run(arguments, context)
            results, timings[:] = variant.program.profile(arguments, context)
            return results
        except InputError as error:
            raise self._planner.misfit(shapes, error) from None
        except MisfitOutput as error:
            raise error.named({tensor: self._output_names[place] for place, tensor in (out or {}).items()}) from None
        except AssumptionFailed as error:
            successor = self._planner.recover(variant, shapes, error)
        finally:
            if watched:
                watchdog.release(context)
        return self._attempt(successor, arguments, shapes, context, timeout, timings, out)


def _needs_a_look(port: Port) -> bool:
    """Whether an array of the right element type may still be wrong."""
    return port.is_list or port.dtype is None or port.dtype.hasobject
