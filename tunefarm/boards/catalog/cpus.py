"""From a board's /proc/cpuinfo to the names that LLVM knows."""

import re
from collections.abc import Mapping, Sequence

_X86_V2 = {"cx16", "lahf_lm", "popcnt", "pni", "sse4_1", "sse4_2", "ssse3"}
_X86_V3 = _X86_V2 | {"avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe", "xsave"}
_X86_V4 = _X86_V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
# The psABI's levels, not model names: a name implies features that a virtual machine may have masked.
_X86_LEVELS = (("x86-64-v4", _X86_V4), ("x86-64-v3", _X86_V3), ("x86-64-v2", _X86_V2))
_X86_VECTORS = {"sse2": "sse2", "sse4_2": "sse4.2"} | {
    name: name for name in ("avx", "avx2", "fma", "avx512f", "avx512bw", "avx512dq", "avx512vl")
}
_OPTIONAL = {"avx512_vnni": "+avx512vnni", "avx_vnni": "+avxvnni", "asimddp": "+dotprod"}
"""Every newly detected feature goes here. In `mattr` it would change a board's key, and so orphan its history."""

# By implementer and part number, the weaker first: where cores differ, code is scheduled for the strongest.
_ARM_CORES = {
    (0x41, 0xC07): "cortex-a7",
    (0x41, 0xC09): "cortex-a9",
    (0x41, 0xC0F): "cortex-a15",
    (0x41, 0xD04): "cortex-a35",
    (0x41, 0xD03): "cortex-a53",
    (0x41, 0xD05): "cortex-a55",
    (0x41, 0xD46): "cortex-a510",
    (0x41, 0xD80): "cortex-a520",
    (0x41, 0xD07): "cortex-a57",
    (0x41, 0xD08): "cortex-a72",
    (0x41, 0xD09): "cortex-a73",
    (0x41, 0xD0A): "cortex-a75",
    (0x4E, 0x004): "carmel",
    (0x41, 0xD0B): "cortex-a76",
    (0x41, 0xD0C): "neoverse-n1",
    (0x41, 0xD0D): "cortex-a77",
    (0x41, 0xD41): "cortex-a78",
    (0x41, 0xD42): "cortex-a78ae",
    (0x41, 0xD4B): "cortex-a78c",
    (0x41, 0xD47): "cortex-a710",
    (0x41, 0xD49): "neoverse-n2",
    (0x41, 0xD4D): "cortex-a715",
    (0x41, 0xD81): "cortex-a720",
    (0x41, 0xD87): "cortex-a725",
    (0x41, 0xD44): "cortex-x1",
    (0x41, 0xD40): "neoverse-v1",
    (0x41, 0xD4F): "neoverse-v2",
    (0x41, 0xD83): "neoverse-v3ae",
    (0x41, 0xD84): "neoverse-v3",
    (0x41, 0xD85): "cortex-x925",
    (0xC0, 0xAC3): "ampere1",
}
_WITH_SVE = re.compile(r"cortex-(a\d{3}|x925)|neoverse-(n2|v.*)")

Processor = Mapping[str, str]


def processors(cpuinfo: str, allowed: Sequence[int]) -> list[Processor]:
    """The records of the cores that the board lets us use."""
    records = [dict(re.findall(r"^([^:\n]+?)[ \t]*:[ \t]*(.*)$", text, re.MULTILINE)) for text in cpuinfo.split("\n\n")]
    described = [record for record in records if "flags" in record or "Features" in record]
    return [record for record in described if record.get("processor") in [*map(str, allowed)]] or list(described)


def triple(machine: str, pointer_bits: int) -> str | None:
    """The processes' architecture, which on a Raspberry Pi may be 32-bit under a 64-bit kernel."""
    if machine == "x86_64":
        return "x86_64-linux-gnu" if pointer_bits == 64 else None
    if machine in ("aarch64", "armv8l", "armv7l"):
        return "aarch64-linux-gnu" if pointer_bits == 64 else "armv7l-linux-gnueabihf"
    return None


def _common_features(cores: Sequence[Processor]) -> set[str]:
    each = [set((core.get("flags") or core.get("Features", "")).split()) for core in cores]
    return set.intersection(*each) if each else set()


def optional_features(cores: Sequence[Processor]) -> tuple[str, ...]:
    """LLVM's names for those that all the cores have."""
    features = _common_features(cores)
    return tuple(name for flag, name in _OPTIONAL.items() if flag in features)


def llvm_names(target_triple: str, cores: Sequence[Processor]) -> tuple[str, tuple[str, ...]]:
    """`mcpu` and `mattr`, from the features that all the cores have."""
    features = _common_features(cores)
    if target_triple.startswith("x86_64"):
        level = next((name for name, needed in _X86_LEVELS if needed <= features), "x86-64")
        return level, tuple(f"+{name}" for flag, name in _X86_VECTORS.items() if flag in features)
    parts = {(int(core.get("CPU implementer", "0"), 0), int(core.get("CPU part", "0"), 0)) for core in cores}
    mcpu = next((name for part, name in reversed(_ARM_CORES.items()) if part in parts), "generic")
    if not target_triple.startswith("aarch64"):
        mcpu = mcpu if re.fullmatch(r"cortex-a\d\d?", mcpu) else "generic"
        return mcpu, ("+neon",) if features & {"neon", "asimd"} else ("-neon",)
    scalable = tuple(f"+{name}" for name in ("sve", "sve2") if name in features)
    # A kernel or a hypervisor may have switched off the SVE that the core's name implies.
    return mcpu, ("+neon", *(scalable or (("-sve",) if _WITH_SVE.fullmatch(mcpu) else ())))


def cache_bytes(size: str | None) -> int | None:
    """From the kernel's `32K`."""
    found = re.fullmatch(r"(\d+)([KM]?)", size or "")
    return int(found[1]) * {"": 1, "K": 1 << 10, "M": 1 << 20}[found[2]] or None if found else None
