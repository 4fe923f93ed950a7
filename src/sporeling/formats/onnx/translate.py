"""Walks graphs and function bodies, and hands each node to its converter."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from sporeling.errors import ModelError, UnsupportedError
from sporeling.formats.names import Names
from sporeling.formats.onnx.messages import AttributeProto, NodeProto, SparseTensorProto, TensorProto, TypeProto
from sporeling.formats.onnx.nodes import Block, Function, FunctionKey, SourceNode
from sporeling.formats.onnx.placeholders import assume_real
from sporeling.formats.onnx.registry import CONVERTERS, Body
from sporeling.formats.onnx.tensors import Tensors
from sporeling.formats.onnx.types import declared_type
from sporeling.formats.weights import StoredWeights
from sporeling.graph import Type, Value
from sporeling.limits import allowance
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.custom import Kernels, apply_kernel

T = TypeVar("T")
Scope = Mapping[str, Value | None]

# What arithmetic on nonsensical attributes and shapes raises.
_MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, MemoryError, StopIteration)
_ITEM_BYTES = 32  # of a number in a list
_SINGLE = {AttributeProto.FLOAT: "f", AttributeProto.INT: "i", AttributeProto.STRING: "s", AttributeProto.TENSOR: "t"}
_REPEATED = {AttributeProto.FLOATS: "floats", AttributeProto.INTS: "ints", AttributeProto.STRINGS: "strings"}


@dataclass(frozen=True)
class Translator:
    """One for the model's graph, and one for each call of a function."""

    tensors: Tensors
    functions: Mapping[FunctionKey, Function]
    versions: Mapping[str, int]
    given: Mapping[str, tuple[AttributeProto, Block | None]] = field(default_factory=dict)  # the call's attributes
    prefix: str = ""  # of the names of nodes and values
    stored: dict[Block, dict[str, Value]] = field(default_factory=dict)  # bodies are traced again and again
    kernels: Kernels = field(default_factory=dict)
    weights: StoredWeights = field(kw_only=True)

    def run(
        self, block: Block, outer: Scope, b: GraphBuilder, arguments: Sequence[Value | None], *, is_branch: bool = False
    ) -> list[Value]:
        if block not in self.stored:
            self.stored[block] = {name: b.constant(self.weights[block, name], name=name) for name in block.stored}
        stored = self.stored[block]
        names = block.inputs if len(arguments) == len(block.inputs) else [n for n in block.inputs if n not in stored]
        if len(arguments) != len(names):
            raise ModelError(f"the graph takes {len(names)} inputs, but is given {len(arguments)}")
        scope = {"": None, **outer, **stored, **dict(zip(names, arguments))}
        Names.note(b, "", ((self.prefix + str(name), scope[name]) for name in (*stored, *names)))
        origin = b.origin
        for node in block.nodes:
            b.begin(self.prefix + node.name, len(node.inputs) + len(node.captures))
            for name in node.inputs + node.captures:
                if name not in scope:
                    raise ModelError(f"node {b.origin!r} ({node.operator}) reads {name!r}, which nothing defines")
            for name, value in zip(filter(None, node.outputs), self._node(b, node, scope)):
                scope[name] = value
                value.name = value.name or self.prefix + str(name)
            results = ((self.prefix + str(name), scope[name]) for name in node.outputs)
            Names.note(b, self.prefix + node.name, results)
        b.origin = origin
        if missing := [name for name in block.outputs if scope.get(name) is None]:
            raise ModelError(f"nothing defines the output {missing[0]!r}")
        if not is_branch:
            assume_real(b, map(scope.get, block.outputs))
        return [value for name in block.outputs if (value := scope[name]) is not None]  # type: ignore[assignment]

    def _node(self, b: GraphBuilder, node: SourceNode, scope: Scope) -> Sequence[Value]:
        # All that the node reads is passed in, so that it can also be translated while running.
        visible = {name: scope[name] for name in node.inputs + node.captures}
        present = {name: value for name, value in visible.items() if value is not None}
        inputs, origin = [scope[name] for name in node.inputs], b.origin
        if node.operator != "Identity":
            assume_real(b, inputs if node.operator == "If" else present.values())

        def translate(b: GraphBuilder, values: Sequence[Value]) -> list[Value]:
            convert = self._convert_to_kernel if node.operator in self.kernels else self._convert
            return _unless_malformed(lambda: convert(b, node, visible | dict(zip(present, values))))

        def late_types() -> list[Type]:
            from sporeling.formats.onnx import schemas

            assume_real(b, present.values())
            return _unless_malformed(lambda: schemas.guess_types(node, self._resolved(node), self.versions, inputs))

        try:
            return b.attempt(node.proto.op_type, translate, list(present.values()), late_types)
        except (ModelError, UnsupportedError) as error:
            types = ", ".join("none" if value is None else str(value.type) for value in inputs)
            raise type(error)(f"node {origin!r} ({node.operator} of {types or 'nothing'}): {error}") from error

    def _convert(self, b: GraphBuilder, node: SourceNode, scope: Scope) -> list[Value]:
        inputs, wanted = [scope[name] for name in node.inputs], [bool(name) for name in node.outputs]
        results: Sequence[Value | None]
        if node.key in self.functions:
            results = self._call(b, node, self.functions[node.key], scope)
        elif node in self.weights:
            results = [b.constant(self.weights[node])]
        elif node.operator in CONVERTERS:
            attributes = {name: self._decode(*pair, scope) for name, pair in self._attributes(node).items()}
            opset = self.versions.get(node.domain, 1)
            results = CONVERTERS[node.operator](b, inputs, attributes, opset=opset, wanted=wanted)
        else:
            from sporeling.formats.onnx import schemas

            body = schemas.function_body(node, self._resolved(node), self.versions, inputs)
            results = self._call(b, node, body, scope)
        named = [result for result, is_wanted in zip(results, wanted) if is_wanted and result is not None]
        if len(named) < sum(wanted):
            raise ModelError(f"the node names {sum(wanted)} outputs, but the operator gives {len(named)}")
        return named

    def _convert_to_kernel(self, b: GraphBuilder, node: SourceNode, scope: Scope) -> list[Value]:
        if node.blocks:
            raise UnsupportedError("a kernel cannot stand for an operator that holds graphs")
        kernel, inputs = self.kernels[node.operator], [scope[name] for name in node.inputs]
        attributes = {name: self._decode(*pair, scope) for name, pair in self._attributes(node).items()}
        is_known = node.key in self.functions or node.operator in CONVERTERS or not node.domain
        built_in = partial(self._convert, b, node, scope) if is_known else None
        results = apply_kernel(b, node.proto.op_type, kernel, inputs, attributes, built_in)
        names = node.outputs if kernel.shape_rule else list(filter(None, node.outputs))
        if any(names[len(results) :]):
            raise ModelError(f"the node names {len(names)} outputs, but its shape rule gives {len(results)}")
        return [result for result, name in zip(results, names) if name]

    def _call(self, b: GraphBuilder, node: SourceNode, function: Function, scope: Scope) -> list[Value | None]:
        defaults = {name: (attribute, None) for name, attribute in function.defaults.items()}
        inner = replace(
            self,
            versions={**self.versions, **function.versions},
            given=defaults | self._attributes(node),
            prefix=f"{b.origin}/",
        )
        arguments = [scope[name] for name in node.inputs] + [None] * (len(function.block.inputs) - len(node.inputs))
        outputs = [name for name, asked in zip(function.block.outputs, node.outputs) if asked]
        captured = {name: scope[name] for name in node.captures}
        results = iter(inner.run(replace(function.block, outputs=outputs), captured, b, arguments))
        return [next(results, None) if asked else None for asked in node.outputs]

    def _attributes(self, node: SourceNode) -> dict[str, tuple[AttributeProto, Block | None]]:
        """With references to the call's attributes followed, and left out where the call gives none."""
        return {
            name: self.given[attribute.ref_attr_name] if attribute.ref_attr_name else (attribute, node.blocks.get(name))
            for name, attribute in node.attributes.items()
            if not attribute.ref_attr_name or attribute.ref_attr_name in self.given
        }

    def _resolved(self, node: SourceNode) -> NodeProto:
        proto = NodeProto(op_type=node.proto.op_type, domain=node.domain, input=node.inputs, output=node.outputs)
        for name, (attribute, _) in self._attributes(node).items():
            proto.attribute.append(attribute)
            proto.attribute[-1].name = name
        return proto

    def _decode(self, attribute: AttributeProto, block: Block | None, scope: Scope) -> Any:
        if block is not None:
            inputs, outputs = (
                [declared_type(i.type) for i in side] for side in (attribute.g.input, attribute.g.output)
            )
            return Body(partial(self.run, block, scope, is_branch=attribute.name.endswith("_branch")), inputs, outputs)
        value = _value_of(attribute)
        if isinstance(value, list | bytes):  # each call of a function reads it again
            allowance().arrays.spend(len(value) * (_ITEM_BYTES if isinstance(value, list) else 1))
        match value:
            case bytes():
                return value.decode()
            case [bytes(), *_]:
                return [item.decode() for item in value]
            case TensorProto() | SparseTensorProto():
                allowance().arrays.spend((array := self.tensors.array(value)).nbytes)
                return array
            case TypeProto():
                return declared_type(value)
        return value


def _unless_malformed(work: Callable[[], list[T]]) -> list[T]:
    try:
        return work()
    except _MALFORMED as error:
        raise ModelError(f"its attributes and inputs do not fit together ({error})") from error


def _value_of(attribute: AttributeProto) -> Any:
    if attribute.type in _SINGLE and not attribute.ref_attr_name:
        return getattr(attribute, _SINGLE[attribute.type])
    if attribute.type in _REPEATED and not attribute.ref_attr_name:
        return list(getattr(attribute, _REPEATED[attribute.type]))
    from onnx import helper

    return helper.get_attribute_value(attribute)
