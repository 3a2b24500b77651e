"""The library reader, on whole libraries and on damaged ones."""

import io
import struct
import tracemalloc
from contextlib import suppress

import pytest
from elftools.elf.elffile import ELFFile
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.compiler.cuda.cases import ARM, jetson, kernel_source, softmax
from tunefarm.compiler.binary.codegen import compile_kernel
from tunefarm.compiler.binary.library import Module, pack_modules, read_library, unpack_cuda, unpack_modules
from tunefarm.compiler.binary.link import link_library
from tunefarm.compiler.cuda.routes import compile_source
from tunefarm.core.device import Device
from tunefarm.core.errors import InputError
from tunefarm.target.gpu_code import read_image

HOSTILE = st.sampled_from([0, 1, 2, 16, 255, 2**16 - 1, 2**31, 2**32 - 1, 2**32 - 16, 2**40, 2**63, 2**64 - 1])
EDITS = st.lists(st.tuples(st.integers(0, 2**20), st.sampled_from([1, 2, 4, 8]), HOSTILE), min_size=1, max_size=4)


@pytest.fixture(scope="module")
def whole():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNEFARM_CUDA_PATH", "")
        on_gpu = compile_kernel(softmax(on_gpu=True), "gpu", jetson())
    on_cpu = compile_kernel(softmax(on_gpu=False), "cpu", Device("arm", ARM))
    return link_library([on_gpu, on_cpu], ARM, b"program")


def edited(data, edits, places):
    result = bytearray(data)
    for pick, width, value in edits:
        at = places[pick % len(places)] // width * width
        result[at : at + width] = (value % 256**width).to_bytes(width, "little")
    return bytes(result)


def read_within_bounds(read, data, refusal):
    tracemalloc.start()
    try:
        with suppress(refusal):
            read(data)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_a_library_states_what_it_holds_and_needs(whole):
    library = read_library(whole, "lib.so")
    assert (library.machine, library.glibc, library.needed) == ("aarch64", "2.27", ("libm.so.6",))
    assert library.functions == ("cpu", "gpu")
    tree = [(module.type_key, module.imports) for module in library.modules]
    assert tree == [("relax.VMExecutable", (1,)), ("_lib", (2,)), ("cuda", ())]
    assert sorted(library.cuda[0].kernels) == ["gpu_kernel", "gpu_kernel_1", "gpu_kernel_2"]


@given(st.floats(0, 1, exclude_max=True))
def test_a_library_cut_anywhere_is_refused_by_name(whole, share):
    with pytest.raises(InputError, match=r"^lib\.so is (damaged or cut short|not a shared library)"):
        read_library(whole[: int(len(whole) * share)], "lib.so")


@pytest.mark.timeout(120)
@settings(max_examples=200)
@given(EDITS)
def test_damaged_tables_cause_no_crash_hang_or_runaway_memory(whole, edits):
    elf = ELFFile(io.BytesIO(whole))
    places = [*range(64), *range(elf["e_shoff"], len(whole))]
    for section in map(elf.get_section_by_name, (".dynsym", ".dynamic", ".gnu.version_r", ".gnu.hash")):
        places += range(section["sh_offset"], section["sh_offset"] + section["sh_size"])
    read_within_bounds(lambda data: read_library(data, "lib.so"), edited(whole, edits, places), InputError)


@given(EDITS)
def test_damaged_modules_cause_no_crash_hang_or_runaway_memory(whole, edits):
    def read(data):
        return [unpack_cuda(module.body) for module in unpack_modules(data) if module.type_key == "cuda"]

    read_within_bounds(read, edited(pack_modules(read_library(whole, "lib.so").modules), edits, range(700)), ValueError)


@pytest.fixture(scope="module")
def cubin(wheels):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNEFARM_CUDA_PATH", str(wheels))
        return compile_source(kernel_source("a[0] = n;"), jetson("cubin", "sm_87", "12.2").gpu).code


@pytest.mark.timeout(120)
@given(EDITS)
def test_damaged_cubins_cause_no_crash_hang_or_runaway_memory(cubin, edits):
    read_within_bounds(read_image, edited(cubin, edits, range(len(cubin))), ValueError)


@pytest.mark.timeout(20)
@pytest.mark.parametrize("section", [".dynsym", ".dynamic", ".gnu.version_r"])
def test_a_section_that_claims_to_be_endless_is_soon_given_up(whole, section):
    elf, data = ELFFile(io.BytesIO(whole)), bytearray(whole)
    header = elf["e_shoff"] + elf.get_section_index(section) * elf["e_shentsize"]
    struct.pack_into("<Q", data, header + 32, 24 << 40)
    struct.pack_into("<I", data, header + 44, 2**32 - 1)
    with pytest.raises(InputError, match="damaged"):
        read_library(bytes(data), "lib.so")


@given(st.lists(st.tuples(st.text("abcé.", max_size=8), st.binary(max_size=40)), max_size=6))
def test_modules_come_back_as_they_were_packed(contents):
    modules = (*(Module(key, body, (index + 1,)) for index, (key, body) in enumerate(contents)), Module("_lib"))
    assert unpack_modules(pack_modules(modules) + b"what follows") == modules
