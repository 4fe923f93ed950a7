"""What `.ms` and MindIR files both come down to: functions of named values."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sporeling.errors import UnsupportedError
from sporeling.formats.model import UnsupportedOperators
from sporeling.formats.ms.table import Operator
from sporeling.graph import DType, TensorType, Type, UnknownType, dims

_TRAINING = re.compile(r".*Grad(Data|Weight|Filter)?|Apply[A-Z].*|Adam(WeightDecay)?|SGD|Conv2DBackpropFilter.*")


@dataclass(frozen=True)
class Step:
    """A node of the file. Without an `operator`, it is control flow, or else unsupported."""

    name: str
    kind: str
    operator: Operator | None
    inputs: tuple[Hashable, ...]
    outputs: tuple[Hashable, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    dtypes: tuple[DType | None, ...] = ()  # of the results, as declared
    packs: bool = False  # several results are one tuple, under the only output's name
    channels_first: bool = False


@dataclass(eq=False)
class Function:
    name: str
    inputs: tuple[Hashable, ...] = ()
    steps: list[Step] = field(default_factory=list)
    result: Any = ()  # the name of a value, or a list of names for a tuple


@dataclass(frozen=True)
class Port:
    """An input or an output of the model, as declared. A negative dimension is open."""

    name: str
    dtype: DType | None
    shape: tuple[int, ...] | None

    def type(self, shape: tuple[int, ...] | None = None) -> Type:
        shape = self.shape if shape is None else shape
        if shape is None or self.dtype is None:
            return UnknownType(self.dtype)
        sizes = (size if size >= 0 else dims.symbol(f"{self.name}_{axis}") for axis, size in enumerate(shape))
        return TensorType(self.dtype, tuple(sizes))


@dataclass(frozen=True)
class Program:
    entry: Function
    functions: list[Function]
    constants: dict[Hashable, Any]  # arrays, functions, and Python numbers, texts and tuples
    names: Mapping[Hashable, str]  # of the weights
    inputs: list[Port]
    outputs: list[Port]
    tensors: Mapping[Hashable, str]  # the names of what the steps compute


def count_operators(
    nodes: Iterable[tuple[str, str]], known: Container[str], inputs: list[Port], outputs: list[Port], **facts: Any
) -> dict[str, int]:
    """Count (operator, node name) pairs, and refuse the model if it is for training or holds unknown operators.

    The ports and `facts`, which are fields of `Model`, describe a refused file.
    """
    counts: Counter[str] = Counter()
    missing: dict[str, list[str]] = {}
    for kind, name in nodes:
        counts[kind] += 1
        if kind not in known:
            missing.setdefault(kind, []).append(name)
    if training := sorted(filter(_TRAINING.fullmatch, missing)):
        raise UnsupportedError(f"this is a training graph (it holds {', '.join(training)}); export it for inference")
    if missing:
        given, results = ({port.name: port.type() for port in ports} for ports in (inputs, outputs))
        raise UnsupportedOperators.of(missing, inputs=given, outputs=results, operators=dict(counts), **facts)
    return dict(counts)
