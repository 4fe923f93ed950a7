"""Finds in a model what a session has to know of it, apart from its program."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sporeling.formats import Model
from sporeling.graph import Dim, Expr, ListType, OptionalType, TensorType, Type, Value
from sporeling.graph.dims import is_symbol
from sporeling.graph.types import unwrapped
from sporeling.ops.custom import Custom
from sporeling.ops.late import Late
from sporeling.runtime.signature import Port
from sporeling.session.variant import Outline, Workshop


def outline(model: Model, workshop: Workshop) -> Outline:
    inputs, outputs = ports(model)
    nodes = list(model.graph.walk())
    if workshop.devices.kernels and any(isinstance(node.op, Custom | Late) for node in nodes):
        workshop.stop_caching()  # nothing tells whether a user's function has changed
    folder = Path(workshop.source.home or "").parent
    names = [os.fspath(file.relative_to(folder) if file.is_relative_to(folder) else file) for file in model.files]
    return Outline(
        inputs,
        outputs,
        state=[np.array(array, order="C") for array in model.state],
        ties=ties_of(model.graph.inputs[: len(inputs)]),
        late_nodes=sum(isinstance(node.op, Late) for node in nodes),
        has_control_flow=any(node.op.graphs for node in nodes),
        metadata=model.metadata,
        header=dict(model.header),
        files=[(name, workshop.digest_of(name)) for name in names],
    )


def ports(model: Model) -> tuple[list[Port], list[Port]]:
    """A free dimension that the file leaves unnamed is named after the place where it first stands."""
    names: dict[Expr, str] = {}

    def port(name: str, type_: Type) -> Port:
        item = unwrapped(type_)
        dims = item.shape if isinstance(item, TensorType) else item.item_shape if isinstance(item, ListType) else None
        shape = None if dims is None else tuple(size(dim, f"{name}_{axis}") for axis, dim in enumerate(dims))
        return Port(name, item.dtype, shape, isinstance(item, ListType), isinstance(type_, OptionalType))

    def size(dim: Dim | None, place: str) -> int | str:
        if not isinstance(dim, Expr):
            return place if dim is None else int(dim)
        is_named = dim.atom is not None and is_symbol(dim) and dim.atom.kind != f"n{dim.atom.serial}"
        return str(dim) if is_named else names.setdefault(dim, place)

    inputs, outputs = ([port(*item) for item in side.items()] for side in (model.inputs, model.outputs))
    return inputs, outputs


def ties_of(inputs: Sequence[Value]) -> list[list[tuple[int, int]]]:
    places = defaultdict(list)
    for index, value in enumerate(inputs):
        type_ = unwrapped(value.type)
        for axis, dim in enumerate(type_.shape if isinstance(type_, TensorType) else ()):
            if isinstance(dim, Expr):
                places[dim].append((index, axis))
    return [tie for tie in places.values() if len(tie) > 1]
