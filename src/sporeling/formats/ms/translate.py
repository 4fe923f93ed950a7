"""Translates a `Program` into a `Model`: its inputs, outputs and state."""

from __future__ import annotations

from typing import Any

from sporeling.errors import ModelError
from sporeling.formats.model import Model, ReadOptions
from sporeling.formats.ms.closures import Choice, Closure, map_leaves
from sporeling.formats.ms.functions import Translator, cast_any_rank, read_variables
from sporeling.formats.ms.program import Port, Program
from sporeling.formats.ms.table import as_value, describe
from sporeling.formats.names import Names
from sporeling.graph import ListType, TensorType, Value
from sporeling.graph.types import is_float, is_integer
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.numpy_math import widen, working_dtype


def translate(program: Program, options: ReadOptions, **facts: Any) -> Model:
    """`facts` are the fields of `Model` that only the file's reader knows."""
    if options.only_weights:
        return Model.of_weights(facts["format"], facts["weights"])
    b = GraphBuilder(cautious=options.cautious)
    translator = Translator(program, b, options.kernels)
    inputs = {port.name: port.type(options.shapes.get(port.name)) for port in program.inputs}
    if untyped := [port.name for port in program.inputs if port.dtype is None]:
        raise ModelError(f"input {untyped[0]!r} has no element type")
    if len(inputs) < len(program.inputs):
        raise ModelError(f"two inputs have one name, among {[port.name for port in program.inputs]}")
    given = [b.input(type_, name) for name, type_ in inputs.items()]
    names = Names(b, options)
    Names.note(b, "", zip(inputs, given))
    first_state = tuple(widen(program.constants[name]) for name in translator.variables)
    state = tuple(b.input(TensorType(array.dtype, array.shape)) for array in first_state)
    arguments = tuple(cast_any_rank(b, value, working_dtype(value.dtype)) for value in given)
    result, state = translator.run(b, program.entry, arguments, state)
    outputs = names.outputs(_outputs(b, read_variables(result, state), program.outputs))
    graph = b.finish([*outputs.values(), *state])
    types = {name: value.type for name, value in outputs.items()}
    return Model(graph=graph, inputs=inputs, outputs=types, state=first_state, **facts)


def _outputs(b: GraphBuilder, result: Any, ports: list[Port]) -> dict[str, Value]:
    leaves: list[Any] = []
    map_leaves(result, leaves.append)
    if isinstance(result, Closure | Choice) or len(leaves) != len(ports):
        raise ModelError(f"the model declares {len(ports)} outputs, and gives {describe(result)}")
    outputs: dict[str, Value] = {}
    for index, (port, leaf) in enumerate(zip(ports, leaves)):
        value = as_value(b, leaf)
        # Declared types are hints, trusted only for the width of a number.
        found = None if isinstance(value.type, ListType) else getattr(value.type, "dtype", None)
        if found and port.dtype and any(test(found) and test(port.dtype) for test in (is_float, is_integer)):
            value = cast_any_rank(b, value, port.dtype)
        name = port.name or f"output{index}"
        while name in outputs:
            name += f"_{index}"
        outputs[name] = value
    return outputs
