"""Makes a failing case as small as it can be while it still fails in the same way."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fuzz.models.case import Case, bodies, pruned
from fuzz.models.oracle import Oracle
from fuzz.models.sketch import code
from sporeling import Error

_LONGEST_SHOWN = 12  # elements


def shrink(case: Case, still_fails: Callable[[Case], bool]) -> Case:
    while True:
        before = case
        for simpler in (_plainer, _fewer_runs, _fewer_outputs, _earlier_outputs, _later_inputs, _bypasses, _shorter):
            while (found := next((c for c in simpler(case) if c is not case and still_fails(c)), None)) is not None:
                case = found
        if case is before:
            return case


def _parsed(case: Case) -> onnx.ModelProto:
    return onnx.load_from_string(case.model)


def _fewer_runs(case: Case) -> Iterator[Case]:
    return (case._replace(feeds=[feeds]) for feeds in case.feeds if len(case.feeds) > 1)


def _giving(case: Case, names: list[str]) -> Case:
    model = _parsed(case)
    del model.graph.output[:]
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    return pruned(case, model)


def _fewer_outputs(case: Case) -> Iterator[Case]:
    names = [port.name for port in _parsed(case).graph.output]
    return (_giving(case, [name for name in names if name != dropped]) for dropped in names if len(names) > 1)


def _intermediates(case: Case) -> list[str]:
    graph = _parsed(case).graph
    outputs = {port.name for port in graph.output}
    makes_lists = ("SequenceEmpty", "SequenceInsert", "SequenceErase", "SplitToSequence")
    lists = {name for node in graph.node if node.op_type in makes_lists for name in node.output}
    lists |= {node.input[0] for node in graph.node if node.op_type in ("ConcatFromSequence", "SequenceAt")}
    read = {name for each in _graphs(graph) for node in each.node for name in node.input}
    return [name for node in graph.node for name in node.output if name in read - outputs - lists]


def _earlier_outputs(case: Case) -> Iterator[Case]:
    return (_giving(case, [name]) for name in _intermediates(case))


def _later_inputs(case: Case) -> Iterator[Case]:
    """An intermediate becomes an input, which holds what NumPy computes for it."""
    names = _intermediates(case)
    probe = _giving(case, names)
    try:
        runs = [Oracle(probe.model, feeds).expected for feeds in probe.feeds] if names else []
    except Error:
        return
    for name in reversed(names):
        model, arrays = _parsed(case), [np.array(run[name]) for run in runs]
        shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*(array.shape for array in arrays))]
        for node in model.graph.node:
            node.output[:] = [f"{name}_unused" if each == name else each for each in node.output]
        model.graph.input.append(helper.make_tensor_value_info(name, code(arrays[0].dtype), shape))
        yield pruned(case._replace(feeds=[{**feeds, name: x} for feeds, x in zip(case.feeds, arrays)]), model)


def _graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    return [graph, *(inner for node in graph.node for body in bodies(node) for inner in _graphs(body))]


def _bypasses(case: Case) -> Iterator[Case]:
    """The readers of a node read one of its inputs instead, in bodies too."""
    nodes = [node for graph in _graphs(_parsed(case).graph) for node in graph.node]
    for result, source in ((node.output[0], name) for node in reversed(nodes) for name in node.input[:2] if name):
        model = _parsed(case)
        for node in (node for graph in _graphs(model.graph) for node in graph.node):
            node.input[:] = [source if name == result else name for name in node.input]
        if len((bypassed := pruned(case, model)).model) < len(case.model) - len(result) * len(nodes):
            yield bypassed


def _plainer(case: Case) -> Iterator[Case]:
    """No machine code, or else the host's; and fixed sizes."""
    if case.device == "cpu":
        yield case._replace(device="reference")
    plain = Case(case.model, case.feeds)
    for field in ("isa", "l2_bytes", "cycles_per_thread"):
        if getattr(case, field) != getattr(plain, field):
            yield case._replace(**{field: getattr(plain, field)})
    if len(case.feeds) == 1 and (model := _declared_as_fed(case)) != case.model:
        yield case._replace(model=model)


def _declared_as_fed(case: Case, *, fixed_only: bool = False) -> bytes:
    model = _parsed(case)
    for port in model.graph.input:
        for dim, size in zip(port.type.tensor_type.shape.dim, case.feeds[0][port.name].shape):
            if not fixed_only or dim.HasField("dim_value"):
                dim.dim_value = size
    return model.SerializeToString()


def _shorter(case: Case) -> Iterator[Case]:
    """All axes of one length are cut, in inputs and weights alike."""
    if len(case.feeds) > 1:
        return
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in _parsed(case).graph.initializer}
    lengths = {size for array in (*case.feeds[0].values(), *stored.values()) for size in array.shape if size > 1}
    for old, new in [(size, less) for size in sorted(lengths, reverse=True) for less in sorted({1, size // 2})]:

        def cut(array: np.ndarray, old: int = old, new: int = new) -> np.ndarray:
            return np.array(array[tuple(slice(new if size == old else None) for size in array.shape)], array.dtype)

        model = _parsed(case)
        for tensor in model.graph.initializer:
            if stored[tensor.name].dtype != np.int64:
                tensor.CopyFrom(numpy_helper.from_array(cut(stored[tensor.name]), tensor.name))
        shorter = case._replace(model=model.SerializeToString(), feeds=[{k: cut(x) for k, x in case.feeds[0].items()}])
        if (shorter := shorter._replace(model=_declared_as_fed(shorter, fixed_only=True))).model != case.model:
            yield shorter


def describe(case: Case) -> str:
    """The graph in ONNX's textual syntax, then the first numbers of its weights and inputs."""
    model = _parsed(case)
    stored = [(tensor.name, numpy_helper.to_array(tensor)) for tensor in model.graph.initializer]
    del model.graph.initializer[:]
    settings = {field: getattr(case, field) for field in case._fields[2:]}
    lines = [f"opset {model.opset_import[0].version}, {settings}", onnx.printer.to_text(model.graph)]
    for role, arrays in (("stored", stored), *(("fed", feeds.items()) for feeds in case.feeds)):
        for name, x in arrays:
            numbers = " ".join(map(str, x.flat[:_LONGEST_SHOWN])) + " ..." * (x.size > _LONGEST_SHOWN)
            lines.append(f"{role} {name}: {x.dtype}{list(x.shape)} {numbers}")
    return "\n".join(lines)
