"""The entry to lowering: groups a graph's nodes, and has each group's generator write its kernels."""

from __future__ import annotations

from sporeling.backends.cpu import kernels, registry
from sporeling.backends.cpu.depth_first import chain_layers
from sporeling.backends.cpu.instructions import Lowered
from sporeling.backends.cpu.lowering import Lowering, Shared
from sporeling.backends.cpu.watching import WatchedLowering
from sporeling.backends.lowering.fusion import fuse
from sporeling.graph import Graph, Node

kernels.register_all()


def decline(node: Node) -> str | None:
    """Why no kernel can be generated for `node`."""
    return registry.decline(node)


def lower(graph: Graph, shared: Shared) -> Lowered:
    """Nodes that `decline` refuses, those with nested graphs among them, are left to the driver as `Delegated`."""

    def has_epilogue(node: Node) -> bool:
        found = registry.find(node.op)
        return found is not None and found.has_epilogue and decline(node) is None

    groups = fuse(graph, lambda node: decline(node) is None, has_epilogue)
    lowering = WatchedLowering if graph.is_watched else Lowering
    return lowering(shared, graph, chain_layers(shared.module.target, graph, groups)).run()
