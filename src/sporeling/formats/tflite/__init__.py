"""Reads TFLite (LiteRT) models."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from sporeling.errors import InputError, ModelError, UnsupportedError
from sporeling.formats.model import Model, ReadOptions, Source, UnsupportedOperators
from sporeling.formats.names import Names
from sporeling.formats.tflite.file import Cut, File, Subgraph, Tensor, blaming
from sporeling.formats.tflite.scope import Item, Scope, values
from sporeling.formats.tflite.state import declare_variables
from sporeling.formats.tflite.table import TABLE, reachable
from sporeling.formats.weights import StoredWeights
from sporeling.graph import Check, TensorType, Type, UnknownType, Value
from sporeling.graph.dims import symbol
from sporeling.ops.builder import GraphBuilder


def operator_names() -> list[str]:
    _fill_the_table()
    return sorted(TABLE)


def read(source: Source, options: ReadOptions) -> Model:
    _fill_the_table()
    file = File(source.data)
    if not isinstance(options.signature, Cut | None) and options.signature not in list(file.signatures):
        raise InputError(f"the model has no signature {options.signature!r}; it has {list(file.signatures)}")
    entry = file.signature(options.signature)
    subgraphs = reachable([entry.subgraph])
    counts = dict(Counter(op.kind for subgraph in subgraphs for op in subgraph.operators))
    sources, targets = _by_name(entry.inputs), _by_name(entry.outputs)
    inputs = {name: _declared(name, t, entry.subgraph, options.shapes.get(name)) for name, t in sources.items()}
    facts: dict[str, Any]
    if unknown := {kind: nodes for kind, nodes in _unsupported(subgraphs).items() if kind not in options.kernels}:
        outputs = {name: _declared(name, tensor, entry.subgraph) for name, tensor in targets.items()}
        facts = {"inputs": inputs, "outputs": outputs, "metadata": file.metadata, "operators": counts}
        raise UnsupportedOperators.of(unknown, format="tflite", **facts)

    weights = StoredWeights(options.weights)
    for subgraph in subgraphs:
        given = set(subgraph.inputs)
        for tensor in subgraph.tensors:
            if not tensor.is_variable and tensor not in given:
                tensor.declare_in(weights)
    if options.only_weights:
        return Model.of_weights("tflite", weights)
    b, scope = GraphBuilder(cautious=options.cautious), Scope(kernels=options.kernels)
    known: dict[Tensor, Item] = {tensor: b.input(inputs[name], name) for name, tensor in sources.items()}
    names = Names(b, options)
    Names.note(b, "", ((name, known[tensor]) for name, tensor in sources.items()))
    state = declare_variables(b, scope, subgraphs)
    before = dict(scope.variables)

    results = names.outputs(dict(zip(targets, values(scope.run(b, entry.subgraph, known, list(targets.values()))))))
    if not results and not state:
        raise ModelError("the model has no outputs")
    after = [_like(b, scope.variables[key], old) for key, old in before.items()]
    outputs = {name: result.type for name, result in results.items()}
    graph, size = b.finish([*results.values(), *after]), sum(file.weight_bytes.values())
    variables = [key.key if isinstance(key, Tensor) else repr(key) for key in before]
    facts = {"weight_bytes": size, "weights": weights, "header": {"variables": variables}}
    return Model("tflite", graph, inputs, outputs, state, file.metadata, counts, **facts)


def _fill_the_table() -> None:
    """Not at import: with a cached program, the drop-in for LiteRT needs only the file's tables."""
    import sporeling.formats.tflite.operators  # noqa: F401


def _unsupported(subgraphs: Sequence[Subgraph]) -> dict[str, list[str]]:
    nodes: dict[str, list[str]] = {}
    for op in (op for subgraph in subgraphs for op in subgraph.operators if op.kind not in TABLE):
        nodes.setdefault(op.kind, []).append(op.name)
    return nodes


def _declared(name: str, tensor: Tensor, subgraph: Subgraph, shape: tuple[int, ...] | None = None) -> Type:
    if shape is None:
        shape = tensor.signature
        if not shape and not tensor.has_rank and any(other.has_rank for other in subgraph.tensors):
            return UnknownType(tensor.dtype)
    dims = (symbol(f"{name}_{axis}") if dim == -1 else dim for axis, dim in enumerate(shape))
    return TensorType(tensor.dtype, tuple(dims))


def _by_name(ports: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Nothing keeps two tensors from sharing a name."""
    named: dict[str, Tensor] = {}
    for name, tensor in ports:
        while name in named:
            name = f"{name}_{len(named)}"
        named[name] = tensor
    return named


def _like(b: GraphBuilder, new: Value, old: Value) -> Value:
    """A variable's value after a run must be one that the next run can start from."""
    b.origin = old.name
    with blaming(f"variable {old.name!r}"):
        if new.dtype != old.dtype or (not new.is_unknown and new.rank != old.rank):
            raise UnsupportedError(f"it changes from {old.type} to {new.type}")
        for axis, (given, fixed) in enumerate(zip(() if new.is_unknown else new.shape, old.shape)):
            if isinstance(fixed, int):
                b.require(Check(given, "==", fixed, f"dimension {axis} of its new value"))
    return new
