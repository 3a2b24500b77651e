import re
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.device.agent.trees import NANO, ORIN, XAVIER, write_tree
from tunefarm.boards.catalog import cpus
from tunefarm.boards.catalog.description import Facts, GpuFacts, Probed, describe_board
from tunefarm.boards.catalog.jetsons import recognise
from tunefarm.boards.catalog.profiles import disagreements, profile, profile_names
from tunefarm.core.device import Gpu
from tunefarm.core.errors import BoardRefused, InputError
from tunefarm.device.shared.facts import board_facts, hardware_identity

ARM, ARM32, X86 = "aarch64-linux-gnu", "armv7l-linux-gnueabihf", "x86_64-linux-gnu"
V2 = "sse2 cx16 lahf_lm popcnt pni sse4_1 sse4_2 ssse3"
V3 = f"{V2} avx avx2 bmi1 bmi2 f16c fma abm movbe xsave"
AVX2 = ("+sse2", "+sse4.2", "+avx", "+avx2", "+fma")


def arm(*parts, features="fp asimd"):
    return "".join(
        f"processor\t: {number}\nFeatures\t: {features}\nCPU implementer\t: {maker:#x}\nCPU part\t: {part:#05x}\n\n"
        for number, (maker, part) in enumerate(parts)
    )


def x86(*flags):
    return "\n".join(f"processor\t: {number}\nflags\t\t: {each}\n" for number, each in enumerate(flags))


CPUS = [
    (ARM, arm((0x41, 0xD07)), "cortex-a57", ("+neon",)),
    (ARM, arm((0x41, 0xD07), (0x4E, 0x003)), "cortex-a57", ("+neon",)),
    (ARM, arm((0x4E, 0x004)), "carmel", ("+neon",)),
    (ARM, arm((0x41, 0xD05), (0x41, 0xD0B)), "cortex-a76", ("+neon",)),
    (ARM, arm((0x41, 0xD05), (0x41, 0xD05), (0x41, 0xD0B)), "cortex-a55", ("+neon",)),
    (ARM, arm((0x41, 0xD49), features="asimd sve sve2"), "neoverse-n2", ("+neon", "+sve", "+sve2")),
    (ARM, arm((0x41, 0xD49)), "neoverse-n2", ("+neon", "-sve")),
    (ARM, arm((0x61, 0x022)), "generic", ("+neon",)),
    (ARM32, arm((0x41, 0xD08), features="vfp neon") + "Hardware\t: BCM2711", "cortex-a72", ("+neon",)),
    (X86, x86("sse2"), "x86-64", ("+sse2",)),
    (X86, x86(f"{V2} avx"), "x86-64-v2", ("+sse2", "+sse4.2", "+avx")),
    (X86, x86(f"{V3} avx512f", V3), "x86-64-v3", AVX2),
    (
        X86,
        x86(f"{V3} avx512f avx512bw avx512cd avx512dq avx512vl"),
        "x86-64-v4",
        (*AVX2, "+avx512f", "+avx512bw", "+avx512dq", "+avx512vl"),
    ),
]


@pytest.mark.parametrize(("triple", "cpuinfo", "mcpu", "mattr"), CPUS, ids=[case[2] for case in CPUS])
def test_the_cpu_is_named_from_the_cores_that_may_be_used(triple, cpuinfo, mcpu, mattr):
    assert cpus.llvm_names(triple, cpus.processors(cpuinfo, [0, 1])) == (mcpu, mattr)


def test_tvms_llvm_knows_every_name():
    cases = [(ARM32, arm(part)) for part in cpus._ARM_CORES] + [case[:2] for case in CPUS]
    cases += [(ARM, arm(part)) for part in cpus._ARM_CORES if part[1] >> 8 != 0xC]  # Parts 0xC.. are 32-bit only.
    names = {(triple, *cpus.llvm_names(triple, cpus.processors(text, [0]))) for triple, text in cases}
    names |= {(ARM, profile(name).cpu.mcpu, profile(name).cpu.mattr) for name in profile_names()}
    names |= {(X86, "x86-64-v4", cpus.optional_features([{"flags": "avx512_vnni avx_vnni"}]))}
    names |= {(ARM, "generic", cpus.optional_features([{"Features": "asimddp"}]))}
    script = f"""
from tvm.target import Target, codegen
for triple, mcpu, mattr in {sorted(names)!r}:
    assert mcpu in list(codegen.llvm_get_cpu_archlist(Target(dict(kind="llvm", mtriple=triple)))), (triple, mcpu)
    found = codegen.llvm_get_cpu_features(Target(dict(kind="llvm", mtriple=triple, mcpu=mcpu, mattr=mattr)))
    assert all((feature[1:] in found) == (feature[0] == "+") for feature in mattr), (mcpu, mattr)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 0 and not done.stderr, done.stderr


@pytest.mark.parametrize(
    ("compatible", "name"),
    [
        ("nvidia,p2371-2180 nvidia,jetson-cv nvidia,tegra210", "jetson-tx1"),
        ("nvidia,p3542-0000+p3448-0003 nvidia,tegra210", "jetson-nano"),
        ("nvidia,quill nvidia,tegra186", "jetson-tx2"),
        ("nvidia,galen nvidia,p2822-0000+p2888-0001 nvidia,tegra194", "jetson-agx-xavier"),
        ("nvidia,p3768-0000+p3767-0003 nvidia,tegra234", "jetson-orin-nano"),
        ("nvidia,p3768-0000+p3767-0001 nvidia,tegra234", "jetson-orin-nx"),
        ("nvidia,p3737-0000+p3701-0005 nvidia,tegra234", "jetson-agx-orin"),
        ("nvidia,p4071-0000+p3834-0008 nvidia,tegra264", "jetson-thor"),
        ("raspberrypi,4-model-b brcm,bcm2711", None),
    ],
)
def test_a_jetson_is_told_by_its_device_tree(compatible, name):
    assert getattr(recognise(compatible.split()), "name", None) == name


def described(root, tree, probed, **changes):
    facts = {**board_facts(write_tree(root, tree)), "machine": "aarch64", "instance": "one", "boot_id": "another"}
    facts.update({"cpuinfo": arm((0x41, 0xD07)), "caches": {}, "glibc": "2.27", **changes})
    return describe_board(Facts(**facts), probed, "10.0.0.2:9090", "agent")


def test_a_nano_describes_itself_as_its_profile_does(tmp_path):
    gpu = GpuFacts(name="NVIDIA Tegra X1", arch=53, sms=1, driver_version=10020)
    board = described(tmp_path, NANO, Probed(threads=4, gpu=gpu))
    assert board.device == replace(profile("jetson-nano"), power_mode="5W", jetpack="4 (L4T 32.7.1)")
    assert board.name.startswith("jetbot-") and not board.is_host
    assert len(board.notes) == 1 and "5W, and MAXN is faster" in board.notes[0]
    assert disagreements("jetson-nano", board.device) == []
    assert disagreements("jetson-tx2", board.device) == [
        "arch is sm_53, not sm_62",
        "model is Jetson Nano, not Jetson TX2",
    ]


def test_a_newly_detected_feature_keeps_the_key_until_code_uses_it(tmp_path, monkeypatch):
    def device(features):
        cpuinfo = arm((0x41, 0xD42), features=features)
        return described(tmp_path, ORIN, Probed(threads=6, gpu=None), cpuinfo=cpuinfo).device

    stored = device("asimd i8mm")
    monkeypatch.setitem(cpus._OPTIONAL, "i8mm", "+i8mm")
    having = device("asimd i8mm")
    lacking = device("asimd")
    assert having.cpu.optional_features == ("+i8mm",)
    assert having.key == stored.key == lacking.key and having.cpu.mattr == ("+neon",)

    user = having.using(["+i8mm"])
    assert user.cpu.mattr == ("+neon", "+i8mm") and user.key != stored.key
    assert having.using(user.cpu.mattr).differences(user) == having.using(stored.cpu.mattr).differences(stored) == []
    assert lacking.using(user.cpu.mattr).differences(user) == [
        "CPU is cortex-a78ae +neon, not cortex-a78ae +i8mm +neon"
    ]


@pytest.mark.parametrize(("triple", "cpuinfo", "mcpu", "mattr"), CPUS, ids=[case[2] for case in CPUS])
def test_no_further_feature_gets_into_a_key(triple, cpuinfo, mcpu, mattr):
    further = "avx512_vnni avx_vnni avx512_bf16 avx512_fp16 amx_int8 asimddp asimdhp i8mm bf16 sme"
    cores = cpus.processors(re.sub(r"((flags|Features)\t+:)", rf"\1 {further}", cpuinfo), [0, 1])
    assert cpus.optional_features(cores) and cpus.llvm_names(triple, cores) == (mcpu, mattr)


def test_a_gpu_that_does_not_open_is_noted_only_where_one_is_expected(tmp_path):
    probed = Probed(threads=6, gpu=None, gpu_error="Join the video group.")
    xavier = described(tmp_path / "xavier", XAVIER, probed)
    assert (xavier.device.model, xavier.device.gpu, xavier.device.jetpack) == (
        "Jetson Xavier NX",
        None,
        "5 (L4T 35.3.1)",
    )
    assert len(xavier.notes) == 1 and "video group" in xavier.notes[0]
    assert "15W, and MAXN_SUPER is faster" in described(tmp_path / "orin", ORIN, probed).notes[1]
    pi = described(tmp_path / "pi", {"proc/device-tree/model": "Raspberry Pi 4 Model B Rev 1.4\0"}, probed)
    assert (pi.device.model, pi.notes) == ("Raspberry Pi 4 Model B", ())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"glibc": "2.23"}, "glibc 2.23"), ({"glibc": ""}, "no glibc"), ({"machine": "mips"}, "mips")],
)
def test_a_board_that_nothing_can_be_built_for_is_refused(tmp_path, changes, cause):
    with pytest.raises(BoardRefused, match=cause):
        described(tmp_path, NANO, Probed(threads=1, gpu=None), **changes)


def test_cloned_cards_are_different_boards(tmp_path):
    def chip(address):
        files = {"device/vendor": "0x10ec", "addr_assign_type": 0, "address": address}
        return {"proc/device-tree/serial-number": "0\0"} | {f"sys/class/net/eth0/{k}": v for k, v in files.items()}

    clones = [
        {},
        {"proc/device-tree/serial-number": "1420000000002\0"},
        chip("00:00:5e:00:53:01"),
        chip("00:00:5e:00:53:02"),
    ]
    identities = [hardware_identity(write_tree(tmp_path / str(i), NANO | clone)) for i, clone in enumerate(clones)]
    assert len(set(identities)) == 4
    assert hardware_identity(write_tree(tmp_path / "renamed", NANO | {"etc/hostname": "other"})) == identities[0]


def test_profiles_cover_every_jetson_and_its_jetpacks():
    archs = [profile(name).gpu.arch for name in profile_names()]
    assert archs == ["sm_53"] * 2 + ["sm_62"] + ["sm_72"] * 2 + ["sm_87"] * 3 + ["sm_110"]
    assert profile("jetson-xavier-nx").gpu == Gpu("sm_72", 6, "11.4")
    assert profile("jetson-xavier-nx@4").gpu == Gpu("sm_72", 6, "10.2")
    with pytest.raises(InputError, match="Use jetson-nano@4"):
        profile("jetson-nano@6")
    with pytest.raises(InputError, match=r"no board profile 'nano'.*jetson-nano"):
        profile("nano")


@pytest.fixture
def own(tmp_path, monkeypatch):
    def write(*lines, triple=ARM):
        text = "\r\n".join(["[boards.dpu]", f'triple = "{triple}"', 'mcpu = "neoverse-n2"', "cores = 24", *lines])
        (tmp_path / "farm.toml").write_text(text, encoding="utf-8-sig")
        monkeypatch.setenv("TUNEFARM_CONFIG", str(tmp_path / "farm.toml"))
        return profile("dpu")

    return write


def test_users_add_profiles_of_their_own(own):
    device = own('mattr = ["+sve2"]', """cross_compiler = "'/my sdk/gcc' --sysroot=/sdk" """)
    assert (device.cpu.cores, device.cpu.mattr, device.gpu) == (24, ("+neon", "+sve2"), None)
    assert device.cpu.cross_compiler == ("/my sdk/gcc", "--sysroot=/sdk")
    assert profile_names()[-1] == "dpu"
    assert disagreements("dpu", replace(device, model="Some DPU")) == []
    assert own('arch = "sm_86"', 'cuda_version = "12.4"').gpu == Gpu("sm_86", 1, "12.4")
    with pytest.raises(InputError, match="not a Linux triple"):
        own(triple="arm64")


@pytest.mark.parametrize(
    "line", ['mattr = ["neon"]', 'arch = "5.3"', 'arch = "sm_53"', 'cuda_version = "12"', 'cross_compiler = "\'gcc"']
)
def test_a_wrong_profile_is_named(own, line):
    with pytest.raises(InputError, match=rf"\[boards.dpu\].*{line.split()[0]}"):
        own(line)


@pytest.mark.parametrize(
    ("tree", "gpu", "model"),
    [
        (NANO, (53, 1), "Jetson Nano"),
        (NANO, None, "Jetson Nano or Jetson TX1"),
        ({}, (72, 6), "Jetson Xavier NX"),
        (ORIN, (87, 16), "Jetson AGX Orin"),
        (ORIN, (87, 8), "Jetson Orin Nano or Jetson Orin NX"),
    ],
)
def test_a_jetson_in_a_container_is_known_without_its_device_tree(tmp_path, tree, gpu, model):
    masked = {name: text for name, text in tree.items() if name.startswith(("sys", "etc/nv_tegra"))}
    found = gpu and GpuFacts(name="Tegra", arch=gpu[0], sms=gpu[1], driver_version=10020)
    board = described(tmp_path, masked, Probed(threads=4, gpu=found, gpu_error="" if gpu else "No driver."))
    assert board.device.model == model and "container" in board.notes[-1]
    assert ("GPU cannot be opened" in board.notes[0]) == (gpu is None)
    assert board.device.power_mode.startswith("GPU up to") == bool(tree)
    if gpu:
        assert disagreements(model.rpartition(" or ")[2].lower().replace(" ", "-"), board.device) == []


def test_a_desktop_gpu_is_not_taken_for_a_jetson(tmp_path):
    gpu = GpuFacts(name="RTX", arch=86, sms=8, driver_version=12020)
    board = described(tmp_path, {}, Probed(threads=4, gpu=gpu))
    assert (board.device.model, board.notes) == ("aarch64 with RTX", ())


def test_maxn_is_not_advised_to_a_board_that_trips_its_current_limit(tmp_path):
    def note(events):
        tree = {**ORIN, "sys/class/hwmon/hwmon2/oc1_event_cnt": 0, "sys/class/hwmon/hwmon2/oc3_event_cnt": events}
        gpu = GpuFacts(name="Orin", arch=87, sms=8, driver_version=12020)
        (only,) = described(tmp_path, tree, Probed(threads=6, gpu=gpu)).notes
        return only

    assert "MAXN_SUPER is faster unless it trips" in note(0)
    assert "over-current 1,200 times" in note(1200) and "MAXN" not in note(1200)
