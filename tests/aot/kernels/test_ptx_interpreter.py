"""The PTX interpreter, on kernels written in PTX. The CUDA kernels' tests are only as good as it is."""

import re

import numpy as np
import pytest

from benchmarks.gpu.cuda_stand_in import Launch
from tests.conftest import run
from tests.support.ptx import KernelError, child, machine

# The body finds its thread's number in %t, the start of its row of the array in %row, and that of its word of shared
# memory in %own. The row's first ten words are in %r0 to %r9, and go back there afterwards.
KERNEL = """
.extern .shared .align 16 .b8 memory[];
.visible .entry kernel(.param .u64 .ptr .global .align 16 kernel_param_0)
{{
    .reg .pred %p<2>; .reg .b16 %h<2>; .reg .b32 %r<10>, %t, %block, %index; .reg .b64 %rd<2>, %row, %own;
    mov.u32 %t, %tid.x; mov.u32 %block, %ctaid.x; mov.u32 %index, %ntid.x; mad.lo.s32 %index, %block, %index, %t;
    ld.param.b64 %row, [kernel_param_0]; mad.wide.u32 %row, %index, 48, %row;
    mov.b64 %own, memory; mad.wide.u32 %own, %t, 4, %own;
    ld.global.v4.b32 {{%r0, %r1, %r2, %r3}}, [%row]; ld.global.v4.b32 {{%r4, %r5, %r6, %r7}}, [%row+16];
    ld.global.v2.b32 {{%r8, %r9}}, [%row+32];
    {body}
    st.global.v4.b32 [%row], {{%r0, %r1, %r2, %r3}};
    ret;
}}
"""
NAN = 0x7FC00000


def launch(body, rows=None, threads=64):
    """Return `[threads of all blocks, 4]`: %r0 to %r3 of each."""
    rows = np.zeros((threads, 1)) if rows is None else np.asarray(rows)
    array = np.zeros((len(rows), 12), np.uint32)
    array[:, : rows.shape[1]] = rows
    address, allocations = np.array([array.ctypes.data]), np.array([[array.ctypes.data, array.nbytes]], np.uint64)
    sizes = (len(rows) // threads, 1, 1), (threads, 1, 1), 4 * threads
    machine.run(Launch(KERNEL.format(body=body), "kernel", *sizes, [address.ctypes.data], allocations))
    return array[:, :4]


def bits(value):
    return int(np.float32(value).view(np.uint32)) if isinstance(value, float) else value % 2**32


@pytest.mark.parametrize(
    ("body", "inputs", "expected"),
    [
        ("prmt.b32 %r0, %r0, %r1, %r2;", [0x33221100, 0xF7665544, 0x12340752], 0x00F75522),
        ("prmt.b32 %r0, %r0, %r1, 0xF79F;", [0x33221100, 0xF7665544], 0xFFF700FF),
        ("dp4a.s32.s32 %r0, %r0, %r1, %r2;", [0x80FF027F, 0x8003FE7F, -5], 128 * 128 - 3 - 4 + 127 * 127 - 5),
        ("dp4a.u32.s32 %r0, %r0, %r1, 0;", [0xFF, 0xFF], -255),
        ("bfe.s32 %r0, %r0, 4, 4;", [0xA0], -6),
        ("bfe.u32 %r0, %r0, 28, 8;", [0xA0000000], 10),
        ("bfi.b32 %r0, %r0, %r1, 8, 4;", [0xF5, -1], 0xFFFFF5FF),
        ("lop3.b32 %r0, %r0, %r1, %r2, 0xEA;", [0b1100, 0b1010, 0b10001], 0b11001),
        ("shf.l.wrap.b32 %r0, %r0, %r1, 36;", [0xA0000000, 1], 0x1A),
        ("shf.r.clamp.b32 %r0, %r0, %r1, 36;", [5, 7], 7),
        ("shr.s32 %r0, %r0, 300;", [-8], -1),
        ("mul.hi.s32 %r0, %r0, %r1;", [-(2**31), 6], -3),
        ("mul.wide.s32 %rd0, %r0, 4; mul.hi.u64 %rd0, %rd0, 16; cvt.u32.u64 %r0, %rd0;", [-1], 15),
        ("div.s32 %r0, %r0, 2;", [-7], -3),
        ("rem.s32 %r0, %r0, 2;", [-7], -1),
        ("max.f32 %r0, %r0, %r1;", [NAN, -2.0], -2.0),
        ("ex2.approx.ftz.f32 %r0, %r0;", [-130.0], 0.0),
        ("fma.rm.f32 %r0, %r0, %r0, %r1;", [1.5, 2.0**24 + 2], 2.0**24 + 4),
        ("cvt.rni.s32.f32 %r0, %r0;", [2.5], 2),
        ("cvt.rmi.s32.f32 %r0, %r0;", [-2.5], -3),
        ("cvt.rzi.s32.f32 %r0, %r0;", [1e20], 2**31 - 1),
        ("cvt.rzi.s32.f32 %r0, %r0;", [NAN], 0),
        ("cvt.s32.s8 %r0, %r0;", [0x1280], -128),
        ("cvt.rz.f32.s32 %r0, %r0;", [2**24 + 3], 2.0**24 + 2),
        ("cvt.rz.f16.f32 %h0, %r0; cvt.rp.f16.f32 %h1, %r0; mov.b32 %r0, {%h0, %h1};", [1.0001], 0x3C013C00),
        ("cvt.rn.f16x2.f32 %r0, %r0, %r1; add.rn.f16x2 %r0, %r0, %r0;", [1.0, -0.5], 0x4000BC00),
        ("{ .reg .b16 low; mov.b32 {low, %h0}, %r0; } cvt.f32.f16 %r0, %h0;", [0xC0003C00], -2.0),
        ("setp.ltu.f32 %p0, %r0, %r0; setp.eq.and.b32 %p1, %r1, 0, !%p0; @!%p1 mov.b32 %r0, 9;", [NAN], 9),
        ("ld.shared.s8 %r0, [%own];", [], -1),
    ],
)
def test_instructions_give_what_the_manual_says(body, inputs, expected):
    assert launch(body, [list(map(bits, inputs))] * 2, threads=2)[:, 0].tolist() == [bits(expected)] * 2


def test_the_matrix_product_has_the_manuals_fragment_layout():
    random = np.random.default_rng(0)
    a, b, c = (random.integers(-128, 128, (2, *shape)) for shape in [(16, 32), (32, 8), (16, 8)])
    rows, expected = [], []
    for warp, group, member in np.ndindex(2, 8, 4):
        of_a = [a[warp, group + 8 * (i // 4 % 2), 4 * member + i % 4 + 16 * (i // 8)] for i in range(16)]
        of_b = [b[warp, 4 * member + i % 4 + 16 * (i // 4), group] for i in range(8)]
        places = [(warp, group + 8 * (i // 2), 2 * member + i % 2) for i in range(4)]
        rows.append([*np.array(of_a + of_b, np.int8).view(np.int32), *(c[each] for each in places)])
        expected.append([(a @ b + c)[each] for each in places])
    registers = "{%r0, %r1, %r2, %r3}, {%r0, %r1, %r2, %r3}, {%r4, %r5}, {%r6, %r7, %r8, %r9}"
    actual = launch(f"mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {registers};", rows)
    assert actual.view(np.int32).tolist() == expected


def test_threads_wait_for_those_whose_code_comes_later(monkeypatch):
    """Odd threads loop after the text's end, and every third block exits at once. It takes several batches."""
    monkeypatch.setattr(machine, "MAX_THREADS", 256)
    body = """
        rem.u32 %r1, %block, 3; setp.eq.b32 %p0, %r1, 0; @%p0 ret;
        and.b32 %r1, %t, 1; setp.ne.b32 %p0, %r1, 0; @%p0 bra LOOP;
    MEET:
        shfl.sync.bfly.b32 %r1|%p1, %r0, 1, 31, -1;
        st.shared.b32 [%own], %r1; bar.sync 0; xor.b64 %own, %own, 128; ld.shared.b32 %r2, [%own];
        bra.uni END;
    LOOP:
        add.s32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, %t; @%p0 bra LOOP;
        bra.uni MEET;
    END:
    """
    sources = np.arange(64) ^ 33
    expected = np.outer(np.arange(10) % 3 != 0, sources * (sources % 2))
    np.testing.assert_array_equal(launch(body, np.zeros((640, 1)))[:, 2].reshape(10, 64), expected)


def test_threads_may_share_a_word_by_bytes_or_write_one_value_together():
    by_bytes = "shr.u64 %rd0, %own, 2; st.shared.b8 [%rd0], %t; st.shared.b32 [memory+64], 7; bar.sync 0;"
    results = launch(f"{by_bytes} ld.shared.v2.b32 {{%r0, %r1}}, [memory]; ld.shared.b32 %r2, [memory+64];")
    assert results[:, :3].tolist() == [[0x03020100, 0x07060504, 7]] * 64


NEIGHBOUR = "xor.b64 %rd0, %own, 4;"
FIRST_HALF_WARP = "setp.lt.u32 %p0, %t, 16;"


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (f"{NEIGHBOUR} st.shared.b32 [%own], %t; ld.shared.b32 %r0, [%rd0];", "reads what another thread wrote"),
        (f"{NEIGHBOUR} ld.shared.b32 %r0, [%rd0]; st.shared.b32 [%own], %t;", "writes what another thread read"),
        (f"{NEIGHBOUR} st.shared.b32 [%own], %t; st.shared.b32 [%rd0], %t;", "wrote a different value"),
        ("st.shared.b32 [memory], %t;", "wrote a different value"),
        ("ld.shared.b32 %r0, [memory]; setp.eq.b32 %p0, %t, 63; @%p0 st.shared.b32 [memory], 1;", "race: thread 63"),
        ("ld.global.b32 %r0, [%row+48];", "thread 63 of block (0, 0, 0) is outside every allocation"),
        ("st.global.b32 [%row+-4], 0;", "thread 0 of block (0, 0, 0) is outside every allocation"),
        ("ld.shared.b32 %r0, [%own+4];", "outside the 256 bytes of shared memory"),
        ("ld.global.v2.b32 {%r0, %r1}, [%row+4];", "misaligned"),
        (f"{FIRST_HALF_WARP} @%p0 bar.sync 0; bar.sync 0;", "only part of a block reaches `bar.sync 0`"),
        (f"{FIRST_HALF_WARP} @%p0 shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1;", "only part of a warp reaches `shfl"),
        ("sad.u32 %r0, %r0, %r0, %r0;", "unknown instruction: `sad.u32"),
        ("add.cc.u32 %r0, %r0, %r0;", "unknown instruction: `add.cc"),
    ],
)
def test_faults_are_caught(body, complaint):
    with pytest.raises(KernelError, match=re.escape(complaint)):
        launch(body)


def test_a_childs_own_child_has_the_device():
    inner = "from runtime.system import hardware; print(hardware.find_device('cuda', None).architecture)"
    result = run(child.python("-c", f"import subprocess, sys; subprocess.run([sys.executable, '-c', {inner!r}])"))
    assert (result.stdout, result.stderr) == ("sm_90\n", "")
