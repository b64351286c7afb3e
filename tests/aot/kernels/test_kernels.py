"""Each lowering of each custom op against its torch reference."""

from functools import partial

import pytest
import torch

from aot.kernels.heads import Heads
from aot.ops.attention import attention
from aot.ops.inputs import embed
from aot.ops.linear import linear
from aot.quant.formats import FORMATS, INT4, ZeroKind, join_exponents, pack
from aot.targets import GPU_BACKENDS, runs_here
from runtime.format.layout import GROUP
from runtime.format.manifest import PAGE, Column
from runtime.format.stages import Activation
from tests.support.marks import with_slow
from tests.support.targets import HOST, VARIANTS, Compiled, targets_except

MAIN_FORMATS = [FORMATS[name] for name in ("int4", "int8", "f16", "f32")]
# Between them: each width, with a table and without, both kinds of zeros, and each length of a run of 16-bit sums.
OTHERS = ("int1", "int1_zero128", "int2", "int3", "int3_zero64", "int4_wide", "int5_offset32", "int6_zero32")
OTHER_FORMATS = [FORMATS[name] for name in (*OTHERS, "int2_zero128", "int5", "int8_zero128", "mxfp4")]
ROWS, GROUPS = 96, 3
HEADS = [
    (Heads(6, 2, 64), torch.float16),
    (Heads(5, 1, 10, 1e-6), torch.float32),
    (Heads(8, 1, 32, scale=1 / 16), torch.float16),
]
# The second takes the most stack and shared memory of any: four queries to a key, four partitions, and the widest head.
WIDE_HEADS = [(Heads(6, 2, 128, 1e-6), torch.float32), (Heads(4, 1, 256), torch.float16)]
SLOTS = 8 * PAGE


@pytest.fixture(scope="module", autouse=True)
def _odd_tiles_at_any_size():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("aot.kernels.cpu.matmul.SMALLEST_WITH_ODD_TILES", 0)
        yield


def linears(lowering, x, residual, norm_weight, bias, *packed):
    outputs, packed = [], iter(packed)
    for fmt in MAIN_FORMATS:
        operands = (x, next(packed), next(packed) if fmt.quantized else None, fmt, lowering)
        outputs.append(linear(*operands, bias=bias if fmt.quantized else None, residual=residual))
        if fmt.name in ("int4", "f16"):
            outputs.append(
                linear(*operands, norm=(norm_weight, 1e-5, GROUPS * GROUP - 7), activation=Activation.SWIGLU)
            )
    return outputs


def activations(tokens, groups):
    """Int8 holds them exactly, so only f32 rounding is left. The first ones make the largest sums."""
    torch.manual_seed(tokens)
    x = torch.randint(-127, 128, (tokens, groups, GROUP)).float()
    x[..., 0], x[0, 0], x[0, 1], x[1:2, 2] = 127, 127, -127, 0
    return (x * (torch.rand(tokens, groups, 1) / 127)).flatten(1)


def input_scales(groups):
    """Within a group they differ only in sign, so int8 still holds the activations exactly."""
    return (torch.rand(groups) + 0.5).repeat_interleave(GROUP) * torch.randn(groups * GROUP).sign()


def random_weights(fmt, groups):
    low, high = (0, 2**fmt.bits - 1) if fmt.levels else (-128, 127)
    codes = torch.randint(low, high + 1, (ROWS, groups * GROUP))
    codes[0], codes[1] = low, high
    if not fmt.quantized:
        return pack(codes / 300, None, fmt)[:1]
    if fmt.has_exponents:
        return pack(codes, join_exponents(torch.randint(117, 122, (ROWS, groups))), fmt)
    scales = torch.randn(ROWS, fmt.scale_rows(groups)) / 300
    scales[:, 1::2] *= 900 if fmt.zero == ZeroKind.POINT else 1
    return pack(codes, scales, fmt)


def linear_inputs(tokens):
    tensors = [activations(tokens, GROUPS), torch.randn(tokens, ROWS)]
    tensors += [(torch.rand(GROUPS) + 0.5).repeat_interleave(GROUP), torch.randn(ROWS)]
    return tensors + [each for fmt in MAIN_FORMATS for each in random_weights(fmt, GROUPS)]


def attentions(cases, lowering, metadata, read_slots, norm_weight, *operands):
    triples = [operands[at : at + 3] for at in range(0, len(operands), 3)]
    return [
        output
        for (heads, _), (qkv, rotations, cache) in zip(cases, triples, strict=True)
        for output in attention(
            qkv, rotations, metadata, norm_weight if heads.norm_epsilon else None, cache, read_slots, heads, lowering
        )
    ]


def attention_inputs(cases, tokens):
    """Scattered slots, spans of up to three blocks, and sinks of up to two. Each token's tail ends at itself."""
    torch.manual_seed(tokens)
    read_slots, old = torch.randperm(SLOTS)[:200].int(), 200 - tokens
    metadata = torch.zeros(tokens, len(Column), dtype=torch.int32)
    metadata[:, Column.WRITE_SLOT] = read_slots[old:]
    metadata[:, Column.START] = torch.randint(0, 20, (tokens,))
    metadata[:, Column.LENGTH] = torch.randint(1, old - 20, (tokens,))
    metadata[0, Column.LENGTH] = 150
    metadata[::2, Column.SINKS] = metadata[::2, Column.LENGTH] // 2
    metadata[:, Column.TAIL_START], metadata[:, Column.TAIL_LENGTH] = old, torch.arange(tokens) + 1
    if tokens > 16:  # A tile of a prompt, across the end of a block.
        metadata[:16, Column.START :] = 0
        metadata[:16, Column.START], metadata[:16, Column.LENGTH] = 3, torch.arange(121, 137)
    tensors = [
        metadata,
        read_slots,
        torch.rand(1, 2 * next(heads.dim for heads, _ in cases if heads.norm_epsilon)) + 0.5,
    ]
    for heads, dtype in cases:
        angles = torch.rand(tokens, 2, heads.dim // 2) * 6
        tensors += [torch.randn(tokens, heads.in_width), torch.cat([angles.cos(), angles.sin()], -1)]
        tensors.append(torch.randn(2 * heads.keys * SLOTS, heads.dim).to(dtype))
    return tensors


def attention_case(cases):
    dynamic = [name for i in range(len(cases)) for name in ("tokens", "tokens", f"rows{i}")]
    return partial(attentions, cases), partial(attention_inputs, cases), ["tokens", "slots", None, *dynamic]


NARROW, WIDE = attention_case(HEADS), attention_case(WIDE_HEADS)


def check_attention(case, name, folder, verify=True):
    function, inputs, _ = case
    compiled = Compiled(*case, name, folder, verify=verify)
    for tensors in map(inputs, (1, 15, 37)):
        for actual, expected in zip(compiled.run(tensors), function("generic", *tensors), strict=True):
            # A new key may round to the neighbouring f16, which also moves what reads it a little.
            tolerance = 1e-3 if expected.dtype == torch.float16 else 2e-4
            torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", VARIANTS)
def test_linear_against_the_reference(name, tmp_path):
    compiled = Compiled(linears, linear_inputs, ["tokens"] * 2, name, tmp_path)
    for tensors in map(linear_inputs, (1, 11, 13, 14, 79)):
        torch.testing.assert_close(compiled.run(tensors), linears("generic", *tensors), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", targets_except("x86-64-v4-vnni"))  # Attention has no int8, so its MLIR is x86-64-v4's.
def test_attention_against_the_reference(name, tmp_path):
    check_attention(NARROW, name, tmp_path)


@pytest.mark.parametrize("name", with_slow([HOST.name, *GPU_BACKENDS, "vulkan-portable"], "vulkan"))
def test_attention_with_heads_of_128_and_256(name, tmp_path):
    if name != "cuda" and not runs_here(VARIANTS[name]):  # CUDA is emulated.
        pytest.skip(f"not run: this machine has no {name} device")
    check_attention(WIDE, name, tmp_path, verify=False)


def test_the_attention_scale_multiplies_query_key_products():
    metadata, read_slots, _, qkv, rotations, cache = attention_inputs(HEADS, 5)[:6]
    doubled = torch.cat([2 * qkv[:, : 6 * 64], qkv[:, 6 * 64 :]], 1)
    scaled = attention(qkv, rotations, metadata, None, cache, read_slots, Heads(6, 2, 64, scale=1 / 4), "generic")
    plain = attention(doubled, rotations, metadata, None, cache, read_slots, Heads(6, 2, 64), "generic")
    torch.testing.assert_close(scaled, plain)


def products(lowering, x, metadata, *packed):
    matrices = list(zip(packed[::2], packed[1::2], OTHER_FORMATS, strict=True))
    rows = [embed(metadata, weight, scales, None, fmt.name, 1.5, lowering) for weight, scales, fmt in matrices]
    return [linear(x, *each, lowering) for each in matrices] + rows


def product_inputs(tokens):
    tensors = [activations(tokens, 8), torch.randint(ROWS, (tokens, len(Column))).int()]
    return tensors + [each for fmt in OTHER_FORMATS for each in random_weights(fmt, 8)]


@pytest.mark.parametrize("name", targets_except("armv8.0", slow=["cuda"]))  # Its lowering is x86-64's.
def test_the_other_widths(name, tmp_path):
    """Tiles of tokens unpack as one token does, and take most of the compiler's time. So few targets run those."""
    entries, counts = (
        (("one", "many"), (1, 15, 33)) if name in ("x86-64-v3", "vulkan-portable", "cuda") else (("one",), (1,))
    )
    compiled = Compiled(products, product_inputs, ["tokens"] * 2, name, tmp_path, entries, verify=False)
    for tensors in map(product_inputs, counts):
        torch.testing.assert_close(compiled.run(tensors), products("generic", *tensors), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "instructions"),
    [
        ("x86-64-v4-vnni", ["vpdpbusd", "vpshufb", "zmm"]),
        ("x86-64-v4", ["vpmaddubsw", "vpshufb", "zmm"]),
        ("x86-64-v3-vnni", ["{vex}", "vpdpbusd", "vpshufb"]),
        ("x86-64-v3", ["vpmaddubsw", "vpshufb"]),
        ("aarch64-i8mm", ["smmla", "tbl"]),
        ("aarch64", ["sdot", "tbl"]),
    ],
)
def test_tuned_instructions_reach_the_binary(name, instructions, tmp_path):
    """Writing assembly generates all code a second time, so this compiles one small Linear for it."""

    def int4_linear(lowering, *tensors):
        return [linear(*tensors, INT4, lowering)]

    def inputs(tokens):
        return [activations(tokens, GROUPS), *random_weights(INT4, GROUPS)]

    entries = ("many",) if "smmla" in instructions else ("one",)
    dump = f"--iree-hal-dump-executable-intermediates-to={tmp_path}"
    Compiled(int4_linear, inputs, ["tokens"], name, tmp_path, entries, verify=False, flags=[dump])
    assembly = "".join(path.read_text() for path in tmp_path.glob("*.s"))
    assert [each for each in instructions if each not in assembly] == []
