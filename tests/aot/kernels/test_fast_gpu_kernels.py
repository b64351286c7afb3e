"""The fast GPU kernels at sizes that fill their tiles and loops, on each kind of GPU that can be imitated here.

The other files of this folder run every op and format on this machine's Vulkan device and on CUDA's `sm_80`.
"""

import os
from functools import partial

import numpy as np
import pytest
import torch

from aot.kernels.gpu.fast.attention_team import team_shape
from aot.kernels.gpu.fast.lowering import GPUS
from aot.kernels.heads import AttentionSpec, Heads
from aot.ops.attention import attention
from aot.ops.linear import linear
from aot.quant.formats import FORMATS, INT4, pack
from aot.targets import choose_target
from runtime.format.batch import Batch, Chunk, DraftToken
from runtime.format.layout import GROUP
from runtime.format.stages import Activation
from runtime.system import hardware
from tests.aot.kernels.test_kernels import activations
from tests.support import emulated_amd
from tests.support.targets import SPIRV_VAL, Compiled

MATRIX_DRIVER = "INGOT_TEST_MATRIX_DRIVER"  # The manifest of a lavapipe that has cooperative matrices.
slow = partial(pytest.param, marks=pytest.mark.slow)
ROWS, GROUPS, SLOTS = 160, 70, 1536  # A tile and a part of one, and several rounds for each thread.
ZEROS = FORMATS["int3_zero64"]
HEADS = Heads(4, 2, 64, 1e-6)
ATTENTION_AXES = ["tokens", "slots", "tokens", "tokens", None, "rows"]


def lavapipe(name):
    """Return the target, and the variables under which lavapipe has its features."""
    if not any(each.is_software for each in hardware.devices("vulkan")[:1]):
        pytest.skip("not run: it needs lavapipe as the default device")
    environment = {"LP_NATIVE_VECTOR_WIDTH": str(32 * int(name.partition("-")[0].removeprefix("subgroup")))}
    if "coop" in name:
        if MATRIX_DRIVER not in os.environ:
            pytest.skip(f"not run: set {MATRIX_DRIVER} to a lavapipe of Mesa 26 or later")
        environment |= {"VK_DRIVER_FILES": os.environ[MATRIX_DRIVER], "VK_LOADER_DRIVERS_DISABLE": ""}
    return choose_target("vulkan", name)[0], environment


def gpu(name):
    return lavapipe(name) if name.startswith("subgroup") else (choose_target("cuda", name)[0], None)


def linears(lowering, x, norm_weight, *packed):
    norm = (norm_weight, 1e-5, GROUPS * GROUP - 7)
    return [
        linear(x, *packed[:2], INT4, lowering, norm=norm, activation=Activation.SWIGLU),
        linear(x, *packed[2:], ZEROS, lowering),
    ]


def linear_inputs(tokens):
    tensors = [activations(tokens, GROUPS), (torch.rand(GROUPS) + 0.5).repeat_interleave(GROUP)]
    for fmt in (INT4, ZEROS):
        scales = torch.randn(ROWS, fmt.scale_rows(GROUPS)) / 300
        scales[:, 1::2] *= 900 if fmt.zero else 1
        tensors += pack(torch.randint(2**fmt.bits, (ROWS, GROUPS * GROUP)), scales, fmt)
    return tensors


def assert_close(actual, expected, share):
    """Each token's errors are within a share of its largest output."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert ((ours - theirs).abs().amax(1) <= share * theirs.abs().amax(1)).all()


@pytest.mark.parametrize("name", ["sm_80", "subgroup4", slow("subgroup8"), slow("subgroup16"), slow("sm_75")])
def test_long_rows_and_part_filled_tiles(name, tmp_path):
    target, environment = gpu(name)
    compiled = Compiled(linears, linear_inputs, ["tokens"], target, tmp_path)
    for tensors in map(linear_inputs, (1, 11, 70)):
        assert_close(compiled.run(tensors, environment), linears("generic", *tensors), 1e-5)

    for tokens in (1, 70):  # A NaN must not be rounded away, and must spoil no other token.
        tensors = linear_inputs(tokens)
        tensors[0][0, 1000] = torch.nan
        for each in compiled.run(tensors, environment):
            assert each[0].isnan().all()
            assert each[1:].isfinite().all()


@pytest.mark.slow
def test_cooperative_matrices_take_inputs_far_beyond_f16(tmp_path):
    target, environment = lavapipe("subgroup8-coop8")
    compiled, tensors = Compiled(linears, linear_inputs, ["tokens"], target, tmp_path, ["prefill"]), linear_inputs(70)
    tensors[0][3] *= 1e9
    tensors[0][4] *= 1e-9
    tensors[0][5, 77] = 3000
    assert_close(compiled.run(tensors, environment), linears("generic", *tensors), 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("lowering", ["rdna3", "rdna4", "cdna2", "cdna3"])
def test_rocms_kernels_with_their_instructions_emulated(lowering, tmp_path):
    with emulated_amd.target(lowering) as target:
        compiled = Compiled(linears, linear_inputs, ["tokens"], target, tmp_path, ["one", "prefill"])
    for tensors in map(linear_inputs, (1, 70)):
        assert_close(compiled.run(tensors), linears("generic", *tensors), 1e-5)


def test_a_row_too_long_for_shared_memory_is_rounded_beforehand(tmp_path):
    def wide(lowering, *tensors):
        return [linear(*tensors, INT4, lowering)]

    def inputs(tokens):
        return [activations(tokens, 900), *pack(torch.randint(16, (32, 900 * GROUP)), torch.rand(32, 900), INT4)]

    compiled, tensors = Compiled(wide, inputs, ["tokens"], "cuda", tmp_path, ["one"]), inputs(1)
    assert_close(compiled.run(tensors), wide("generic", *tensors), 1e-5)


def attend(lowering, metadata, read_slots, qkv, rotations, norm_weight, cache, heads=HEADS):
    return attention(qkv, rotations, metadata, norm_weight, cache, read_slots, heads, lowering)


def attention_inputs(batch, heads=HEADS):
    tokens = len(batch.metadata)
    angles, qkv = torch.rand(tokens, 2, heads.dim // 2) * 6, torch.randn(tokens, heads.in_width)
    cache = torch.randn(2 * heads.keys * SLOTS, heads.dim).half()
    indices = map(torch.from_numpy, (batch.metadata, batch.read_slots))
    return [*indices, qkv, torch.cat([angles.cos(), angles.sin()], -1), torch.rand(1, 2 * heads.dim) + 0.5, cache]


def example(tokens, heads=HEADS):
    return attention_inputs(Batch.causal([Chunk([0] * tokens, range(tokens + 2), 1)]), heads)


def batches():
    """What a scheduler makes: prompts beside decodes and draft trees, with and without a window and its sinks."""
    free = iter(np.random.default_rng(0).permutation(SLOTS).tolist())

    def chunk(new, held, tree=False, **options):
        slots, a, b, c = [next(free) for _ in range(held)], next(free), next(free), next(free)
        drafts = [DraftToken(0, path) for path in ([a], [b], [a, c])] if tree else []
        return Chunk([0] * new, slots, 1, draft_tokens=drafts, **options)

    evicted = {"sinks": 4, "evicted": 9}
    mixed = [chunk(1, 70), chunk(1, 1), chunk(1, 60, True, **evicted), chunk(45, 80, sinks=4), chunk(1, 20, True)]
    yield Batch.causal([*mixed, chunk(3, 3)])
    yield Batch.causal(mixed, 50)
    yield Batch.causal(mixed[:3], 50)
    yield from (Batch.causal([each]) for each in (mixed[1], chunk(1, 50, **evicted), chunk(1, 1200)))


@pytest.mark.parametrize(
    ("name", "heads"),
    [
        ("sm_80", HEADS),
        ("subgroup16", HEADS),
        *(slow(name, HEADS) for name in ("subgroup4", "subgroup8")),
        *(slow("sm_80", Heads(*sizes, 1e-6)) for sizes in [(2, 2, 128), (7, 1, 128), (3, 3, 96), (3, 1, 40)]),
    ],
)
def test_attention_on_a_schedulers_batches(name, heads, tmp_path):
    (target, environment), function = gpu(name), partial(attend, heads=heads)
    compiled = Compiled(function, partial(example, heads=heads), ATTENTION_AXES, target, tmp_path)
    for tensors in (attention_inputs(each, heads) for each in batches()):
        expected = list(function("generic", *tensors))
        torch.testing.assert_close(compiled.run(tensors, environment), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("lowering", GPUS)
def test_every_head_that_teams_take_fits_a_workgroup(lowering):
    isa, taken = GPUS[lowering][0], set()
    for dim, group, precision, has_tiles in np.ndindex(256, 17, 2, 2):
        spec = AttentionSpec(Heads(group + 1, 1, 2 * dim + 2), 1, ("f16", "f32")[precision])
        if shape := team_shape(isa, spec, bool(has_tiles)):
            taken.add(spec.heads.dim)
            assert shape.size * shape.loads * shape.quads * 4 == spec.heads.dim
            assert shape.size * shape.teams % isa.subgroup == spec.heads.queries % shape.heads == 0
            assert shape.teams * shape.queries * (spec.heads.dim + 2) * 4 <= 32768
    assert taken >= {64, 80, 96, 128, 256} | ({512} if isa.subgroup > 8 else set())


def everything(lowering, *tensors):
    return [*linears(lowering, *tensors[:6]), *attend(lowering, *tensors[6:])]


def every_input(tokens):
    return linear_inputs(tokens) + example(tokens)


EVERY_AXIS = ["tokens", *[None] * 5, *ATTENTION_AXES]


@pytest.mark.parametrize("name", ["ampere", "valhall4", slow("rdna3"), slow("subgroup32"), slow("adreno")])
def test_spirv_is_valid_for_targets_that_cannot_run_here(name, tmp_path):
    """Each other Vulkan module in this folder's tests is validated as it is compiled."""
    if SPIRV_VAL not in os.environ:
        pytest.skip(f"not run: set {SPIRV_VAL} to the path of spirv-val")
    assert Compiled(everything, every_input, EVERY_AXIS, choose_target("vulkan", name)[0], tmp_path).validated > 0


@pytest.mark.parametrize(
    ("backend", "name", "instructions"),
    [
        ("cuda", "sm_61", ["dp4a.s32.s32", "prmt", "shfl.sync.bfly"]),
        ("cuda", "sm_90", ["mma.sync.aligned.m16n8k32"]),
        ("rocm", "gfx1100", ["v_dot4", "v_perm_b32", "v_wmma_i32_16x16x16_iu8"]),
        slow("rocm", "gfx1201", ["v_dot4", "v_wmma_i32_16x16x16_iu8"]),
        slow("rocm", "gfx90a", ["v_dot4", "v_mfma_i32_16x16x16i8"]),
        ("rocm", "gfx942", ["v_dot4", "v_mfma_i32_16x16x32_i8"]),
    ],
)
def test_the_instructions_reach_the_binary(backend, name, instructions, tmp_path):
    def one_linear(lowering, x, _, *packed):
        return [linear(x, *packed[:2], INT4, lowering)]

    dump = f"--iree-hal-dump-executable-files-to={tmp_path}"
    target = choose_target(backend, name)[0]
    Compiled(one_linear, linear_inputs, ["tokens"], target, tmp_path, ["one", "prefill"], flags=[dump])
    assembly = "".join(path.read_text() for path in tmp_path.iterdir() if path.suffix in (".ptx", ".rocmasm"))
    assert [each for each in instructions if each not in assembly] == []
