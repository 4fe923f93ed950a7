"""Finds the variables that last from run to run, and their first values."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from sporeling.errors import InputError, ModelError, RunError
from sporeling.formats.tflite.file import Subgraph, Tensor, blaming
from sporeling.formats.tflite.scope import Scope
from sporeling.formats.tflite.table import TABLE, subgraphs_of
from sporeling.graph import Array, Graph, TensorType
from sporeling.graph.dims import estimate, symbol
from sporeling.limits import allowance, expect_modest
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.control import stop_check
from sporeling.ops.interpret import interpret


def declare_variables(b: GraphBuilder, scope: Scope, subgraphs: Sequence[Subgraph]) -> tuple[Array, ...]:
    """Make each variable an input of `b`, fill the hash tables, and give the variables' first values."""
    declared: dict[Hashable, list[Tensor]] = {}
    for subgraph in subgraphs:
        for key, tensor in _uses(subgraph):
            declared.setdefault(key, []).append(tensor)

    # What CALL_ONCE runs takes no inputs, so it runs here.
    setup = GraphBuilder()
    scope.variables = {
        key: setup.constant(_blank(tensors[0], subgraphs[0].file.size)) for key, tensors in declared.items()
    }
    calls = (op for subgraph in subgraphs for op in subgraph.operators if op.kind == "CALL_ONCE")
    for initialiser in dict.fromkeys(callee for op in calls for callee in subgraphs_of(op)):
        scope.call(setup, initialiser, [])
    first = _first_values(setup.finish(list(scope.variables.values())))

    for key, array in zip(list(scope.variables), first):
        shapes = [t.signature for t in declared.get(key, ()) if len(t.signature) == array.ndim]
        dims = (lengths[0] if len(set(lengths)) == 1 else symbol() for lengths in zip(array.shape, *shapes))
        scope.variables[key] = b.input(TensorType(array.dtype, tuple(dims)), getattr(key, "name", ""))
    return tuple(first)


def _first_values(setup: Graph) -> list[Array]:
    """No timeout can end this run, so it is held to the limits of the reading."""
    work = 0
    for node in setup.walk():
        types = [value.type for value in node.inputs + node.outputs]
        if all(isinstance(type_, TensorType) for type_ in types):
            work += estimate(node.op.flops(*types[: len(node.inputs)]) + sum(y.size for y in node.outputs))
    budget = allowance()

    def enter() -> None:
        budget.steps.spend(1)
        budget.folded_work.spend(work)

    token = stop_check.set(enter)
    try:
        enter()
        return interpret(setup, [])
    except (InputError, RunError) as error:
        raise ModelError(f"the model's initialisation fails: {error}") from error
    finally:
        stop_check.reset(token)


def _uses(subgraph: Subgraph) -> Iterator[tuple[Hashable, Tensor]]:
    """Each variable that the subgraph names, with a tensor that holds a value of it."""
    yield from ((t, t) for t in subgraph.tensors if t.is_variable and t not in subgraph.inputs)
    handles: dict[Tensor | None, Hashable] = {}
    for op in subgraph.operators:
        if op.kind == "VAR_HANDLE" and op.outputs:
            row = TABLE[op.kind]
            handles[op.outputs[0]] = row.translate(None, None, **row.options(op))
        elif op.kind in ("READ_VARIABLE", "ASSIGN_VARIABLE") and op.inputs and op.inputs[0] in handles:
            yield from ((handles[op.inputs[0]], tensor) for tensor in [*op.inputs[1:], *op.outputs] if tensor)


def _blank(tensor: Tensor, file_size: int) -> Array:
    with blaming(f"variable {tensor.name!r}"):
        expect_modest(tensor.shape, tensor.dtype, file_size)
        zeros = np.zeros(tensor.shape, tensor.dtype)
        return zeros + tensor.quantization.zero if tensor.quantization else zeros
