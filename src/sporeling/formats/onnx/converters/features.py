"""The operators of `ai.onnx.ml` that prepare features and present results."""

from __future__ import annotations

from typing import Any

import numpy as np

from sporeling.errors import ModelError
from sporeling.formats.onnx.converters.norms import divided_by_norm
from sporeling.formats.onnx.converters.reductions import REDUCTIONS
from sporeling.formats.onnx.registry import MAP_VALUES, Floats, Ints, Strings, choose, converter, one_of
from sporeling.graph import Array, Check, Value, dims
from sporeling.graph.types import FLOAT32, INT64, STRING, is_float
from sporeling.limits import expect_modest
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.classical import DictToRow, RowsToDicts
from sporeling.ops.text import Find

_WORDS_IN_A_KEY = 8  # what a Python number takes, with its place in a tuple


def rows(b: GraphBuilder, x: Value) -> Value:
    """A vector is one sample."""
    return b.reshape(x, [x.shape[0], dims.product(x.shape[1:])] if x.rank > 1 else [1, x.size])


def given_list(
    subject: str, floats: Floats = (), ints: Ints = (), strings: Strings = (), tensor: Array | None = None
) -> Array:
    """The one form of a list that the node has."""
    forms = ((floats, FLOAT32), (ints, INT64), (strings, STRING))
    given = [np.array(items, dtype) for items, dtype in forms if items] + ([] if tensor is None else [tensor.ravel()])
    if len(given) != 1:
        raise ModelError(f"expected one list of {subject}, got {len(given)}")
    return given[0]


def _places(b: GraphBuilder, x: Value, keys: Array) -> Value:
    return b.apply(Find(), b.cast(x, keys.dtype), b.constant(keys))


def _looked_up(b: GraphBuilder, x: Value, keys: Array, values: Array, default: Any) -> Value:
    if len(keys) != len(values):
        raise ModelError(f"there are {len(keys)} keys, but {len(values)} values")
    return b.gather(b.constant(np.append(values, np.array(default, values.dtype))), _places(b, x, keys))


@converter("ai.onnx.ml.LabelEncoder")
def label_encoder(
    b: GraphBuilder,
    x: Value,
    *,
    keys_floats: Floats = (),
    keys_int64s: Ints = (),
    keys_strings: Strings = (),
    keys_tensor: Array | None = None,
    values_floats: Floats = (),
    values_int64s: Ints = (),
    values_strings: Strings = (),
    values_tensor: Array | None = None,
    classes_strings: Strings = (),
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Array | None = None,
) -> Value:
    if classes_strings:
        defaults: Any = {"default_int64": default_int64, "default_string": default_string}
        return category_mapper(b, x, cats_strings=classes_strings, cats_int64s=range(len(classes_strings)), **defaults)
    keys = given_list("keys", keys_floats, keys_int64s, keys_strings, keys_tensor)
    values = given_list("values", values_floats, values_int64s, values_strings, values_tensor)
    usual = default_string if values.dtype == STRING else default_float if is_float(values.dtype) else default_int64
    return _looked_up(b, x, keys, values, usual if default_tensor is None else default_tensor.item())


@converter("ai.onnx.ml.CategoryMapper")
def category_mapper(
    b: GraphBuilder,
    x: Value,
    *,
    cats_int64s: Ints,
    cats_strings: Strings,
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Value:
    numbers, names = np.array(cats_int64s, INT64), np.array(cats_strings, STRING)
    if x.dtype == STRING:
        return _looked_up(b, x, names, numbers, default_int64)
    return _looked_up(b, x, numbers, names, default_string)


@converter("ai.onnx.ml.OneHotEncoder")
def one_hot_encoder(
    b: GraphBuilder, x: Value, *, cats_int64s: Ints = (), cats_strings: Strings = (), zeros: int = 1
) -> Value:
    categories = given_list("categories", ints=cats_int64s, strings=cats_strings)
    places = b.unsqueeze(_places(b, x, categories), [-1])
    if not zeros:
        unknown = b.reduce("sum", b.cast(b.map("less", places, 0), INT64), range(places.rank))
        b.require(Check(b.dims(unknown)[0], "==", 0, "the number of unknown categories"))
    return b.cast(b.map("equal", places, b.iota(len(categories))), FLOAT32)


@converter("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(b: GraphBuilder, x: Value, indices: Value) -> Value:
    return b.gather(rows(b, x) if x.rank == 1 else x, b.reshape(indices, [-1]), -1)


@converter("ai.onnx.ml.FeatureVectorizer")
def feature_vectorizer(b: GraphBuilder, *inputs: Value, inputdimensions: Ints) -> Value:
    parts = zip((rows(b, b.cast(x, FLOAT32)) for x in inputs), inputdimensions, strict=True)
    return b.concat([b.pad(x, [0, 0], [0, width - x.shape[1]]) for x, width in parts], 1)


@converter("ai.onnx.ml.Binarizer")
def binarizer(b: GraphBuilder, x: Value, *, threshold: float = 0.0) -> Value:
    return b.cast(b.map("greater", x if is_float(x.dtype) else b.cast(x, np.float64), threshold), x.dtype)


@converter("ai.onnx.ml.Imputer")
def imputer(
    b: GraphBuilder,
    x: Value,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    replaced = replaced_value_float if is_float(x.dtype) else replaced_value_int64
    is_missing = b.map("is_nan", x) if np.isnan(replaced) else b.map("equal", x, replaced)
    return b.where(is_missing, b.constant(given_list("values", imputed_value_floats, imputed_value_int64s), x.dtype), x)


@converter("ai.onnx.ml.Scaler")
def scaler(b: GraphBuilder, x: Value, *, offset: Floats = (0.0,), scale: Floats = (1.0,)) -> Value:
    x = x if is_float(x.dtype) else b.cast(x, FLOAT32)
    return b.cast(b.map("mul", b.map("sub", x, b.constant(offset, x.dtype)), b.constant(scale, x.dtype)), FLOAT32)


@converter("ai.onnx.ml.Normalizer")
def normalizer(b: GraphBuilder, x: Value, *, norm: str = "MAX") -> Value:
    x = b.cast(x, FLOAT32)
    return divided_by_norm(b, x, REDUCTIONS[one_of("norm", norm, "MAX", "L1", "L2").title()](b, x, [-1]))


@converter("ai.onnx.ml.ZipMap")
def zip_map(b: GraphBuilder, x: Value, *, classlabels_int64s: Ints = (), classlabels_strings: Strings = ()) -> Value:
    labels = given_list("labels", ints=classlabels_int64s, strings=classlabels_strings)
    return b.apply(RowsToDicts(tuple(labels.tolist())), rows(b, x))


@converter("ai.onnx.ml.DictVectorizer")
def dict_vectorizer(
    b: GraphBuilder, x: Value, *, int64_vocabulary: Ints = (), string_vocabulary: Strings = ()
) -> Value:
    keys, dtype = (
        given_list("keys", ints=int64_vocabulary, strings=string_vocabulary),
        b.shared.get((MAP_VALUES, x.name), FLOAT32),
    )
    return b.apply(DictToRow(dtype, tuple(keys.tolist()), "" if dtype == STRING else 0), x)


@converter("ai.onnx.ml.CastMap")
def cast_map(
    b: GraphBuilder, x: Value, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Value:
    dtype: Any = choose("cast_to", cast_to, {"TO_FLOAT": FLOAT32, "TO_INT64": INT64, "TO_STRING": STRING})
    is_sparse = one_of("map_form", map_form, "DENSE", "SPARSE") == "SPARSE"
    expect_modest([max_map * is_sparse, _WORDS_IN_A_KEY], INT64)
    return b.apply(DictToRow(dtype, tuple(range(max_map)) if is_sparse else None), x)
