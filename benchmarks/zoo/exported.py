"""Pretrained models, exported from PyTorch."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from benchmarks.zoo.inputs import bert_feeds, imagenet, nchw, nhwc, photo, speech, tokens
from benchmarks.zoo.sources import Built, Feeds, hub_file

if TYPE_CHECKING:
    from torch import Tensor


def export(
    forward: Callable[..., Any],
    feeds: Feeds,
    outputs: Sequence[str],
    *,
    owner: Any = None,
    dynamic: Mapping[str, Mapping[int, str]] | None = None,
    dynamo: bool = False,
) -> Built:
    """Export `forward(*feeds)`, whose parameters belong to the module `owner`.

    The tracing exporter writes opset 17; `dynamo` picks the torch.export one and opset 20.
    """
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = owner

        def forward(self, *inputs: Tensor) -> Any:
            return forward(*inputs)

    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        path = Path(folder, "model.onnx")
        torch.onnx.export(
            Wrapper().eval(),
            tuple(map(torch.from_numpy, feeds.values())),
            path,
            input_names=list(feeds),
            output_names=list(outputs),
            dynamic_axes=dynamic,
            opset_version=20 if dynamo else 17,
            dynamo=dynamo,
            external_data=False,
            verbose=False,
        )
        model = onnx.load(path)
    for node in model.graph.node:  # the exporter's stack traces name local files
        node.ClearField("metadata_props")
        node.ClearField("doc_string")
    if owner is None:
        _hoist_constants(model.graph)
    return model.SerializeToString(), feeds


def _hoist_constants(graph: onnx.GraphProto) -> None:
    """Weights that belong to no module are traced as Constant nodes; make them initialisers, as usual."""
    for node in [node for node in graph.node if node.op_type == "Constant"]:
        graph.initializer.append(node.attribute[0].t)
        graph.initializer[-1].name = node.output[0]
        graph.node.remove(node)


def pretrained(architecture: str, repo: str, **settings: Any) -> Any:
    import transformers

    model = getattr(transformers, architecture).from_pretrained(repo, attn_implementation="eager", **settings)
    return model.float().eval()


@cache
def resnet(repo: str) -> Built:
    """A ResNet whose depth and block type are read from its checkpoint."""
    from safetensors.torch import load_file
    from torch.nn import functional as F

    weights = load_file(hub_file(repo, "model.safetensors"))

    def fold(name: str) -> tuple[Tensor, Tensor]:
        norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
        scale = weights[f"{norm}.weight"] / (weights[f"{norm}.running_var"] + 1e-5).sqrt()
        bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale
        return weights[f"{name}.weight"] * scale[:, None, None, None], bias

    names = [key.removesuffix(".weight") for key, value in weights.items() if value.ndim == 4]
    layers = {name: fold(name) for name in names}
    padding = {name: kernel.shape[-1] // 2 for name, (kernel, _) in layers.items()}
    blocks = sorted(name.removesuffix(".conv1") for name in names if name.endswith(".conv1"))
    depth = 3 if "layer1.0.conv3" in layers else 2

    def conv(x: Tensor, name: str, stride: int) -> Tensor:
        return F.conv2d(x, *layers[name], stride, padding[name])

    def forward(x: Tensor) -> Tensor:
        x = F.max_pool2d(conv(x, "conv1", 2).relu(), 3, 2, 1)
        for block in blocks:
            stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
            y = x
            for step in range(1, depth + 1):
                y = conv(y, f"{block}.conv{step}", stride if step == depth - 1 else 1)
                y = y.relu() if step < depth else y
            if f"{block}.downsample.0" in layers:
                x = conv(x, f"{block}.downsample.0", stride)
            x = (y + x).relu()
        return F.linear(F.adaptive_avg_pool2d(x, 1).flatten(1), weights["fc.weight"], weights["fc.bias"])

    return export(forward, {"input": imagenet(photo("cat"))}, ["logits"])


def bert(repo: str) -> Built:
    model, feeds = pretrained("BertModel", repo), bert_feeds(repo)
    dynamic = {name: {0: "batch", 1: "sequence"} for name in [*feeds, "last_hidden_state"]}

    def forward(ids: Tensor, mask: Tensor, types: Tensor) -> Any:
        return model(input_ids=ids, attention_mask=mask, token_type_ids=types)[:2]

    outputs = ["last_hidden_state", "pooler_output"]
    return export(forward, feeds, outputs, owner=model, dynamic=dynamic | {"pooler_output": {0: "batch"}})


def vit(repo: str) -> Built:
    model = pretrained("ViTForImageClassification", repo)
    feeds = {"pixel_values": nchw(nhwc(photo("cat"), (224, 224), -1))}
    return export(lambda x: model(x).logits, feeds, ["logits"], owner=model, dynamo=True)


def dinov2(repo: str) -> Built:
    model, feeds = pretrained("Dinov2Model", repo), {"pixel_values": imagenet(photo("cat"))}
    return export(lambda x: model(x)[:2], feeds, ["last_hidden_state", "pooler_output"], owner=model)


def causal_decode(repo: str, past: int = 128) -> Built:
    """The step after `past` tokens of text, with the keys and values those tokens really leave."""
    import torch
    from transformers import DynamicCache

    model, ids = pretrained("AutoModelForCausalLM", repo), tokens(repo, past + 1)
    slots = [f"{layer}.{part}" for layer in range(model.config.num_hidden_layers) for part in ("key", "value")]

    def flatten(state: Any) -> list[Tensor]:
        return [part for layer in state.layers for part in (layer.keys, layer.values)]

    def forward(token: Tensor, mask: Tensor, position: Tensor, *history: Tensor) -> Any:
        state = DynamicCache(list(zip(history[::2], history[1::2], strict=True)))
        step = model(input_ids=token, attention_mask=mask, position_ids=position, past_key_values=state)
        return step.logits, *flatten(step.past_key_values)

    with torch.no_grad():
        history = flatten(model(torch.from_numpy(ids[:, :past]), use_cache=True).past_key_values)
    feeds = {"input_ids": ids[:, past:], "attention_mask": np.ones_like(ids), "position_ids": np.int64([[past]])}
    feeds |= {f"past.{slot}": part.contiguous().numpy() for slot, part in zip(slots, history, strict=True)}
    dynamic = {"attention_mask": {1: "total"}} | {f"past.{slot}": {2: "past"} for slot in slots}
    dynamic |= {f"present.{slot}": {2: "total"} for slot in slots}
    return export(forward, feeds, ["logits", *(f"present.{slot}" for slot in slots)], owner=model, dynamic=dynamic)


def _from_timm(name: str) -> str:
    """The name that `transformers` has for a weight of `timm`'s ResNet."""
    *place, layer, weight = name.replace("downsample.0", "conv0").replace("downsample.1", "bn0").split(".")
    kind, number = "convolution" if layer.startswith("conv") else "normalization", int(layer[-1])
    if not place:
        return f"embedder.embedder.{kind}.{weight}"
    part = f"layer.{number - 1}" if number else "shortcut"
    return f"encoder.stages.{int(place[0][-1]) - 1}.layers.{place[1]}.{part}.{kind}.{weight}"


def detr(repo: str) -> Built:
    """The checkpoint asks for `timm`'s ResNet-50. Its weights go into that of `transformers`, which is the same."""
    from safetensors.torch import load_file
    from transformers import DetrConfig, ResNetConfig

    config = DetrConfig.from_pretrained(repo)
    config.backbone_config = ResNetConfig(out_features=["stage4"])
    model, prefix = pretrained("DetrForObjectDetection", repo, config=config), "model.backbone.conv_encoder.model."
    stored = load_file(hub_file(repo, "model.safetensors")).items()
    weights = {_from_timm(name.removeprefix(prefix)): array for name, array in stored if name.startswith(prefix)}
    model.model.backbone.model.load_state_dict(weights)
    feeds = {"pixel_values": imagenet(photo("cat"), (640, 480))}
    return export(lambda x: model(x)[:2], feeds, ["logits", "boxes"], owner=model)


def whisper_encoder(repo: str) -> Built:
    from transformers import WhisperFeatureExtractor

    model = pretrained("WhisperModel", repo).encoder
    features = WhisperFeatureExtractor.from_pretrained(repo)(speech(), sampling_rate=16000, return_tensors="np")
    feeds = {"input_features": features.input_features}
    return export(lambda x: model(x)[0], feeds, ["last_hidden_state"], owner=model)


def wav2vec2(repo: str) -> Built:
    model, audio = pretrained("Wav2Vec2ForCTC", repo), speech()
    feeds = {"input_values": ((audio - audio.mean()) / audio.std())[None]}
    dynamic = {"input_values": {0: "batch", 1: "samples"}, "logits": {0: "batch", 1: "frames"}}
    return export(lambda x: model(x).logits, feeds, ["logits"], owner=model, dynamic=dynamic)


def t5_encoder(repo: str) -> Built:
    model, ids = pretrained("T5EncoderModel", repo), tokens(repo)
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    dynamic = {name: {0: "batch", 1: "sequence"} for name in [*feeds, "last_hidden_state"]}
    return export(lambda x, mask: model(x, mask)[0], feeds, ["last_hidden_state"], owner=model, dynamic=dynamic)
