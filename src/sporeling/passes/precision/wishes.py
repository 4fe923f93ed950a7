"""Gives float32 products the precision that a user asks for, or notes why not."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from sporeling.graph import Graph, Node, Op, Value, dims
from sporeling.graph.types import FLOAT32
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.elementwise import Dequantize, Map, Quantize
from sporeling.ops.movement import Concat, Reshape, Transpose
from sporeling.ops.products import MatMul
from sporeling.ops.windows import Conv, Pool, Window
from sporeling.passes.precision import rounding
from sporeling.passes.precision.levels import levels, picks_elements
from sporeling.passes.precision.products import compact_product, integer_product, waits_for_weights
from sporeling.passes.precision.weights import Weights
from sporeling.passes.rewriter import Pass, Rewriter

_FEW_ROWS = 2  # they only wait for the weights, so quantising them would cost accuracy and gain nothing
_DEEPEST_SUM = 2**31 // (255 * 127)
# Below these, quantising an element of the input costs more than its products save.
_LEAST_DEPTH, _LEAST_COLUMNS = 32, 32
_LEAST_DEPTH_IN_AN_IMAGE, _LEAST_USES_IN_AN_IMAGE = 64, 128
_LEAST_FLOAT16_SIDE, _FEW_FLOAT16_WEIGHTS = 64, 1 << 14  # the same for rounding it to half precision


class Choice(NamedTuple):
    precision: str
    is_firm: bool = False  # it was asked of this very node, and so holds even if it seems slower
    weight_bits: int = 8
    input_range: tuple[float, float] | None = None  # without one, int8 measures the input at each run


@dataclass
class Wishes:
    choose: Callable[[Node], Choice]
    has_integer_dots: bool = False  # whether the machine sums products of bytes in one instruction
    refusals: dict[str, str] = field(default_factory=dict)  # by the name of the node
    doubles_float16: bool = False  # whether the machine multiplies it at twice the rate of float32

    def granted(self, node: Node) -> Choice | None:
        if not isinstance(node.op, MatMul | Conv) or node.output.dtype != FLOAT32:
            return None
        choice = self.choose(node)
        if choice.precision == "fp32":
            return None
        reason = obstacle(node, choice.precision) or (None if choice.is_firm else self._slower(node, choice.precision))
        if reason:
            self.refusals[node.name] = f"not {choice.precision}: {reason}"
        return None if reason else choice

    def _slower(self, node: Node, precision: str) -> str | None:
        op, (x, weights) = node.op, node.inputs
        if precision != "int8":
            is_busy = isinstance(op, Conv) and not waits_for_weights(op, x)
            if is_busy and precision == "fp16" and self.doubles_float16:
                outputs, *_, inputs = weights.constant().shape
                is_busy = min(outputs, inputs) < _LEAST_FLOAT16_SIDE or outputs * inputs <= _FEW_FLOAT16_WEIGHTS
            return "it does not wait for its weights, so it would be no faster" if is_busy else None
        if has_few_rows(op, x):
            return None
        data = weights.constant()
        columns = data.shape[-1] if isinstance(op, MatMul) else len(data)
        is_light = data.size // columns < _LEAST_DEPTH or columns < _LEAST_COLUMNS
        if isinstance(op, Conv):
            if not self.has_integer_dots and _saves_multiplications(op):
                return "its float32 form is as fast on this processor"
            uses = data.size / (data.shape[-1] * op.groups)
            for window in op.windows:
                uses /= window.stride
            is_light = is_light or data[0].size < _LEAST_DEPTH_IN_AN_IMAGE or uses < _LEAST_USES_IN_AN_IMAGE
        return "quantising its input at each run would cost more than it saves" if is_light else None


def _saves_multiplications(op: Conv) -> bool:
    """Whether its float32 kernel can be Winograd's."""
    return all(window.stride == 1 for window in op.windows) and max((w.size for w in op.windows), default=0) >= 3


def obstacle(node: Node, precision: str) -> str | None:
    """Why a float32 product cannot have this precision."""
    op, weights = node.op, node.inputs[1].data
    if type(op) not in (MatMul, Conv):
        return f"there is no such kernel for {op.kind}"
    if weights is None or weights.size == 0 or (isinstance(op, MatMul) and weights.ndim != 2):
        return "it has no constant matrix of weights"
    if precision != "int8" and isinstance(op, Conv) and (op.groups > 1 or set(op.windows) != {Window(1)}):
        return "only pointwise convolutions have such a kernel"
    if precision == "int8" and weights.size // weights.shape[-1 if isinstance(op, MatMul) else 0] > _DEEPEST_SUM:
        return "its sums could overflow"
    return rounding.out_of_range(weights, precision)


def has_few_rows(op: Op, x: Value) -> bool:
    return isinstance(op, MatMul) and dims.at_least(_FEW_ROWS, dims.product(x.shape[:-1]))


def in_precision(b: GraphBuilder, op: MatMul | Conv, x: Value, weights: Value, choice: Choice) -> Value:
    """The product, which has no `obstacle`. Layers that share their weights go on sharing them."""
    may_even = isinstance(op, Conv) and op.groups == 1 and not choice.input_range
    key = (in_precision, weights, choice.precision, choice.weight_bits, may_even)
    if choice.precision != "int8":
        if key not in b.shared:
            b.shared[key] = Weights.of(weights.constant().astype(rounding.half_dtype(choice.precision)))
        return compact_product(b, op, x, b.shared[key], is_loose=True)
    if key not in b.shared:
        data = weights.constant()
        magnified = rounding.channel_weights(data) if may_even else None
        data = data if magnified is None else data / magnified
        b.shared[key] = rounding.rounded_weights(data, -isinstance(op, MatMul), choice.weight_bits), magnified
    rounded, magnified = b.shared[key]
    if not choice.input_range and has_few_rows(op, x):
        return compact_product(b, op, x, rounded)
    if choice.input_range:
        activations = rounding.within(b, x, choice.input_range)
    else:
        activations = rounding.by_row(b, x) if isinstance(op, MatMul) else rounding.by_image(b, x, magnified)
    result = integer_product(b, op, activations, rounded)
    assert result is not None
    return result


def grant(graph: Graph, wishes: Wishes) -> Graph:
    choices = {node: choice for node in graph.nodes if (choice := wishes.granted(node))}
    if not choices:
        return graph
    stored = _stored_as_levels(graph, choices)
    rules = Pass()

    @rules.rule(Op)
    def store_levels(b: Rewriter, op: Op, *inputs: Value) -> Value | None:
        limits = stored.pop(b.node, None)
        return limits and b.apply(Dequantize(), *rounding.within(b, b.apply(op, *inputs), limits))

    @rules.rule(MatMul, Conv)
    def multiply_as_asked(b: Rewriter, op: MatMul | Conv, x: Value, weights: Value) -> Value | None:
        return in_precision(b, op, x, weights, choices[b.node]) if b.node in choices else None

    return Pass(rules, _early_levels)(graph)


def _stored_as_levels(graph: Graph, choices: dict[Node, Choice]) -> dict[Node, tuple[float, float]]:
    """The nodes whose images only int8 convolutions and shortcuts read. The shortcuts then read the levels too."""
    found = {}
    for node, choice in choices.items():
        x = node.inputs[0]
        if not choice.input_range or not isinstance(node.op, Conv) or x.node is None or len(x.node.outputs) > 1:
            continue
        others = (user for user in graph.users[x] if not (user in choices and choices[user].input_range))
        if all(user is not None and user.op == Map("add") for user in others):
            found[x.node] = choice.input_range
    return found


_early_levels = Pass()
_early_levels.rules += [rule for rule in levels.rules if Quantize in rule.triggers]


@_early_levels.rule(Quantize)
def quantise_before_moving(b: Rewriter, op: Quantize, x: Value, scale: Value, zero: Value) -> Value | None:
    node = x.node
    if node is None or scale.data is None or not b.is_private(x):
        return None
    if not isinstance(node.op, Concat | Reshape | Transpose) and not (
        isinstance(node.op, Pool) and picks_elements(node.op)
    ):
        return None
    parts = [b.apply(op, part, scale, zero) for part in node.inputs]
    b.origin = node.name
    return b.apply(node.op, *parts)
