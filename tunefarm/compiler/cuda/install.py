"""Getting NVIDIA's compilers into the cache folder, through the package managers that the user already has."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

from tunefarm.compiler.cuda.toolchains import Tool, find_tools, installed_folder, tools_under
from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.target.gpu_code import dotted

_WHEEL_SUFFIX = {11: "-cu11", 12: "-cu12", 13: ""}
_NANO_CAPABILITY = 53


def install(version: str, say: Callable[[str], None]) -> list[Tool]:
    """For boards with that CUDA: `10.2`, `12.6`, or a major release alone for its newest. Leaves nothing on failure."""
    stated = re.fullmatch(r"(1[0-3])(?:\.(\d))?", version)
    if not stated or (stated[1] == "10" and int(stated[2] or 2) > 2):
        raise InputError(f"There is no toolchain for CUDA {version}. Name a release from 10.0 to 13, such as 10.2.")
    major = int(stated[1])
    try:
        installed_folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=installed_folder(), prefix="partial-") as scratch:
            root = Path(scratch, "root")
            if major == 10:
                full = f"10.{stated[2] or 2}"
                _nvrtc_10(full, root, say)
                _screen_for_10(root, installed_folder() / f"cuda-{full}", say)
            else:
                # NVIDIA has no wheels for the CUDA 11 of JetPack 5; a later 11 makes cubins that it loads.
                limit = f"<{major}.{int(stated[2]) + 1}" if stated[2] and major > 11 else f"<{major + 1}"
                wheels = [f"nvidia-cuda-{part}{_WHEEL_SUFFIX[major]}>={major},{limit}" for part in ("nvrtc", "nvcc")]
                _wheels(wheels, root, say)
            nvrtc = next((tool for tool in tools_under(root) if tool.kind == "nvrtc"), None)
            if nvrtc is None:
                raise TunefarmError(f"The packages for CUDA {version} hold no NVRTC for this machine.")
            final = installed_folder() / f"cuda-{dotted(nvrtc.version)}"
            if final.exists():
                final.rename(Path(scratch, "replaced"))
            root.rename(final)
    except OSError as error:
        raise TunefarmError(f"The toolchain cannot be put in {installed_folder()}: {error.strerror}.") from error
    return tools_under(final)


def _nvrtc_10(version: str, root: Path, say: Callable[[str], None]) -> None:
    manager = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if manager is None:
        raise TunefarmError(
            f"CUDA {version} has no wheels; it comes from conda-forge, and there is no micromamba, mamba or conda on "
            f"the PATH. Install one of them, or install NVIDIA's CUDA {version} toolkit and name its folder in "
            "TUNEFARM_CUDA_PATH. Until then the board compiles each candidate itself, which is slower."
        )
    say(f"Installing cudatoolkit {version} from conda-forge with {Path(manager).name}, to keep only its NVRTC.")
    prefix = root.with_name("conda")
    channel = ["--override-channels", "--channel", "conda-forge"]
    options = ["--yes", "--quiet", "--no-deps", "--prefix", str(prefix)]
    _run([manager, "create", *options, *channel, f"cudatoolkit={version}"], root.parent)
    (root / "lib").mkdir(parents=True)
    for library in prefix.glob("lib/libnvrtc*"):
        shutil.copy(library, root / "lib", follow_symlinks=False)


def _screen_for_10(root: Path, replaced: Path, say: Callable[[str], None]) -> None:
    """That package has no ptxas, and CUDA 12's is the last that knows the Nano."""
    staying = [tool for tool in find_tools() if not tool.path.is_relative_to(replaced)]
    if any(tool.kind == "ptxas" and tool.knows(_NANO_CAPABILITY) for tool in staying):
        return
    try:
        _wheels(["nvidia-cuda-nvcc-cu12"], root, say)
    except TunefarmError as error:
        say(f"Going on without ptxas, so candidates that spill will reach the board. {error}")


def _wheels(requirements: Sequence[str], root: Path, say: Callable[[str], None]) -> None:
    if find_spec("pip"):
        installer = [sys.executable, "-m", "pip", "install"]
    elif uv := shutil.which("uv"):
        installer = [uv, "pip", "install", "--python", sys.executable]
    elif pip := shutil.which("pip3") or shutil.which("pip"):
        installer = [pip, "install"]
    else:
        raise TunefarmError(f"Neither pip nor uv is installed. Run `{sys.executable} -m ensurepip`, and try again.")
    say(f"Installing {' and '.join(requirements)}.")
    options = ["--quiet", "--no-deps", "--only-binary", ":all:", "--target", str(root)]
    _run([*installer, *options, *requirements], root.parent)


def _run(command: Sequence[str], scratch: Path) -> None:
    try:
        # Relative settings, such as PIP_FIND_LINKS=wheels, mean the caller's folder.
        os.listdir(folder := Path.cwd())
    except OSError:
        # Under `sudo -u`, this account may not be able to reach that folder, which stops micromamba.
        folder = scratch
    done = subprocess.run(
        command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        said = (done.stderr or done.stdout).strip()[-1000:]
        raise TunefarmError(f"The installer failed; check its network settings and free disk space. It said: {said}")
