"""What every reader takes and gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sporeling.errors import UnsupportedError, abridged
from sporeling.formats.weights import StoredWeights
from sporeling.graph import Array, Graph, Type
from sporeling.limits import Allowance, allowance
from sporeling.ops.custom import Kernels

_MOST_NODES_NAMED = 5


@dataclass(frozen=True)
class Source:
    """A model's bytes, mapped where they come from a file. Weights are views into them."""

    data: memoryview
    path: Path | None = None
    fetch: Callable[[str], object] | None = None  # brings a data file that is not beside the model yet


@dataclass(frozen=True)
class ReadOptions:
    cautious: bool = False  # assume nothing: see `Recorder`; input dimensions of one name may then differ too
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # replace those declared; -1 is a free size
    signature: str | None = None  # which entry of a TFLite model
    kernels: Kernels = field(default_factory=dict)  # the user's, which come before the reader's own operators
    weights: Mapping[str, Array] = field(default_factory=dict)  # replace those that the file stores under these names
    outputs: tuple[str, ...] = ()  # tensors or nodes, in place of the model's outputs
    labels: bool = False  # whether values keep the names of their tensors, for callbacks
    only_weights: bool = False  # give a model with nothing else, which is far quicker


@dataclass(frozen=True)
class Model:
    """The graph's inputs are `inputs`, then the `state`; its outputs are `outputs`, then the new state."""

    format: str
    graph: Graph
    inputs: dict[str, Type]  # as declared, or as `ReadOptions.shapes` has them
    outputs: dict[str, Type]  # as inferred, with declared names for the dimensions that are not fixed
    state: tuple[Array, ...] = ()  # first values of the variables that last from run to run
    metadata: dict[str, str] = field(default_factory=dict)
    operators: dict[str, int] = field(default_factory=dict)  # counts, under the format's own names
    tags: Mapping[str, str] = field(default_factory=dict, kw_only=True)  # "cpu", "gpu" or "npu", by node name
    header: Mapping[str, Any] = field(default_factory=dict, kw_only=True)  # in the format's own terms, as JSON holds it
    files: tuple[Path, ...] = ()  # other files that the weights come from
    weight_bytes: int | None = None  # as the file stores them, where the reader keeps count
    weights: StoredWeights = field(default_factory=StoredWeights, kw_only=True)
    allowance: Allowance = field(default_factory=allowance, kw_only=True)  # the one that it was read within

    @staticmethod
    def of_weights(format: str, weights: StoredWeights) -> Model:
        return Model(format, Graph((), (), ()), {}, {}, weights=weights)


class UnsupportedOperators(UnsupportedError):
    """Lists all of a model's unknown operators, and keeps what the file tells without being translated."""

    nodes: Mapping[str, Sequence[str]]  # the names of the nodes of each operator
    declared: Model  # with an empty graph

    @classmethod
    def of(cls, nodes: Mapping[str, Sequence[str]], **facts: Any) -> UnsupportedOperators:
        """`facts` are the fields of `Model` but for the graph, with inputs and outputs as the file declares them."""
        listed = (f"{operator} ({_some(names)})" for operator, names in sorted(nodes.items()))
        error = cls(f"the model has operators that are not supported: {'; '.join(listed)}")
        error.nodes, error.declared = nodes, Model(graph=Graph((), (), ()), **facts)
        return error

    def __reduce__(self) -> tuple[Any, ...]:
        return UnsupportedError, self.args


def _some(names: Sequence[str]) -> str:
    return f"node{'s' * (len(names) > 1)} {abridged(names, _MOST_NODES_NAMED, repr)}"
