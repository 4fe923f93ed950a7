"""Float models, quantised by each peer's own tool."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.zoo.inputs import calibration_photos, imagenet, nhwc
from benchmarks.zoo.sources import Built, Feeds


def static_qdq(build: Callable[[], Built]) -> Built:
    """uint8 activations and per-channel weights of 7 bits, which cannot saturate AVX2's 16-bit pair sums."""
    from onnxruntime import quantization

    model, feeds = build()
    batches = ({"input": imagenet(image)} for image in calibration_photos())

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Feeds | None:
            return next(batches, None)

    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        source.write_bytes(model)
        quantization.quantize_static(
            source,
            target,
            Reader(),
            quant_format=quantization.QuantFormat.QDQ,
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
        )
        return target.read_bytes(), feeds


def _widen_weights(model: Any) -> None:
    """Replace a TFLite model's float16 constants and their DEQUANTIZE operators by float32 constants."""
    from ai_edge_litert.tools import flatbuffer_utils

    (graph,) = model.subgraphs
    kept = []
    for operator in graph.operators:
        if flatbuffer_utils.opcode_to_name(model, operator.opcodeIndex) != "DEQUANTIZE":
            kept.append(operator)
            continue
        half, full = graph.tensors[operator.inputs[0]], graph.tensors[operator.outputs[0]]
        buffer = model.buffers[half.buffer]
        buffer.data = np.frombuffer(buffer.data, np.float16).astype(np.float32).view(np.uint8)
        half.buffer, full.buffer = 0, half.buffer
    used = sorted({int(index) for operator in kept for index in (*operator.inputs, *operator.outputs)} - {-1})
    renumbered = {old: new for new, old in enumerate(used)} | {-1: -1}
    for part in (graph, *kept):
        part.inputs, part.outputs = ([renumbered[int(i)] for i in side] for side in (part.inputs, part.outputs))
    graph.operators, graph.tensors = kept, [graph.tensors[index] for index in used]


def _fill_operator_codes(model: Any) -> None:
    """TFLite has an old and a new field for an operator's code, and some tools read or write only one."""
    for code in model.operatorCodes:
        code.builtinCode = max(code.builtinCode, code.deprecatedBuiltinCode)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)


def static_tflite(build: Callable[[], Built]) -> Built:
    """Static int8 by LiteRT's own quantiser, input and outputs included. It leaves PRELU in float."""
    from ai_edge_litert import schema_py_generated as schema
    from ai_edge_litert.tools import flatbuffer_utils
    from ai_edge_quantizer import quantizer, recipe

    source, feeds = build()
    ((name, pixels),) = feeds.items()
    model = flatbuffer_utils.convert_bytearray_to_object(source)
    _widen_weights(model)
    _fill_operator_codes(model)
    (graph,) = model.subgraphs
    inputs, outputs = (
        [schema.TensorMapT(graph.tensors[index].name, index) for index in side]
        for side in (graph.inputs, graph.outputs)
    )
    model.signatureDefs = [schema.SignatureDefT(inputs, outputs, "main")]  # calibration goes through a signature
    batches = [{name: nhwc(image, pixels.shape[2:0:-1])} for image in calibration_photos()]
    tool = quantizer.Quantizer(flatbuffer_utils.convert_object_to_bytearray(model), recipe.static_wi8_ai8())
    result = tool.quantize(tool.calibrate({"main": [*batches, feeds]}, num_threads=1), enable_progress_report=False)
    model = flatbuffer_utils.read_model_from_bytearray(result.quantized_model)
    _fill_operator_codes(model)
    port = model.subgraphs[0].tensors[model.subgraphs[0].inputs[0]]
    levels = np.rint(pixels / port.quantization.scale[0]) + port.quantization.zeroPoint[0]
    inline = bytes(flatbuffer_utils.convert_object_to_bytearray(model))  # not every reader takes appended buffers
    return inline, {port.name.decode(): levels.clip(-128, 127).astype(np.int8)}
