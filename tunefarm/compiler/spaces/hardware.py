"""What the spaces need to know of a processor, read from the device's description."""

from dataclasses import dataclass
from functools import cache

from tunefarm.core.device import Cpu, Gpu
from tunefarm.device.gpu_code import capability, registers_per_block

WARP = 32
_REGISTERS_PER_SM = 65536
_REGISTER_GRAIN = 8


@dataclass(frozen=True)
class VectorUnit:
    lanes: int
    registers: int
    fused: bool
    """It has a fused multiply-add; without one each product needs a register of its own."""


@cache
def vector_unit(cpu: Cpu) -> VectorUnit:
    features = set(cpu.mattr)
    if cpu.triple.startswith("aarch64"):
        return VectorUnit(4, 32, True)
    if "+avx512f" in features:
        return VectorUnit(16, 32, True)
    return VectorUnit(8 if features & {"+avx", "+avx2"} else 4, 16, bool(features & {"+fma", "+neon"}))


@dataclass(frozen=True)
class Multiprocessor:
    cores: int
    warps: int
    blocks: int
    shared_bytes: int
    registers_per_block: int
    bytes_per_cycle: float
    """Its rough share of the memory's bandwidth."""

    def resident_blocks(self, threads: int, registers: int, shared_bytes: int) -> int:
        """Zero for a block that cannot launch."""
        warps = -(-threads // WARP)
        needed = warps * WARP * (-(-registers // _REGISTER_GRAIN) * _REGISTER_GRAIN)
        if needed > self.registers_per_block:
            return 0
        return min(
            self.blocks, self.warps // warps, _REGISTERS_PER_SM // needed, self.shared_bytes // max(1, shared_bytes)
        )


@cache
def multiprocessor(gpu: Gpu) -> Multiprocessor:
    """From the CUDA programming guide's table of compute capabilities; the lower figure where a family differs."""
    level, registers = capability(gpu.arch), registers_per_block(gpu.arch)
    if level < 70:
        return Multiprocessor(128, 64, 32, 64 * 1024, registers, 20)
    if level < 75:
        return Multiprocessor(64, 64, 32, 96 * 1024, registers, 10)
    if level == 75:
        return Multiprocessor(64, 32, 16, 64 * 1024, registers, 8)
    return Multiprocessor(128, 48, 16, (164 if level == 87 else 100) * 1024, registers, 10)
