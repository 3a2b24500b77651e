"""Boards by name, for `--board`: every Jetson, and the user's own from the farm config."""

import re
import shlex

from tunefarm.boards.catalog.description import EITHER
from tunefarm.boards.catalog.jetsons import CACHE_KIB, JETPACKS, JETSONS, LEAST_MEMORY_GIB, Jetson
from tunefarm.core.config import ProfileConfig, farm_config
from tunefarm.core.device import Cpu, Device, Gpu, tvm_version
from tunefarm.core.errors import InputError
from tunefarm.target.cross_compiler import OLDEST_GLIBC


def profile_names() -> list[str]:
    return list(dict.fromkeys([*(jetson.name for jetson in JETSONS), *farm_config().boards]))


def profile(name: str) -> Device:
    """A Jetson's name may end in the JetPack that it runs, as `jetson-xavier-nx@4`. The user's own come first."""
    own = farm_config().boards
    if name in own:
        return _own_profile(name, own[name])
    board, _, release = name.partition("@")
    jetson = next((jetson for jetson in JETSONS if jetson.name == board), None)
    if jetson is None:
        raise InputError(
            f"There is no board profile {name!r}. The profiles are {', '.join(profile_names())}; "
            "add your own as a [boards.NAME] table in tunefarm.toml."
        )
    if release and release not in map(str, jetson.jetpacks):
        choices = " or ".join(f"{board}@{major}" for major in sorted(jetson.jetpacks))
        raise InputError(f"A {jetson.model} does not run JetPack {release}. Use {choices}.")
    return jetson_profile(jetson, int(release or jetson.jetpacks[0]))


def disagreements(name: str, found: Device) -> list[str]:
    """How a board differs from the profile that was stated for it.

    Cores, SMs and CUDA are left out: they vary with the module, its power mode and its JetPack, and are the board's to
    say. The user's own profile has no model to compare.
    """
    stated = profile(name)
    pairs = {
        "architecture": (found.cpu.triple.split("-")[0], stated.cpu.triple.split("-")[0]),
        "arch": (found.traits()["arch"], stated.traits()["arch"]),
    }
    if found.simulated:
        del pairs["architecture"]
    if name not in farm_config().boards and stated.model not in found.model.split(EITHER):
        pairs["model"] = (found.model, stated.model)
    return [f"{trait} is {actual}, not {wanted}" for trait, (actual, wanted) in pairs.items() if actual != wanted]


def jetson_profile(jetson: Jetson, major: int) -> Device:
    jetpack = JETPACKS[major]
    l1_kib, l2_kib = CACHE_KIB[jetson.mcpu]
    # Whether a Thor's kernel enables SVE cannot be known beforehand, and code without it runs either way.
    mattr = ("+neon", "-sve") if jetson.mcpu.startswith("neoverse") else ("+neon",)
    cpu = Cpu("aarch64-linux-gnu", jetson.mcpu, jetson.cores, jetpack.glibc, mattr, l1_kib << 10, l2_kib << 10)
    gpu = Gpu(jetson.arch, jetson.sms, jetpack.cuda_version)
    memory_bytes = LEAST_MEMORY_GIB[jetson.model] << 30
    return Device(jetson.model, cpu, gpu, jetpack.version, tvm_version=tvm_version(), memory_bytes=memory_bytes)


def _own_profile(name: str, config: ProfileConfig) -> Device:
    def refuse(problem: str) -> InputError:
        return InputError(f"[boards.{name}] in the farm config: {problem}.")

    if not re.fullmatch(r"\w+(-\w+)*-linux(-\w+)?", config.triple):
        raise refuse(f"{config.triple!r} is not a Linux triple, such as aarch64-linux-gnu")
    if not all(re.fullmatch(r"[+-][\w.-]+", feature) for feature in config.mattr):
        raise refuse('each entry of mattr is one feature with its sign, as in ["+neon", "-sve"]')
    if config.arch and not re.fullmatch(r"sm_\d{2,3}", config.arch):
        raise refuse(f"{config.arch!r} is not a CUDA arch, such as sm_87")
    if (config.arch or config.cuda_version) and not (
        config.arch and re.fullmatch(r"\d+\.\d+", config.cuda_version or "")
    ):
        raise refuse('a GPU needs both arch and cuda_version, as in arch = "sm_87" and cuda_version = "12.2"')
    try:
        compiler = tuple(shlex.split(config.cross_compiler or ""))
    except ValueError as error:
        raise refuse(f"cross_compiler is not a command ({error})") from error
    implied = ("+neon",) if config.triple.startswith("aarch64") and not {"+neon", "-neon"} & {*config.mattr} else ()
    cpu = Cpu(config.triple, config.mcpu, config.cores, OLDEST_GLIBC, implied + config.mattr, cross_compiler=compiler)
    gpu = Gpu(config.arch, config.sms, config.cuda_version) if config.arch and config.cuda_version else None
    return Device(name, cpu, gpu, tvm_version=tvm_version())
