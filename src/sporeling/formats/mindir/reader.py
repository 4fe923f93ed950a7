"""Verifies a MindIR file and lays it out as a `Program`."""

from __future__ import annotations

import json
import re
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from sporeling import limits
from sporeling.errors import ModelError, UnsupportedError
from sporeling.formats.mindir.constants import DTYPES, Constants, describes_result, tensors_in
from sporeling.formats.mindir.in_place import resolve_in_place
from sporeling.formats.mindir.messages import (
    ATTRIBUTE,
    GRAPH,
    MAP_ENTRY,
    MODEL,
    NODE,
    PRIMITIVE,
    TENSOR,
    VALUE_INFO,
    Message,
)
from sporeling.formats.mindir.operators import OPERATORS
from sporeling.formats.model import Model, ReadOptions, Source
from sporeling.formats.ms.functions import CONTROL
from sporeling.formats.ms.operators import PRIMITIVES
from sporeling.formats.ms.program import Function, Port, Program, Step, count_operators
from sporeling.formats.ms.table import Operator
from sporeling.formats.ms.translate import translate
from sporeling.formats.ms.weights import Levels, channel_axis
from sporeling.formats.weights import StoredWeights

_UNKNOWN_RANK = -2
_CHANNELS_LAST = (1, "NHWC", "NDHWC")
_FULLY_QUANTIZED = 5
_SHARED = {name: operator for name, operator in PRIMITIVES.items() if name != "QuantDTypeCast" and ":" not in name}


def operator_names() -> list[str]:
    return sorted({*OPERATORS, *_SHARED, *CONTROL})


def read(source: Source, options: ReadOptions) -> Model:
    try:
        model = Message(source.data, MODEL)
    except ModelError as error:
        raise ModelError(f"the file is damaged, or is no ONNX, .ms, MindIR or TFLite model: {error}") from error
    if not model.has("graph"):
        raise ModelError("the file holds no graph: it is no ONNX, .ms, MindIR or TFLite model")
    if model.integers("little_endian") == [0]:
        raise UnsupportedError("this MindIR file was written on a big-endian machine")
    stored, weights = Constants(source), StoredWeights(options.weights)
    layout = _Layout(model, stored, weights)
    program = layout.program
    facts = {"format": "mindir", "metadata": _metadata(model, stored), "files": stored.external.paths}
    named = ((step.kind, step.name) for function in program.functions for step in function.steps)
    counts = count_operators(named, set(operator_names()), program.inputs, program.outputs, **facts)
    resolve_in_place(program)
    header = {"lite_names": layout.lite_names}
    return translate(program, options, operators=counts, weights=weights, header=header, **facts)


def _metadata(model: Message, stored: Constants) -> dict[str, str]:
    own = {entry.text("key"): entry.text("value") for entry in model.messages("user_info", MAP_ENTRY)}
    attributes = stored.attributes(model.messages("graph", GRAPH)[-1])
    told = {
        "producer": f"{model.text('producer')} {model.text('model_version')}",
        "ir_version": model.text("ir_version"),
        "user_info": json.dumps(own, ensure_ascii=False, separators=(",", ":"), sort_keys=True) if own else "",
        **{key: attributes.get(key) for key in ("input_shape", "dynamic_dims")},
    }
    return {key: text.strip() for key, text in told.items() if isinstance(text, str) and text.strip()}


class _Layout:
    """Constants, weights and graphs are known by name in the whole file."""

    def __init__(self, model: Message, stored: Constants, weights: StoredWeights) -> None:
        self.stored, self.weights = stored, weights
        graphs = model.messages("graph", GRAPH)[-1:] + model.messages("functions", GRAPH)
        limits.count_nodes(sum(len(graph.blobs("node")) for graph in graphs))
        functions = [Function(graph.text("name")) for graph in graphs]
        self.constants: dict[Hashable, Any] = {function.name: function for function in functions}
        self.names: dict[Hashable, str] = {}
        self.levels: dict[Hashable, Levels] = {}
        self.lite_names: tuple[list[str], list[str]] = [], []  # of inputs and outputs, as MindSpore Lite has them
        self.tensor_names: dict[Hashable, list[str]] = {}  # of each node's results; only the converter gives any
        self.primitives = {
            primitive.text("name"): (primitive.text("op_type"), stored.attributes(primitive))
            for primitive in model.messages("primitives", PRIMITIVE)
        }
        # A few names mean one thing to MindSpore and another to the converter.
        is_converted = not {"fmk", "isOptimized"}.isdisjoint(stored.attributes(graphs[0]))
        self.table: Mapping[str, Operator] = OPERATORS | _SHARED if is_converted else _SHARED | OPERATORS
        for graph, function in zip(graphs, functions):
            self._fill(function, graph)
        entry = functions[0]
        inputs = [self._input(info, entry) for info in graphs[0].messages("input", VALUE_INFO)]
        outputs = [port for info in graphs[0].messages("output", VALUE_INFO) for port in self._outputs(info, entry)]
        tensors = {key: _short(str(key), each) for each in functions for step in each.steps for key in step.outputs}
        self.program = Program(entry, functions, self.constants, self.names, inputs, outputs, tensors)

    def _fill(self, function: Function, graph: Message) -> None:
        for tensor in graph.messages("parameter", TENSOR):
            name = tensor.text("name")
            self.names[name] = _short(name, function)
            self.constants[name] = self._weight(self.stored.array(tensor), self.names[name])
            if self.constants[name].dtype.kind in "iu" and (levels := self.stored.levels(tensor)):
                self.levels[name] = levels
        function.inputs = tuple(info.text("name") for info in graph.messages("input", VALUE_INFO))
        results = [info.text("name") for info in graph.messages("output", VALUE_INFO)]
        if not results:
            raise ModelError(f"graph {function.name!r} has no output")
        function.result = results[0] if len(results) == 1 else results
        for node in graph.messages("node", NODE):
            if node.text("op_type") == "Constant":
                values = node.messages("attribute", ATTRIBUTE)
                name, value = node.text("output"), self.stored.value(values[0]) if values else None
                is_tensor = isinstance(value, np.ndarray)
                self.constants[name] = self._weight(value, _short(name, function)) if is_tensor else value
            else:
                function.steps.append(self._step(node, function))

    def _weight(self, array: Any, name: str) -> Any:
        self.weights.declare(key := object(), name, lambda: array)
        return self.weights[key]

    def _step(self, node: Message, function: Function) -> Step:
        kind, inputs, output = node.text("op_type"), tuple(node.texts("input")), node.text("output")
        target, attributes = kind.removeprefix("REF::"), dict[str, Any]()
        if target == kind:
            attributes = self.stored.attributes(node)
        elif target in self.primitives:
            kind, attributes = self.primitives[target]
        else:
            kind, inputs = "Call", (target, *inputs)
        if kind == "QuantDTypeCast" or attributes.get("quant_type") == _FULLY_QUANTIZED:
            raise UnsupportedError(
                "this MindIR file is fully quantised, and lacks the scales of its activations; convert the model to .ms"
            )
        inputs = tuple(self._real(kind, attributes, inputs, position) for position in range(len(inputs)))
        described = list(filter(describes_result, node.messages("attribute", ATTRIBUTE)))
        dtypes = tuple(DTYPES.get(tensor.integer("data_type")) for part in described for tensor in tensors_in(part))
        self.tensor_names[output] = [tensor.text("name") for part in described for tensor in tensors_in(part)]
        operator = None if kind in CONTROL else self.table.get(kind)
        is_one_tensor = (
            len(dtypes) == 1 and not described[0].has("values") and "[" not in described[0].text("ref_attr_name")
        )
        return Step(
            node.text("domain") or _short(output, function),
            kind,
            operator,
            inputs,
            (output,),
            attributes,
            dtypes or (None,),
            packs=operator is None or not is_one_tensor,
            channels_first=attributes.get("format", attributes.get("data_format")) not in _CHANNELS_LAST,
        )

    def _real(self, kind: str, attributes: Mapping[str, Any], inputs: tuple[Any, ...], position: int) -> Any:
        """The name of a node's input; for a quantised weight, that of its real numbers."""
        stored = inputs[position]
        if stored not in self.levels:
            return stored
        axis = channel_axis(kind, attributes, position, self.constants.get(inputs[2]) if len(inputs) > 2 else None)
        if kind == "Conv2dTransposeFusion":  # its output channels come second here
            axis = 1
        name = (stored, axis)
        if name not in self.constants:
            self.constants[name] = self.levels[stored].dequantize(self.constants[stored], axis)
            self.names[name] = self.names[stored]
        return name

    def _input(self, info: Message, entry: Function) -> Port:
        name, tensors = _short(info.text("name"), entry), _described(info)
        if len(tensors) != 1:
            raise UnsupportedError(f"input {name!r} is not a tensor")
        shape = tuple(tensors[0].integers("dims")) if info.has("tensor") else ()
        self.lite_names[0].append(tensors[0].text("name") or name)
        return Port(name, DTYPES.get(tensors[0].integer("data_type")), None if _UNKNOWN_RANK in shape else shape)

    def _outputs(self, info: Message, entry: Function) -> list[Port]:
        """Outputs have no names of their own: they take those of the values, or their positions."""
        makers = {step.outputs[0]: step for step in entry.steps}
        dtypes = [DTYPES.get(tensor.integer("data_type")) for tensor in _described(info)]
        sources: list[Hashable] = [info.text("name")]
        for _ in makers:
            step = makers.get(sources[0])
            if len(sources) > 1 or step is None or not step.inputs or step.kind not in ("Depend", "MakeTuple"):
                break
            sources = list(step.inputs[: 1 if step.kind == "Depend" else None])
        self.lite_names[1].extend(self._lite_name(source, makers) for source in sources)
        names = [re.sub(r":\d+$", "", _short(str(source), entry)) for source in sources]
        if dtypes and len(dtypes) != len(names):
            names = [""] * len(dtypes)
        return [Port(name, dtype, None) for name, dtype in zip(names, dtypes or [None] * len(names))]

    def _lite_name(self, source: Hashable, makers: Mapping[Hashable, Step]) -> str:
        """That of the tensor, or else of the node that gives it."""
        step, place = makers.get(source), None
        if step is not None and step.kind == "TupleGetItem" and len(step.inputs) == 2:
            whole, index = step.inputs
            step, place = makers.get(whole), self.constants.get(index)
        if step is None or not isinstance(place, int | None):
            return ""
        given = self.tensor_names[step.outputs[0]][place or 0 :]
        return "".join(given[:1]) or (step.name if place is None else f"{step.name}_{place}")


def _described(info: Message) -> list[Message]:
    inner = (tensor for part in info.messages("attr_info", ATTRIBUTE) for tensor in tensors_in(part))
    return info.messages("tensor", TENSOR) or list(inner)


def _short(name: str, function: Function) -> str:
    return name.removeprefix(f"{function.name}:")
