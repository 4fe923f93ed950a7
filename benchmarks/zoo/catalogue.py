"""Every model of the zoo."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from benchmarks.zoo.exported import (
    bert,
    causal_decode,
    detr,
    dinov2,
    resnet,
    t5_encoder,
    vit,
    wav2vec2,
    whisper_encoder,
)
from benchmarks.zoo.inputs import FACE, TEXT, drawn_hand, photo
from benchmarks.zoo.published import (
    MAGIKA,
    MEDIAPIPE,
    MINILM,
    PIPER,
    RAPIDOCR,
    SILERO,
    magika,
    mediapipe,
    minilm,
    piper,
    ppocr,
    silero_vad,
)
from benchmarks.zoo.quantised import static_qdq, static_tflite
from benchmarks.zoo.seeded import googlenet, mobilenet_v2, seeded
from benchmarks.zoo.sources import Built
from benchmarks.zoo.written import loop_rnn, tiny_mlp


@dataclass(frozen=True)
class Entry:
    """One model. `tolerance` is relative to the largest magnitude of each output."""

    build: Callable[[], Built]
    source: str
    licence: str
    tags: str
    tolerance: float = 1e-4
    kind: Literal["fp32", "int8"] = "fp32"
    weights: Literal["pretrained", "seeded random"] = "pretrained"


APACHE = "Apache-2.0"
OWN = "written here"
RESNET18, RESNET50 = "timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"
BERT, GPT2 = "google-bert/bert-base-uncased", "distilbert/distilgpt2"
VIT, DINOV2 = "google/vit-base-patch16-224", "facebook/dinov2-small"
DETR, T5 = "facebook/detr-resnet-50", "google-t5/t5-small"
WHISPER, WAV2VEC2 = "openai/whisper-tiny", "facebook/wav2vec2-base-960h"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE = [" ".join(TEXT.split()[start : start + 7]) for start in range(0, 84, 7)]
ASTRONAUT = partial(photo, "astronaut")
FACE_MESH = partial(mediapipe, "face_landmark.tflite", "input_1", partial(ASTRONAUT, FACE), 192)

ZOO: dict[str, Entry] = {
    "resnet50": Entry(partial(resnet, RESNET50), RESNET50, APACHE, "vision conv"),
    "resnet18": Entry(partial(resnet, RESNET18), RESNET18, APACHE, "vision conv"),
    "mobilenet_v2": Entry(
        partial(seeded, mobilenet_v2), "MobileNetV2 architecture", OWN, "vision conv depthwise", weights="seeded random"
    ),
    "minilm": Entry(partial(minilm, "onnx/model.onnx"), MINILM, APACHE, "text transformer dynamic"),
    "minilm_int8": Entry(
        partial(minilm, "onnx/model_quantized.onnx"), MINILM, APACHE, "text transformer dynamic", 0.1, "int8"
    ),
    "silero_vad": Entry(silero_vad, SILERO, "MIT", "audio control-flow recurrent small dynamic"),
    "ppocr_det": Entry(
        partial(ppocr, "ch_PP-OCRv4_det_infer.onnx", PAGE, (640, 640)),
        RAPIDOCR,
        APACHE,
        "vision conv depthwise dynamic",
        5e-4,
    ),
    "ppocr_rec": Entry(
        partial(ppocr, "ch_PP-OCRv4_rec_infer.onnx", ["The old mill, built 1887"], (320, 48)),
        RAPIDOCR,
        APACHE,
        "vision conv depthwise transformer dynamic",
        2e-4,
    ),
    "ppocr_cls": Entry(  # text that nearly reads both ways up, so the softmax is not saturated
        partial(ppocr, "ch_ppocr_mobile_v2.0_cls_infer.onnx", ["1961 NOON"], (192, 48)),
        RAPIDOCR,
        APACHE,
        "vision conv depthwise small dynamic",
        2e-4,
    ),
    "magika": Entry(magika, MAGIKA, APACHE, "bytes conv dynamic"),
    "bert_base": Entry(partial(bert, BERT), BERT, APACHE, "text transformer dynamic"),
    "dinov2_small": Entry(partial(dinov2, DINOV2), DINOV2, APACHE, "vision transformer"),
    "vit_base": Entry(partial(vit, VIT), VIT, APACHE, "vision transformer"),
    "gpt2_decode": Entry(partial(causal_decode, GPT2), GPT2, APACHE, "text transformer decode dynamic"),
    "googlenet": Entry(
        partial(seeded, googlenet), "GoogLeNet architecture", OWN, "vision conv branchy", weights="seeded random"
    ),
    "resnet50_int8": Entry(
        partial(static_qdq, partial(resnet, RESNET50)), RESNET50, APACHE, "vision conv qdq", 0.1, "int8"
    ),
    "mobilenet_v2_int8": Entry(
        partial(static_qdq, partial(seeded, mobilenet_v2)),
        "MobileNetV2 architecture",
        OWN,
        "vision conv depthwise qdq",
        0.1,
        "int8",
        "seeded random",
    ),
    "piper": Entry(piper, PIPER, "MIT", "audio conv transformer data-dependent-shape dynamic", 1e-3),
    "face_detection": Entry(
        partial(mediapipe, "face_detection_short_range.tflite", "input", ASTRONAUT, 128, -1),
        MEDIAPIPE,
        APACHE,
        "tflite vision conv depthwise small",
    ),
    "face_landmark": Entry(FACE_MESH, MEDIAPIPE, APACHE, "tflite vision conv depthwise small"),
    "pose_landmark": Entry(
        partial(mediapipe, "pose_landmark_full.tflite", "input_1", ASTRONAUT, 256),
        MEDIAPIPE,
        APACHE,
        "tflite vision conv depthwise",
        2e-3,
    ),
    "hand_landmark": Entry(
        partial(mediapipe, "hand_landmark_full.tflite", "input_1", drawn_hand, 224),
        MEDIAPIPE,
        APACHE,
        "tflite vision conv depthwise",
    ),
    "face_landmark_int8": Entry(
        partial(static_tflite, FACE_MESH), MEDIAPIPE, APACHE, "tflite vision conv depthwise small", 0.1, "int8"
    ),
    "loop_rnn": Entry(loop_rnn, "onnx.helper", OWN, "control-flow recurrent small", weights="seeded random"),
    "tiny_mlp": Entry(tiny_mlp, "onnx.helper", OWN, "small", weights="seeded random"),
    "detr": Entry(partial(detr, DETR), DETR, APACHE, "vision conv transformer"),
    "whisper_encoder": Entry(partial(whisper_encoder, WHISPER), WHISPER, APACHE, "audio conv transformer"),
    "wav2vec2": Entry(partial(wav2vec2, WAV2VEC2), WAV2VEC2, APACHE, "audio conv transformer dynamic"),
    "t5_encoder": Entry(partial(t5_encoder, T5), T5, APACHE, "text transformer dynamic"),
    "smollm2_decode": Entry(partial(causal_decode, SMOLLM2), SMOLLM2, APACHE, "text transformer decode dynamic"),
}
