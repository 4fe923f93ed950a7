"""Verifies an `.ms` file and lays it out as a `Program`."""

from __future__ import annotations

import re
from collections.abc import Generator, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from sporeling import limits
from sporeling.errors import ModelError, UnsupportedError
from sporeling.formats.external import ExternalFiles
from sporeling.formats.flatbuffer import Table
from sporeling.formats.model import Model, ReadOptions, Source
from sporeling.formats.ms.operators import PRIMITIVES
from sporeling.formats.ms.operators.quantized import DEQUANTIZE, QUANTIZE, WIDEN_WEIGHTS
from sporeling.formats.ms.program import Function, Program, Step, count_operators
from sporeling.formats.ms.schema import DTYPES, TENSOR_LIST, Record, primitive_of
from sporeling.formats.ms.tensors import Tensor
from sporeling.formats.ms.translate import translate
from sporeling.formats.ms.weights import Levels, channel_axis
from sporeling.formats.weights import StoredWeights
from sporeling.graph import Array, ListType
from sporeling.graph.types import FLOAT16, FLOAT32

_FRAMEWORKS = {0: "TensorFlow", 1: "Caffe", 2: "ONNX", 3: "MindIR", 4: "TFLite"}
_DEVICES = {0: "cpu", 1: "gpu", 2: "npu", 3: "npu"}  # the last is Ascend
_CONTROL = ("Call", "Depend", "PartialFusion", "Switch", "SwitchLayer")
_KEEP_WEIGHTS_SMALL = ("Conv2DFusion", "FullConnection", "Gather", "MatMulFusion")
_NEED_SCALES = ("Conv2DFusion", "Conv2dTransposeFusion", "FullConnection", "MatMulFusion", "PReLUFusion")
_BEFORE_1_8 = re.compile(r"(^| )1\.[0-7]\.")

Item = TypeVar("Item")


def operator_names() -> list[str]:
    return sorted([*PRIMITIVES, *_CONTROL])


def read(source: Source, options: ReadOptions) -> Model:
    root = _root(source.data)
    limits.count_nodes(root.count("nodes"))
    external, weights = ExternalFiles(source), StoredWeights(options.weights)
    tensors = [Tensor(index, record, external, weights) for index, record in enumerate(root["allTensors"])]
    nodes = [_node(index, record, tensors) for index, record in enumerate(root["nodes"])]
    program = _Layout(tensors, nodes, root).program
    told = {"name": root["name"], "version": root["version"], "converted from": _FRAMEWORKS.get(root["fmkType"])}
    facts = {"format": "ms", "metadata": {key: text for key, text in told.items() if text}, "files": external.paths}
    named = ((node.kind, node.name) for node in nodes)
    known = {*operator_names(), *options.kernels, *(f"Custom:{kind}" for kind in options.kernels)}
    counts = count_operators(named, known, program.inputs, program.outputs, **facts)
    kinds = (_DEVICES.get(record["deviceType"]) for record in root["nodes"])
    tags = {node.name: kind for node, kind in zip(nodes, kinds) if kind}
    return translate(program, options, operators=counts, tags=tags, weights=weights, **facts)


def _root(data: memoryview) -> Record:
    if data[4:8] != b"MSL2":
        if _is_from_first_release(data):
            raise UnsupportedError(
                "this is an .ms file from MindSpore Lite 1.0; convert the model with a later release"
            )
        raise ModelError("this is not an .ms, MindIR, ONNX or TFLite model")
    root = Record("MetaGraph", Table.root(data))
    if root["obfuscate"]:
        raise UnsupportedError("this .ms file is obfuscated")
    return root


def _is_from_first_release(data: memoryview) -> bool:
    try:
        root = Record("MetaGraph", Table.root(data))
        return bool(root["allTensors"]) and root["nodes"][0].has("primitive")
    except (ModelError, IndexError):
        return False


def _pick(items: Sequence[Item], indices: Array, subject: str) -> list[Item]:
    if len(indices) and indices.max() >= len(items):
        raise ModelError(f"{subject} refer to number {indices.max()}, and the file has {len(items)}")
    return [items[index] for index in indices.tolist()]


def _indices(tensors: list[Tensor]) -> list[int]:
    return [tensor.index for tensor in tensors]


@dataclass(frozen=True)
class _Node:
    name: str
    kind: str
    attributes: dict[str, Any]
    inputs: list[Tensor]
    outputs: list[Tensor]

    @property
    def moves_bytes(self) -> bool:
        """Whether it leaves the quantisation parameters of its tensors unread."""
        if self.kind == "QuantDTypeCast":
            return {str(DTYPES.get(self.attributes[side])) for side in ("src_t", "dst_t")} == {"int8", "uint8"}
        return self.kind == "Transpose" and len({tensor.dtype for tensor in self.inputs[:1] + self.outputs}) == 1


def _node(index: int, record: Record, tensors: list[Tensor]) -> _Node:
    kind, attributes = primitive_of(record)
    name = record["name"] or f"{kind}_{index}"
    if kind == "Custom":
        kind, attributes = f"Custom:{attributes.get('type', '')}", dict(attributes.get("attr", ()))
    inputs, outputs = (
        _pick(tensors, record[side], f"the tensors of node {name!r}") for side in ("inputIndex", "outputIndex")
    )
    return _Node(name, kind, attributes, inputs, outputs)


class _Layout:
    """Values are named by their tensor's number, and those that stand between by a tuple."""

    def __init__(self, tensors: list[Tensor], nodes: list[_Node], root: Record) -> None:
        self.constants: dict[Hashable, Any] = {}
        self.names: dict[Hashable, str] = {}
        self.scales_deconvolutions_by_input = bool(_BEFORE_1_8.search(root["version"]))
        inputs = _pick(tensors, root["inputIndex"], "the model's inputs")
        outputs = _pick(tensors, root["outputIndex"], "the model's outputs")
        bodies = [
            (
                graph["name"],
                _pick(tensors, graph["inputIndices"], "a subgraph's inputs"),
                _pick(nodes, graph["nodeIndices"], "a subgraph's nodes"),
                _pick(tensors, graph["outputIndices"], "a subgraph's outputs"),
            )
            for graph in root["subGraph"]
        ] or [("main", inputs, nodes, outputs)]
        inputs, outputs = inputs or bodies[0][1], outputs or bodies[0][3]
        if not outputs:
            raise ModelError("the model has no outputs")
        bodies[0] = (bodies[0][0], inputs, bodies[0][2], bodies[0][3])
        self.functions = [Function(name, tuple(_indices(given))) for name, given, _, _ in bodies]
        self.computed: set[Hashable] = {tensor.index for node in nodes for tensor in node.outputs}
        self.computed.update(*(function.inputs for function in self.functions))
        for tensor in tensors:
            if tensor.index not in self.computed and tensor.is_stored:
                tensor.declare()
        for function, (_, _, body, results) in zip(self.functions, bodies):
            final = len(bodies) == 1 or set(results) == set(outputs)
            self._fill(function, body, outputs if final else results)
        self.program = Program(
            self.functions[0],
            self.functions,
            self.constants,
            self.names,
            [tensor.port(f"input{index}") for index, tensor in enumerate(inputs)],
            [tensor.port(f"output{index}") for index, tensor in enumerate(outputs)],
            {tensor.index: tensor.name or f"tensor{tensor.index}" for node in nodes for tensor in node.outputs},
        )

    def _fill(self, function: Function, body: list[_Node], results: list[Tensor]) -> None:
        function.result = [self._name(tensor) for tensor in results]
        limits.allowance().steps.spend(len(body))  # subgraphs may list a node many times
        for node in body:
            function.steps += self._steps(node)
            if node.kind == "Call" and node.attributes["is_tail_call"] and set(results) <= set(node.outputs):
                # A tail call gives all that the callee gives, however many outputs it lists.
                function.result = "result"
                function.steps[-1] = Step(node.name, "Call", None, function.steps[-1].inputs, ("result",), packs=True)

    def _steps(self, node: _Node) -> Iterator[Step]:
        if node.kind in _CONTROL:
            callee = [self._subgraph(node)] if node.kind == "PartialFusion" else []
            inputs = (*callee, *map(self._name, node.inputs))
            yield Step(node.name, node.kind, None, inputs, tuple(_indices(node.outputs)))
            return
        if node.moves_bytes:
            dtypes = tuple(tensor.dtype for tensor in node.outputs)
            inputs, outputs = tuple(map(self._name, node.inputs)), tuple(_indices(node.outputs))
            yield Step(node.name, node.kind, PRIMITIVES[node.kind], inputs, outputs, node.attributes, dtypes)
        else:
            yield from self._on_real_numbers(node)

    def _on_real_numbers(self, node: _Node) -> Iterator[Step]:
        """A quantised node computes between a dequantisation and a quantisation."""
        real, inherited = [], None
        for position, tensor in enumerate(node.inputs):
            levels = tensor.levels if tensor.is_quantized(node.kind, position) else None
            if node.kind == "QuantDTypeCast" and levels is None and node.outputs and node.attributes["src_t"] != 43:
                levels = node.outputs[0].levels
            is_weight = tensor.index not in self.computed and tensor.is_stored
            if levels is None and is_weight and node.kind in _NEED_SCALES and tensor.array.dtype == np.int8:
                raise ModelError(f"node {node.name!r} ({node.kind}): its int8 weight {tensor.name!r} has no scale")
            if levels is None:
                is_factor = is_weight and node.kind == "MulFusion" and tensor.dtype == FLOAT16
                real.append(self._finite_factor(tensor) if is_factor else self._name(tensor))
            elif is_weight:
                real.append((yield from self._real_weight(tensor, levels, node, position)))
            else:
                real.append((tensor.index, "real"))
                inherited = inherited or levels
                yield Step(
                    node.name, "Dequantize", DEQUANTIZE, (tensor.index,), (real[-1],), {"levels": levels}, (FLOAT32,)
                )
        if node.kind == "QuantDTypeCast" and node.inputs:
            inherited = inherited or node.inputs[0].levels
        narrow = [tensor for tensor in node.outputs if tensor.dtype and tensor.dtype.name in ("int8", "uint8", "int16")]
        quantized = [tensor for tensor in narrow if tensor.levels or inherited]
        if node.kind in ("Cast", "DynamicQuant"):
            quantized = []
        outputs = tuple((tensor.index, "result") if tensor in quantized else tensor.index for tensor in node.outputs)
        dtypes = tuple(FLOAT32 if tensor in quantized else tensor.dtype for tensor in node.outputs)
        yield Step(node.name, node.kind, PRIMITIVES.get(node.kind), tuple(real), outputs, node.attributes, dtypes)
        for tensor in quantized:
            attributes = {"levels": tensor.levels or inherited, "dtype": tensor.dtype}
            given = ((tensor.index, "result"),)
            yield Step(node.name, "Quantize", QUANTIZE, given, (tensor.index,), attributes, (tensor.dtype,))

    def _subgraph(self, node: _Node) -> Hashable:
        index = node.attributes["sub_graph_index"]
        if not 0 <= index < len(self.functions):
            raise ModelError(f"node {node.name!r} refers to subgraph {index}, and the file has {len(self.functions)}")
        self.constants["subgraph", index] = self.functions[index]
        return "subgraph", index

    def _name(self, tensor: Tensor) -> Hashable:
        if tensor.index not in self.computed and tensor.index not in self.constants:
            if tensor.type_id == TENSOR_LIST:
                self.constants[tensor.index] = ListType(tensor.list_dtype)
            elif tensor.is_stored:
                self.constants[tensor.index], self.names[tensor.index] = tensor.array, tensor.name
        return tensor.index

    def _real_weight(
        self, tensor: Tensor, levels: Levels, node: _Node, position: int
    ) -> Generator[Step, None, Hashable]:
        third = next((other.array for other in node.inputs[2:3] if other.is_stored), None)
        axis = channel_axis(node.kind, node.attributes, position, third)
        if node.kind == "Conv2dTransposeFusion" and self.scales_deconvolutions_by_input:
            axis = 0
        name = (tensor.index, axis)
        if node.kind in _KEEP_WEIGHTS_SMALL and tensor.array.dtype == np.int8 and tensor.array.ndim > 1:
            attributes = {"levels": levels.shaped_for(tensor.array, axis)}
            yield Step(node.name, "Dequantize", WIDEN_WEIGHTS, (self._name(tensor),), (name,), attributes, (FLOAT32,))
        elif name not in self.constants:
            array = tensor.array
            self.constants[name] = array if array.dtype.kind == "f" else levels.dequantize(array, axis)
            self.names[name] = tensor.name
        return name

    def _finite_factor(self, tensor: Tensor) -> Hashable:
        """Storing as float16 turns the huge factor of an attention mask into an infinity, and its zeros into NaN."""
        name = (tensor.index, "finite")
        self.constants[name] = np.asarray(np.nan_to_num(tensor.array.astype(FLOAT32), nan=np.nan))
        self.names[name] = tensor.name
        return name
