"""Whole jobs of programs that are written for ONNX Runtime. Nothing here knows of Sporeling.

Each function sets its program up, and gives a function that does the job and returns the answers as arrays.
`python -m benchmarks.client_jobs JOB FILE` saves those.
"""

from __future__ import annotations

import inspect
import sys
import tempfile
import textwrap
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from benchmarks.zoo.inputs import PHONEMES, TEXT, printed, speech
from benchmarks.zoo.published import MINILM, PIPER
from benchmarks.zoo.sources import hub_file

Job = Callable[[], list[np.ndarray]]

SENTENCES = [f"{sentence.rstrip('.')}." for sentence in TEXT.split(". ")]


def _texts(texts: Iterable[str]) -> np.ndarray:
    """As bytes, of which none can differ within a tolerance."""
    return np.frombuffer("\n".join(texts).encode(), np.uint8)


def _half_a_minute() -> np.ndarray:
    return np.tile(np.pad(speech(), 4000), 5)


def _spans(found: list[dict[str, int]]) -> np.ndarray:
    return _texts(f"{span['start']}-{span['end']}" for span in found)


def _rapidocr(lines: list[str], size: tuple[int, int]) -> Job:
    from rapidocr import RapidOCR

    reader, image = RapidOCR(params={"Global.log_level": "error"}), np.array(printed(lines, size))

    def job() -> list[np.ndarray]:
        result = reader(image)
        return [_texts(result.txts), np.array(result.scores), result.boxes]

    return job


def _magika() -> Job:
    from magika import Magika

    magika = Magika()
    files = [inspect.getsource(textwrap).encode(), TEXT.encode(), str(list(range(999))).encode()]

    def job() -> list[np.ndarray]:
        results = list(map(magika.identify_bytes, files))
        return [_texts(str(result.dl.label) for result in results), np.array([result.score for result in results])]

    return job


def _silero(opset: int) -> Job:
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, audio = load_silero_vad(onnx=True, opset_version=opset), torch.from_numpy(_half_a_minute())
    return lambda: [_spans(get_speech_timestamps(audio, model)), model(audio[8000:8512], 16000).numpy()]


def _silero_sequence() -> Job:
    from silero_vad import load_silero_vad

    model, audio = load_silero_vad(onnx=True, sequence=True), _half_a_minute()
    return lambda: [model.audio_forward(audio)]


def _piper() -> Job:
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(hub_file(PIPER, name), hub_file(PIPER, f"{name}.json"))
    steady = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return lambda: [chunk.audio_float_array for chunk in voice.synthesize(SENTENCES[0], steady)]


def _piper_hebrew() -> Job:
    from piper.hebrew import NakdimonDiacritizer

    add_marks = NakdimonDiacritizer()
    return lambda: [_texts([add_marks("הטחנה הישנה עמדה ליד נהר שקט")])]


def _piper_arabic() -> Job:
    from piper.tashkeel import TashkeelDiacritizer

    add_marks = TashkeelDiacritizer()
    return lambda: [_texts([add_marks("وقفت الطاحونة القديمة بجانب نهر هادئ")])]


def _faster_whisper() -> Job:
    from faster_whisper.vad import get_speech_timestamps

    audio = _half_a_minute()
    return lambda: [_spans(get_speech_timestamps(audio, min_silence_duration_ms=100))]


def _fastembed() -> Job:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    *_, last = (hub_file(MINILM, name) for name in ("onnx/model.onnx", "tokenizer.json", "tokenizer_config.json"))
    TextEmbedding.add_custom_model("minilm", PoolingType.MEAN, True, ModelSource(hf=MINILM), 384)
    model = TextEmbedding("minilm", specific_model_path=str(last.parent))
    return lambda: list(model.embed(SENTENCES))


def _kokoro() -> Job:
    from kokoro_onnx import Kokoro
    from onnxruntime import InferenceSession

    session = InferenceSession(hub_file("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    with tempfile.TemporaryDirectory() as folder:  # a voice of our own: the published ones are a separate download
        np.savez(f"{folder}/voices.npz", plain=np.random.default_rng(0).normal(0, 0.1, (510, 1, 256)))
        speaker = Kokoro.from_session(session, f"{folder}/voices.npz")

    def job() -> list[np.ndarray]:
        audio, _ = speaker.create(PHONEMES, "plain", is_phonemes=True, trim=False)
        # The model takes the phase of bins that hold only rounding noise, so no two runtimes agree on the samples.
        return [_texts([f"{len(audio)} samples, {np.isfinite(audio).sum()} finite"])]

    return job


JOBS: dict[str, Callable[[], Job]] = {
    "rapidocr_line": partial(_rapidocr, ["Sporeling 2468"], (640, 120)),
    "rapidocr_page": partial(_rapidocr, textwrap.wrap(TEXT, 64), (960, 640)),
    "magika": _magika,
    "silero_vad": partial(_silero, 16),
    "silero_vad_16k": partial(_silero, 15),
    "silero_vad_sequence": _silero_sequence,
    "piper": _piper,
    "piper_hebrew": _piper_hebrew,
    "piper_arabic": _piper_arabic,
    "faster_whisper_vad": _faster_whisper,
    "fastembed": _fastembed,
    "kokoro": _kokoro,
}

if __name__ == "__main__":
    np.savez(sys.argv[2], *JOBS[sys.argv[1]]()())
