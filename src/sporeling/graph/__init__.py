"""Values, nodes, graphs, types and symbolic dimensions."""

from sporeling.graph.checks import AssumptionFailed, Check
from sporeling.graph.core import Graph, Label, Node, NotStatic, Value
from sporeling.graph.dims import Dim, Expr, Shape
from sporeling.graph.op import Op
from sporeling.graph.types import Array, DType, ListType, OptionalType, TensorType, Type, UnknownType

__all__ = [
    "Array",
    "AssumptionFailed",
    "Check",
    "DType",
    "Dim",
    "Expr",
    "Graph",
    "Label",
    "ListType",
    "Node",
    "NotStatic",
    "Op",
    "OptionalType",
    "Shape",
    "TensorType",
    "Type",
    "UnknownType",
    "Value",
]
