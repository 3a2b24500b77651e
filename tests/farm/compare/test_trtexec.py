"""trtexec's flags by release, and its real output, which the repository does not hold."""

import pytest

from tunefarm.farm.compare import trtexec


@pytest.fixture
def log(real_models):
    folder = real_models.parent / "trtexec"
    if not folder.is_dir():
        pytest.skip("needs trtexec's logs, in a folder beside the real models")
    return lambda name: (folder / f"{name}.log").read_text()


@pytest.mark.parametrize(
    ("name", "release", "median_ms", "build_s"),
    [
        ("8.0-nano-whole", (8, 0), 50.0959, 264.981),
        ("8.2-nano-best", (8, 2), 13.6698, None),
        ("8.2-nano-build-fp32", (8, 2), 90.0183, 184.708),
        ("8.5-orin-nano-fp16", (8, 5), 10.1851, None),
        ("8.5-xavier-nx-profile-no-summary", (8, 5), None, None),
        ("8.5-failed", (8, 5), None, None),
        ("10.3-resnet50-fp16", (10, 3), 3.14062, None),
    ],
)
def test_real_output_is_read(log, name, release, median_ms, build_s):
    for text in (log(name), log(name).replace("\n", "\r\n")):
        assert (trtexec.release_of(text), trtexec.median_ms(text), trtexec.build_s(text)) == (
            release,
            median_ms,
            build_s,
        )


def test_a_failure_gives_its_reason(log):
    assert trtexec.failure(1, log("8.5-failed")) == "it ended with status 1: Engine set up failed"
    assert "While parsing node number 377 [Mod" in trtexec.failure(1, log("8.2-tx2-parse-error"))
    assert trtexec.failure(0, log("8.5-xavier-nx-profile-no-summary")) == "it printed no GPU Compute Time"
    assert trtexec.failure(-9, "") == "it was killed, probably for lack of memory"


def test_flags_follow_the_release():
    assert [trtexec.release_of(f"[TensorRT v{text}]") for text in ("8602", "101300", "110001", "")] == [
        (8, 6),
        (10, 13),
        (11, 0),
        None,
    ]
    assert trtexec.build_arguments((8, 2), "float16")[2:] == ["--workspace=1024", "--fp16"]
    assert trtexec.build_arguments((10, 3), "float16")[2:] == ["--fp16"]
    assert trtexec.build_arguments((10, 3), "float32")[2:] == trtexec.build_arguments((11, 0), "float16")[2:] == []


def test_int8_and_the_dla():
    assert trtexec.build_arguments((8, 5), "int8")[2:] == ["--int8", "--fp16"]
    assert trtexec.build_arguments((11, 0), "int8")[2:] == []
    assert trtexec.build_arguments((10, 3), "float16", True)[2:] == ["--fp16", "--useDLACore=0", "--allowGPUFallback"]
    assert trtexec.run_arguments((8, 5), 0.5, 2, True)[3:] == ["--useDLACore=0", "--noDataTransfers"]


def test_a_log_with_no_layer_on_the_dla(log):
    assert trtexec.placement(log("8.0-nano-whole")) == "Every layer fell back to the GPU"


def test_where_layers_were_put():
    whole = "[TRT] --- Layers Running on DLA ---\n[TRT] [DlaLayer] {a}\n[TRT] --- Layers Running on GPU ---\n"
    assert trtexec.placement(whole) == "Every layer runs on the DLA"
    assert trtexec.placement(f"{whole}[TRT] [GpuLayer] b").startswith("Some")
    assert trtexec.placement("[W] [TRT] Layer 'b': Switching this layer's device type to GPU.").startswith("Some")
    assert "does not say" in trtexec.placement("[I] Engine built")


def test_every_release_is_timed_with_a_graph_and_without_copies():
    for release in ((8, 0), (10, 16)):
        assert trtexec.run_arguments(release, 0.5, 2)[3:] == ["--useCudaGraph", "--noDataTransfers"]
    assert trtexec.run_arguments((11, 0), 0.5, 2)[3:] == []
