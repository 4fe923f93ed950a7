"""A model with its inputs and the machine to compile it for, all made from one seed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from fuzz.models import steps  # noqa: F401  (importing them registers them)
from fuzz.models.grower import Grower
from fuzz.models.shapes import RUNS, Dim
from fuzz.models.sketch import MICROSOFT, code
from sporeling.backends.cpu.driver.launches import CYCLES_PER_THREAD
from sporeling.backends.cpu.target import GENERIC, KIB, Target, host_target, runnable_isas

Feeds = dict[str, np.ndarray]


class Case(NamedTuple):
    model: bytes
    feeds: Sequence[Feeds]
    isa: str = ""  # the host's own, with its extensions
    l2_bytes: int = 512 * KIB
    cycles_per_thread: int = CYCLES_PER_THREAD
    threads: Sequence[int] = (3,)  # besides one
    is_wild: bool = False  # it meets what ONNX leaves open, such as NaN in a maximum
    device: str = "cpu"  # "reference" tries the passes alone

    @property
    def target(self) -> Target:
        return replace(_shaped_like(self.isa), l2_bytes=self.l2_bytes)


@cache
def _shaped_like(isa: str) -> Target:
    """Where the host lacks `isa`: its lanes and registers, in the host's instructions."""
    if not isa or isa in runnable_isas():
        return host_target(isa)
    host = host_target(runnable_isas()[-1])
    return replace(GENERIC[isa], triple=host.triple, cpu=host.cpu, features=host.features)


def generate(seed: int) -> Case:
    g = Grower(seed)
    first = g.start()
    outputs = g.grow(first[-1], g.pick(0, 1, 1, 1, 2, 2, 2, 3, 3, 4, 6), first)
    outputs = list(dict.fromkeys(outputs + [g.pick(*g.visible) for _ in range(g.pick(0, 0, 0, 1, 2))]))
    names: dict[Dim, str] = {}

    def declared(dim: Dim) -> int | str | None:
        if isinstance(dim, int):
            return dim if g.chance(0.98) else None
        return names.setdefault(dim, f"n{len(names)}") if g.chance(0.9) else None

    inputs = [helper.make_tensor_value_info(x.name, code(x.dtype), list(map(declared, x.shape))) for x, _ in g.inputs]
    results = [helper.make_tensor_value_info(x.name, code(x.dtype), None) for x in outputs]
    graph = helper.make_graph(g.nodes, f"seed{seed}", inputs, results, g.stored)
    opsets = [helper.make_opsetid("", g.opset), helper.make_opsetid(MICROSOFT, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    feeds = [{x.name: arrays[run] for x, arrays in g.inputs} for run in range(RUNS)]
    if all(isinstance(dim, int) for x, _ in g.inputs for dim in x.shape):
        feeds.pop()
    isa = g.pick("", "", "avx2", "sse2", "sse2", "avx512", "neon")
    # A small cache and cheap threads make small tensors take the paths of large ones.
    machine = isa, g.pick(16, 32, 64, 512, 512) * KIB, g.pick(CYCLES_PER_THREAD, 20, 20)
    return pruned(Case(b"", feeds, *machine, (g.pick(2, 3, 4), g.pick(2, 5, 8)), g.is_wild), model)


def pruned(case: Case, model: onnx.ModelProto) -> Case:
    """With this model, less what its outputs do not need."""
    graph = model.graph
    needed = _prune(graph)
    for items in (graph.input, graph.initializer):
        _keep(items, [item.name in needed for item in items])
    feeds = [{port.name: each[port.name] for port in graph.input} for each in case.feeds]
    return case._replace(model=model.SerializeToString(), feeds=feeds)


def bodies(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def _prune(graph: onnx.GraphProto) -> set[str]:
    needed, alive = {port.name for port in graph.output}, []
    for node in reversed(graph.node):
        alive.append(not needed.isdisjoint(node.output))
        if alive[-1]:
            needed.update(node.input, *map(_prune, bodies(node)))
    _keep(graph.node, alive[::-1])
    return needed


def _keep(items: onnx.GraphProto, wanted: list[bool]) -> None:
    for place in reversed(range(len(wanted))):
        if not wanted[place]:
            del items[place]
