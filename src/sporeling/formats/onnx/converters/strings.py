"""Operators on text."""

from __future__ import annotations

from typing import Any

import numpy as np

from sporeling.errors import ModelError
from sporeling.formats.onnx.converters.common import zeros
from sporeling.formats.onnx.converters.indexing import compress
from sporeling.formats.onnx.registry import Floats, Ints, Strings, choose, converter, one_of
from sporeling.graph import Check, Value, dims
from sporeling.graph.types import FLOAT32, STRING
from sporeling.limits import expect_modest
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.text import CountGrams, Find, TextCase, TextJoin, TextMatch, TextSplit, compiled


@converter("StringConcat")
def string_concat(b: GraphBuilder, x: Value, y: Value) -> Value:
    return b.apply(TextJoin(), *b.align([x, y]))


@converter("StringSplit")
def string_split(b: GraphBuilder, x: Value, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Value, ...]:
    return b.apply_many(TextSplit(lambda text: text.split(delimiter or None, maxsplit)), x)


@converter("RegexFullMatch")
def regex_full_match(b: GraphBuilder, x: Value, *, pattern: str = "") -> Value:
    return b.apply(TextMatch(compiled(pattern)), x)


@converter("StringNormalizer", ignored=["locale"])
def string_normalizer(
    b: GraphBuilder, x: Value, *, stopwords: Strings = (), is_case_sensitive: int = 0, case_change_action: str = "NONE"
) -> Value:
    b.require(Check(dims.product(x.shape[:-1]), "==", 1, "the number of rows"))
    case: Any = choose("case_change_action", case_change_action, {"NONE": None, "LOWER": "lower", "UPPER": "upper"})
    if stopwords:
        compared = [b.reshape(x, [-1]), b.constant(stopwords, STRING)]
        found = b.apply(Find(), *(v if is_case_sensitive else b.apply(TextCase("lower"), v) for v in compared))
        x = compress(b, x, b.map("less", found, 0), axis=-1)
        x = b.pad(x, [0] * x.rank, [0] * (x.rank - 1) + [dims.equal(x.shape[-1], 0)], fill=zeros(b, STRING))
    return b.apply(TextCase(case), x) if case else x


@converter("TfIdfVectorizer")
def tf_idf(
    b: GraphBuilder,
    x: Value,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints = (),
    pool_strings: Strings = (),
    weights: Floats = (),
) -> Value:
    pool = pool_strings if x.dtype == STRING else pool_int64s
    sections = enumerate(zip(ngram_counts, [*ngram_counts[1:], len(pool)]), 1)
    grams = [
        tuple(pool[at : at + size]) for size, (start, end) in sections for at in range(start, min(end, len(pool)), size)
    ]
    if len(grams) != len(ngram_indexes) or min(ngram_indexes) < 0:
        raise ModelError(f"expected an index that is not negative for each of the {len(grams)} n-grams of {x.dtype}")
    columns = {
        gram: index for gram, index in zip(grams, ngram_indexes) if min_gram_length <= len(gram) <= max_gram_length
    }
    width = max(ngram_indexes) + 1
    expect_modest([width], FLOAT32, len(ngram_indexes))
    counts = b.apply(CountGrams(columns, width, max_skip_count), b.unsqueeze(x, [0]) if x.rank == 1 else x)
    if one_of("mode", mode, "TF", "IDF", "TFIDF") == "IDF":
        counts = b.map("min", counts, 1)
    if weights and mode != "TF":
        by_column = np.ones(width, FLOAT32)
        by_column[ngram_indexes] = weights
        counts = b.map("mul", counts, b.constant(by_column))
    return b.reshape(counts, [*x.shape[:-1], width])


@converter("com.microsoft.Tokenizer")
def tokenizer(
    b: GraphBuilder,
    x: Value,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Strings = (),
    tokenexp: str = "",
) -> Value:
    token, cuts = compiled(tokenexp or "(?s)."), [compiled(separator) for separator in separators if separator]

    def split(text: str) -> list[str]:
        pieces = [text] if cuts else [match[0] for match in token.finditer(text)]
        for cut in cuts:
            pieces = [part for piece in pieces for part in cut.split(piece)[:: cut.groups + 1]]
        kept = [piece for piece in pieces if len(piece) >= max(mincharnum, 1)]
        return ["\x02", *kept, "\x03"] if mark else kept

    return b.apply_many(TextSplit(split, pad_value), x)[0]
