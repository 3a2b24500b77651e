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
_PACKS = {8: ("+avx2", "x86.avx2.packss{}"), 16: ("+avx512bw", "x86.avx512.packss{}.512")}
"""By a register's lanes, the feature that has the instructions, and their name."""
_NEON_LANES = 4


def on_x86(nest: Nest, cpu: Cpu, whole: Expr, element: str) -> Expr:
    """From int32."""
    lanes = vector_unit(cpu).lanes
    full = lanes * PACKED_REGISTERS
    has_packs = element == "int8" and lanes in _PACKS and _PACKS[lanes][0] in cpu.mattr
    parts = cut(held(nest, whole), full)
    return joined(
        [_bytes(part) if has_packs and lanes_of(part) == full else _saturated(part, element) for part in parts]
    )


def _saturated(whole: Expr, element: str) -> Expr:
    """In the form for which LLVM chooses the packing instructions."""
    limit = _LIMITS[element]
    return converted(tirx.min(tirx.max(whole, -limit), limit - 1), element)


def _bytes(whole: Expr) -> Expr:
    """Each 16 bytes of a register are packed apart. LLVM would restore the order after every step, but once will do."""
    lanes = lanes_of(whole) // PACKED_REGISTERS
    name, registers = _PACKS[lanes][1], cut(whole, lanes)
    shorts = [intrinsic(name.format("dw"), "int16", *registers[at : at + 2], lanes=2 * lanes) for at in (0, 2)]
    quads = reinterpreted(intrinsic(name.format("wb"), "int8", *shorts, lanes=4 * lanes), "int32", lanes)
    order = [quad for register in range(PACKED_REGISTERS) for quad in range(register, lanes, PACKED_REGISTERS)]
    return reinterpreted(picked([quads], order), "int8", 4 * lanes)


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
