"""Lets a program print what each call gave, or the kind of error that it raised, as lines of JSON."""

import json
import warnings

import numpy as np


def plain(value):
    if isinstance(value, np.ndarray | np.generic):
        return {type(value).__name__: [str(value.dtype), list(value.shape), plain(value.tolist())]}
    if isinstance(value, dict):
        return {type(value).__name__: [[plain(key), plain(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(plain, value)]
    return value if value is None or type(value) in (str, bool, int, float) else repr(value)


def show(label, call, *arguments, **keywords):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            outcome = plain(call(*arguments, **keywords))
        except Exception as error:
            outcome = f"raises {type(error).__name__}"
    print(json.dumps([label, outcome, *sorted({warning.category.__name__ for warning in caught})]))
