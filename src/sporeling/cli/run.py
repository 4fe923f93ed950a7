"""`sporeling run`"""

from __future__ import annotations

import math
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from sporeling.cli.options import (
    Cores,
    Devices,
    InputFiles,
    Mean,
    ModelFile,
    Pins,
    Precisions,
    Shapes,
    Std,
    Threads,
    Timeout,
    image_scaling,
)
from sporeling.cli.start import start
from sporeling.cli.terminal import note, say
from sporeling.errors import InputError
from sporeling.runtime.signature import describe_tensor

_MOST_ITEMS_SHOWN = 8


def run(
    model: ModelFile,
    inputs: InputFiles = None,
    shape: Shapes = None,
    top: Annotated[int, typer.Option(min=0, help="How many of each output's largest values to show.")] = 5,
    save: Annotated[Path | None, typer.Option(help="An .npz file, an .npy file for one output, or a folder.")] = None,
    mean: Mean = "0",
    std: Std = "1",
    threads: Threads = None,
    cores: Cores = None,
    precision: Precisions = None,
    device: Devices = None,
    pin: Pins = None,
    timeout: Timeout = None,
) -> None:
    """Run a model once, and show its outputs."""
    scaling = image_scaling(mean, std)
    outputs = start(
        model,
        inputs,
        shape,
        threads,
        device,
        timeout=timeout,
        scaling=scaling,
        pins=pin,
        precision=precision,
        cores=cores,
    ).outputs
    for name, value in outputs.items():
        _show(name, value, top)
    if save is not None:
        _save(save, [item for name, value in outputs.items() for item in _arrays(name, value)])
        note(f"saved to {save}")


def _show(name: str, value: Any, top: int) -> None:
    if isinstance(value, list):
        say(f"{name}: list of {len(value)}", "bold")
        for index, item in enumerate(value[:_MOST_ITEMS_SHOWN]):
            _show(f"{name}[{index}]", item, top)
    elif isinstance(value, np.ndarray):
        say(f"{name}: {describe_tensor(value.dtype, value.shape)}", "bold")
        for line in _values(value, top):
            say(f"  {line}")
    else:
        say(f"{name}: {'absent' if value is None else value}", "bold")


def _values(array: Any, top: int) -> Iterator[str]:
    """The largest values with their places; the first ones, where values have no order."""
    flat = array.reshape(-1)
    if array.dtype.kind in "Oc":
        places = np.arange(min(top, flat.size))
    else:
        numbers = flat.astype(np.float64)
        if missing := np.count_nonzero(np.isnan(numbers)):
            yield f"{missing} of {flat.size} values are NaN"
        places = np.argsort(-numbers, kind="stable")[:top]
    labels = [str([int(index) for index in np.unravel_index(place, array.shape)]) for place in places]
    for label, item in zip(labels, flat[places].tolist()):
        text = f"{item:.6g}" if isinstance(item, float) and not math.isnan(item) else repr(item)
        yield f"{label:{max(map(len, labels))}}  {text}" if array.ndim else text


def _arrays(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """An output as arrays that NumPy loads without pickles."""
    if isinstance(value, list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _arrays(f"{name}.{key}", item)
    elif value is not None:
        array = np.asarray(value)
        if array.dtype.hasobject:
            array = np.array(array.tolist()).reshape(array.shape)
        elif array.dtype.isbuiltin == 2:  # from `ml_dtypes`, for which the format has no name
            array = array.astype(np.float32 if "float" in array.dtype.name else np.int8)
        yield name, array


def _save(path: Path, arrays: list[tuple[str, Any]]) -> None:
    if path.suffix == ".npz":
        with zipfile.ZipFile(path, "w") as archive:  # `numpy.savez` takes some names for its own arguments
            for name, array in arrays:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.save(file, array)
    elif path.suffix == ".npy":
        if len(arrays) != 1:
            raise InputError(f"an .npy file holds one array, but there are {len(arrays)}: save to .npz or to a folder")
        np.save(path, arrays[0][1])
    else:
        path.mkdir(parents=True, exist_ok=True)
        taken = set()
        for name, array in arrays:
            stem = re.sub(r"[^A-Za-z0-9_.-]|^\.", "_", name)[:200] or "_"
            while stem.lower() in taken:
                stem += "_"
            taken.add(stem.lower())
            np.save(path / f"{stem}.npy", array)
