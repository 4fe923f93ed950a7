"""What a model should give, and how far a correct result may lie from that.

The answer is NumPy's, on the graph as it is read for the exact shapes, with no pass. The tolerance is measured for
each element: the graph runs again and again with every rounding made larger at random, and the results spread as far
as the model's conditioning lets them. So an element next to a step (a comparison, a floor, a quantised level) may take
either side, and any other element of an exact computation must be exact.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any
from unittest import mock

import ml_dtypes
import numpy as np

from fuzz.models.case import Feeds
from sporeling.errors import Error
from sporeling.formats import Model, ReadOptions, Source, read_model
from sporeling.graph import Op
from sporeling.graph.types import is_float
from sporeling.ops import interpret as interpreter
from sporeling.ops import recorder
from sporeling.ops.elementwise import Cast, Elementwise, Map, Quantize, Where
from sporeling.ops.interpret import apply_reference, interpret
from sporeling.ops.numpy_math import widen
from sporeling.ops.products import MatMul
from sporeling.ops.reduction import Accumulate, Normalize, Reduce, Softmax
from sporeling.ops.windows import Conv, Pool

_UNITS = 8  # in the last place: the error of the worst approximation in the kernels, erf's
_WINOGRAD_GROWTH = 2  # its largest transforms lose a decimal digit, a little more than `_UNITS`
_MOST_RUNS = 64  # with noise; they are made only while an element is unexplained
_QUICK_RUNS = 8  # later ones read the model again, so that the constants that this folds have noise too
_UNROUNDED_RUN = _QUICK_RUNS - 1
_EXACT = {"min", "max", "neg", "abs", "sign", "clip", "relu", "floor", "ceil", "trunc", "rint", "round_away", "fmod"}
_CANCELLING = {"add", "sub", "gelu", "hard_swish", "hard_sigmoid"}  # their error follows the operands, not the result
_SELECTING = {"TopK", "Compress", "Gather", "GatherElements", "GatherND", "Pad", "Concat", "Unique"}


def _read(model: bytes, shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> Model:
    return read_model(Source(model, None), ReadOptions(cautious=True, shapes=dict(shapes)))


_read_once = lru_cache(maxsize=1)(_read)


class Oracle:
    def __init__(self, model: bytes, feeds: Feeds) -> None:
        self._source = model, tuple((name, array.shape) for name, array in feeds.items())
        read = _read_once(*self._source)
        self._graph, self._arguments = read.graph, [feeds[name] for name in read.inputs]
        self.expected = dict(zip(read.outputs, interpret(self._graph, self._arguments)))
        self._noisy: list[list[Any]] = []

    def objection(self, results: dict[str, np.ndarray], slack: float = 0) -> str | None:
        """`slack` is an error, relative and absolute, that floats may have besides."""
        for place, (name, expected) in enumerate(self.expected.items()):
            with np.errstate(all="ignore"):
                noisy = (self._noisy_run(number)[place] for number in range(_MOST_RUNS))
                if found := _objection(results[name], expected, noisy, slack):
                    return f"output {name!r}: {found}"
        return None

    def _noisy_run(self, number: int) -> list[Any]:
        if number == len(self._noisy):
            apply = _unrounded if number == _UNROUNDED_RUN else _Noise(number).apply
            try:
                with mock.patch.object(recorder, "apply_reference", apply):
                    graph = self._graph if number < _QUICK_RUNS else _read(*self._source).graph
                with mock.patch.object(interpreter, "apply_reference", apply):
                    self._noisy.append(interpret(graph, self._arguments))
            except Error:  # the noise changed a size or an index
                self._noisy.append(list(self.expected.values()))
        return self._noisy[number]


def _objection(given: np.ndarray, expected: np.ndarray, noisy: Iterator[np.ndarray], slack: float) -> str | None:
    misfit = f"{given.dtype}{given.shape}, expected {expected.dtype}{expected.shape}"
    if given.dtype != expected.dtype:
        return misfit
    if given.shape != expected.shape:
        return None if any(run.shape != expected.shape for run in noisy) else misfit
    if given.dtype == bool and given.view(np.uint8).max(initial=0) > 1:
        return "a bool that is neither 0 nor 1"
    places = np.flatnonzero(~_same(given, expected))
    gaps, spread = _distance(given.take(places), expected.take(places)), np.zeros(len(places))
    if slack and is_float(given.dtype):
        gaps = gaps - slack * (1 + _size(expected.take(places)))
    while places.size and (run := next(noisy, None)) is not None:
        if run.shape == expected.shape:
            spread = np.maximum(spread, _distance(run.take(places), expected.take(places)))
            places, gaps, spread = (each[gaps > 2 * spread] for each in (places, gaps, spread))
    if not places.size:
        return None
    first = tuple(map(int, np.unravel_index(places[0], given.shape)))
    found = f"{given[first]!s} at {first}, expected {expected[first]!s} within {2 * spread[0]:.3g}"
    return f"{places.size} of {given.dtype}{given.shape} differ: {found}"


def _same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a == b) | ((a != a) & (b != b))


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    gap = np.abs(a.astype(np.float64) - b.astype(np.float64))
    gap = np.where(np.isnan(gap), np.inf, gap if is_float(a.dtype) else np.maximum(gap, 1))
    return np.where(_same(a, b), 0, gap)


def _unrounded(op: Op, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """A fused kernel keeps in float32 what the model stores in half precision between its nodes."""
    return apply_reference(op, [widen(x) if _holds_floats(x) else x for x in arguments])


class _Noise:
    """Runs come in pairs with opposite noise, so that one of each pair crosses any step that is near."""

    def __init__(self, run: int) -> None:
        self._numbers, self._sign = np.random.default_rng(run // 2), (-1) ** run

    def apply(self, op: Op, arguments: Sequence[Any]) -> tuple[Any, ...]:
        if _is_exact(op):
            return apply_reference(op, arguments)
        if isinstance(op, Softmax | Normalize | Quantize) or op.kind == "Attention":  # they round before they cancel
            arguments = [self._shaken(x, _size(x)) if _holds_floats(x) else x for x in arguments]
        results = apply_reference(op, arguments)
        return tuple(self._shaken(y, _scale(op, arguments, y)) if _holds_floats(y) else y for y in results)

    def _shaken(self, y: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """Types narrower than float32 are computed in it, and rounded once more."""
        own, working = ml_dtypes.finfo(y.dtype), np.finfo(np.float64 if y.itemsize == 8 else np.float32)
        reach = _UNITS * float(working.eps) * scale + float(own.eps) * _size(y) * (y.itemsize < 4)
        reach = reach + float(own.smallest_subnormal)  # a zero may be an underflow
        noise = self._sign * self._numbers.uniform(-1, 1, y.shape)
        noise = (noise + np.copysign(1, noise)) / 2  # never near 0, so that few runs are enough
        shaken = y.astype(np.float64) + noise * reach
        shaken = np.where(np.abs(shaken) > float(own.max), y.astype(np.float64), shaken)
        # Kernels flush subnormal numbers, a sum may cancel exactly, and the sign of a zero is free.
        has_cancelled = (np.abs(y.astype(np.float64)) < reach) & (np.abs(noise) > 0.85)
        is_lost = has_cancelled | (np.abs(shaken) < 2 * float(working.smallest_normal))
        return np.asarray(np.where(is_lost, np.copysign(0, noise), shaken)).astype(y.dtype)


def _holds_floats(x: Any) -> bool:
    return isinstance(x, np.ndarray) and is_float(x.dtype)


def _is_exact(op: Op) -> bool:
    if isinstance(op, Map | Reduce | Pool):
        return op.function in _EXACT
    is_nearest = getattr(op, "mode", None) == "nearest"
    return op.moves_data or isinstance(op, Where | Cast) or op.kind in _SELECTING or is_nearest


def _size(x: np.ndarray) -> np.ndarray:
    size = np.abs(x.astype(np.float64))
    return np.where(size < np.inf, size, 0)


def _scale(op: Op, arguments: Sequence[Any], y: np.ndarray) -> np.ndarray:
    """The size of the numbers that are rounded on the way to each element of `y`."""
    sizes = [_size(x) for x in arguments if _holds_floats(x)]
    if isinstance(op, Map) and op.function in _CANCELLING:
        return sum(sizes)
    if isinstance(op, Elementwise):
        return _size(y)
    if isinstance(op, Softmax):
        return (_size(y) + op.log) * _growth(y.shape[op.axis])
    if isinstance(op, Normalize):
        return (_size(y) + op.center) * _growth(math.prod(y.shape[axis] for axis in op.axes))
    if isinstance(op, MatMul | Reduce | Accumulate | Pool | Conv):
        terms = _size(op.reference(*sizes))
        if isinstance(op, Conv) and math.prod(sizes[1].shape[1:-1]) > 1:  # Winograd's error is that of a whole tile
            terms = _WINOGRAD_GROWTH * terms.max(tuple(range(1, y.ndim - 1)), keepdims=True, initial=0)
        count = y.shape[op.axis] if isinstance(op, Accumulate) else sizes[0].size / max(y.size, 1)
        return terms * _growth(sizes[0].shape[-1] if isinstance(op, MatMul) else count)
    return np.asarray(max(size.max(initial=0) for size in (_size(y), *sizes[:1])))


def _growth(terms: float) -> float:
    """The roundings of a long sum add up as a random walk does."""
    return max(1, math.sqrt(terms) / _UNITS)
