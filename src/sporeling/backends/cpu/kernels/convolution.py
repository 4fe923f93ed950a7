"""Convolutions and pools: picks the kernel for each shape."""

from __future__ import annotations

from dataclasses import replace

from sporeling.backends.cpu.epilogue import Writer
from sporeling.backends.cpu.kernels import plain_products
from sporeling.backends.cpu.kernels.matmul import write_product
from sporeling.backends.cpu.lowering import Lowering
from sporeling.backends.cpu.products.chains import write_chain
from sporeling.backends.cpu.products.dense import Dense, inline_tile, input_of, most_of, weights_of
from sporeling.backends.cpu.products.layers import Layer, as_image, as_images
from sporeling.backends.cpu.products.pixels import Limits, Sink, cut_for_tasks, locate_task, task_count, typical_side
from sporeling.backends.cpu.products.winograd import write_winograd
from sporeling.backends.cpu.products.winograd_costs import choose_winograd
from sporeling.backends.cpu.registry import generator
from sporeling.backends.lowering.result import Result
from sporeling.backends.lowering.views import View
from sporeling.graph import Node
from sporeling.ops.low_precision import IntegerConv
from sporeling.ops.windows import Conv, Pool

_TYPICAL_PATCH_WIDTH = 48
_LEAST_PIXELS_PER_TASK = 24


def _unless_tuned(node: Node) -> str | None:
    return None if Layer.of(node) else "no generator for IntegerConv with computed weights or three spatial axes"


@generator(Conv, Pool, epilogue=True)
def convolution(lowering: Lowering, op: Conv | Pool, node: Node, result: Result) -> None:
    if Layer.of(node):
        tuned(lowering, op, node, result)
    elif isinstance(op, Pool):
        plain_products.pool(lowering, op, node, result)
    else:
        plain_products.conv(lowering, op, node, result)


@generator(IntegerConv, epilogue=True, decline=_unless_tuned)
def tuned(lowering: Lowering, op: Conv | Pool | IntegerConv, node: Node, result: Result) -> None:
    layer = Layer.of(node)
    assert layer is not None
    if layer.is_sliding or lowering.group.feeder:
        return _chain(lowering, layer, result)
    if layer.is_pointwise and layer.groups == 1:
        x, weights = lowering.dense_rows(node.inputs[0]), weights_of(lowering.target, layer, None)
        return write_product(lowering, x, weights, result, is_batch=layer.shape[1:3] == (1, 1))
    if algorithm := choose_winograd(lowering.target, layer, lowering.graph):
        return write_winograd(lowering, layer, algorithm, as_images(result))
    _direct(lowering, layer, as_images(result))


def _chain(lowering: Lowering, last: Layer, result: Result) -> None:
    layers, results, group = [last], [as_images(result)], lowering.group.feeder
    while group:
        layer = Layer.of(group.anchor)
        assert layer is not None
        layers.insert(0, layer)
        results.insert(0, as_images(lowering.result_of(group, View.whole(group.last.output.tensor))))
        group = group.feeder
    x = _one_channel_each(lowering, layers[0]) if layers[0].is_sliding else input_of(lowering, layers[0])
    write_chain(lowering, x, layers, results)


def _one_channel_each(lowering: Lowering, layer: Layer) -> View:
    """The input of a depthwise layer, with a channel repeated for each of the results that it has."""
    x, repeats = lowering.view(layer.node.inputs[0]), layer.outputs // layer.inputs
    if repeats > 1:
        spread = replace(x, shape=(*x.shape, repeats), strides=(*x.strides, 0))
        x = lowering.reshaped(lowering.contiguous(spread), (*x.shape[:-1], layer.outputs))
    return as_image(lowering.dense_rows(x))


def _direct(lowering: Lowering, layer: Layer, result: Result) -> None:
    target, (images, height, width, _) = lowering.target, layer.shape
    x, outputs = input_of(lowering, layer), layer.outputs // layer.groups
    weights, area = weights_of(target, layer, x), typical_side(height) * typical_side(width)
    inline = inline_tile(target, layer, x, weights, width, result)
    tile = inline or weights.tile(target, area)
    pixels = weights.rows_per_pass(target, tile)
    across = most_of(width, pixels if isinstance(width, int) or height == 1 else _TYPICAL_PATCH_WIDTH)
    most = most_of(height, max(pixels // across, 4 if inline else 1)), across
    dense = Dense.plan(lowering, layer, x, most, weights, tile, is_shallow=inline is not None)

    with lowering.kernel("convolution", layer.cycles) as k:
        writer, given = Writer(k, result), k.dim(images)
        unit = tile.rows if across != width and across >= tile.rows else 1
        lines = (k.dim(height), Limits(-(-_LEAST_PIXELS_PER_TASK // across), most[0]))
        strips = (k.dim(width), Limits(_LEAST_PIXELS_PER_TASK, across, unit))
        panels = (k.dim(dense.panels.count), Limits(1))
        groups = (layer.groups, Limits(1, 1))
        # Threads that split one operand each read all of the other, so they split the larger.
        if inline:
            cuts = cut_for_tasks(k, given, k.wanted_tasks, [lines, strips])
        elif area > layer.taps * outputs:
            cuts = cut_for_tasks(k, given, k.wanted_tasks, [lines, strips, groups, panels])
        else:
            by_groups, by_panels, *cuts = cut_for_tasks(k, given, k.wanted_tasks, [groups, panels, lines, strips])
            cuts += [by_groups, by_panels]
        copied = k.variable(k.index(-1))
        with k.tasks(task_count([given], cuts)) as task:
            image, (ys, xs, *columns) = locate_task(k, task, [given], cuts)
            patch = task // task_count([], cuts[2:])
            with k.when((k.index(ys.length) > 0) & (xs.length > 0)):
                source = dense.source(k, image, ys, xs, patch.ne(copied.value))
                copied.value = patch
                group, chosen = (columns[0].start, columns[1]) if columns else (0, None)
                dense.compute(k, source, Sink(writer, image), ys, xs, group, chosen)
