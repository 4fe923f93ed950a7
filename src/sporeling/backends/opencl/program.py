"""Runs a subgraph on a device: everything is enqueued, and then there is one wait."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from sporeling.backends.lowering.costs import cost_of
from sporeling.backends.opencl.device import Device, failing_as, refuse_after_fork
from sporeling.backends.opencl.lane import Lane
from sporeling.backends.opencl.lowering import FAULT_WORDS, Lowered
from sporeling.backends.opencl.memory import Layout, Sizes
from sporeling.backends.opencl.tensor import Tensor
from sporeling.errors import RunError
from sporeling.graph import Array
from sporeling.graph.dims import LARGEST, evaluate
from sporeling.ops.interpret import Symbols, bind_shapes, run_checks
from sporeling.ops.symbolic import Bind
from sporeling.runtime.context import Context
from sporeling.runtime.program import Step, Timing
from sporeling.runtime.resident import Resident

_MOST_SIZES = 64
_NO_FAULT = np.zeros(FAULT_WORDS, np.int32)


class OpenClProgram:
    """Keeps none of the graph's nodes, so that the weights lie on the device only."""

    def __init__(self, device: Device, lowered: Lowered) -> None:
        graph = lowered.graph
        self.steps = tuple(
            Step(step.name, tuple(node.op.kind for node in step.nodes), "opencl", "fp16" if step.is_half else "fp32")
            for step in lowered.steps
        )
        self._device, self._layout = device, Layout(lowered)
        self._inputs, self._outputs, self._fault = lowered.inputs, lowered.outputs, lowered.fault
        self._values, self._parameters, self._checks = graph.inputs, graph.parameters, graph.checks
        self._output_dtypes = [value.dtype for value in graph.outputs]
        self._binds = [(graph.inputs.index(n.inputs[0]), n.op.binds) for n in graph.nodes if isinstance(n.op, Bind)]
        self._complaints = [(f"node {n.name!r} ({n.op.kind})", n.inputs[1].dtype) for n in lowered.complaints]
        self._costs = [(len(step.launches), *cost_of(step.nodes)) for step in lowered.steps]
        self._constants = {}
        for buffer in self._layout.constants:
            assert buffer.data is not None
            self._constants[buffer], buffer.data = device.constant(buffer.data), None
        self._sizes: dict[Any, Sizes] = {}

    def run(self, arguments: Sequence[Any], context: Context) -> list[Any]:
        return self._run(arguments, context, {}, None)

    def run_resident(self, arguments: Sequence[Any], context: Context, out: Mapping[int, Resident]) -> list[Any]:
        return self._run(arguments, context, out, None)

    def profile(self, arguments: Sequence[Any], context: Context) -> tuple[list[Any], list[Timing]]:
        timings: list[Timing] = []
        return self._run(arguments, context, {}, timings), timings

    def _run(
        self, arguments: Sequence[Any], context: Context, out: Mapping[int, Any], timings: list[Timing] | None
    ) -> list[Any]:
        refuse_after_fork(RunError)
        with failing_as(RunError, f"run on {self._device.description}"):
            sizes = self._sizes_for(arguments)
            for place, tensor in out.items():
                tensor.expect(self._output_dtypes[place], sizes.output_shapes[place])
            residents = {buffer: x for buffer, x in zip(self._inputs, arguments) if isinstance(x, Tensor)}
            residents.update((self._outputs[place], tensor) for place, tensor in out.items())
            bound = {buffer: x.memory for buffer, x in residents.items() if x.stands_in_on(self._device)}
            lane = self._lane(context, is_timed=timings is not None)
            try:
                lane.prepare(sizes, bound)
                for buffer, x in zip(self._inputs, arguments):
                    if buffer not in residents:
                        lane.upload(buffer, x)
                    elif buffer not in bound:
                        x.copy_to(lane.memory[buffer], self._device, lane.queue)
                if self._complaints:
                    lane.upload(self._fault, _NO_FAULT)
                events = lane.launch(sizes, context)
                results = []
                for place, (buffer, dtype) in enumerate(zip(self._outputs, self._output_dtypes)):
                    if place in out and buffer not in bound:
                        out[place].copy_from(lane.memory[buffer], self._device, lane.queue)
                    results.append(out.get(place) or lane.download(buffer, np.empty(sizes.output_shapes[place], dtype)))
                fault = lane.download(self._fault, _NO_FAULT.copy()) if self._complaints else _NO_FAULT
            except MemoryError as error:
                raise RunError(str(error)) from None
            finally:
                lane.wait()
            if timings is not None:
                timings += self._timings(events, sizes)
        context.check()
        if fault[0]:
            raise self._bad_index(fault)
        return results

    def _lane(self, context: Context, *, is_timed: bool) -> Lane:
        lanes: WeakKeyDictionary[OpenClProgram, Lane] = context.scratch.setdefault(
            (Lane, is_timed), WeakKeyDictionary()
        )
        if self not in lanes:
            lanes[self] = Lane(self._device, self._layout, self._constants, is_timed=is_timed)
        return lanes[self]

    def _sizes_for(self, arguments: Sequence[Any]) -> Sizes:
        sources = (arguments[place] for place, _ in self._binds)
        given = [tuple((x.read() if isinstance(x, Resident) else x).ravel().tolist()) for x in sources]
        key = (*(x.shape for x in arguments), *given)
        if (sizes := self._sizes.get(key)) is None:
            symbols: Symbols = {}
            bind_shapes(self._parameters, self._values, arguments, symbols)
            waiting = run_checks(self._checks, symbols, from_inputs=True)
            for (_, targets), numbers in zip(self._binds, given):
                symbols.update(zip(targets, (max(-LARGEST, min(number, LARGEST)) for number in numbers)))
                waiting = run_checks(waiting, symbols, from_inputs=False)
            if len(self._sizes) >= _MOST_SIZES:
                self._sizes = {}
            sizes = self._sizes[key] = self._layout.sizes(symbols)
        return sizes

    def _bad_index(self, fault: Array) -> RunError:
        node, dtype = self._complaints[fault[0] - 1]
        index = fault.view(f"{dtype.kind}8")[1]
        return RunError(f"{node}: index {index} is out of range for an axis of length {fault[1]}")

    def _timings(self, events: list[Any], sizes: Sizes) -> list[Timing]:
        spans = (0 if event is None else event.profile.end - event.profile.start for event in events)
        return [
            Timing(sum(islice(spans, count)) * 1e-9, 1, evaluate(flops, sizes.symbols), evaluate(moved, sizes.symbols))
            for count, flops, moved in self._costs
        ]
