"""The `com.microsoft` operators, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest
from onnx import ModelProto, helper

import sporeling
from tests.onnx.models import (
    MICROSOFT,
    Fixed,
    assert_agrees,
    assert_same,
    case,
    f32,
    floats,
    i32,
    i64,
    integers,
    one_node,
    run,
    run_peer,
)

X, SKIP, GAIN, OFFSET, BIAS = floats(2, 3, 8), floats(2, 3, 8, seed=1), *(Fixed(floats(8, seed=n)) for n in range(3))
IMAGE, FILTERS = floats(1, 4, 6, 6), Fixed(floats(3, 4, 3, 3))
QKV = [Fixed(floats(8, 24) / 3), Fixed(floats(24))]
TABLES = [Fixed(floats(rows, 8)) for rows in (10, 5, 2)]
WORDS, SEGMENTS, MASK = i32([[1, 9, 3], [4, 0, 2]]), i32([[0, 1, 1], [0, 0, 1]]), i32([[1, 1, 0], [1, 1, 1]])
KEYS, VALUES = floats(2, 5, 8, seed=2), floats(2, 5, 8, seed=3)
PAST = [floats(2, 2, 4, 4, seed=n) for n in range(2)]
COS, SIN = (Fixed(function(floats(16, 8))) for function in (np.cos, np.sin))


def grouped(length, cache, last_places, *rest, packed=False, **options):
    batch = len(last_places)
    q, k, v = (floats(batch, length, width, seed=n) for n, width in enumerate((64, 32, 32)))
    past = [floats(batch, 2, cache, 16, seed=n) if cache else None for n in range(2)]
    new = [np.concatenate([q, k, v], -1), None, None] if packed else [q, k, v]
    lengths = i32(last_places), i32(max(last_places) + 1)
    return case("GroupQueryAttention", *new, *past, *lengths, *rest, outputs=3, num_heads=4, kv_num_heads=2, **options)


def levels(*shape, dtype=np.uint8, scale=0.05, zero=7):
    limits = np.iinfo(dtype)
    return integers(limits.min // 2, limits.max // 2, *shape, dtype=dtype), *target(scale, zero, dtype)


def target(scale=0.1, zero=100, dtype=np.uint8):
    return Fixed(scale, np.float32), Fixed(zero, dtype)


def n_bits(bits, width, zeros=None, groups=None, bias=None):
    blocks = -(-width // 16)
    packed, scales = integers(0, 256, 5, blocks, 2 * bits, dtype=np.uint8), floats(5 * blocks) / 2**bits
    stored = [None if x is None else Fixed(x) for x in (packed, scales, zeros, groups, bias)]
    return case("MatMulNBits", floats(2, 3, width), *stored, K=width, N=5, bits=bits, block_size=16, free=[0, 1])


W8, W8_SCALES = Fixed(integers(-60, 60, 8, 6, dtype=np.int8)), Fixed(np.abs(floats(6)) / 50)
FLOAT_CASES = [
    *(case(name, X, free=[0]) for name in ("Gelu", "FastGelu", "QuickGelu")),
    *(case(name, X, BIAS) for name in ("BiasGelu", "FastGelu")),
    case("FusedConv", IMAGE, FILTERS, Fixed(floats(3)), activation="Clip", activation_params=[0.0, 2.0], pads=[1] * 4),
    case("FusedConv", IMAGE, FILTERS, None, floats(1, 3, 4, 4), activation="HardSigmoid", activation_params=[0.3, 0.4]),
    case(
        "FusedGemm",
        floats(3, 8),
        Fixed(floats(5, 8)),
        Fixed(floats(5)),
        transB=1,
        activation="LeakyRelu",
        activation_alpha=0.2,
    ),
    case("FusedMatMul", X, SKIP, transB=1, alpha=0.5),
    case("FusedMatMul", floats(3, 2, 4), floats(3, 2, 5), transA=1, transBatchA=1, transBatchB=1),
    case("SkipLayerNormalization", X, SKIP, GAIN, OFFSET, BIAS, outputs=[1, 0, 0, 1], free=[0, 1]),
    case("SkipLayerNormalization", X, floats(3, 8), GAIN, epsilon=0.1),
    case("SkipSimplifiedLayerNormalization", X, SKIP, GAIN, BIAS, outputs=[1, 0, 0, 1]),
    case("EmbedLayerNormalization", WORDS, SEGMENTS, *TABLES, GAIN, OFFSET, MASK, outputs=3),
    case("EmbedLayerNormalization", WORDS, None, *TABLES[:2], None, GAIN, OFFSET, None, i32([[4, 2, 0]]), outputs=2),
    *(
        case("Attention", X, *QKV, mask, num_heads=2, free=[0, 1])
        for mask in (None, MASK, i32([2, 3]), i32([3, 2, 1, 0]), np.tile(np.tri(3, dtype=np.int32), (2, 1, 1)))
    ),
    case("Attention", X, *QKV, None, np.stack(PAST), num_heads=2, unidirectional=1, outputs=2),
    case("Attention", X, *QKV, None, None, floats(1, 2, 3, 3), num_heads=2, qkv_hidden_sizes=[10, 10, 4], scale=0.3),
    case("MultiHeadAttention", X, KEYS, VALUES, QKV[1], i32([4, 2]), floats(2, 1, 3, 5), num_heads=2, free=[0, 1]),
    case("MultiHeadAttention", X, SKIP, X, None, None, None, *PAST, num_heads=2, unidirectional=1, outputs=3),
    case("MultiHeadAttention", X, *PAST, num_heads=2),
    case("MultiHeadAttention", X, SKIP, X, None, MASK, num_heads=4, mask_filter_value=-3.0),
    grouped(3, 0, [2, 2]),
    grouped(1, 4, [4, 4], free=[0, 1]),
    grouped(1, 6, [2, 4], COS, SIN, do_rotary=1),
    grouped(3, 4, [6], COS, SIN, do_rotary=1, rotary_interleaved=1, packed=True, local_window_size=2),
    grouped(3, 8, [2], softcap=1.5, scale=0.4, smooth_softmax=1),
    grouped(3, 0, [2], COS, SIN, i64([[5, 1, 3]]), floats(1, 1, 3, 3), Fixed(floats(4)), do_rotary=1),
    case("RotaryEmbedding", floats(2, 3, 32), i64([4]), COS, SIN, free=[0, 1]),
    case("RotaryEmbedding", floats(2, 2, 3, 16), integers(0, 16, 2, 3), COS, SIN, interleaved=1),
    case("RotaryEmbedding", floats(2, 3, 40), integers(0, 16, 2, 3), COS, SIN, num_heads=2, rotary_embedding_dim=16),
    n_bits(4, 32),
    n_bits(4, 40, integers(0, 256, 10, dtype=np.uint8), bias=floats(5)),
    n_bits(4, 32, floats(10) + 8),
    n_bits(4, 32, groups=integers(0, 2, 32, dtype=np.int32)),
    n_bits(8, 32),
    n_bits(2, 64),
    *(
        case(
            "MatMulBnb4",
            floats(3, 24),
            Fixed(integers(0, 256, 60, dtype=np.uint8)),
            Fixed(floats(8)),
            K=24,
            N=5,
            block_size=16,
            quant_type=kind,
        )
        for kind in (0, 1)
    ),
    case(
        "GatherBlockQuantized",
        Fixed(integers(0, 256, 6, 16, dtype=np.uint8)),
        i64([[5, 0]]),
        Fixed(floats(6, 2)),
        block_size=16,
    ),
    case("DynamicQuantizeMatMul", X, W8, W8_SCALES, None, Fixed(floats(6))),
    case("MatMulIntegerToFloat", levels(3, 8)[0], W8, f32(0.1), W8_SCALES, np.array(9, np.uint8)),
    case(
        "QGemm",
        *levels(3, 8),
        W8,
        W8_SCALES,
        Fixed(np.zeros(6, np.int8)),
        Fixed(integers(-99, 99, 6, dtype=np.int32)),
        alpha=0.5,
    ),
    case(
        "QAttention",
        levels(2, 3, 8)[0],
        Fixed(integers(-60, 60, 8, 24, dtype=np.int8)),
        QKV[1],
        f32(0.01),
        f32(0.01),
        MASK,
        num_heads=2,
    ),
    case("CDist", floats(3, 4), floats(5, 4), metric="euclidean"),
    case("Inverse", floats(2, 3, 3)),
    case("Unique", f32([3, 1, 3, 2]), outputs=3),
    case("Tokenizer", np.array(["ab c,de", "f"], object), mark=1, mincharnum=1, pad_value="#", separators=[" ", ","]),
    case("Tokenizer", np.array([["ab c,de"]], object), mark=0, mincharnum=2, pad_value="#", tokenexp="[a-z]+"),
    # ONNX Runtime rounds the state to 8 bits at each step.
    case(
        "DynamicQuantizeLSTM",
        floats(3, 2, 8),
        *(Fixed(integers(-60, 60, 2, rows, 16, dtype=np.int8)) for rows in (8, 4)),
        Fixed(floats(2, 32)),
        *[None] * 4,
        *target([0.01, 0.02], [0, 0], np.int8) * 2,
        hidden_size=4,
        direction="bidirectional",
        outputs=3,
        atol=0.02,
    ),
]
# A result may fall on the other side of a rounding tie: these may differ by one level.
QUANTIZED_CASES = [
    *(case(name, *levels(2, 8), *levels(8, zero=90), *target()) for name in ("QLinearAdd", "QLinearMul")),
    case("QLinearSigmoid", *levels(2, 8, zero=60), *target(1 / 256, 0)),
    case("QLinearLeakyRelu", *levels(2, 8, dtype=np.int8), *target(0.05, 3, np.int8), alpha=0.2),
    case("QLinearGlobalAveragePool", *levels(1, 3, 3, 4), *target(), channels_last=1),
    case("QLinearAveragePool", *levels(1, 2, 5, 5), *target(), kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1),
    case("QLinearConcat", *target(), *levels(2, 3), *levels(2, 4, scale=0.02), axis=1),
    case("QLinearWhere", floats(2, 3) > 0, *levels(2, 3), *levels(3, scale=0.02), *target()),
    case(
        "QLinearConv", *levels(1, 5, 5, 2), Fixed(levels(3, 2, 3, 3)[0]), *target(0.01, 60), *target(), channels_last=1
    ),
    case("QGemm", *levels(3, 8), W8, *target(0.01, 0, np.int8), None, *target()),
    case("NhwcMaxPool", levels(1, 5, 5, 2)[0], kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
]


@pytest.mark.parametrize(("operator", "inputs", "options", "atol"), FLOAT_CASES)
def test_floats_agree(operator, inputs, options, atol):
    assert_agrees(*one_node(operator, inputs, domain=MICROSOFT, **options), atol)


@pytest.mark.parametrize(("operator", "inputs", "options", "atol"), QUANTIZED_CASES)
def test_levels_agree(operator, inputs, options, atol):
    assert_agrees(*one_node(operator, inputs, domain=MICROSOFT, **options), atol=1)


@pytest.mark.parametrize("version", [12, 13])
def test_quantized_softmax_follows_its_own_opset_attribute(version):

    data, feeds = one_node("QLinearSoftmax", [*levels(2, 3, 4), *target(1 / 256, 0)], domain=MICROSOFT, axis=1)
    model = ModelProto.FromString(data)
    model.graph.node[0].attribute.append(helper.make_attribute("opset", version))
    assert_agrees(model, feeds, atol=1)


def test_grouped_attention_normalises_queries_and_keys():
    """ONNX Runtime does that only on a GPU, so it is given them normalised."""
    operator, (q, k, *rest), options, _ = grouped(3, 0, [2]).values
    gains = floats(16), floats(16, seed=1)

    def normalised(x, gain, epsilon):
        heads = x.reshape(-1, 16)
        return (heads / np.sqrt((heads**2).mean(1, keepdims=True) + epsilon) * gain).reshape(x.shape)

    options = {"domain": MICROSOFT, **options}
    fused = one_node(operator, [q, k, *rest, *[None] * 7, *gains], q_norm_epsilon=0.5, qk_norm_epsilon=0.1, **options)
    apart = one_node(operator, [*map(normalised, (q, k), gains, (0.5, 0.1)), *rest], **options)
    assert_same(run(*fused), run_peer(*apart), 1e-4, 2e-5)


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(("dtype", "low"), [(ml_dtypes.int4, -8), (ml_dtypes.uint4, 0)])
def test_table_of_four_bits_is_looked_up_in_machine_code(dtype, low, has_zeros):
    table, zeros = (Fixed(integers(low, low + 16, 6, count).astype(dtype)) for count in (32, 2))
    inputs = [table, i64([[5, 0]]), Fixed(floats(6, 2)), *[zeros] * has_zeros]
    model, feeds = one_node("GatherBlockQuantized", inputs, domain=MICROSOFT, block_size=16)
    assert_agrees(model, feeds)
    assert {step.device for step in sporeling.Session(model).plan.steps} == {"cpu"}
