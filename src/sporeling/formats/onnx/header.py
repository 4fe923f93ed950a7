"""What a file declares, as ONNX spells it. It is cached with the program, for the drop-in for ONNX Runtime."""

from __future__ import annotations

from typing import Any

from sporeling.formats.onnx.messages import ModelProto, TensorProto, TypeProto, ValueInfoProto

_ELEMENTS = {code: name.lower() for name, code in TensorProto.DataType.items()}
_FIRST_TO_OVERRIDE = 4  # older versions of the format had to list every initializer as an input


def header_of(model: ModelProto) -> dict[str, Any]:
    """Inputs and outputs are [name, type, shape or None, the denotation of each dimension]."""
    graph = model.graph
    stored = {tensor.name for tensor in graph.initializer} | {sparse.values.name for sparse in graph.sparse_initializer}
    defaults = stored if model.ir_version >= _FIRST_TO_OVERRIDE else set()
    return {
        "inputs": [_declared(info) for info in graph.input if info.name not in stored],
        "overridable": [_declared(info) for info in graph.input if info.name in defaults],
        "outputs": [_declared(info) for info in graph.output],
        "about": {
            "custom_metadata_map": {_text(entry.key): _text(entry.value) for entry in model.metadata_props},
            "description": _text(model.doc_string),
            "domain": _text(model.domain),
            "graph_description": _text(graph.doc_string),
            "graph_name": _text(graph.name),
            "producer_name": _text(model.producer_name),
            "version": model.model_version if model.HasField("model_version") else 2**63 - 1,
        },
    }


def _declared(info: ValueInfoProto) -> list[Any]:
    tensor = (info.type.optional_type.elem_type if info.type.HasField("optional_type") else info.type).tensor_type
    dims = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else _text(dim.dim_param) or None
        for dim in tensor.shape.dim
    ]
    denotations = [_text(dim.denotation).lower() or None for dim in tensor.shape.dim]
    return [_text(info.name), _spelled(info.type), dims if tensor.HasField("shape") else None, denotations]


def _spelled(type_: TypeProto) -> str:
    match type_.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type" as kind:
            return f"{kind.removesuffix('_type')}({_ELEMENTS.get(getattr(type_, kind).elem_type)})"
        case "sequence_type":
            return f"seq({_spelled(type_.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_spelled(type_.optional_type.elem_type)})"
        case "map_type":
            return f"map({_ELEMENTS.get(type_.map_type.key_type)},{_spelled(type_.map_type.value_type)})"
    return ""


def _text(field: str | bytes) -> str:
    """Protobuf gives bytes for text that is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="replace")
