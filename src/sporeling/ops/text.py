"""Operators on strings, which are object arrays of `str`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from sporeling.errors import ModelError, RunError, UnsupportedError
from sporeling.graph import Array, DType, Op, TensorType
from sporeling.graph.types import BOOL, FLOAT32, INT64, STRING, is_float
from sporeling.ops.numpy_math import NumpyMath, widen
from sporeling.ops.selection import Counted
from sporeling.ops.shapes import broadcast_shapes, expect_rank, expect_same_dtype, expect_text


def _each(function: Callable[..., Any], dtype: DType, *operands: Array) -> Array:
    pairs = np.broadcast(*operands)
    return np.array([function(*items) for items in pairs], dtype).reshape(pairs.shape)


def compiled(pattern: str) -> re.Pattern[str]:
    """As in RE2, which models are written for, `\\w` and its like mean ASCII."""
    if re.search(r"\[:\^?[a-z]+:\]|(?<!\\)\\[pP]", pattern):
        raise UnsupportedError(f"the named character classes in the pattern {pattern!r} are not supported")
    try:
        return re.compile(pattern, re.ASCII)
    except (re.error, OverflowError) as error:
        raise ModelError(f"cannot read the pattern {pattern!r}: {error}") from error


@dataclass(frozen=True)
class DecodeText(Op):
    """Callers may give strings as UTF-8 bytes."""

    def infer(self, x: TensorType) -> TensorType:
        expect_text(x)
        return x

    def reference(self, x: Array) -> Array:
        try:
            return _each(lambda text: text.decode() if isinstance(text, bytes) else text, STRING, x)
        except UnicodeDecodeError as error:
            raise RunError(f"a string is not UTF-8: {error}") from error


@dataclass(frozen=True)
class NumberToText(Op):
    """The shortest plain decimal that reads back as the same number; "NaN", "INF" and "-INF" for those."""

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(STRING, x.shape)

    def reference(self, x: Array) -> Array:
        def spell(number: Any) -> str:
            return np.format_float_positional(number, trim="-").upper().replace("NAN", "NaN")

        return _each(spell if is_float(x.dtype) else lambda number: str(int(number)), STRING, widen(x))


@dataclass(frozen=True)
class TextToNumber(Op):
    dtype: DType  # float64, int64 or uint64

    def infer(self, x: TensorType) -> TensorType:
        expect_text(x)
        return TensorType(self.dtype, x.shape)

    def reference(self, x: Array) -> Array:
        def read(text: str) -> Any:
            if not is_float(self.dtype) and re.fullmatch(r"\s*[-+]?\d+\s*", text):
                return np.uint64(int(text) % 2**64).astype(self.dtype)
            return NumpyMath.cast(np.array(float(text)), self.dtype)

        try:
            return _each(read, self.dtype, x)
        except ValueError as error:
            raise RunError(str(error)) from error


@dataclass(frozen=True)
class TextJoin(Op):
    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        expect_text(a, b)
        return a.with_shape(broadcast_shapes(a.shape, b.shape))

    def reference(self, a: Array, b: Array) -> Array:
        return _each(str.__add__, STRING, a, b)


@dataclass(frozen=True)
class TextCase(Op):
    case: Literal["lower", "upper"]

    def infer(self, x: TensorType) -> TensorType:
        expect_text(x)
        return x

    def reference(self, x: Array) -> Array:
        return _each(getattr(str, self.case), STRING, x)


@dataclass(frozen=True)
class TextMatch(Op):
    """Whether the whole of each string matches."""

    pattern: re.Pattern[str]
    folds = False

    def infer(self, x: TensorType) -> TensorType:
        expect_text(x)
        return TensorType(BOOL, x.shape)

    def reference(self, x: Array) -> Array:
        return _each(lambda text: self.pattern.fullmatch(text) is not None, BOOL, x)


@dataclass(frozen=True)
class TextSplit(Counted):
    """The pieces of each string along a new last axis, filled up with `padding`, and their int64 numbers."""

    split: Callable[[str], list[str]]
    padding: str = ""
    folds = False

    def infer(self, x: TensorType) -> tuple[TensorType, TensorType]:
        expect_text(x)
        return x.with_shape((*x.shape, self.count)), TensorType(INT64, x.shape)

    def reference(self, x: Array) -> tuple[Array, Array]:
        rows = [self.split(text) for text in x.flat]
        most = max(map(len, rows), default=0)
        pieces = np.array([row + [self.padding] * (most - len(row)) for row in rows], STRING)
        return pieces.reshape(*x.shape, most), np.array(list(map(len, rows)), INT64).reshape(x.shape)


@dataclass(frozen=True)
class Find(Op):
    """`(x, keys)`: the int64 position of each element among the keys, or -1. The last of equal keys counts, and NaN
    equals NaN. For strings and numbers."""

    def infer(self, x: TensorType, keys: TensorType) -> TensorType:
        expect_same_dtype(x, keys)
        expect_rank(keys, 1, "the keys")
        return TensorType(INT64, x.shape)

    def reference(self, x: Array, keys: Array) -> Array:
        places = {key if key == key else None: place for place, key in enumerate(keys.tolist())}
        found = [places.get(item if item == item else None, -1) for item in x.ravel().tolist()]
        return np.array(found, INT64).reshape(x.shape)


@dataclass(frozen=True, eq=False)
class CountGrams(Op):
    """How often each of `grams` occurs in each row, with up to `most_skipped` tokens, evenly, between its own."""

    grams: dict[tuple[Any, ...], int]  # each with its column in the result
    width: int
    most_skipped: int

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def infer(self, x: TensorType) -> TensorType:
        expect_rank(x, 2, "the tokens")
        return TensorType(FLOAT32, (x.shape[0], self.width))

    def reference(self, x: Array) -> Array:
        counts, sizes = np.zeros((len(x), self.width), FLOAT32), set(map(len, self.grams))
        for row, tokens in zip(counts, x.tolist()):
            seen = Counter(
                gram
                for size in sizes
                for step in range(1, 2 + (min(self.most_skipped, len(tokens)) if size > 1 else 0))
                for gram in zip(*(tokens[index * step :] for index in range(size)))
            )
            for gram in seen.keys() & self.grams.keys():
                row[self.grams[gram]] += seen[gram]
        return counts
