"""Each lowering of each custom op against its torch reference."""

from functools import cache, partial
from itertools import product

import pytest
import torch

from aot.formats import FORMATS, Format, pack
from aot.kernels.cpu.isa import ISAS
from aot.kernels.heads import Heads
from aot.ops.attention import attention
from aot.ops.linear import linear
from runtime.layout import GROUP
from runtime.manifest import PAGE, Column
from tests.targets import EXTRA_ISAS, VARIANTS, Compiled

# A table as wide as int8 takes other instructions on AVX2 than our own does. This is llama.cpp's IQ4_NL.
WIDE = Format("wide", torch.uint8, (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
FORMS = [*FORMATS.values(), WIDE]
ROWS, GROUPS = 96, 3
HEADS = [(Heads(6, 2, 64), torch.float16), (Heads(5, 1, 10, 1e-6), torch.float32), (Heads(8, 1, 32), torch.float16)]
SLOTS = 8 * PAGE


@pytest.fixture(scope="module", autouse=True)
def _registered():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(FORMATS, WIDE.name, WIDE)
        for name, isa in EXTRA_ISAS.items():
            patch.setitem(ISAS, name, isa)
        yield


def linears(lowering, x, addend, gains, bias, *packed):
    outputs, packed = [], iter(packed)
    for form in FORMS:
        operands = (x, next(packed), next(packed) if form.quantized else None, form, lowering)
        outputs.append(linear(*operands, bias=bias if form.quantized else None, addend=addend))
        if form.name in ("int4", "f16"):
            outputs.append(linear(*operands, norm=(gains, 1e-5, GROUPS * GROUP - 7), gated=True))
    return outputs


def linear_inputs(tokens):
    """Activations that int8 holds exactly, so only f32 rounding is left. The first ones make the largest sums."""
    torch.manual_seed(tokens)
    x = torch.randint(-127, 128, (tokens, GROUPS, GROUP)).float()
    x[..., 0], x[0, 0], x[0, 1], x[1:2, 2] = 127, 127, -127, 0
    x *= torch.rand(tokens, GROUPS, 1) / 127
    tensors = [x.flatten(1), torch.randn(tokens, ROWS), (torch.rand(GROUPS) + 0.5).repeat_interleave(GROUP)]
    tensors.append(torch.randn(ROWS))
    for form in FORMS:
        low, high = (0, 15) if form.levels else (-127, 127)
        codes = torch.randint(low, high + 1, (ROWS, GROUPS * GROUP))
        codes[0], codes[1] = low, high
        packed = pack(codes, torch.randn(ROWS, GROUPS) / 300, form) if form.quantized else pack(codes / 300, None, form)
        tensors += [each for each in packed if each is not None]
    return tensors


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
    tensors = [table, read_slots, torch.rand(2, 10) + 0.5]
    for heads, dtype in HEADS:
        angles = torch.rand(tokens, 2, heads.dim // 2) * 6
        tensors += [torch.randn(tokens, heads.in_width), torch.cat([angles.cos(), angles.sin()], -1)]
        tensors.append(torch.randn(2 * heads.keys * SLOTS, heads.dim).to(dtype))
    return tensors


OPS = {
    "linear": (linears, linear_inputs, ["tokens", "tokens", *[None] * 10]),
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
    for tokens in (1, 15, 79 if op == "linear" else 21):
        tensors = inputs(tokens)
        outputs = compiled(op, name).run(VARIANTS[name], tensors)
        for actual, expected in zip(outputs, function("generic", *tensors), strict=True):
            # A new key may round to the neighbouring f16, which also moves what reads it a little.
            tolerance = 1e-5 if op == "linear" else 1e-3 if expected.dtype == torch.float16 else 2e-4
            torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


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
