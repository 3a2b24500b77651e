"""The real NVRTC on a host that has a driver. The driver is a STAND-IN, which ends any process that starts it."""

import subprocess
import sys

from tunefarm.compiler.cuda.routes import make_ptx
from tunefarm.compiler.cuda.toolchains import tools_under


def test_compiling_does_not_start_the_hosts_driver(wheels, tmp_path, monkeypatch):
    (tmp_path / "driver.c").write_text("int cuInit(unsigned flags) { __builtin_trap(); }")
    compiler = [sys.executable, "-m", "ziglang", "cc", "-O2", "-shared", "-nostdlib"]
    subprocess.run([*compiler, "driver.c", "-o", "libcuda.so.1"], cwd=tmp_path, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    (nvrtc,) = (tool for tool in tools_under(wheels) if tool.kind == "nvrtc")
    assert b".entry k" in make_ptx(nvrtc, 'extern "C" __global__ void k() {}', "sm_87")
