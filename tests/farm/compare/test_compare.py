"""`compare` on real agents and real ONNX Runtime. TensorRT is a stand-in program, whose figures are made up."""

import json
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import onnx
import psutil
import pytest

import tunefarm
from tests.device.agent.trees import XAVIER, write_tree
from tests.farm.conftest import network
from tests.rig.farm import Rig
from tests.rig.few_turns import take_few
from tests.rig.processes import eventually
from tunefarm.boards.catalog.profiles import profile
from tunefarm.boards.session.connect import Place, wait_for_board
from tunefarm.compiler.graph.examples import Graph
from tunefarm.core.comparison import Comparison, EngineRow
from tunefarm.core.errors import BoardRefused, TunefarmError
from tunefarm.core.model import ModelSpec
from tunefarm.farm.compare import contestants, race, tensorrt
from tunefarm.models import load_model
from tunefarm.models.for_peers import as_float16, as_int8, peer_model
from tunefarm.report.data.comparison import sentences
from tunefarm.report.pages.render import report_page
from tunefarm.sim import environment
from tunefarm.store.database import Database
from tunefarm.store.jobs import find_job


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    (folder / "net.cfg").write_text(network(16, depth=1))
    with pytest.MonkeyPatch.context() as patch:
        take_few(patch.setattr)
        tunefarm.submit(folder / "net.cfg", results=folder / "results", trials=4)
    return folder / "results"


class Board:
    """An agent with the stand-in where JetPack keeps trtexec."""

    def __init__(self, rig, folder, results):
        self.root, self.results, self.said = folder / "root", results, []
        self.bin = self.root / "usr/src/tensorrt/bin"
        self.bin.mkdir(parents=True)
        source = Path(__file__).with_name("stand_in_trtexec.py").read_text()
        (self.bin / "trtexec").write_text(f"#!{sys.executable} -S\n{source}")
        (self.bin / "trtexec").chmod(0o755)
        self.behave()
        tracker = rig.tracker()
        self.place = Place("board", tracker.address)
        self.agent = rig.agent("board", tracker, relayed=True, env={"TUNEFARM_SYSROOT": str(self.root)})

    def behave(self, release=8201, ms=1e-3, **more):
        (self.bin / "settings.json").write_text(json.dumps({"release": release, "ms": ms, **more}))

    def builds(self):
        path = self.bin / "calls.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines() if "--onnx" in line] if path.exists() else []

    def compare(self, say=None):
        with Database(self.results) as database:
            found = race.compare_job(database, find_job(database, "net"), self.place, say or self.said.append)
        return {(row.engine, row.precision): row for row in found.rows}


@pytest.fixture
def board(tmp_path, results, monkeypatch):
    monkeypatch.setattr(race, "TURNS", 2)
    monkeypatch.setattr(contestants, "WARM_S", 0.01)
    monkeypatch.setattr(contestants, "TIMED_S", 0.05)
    monkeypatch.setattr(tensorrt, "_POLL_S", 0.05)
    monkeypatch.setattr(tensorrt, "_PROGRESS_S", 0)
    with Rig(tmp_path / "rig") as rig:
        started = Board(rig, tmp_path, results)
        yield started
        (started.bin / "hold").unlink(missing_ok=True)


def test_a_build_outlives_the_link_and_the_agent_and_its_engine_is_kept(board):
    (board.bin / "hold").touch()
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(board.compare)
        eventually(
            lambda: any("Trying <b>tactics" in line for line in board.said) or running.done(), lambda: "progress"
        )
        board.agent.link.cut()
        eventually(lambda: any("Waiting for" in line for line in board.said), lambda: "the loss")
        psutil.Process(board.agent.pid).kill()
        board.agent.restart()
        (board.bin / "hold").unlink()
        rows = running.result()
    assert list(rows) == [
        ("tunefarm", "float32"),
        ("tunefarm-default", "float32"),
        ("tensorrt", "float32"),
        ("tensorrt", "float16"),
        ("onnxruntime", "float32"),
    ]
    assert all(row.median_ms > 0 and row.energy_mj is None for row in rows.values()), rows
    ours, half, runtime = rows["tunefarm", "float32"], rows["tensorrt", "float16"], rows["onnxruntime", "float32"]
    assert (half.median_ms, half.build_s, half.note) == (5e-4, 61.5, "TensorRT 8.2")
    assert half.ratio == pytest.approx(5e-4 / statistics.geometric_mean(ours.range_ms)) and ours.ratio == 1
    assert runtime.memory_bytes > ours.memory_bytes > 1e6 and "on the CPU" in runtime.note
    assert [(one["--workspace"], "--fp16" in one) for one in board.builds()] == [("1024", False), ("1024", True)]

    page = report_page(tunefarm.Results(board.results).job("net"))
    assert "Is it faster than the other engines?" in page and "TensorRT 8.2" in page and 'alt="Roofline' in page
    write_tree(board.root, {name: text for name, text in XAVIER.items() if "ina3221" in name})
    board.behave(busy_s=0)
    again = board.compare()
    assert len(board.builds()) == 2
    assert (again["tunefarm", "float32"].idle_mw, again["tunefarm", "float32"].energy_mj) == (6000, 0)
    assert again["tensorrt", "float32"].energy_mj is None, "it had ended before the rail was read"


def test_a_model_that_tensorrt_refuses_is_a_row_and_release_11_gets_a_float16_model(board):
    board.behave(release=110000, refuses="float32")
    rows = board.compare()
    refused = rows.pop(("tensorrt", "float32"))
    assert refused.median_ms is None and "While parsing node number 3 [Mod" in refused.note
    assert all(row.median_ms for row in rows.values()) and rows["tensorrt", "float16"].median_ms == 5e-4


def test_int8_peers_and_the_dla_say_what_they_are(board, monkeypatch):
    """The board is this machine, so the choice of peers is told that it is a Xavier with an int8 job."""
    peers_of = race.peers_of
    monkeypatch.setattr(race, "peers_of", lambda model, *_: peers_of(model, "int8", profile("jetson-xavier-nx"))[2:])
    board.behave(release=8502)
    rows = board.compare()
    assert all(row.median_ms for row in rows.values()), rows
    assert rows["tensorrt-dla", "int8"].note.startswith("TensorRT 8.5. Some layers fell back to the GPU. ")
    for engine in ("tensorrt", "tensorrt-dla", "onnxruntime"):
        assert "not calibrated" in rows[engine, "int8"].note
    assert [("--int8" in one, "--useDLACore" in one) for one in board.builds()] == [(True, False), (True, True)]
    said = sentences(Comparison("xavier", "Jetson Xavier NX", 0, 0, tuple(rows.values())))
    assert any("TensorRT on the DLA in int8" in each for each in said)


def small_model():
    graph = Graph()
    return graph.model(graph.conv(graph.op("Relu", graph.conv(graph.input(1, 3, 8, 8), 3, 4)), 4, 4)).onnx


def test_peers_follow_the_precision_the_file_and_the_board():
    def peers(model, precision, device):
        return [f"{each.engine} {each.precision}" for each in race.peers_of(model, precision, device)]

    model, usual = small_model(), ["tensorrt float32", "tensorrt float16"]
    with_dla, without = profile("jetson-orin-nx"), profile("jetson-orin-nano")
    assert peers(model, "float16", with_dla) == [*usual, "tensorrt-dla float16", "onnxruntime float32"]
    assert peers(model, "int8", without) == [*usual, "tensorrt int8", "onnxruntime float32", "onnxruntime int8"]
    unsure = replace(without, model="Jetson Orin Nano or Jetson Orin NX")
    assert peers(as_int8(model), "int8", unsure) == ["tensorrt int8", "tensorrt-dla int8", "onnxruntime int8"]


def test_a_peers_int8_model_has_each_convolution_quantised():
    for for_tensorrt in (False, True):
        model = onnx.load_from_string(as_int8(small_model(), for_tensorrt))
        onnx.checker.check_model(model, full_check=True)
        assert [each.domain for each in model.opset_import] == [""]
        makers = {node.output[0]: node.op_type for node in model.graph.node}
        factors = [makers[name] for node in model.graph.node if node.op_type == "Conv" for name in node.input[:2]]
        assert factors == ["DequantizeLinear"] * 4
    zeros = [onnx.numpy_helper.to_array(each) for each in model.graph.initializer if each.name.endswith("zero_point")]
    assert zeros and all(each.dtype == "int8" and not each.any() for each in zeros), "TensorRT takes no others"
    model.graph.node[0].op_type = "Unheard"
    with pytest.raises(TunefarmError, match="cannot make this model int8"):
        as_int8(model.SerializeToString())


def test_ctrl_c_stops_the_build_and_no_kernel_is_timed_beside_one(board, cli):
    (board.bin / "hold").touch()

    def ending_with(error):
        def say(line):
            if "Trying" in line:
                raise error

        with pytest.raises(error):
            board.compare(say)
        return psutil.Process(board.builds()[-1]["pid"]) if error is SystemExit else board.builds()[-1]["pid"]

    interrupted = ending_with(KeyboardInterrupt)
    eventually(lambda: not psutil.pid_exists(interrupted), lambda: "the build's end")
    left = ending_with(SystemExit)
    busy = pytest.raises(BoardRefused, match=r"building a TensorRT engine.*--cancel")
    with closing(wait_for_board(board.place, lease_s=60, say=print)) as runner, busy:
        runner.ask({"request": "measure"}, (), {})
    place = ("--key", "board", "--tracker", board.place.tracker, "--results", board.results)
    assert "Stopped the build" in cli("compare", "net", "--cancel", *place).stderr
    eventually(lambda: not left.is_running(), lambda: "the build's end")


def test_on_this_machine_it_needs_no_board_and_says_that_tensorrt_is_missing(results, monkeypatch):
    monkeypatch.setattr(race, "TURNS", 2)
    monkeypatch.setattr(contestants, "TIMED_S", 0.05)
    with Database(results) as database:
        rows = race.compare_job(database, find_job(database, "net"), None, print).rows
    assert [row.median_ms is not None for row in rows] == [True, True, False, False, True], rows
    assert "trtexec is neither" in rows[2].note


def test_a_board_of_another_kind_is_passed_over(results, tmp_path):
    with Rig(tmp_path / "rig") as rig, Database(results) as database:
        tracker, job, said = rig.tracker(), find_job(database, "net"), []
        for count, env in enumerate(
            (environment(profile("jetson-nano"), tmp_path / "sim"), {"TUNEFARM_CPU_ONLY": "1"})
        ):
            rig.agent("k", tracker, env=env)
            rig.wait_until_free(tracker, "k", count + 1)
        with race._leased(job, Place("k", tracker.address), said.append) as leased:
            assert not leased.board.device.simulated and "passed over" in said[0]


def test_a_loss_is_said_first_and_noise_is_no_verdict():
    def said(*peers, simulated=False):
        rows = [EngineRow("tunefarm", "float32", "", simulated, 10, ratio=1, ratio_range=(1, 1))]
        rows += [EngineRow(*names, "", simulated, 1, ratio=ratio, ratio_range=ends) for names, ratio, ends in peers]
        return sentences(Comparison("nano", "Jetson Nano", 0, 0, tuple(rows)))

    win, loss = (("onnxruntime", "float32"), 2, (1.8, 2.2)), (("tensorrt", "float16"), 0.5, (0.4, 0.625))
    assert said(win, (("tensorrt", "float32"), 1.05, (0.9, 1.2)), loss) == [
        "tunefarm is slower than TensorRT in float16, which is 2.00× as fast (95% interval 1.60 to 2.50).",
        "No difference from TensorRT in float32 was measured: 1.05× (95% interval 0.90 to 1.20).",
        "tunefarm is 2.00× as fast as ONNX Runtime in float32 (95% interval 1.80 to 2.20).",
    ]
    (only,) = said(win, simulated=True)
    assert "simulated" in only and "no verdict" in said()[0]


def test_peers_get_the_users_own_file_at_the_jobs_size_or_a_graph_that_jetpack_4_reads(tmp_path):
    graph = Graph()
    own = onnx.load_from_string(graph.model(graph.op("Identity", graph.conv(graph.input("n", 3, 8, 8), 3, 4))).onnx)
    onnx.save(own, tmp_path / "own.onnx")
    spec = ModelSpec("own.onnx", input_shapes={"": (2, 3, 8, 8)})
    given = onnx.load_from_string(peer_model(spec, tmp_path, load_model(spec, tmp_path)))
    assert list(given.graph.node) == list(own.graph.node)
    assert given.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 2

    spec = ModelSpec("yolov3-tiny", input_shapes={"": (1, 3, 32, 32)})
    restated = peer_model(spec, tmp_path, load_model(spec))
    assert onnx.load_from_string(restated).opset_import[0].version == 13
    for model in (given.SerializeToString(), restated, as_float16(given.SerializeToString())):
        onnx.checker.check_model(model, full_check=True)
