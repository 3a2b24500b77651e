"""The layout of a TVM shared library, and reading one without running it.

The symbol `__tvm_ffi__library_bin` holds a length, the import tree in compressed sparse rows, and then each module
by its type key. A number is a little-endian u64; a string or a list starts with its length.
"""

import io
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from elftools.elf.constants import SH_FLAGS
from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerNeedSection
from elftools.elf.sections import SymbolTableSection

from tunefarm.core.errors import InputError

FUNCTION_PREFIX = "__tvm_ffi_"
MODULES_SYMBOL = "__tvm_ffi__library_bin"
HOST_CODE = "_lib"
"""The type key that stands for the library's own machine code. It has no body."""
VM_EXECUTABLE = "relax.VMExecutable"
CUDA = "cuda"


@dataclass(frozen=True)
class Module:
    type_key: str
    body: bytes = field(default=b"", repr=False)
    imports: tuple[int, ...] = ()


@dataclass(frozen=True)
class CudaModule:
    format: str
    kernels: tuple[str, ...]
    functions: bytes = field(repr=False)
    code: bytes = field(repr=False)


@dataclass(frozen=True)
class Library:
    machine: str
    """As `uname -m` names it."""
    glibc: str | None
    """The oldest release that has every symbol that the library takes from it."""
    needed: tuple[str, ...]
    functions: tuple[str, ...]
    code_bytes: int
    """Of machine code for the CPU."""
    modules: tuple[Module, ...]
    """The root comes first."""
    cuda: tuple[CudaModule, ...]


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.position = 0

    def take(self, size: int) -> bytes:
        if size > len(self.data) - self.position:
            raise ValueError("a length points past the end of its module")
        self.position += size
        return self.data[self.position - size : self.position]

    def number(self) -> int:
        return int.from_bytes(self.take(8), "little")

    def sized(self, item_bytes: int = 1) -> bytes:
        return self.take(self.number() * item_bytes)

    def numbers(self) -> list[int]:
        return [number for (number,) in struct.iter_unpack("<Q", self.sized(8))]


def _sized(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data


def _numbers(values: Iterable[int]) -> bytes:
    listed = list(values)
    return struct.pack(f"<{len(listed) + 1}Q", len(listed), *listed)


def pack_modules(modules: Sequence[Module]) -> bytes:
    parts = [
        _numbers(accumulate((len(module.imports) for module in modules), initial=0)),
        _numbers(index for module in modules for index in module.imports),
    ]
    for module in modules:
        parts.append(_sized(module.type_key.encode()))
        if module.type_key != HOST_CODE:
            parts.append(_sized(module.body))
    return _sized(b"".join(parts))


def unpack_modules(data: bytes) -> tuple[Module, ...]:
    """Raises ValueError for damaged data."""
    reader = _Reader(_Reader(data).sized())
    starts, children = reader.numbers(), reader.numbers()
    ordered = len(starts) > 1 and starts == sorted(starts) and starts[-1] == len(children)
    if not ordered or any(child >= len(starts) - 1 for child in children):
        raise ValueError("its import tree is not a tree of its modules")
    modules = []
    for start, end in pairwise(starts):
        type_key = reader.sized().decode()
        modules.append(Module(type_key, b"" if type_key == HOST_CODE else reader.sized(), tuple(children[start:end])))
    return tuple(modules)


def pack_cuda(code_format: str, functions: bytes, code: bytes) -> bytes:
    return _sized(code_format.encode()) + functions + _sized(code)


def unpack_cuda(body: bytes) -> CudaModule:
    """Raises ValueError for damaged data."""
    reader = _Reader(body)
    code_format = reader.sized().decode()
    start = reader.position
    kernels = []
    for _ in range(reader.number()):
        kernels.append(reader.sized().decode())
        reader.sized()  # the name again
        reader.sized(4)  # argument types
        for _ in range(reader.number()):
            reader.sized()  # a launch tag
        reader.sized(4)  # a flag for each argument
    return CudaModule(code_format, tuple(kernels), body[start : reader.position], reader.sized())


def read_library(data: bytes, name: str) -> Library:
    """`name` is for the message of the InputError that anything but a whole TVM library gets."""
    if not data.startswith(b"\x7fELF"):
        raise InputError(f"{name} is not a shared library: it has no ELF header.")
    try:
        library = _parse(data)
    except Exception as error:
        # pyelftools lets many kinds of exception out of a damaged file.
        raise InputError(f"{name} is damaged or cut short ({error}). Copy or export it again.") from error
    if not library.functions and len(library.modules) == 1 and library.modules[0].type_key == HOST_CODE:
        raise InputError(f"{name} is not a library of a current TVM: it exports no {FUNCTION_PREFIX} function.")
    return library


def _parse(data: bytes) -> Library:
    elf = ELFFile(io.BytesIO(data))
    if elf["e_shoff"] + elf.num_sections() * elf["e_shentsize"] > len(data):
        raise ValueError(f"its section table lies beyond its {len(data):,} bytes")
    functions: list[str] = []
    needed: list[str] = []
    releases: list[tuple[int, ...]] = []
    modules: tuple[Module, ...] = (Module(HOST_CODE),)
    for section in elf.iter_sections():
        if section["sh_type"] != "SHT_NOBITS" and section["sh_offset"] + section["sh_size"] > len(data):
            raise ValueError(f"a section lies beyond its {len(data):,} bytes")
        if isinstance(section, DynamicSection):
            needed += [vars(tag)["needed"] for tag in section.iter_tags("DT_NEEDED")]
        elif isinstance(section, GNUVerNeedSection):
            releases += _glibc_releases(section)
        elif isinstance(section, SymbolTableSection) and section["sh_type"] == "SHT_DYNSYM":
            for symbol in section.iter_symbols():
                if symbol["st_shndx"] == "SHN_UNDEF":
                    continue
                if symbol.name == MODULES_SYMBOL:
                    modules = unpack_modules(data[next(elf.address_offsets(symbol["st_value"])) :])
                elif symbol.name.startswith(FUNCTION_PREFIX) and symbol["st_info"]["type"] == "STT_FUNC":
                    functions.append(symbol.name.removeprefix(FUNCTION_PREFIX))
    # TVM adds `main` as a second name for a library's first function.
    functions = [name for name in functions if name != "main"] or functions
    machine = str(elf["e_machine"]).removeprefix("EM_").lower()
    return Library(
        machine=machine,
        glibc=".".join(map(str, max(releases))) if releases else None,
        needed=tuple(needed),
        functions=tuple(sorted(functions)),
        code_bytes=sum(part["sh_size"] for part in elf.iter_sections() if part["sh_flags"] & SH_FLAGS.SHF_EXECINSTR),
        modules=modules,
        cuda=tuple(unpack_cuda(module.body) for module in modules if module.type_key == CUDA),
    )


def _glibc_releases(section: GNUVerNeedSection) -> list[tuple[int, ...]]:
    room = section["sh_size"] // 16
    releases = []
    for _, versions in section.iter_versions():
        for version in versions:
            # The entries are chained by offsets, which in a damaged file can go round in a circle.
            if (room := room - 1) < 0:
                raise ValueError("its list of symbol versions has no end")
            if version.name.startswith("GLIBC_2"):
                releases.append(tuple(map(int, version.name.removeprefix("GLIBC_").split("."))))
    return releases
