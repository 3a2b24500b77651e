"""The memory plan, and putting a bundle in its folder."""

import hashlib
import itertools
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.device.runtime.bundles import call, graph_of, passing_bundle, rewrite, run_py
from tunefarm import Bundle
from tunefarm.compiler.bundle import archive, check_destination
from tunefarm.compiler.bundle.folder import replace_bundle
from tunefarm.compiler.bundle.memory import plan_memory
from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.program import Call, Program, View
from tunefarm.core.staging import staging_in


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@st.composite
def programs(draw):
    sizes = st.integers(0, 500).map(lambda size: (size,))
    views, calls = [View("input", draw(sizes)), View("weight", (70,))], []
    for step in range(draw(st.integers(0, 12))):
        inputs = tuple(draw(st.lists(st.sampled_from(views), max_size=3)))
        outputs = tuple(View(f"{step}.{index}", draw(sizes)) for index in range(draw(st.integers(1, 2))))
        calls.append(Call("kernel", inputs, outputs))
        views += outputs
    results = {view.tensor: view for view in draw(st.lists(st.sampled_from(views), min_size=1, max_size=3))}
    return Program("drawn", {"input": views[0]}, results, {"weight": np.zeros(70, np.float32)}, tuple(calls))


@given(programs())
def test_no_tensor_is_overwritten_while_it_is_needed(program):
    plan = plan_memory(program)
    owners = np.full(plan.bytes, "", object)

    def place(view):
        start = plan.offsets[view.tensor]
        assert start % 256 == 0
        assert start + 4 * view.shape[0] <= plan.bytes
        return owners[start : start + 4 * view.shape[0]]

    given_views = (program.inputs["input"], View("weight", (70,)))
    last = Call("read", (*given_views, *program.outputs.values()), ())
    for step in (Call("set", (), given_views), *program.calls, last):
        for view in step.outputs:
            place(view)[:] = view.tensor
        assert all((place(view) == view.tensor).all() for view in step.inputs + step.outputs)


def test_a_chain_needs_two_buffers_beside_its_input():
    views = [View(str(index), (256,)) for index in range(20)]
    calls = tuple(Call("kernel", (source,), (result,)) for source, result in itertools.pairwise(views))
    assert plan_memory(Program("chain", {"in": views[0]}, {"out": views[-1]}, {}, calls)).bytes == 3 * 1024


def test_the_graph_says_where_each_kernel_came_from(cpu_bundle):
    graph = graph_of(cpu_bundle)
    assert [kernel["name"] for kernel in graph["kernels"]] == [step["kernel"] for step in graph["calls"]]
    assert {(kernel["trial_id"], kernel["default_ms"], kernel["latency_ms"]) for kernel in graph["kernels"]} == {
        (1, 2, 1)
    }
    assert (graph["verified"], graph["random_weights"], graph["simulated"]) == (True, False, False)
    assert graph["heads"][0]["anchors"] == [[3, 4], [6, 5]]


def test_sha256sum_accepts_the_checksums_and_they_cover_every_file(cpu_bundle):
    checked = call("sha256sum", "--check", "--strict", "SHA256SUMS", cwd=cpu_bundle).stdout.splitlines()
    files = {str(path) for path in contents(cpu_bundle) if "__pycache__" not in path.parts}
    assert {line.removesuffix(": OK") for line in checked} == files - {"SHA256SUMS"}


def test_the_runtimes_sha256_is_right_at_every_length_of_a_block(own_bundle):
    text = (own_bundle / "graph.json").read_bytes()
    for padding in range(65):
        rewrite(own_bundle, "graph.json", text + b" " * padding)
        Bundle(own_bundle).close()
    assert hashlib.sha256(text).hexdigest() not in (own_bundle / "SHA256SUMS").read_text()


def test_an_earlier_bundle_is_replaced_even_if_used_or_damaged(own_bundle, image):
    run_py(own_bundle, env={"PYTHONDONTWRITEBYTECODE": ""})
    (own_bundle / "compiled").mkdir()
    (own_bundle / "compiled" / f"{'a' * 32}-{'b' * 8}-sm_53-10020").write_text("cubin")
    (own_bundle / "lib.so").write_text("cut")
    link = own_bundle.with_name("link")
    link.symlink_to(own_bundle)
    passing_bundle(link, image)
    assert graph_of(own_bundle)["name"] == "passing"
    assert not (own_bundle / "compiled").exists()
    assert sorted(path.name for path in own_bundle.parent.iterdir()) == ["bundle", "link"]


@pytest.mark.parametrize(
    "name", ["notes.txt", "tunefarm_board/mine.py", "results/out.npz", "compiled/mine.engine", "run.py", "example.cpp"]
)
def test_a_users_file_or_edit_is_never_lost(own_bundle, image, name):
    (own_bundle / name).parent.mkdir(exist_ok=True)
    (own_bundle / name).write_text("mine")
    before = contents(own_bundle)
    with pytest.raises(InputError, match=name.removesuffix("/out.npz")):
        passing_bundle(own_bundle, image)
    assert contents(own_bundle) == before


def test_only_a_bundle_or_an_empty_place_is_a_destination(tmp_path):
    check_destination(tmp_path)
    check_destination(tmp_path / "new" / "deeper")
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "lib.so").write_text("someone else's")
    (tmp_path / "SHA256SUMS").write_text(call("sha256sum", "lib.so", cwd=tmp_path).stdout)
    with pytest.raises(InputError, match="holds other files"):
        check_destination(tmp_path)
    for path in (tmp_path / "lib.so", tmp_path / "lib.so" / "bundle"):
        with pytest.raises(InputError, match="is a file"):
            check_destination(path)


def test_the_current_folder_is_not_swept_from_under_the_shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="current folder"):
        check_destination(Path())
    check_destination(Path("bundle"))


def test_a_failed_export_leaves_the_earlier_bundle(own_bundle, monkeypatch):
    before = contents(own_bundle.parent)
    with pytest.raises(TunefarmError, match="unchanged"):
        replace_bundle(own_bundle, {"graph.json": b"{}", "x" * 300: b""})
    assert contents(own_bundle.parent) == before

    rename = Path.rename

    def interrupted(source, target):
        if source.name == "new":
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        replace_bundle(own_bundle, {"graph.json": b"{}"})
    assert contents(own_bundle.parent) == before


def test_an_archive_unpacks_to_a_working_bundle(own_bundle, tmp_path):
    (own_bundle / "private.txt").write_text("not the bundle's")
    archive(own_bundle, tmp_path / "model-1.1.tar.gz")
    with tarfile.open(tmp_path / "model-1.1.tar.gz") as packed:
        assert not any("private" in name for name in packed.getnames())
    call("tar", "xzf", "model-1.1.tar.gz", cwd=tmp_path)
    assert "passed" in run_py(tmp_path / "model-1.1", "--selftest").stdout
    with pytest.raises(InputError, match="not a bundle"):
        archive(tmp_path, tmp_path / "other.tar.gz")
    with pytest.raises(InputError, match="cannot be written"):
        archive(own_bundle, tmp_path / "missing" / "other.tar.gz")


def test_checking_and_packing_need_no_tvm():
    call(
        sys.executable,
        "-c",
        "import sys, tunefarm.compiler.bundle, tunefarm.bundle; assert 'tvm' not in sys.modules",
    )


def test_what_a_killed_export_left_is_cleared_by_the_next_and_a_live_ones_is_not(tmp_path):
    (tmp_path / "earlier").write_text("kept")
    script = """import os, pathlib, sys
from tunefarm.core.staging import set_aside, staging_in
earlier = pathlib.Path(sys.argv[1])
with staging_in(earlier.parent) as staging:
    earlier.rename(set_aside(staging, earlier))
    os.kill(os.getpid(), 9)"""
    with staging_in(tmp_path) as live:
        call(sys.executable, "-c", script, tmp_path / "earlier", status=-9)
        replace_bundle(tmp_path / "bundle", {"a": b"a"})
        assert {path.name for path in tmp_path.iterdir()} == {live.name, "bundle", "earlier"}
