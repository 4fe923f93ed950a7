"""LSTM, GRU and RNN."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sporeling.formats.composites.recurrent import recurrent
from sporeling.formats.onnx.converters.common import shape_of
from sporeling.formats.onnx.registry import Floats, Strings, converter
from sporeling.graph import Check, Value
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.recurrent import Cell


def layer(
    b: GraphBuilder,
    cell: Cell,
    inputs: Sequence[Any],
    *,
    hidden_size: int | None = None,
    direction: str = "forward",
    activations: Strings | None = None,
    activation_alpha: Floats | None = None,
    activation_beta: Floats | None = None,
    clip: float | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
    input_forget: int = 0,
) -> list[Value]:
    if hidden_size is not None:
        b.require(Check(shape_of(inputs[2], 3, "R")[2], "==", hidden_size, "the last dimension of R"))
    return recurrent(
        b,
        cell,
        *inputs,
        direction=direction,
        activations=activations,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        clip=clip,
        layout=layout,
        linear_before_reset=bool(linear_before_reset),
        input_forget=bool(input_forget),
    )


def _register_layer(cell: Cell) -> None:
    @converter(cell.upper(), shared=layer, ignored=["output_sequence"])
    def convert(b: GraphBuilder, x: Value, w: Value, r: Value, *optional: Value | None, **options: Any) -> list[Value]:
        return layer(b, cell, [x, w, r, *optional], **options)


_register_layer("lstm")
_register_layer("gru")
_register_layer("rnn")
