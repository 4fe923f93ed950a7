"""Models that are used as their makers publish them."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.zoo.inputs import PHONEMES, TEXT, bert_feeds, nchw, nhwc, printed, speech
from benchmarks.zoo.sources import Built, hub_file, wheel_file

MINILM = "Xenova/all-MiniLM-L6-v2"
PIPER = "rhasspy/piper-voices"
SILERO = "silero-vad==6.2.3"
RAPIDOCR = "rapidocr-onnxruntime==1.4.4"
MAGIKA = "magika==1.0.3"
MEDIAPIPE = "mediapipe==0.10.14"


def ort_runner(model: bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def minilm(filename: str) -> Built:
    return hub_file(MINILM, filename).read_bytes(), bert_feeds(MINILM)


def silero_vad() -> Built:
    """One 512-sample chunk (with 64 samples of context), in the state left by the chunks before it."""
    model, audio = wheel_file(SILERO, "silero_vad.onnx"), speech()
    runner, state = ort_runner(model), np.zeros((2, 1, 128), np.float32)
    for start in range(0, 16 * 512, 512):
        feeds = {"input": audio[None, start : start + 576], "state": state, "sr": np.array(16000, np.int64)}
        _, state = runner.run(None, feeds)
    return model, feeds


def ppocr(filename: str, lines: Sequence[str], size: tuple[int, int]) -> Built:
    return wheel_file(RAPIDOCR, filename), {"x": nchw(nhwc(printed(lines, size), size, -1)[..., ::-1])}


def magika() -> Built:
    """The first and last 1024 bytes of a JSON document."""
    rows = [{"id": index, "word": word, "length": len(word)} for index, word in enumerate(TEXT.split())]
    content = json.dumps(rows, indent=2).encode()
    return wheel_file(MAGIKA, "model.onnx"), {"bytes": np.array([list(content[:1024] + content[-1024:])], np.int32)}


def piper() -> Built:
    """Both noise scales are 0, so the graph's random operators cannot reach the output."""
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    table = json.loads(hub_file(PIPER, voice + ".json").read_bytes())["phoneme_id_map"]
    ids = [code for symbol in "^" + PHONEMES for code in table[symbol] + table["_"]] + table["$"]
    return hub_file(PIPER, voice).read_bytes(), {
        "input": np.array([ids], np.int64),
        "input_lengths": np.array([len(ids)], np.int64),
        "scales": np.array([0, 1, 0], np.float32),
    }


def mediapipe(filename: str, name: str, image: Callable[[], Image.Image], side: int, low: float = 0.0) -> Built:
    return wheel_file(MEDIAPIPE, filename), {name: nhwc(image(), (side, side), low)}
