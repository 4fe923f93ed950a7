"""The text operators of on-device reply models: sentences to n-grams, n-grams to hashes, hashes to labels."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from sporeling.errors import ModelError, RunError
from sporeling.graph import Array, Op, TensorType
from sporeling.graph.types import FLOAT32, INT32, STRING
from sporeling.ops.fingerprint import fingerprint
from sporeling.ops.selection import Counted
from sporeling.ops.shapes import expect_rank, expect_text

_LONGEST_SENTENCE, _MOST_GRAMS, _FEATURES = 300, 1 << 20, 1_000_000
_MARKERS = ("<S>", "<E>", "<S> <E>")
_REWRITES = (
    (r'[.*()"]', ""),
    (r"\s('t|'nt|n't|'d|'ll|'s|'m|'ve|'re)([\s,;:/]|\Z)", r"\1\2"),
    *(
        (rf"(\S+){short}", rf"\1 {full}")
        for short, full in zip(("'ll", "'nt", "'re", "'ve", "n't"), ("will", "not", "are", "have", "not"))
    ),
    ("i'm", "i am"),
    (r"([?!])\1+", r"\1"),
    (r"([^?!]+)([?!])", r"\1 \2 "),
    (r"([?!])([?!])", r"\1 \2"),
)


@dataclass(frozen=True)
class NormalizeSentences(Op):
    """Lower case, without punctuation or contractions, between a start and an end marker."""

    def infer(self, x: TensorType) -> TensorType:
        expect_text(x)
        return x

    def reference(self, x: Array) -> Array:
        def normal(text: str) -> str:
            text = text.encode(errors="surrogateescape").lower().strip().decode("latin-1")
            for pattern, replacement in _REWRITES:
                text = re.sub(pattern, replacement, text, flags=re.ASCII)
            kept = text.strip(" \t\n\v\f\r,:;-&'\"")[:_LONGEST_SENTENCE]
            return f"<S> {kept.encode('latin-1').decode(errors='surrogateescape')} <E>"

        return np.array([normal(text) for text in x.flat], object).reshape(x.shape)


@dataclass(frozen=True)
class SkipGrams(Counted):
    """A sentence's runs of `size` words (or of up to that many), with at most `skip` words left out at each gap."""

    size: int
    skip: int
    shorter_too: bool

    def infer(self, sentence: TensorType) -> TensorType:
        expect_text(sentence)
        return TensorType(STRING, (self.count,))

    def reference(self, sentence: Array) -> Array:
        words = [word for word in sentence.item().split(" ") if word]
        grams: list[str] = []
        pending: list[tuple[tuple[int, ...], bool]] = [((start,), False) for start in reversed(range(len(words)))]
        for _ in range(_MOST_GRAMS):
            if not pending:
                return np.array(grams, object)
            places, extended = pending.pop()
            if not extended and len(places) < self.size:  # a run comes after those that it begins
                following = range(places[-1] + 1, min(places[-1] + self.skip + 2, len(words)))
                pending += [(places, True), *(((*places, place), False) for place in reversed(following))]
            elif self.shorter_too or len(places) == self.size:
                grams.append(" ".join(words[place] for place in places))
        raise RunError(f"a sentence of {len(words)} words has too many n-grams")


@dataclass(frozen=True)
class HashFeatures(Op):
    """Each n-gram's hash, and its number of words as a weight. Both are 0 for the bare markers."""

    def infer(self, grams: TensorType) -> tuple[TensorType, TensorType]:
        expect_text(grams)
        return TensorType(INT32, grams.shape), TensorType(FLOAT32, grams.shape)

    def reference(self, grams: Array) -> tuple[Array, Array]:
        real = np.array([gram not in _MARKERS for gram in grams], bool)
        hashes = [fingerprint(gram.encode(errors="surrogateescape")) % _FEATURES for gram in grams]
        return np.array(hashes, INT32) * real, np.array([gram.count(" ") + 1 for gram in grams], FLOAT32) * real


@dataclass(frozen=True)
class ProjectionBits(Op):
    """For each float32 seed: whether the weighted sum of the hashes of (seed, int32 feature) is positive."""

    def infer(self, seeds: TensorType, features: TensorType, weights: TensorType) -> TensorType:
        if (seeds.dtype, features.dtype) != (FLOAT32, INT32):
            raise ModelError(f"expected float32 seeds and int32 features, got {seeds.dtype} and {features.dtype}")
        return TensorType(INT32, seeds.shape)

    def reference(self, seeds: Array, features: Array, weights: Array) -> Array:
        hashes = [fingerprint(seed.tobytes() + feature.tobytes()) for seed in seeds.flat for feature in features]
        signed = np.array(hashes, np.uint64).view(np.int64).reshape(*seeds.shape, len(features))
        return np.asarray(signed.astype(np.float64) @ weights > 0, INT32)


@dataclass(frozen=True)
class RankLabels(Op):
    """Each feature that is a key votes for that key's labels. Gives the `count` best, and their mean weights.

    Places that no label reaches with at least `threshold` hold -1 and 0.
    """

    count: int
    threshold: float

    def infer(self, features: TensorType, keys: TensorType, *table: TensorType) -> tuple[TensorType, TensorType]:
        labels, weights = table
        expect_rank(labels, 2, "the labels")
        if self.count < 0 or weights.shape != labels.shape or keys.shape != labels.shape[:1]:
            raise ModelError(f"cannot rank {self.count} labels from {keys}, {labels} and {weights}")
        return TensorType(INT32, (self.count,)), TensorType(FLOAT32, (self.count,))

    def reference(self, features: Array, keys: Array, labels: Array, weights: Array) -> tuple[Array, Array]:
        rows = [row for feature in features for row in np.flatnonzero(keys == feature)[:1]]
        votes: dict[int, float] = defaultdict(float)
        for label, weight in zip(labels[rows].flat, weights[rows].flat):
            votes[label] += weight / len(features)
        best = sorted((label for label in votes if votes[label] >= self.threshold), key=lambda label: -votes[label])
        ranked, shares = np.full(self.count, -1, INT32), np.zeros(self.count, FLOAT32)
        for place, label in enumerate(best[: self.count]):
            ranked[place], shares[place] = label, votes[label]
        return ranked, shares
