"""Narrowing a CPU's vectors to int8 or int16, with saturation. Their lanes must be a power of two."""

from tvm import tirx

from tunefarm.compiler.loops.nest import Expr, Nest
from tunefarm.compiler.loops.vectors import (
    converted,
    cut,
    filled,
    held,
    intrinsic,
    joined,
    lanes_of,
    picked,
    reinterpreted,
)
from tunefarm.core.device import Cpu
from tunefarm.target.limits import vector_unit

PACKED_REGISTERS = 4
"""So many registers of sums fill one of codes."""
_LIMITS = {"int8": 1 << 7, "int16": 1 << 15}
_AVX2_LANES = 8
_NEON_LANES = 4


def on_x86(nest: Nest, cpu: Cpu, whole: Expr, element: str) -> Expr:
    """From int32."""
    lanes = vector_unit(cpu).lanes
    full = lanes * PACKED_REGISTERS
    by_hand = element == "int8" and lanes == _AVX2_LANES and "+avx2" in cpu.mattr
    parts = cut(held(nest, whole), full)
    return joined([_avx2(part) if by_hand and lanes_of(part) == full else _saturated(part, element) for part in parts])


def _saturated(whole: Expr, element: str) -> Expr:
    """In the form for which LLVM chooses the packing instructions."""
    limit = _LIMITS[element]
    return converted(tirx.min(tirx.max(whole, -limit), limit - 1), element)


def _avx2(whole: Expr) -> Expr:
    """Each half of a register is packed by itself. LLVM would restore the order after every step, but once will do."""
    registers = cut(whole, _AVX2_LANES)
    shorts = [intrinsic("x86.avx2.packssdw", "int16", *registers[at : at + 2], lanes=16) for at in (0, 2)]
    quads = reinterpreted(intrinsic("x86.avx2.packsswb", "int8", *shorts, lanes=32), "int32", _AVX2_LANES)
    return reinterpreted(picked([quads], (0, 4, 1, 5, 2, 6, 3, 7)), "int8", 32)


def on_arm64(nest: Nest, floats: Expr, element: str) -> Expr:
    """Rounds them first. These instructions take whole registers, so a short vector is filled up."""
    count = lanes_of(floats)
    registers = cut(held(nest, filled(floats, max(count, 2 * _NEON_LANES))), _NEON_LANES)
    whole = [intrinsic("aarch64.neon.fcvtns", "int32", each) for each in registers]
    narrow = [intrinsic("aarch64.neon.sqxtn", "int16", each) for each in whole]
    if element == "int8":
        narrow = [
            intrinsic("aarch64.neon.sqxtn", element, joined(narrow[at : at + 2])) for at in range(0, len(narrow), 2)
        ]
    return picked(narrow, range(count))
