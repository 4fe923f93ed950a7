"""Weights that come as bytes. Readers map them from a file, so they get one."""

from __future__ import annotations

import os
import tempfile
from pathlib import PurePosixPath

from sporeling.errors import ModelError
from sporeling.formats.mindir.messages import EXTERNAL_DATA, GRAPH, MODEL, TENSOR, Message


def folder_with_weights(model: bytes, weights: bytes) -> tempfile.TemporaryDirectory[str]:
    """Holds `weights` under the name that a MindIR model has for them."""
    graphs = Message(memoryview(model), MODEL).messages("graph", GRAPH) if model.startswith(b"\n") else []
    tensors = (tensor for graph in graphs for tensor in graph.messages("parameter", TENSOR))
    names = {place.text("location") for tensor in tensors for place in tensor.messages("external_data", EXTERNAL_DATA)}
    if len(names) != 1:
        raise ModelError(f"weight_bytes needs a MindIR model with one file of weights, and this one has {len(names)}")
    name = PurePosixPath(*names)
    if name.is_absolute() or ".." in name.parts or "\\" in str(name) or ":" in str(name):
        raise ModelError(f"its data file {str(name)!r} lies outside the model's folder")
    folder = tempfile.TemporaryDirectory(prefix="sporeling-weights-")
    path = os.path.join(folder.name, name)
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(weights)
    except (OSError, ValueError) as error:
        folder.cleanup()
        raise ModelError(f"cannot keep weight_bytes as the file {str(name)!r}: {error}") from None
    return folder
