"""What a kernel is to produce, and where."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from sporeling.backends.lowering.views import View
from sporeling.graph import Node, Shape, Value
from sporeling.graph.types import FLOAT32, INT32
from sporeling.ops.elementwise import Cast, Dequantize, Quantize


@dataclass(frozen=True)
class Result:
    """`final`, computed by `nodes` from what the kernel supplies (`anchor`) and from `operands`, into `destination`.

    All views have the same shape, of rank 1 or more, and any strides. A kernel treats it as rows along the last axis.
    """

    destination: View
    final: Value
    anchor: Value | None = None
    nodes: tuple[Node, ...] = ()
    operands: dict[Value, View] = field(default_factory=dict)

    @staticmethod
    def plain(destination: View) -> Result:
        """Stores what the kernel supplies, as it is."""
        value = Value(destination.type)
        return Result(at_least_1d(destination), value, value)

    @staticmethod
    def copy(source: View, destination: View) -> Result:
        value = Value(destination.type)
        return Result(
            at_least_1d(destination), value, operands={value: at_least_1d(source.broadcast(destination.shape))}
        )

    @property
    def shape(self) -> Shape:
        return self.destination.shape

    @property
    def views(self) -> list[View]:
        return [self.destination, *self.operands.values()]

    @property
    def is_quantized(self) -> bool:
        from_integers = self.anchor is not None and self.anchor.dtype == INT32
        return from_integers or any(isinstance(node.op, Quantize | Dequantize) for node in self.nodes)

    @property
    def takes_floats(self) -> bool:
        """Whether the kernel may supply whole numbers as float32, because nothing but a cast to that reads them."""
        return bool(self.nodes) and all(node.op == Cast(FLOAT32) for node in self.nodes if self.anchor in node.inputs)

    def with_views(self, change: Callable[[View], View]) -> Result:
        operands = {value: change(view) for value, view in self.operands.items()}
        return replace(self, destination=change(self.destination), operands=operands)

    def transposed(self, perm: Sequence[int]) -> Result:
        return self.with_views(lambda view: view.transposed(perm))

    def reshaped(self, shape: Shape) -> Result | None:
        """In another shape, if every view allows it. Splitting an axis, or adding one of length 1, always works."""
        views = {view: changed for view in self.views if (changed := view.reshaped(shape)) is not None}
        return self.with_views(views.__getitem__) if views.keys() >= set(self.views) else None


def at_least_1d(view: View) -> View:
    return view if view.shape else view.broadcast((1,))
