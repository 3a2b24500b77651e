"""The instructions with which a CPU multiplies and adds, and which of them a CPU has. All are exact for integers."""

from dataclasses import dataclass, replace

from tunefarm.core.device import Cpu
from tunefarm.core.precision import FLOAT32
from tunefarm.target.limits import vector_unit

_BYTES = {"float32": 4, "int16": 2, "int8": 1, "uint8": 1}


@dataclass(frozen=True)
class Atom:
    """The multiply-add step of a register tile: each of `lanes` sums gains `depth` products at once."""

    lanes: int
    depth: int
    input: str
    """The type of the left factors, and so of any copy that a kernel makes of them."""
    accumulator: str = "int32"
    """The type of the products and the sums."""
    instruction: str = ""
    """LLVM's intrinsic. Without one, the step is written as plain arithmetic."""
    fused: bool = True
    """The instruction adds as well."""
    spare: int = 1
    """The registers that a step needs beside the sums and the weights."""
    cycles: float = 0.5
    latency: int = 4
    """Until the same sum can take its next step."""
    by_element: bool = False
    """The left factors may lie in any lane of a register, so that one load serves several steps."""
    reads_memory: bool = False
    """It is as fast with its weights in the first-level cache, so a tile of one row needs no registers for them."""

    @property
    def bias(self) -> int:
        """What is added to a code to make it a left factor."""
        return 128 if self.input == "uint8" else 0

    @property
    def weights(self) -> str:
        """The type of the right factors."""
        return self.input.removeprefix("u")

    @property
    def bytes(self) -> int:
        """Of one factor."""
        return _BYTES[self.input]


_MADD = Atom(4, 2, "int16", instruction="llvm.x86.sse2.pmadd.wd", fused=False, spare=3, cycles=0.63, latency=1)
"""It shares three or four pipes with its addition. `pmaddubsw` would take bytes, but it saturates."""
_SDOT = Atom(4, 4, "int8", instruction="llvm.aarch64.neon.sdot", latency=2, by_element=True)
_SMULL = Atom(4, 2, "int8", instruction="llvm.aarch64.neon.saddlp", fused=False, spare=2, cycles=1, latency=1)
"""`smull` makes eight products of 16 bits, and `sadalp` adds them in pairs."""
_SMLAL = Atom(4, 1, "int16", cycles=1, latency=1, by_element=True)


def float_atom(cpu: Cpu) -> Atom:
    """A narrow format is widened as it is loaded, so every product is one of float32 values."""
    unit = vector_unit(cpu)
    return Atom(unit.lanes, 1, FLOAT32.dtype, FLOAT32.accumulator, spare=1 if unit.fused else 2)


def _vnni_lanes(cpu: Cpu) -> int:
    """Zero without VNNI."""
    if "+avx512vnni" in cpu.mattr:
        return 16
    return 8 if "+avxvnni" in cpu.mattr else 0


def wide_atom(cpu: Cpu) -> Atom:
    """The fastest for factors of 16 bits."""
    if not cpu.triple.startswith("x86_64"):
        return _SMLAL
    if lanes := _vnni_lanes(cpu):
        return Atom(lanes, 2, "int16", instruction=f"llvm.x86.avx512.vpdpwssd.{32 * lanes}")
    if "+avx512bw" in cpu.mattr:
        return replace(_MADD, lanes=16, instruction="llvm.x86.avx512.pmaddw.d.512", spare=2)
    if {"+avx2", "+avx512f"}.intersection(cpu.mattr):
        return replace(_MADD, lanes=8, instruction="llvm.x86.avx2.pmadd.wd", spare=2, reads_memory=True)
    return _MADD


def product_atom(cpu: Cpu) -> Atom:
    """The fastest for codes."""
    if cpu.triple.startswith("aarch64"):
        return _SDOT if "+dotprod" in cpu.mattr else _SMULL
    if lanes := _vnni_lanes(cpu):
        return Atom(lanes, 4, "uint8", instruction=f"llvm.x86.avx512.vpdpbusd.{32 * lanes}")
    return wide_atom(cpu)
