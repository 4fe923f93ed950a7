"""Resizing, and reading an image at computed places."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from sporeling.formats.composites.sampling import sampled_on_grid, tensorflow_resize
from sporeling.formats.mindir.operators.table import OPERATORS
from sporeling.formats.ms.table import CoordinateTransformMode, Floats
from sporeling.graph import Shape, Value
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.resize import Coordinates, Resize, scaled_length

# Files name these by text or by number.
_GRID_MODES = {0: "linear", "bilinear": "linear", 1: "nearest", "nearest": "nearest", 2: "cubic", "bicubic": "cubic"}
_GRID_PADDINGS = {key: name for number, name in enumerate(("zeros", "border", "reflection")) for key in (number, name)}


def _resizing(mode: Literal["nearest", "linear", "cubic"]) -> Callable[..., Value]:
    def convert(
        b: GraphBuilder, x: Value, size: Shape, align_corners: bool = False, half_pixel_centers: bool = False
    ) -> Value:
        op = tensorflow_resize(mode, size[-2:], align_corners=align_corners, half_pixel=half_pixel_centers)
        return b.apply(op, x)

    return convert


OPERATORS.add("ResizeNearestNeighbor", "ResizeNearestNeighborV2", images=1)(_resizing("nearest"))
OPERATORS.add("ResizeBilinear", "ResizeBilinearV2", images=1)(_resizing("linear"))
OPERATORS.add("ResizeBicubic", images=1)(_resizing("cubic"))


@OPERATORS.add("ResizeLinear1D", images=1)
def resize_line(
    b: GraphBuilder, x: Value, size: Shape, coordinate_transformation_mode: CoordinateTransformMode = "ALIGN_CORNERS"
) -> Value:
    aligned = coordinate_transformation_mode == "ALIGN_CORNERS"
    return b.apply(Resize((1,), size[-1:], None, "linear", "align_corners" if aligned else "half_pixel"), x)


def _upsampling(mode: Literal["nearest", "linear", "cubic"]) -> Callable[..., Value]:
    """PyTorch's conventions."""

    def convert(
        b: GraphBuilder, x: Value, output_size: Shape = (), scales: Floats = (), align_corners: bool = False
    ) -> Value:
        sizes = output_size or tuple(scaled_length(*pair) for pair in zip(x.shape[1:-1], scales, strict=True))
        centred: Coordinates = "align_corners" if align_corners else "half_pixel"
        coordinates: Coordinates = "asymmetric" if mode == "nearest" else centred
        factors = None if output_size else scales
        return b.apply(Resize(tuple(range(1, 1 + len(sizes))), sizes, factors, mode, coordinates, "floor"), x)

    return convert


OPERATORS.add("UpsampleNearest1D", "UpsampleNearest2D", "UpsampleNearest3D", images=1)(_upsampling("nearest"))
OPERATORS.add("UpsampleLinear1D", "UpsampleBilinear2D", "UpsampleTrilinear3D", images=1)(_upsampling("linear"))
OPERATORS.add("UpsampleBicubic2D", images=1)(_upsampling("cubic"))


@OPERATORS.add("GridSampler2D", "GridSampler3D")
def sample_grid(
    b: GraphBuilder,
    x: Value,
    grid: Value,
    interpolation_mode: Any = "bilinear",
    padding_mode: Any = "zeros",
    align_corners: bool = False,
) -> Value:
    mode, padding = _GRID_MODES[interpolation_mode], _GRID_PADDINGS[padding_mode]
    return sampled_on_grid(b, x, grid, mode, padding, align_corners=align_corners)
