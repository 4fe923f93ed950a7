"""Spectra, determinants and image files. The standard's function bodies give the window functions."""

from __future__ import annotations

import numpy as np

from sporeling.errors import ModelError
from sporeling.formats.composites.basics import along, from_dim
from sporeling.formats.onnx.converters.common import integer, one_dim, shape_of
from sporeling.formats.onnx.registry import converter, one_of
from sporeling.formats.onnx.types import element_type
from sporeling.graph import Check, Value
from sporeling.limits import expect_modest
from sporeling.ops.algebra import Determinant, Fourier, Inverse
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.images import DecodeImage
from sporeling.ops.shapes import normal_axis


@converter("DFT")
def dft(
    b: GraphBuilder,
    x: Value,
    length: Value | None = None,
    axis: Value | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Value:
    chosen = normal_axis(integer(axis) if axis else -2 if opset >= 20 else 1, x.rank)
    usual = 2 * (x.shape[chosen] - 1) if inverse and onesided else x.shape[chosen]
    return b.apply(Fourier(chosen, one_dim(b, length) if length else usual, bool(inverse), bool(onesided)), x)


@converter("STFT")
def stft(
    b: GraphBuilder,
    x: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    signal = b.unsqueeze(x, [2]) if x.rank == 2 else x
    samples, hop = shape_of(signal, 3, "the signal")[1], one_dim(b, step)
    width = window.size if window else one_dim(b, length) if length else samples
    b.require(Check(hop, ">=", 1, "the step between frames"))
    b.require(Check(samples, ">=", width, "the length of the signal"))
    if window and length:
        b.require(Check(width, "==", one_dim(b, length), "the length of the window"))
    starts = b.map("mul", b.iota((samples - width) // hop + 1), from_dim(b, hop))
    frames = b.gather(signal, b.map("add", along(b, starts, 0, 2), b.iota(width)), 1)
    if window:
        frames = b.map("mul", frames, along(b, window, 2, 4))
    return b.apply(Fourier(2, width, onesided=bool(onesided)), frames)


@converter("MelWeightMatrix")
def mel_weight_matrix(
    b: GraphBuilder, bands: Value, length: Value, rate: Value, low: Value, high: Value, *, output_datatype: int = 1
) -> Value:
    expect_modest((max(integer(length), 1), max(integer(bands), 1)), np.float64)
    count, bins = integer(bands), np.arange(integer(length) // 2 + 1)[:, None]
    lowest, highest = low.constant().item(), high.constant().item()
    if not 0 <= lowest <= highest < np.inf or integer(rate) < 1:
        raise ModelError(f"cannot place bands from {lowest} to {highest} Hz at {integer(rate)} samples a second")
    # The mel scale is log(1 + hertz / 700), up to a factor.
    mels = np.linspace(np.log1p(lowest / 700), np.log1p(highest / 700), count + 2, endpoint=False)
    edges = (integer(length) + 1) * 700 * np.expm1(mels) // integer(rate)
    left, peak, right = edges[:-2], edges[1:-1], edges[2:]
    slope = np.maximum((peak - bins) / np.maximum(peak - left, 1), (bins - peak) / np.maximum(right - peak, 1))
    return b.cast(b.constant(np.maximum(1 - slope, 0)), element_type(output_datatype))


@converter("Det")
def determinant(b: GraphBuilder, x: Value) -> Value:
    return b.apply(Determinant(), x)


@converter("com.microsoft.Inverse")
def inverse(b: GraphBuilder, x: Value) -> Value:
    return b.apply(Inverse(), x)


@converter("ImageDecoder")
def image_decoder(b: GraphBuilder, x: Value, *, pixel_format: str = "RGB") -> Value:
    one_of("pixel_format", pixel_format, "RGB", "BGR", "Grayscale")
    image = b.apply(DecodeImage("L" if pixel_format == "Grayscale" else "RGB"), x)
    return b.slice(image, {2: (None, None, -1)}) if pixel_format == "BGR" else image
