"""Judges outputs by the tool's rules, and prints its lines."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from statistics import fmean
from typing import Any

import numpy as np

from sporeling.cli.mslite.data import Array, Expected
from sporeling.cli.mslite.flags import Flags
from sporeling.cli.terminal import printable
from sporeling.errors import RunError

_OPENING, _CLOSING = "================ Comparing Output data ================", "=" * 55 + "\n"
_MOST_VALUES, _MOST_TEXTS = 50, 5  # that are printed
_ABSOLUTE, _RELATIVE, _NEAR_ZERO = 1e-8, 1e-5, 1e-5


def check_accuracy(outputs: Mapping[str, Any], expected: Mapping[str, Expected], flags: Flags) -> None:
    biases = list(_measured(outputs, expected, _bias, "Mean bias"))
    mean_bias = 100 * fmean(biases or [0])
    print(f"Mean bias of all nodes/tensors: {mean_bias:g}%\n{_CLOSING}")
    if not mean_bias <= flags.accuracyThreshold:
        raise RunError(f"Mean bias of all nodes/tensors is too big: {mean_bias:g}%, over {flags.accuracyThreshold:g}%")
    if (least := flags.cosineDistanceThreshold) < -1:
        return
    # Release 2.7 fails a run whose distance is *below* the threshold, which only wrong outputs can pass.
    similarity = fmean(list(_measured(outputs, expected, _similarity, "Mean cosine distance")) or [1])
    print(f"Cosine distance of all nodes/tensors: {1 - similarity:.15g}")
    print(f"Cosine similarity of all nodes/tensors: {similarity:.15g}\n{_CLOSING}")
    if not similarity >= least:
        raise RunError(f"Mean cosine similarity of all nodes/tensors is too small: {similarity:.15g}, under {least:g}")


def first_values(array: Array, count: int) -> str:
    values = array.ravel()[:count]
    return "".join(f"{printable(str(x))} " if array.dtype.hasobject else f"{float(x):g} " for x in values)


def _measured(
    outputs: Mapping[str, Any], expected: Mapping[str, Expected], measure: Callable[[Array, Array], float], label: str
) -> Iterator[float]:
    """Of each output that holds numbers. Texts must be equal."""
    print(_OPENING)
    for name, (wanted, place) in expected.items():
        got = outputs[name]
        if not isinstance(got, np.ndarray) or _without_last_ones(got.shape) != _without_last_ones(wanted.shape):
            found = f"the shape {list(got.shape)}" if isinstance(got, np.ndarray) else "no shape"
            raise RunError(f"{place}: output {name!r} has {found}, and the file has {list(wanted.shape)}")
        got, wanted = got.ravel(), wanted.ravel()
        shown = first_values(got, _MOST_TEXTS if got.dtype.hasobject else _MOST_VALUES)
        print(f"Data of node {printable(name)} : {shown}")
        if got.dtype.hasobject:
            if len(wrong := np.flatnonzero(got != wanted)):
                raise RunError(f"{place}: element {wrong[0]} is {got[wrong[0]]!r}, not {wanted[wrong[0]]!r}")
            continue
        with np.errstate(over="ignore"):
            got = got.astype(np.float32)  # as the file's values are
        for subject, values in ((f"output {name!r}", got), (f"{place}: the expected {name!r}", wanted)):
            if not np.isfinite(values).all():
                raise RunError(f"{subject} has nan or inf data, at element {np.isfinite(values).argmin()}")
        yield (figure := measure(got.astype(np.float64), wanted.astype(np.float64)))
        print(f"{label} of node/tensor {printable(name)} : {100 * figure:g}%")


def _without_last_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return _without_last_ones(shape[:-1]) if shape[-1:] == (1,) else shape


def _bias(got: Array, wanted: Array) -> float:
    """The mean error of those elements that are off."""
    error, size = abs(got - wanted), abs(wanted)
    is_tiny = size < np.finfo(np.float32).eps
    is_off = np.where(is_tiny, error > _NEAR_ZERO, error > _ABSOLUTE + _RELATIVE * size)
    return float((error / np.where(is_tiny, 1, size))[is_off].mean()) if is_off.any() else 0.0


def _similarity(got: Array, wanted: Array) -> float:
    if not (got.any() and wanted.any()):
        return float(got.any() == wanted.any())
    # Rounded as the tool's float32 is, so that outputs which are equal pass a threshold of 1.
    return float(np.float32(got @ wanted / (np.linalg.norm(got) * np.linalg.norm(wanted))))
