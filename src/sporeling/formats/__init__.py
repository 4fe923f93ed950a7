"""Readers: each verifies the bytes of one format and maps its operators to ours."""

from __future__ import annotations

from importlib import import_module

import numpy as np

from sporeling import limits
from sporeling.errors import InputError, ModelError, UnsupportedError
from sporeling.formats.model import Model, ReadOptions, Source

_IDENTIFIERS = {b"MSL2": "ms", b"TFL3": "tflite"}
_ENCRYPTED = (b"\xd8\x5e\x3a\x7f", b"\xd9\x5e\x3a\x7f", b"\xda\x5e\x3a\x7f")  # AES-GCM, AES-CBC, SM4
_MINDIR_START = b"\x0a"  # field 1 as text; ONNX has a number there


def format_of(data: memoryview) -> str:
    if len(data) == 0:
        raise ModelError("the file is empty")
    if bytes(data[:4]) in _ENCRYPTED:
        raise UnsupportedError("this is an encrypted MindSpore file; export or convert the model without a key")
    if name := _IDENTIFIERS.get(bytes(data[4:8])):
        return name
    if data[:1] == _MINDIR_START:
        return "mindir"
    # A FlatBuffer starts with a small offset; without an identifier, only the `.ms` reader can say what it is.
    return "ms" if len(data) >= 8 and data[2:4] == b"\0\0" else "onnx"


def read_model(source: Source, options: ReadOptions | None = None) -> Model:
    """Read a model of any format, told apart by content."""
    name, options = format_of(source.data), options or ReadOptions()
    if options.signature is not None and name != "tflite":
        raise InputError(f"the model has no signature {options.signature!r}: only TFLite models have signatures")
    with limits.within(limits.Allowance(len(source.data))), np.errstate(all="ignore"):  # a file holds any numbers
        model: Model = import_module(f"{__name__}.{name}").read(source, options)
    return model
