"""The stand-in driver, called as NVIDIA's headers declare it, under the address and undefined-behaviour sanitizers."""

import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

from tests.compiler.cuda.cases import jetson, kernel_source
from tests.conftest import ROOT, require
from tunefarm import sim
from tunefarm.compiler.cuda.routes import assemble, make_ptx
from tunefarm.compiler.cuda.toolchains import tools_under
from tunefarm.target.cross_compiler import link_shared
from tunefarm.target.gpu_code import read_image, with_source

COUNTING = np.arange(1024, dtype=np.float32)
ADD = kernel_source("a[blockIdx.x * blockDim.x + threadIdx.x] += n;", threads=256)


@pytest.fixture(scope="module")
def client(wheels, tmp_path_factory):
    program = tmp_path_factory.mktemp("client") / "client"
    headers = [f"-I{wheels}/nvidia/{wheel}/include" for wheel in ("cuda_runtime", "cuda_nvrtc")]
    strict = [
        "-Wall",
        "-Wextra",
        "-Werror",
        "-DNVIDIA_HEADERS",
        "-fsanitize=address,undefined",
        "-fno-sanitize-recover",
    ]
    sources = {*sim.DRIVER_SOURCES, *sim.NVRTC_SOURCES, Path(__file__).with_name("driver_client.c")}
    subprocess.run([require(shutil.which("gcc"), "gcc"), *strict, *headers, *sources, "-o", program], check=True)
    return program


@pytest.fixture
def run(client, tmp_path):
    def run(code, *launch, suffix="cu", device=None):
        (file := tmp_path / f"kernel.{suffix}").write_bytes(code if isinstance(code, bytes) else code.encode())
        env = {**os.environ, **sim.environment(device or jetson(), tmp_path)}
        done = subprocess.run([client, file, *map(str, launch or (4, 256, 7))], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout if done.stdout.startswith(("cu", "nvrtc")) else np.array(done.stdout.split(), np.float32)

    return run


def ptx(version="6.5", target="sm_52", entry="k", source=ADD):
    text = f".version {version}\n.target {target}\n.visible .entry {entry}() {{ ret; }}".encode()
    return with_source(text, source) if source else text


def test_every_thread_of_every_block_runs_once(run):
    np.testing.assert_array_equal(run(ADD), COUNTING + 7)
    np.testing.assert_array_equal(run(ptx(), suffix="ptx"), COUNTING + 7)


@pytest.mark.parametrize("declared", ["__shared__ float s[100];", "extern __shared__ __align__(16) float s[];"])
def test_a_barrier_waits_for_the_whole_block(run, declared):
    body = "float* mine = a + blockIdx.x * 100; s[threadIdx.x] = mine[threadIdx.x]; __syncthreads();"
    got = run(kernel_source(f"{declared} {body} mine[threadIdx.x] = s[99 - threadIdx.x];", 100), 10, 100, 0, 400)
    np.testing.assert_array_equal(got[:1000].reshape(10, 100), COUNTING[:1000].reshape(10, 100)[:, ::-1])


def test_shuffles_stay_within_their_group_while_other_warps_wait(run):
    body = """
        float v = a[threadIdx.x];
        if (threadIdx.x >= 32) v = __shfl_down_sync(__activemask(), v, n, 8);
        __syncthreads();
        a[threadIdx.x] = v;
        a[64 + threadIdx.x] = __shfl_sync(__activemask(), v, 1, 16);"""
    down = np.array([index + 3 * (index >= 32 and index % 8 < 5) for index in range(64)])
    np.testing.assert_array_equal(run(kernel_source(body, 64), 1, 64, 3)[:128], [*down, *down[1::16].repeat(16)])


def test_faults_have_their_names_and_lose_the_context(run):
    source = kernel_source("__syncthreads(); *(float4*)(a + n) = make_float4(1, 1, 1, 1);")
    assert run(source, 1, 32, 1020)[1019:].tolist() == [1019, 1, 1, 1, 1]
    assert run(source, 1, 32, 1024).startswith("cuCtxSynchronize CUDA_ERROR_ILLEGAL_ADDRESS")
    assert run(source, 1, 32, 2).startswith("cuCtxSynchronize CUDA_ERROR_MISALIGNED_ADDRESS")


def test_a_capture_runs_nothing_and_keeps_its_own_arguments(run, monkeypatch):
    monkeypatch.setenv("CAPTURE", "")
    np.testing.assert_array_equal(run(ptx(), suffix="ptx", device=jetson(cuda="11.4")), COUNTING + 2 * 7)
    assert run(ptx(), suffix="ptx").startswith("cuGraphInstantiateWithFlags CUDA_ERROR_NOT_SUPPORTED")


@pytest.mark.parametrize("meanwhile", ["cuMemAlloc", "cuMemcpyHtoD", "cuStreamSynchronize"])
def test_a_call_that_cannot_be_recorded_spoils_a_capture(run, monkeypatch, meanwhile):
    monkeypatch.setenv("CAPTURE", meanwhile)
    assert run(ptx(), suffix="ptx").startswith("cuStreamEndCapture CUDA_ERROR_STREAM_CAPTURE_INVALIDATED")


@pytest.mark.parametrize("launch", [(1, 257, 0), (0, 32, 0), (1, 32, 0, 48 * 1024 + 1)])
def test_a_launch_beyond_the_limits_is_refused(run, launch):
    assert run(ADD, *launch).startswith("cuLaunchKernel CUDA_ERROR_INVALID_VALUE")


@pytest.mark.parametrize(
    ("code", "cuda", "said"),
    [
        (ptx(version="7.0"), "10.2", "CUDA_ERROR_INVALID_PTX the code is PTX 7.0, and CUDA 10.2 reads up to 6.5"),
        (ptx(version="7.5"), "11.4", "CUDA_ERROR_UNSUPPORTED_PTX_VERSION"),
        (ptx(target="sm_61"), "10.2", "CUDA_ERROR_INVALID_PTX the PTX is for sm_61"),
        (ptx(entry="other"), "10.2", "CUDA_ERROR_INVALID_PTX the entries other"),
        (ptx(entry="j", source=kernel_source("", name="j")), "10.2", "cuModuleGetFunction CUDA_ERROR_NOT_FOUND"),
        (ptx(source=kernel_source("__shared__ float s[12289];")), "10.2", "too much shared memory: 49156"),
        (ptx(source=None), "10.2", "CUDA_ERROR_NOT_SUPPORTED"),
        (b"hello", "10.2", "CUDA_ERROR_INVALID_PTX"),
    ],
    ids=["version", "version-11", "target", "entries", "name", "shared", "foreign", "text"],
)
def test_ptx_is_checked_as_the_board_would(run, code, cuda, said):
    assert said in run(code, suffix="ptx", device=jetson(cuda=cuda))


@pytest.mark.parametrize(
    ("body", "said"), [("\n#include <cstdint>", "<cstdint>"), ("a[0] = 0x1p+0f;", "0x1p+0"), ("b = 1;", "'b'")]
)
def test_source_that_the_board_could_not_compile_fails_with_a_log(run, body, said):
    log = run(kernel_source(body))
    assert log.startswith("nvrtcCompileProgram 6") and said in log


def test_real_cubins_are_checked_for_release_arch_and_registers(run, wheels):
    tools = {tool.kind: tool for tool in tools_under(wheels)}
    body = "".join(f"float v{i} = ((volatile float*)a)[{i}];" for i in range(48))
    body += "".join(f"((volatile float*)a)[{i}] = v{47 - i};" for i in range(48))
    source = kernel_source(body).replace("__launch_bounds__(32) ", "")
    cubin = with_source(assemble(tools["ptxas"], make_ptx(tools["nvrtc"], source, "sm_53"), "sm_53")[0], source)
    assert 48 < read_image(cubin).entries["k"] <= 64

    newer = jetson(cuda="12.2")
    assert run(cubin, 1, 1, 0, suffix="cubin", device=newer)[:48].tolist() == list(range(47, -1, -1))
    assert "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES" in run(cubin, 1, 1024, 0, suffix="cubin", device=newer)
    assert "CUDA_ERROR_INVALID_IMAGE" in run(cubin, suffix="cubin")
    other = replace(newer, gpu=replace(newer.gpu, arch="sm_87"))
    assert "CUDA_ERROR_NO_BINARY_FOR_GPU" in run(cubin, suffix="cubin", device=other)


def test_the_stand_ins_export_what_the_runtime_looks_up_and_nothing_else(tmp_path):
    sim.environment(jetson(), tmp_path)
    looked_up = re.findall(r"X\((\w+),", (ROOT / "tunefarm/device/runtime/cuda_calls.h").read_text())
    looked_up = {*looked_up, "cuGetExportTable"} - {"nvrtcGetCUBINSize", "nvrtcGetCUBIN"}
    # For applications.
    looked_up |= {"cuCtxCreate_v2", "cuCtxDestroy_v2", "cuCtxGetCurrent", "cuCtxSetCurrent", "cuCtxSynchronize"}
    for name, prefix in (("libcuda.so.1", "cu"), ("libnvrtc.so.10.2", "nvrtc")):
        with next(tmp_path.glob(f"lib-*/{name}")).open("rb") as file:
            symbols = ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
            exported = {symbol.name for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF"}
        assert exported == {symbol for symbol in looked_up if symbol.startswith(prefix)}


def test_the_driver_compiles_cleanly_for_an_arm_host():
    library = link_shared(jetson().cpu, sim.DRIVER_SOURCES, ["-O2", "-Wall", "-Wextra", "-Werror"])
    assert b"cuLaunchKernel" in library


@pytest.mark.parametrize("writer", [0, 32])
def test_a_missing_barrier_shows_whichever_warp_writes(run, writer):
    def result(barrier):
        body = f"""
            __shared__ float s[1];
            if (threadIdx.x == {writer}) s[0] = blockIdx.x + 1;
            {barrier}
            a[blockIdx.x * 64 + threadIdx.x] = s[0];
            __syncthreads();"""
        return run(kernel_source(body, 64), 2, 64, 0)[:128].tolist()

    assert result("__syncthreads();") == [1] * 64 + [2] * 64 != result("")
