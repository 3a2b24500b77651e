"""A cubin's instructions and loops, from NVIDIA's disassembler, and what issuing them costs."""

import os
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from tunefarm.core.errors import TunefarmError

_STATEMENT = re.compile(
    r"^(?P<label>\.L\w+):|^\s+/\*[0-9a-f]{4,}\*/\s+(?P<pair>\{)?\s*(?:@\S+\s+)?(?P<op>[A-Z][\w.]*)(?P<rest>[^;}\n]*)",
    re.MULTILINE,
)
_ON_FLOAT_CORES = ("FFMA", "FADD", "FMUL", "HFMA2", "HADD2", "HMUL2")
_PRODUCTS = {"FFMA": 1, "HFMA2": 2, "HMMA.884": 8, "HMMA.16816": 64}
_PRODUCTS |= {"IDP.4A": 4, "IMMA.8816": 32, "IMMA.16832": 128}
"""For each thread. One `mma.m8n8k4` is four HMMA.884, and one `wmma` of codes four IMMA.8816."""
_THROUGH_THE_REGISTER_PORTS = ("F", "I", "LEA", "LOP", "MOV", "SEL", "SH", "XMAD", "BFE", "HFMA")


class Counts(NamedTuple):
    """For one pass of one warp."""

    slots: float = 0
    """Instructions, less those that Maxwell and Pascal issue beside another."""
    multiply_adds: float = 0
    floats: float = 0
    conflicts: float = 0
    """Multiply-adds that wait a cycle for a register bank."""
    products: float = 0
    """What the multiply-add instructions compute for each thread."""
    tensor_products: float = 0
    code_products: float = 0
    """Those of int8 codes, by `dp4a` or the tensor cores."""

    def plus(self, other: "Counts", times: float = 1) -> "Counts":
        return Counts(*(mine + times * theirs for mine, theirs in zip(self, other, strict=True)))


@dataclass
class Block:
    """A kernel, or a loop in one. Its own counts leave out those of its loops."""

    own: Counts = field(default_factory=Counts)
    loops: list["Block"] = field(default_factory=list)

    @property
    def static(self) -> Counts:
        total = self.own
        for loop in self.loops:
            total = total.plus(loop.static)
        return total

    def busiest_nest(self) -> list["Block"]:
        """From the outermost loop in, each time the one with the most multiply-adds."""
        if not self.loops:
            return []
        loop = max(self.loops, key=lambda one: (one.static.multiply_adds, one.static.slots))
        return [loop, *loop.busiest_nest()]


def disassemble(cubin: bytes) -> str:
    program = shutil.which(os.environ.get("NVDISASM", "nvdisasm"))
    if program is None:
        raise TunefarmError("This needs CUDA 12's nvdisasm (conda-forge's cuda-nvdisasm) on the PATH, or in NVDISASM.")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.run([program, "--print-code", file.name], check=True, capture_output=True, text=True).stdout


class _Banks:
    """Before Volta, four banks give a register each in a cycle; since, two give two. `.reuse` holds an operand over."""

    def __init__(self, capability: int) -> None:
        self._count, self._ports = (2, 2) if capability >= 70 else (4, 1)
        self._held: dict[int, int] = {}

    def overloaded_by(self, sources: list[str]) -> bool:
        fetched = set()
        for position, source in enumerate(sources):
            if found := re.search(r"(?<![A-Z\[])R(\d+)", source):
                if self._held.pop(position, None) != int(found[1]):
                    fetched.add(int(found[1]))
                if "reuse" in source:
                    self._held[position] = int(found[1])
        return any(reads > self._ports for reads in Counter(number % self._count for number in fetched).values())


def _nested(text: str, capability: int) -> Block:
    """A branch back to a label closes a loop, which takes in all that came since."""
    parts: list[Counts | Block | str] = []
    banks = _Banks(capability)
    for found in _STATEMENT.finditer(text):
        if found["label"]:
            parts.append(found["label"])
            continue
        op, target = found["op"], re.search(r"\.L\w+", found["rest"])
        back = op.startswith("BRA") and target and target[0] in parts
        if back and parts[-1] == target[0]:
            break  # A kernel ends in a branch to itself.
        waits = op.startswith(_THROUGH_THE_REGISTER_PORTS) and banks.overloaded_by(found["rest"].split(",")[1:])
        # From Ampere on, an HFMA2 of zeros stands for a move.
        products = 0 if "-RZ, RZ" in found["rest"] else sum(n for name, n in _PRODUCTS.items() if op.startswith(name))
        fused, on_floats = products > 0, op.startswith(_ON_FLOAT_CORES)
        on_tensor = op.startswith(("HMMA", "IMMA")) * products
        of_codes = op.startswith(("IDP", "IMMA")) * products
        waits = waits and fused and not on_tensor
        parts.append(Counts(not found["pair"], fused, on_floats, waits, products, on_tensor, of_codes))
        if back:
            start = parts.index(target[0])
            parts[start + 1 :] = [_block(parts[start + 1 :])]
    return _block(parts)


def _block(parts: list[Counts | Block | str]) -> Block:
    columns = zip(*(part for part in parts if isinstance(part, Counts)), strict=True)
    return Block(Counts(*map(sum, columns)), [part for part in parts if isinstance(part, Block)])


def read_kernels(listing: str, capability: int) -> dict[str, Block]:
    _, *named = re.split(r"^\s*\.section\s+\.text\.(\w+)", listing, flags=re.MULTILINE)
    return {name: _nested(text, capability) for name, text in zip(named[::2], named[1::2], strict=True)}
