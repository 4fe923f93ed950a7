"""The ONNX reader."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from sporeling.errors import ModelError
from sporeling.formats.model import Model, ReadOptions, Source, UnsupportedOperators
from sporeling.formats.names import Names
from sporeling.formats.onnx import converters, wire  # noqa: F401  (importing the converters registers them)
from sporeling.formats.onnx.header import header_of
from sporeling.formats.onnx.messages import ModelProto, ValueInfoProto
from sporeling.formats.onnx.nodes import Block, Function, FunctionKey, SourceNode, check_calls, qualified, versions_of
from sporeling.formats.onnx.registry import CONVERTERS, MAP_VALUES
from sporeling.formats.onnx.tensors import Tensors
from sporeling.formats.onnx.translate import Translator
from sporeling.formats.onnx.types import declared_type, element_type, is_name
from sporeling.formats.onnx.weights import declare_weights
from sporeling.formats.weights import StoredWeights
from sporeling.graph import Expr, ListType, OptionalType, TensorType, Type, Value
from sporeling.graph.dims import symbol
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.text import DecodeText


def read(source: Source, options: ReadOptions) -> Model:
    proto = wire.parse(source.data)
    versions = versions_of(proto.opset_import)
    if not versions and proto.ir_version >= 3:
        raise ModelError("the model names no opset")
    functions = {(qualified(f.domain, f.name), f.overload): Function.of(f) for f in proto.functions}
    main = Block.of_graph(proto.graph)
    if not all(isinstance(name, str) for name in (*main.inputs, *main.outputs)):
        raise ModelError("the name of an input or an output is not text")
    declared = [info for info in proto.graph.input if info.name not in main.stored]
    named = symbol if options.cautious else cache(symbol)
    inputs = {info.name: _input_type(info, options, named) for info in declared}
    operators = dict(Counter(node.operator for node in main.walk()))
    facts: dict[str, Any] = {"inputs": inputs, "metadata": _metadata(proto, versions), "operators": operators}
    unknown = _unsupported(main, versions, functions)
    if unsupported := {operator: nodes for operator, nodes in unknown.items() if operator not in options.kernels}:
        outputs = {info.name: declared_type(info.type) for info in proto.graph.output}
        raise UnsupportedOperators.of(unsupported, format="onnx", outputs=outputs, **facts)

    check_calls(main, functions)

    b, tensors = GraphBuilder(cautious=options.cautious), Tensors(source)
    names = Names(b, options)
    for info in declared:
        if code := info.type.map_type.value_type.tensor_type.elem_type:
            b.shared[MAP_VALUES, info.name] = element_type(code)
    arguments = [_argument(b, name, type_) for name, type_ in inputs.items()]
    facts["weights"] = weights = StoredWeights(options.weights)
    declare_weights(weights, tensors, [main, *(function.block for function in functions.values())])
    if options.only_weights:
        return Model.of_weights("onnx", weights)
    translator = Translator(tensors, functions, versions, weights=weights, kernels=options.kernels)
    results = names.outputs(dict(zip(main.outputs, translator.run(main, {}, b, arguments))))
    infos = {info.name: info for info in proto.graph.output}
    outputs = {name: _output_type(infos[name], x.type) if name in infos else x.type for name, x in results.items()}
    facts |= {"files": tensors.files.paths, "weight_bytes": tensors.stored_bytes, "header": header_of(proto)}
    return Model("onnx", b.finish(list(results.values())), outputs=outputs, **facts)


def operator_names() -> list[str]:
    """Every operator that can be read, after its domain unless that is the default one."""
    from sporeling.formats.onnx import schemas

    return sorted({*CONVERTERS, *(qualified(schema.domain, schema.name) for schema in schemas.function_schemas())})


def _unsupported(
    main: Block, versions: Mapping[str, int], functions: Mapping[FunctionKey, Function]
) -> dict[str, list[str]]:
    unsupported: dict[str, list[str]] = {}
    pending, uncalled = [(main, versions)], dict(functions)
    while pending:
        block, known = pending.pop()
        for node in block.walk():
            if called := uncalled.pop(node.key, None):
                pending.append((called.block, {**versions, **called.versions}))
            if node.key not in functions and node.operator not in CONVERTERS and not _is_function(node, known):
                unsupported.setdefault(node.operator, []).append(node.name)
    return unsupported


def _is_function(node: SourceNode, versions: Mapping[str, int]) -> bool:
    from sporeling.formats.onnx import schemas

    return schemas.is_function(node, versions)


def _input_type(info: ValueInfoProto, options: ReadOptions, named: Callable[[str], Expr]) -> Type:
    try:
        declared = declared_type(info.type, named)
    except ModelError as error:
        raise ModelError(f"input {info.name!r}: {error}") from error
    return _with_shape(declared, options.shapes[info.name]) if info.name in options.shapes else declared


def _with_shape(declared: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(declared, OptionalType):
        return OptionalType(_with_shape(declared.item, shape))
    if isinstance(declared, ListType):
        return ListType(declared.dtype, tuple(None if size < 0 else size for size in shape))
    if declared.dtype is None:
        return declared
    return TensorType(declared.dtype, tuple(symbol() if size < 0 else size for size in shape))


def _argument(b: GraphBuilder, name: str, type_: Type) -> Value:
    value, b.origin = b.input(type_, name), name
    return b.apply(DecodeText(), value) if isinstance(type_, TensorType) and type_.dtype.hasobject else value


def _output_type(info: ValueInfoProto, inferred: Type) -> Type:
    declared = info.type.tensor_type.shape.dim
    if not isinstance(inferred, TensorType) or len(declared) != inferred.rank:
        return inferred
    pairs = zip(inferred.shape, (dim.dim_param for dim in declared))
    return inferred.with_shape(
        [symbol(name) if isinstance(dim, Expr) and is_name(name) and name != str(dim) else dim for dim, name in pairs]
    )


def _metadata(proto: ModelProto, versions: Mapping[str, int]) -> dict[str, str]:
    facts = {
        "producer": f"{proto.producer_name} {proto.producer_version}".strip(),
        "ir_version": proto.ir_version,
        "opsets": ", ".join(f"{domain or 'ai.onnx'} {version}" for domain, version in versions.items()),
        "description": proto.doc_string,
    }
    own = {str(entry.key): str(entry.value) for entry in proto.metadata_props}
    return {key: str(value) for key, value in facts.items() if value} | own
