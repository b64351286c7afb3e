"""Each lowering of each custom op against its torch reference."""

from functools import cache, partial
from itertools import product

import pytest
import torch

from aot.kernels.cpu.isa import ISAS
from aot.kernels.heads import Heads
from aot.ops.attention import attention
from aot.ops.inputs import embed
from aot.ops.linear import linear
from aot.quant.formats import FORMATS, Zero, pack
from runtime.format.layout import GROUP
from runtime.format.manifest import PAGE, Column
from tests.support.targets import EXTRA_ISAS, VARIANTS, Compiled

FORMS = [FORMATS[name] for name in ("int4", "int8", "f16", "f32")]
# Between them: each width, with a table and without, both kinds of zeros, and each length of a run of 16-bit sums.
OTHERS = ("int1", "int1_zero128", "int2", "int3", "int3_zero64", "int4_wide", "int5_offset32", "int6_zero32")
OTHER_FORMS = [FORMATS[name] for name in (*OTHERS, "int2_zero128", "int5", "int8_zero128")]
ROWS, GROUPS = 96, 3
HEADS = [
    (Heads(6, 2, 64), torch.float16),
    (Heads(5, 1, 10, 1e-6), torch.float32),
    (Heads(8, 1, 32, scale=1 / 16), torch.float16),
]
SLOTS = 8 * PAGE


@pytest.fixture(scope="module", autouse=True)
def _registered():
    with pytest.MonkeyPatch.context() as patch:
        for name, isa in EXTRA_ISAS.items():
            patch.setitem(ISAS, name, isa)
        patch.setattr("aot.kernels.cpu.matmul.SMALLEST_WITH_ODD_TILES", 0)
        yield


def linears(lowering, x, addend, gains, bias, *packed):
    outputs, packed = [], iter(packed)
    for form in FORMS:
        operands = (x, next(packed), next(packed) if form.quantized else None, form, lowering)
        outputs.append(linear(*operands, bias=bias if form.quantized else None, addend=addend))
        if form.name in ("int4", "f16"):
            outputs.append(linear(*operands, norm=(gains, 1e-5, GROUPS * GROUP - 7), gated=True))
    return outputs


def activations(tokens, groups):
    """Int8 holds them exactly, so only f32 rounding is left. The first ones make the largest sums."""
    torch.manual_seed(tokens)
    x = torch.randint(-127, 128, (tokens, groups, GROUP)).float()
    x[..., 0], x[0, 0], x[0, 1], x[1:2, 2] = 127, 127, -127, 0
    return (x * (torch.rand(tokens, groups, 1) / 127)).flatten(1)


def random_weights(form, groups):
    low, high = (0, 2**form.bits - 1) if form.levels else (-128, 127)
    codes = torch.randint(low, high + 1, (ROWS, groups * GROUP))
    codes[0], codes[1] = low, high
    if not form.quantized:
        return pack(codes / 300, None, form)[:1]
    scales = torch.randn(ROWS, form.scale_rows(groups)) / 300
    scales[:, 1::2] *= 900 if form.zero == Zero.POINT else 1
    return pack(codes, scales, form)


def linear_inputs(tokens):
    tensors = [activations(tokens, GROUPS), torch.randn(tokens, ROWS)]
    tensors += [(torch.rand(GROUPS) + 0.5).repeat_interleave(GROUP), torch.randn(ROWS)]
    return tensors + [each for form in FORMS for each in random_weights(form, GROUPS)]


def attentions(lowering, table, read_slots, gains, *operands):
    triples = [operands[at : at + 3] for at in range(0, len(operands), 3)]
    return [
        output
        for (heads, _), (qkv, rotations, cache) in zip(HEADS, triples, strict=True)
        for output in attention(
            qkv, rotations, table, gains if heads.norm_epsilon else None, cache, read_slots, heads, lowering
        )
    ]


def attention_inputs(tokens):
    """Scattered slots, stretches of up to three blocks, and sinks of up to two. Each token's tail ends at itself."""
    torch.manual_seed(tokens)
    read_slots, old = torch.randperm(SLOTS)[:200].int(), 200 - tokens
    table = torch.zeros(tokens, len(Column), dtype=torch.int32)
    table[:, Column.WRITE_SLOT] = read_slots[old:]
    table[:, Column.START] = torch.randint(0, 20, (tokens,))
    table[:, Column.LENGTH] = torch.randint(1, old - 20, (tokens,))
    table[0, Column.LENGTH] = 150
    table[::2, Column.SINKS] = table[::2, Column.LENGTH] // 2
    table[:, Column.TAIL_START], table[:, Column.TAIL_LENGTH] = old, torch.arange(tokens) + 1
    if tokens > 16:  # A tile of a prompt, across the end of a block.
        table[:16, Column.START :] = 0
        table[:16, Column.START], table[:16, Column.LENGTH] = 3, torch.arange(121, 137)
    tensors = [table, read_slots, torch.rand(2, 10) + 0.5]
    for heads, dtype in HEADS:
        angles = torch.rand(tokens, 2, heads.dim // 2) * 6
        tensors += [torch.randn(tokens, heads.in_width), torch.cat([angles.cos(), angles.sin()], -1)]
        tensors.append(torch.randn(2 * heads.keys * SLOTS, heads.dim).to(dtype))
    return tensors


OPS = {
    "linear": (linears, linear_inputs, ["tokens", "tokens", *[None] * 8]),
    "attention": (
        attentions,
        attention_inputs,
        ["tokens", "slots", None, *(name for i in range(len(HEADS)) for name in ("tokens", "tokens", f"rows{i}"))],
    ),
}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    @cache
    def make(op, name):
        (function, inputs, dynamic), target = OPS[op], VARIANTS[name]
        # The compiler's check of each pass doubles its time, so it is on for one CPU and one GPU.
        flags = [*target.flags, f"--verify={int(name in ('x86-64-v3', 'vulkan'))}"]
        return Compiled(partial(function, target.lowering), inputs(5), dynamic, flags, tmp_path_factory.mktemp(op))

    return make


@pytest.mark.parametrize(("op", "name"), list(product(OPS, VARIANTS)))
def test_against_the_reference(compiled, op, name):
    function, inputs, _ = OPS[op]
    for tokens in (1, 11, 13, 14, 79) if op == "linear" else (1, 15, 37):
        tensors = inputs(tokens)
        outputs = compiled(op, name).run(VARIANTS[name], tensors)
        for actual, expected in zip(outputs, function("generic", *tensors), strict=True):
            # A new key may round to the neighbouring f16, which also moves what reads it a little.
            tolerance = 1e-5 if op == "linear" else 1e-3 if expected.dtype == torch.float16 else 2e-4
            torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def test_the_attention_scale_multiplies_query_key_products():
    table, read_slots, _, qkv, rotations, cache = attention_inputs(5)[:6]
    doubled = torch.cat([2 * qkv[:, : 6 * 64], qkv[:, 6 * 64 :]], 1)
    scaled = attention(qkv, rotations, table, None, cache, read_slots, Heads(6, 2, 64, scale=1 / 4), "generic")
    plain = attention(doubled, rotations, table, None, cache, read_slots, Heads(6, 2, 64), "generic")
    torch.testing.assert_close(scaled, plain)


@pytest.mark.parametrize("name", [each for each in VARIANTS if each != "armv8.0"])  # Its lowering is x86-64's.
def test_the_other_widths(name, tmp_path):
    """Tiles of tokens unpack as one token does, and take most of the compiler's time. So two targets run those."""
    target, counts = VARIANTS[name], (1, 15) if name in ("x86-64-v3", "vulkan") else (1,)

    def products(x, table, *packed):
        matrices = list(zip(packed[::2], packed[1::2], OTHER_FORMS, strict=True))
        rows = [embed(table, weight, scales, form.name, target.lowering) for weight, scales, form in matrices]
        return [linear(x, *each, target.lowering) for each in matrices] + rows

    def inputs(tokens):
        tensors = [activations(tokens, 8), torch.randint(ROWS, (tokens, len(Column))).int()]
        return tensors + [each for form in OTHER_FORMS for each in random_weights(form, 8)]

    dynamic, flags = ["tokens"] * 2 + [None] * 2 * len(OTHER_FORMS), [*target.flags, "--verify=false"]
    compiled = Compiled(products, inputs(5), dynamic, flags, tmp_path, ("one", "many")[: len(counts)])
    for tensors in map(inputs, counts):
        torch.testing.assert_close(compiled.run(target, tensors), products(*tensors), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "instructions"),
    [
        ("x86-64-v4-vnni", ["vpdpbusd", "vpshufb", "zmm"]),
        ("x86-64-v4", ["vpmaddubsw", "vpshufb", "zmm"]),
        ("x86-64-v3", ["vpmaddubsw", "vpshufb"]),
        ("aarch64", ["sdot", "tbl"]),
    ],
)
def test_tuned_instructions_reach_the_binary(compiled, name, instructions):
    assembly = compiled("linear", name).assembly
    assert [each for each in instructions if each not in assembly] == []
