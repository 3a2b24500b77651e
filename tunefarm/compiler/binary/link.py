"""Compiled kernels to one TVM shared library, with neither TVM nor a compiler: only the linker runs."""

import struct
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tunefarm.compiler.binary.library import (
    CUDA,
    HOST_CODE,
    MODULES_SYMBOL,
    VM_EXECUTABLE,
    Module,
    pack_cuda,
    pack_modules,
)
from tunefarm.core.device import Cpu
from tunefarm.core.tuning import KernelCode
from tunefarm.target.cross_compiler import link_shared

_PROGBITS, _SYMTAB, _STRTAB = 1, 2, 3
_ALLOCATED = 2
_GLOBAL_OBJECT = 0x11


def link_library(kernels: Sequence[KernelCode], cpu: Cpu, vm_executable: bytes | None = None) -> bytes:
    """With `vm_executable`, from `serialise_vm`, stock TVM loads the library as a Relax model."""
    objects = [kernel.host_object for kernel in kernels]
    modules = _import_tree(kernels, vm_executable)
    if len(modules) > 1:
        objects.append(_data_object(MODULES_SYMBOL, pack_modules(modules), cpu, objects))
    with tempfile.TemporaryDirectory(prefix="tunefarm-") as folder:
        files = [Path(folder, f"{index}.o") for index in range(len(objects))]
        for file, content in zip(files, objects, strict=True):
            file.write_bytes(content)
        return link_shared(cpu, files, ["-lm"])


def _import_tree(kernels: Sequence[KernelCode], vm_executable: bytes | None) -> list[Module]:
    root = [Module(VM_EXECUTABLE, vm_executable, (1,))] if vm_executable else []
    codes = [kernel.device for kernel in kernels if kernel.device]
    first = len(root) + 1
    host = Module(HOST_CODE, imports=tuple(range(first, first + len(codes))))
    return [*root, host, *(Module(CUDA, pack_cuda(code.format, code.functions, code.code)) for code in codes)]


def _data_object(symbol: str, data: bytes, cpu: Cpu, neighbours: Sequence[bytes]) -> bytes:
    """A relocatable ELF object that defines one constant, for the same machine and ABI as its neighbours."""
    if not neighbours:
        # A model that only reshapes has no kernel to take the machine from; any ELF file for the CPU will do.
        neighbours = [link_shared(cpu, [], ["-x", "c", "/dev/null"])]
    wide = neighbours[0][4] == 2
    header = struct.Struct("<16sHHIQQQIHHHHHH" if wide else "<16sHHIIIIIHHHHHH")
    entry = struct.Struct("<IIQQQQIIQQ" if wide else "<10I")
    ident, _, machine, version, _, _, _, flags, *_ = header.unpack_from(neighbours[0])
    names = f"\0{symbol}\0.rodata\0.symtab\0.strtab\0.note.GNU-stack\0".encode()
    if wide:
        defined = struct.pack("<IBBHQQ", 1, _GLOBAL_OBJECT, 0, 1, 0, len(data))
    else:
        defined = struct.pack("<IIIBBH", 1, 0, len(data), _GLOBAL_OBJECT, 0, 1)
    sections = [
        # Name, type, flags, content, linked section, first global symbol, size of an entry.
        (b".rodata", _PROGBITS, _ALLOCATED, data, 0, 0, 0),
        (b".symtab", _SYMTAB, 0, bytes(len(defined)) + defined, 3, 1, len(defined)),
        (b".strtab", _STRTAB, 0, names, 0, 0, 0),
        # Without this, GNU ld asks for an executable stack, which newer glibc refuses to load.
        (b".note.GNU-stack", _PROGBITS, 0, b"", 0, 0, 0),
    ]
    image, table = bytearray(64), bytearray(entry.size)
    for name, kind, attributes, content, link, info, size in sections:
        table += entry.pack(names.index(name), kind, attributes, 0, len(image), len(content), link, info, 8, size)
        image += content + bytes(-len(content) % 8)
    layout = (len(image), flags, header.size, 0, 0, entry.size, len(sections) + 1, 3)
    header.pack_into(image, 0, ident, 1, machine, version, 0, 0, *layout)
    return bytes(image + table)
