"""The interpreter itself, on kernels written by hand."""

import numpy as np
import pytest

from tests.ptx.machine import Launch, LoadedModule
from tests.ptx.memory import Memory
from tests.ptx.opcodes import Fault

KERNEL = """
.extern .shared .align 16 .b8 tile[];
.visible .entry kernel(.param .u64 data) {
    .reg .pred %p; .reg .b16 %h; .reg .b32 %r<16>, %t, %block, %slot; .reg .b64 %own, %all;
    ld.param.u64 %all, [data];
    mov.u32 %t, %tid.x; mov.u32 %block, %ctaid.x;
    mad.lo.u32 %slot, %block, %ntid.x, %t; mad.wide.u32 %own, %slot, 64, %all;
    mad.lo.u32 %slot, %t, 16, tile;
    LOAD
    BODY
    STORE
    ret;
}
"""
QUADS = [(f"{{%r{first}, %r{first + 1}, %r{first + 2}, %r{first + 3}}}", 4 * first) for first in range(0, 16, 4)]
KERNEL = KERNEL.replace("LOAD", "".join(f"ld.global.v4.u32 {quad}, [%own+{offset}];" for quad, offset in QUADS))
KERNEL = KERNEL.replace("STORE", "".join(f"st.global.v4.u32 [%own+{offset}], {quad};" for quad, offset in QUADS))
LANES = np.arange(32)


def run(body, *columns, threads=32, blocks=1):
    """Runs `body` with %r0, %r1, … set to the words of `columns`, and gives all 16 after it, a row for each thread.

    %slot is the thread's 16 bytes of dynamic shared memory, and %own its 64 bytes of the global memory at %all.
    """
    memory = Memory()
    region = memory.allocate("data", "global", 64 * threads * blocks, 256)
    words = region.for_host(region.base, region.size_bytes, written=True).view(np.uint32).reshape(-1, 16)
    given = np.column_stack([np.ascontiguousarray(each).view(np.uint32) for each in columns] or [0])
    words[:, : given.shape[1]] = given
    module = LoadedModule(KERNEL.replace("BODY", body), memory)
    arguments = [region.base.to_bytes(8, "little")]
    Launch(module, module.kernels["kernel"], (blocks, 1, 1), (threads, 1, 1), arguments, 16 * threads).run()
    return words


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("div.s32 %r0, -7, 2;", -3),
        ("rem.s32 %r0, -7, 2;", -1),
        ("shr.s32 %r0, -8, 40;", -1),
        ("shl.b32 %r0, 1, 32;", 0),
        ("mul.hi.s32 %r0, -2, 0x7FFFFFFF;", -1),
        ("mad.lo.cc.u32 %r1, 3, 5, -1; madc.hi.u32 %r0, 0x80000000, 6, 10;", 14),
        ("bfe.s32 %r0, 0xA50, 8, 4;", -6),
        ("bfe.u32 %r0, 0xF0000000, 30, 8;", 3),
        ("bfi.b32 %r0, 0x1A, 0xFFFF, 4, 4;", 0xFFAF),
        ("prmt.b32 %r0, 0x83020100, 0x07060504, 0xB360;", 0xFF830600),
        ("shf.l.wrap.b32 %r0, 0xF0000000, 1, 36;", 0x1F),
        ("dp4a.s32.u32 %r0, 0xFF020304, 0xFF010101, 6;", -240),
        ("dp2a.hi.u32.u32 %r0, 0x00020100, 0x03050000, 1;", 1287),
        ("cvt.rzi.s32.f32 %r0, 0f7F800000;", 0x7FFFFFFF),
        ("cvt.rni.s32.f32 %r0, 0fC0200000;", -2),
        ("cvt.sat.f32.f32 %r0, 0f7FC00000;", 0),
        ("cvt.rn.f16.f32 %h, 0f477FF000; cvt.u32.u16 %r0, %h;", 0x7C00),
        ("add.rm.f32 %r0, 0f3F800000, 0fB0000000;", 0x3F7FFFFF),
        ("mul.ftz.f32 %r0, 0f00800000, 0f3F000000;", 0),
        # (1 + 2⁻¹⁰)² - (1 + 2⁻⁹) is 2⁻²⁰ only if the product is not rounded.
        ("fma.rn.f16x2 %r0, 0x40003C01, 0x42003C01, 0x3C00BC02;", 0x47000010),
    ],
)
def test_arithmetic_at_its_edges(body, expected):
    assert run(body, threads=1)[0, 0] == expected % (1 << 32)


def test_threads_that_part_ways_meet_at_a_barrier_that_lies_before_their_detour():
    body = """
        mov.u32 %r0, 0; mov.u32 %r1, %t;
        AGAIN: setp.ne.u32 %p, %r1, 0; @%p bra DETOUR;
        st.shared.u32 [%slot], %r0; bar.sync 0;
        xor.b32 %r1, %t, 63; mad.lo.u32 %r1, %r1, 16, tile; ld.shared.u32 %r0, [%r1]; bra END;
        DETOUR: add.u32 %r0, %r0, %r1; sub.u32 %r1, %r1, 1; bra AGAIN;
        END:"""
    assert run(body, threads=64, blocks=2)[:, 0].tolist() == [n * (n + 1) // 2 for n in range(63, -1, -1)] * 2


# The lanes' places in these three tests are the PTX manual's formulas. The interpreter has CUTLASS's layouts.
def test_the_lanes_of_m16n8k16():
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-9, 9, shape) for shape in [(16, 16), (16, 8), (16, 8)])
    group, pair = LANES[:, None] // 4, LANES[:, None] % 4 * 2
    i = np.arange(8)
    of_a = a[group + 8 * (i // 2 % 2), pair + i % 2 + 8 * (i // 4)]
    of_b = b[pair + i[:4] % 2 + 8 * (i[:4] // 2), group]
    in_c = group + 8 * (i[:4] // 2), pair + i[:4] % 2
    sums = "{%r0, %r1, %r2, %r3}"
    body = f"mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {sums}, {{%r4, %r5, %r6, %r7}}, {{%r8, %r9}}, {sums};"
    words = run(body, c[in_c].astype("f4"), of_a.astype("f2"), of_b.astype("f2"))
    assert (words[:, :4].view("f4") == (a @ b + c)[in_c]).all()


def test_the_lanes_of_m8n8k4():
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-9, 9, shape) for shape in [(4, 8, 4), (4, 4, 8), (4, 8, 8)])
    lane = LANES[:, None]
    product, upper = lane // 4 % 4, lane // 16 * 4
    i = np.arange(8)
    of_a = a[product, lane % 4 + upper, i[:4]]
    of_b = b[product, i[:4], lane % 4 + upper]
    in_c = product, (lane & 1) + (i & 2) + upper, (i & 4) + (lane & 2) + (i & 1)
    sums = "{%r0, %r1, %r2, %r3, %r4, %r5, %r6, %r7}"
    body = f"mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 {sums}, {{%r8, %r9}}, {{%r10, %r11}}, {sums};"
    words = run(body, c[in_c].astype("f4"), of_a.astype("f2"), of_b.astype("f2"))
    assert (words[:, :8].view("f4") == (a @ b + c)[in_c]).all()


@pytest.mark.parametrize("trans", ["", ".trans"])
def test_the_lanes_of_ldmatrix(trans):
    rows = np.arange(256, dtype="u2").reshape(32, 8)
    body = f"""
        st.shared.v4.u32 [%slot], {QUADS[0][0]}; bar.sync 0;
        ldmatrix.sync.aligned.m8n8.x4{trans}.shared.b16 {QUADS[0][0]}, [%slot];"""
    i = np.arange(8)
    row, column = LANES[:, None] // 4, LANES[:, None] % 4 * 2 + i % 2
    expected = rows[i // 2 * 8 + column, row] if trans else rows[i // 2 * 8 + row, column]
    assert (run(body, rows)[:, :4].view("u2") == expected).all()


@pytest.mark.parametrize(
    ("mode", "step", "limits", "expected"),
    [
        ("bfly", 5, 0x1F, LANES ^ 5),
        ("down", 3, 0x181F, np.where(LANES % 8 < 5, LANES + 3, LANES)),
        ("up", 2, 0x1000, np.where(LANES % 16 < 2, LANES, LANES - 2)),
        ("idx", 9, 0x181F, LANES // 8 * 8 + 1),
    ],
)
def test_shuffles(mode, step, limits, expected):
    words = run(f"shfl.sync.{mode}.b32 %r0|%p, %t, {step}, {limits}, -1;", threads=64)
    assert words[:, 0].tolist() == [*expected, *(expected + 32)]


NEIGHBOUR = "xor.b32 %r1, %t, 1; mad.lo.u32 %r1, %r1, 16, tile;"
FIRST = "setp.eq.u32 %p, %t, 0;"
COPY = "cp.async.cg.shared.global [%slot], [%own], 16; cp.async.commit_group;"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (NEIGHBOUR + "st.shared.u32 [%slot], %t; ld.shared.u32 %r0, [%r1];", "races: it reads"),
        (NEIGHBOUR + "ld.shared.u32 %r2, [%r1]; st.shared.u8 [%slot+3], %t;", "races: it writes"),
        (FIRST + "ld.shared.u32 %r2, [tile]; @%p st.shared.u32 [tile], %t;", "races: it writes"),
        ("setp.eq.u32 %p, %t, 31; ld.shared.u32 %r2, [tile]; @%p st.shared.u32 [tile], %t;", "races: it writes"),
        ("st.shared.u32 [tile], %t;", "races: another writes a different value"),
        (FIRST + "@%p st.shared.u32 [tile], 1; @!%p st.shared.u32 [tile], 2;", "another writes a different value"),
        ("ld.global.u32 %r0, [%all+2048]; bar.sync 0;", "thread 0 of block 1 races: it writes .* global"),
        (COPY + "st.shared.u32 [%slot], %t;", "writes .* before the wait"),
        (NEIGHBOUR + COPY + "bar.sync 0; cp.async.wait_group 0; ld.shared.u32 %r0, [%r1];", "races: it reads"),
        ("ld.shared.u32 %r0, [%slot+16];", "thread 31 of block 0 is out of bounds, at byte 512"),
        ("ld.shared.u32 %r0, [%slot]; add.u32 %r0, %r0, 1;", "read from uninitialised memory"),
        ("ld.shared.u32 %r0, [%slot]; setp.eq.u32 %p, %r0, 0; mov.u32 %r0, 0; @%p ret;", "from uninitialised"),
        ("mov.u64 %all, tile; ld.u32 %r0, [%all];", "no generic address"),
        (FIRST + "@%p ret; bar.sync 0;", "waits for threads that never come"),
        (FIRST + "@%p shfl.sync.bfly.b32 %r0, %t, 1, 31, -1;", "runs it without the others"),
        ("shfl.sync.bfly.b32 %r0, %t, 16, 31, 0xFFFF;", "a lane that takes no part"),
        ("bra END; vote.sync.all.pred %p, %p, -1; END:", "Unknown opcode vote.sync.all.pred"),
    ],
)
def test_what_is_undefined_is_a_fault(body, message):
    with pytest.raises(Fault, match=message):
        run(body, blocks=2)


@pytest.mark.parametrize(
    "body",
    [
        "st.shared.u32 [tile], 7; bar.sync 0; ld.shared.u32 %r0, [tile];",
        FIRST + "@%p st.global.u32 [%own], 7; bar.sync 0; ld.global.u32 %r0, [%all]; bar.sync 0;",
        "ld.shared.u32 %r0, [%slot]; setp.lt.u32 %p, %t, 32; selp.u32 %r0, 7, %r0, %p;",
        "st.global.u32 [%own], 7;" + COPY + "cp.async.commit_group; cp.async.wait_group 1; ld.shared.u32 %r0, [%slot];",
    ],
    ids=["equal stores", "a barrier orders global memory", "garbage that is not selected", "an older group"],
)
def test_what_is_defined_is_no_fault(body):
    assert (run(body)[:, 0] == 7).all()
