"""`sporeling inspect`"""

from __future__ import annotations

import json
from collections import defaultdict
from functools import partial
from typing import TYPE_CHECKING, Any

from sporeling.cli.options import AsJson, ModelFile, Shapes
from sporeling.cli.sizes import Sizes
from sporeling.cli.terminal import counted, quantity, say, show_table, some
from sporeling.errors import Error
from sporeling.runtime.signature import Port, describe_dtype
from sporeling.session.source import ModelSource
from sporeling.session.variant import Recipe, as_declared

if TYPE_CHECKING:
    from sporeling.formats import Model
    from sporeling.graph import Graph

_LONGEST_METADATA = 200


def inspect(model: ModelFile, shape: Shapes = None, as_json: AsJson = False) -> None:
    """Describe a model: its inputs, outputs, operators and cost, and what would not run as machine code."""
    source = ModelSource(model)
    try:
        report = _report(source, shape or [])
    except Error as error:
        source.name_in(error)
        raise
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _show(report)


def _report(source: ModelSource, shapes: list[str]) -> dict[str, Any]:
    from sporeling.formats.model import UnsupportedOperators
    from sporeling.session import build, outlining

    unsupported = {}
    try:
        model = as_declared(partial(build.read, source))
    except UnsupportedOperators as error:
        model, unsupported = error.declared, dict(error.nodes)
    inputs, outputs = outlining.ports(model)
    report = {
        "file": source.label,
        "format": model.format,
        "file_bytes": source.size + sum(file.stat().st_size for file in model.files),
        "inputs": list(map(_port, inputs)),
        "outputs": list(map(_port, outputs)),
        "metadata": model.metadata,
        "operators": dict(sorted(model.operators.items(), key=lambda item: (-item[1], item[0]))),
        "unsupported": unsupported,
        **dict.fromkeys(("weight_bytes", "flops", "flops_shapes", "not_native")),
    }
    if unsupported:
        return report
    report["weight_bytes"] = _weight_bytes(model.graph) if model.weight_bytes is None else model.weight_bytes
    optimised, sizes = build.optimised(model), Sizes(inputs, shapes)
    sizes.reconcile(optimised, inputs)
    tensors = [port for port in inputs if not port.is_list and port.dtype is not None]
    if shapes or all(port.shape is not None for port in tensors):
        guessed = {port.name: sizes.guess(port) for port in tensors}
        if any(port.shape is None for port in tensors):
            model = build.read(source, Recipe(True, tuple(guessed.items())))
            optimised = build.optimised(model)
        report |= {"flops": _flops(model, guessed), "flops_shapes": guessed}
    return report | {"not_native": _not_native(optimised)}


def _port(port: Port) -> dict[str, Any]:
    return port._asdict() | {
        "dtype": None if port.dtype is None else describe_dtype(port.dtype),
        "type": port.describe(),
    }


def _weight_bytes(graph: Graph) -> int:
    values = {*graph.outputs, *(value for node in graph.walk() for value in node.inputs)}
    return sum(value.data.nbytes for value in values if value.data is not None)


def _flops(model: Model, shapes: dict[str, tuple[int, ...]]) -> int:
    """Each branch and each loop's body counts once, and a size that depends on data counts as 1."""
    from sporeling.graph import Expr, TensorType
    from sporeling.graph.dims import estimate, substitute

    sizes = {
        dim: size
        for name, value in zip(model.inputs, model.graph.inputs)
        if isinstance(value.type, TensorType)
        for dim, size in zip(value.shape, shapes[name])
        if isinstance(dim, Expr)
    }
    counts = (
        node.op.flops(*(value.type for value in node.inputs)) for node in model.graph.walk() if not node.op.graphs
    )
    return sum(max(int(estimate(substitute(count, sizes), 1)), 0) for count in counts)


def _not_native(graph: Graph) -> list[dict[str, Any]]:
    from sporeling.backends.cpu import CpuBackend
    from sporeling.ops.symbolic import Bind, Dims

    cpu = CpuBackend()
    groups = defaultdict(list)
    for node in graph.walk():
        if not isinstance(node.op, Bind | Dims) and (reason := cpu.decline(node)) is not None:
            groups[node.op.kind, reason].append(node.name)
    return [{"operator": kind, "reason": reason, "nodes": nodes} for (kind, reason), nodes in groups.items()]


def _show(report: dict[str, Any]) -> None:
    say(f"{report['file']}: {report['format']}, {quantity(report['file_bytes'], 'B')}", "bold")
    if report["weight_bytes"] is not None:
        say(f"weights: {quantity(report['weight_bytes'], 'B')}")
    if report["flops"] is not None:
        declared = {port["name"]: port["shape"] for port in report["inputs"]}
        shapes = [f"{name} {list(shape)}" for name, shape in report["flops_shapes"].items() if shape != declared[name]]
        say(f"work: {quantity(report['flops'], 'FLOP')}" + (f", with {some(shapes)}" if shapes else ""))
    for side in ("input", "output"):
        show_table((side, "type"), [(port["name"], port["type"]) for port in report[f"{side}s"]])
    if report["metadata"]:
        show_table(("metadata", ""), [(key, _shortened(text)) for key, text in report["metadata"].items()])
    show_table(("operator", ">nodes"), report["operators"].items())
    if report["unsupported"]:
        show_table(("not supported", "nodes"), [(kind, some(names)) for kind, names in report["unsupported"].items()])
        say()
        say(f"This model cannot run: it has {counted(len(report['unsupported']), 'unsupported operator')}.", "bold red")
    elif report["not_native"]:
        rows = [(item["operator"], some(item["nodes"]), item["reason"]) for item in report["not_native"]]
        show_table(("runs on NumPy", "nodes", "why"), rows)
    else:
        say()
        say("Everything runs as machine code.", "green")


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_METADATA else f"{text[:_LONGEST_METADATA]}..."
