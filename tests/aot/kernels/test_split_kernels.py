"""Linears whose parts differ in format, with input scales and llama.cpp's K types, against the torch reference."""

import pytest
import torch

from aot.ops.inputs import embed
from aot.ops.linear import linear
from aot.quant.formats import pack
from aot.quant.parts import parse
from runtime.format.layout import BLOCK_ROWS, GROUP
from runtime.format.manifest import Column
from tests.aot.kernels.test_fast_gpu_kernels import assert_close, gpu
from tests.aot.kernels.test_kernels import activations, input_scales
from tests.aot.quant.test_formats import random_coded
from tests.support import emulated_amd
from tests.support.targets import Compiled, targets_except

GROUPS = 16
# The first's parts end inside a GPU's tiles, and its table of levels sets the order of the inputs for the others.
SPLITS = [parse("int4:9 int2_k:1 int6_k:2"), parse("int3_k:1 int4_k:1"), parse("int5_k:2")]
TABLES = [parse("int2_k:2")[0].fmt, parse("int6_k:2")[0].fmt]


def products(lowering, x, metadata, residual, bias, norm_weight, scales, *packed):
    first, second, third, *tables = zip(packed[::2], packed[1::2], strict=True)
    norm = (norm_weight, 1e-5, GROUPS * GROUP - 7)
    return [
        linear(x, *first, SPLITS[0], lowering, norm, bias, residual, input_scales=scales),
        linear(x, *second, SPLITS[1], lowering, input_scales=scales),
        linear(x, *third, SPLITS[2], lowering),
        *(embed(metadata, *each, scales, fmt.name, 1.0, lowering) for each, fmt in zip(tables, TABLES, strict=True)),
    ]


def inputs(tokens):
    rows = SPLITS[0][-1].end * BLOCK_ROWS
    tensors = [activations(tokens, GROUPS), torch.randint(32, (tokens, len(Column))).int(), torch.randn(tokens, rows)]
    tensors += [torch.randn(rows), input_scales(GROUPS), input_scales(GROUPS)]
    for parts in SPLITS:
        packed = [pack(*random_coded(fmt, end - start, GROUPS // fmt.groups_per_scale)) for fmt, start, end in parts]
        flat = [torch.cat([each.flatten() for each in own]) for own in zip(*packed, strict=True)]
        tensors += flat if len(parts) > 1 else packed[0]
    return tensors + [each for fmt in TABLES for each in pack(*random_coded(fmt, 2, 2))]


def check(compiled, counts, environment=None, share=1e-5):
    """Each part is judged apart, since their outputs differ in size."""
    for tensors in map(inputs, counts):
        actual, expected = compiled.run(tensors, environment), products("generic", *tensors)
        assert_close(*([run for y in each for run in y.split(BLOCK_ROWS, 1)] for each in (actual, expected)), share)


@pytest.mark.parametrize("name", targets_except("armv8.0", slow=["cuda"]))  # Its lowering is x86-64's.
def test_against_the_reference(name, tmp_path):
    """Tiles of tokens take most of the compiler's time, so few targets run those."""
    has_tiles = name in ("x86-64-v3", "vulkan-portable", "cuda")
    entries = ("one", "many") if has_tiles else ("one",)
    check(
        Compiled(products, inputs, ["tokens"] * 3, name, tmp_path, entries, verify=False),
        (1, 15, 33) if has_tiles else [1],
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "share"), [("subgroup8", 1e-5), ("subgroup8-coop8", 4e-3), ("sm_75", 1e-5)])
def test_the_other_gpus_tiles(name, share, tmp_path):
    target, environment = gpu(name)
    check(Compiled(products, inputs, ["tokens"] * 3, target, tmp_path), (11, 70), environment, share)


@pytest.mark.slow
@pytest.mark.parametrize("lowering", ["rdna3", "rdna4", "cdna2", "cdna3"])
def test_rocms_kernels_with_their_instructions_emulated(lowering, tmp_path):
    with emulated_amd.target(lowering) as target:
        compiled = Compiled(products, inputs, ["tokens"] * 3, target, tmp_path, ["one", "prefill"])
    check(compiled, (1, 70))
