"""Reads a model into the graphs that a compiled program holds, and refuses what needs Python."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from sporeling.aot.interface import HIGHEST_RANK
from sporeling.backends.cpu import CpuBackend
from sporeling.backends.cpu.target import Target
from sporeling.errors import Error, InputError, ModelError, UnsupportedError, abridged
from sporeling.formats import Model
from sporeling.graph import Array, Graph, TensorType
from sporeling.ops.custom import Custom
from sporeling.ops.late import Late
from sporeling.ops.symbolic import Dims
from sporeling.runtime.signature import Port
from sporeling.schedule import Choices
from sporeling.session import build, outlining, sizes
from sporeling.session.kernels import kernels_for
from sporeling.session.precision import Precision
from sporeling.session.source import ModelSource
from sporeling.session.variant import Recipe, as_declared, reporter
from sporeling.session.wishes import NodePrecisions, check_fit

_MOST_NODES_NAMED = 50


class Plans(NamedTuple):
    """As in a session, the first graph is hopeful. A second one takes the inputs that break its assumptions."""

    graphs: list[Graph]
    inputs: list[Port]
    outputs: list[Port]
    state: tuple[Array, ...]
    gap: str  # why there is no second graph, if one is called for


@dataclass
class Reader:
    source: ModelSource
    target: Target
    precision: Precision
    outputs: tuple[str, ...]

    def declared_inputs(self) -> list[Port]:
        return outlining.ports(as_declared(self._read))[0]

    def plans(self, shapes: Any) -> Plans:
        declared = None if shapes is None else self.declared_inputs()
        asked = {} if declared is None else sizes.checked_shapes(declared, shapes)
        try:
            recipe, model = as_declared(lambda how: (how, self._read(how)), Recipe(shapes=tuple(asked.items())))
        except ModelError as error:
            if not asked:
                raise
            raise InputError(f"the model cannot take the shapes {asked}: {error}") from None
        check_fit(self.precision, self.source, model.graph)
        inputs, outputs = outlining.ports(model)
        inputs = inputs if declared is None else [sizes.shown(port, asked) for port in declared]
        for port in inputs:
            if _is_tensor(port) and port.shape is None:
                raise UnsupportedError(
                    f"the rank of input {port.name!r} is open: give its shape, with -1 for a free size"
                )
        graphs, gap = [self._native(model, inputs, outputs)], ""
        if not recipe.cautious and _assumes(graphs[0]):
            try:
                graphs.append(self._native(self._read(recipe._replace(cautious=True)), inputs, outputs))
            except Error as error:
                gap = "needs NumPy" if isinstance(error, UnsupportedError) else f"fails: {error}"
        return Plans(graphs, inputs, outputs, model.state, gap)

    def _read(self, recipe: Recipe) -> Model:
        return build.read(self.source, recipe._replace(outputs=self.outputs), kernels_for(["cpu"]))

    def _native(self, model: Model, inputs: list[Port], outputs: list[Port]) -> Graph:
        reporter.get()("optimising", 0, 0)
        backend = CpuBackend(self.target)
        graph = build.optimised(model, NodePrecisions(self.precision, model.graph).wishes(Choices([backend])))
        _expect_native(graph, backend, any(isinstance(dim, str) for port in inputs for dim in port.shape or ()))
        _expect_tensors("input", inputs)
        _expect_tensors("output", outputs)
        variables = zip(graph.inputs[len(inputs) :], graph.outputs[len(outputs) :])
        if not all(isinstance(new.type, TensorType) and new.rank == old.rank <= HIGHEST_RANK for old, new in variables):
            raise UnsupportedError("the rank of one of the model's variables changes from run to run")
        return graph


def _assumes(graph: Graph) -> bool:
    graphs = (graph, *(inner for node in graph.walk() for inner in node.op.graphs))
    return bool(outlining.ties_of(graph.inputs)) or any(check.assumed for each in graphs for check in each.checks)


def _expect_native(graph: Graph, backend: CpuBackend, has_free_sizes: bool) -> None:
    refused: dict[str, None] = {}
    for node in graph.walk():
        if isinstance(node.op, Custom):
            refused[f"{node.name!r} ({node.op.kind}: it has a registered kernel)"] = None
        elif not isinstance(node.op, Dims) and (reason := backend.decline(node)):
            refused[f"{node.name!r} ({node.op.kind}: {reason})"] = None
    if refused:
        listed = abridged(list(refused), _MOST_NODES_NAMED)
        may_help = has_free_sizes and any(isinstance(node.op, Late) for node in graph.walk())
        hint = "; fixing the shapes of the inputs may help" * may_help
        raise UnsupportedError(f"cannot compile the model, because these nodes need NumPy or Python: {listed}{hint}")


def _expect_tensors(side: str, ports: list[Port]) -> None:
    for port in ports:
        if not _is_tensor(port) or port.shape is None or len(port.shape) > HIGHEST_RANK:
            expected = f"tensors of numbers with at most {HIGHEST_RANK} axes"
            raise UnsupportedError(
                f"{side} {port.name!r} is {port.describe()}, and the C interface has only {expected}"
            )


def _is_tensor(port: Port) -> bool:
    return port.dtype is not None and not (port.dtype.hasobject or port.is_list or port.is_optional)
