"""A loaded model, ready to run."""

from __future__ import annotations

import os
from _weakref import proxy
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from sporeling.errors import RunError
from sporeling.runtime.context import Context
from sporeling.runtime.forking import abandon
from sporeling.runtime.gate import Gate
from sporeling.runtime.program import Step
from sporeling.runtime.records import Record
from sporeling.runtime.signature import Port
from sporeling.session import options
from sporeling.session.devices import Devices
from sporeling.session.planner import Planner
from sporeling.session.plans import Plans
from sporeling.session.precision import checked_precision
from sporeling.session.running import Running
from sporeling.session.source import ModelSource
from sporeling.session.variant import Workshop

if TYPE_CHECKING:
    from sporeling.runtime.arena import Arena
    from sporeling.schedule import Backend
    from sporeling.session.callbacks import Callback

    Device = str | tuple[str, Mapping[str, Any]] | Backend

__all__ = ["Plan", "Session"]

Feeds = Mapping[str, Any] | Sequence[Any]
Shape = Sequence[int | str | None]


class Plan(Record):
    """How a model runs."""

    steps: tuple[Step, ...]


class Session(Running):
    """Loads a model, plans it for this machine, and runs it.

    `model` is a path or the bytes of an ONNX, TFLite, MindIR or `.ms` file. `threads` defaults to the cores that this
    process may use. Each node goes to the first of `devices` that takes it; with "cpu", NumPy takes what is left.
    `pin` gives some nodes, by name or by a pattern such as "/head/*", a device to try before those.
    `precision` is "fp32", "fp16", "bf16" or "int8", a dict from names or patterns to those, or the path of a plan file.
    `signature` picks one of the entries of a TFLite model by its key.
    Independent branches run side by side where that is quicker; `parallel_branches` forces that or turns it off.
    `cores` binds the work to a list of cores, or to the "big" or "middle" ones, and makes their number the default of
    `threads`.
    `outputs` names tensors or nodes to give in place of the model's outputs. Sessions with one `arena` share memory.
    `config` is the path of a MindSpore Lite configuration file.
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
        cores: Iterable[int] | str | None = None,
        outputs: Sequence[str] | None = None,
        arena: Arena | None = None,
        config: str | os.PathLike[str] | None = None,
    ) -> None:
        self._cores = options.checked_cores(cores)
        self._threads = options.checked_threads(threads, self._cores)
        self._parallel_branches = options.checked_parallel_branches(parallel_branches)
        arena = options.checked_arena(arena)
        names = () if outputs is None else options.checked_outputs(outputs)
        wanted = checked_precision(precision)
        chosen = Devices(devices, pin, self._threads, wanted.default, self._parallel_branches)
        source = ModelSource(model, signature)
        if (configured := options.checked_config(config)) is not None:
            configured.locate(source)
            wanted = configured.hinting(wanted)
        self._options = {  # what a pickle gives again
            "threads": threads,
            "devices": devices,
            "pin": pin,
            "signature": signature,
            "parallel_branches": parallel_branches,
            "cores": cores if self._cores is None or isinstance(cores, str) else list(self._cores.numbers),
            "outputs": names or None,
            "arena": arena,
            "config": configured and configured.to_record(),
        }
        with source.named_in_errors():
            plans = Plans(Workshop(source, wanted, chosen), names)
        gate = Gate(partial(Context, self._threads, self._parallel_branches, self._cores, arena))
        super().__init__(source, plans, gate, arena)
        if chosen.have_drivers:
            self._gate.repair = partial(Session._reopen_devices, proxy(self))
        if configured is not None:
            configured.finish(self)

    @property
    def inputs(self) -> list[Port]:
        """Each has a `name`, a `dtype` and a `shape`, in which a free dimension is a `str`."""
        return list(self._plans.inputs)

    @property
    def outputs(self) -> list[Port]:
        """As `inputs`, in the order of the results of `run`."""
        return list(self._plans.outputs)

    @property
    def weights(self) -> list[Port]:
        """The constant tensors that `update_weights` takes, each with its `name`, `dtype` and `shape`."""
        from sporeling.session.weights import ports_of

        with self._source.named_in_errors():
            self._gate.check_open()
            return list(ports_of(self._plans.workshop).values())

    @property
    def metadata(self) -> dict[str, str]:
        """What the file says about itself, such as its producer, and the entries that its author added."""
        return dict(self._planner.outline.metadata)

    @property
    def plan(self) -> Plan:
        """The plan of the latest run; before the first, the plan for the inputs as they stand."""
        with self._source.named_in_errors():
            return Plan((self._latest or self._planner.general()).program.steps)

    def run(
        self,
        feeds: Feeds,
        *,
        timeout: float | None = None,
        out: Feeds | None = None,
        outputs: Sequence[str] | None = None,
        before: Callback | None = None,
        after: Callback | None = None,
    ) -> dict[str, Any]:
        """Run the model on a dict of inputs, or a list in the order of `inputs`. The caller owns the results.

        Any number of threads may call this at once. After `timeout` seconds the run ends with a `RunError`.
        `out` gives arrays for results to go to. `outputs` names the tensors or nodes to give, inner ones too.
        `before(step, inputs)` and `after(step, outputs)` see each step of the plan; False from one ends the run.
        """
        if before is None and after is None:
            return self._run(feeds, timeout, None, out, None, outputs)
        from sporeling.session.callbacks import Watcher

        return self._run(feeds, timeout, None, out, None, outputs, Watcher(before, after))

    def resize(self, shapes: Mapping[str, Shape] | Sequence[Shape | None]) -> None:
        """Give inputs new shapes, also those that the file declares as fixed. A size of -1 is free.

        If the graph cannot take them, nothing changes. A change waits for the runs that are under way.
        """
        with self._source.named_in_errors():
            self._gate.check_outside()
            self._gate.check_open()
            changes = self._plans.checked_shapes(shapes)
            if not self._plans.has_shapes(changes):
                with self._gate.alone():
                    self._adopt(self._plans.resized(changes))

    def update_weights(self, weights: Mapping[str, Any]) -> None:
        """Replace weights by name with copies of these arrays, which have the file's layout and element type.

        If the graph cannot take one of them, nothing changes. It waits for the runs that are under way.
        """
        from sporeling.session.weights import carried_state, updated

        with self._source.named_in_errors(), self._gate.alone():
            plans = updated(self._plans, weights)
            self._state = carried_state(self._state, self._plans, plans)
            self._adopt(plans)

    def cancel(self) -> None:
        """End the runs that are under way, each with a `RunError`. Later runs are not affected."""
        for context in self._gate.contexts:
            context.stop(RunError("the run was cancelled"))

    def close(self) -> None:
        """Wait for the runs that are under way, and release the code, the weights, the memory and the file."""
        with self._gate.alone(closing=True):
            self._plans.close()
            self._source.close()
            self._latest, self._state, self._turn, self._options = None, [], None, {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        from sporeling.session import pickling

        with self._source.named_in_errors():
            return pickling.record_of(self)

    def __setstate__(self, record: dict[str, Any]) -> None:
        from sporeling.session import pickling

        pickling.restore(self, record)

    def __repr__(self) -> str:
        ports = (", ".join(f"{port.name}: {port.describe()}" for port in side) for side in (self.inputs, self.outputs))
        return "<sporeling.Session {}({}) -> ({})>".format(self._source.label, *ports)

    @property
    def _planner(self) -> Planner:
        self._gate.check_open()
        return self._plans.main

    @property
    def _header(self) -> dict[str, Any]:
        return self._planner.outline.header

    def _adopt(self, plans: Plans) -> None:
        """Call it inside `self._gate.alone()`."""
        if plans.main is not self._plans.main:
            self._latest = None
            self._gate.forget()
        self._plans = plans

    def _reopen_devices(self) -> None:
        plans = self._plans
        abandon(plans)
        plans.workshop.devices.after_fork()
        self._plans, self._latest = plans.anew(plans.workshop), None
