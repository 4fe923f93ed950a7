"""Grows a random model step by step, and makes the numbers and operands that steps ask for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from random import Random
from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import bfloat16

from fuzz.models.shapes import RUNS, Dim, Misfit, Shape, broadcasts_to, fixed, joined, most, need, sizes
from fuzz.models.sketch import Sketch, Tensor, code

FLOATS = (*[np.float32] * 12, np.float64, np.float16, np.float16, bfloat16)
INTEGERS = (np.int8, np.uint8, np.int16, np.uint16, np.int32, np.int32, np.uint32, np.int64, np.int64, np.uint64)
_SIZES = (1, 1, 1, 2, 2, 2, 3, 3, 4, 4, 4, 5, 6, 6, 7, 8, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33)
_LARGE_SIZES = (16, 24, 32, 40, 48, 63, 64, 65, 96, 100, 128, 130, 256, 257)
_LONG_SIZES = (513, 1024, 1030, 4100, 33_000)  # which reductions and transpositions cut into pieces
_TRIES = 20
_SPECIALS = (np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 100.0, -100.0)


class Step(NamedTuple):
    take: Callable[[Grower, Tensor], Any]  # gives a tensor, or several
    weight: float


STEPS: list[Step] = []


def step(weight: float = 1) -> Callable[[Any], Any]:
    def register(take: Any) -> Any:
        STEPS.append(Step(take, weight))
        return take

    return register


class Grower(Sketch):
    def __init__(self, seed: int) -> None:
        random = Random(seed)
        self.is_large = random.random() < 0.1
        super().__init__(random, random.choice([13, 17, 18, 21, 21, 23, 23]), 300_000 if self.is_large else 16_000)
        self.numbers = np.random.default_rng(seed)
        self.is_wild = self.chance(0.22)  # NaN, infinities and the ends of integer types may occur
        self.depth = 0
        self.inputs: list[tuple[Tensor, list[np.ndarray]]] = []
        self._may_be_empty = self.chance(0.12)
        self._free = [self._new_free_dim() for _ in range(self.pick(0, 0, 0, 1, 2, 3))]
        # Each model favours a few families of steps, so that these meet each other.
        favour = {family: self.pick(0.2, 1, 1, 6) for family in sorted({s.take.__module__ for s in STEPS})}
        self._weights = [s.weight * favour[s.take.__module__] for s in STEPS]

    def start(self) -> list[Tensor]:
        """The first step, from an input that suits it. Steps that suit few tensors would otherwise be rare."""
        while True:
            take = self._step().take
            for _ in range(_TRIES):
                if results := self._attempt(lambda take=take: take(self, self._any_input())):
                    return results

    def grow(self, x: Tensor, steps: int, ends: Sequence[Tensor] = ()) -> list[Tensor]:
        """Takes so many steps, the first from `x`. Gives the results and `ends` that nothing reads, the latest last."""
        ends = [x, *ends]
        for _ in range(steps):
            attempts = (self._attempt(lambda x=x: self._step().take(self, x)) for _ in range(_TRIES))
            ends += next(filter(None, attempts), [])
            x = ends[-1] if self.chance(0.75) else self.pick(*self.visible)
        read = {name for node in self.nodes for name in node.input}
        return list(dict.fromkeys([*(end for end in ends[1:-1] if end.name not in read), ends[-1]]))[-4:]

    def insist(self, take: Callable[[Grower, Tensor], Any], x: Tensor) -> Tensor:
        """The last result of this one step."""
        attempts = (self._attempt(lambda: take(self, x)) for _ in range(_TRIES // 4))
        need(results := next(filter(None, attempts), []))
        return results[-1]

    def _step(self) -> Step:
        return self.random.choices(STEPS, self._weights)[0]

    def _any_input(self) -> Tensor:
        dtype = self.pick(*FLOATS) if self.chance(0.85) else self.pick(*INTEGERS, bool)
        return self.input(dtype, self.shape(self.pick(1, 2, 2, 3, 3, 3, 4, 4, 4, 5)))

    def _attempt(self, take: Callable[[], Any]) -> list[Tensor]:
        """What does not fit leaves no trace."""
        marks = len(self.nodes), len(self.visible), len(self.inputs), len(self.stored)
        try:
            results = take()
        except (Misfit, IndexError):  # the latter for an axis that a tensor lacks
            for items, mark in zip((self.nodes, self.visible, self.inputs, self.stored), marks):
                del items[mark:]
            return []
        return [results] if isinstance(results, Tensor) else results

    # Sizes

    def size(self) -> int:
        return self.pick(*(_LARGE_SIZES if self.is_large and self.chance(0.7) else _SIZES))

    def dim(self) -> Dim:
        if self._free and self.chance(0.45):
            return self.pick(*self._free)
        return 0 if self._may_be_empty and self.chance(0.1) else self.size()

    def shape(self, rank: int) -> Shape:
        dims = [self.dim() for _ in range(rank)]
        long = self.random.randrange(rank) if rank and self.is_large and self.chance(0.25) else None
        if long is not None:
            dims[long] = self.pick(*_LONG_SIZES)
        while most(*dims) > self.largest // 6:
            dims[self.pick(*(axis for axis in range(rank) if axis != long))] = self.pick(1, 1, 2, 3, 4)
        return tuple(dims)

    def free_dim(self) -> Dim:
        if not self._free:
            self._free.append(self._new_free_dim())
        return self.pick(*self._free)

    def _new_free_dim(self) -> Dim:
        return joined(0 if self._may_be_empty and self.chance(0.3) else self.size() for _ in range(RUNS))

    def axis(self, x: Tensor) -> int:
        need(x.rank)
        return self.pick(-1, self.random.randrange(-x.rank, x.rank), self.random.randrange(x.rank))

    def axes(self, x: Tensor) -> list[int]:
        return list({axis % x.rank: axis for axis in (self.axis(x) for _ in range(self.pick(1, 1, 2, 3)))}.values())

    def length(self, dim: Dim) -> Tensor:
        """A vector of one element that holds `dim`, computed as exporters do."""
        if isinstance(dim, int):
            return self.constant([dim], np.int64)
        places = [(x, axis) for x in self.visible for axis, its in enumerate(x.shape) if its == dim]
        need(places)
        x, axis = self.pick(*places)
        return self.Gather(self.Shape(x), [axis])

    def lengths(self, dims: Iterable[Dim]) -> Tensor:
        dims = list(dims)
        if all(isinstance(dim, int) for dim in dims):
            return self.constant(dims, np.int64)
        return self.Concat(*map(self.length, dims), axis=0)

    # Numbers

    def values(self, dtype: Any, shape: Sequence[int], *, may_be_wild: bool = True) -> np.ndarray:
        dtype, is_wild = np.dtype(dtype), may_be_wild and self.is_wild and self.chance(0.6)
        if dtype.kind == "b":
            return np.asarray(self.numbers.random(shape) < self.pick(0.1, 0.5, 0.5, 0.9))
        if dtype.kind in "iu":
            limits = np.iinfo(dtype)
            reach = limits.max + 1 if is_wild or dtype.itemsize == 1 else self.pick(3, 10, 100)
            data = np.asarray(self.numbers.integers(max(-reach, limits.min), reach, shape, dtype))
            specials: Any = np.array([limits.min, limits.max, 0, 1], dtype)
        else:
            data, specials = np.asarray(self.numbers.standard_normal(shape) * self.pick(1, 1, 1, 3)), _SPECIALS
            if self.chance(0.15):  # ties
                data = np.asarray(np.round(data * 2) / 2)
        if is_wild and data.size:
            places = self.numbers.integers(data.size, size=self.pick(1, 2, 6))
            data.flat[places] = self.numbers.choice(specials, len(places))
        return data.astype(dtype)

    def input(self, dtype: Any, shape: Sequence[Dim], make: Callable[..., Any] | None = None) -> Tensor:
        """`make` takes a shape and the number of the run."""
        x = self.tensor(dtype, shape)
        shapes = [tuple(sizes(dim)[run] for dim in shape) for run in range(RUNS)]
        arrays = [make(each, run) if make else self.values(dtype, each) for run, each in enumerate(shapes)]
        self.inputs.append((x, [np.asarray(array).astype(dtype) for array in arrays]))
        return x

    def weights(self, dtype: Any, shape: Sequence[Dim], depth: int = 1) -> Tensor:
        """Finite, and mostly constant. A sum of `depth` products with them keeps the scale of its inputs."""

        def make(shape: Sequence[int], _: int = 0) -> np.ndarray:
            data = self.values(dtype, shape, may_be_wild=False)
            return np.asarray(data / max(depth, 1) ** 0.5).astype(dtype) if "float" in data.dtype.name else data

        need(most(*shape) <= 2 * self.largest)
        if self.chance(0.12) or not all(isinstance(dim, int) for dim in shape):
            return self.input(dtype, shape, make)
        return self.constant(make(list(map(fixed, shape))))

    def indices(self, limit: Dim, shape: Sequence[Dim], *, signed: bool = True, dtype: Any = np.int64) -> Tensor:
        limits = sizes(limit)
        need(min(limits) > 0)

        def make(shape: Sequence[int], run: int | None = None) -> np.ndarray:
            end = min(limits) if run is None else limits[run]
            return np.asarray(self.numbers.integers(-end * signed, end, shape), dtype)

        is_constant = self.chance(0.5) and all(isinstance(dim, int) for dim in shape)
        return self.constant(make(list(map(fixed, shape)))) if is_constant else self.input(dtype, shape, make)

    def near(self, number: float) -> float:
        """Mostly `number`; otherwise a near miss for the pattern that it is part of."""
        return number if self.chance(0.93) else self.pick(number * 1.02, number * 0.999, -number, number + 1)

    # Operands

    def thinned(self, shape: Shape) -> Shape:
        """A shape that broadcasts to this one."""
        keep = self.pick(0, 0.4, 0.4, 0.8, 1)
        dims = tuple(dim if not isinstance(dim, str) and self.chance(keep) else 1 for dim in shape)
        return dims[self.pick(0, self.random.randint(0, len(dims))) :]

    def partner(self, x: Tensor, dtype: Any = None) -> Tensor:
        """Something that broadcasts to `x`: an earlier value, a constant or a new input."""
        dtype = x.dtype if dtype is None else np.dtype(dtype)
        known = [y for y in self.visible if y.dtype == dtype and broadcasts_to(y.shape, x.shape)]
        if known and self.chance(0.4):
            return self.pick(*known)
        shape = self.thinned(x.shape)
        if self.chance(0.35):
            return self.input(dtype, shape)
        shape = tuple(dim if isinstance(dim, int) else 1 for dim in shape)
        if self.chance(0.25):
            return self.constant(np.full(shape, self.pick(0, 1, 1, 2, -1, 0.5, 3, 6)), dtype)
        return self.constant(self.values(dtype, shape, may_be_wild=self.chance(0.3)))

    def along(self, x: Tensor, axis: int) -> Tensor:
        """One weight for each position along an axis."""
        return self.weights(x.dtype, (x.shape[axis], *[1] * (x.rank - 1 - axis % x.rank)))

    def cast(self, x: Tensor, dtype: Any) -> Tensor:
        return x if x.dtype == dtype else self.Cast(x, to=code(dtype))

    def floating(self, x: Tensor) -> Tensor:
        if x.is_float:
            return x
        return self.cast(x, np.float32) if x.dtype == bool else self.Sin(self.cast(x, np.float32))

    def bounded(self, x: Tensor) -> Tensor:
        """Finite, whatever `x` holds."""
        return self.Tanh(self.Where(self.IsNaN(x), 0, x) if self.is_wild else x)

    def positive(self, x: Tensor) -> Tensor:
        """For an operator with a domain, which only a wild model leaves."""
        return x if self.is_wild and self.chance(0.7) else self.Abs(x) + self.pick(0.25, 0.5, 1)

    def reshape(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        asked = list(shape)
        is_empty = any(isinstance(dim, str) or 0 in sizes(dim) for dim in asked)
        unknown = [i for i, dim in enumerate(asked) if not any(dim in y.shape for y in self.visible)]
        unknown = [i for i in unknown if not isinstance(asked[i], int)]
        if asked and not is_empty and (unknown or self.chance(0.3)):
            asked[unknown[0] if unknown else self.random.randrange(len(asked))] = -1
        if is_empty:
            return self.Reshape(x, self.lengths(asked), allowzero=1, shape=shape)
        copied = [0 if dim == old and self.chance(0.3) else dim for dim, old in zip(asked, x.shape)]
        return self.Reshape(x, self.lengths(copied + asked[len(copied) :]), shape=shape)

    def reduce(self, function: str, x: Tensor, axes: list[int], keepdims: int = 1) -> Tensor:
        if self.opset >= 18 or function == "Sum":
            return self.node(f"Reduce{function}", x, axes, keepdims=keepdims)
        return self.node(f"Reduce{function}", x, axes=axes, keepdims=keepdims)

    def swap(self, x: Tensor, first: int = -1, second: int = -2) -> Tensor:
        order = list(range(x.rank))
        order[first], order[second] = order[second], order[first]
        return self.Transpose(x, perm=order)
