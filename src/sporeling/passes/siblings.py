"""Merges the products of one input with several constant matrices, such as those for queries, keys and values."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from sporeling.graph import Array, Graph, Node, TensorType, Value, dims
from sporeling.ops.elementwise import Elementwise, Map
from sporeling.ops.products import MatMul
from sporeling.passes.facts import WIDE_FLOATS, typical, with_constant
from sporeling.passes.rewriter import Pass, Rewriter

siblings = Pass()

_FEW_ROWS = 16  # so few that a launch saved is worth more than an epilogue lost


@dataclass(frozen=True)
class _Layer:
    weights: Value
    bias: Array | None
    last: Node  # the product, or the addition of its bias
    name: str


@dataclass(frozen=True)
class _Share:
    """The columns of a merged product that stand for one layer."""

    x: Value
    weights: Value
    bias: Value | None
    start: int
    name: str  # of the first product


@siblings.rule(MatMul, "add")
def merge_sibling_products(b: Rewriter, op: MatMul | Map, *inputs: Value) -> Value | None:
    share = b.study(_plan).pop(b.node, None)
    if share is None:
        return None
    b.origin = share.name
    merged = b.matmul(b.rebuilt[share.x], share.weights)
    if share.bias is not None:
        merged = b.map("add", merged, share.bias)
    return b.narrow(merged, -1, share.start, b.node.output.shape[-1])


def _plan(graph: Graph) -> dict[Node, _Share]:
    families: dict[Value, list[_Layer]] = {}
    for node in graph.nodes:
        if isinstance(node.op, MatMul) and (layer := _layer(graph, node)):
            families.setdefault(node.inputs[0], []).append(layer)
    shares: dict[Node, _Share] = {}
    joined: dict[tuple[Value, ...], Value] = {}  # layers that repeat with the same weights keep sharing them
    for x, layers in families.items():
        if len(layers) < 2:
            continue
        key = tuple(layer.weights for layer in layers)
        if key not in joined:
            joined[key] = _joined([weights.constant() for weights in key])
        widths = [weights.constant().shape[1] for weights in key]
        biases = [np.zeros(n, x.dtype) if layer.bias is None else layer.bias for layer, n in zip(layers, widths)]
        bias = _joined(biases) if any(layer.bias is not None for layer in layers) else None
        for layer, start in zip(layers, accumulate(widths, initial=0)):
            shares[layer.last] = _Share(x, joined[key], bias, start, layers[0].name)
    return shares


def _joined(parts: list[Array]) -> Value:
    data = np.concatenate(parts, -1)
    return Value(TensorType(data.dtype, data.shape), data=data)


def _layer(graph: Graph, product: Node) -> _Layer | None:
    x, weights = product.inputs
    if x.data is not None or weights.data is None or weights.rank != 2 or x.dtype not in WIDE_FLOATS:
        return None
    layer, readers = _Layer(weights, None, product, product.name), graph.users.get(product.output, [])
    if len(readers) == 1 and (reader := readers[0]) and reader.op == Map("add"):
        found = with_constant(reader.inputs)
        if found and found[1].ndim <= x.rank and found[1].shape[-1:] == (found[1].size,) == weights.shape[1:]:
            layer, readers = _Layer(weights, found[1].ravel(), reader, product.name), graph.users.get(reader.output, [])
    has_epilogue = len(readers) == 1 and readers[0] is not None and isinstance(readers[0].op, Elementwise)
    return None if has_epilogue and needs_its_epilogue(x) else layer


def needs_its_epilogue(x: Value) -> bool:
    """Whether a product with the rows of `x` gains more from fused elementwise work than from being merged."""
    return typical(dims.product(x.shape[:-1])) > _FEW_ROWS
