import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.device.agent.rig import request
from tests.device.agent.trees import NANO, ORIN, THERMAL, XAVIER, clock, write_tree
from tunefarm.core.runner import Timing
from tunefarm.device.agent.health import COOL_PATIENCE_S, WARM_LIMIT_S, cool_down, warm_up, was_throttled
from tunefarm.device.agent.sensors import Reading, SensorFiles


@pytest.mark.parametrize(
    ("tree", "reading"),
    [
        (NANO, Reading(44.0, 97.5, 76.8, 921.6, False, 3120.0, "5W")),
        (XAVIER, Reading(52.0, 91.0, 1109.25, 1109.25, True, 6000.0, "MODE_20W_6CORE")),
        (ORIN, Reading(71.25, 99.0, 306.0, 624.75, False, None, "15W")),
        ({}, Reading()),
    ],
    ids=["nano", "xavier", "orin", "nothing"],
)
def test_each_generation_is_read(tmp_path, tree, reading):
    assert SensorFiles(write_tree(tmp_path, tree)).read() == reading


@pytest.mark.parametrize("node", ["17000000.gp10b", "17000000.ga10b", "gpu-gpc-0"])
def test_the_other_names_of_the_gpu_clock(tmp_path, node):
    files = {**clock("gpu-nvd-0", 1000000, 1, 2), **clock(node, 5000000, 1, 2)}
    assert SensorFiles(write_tree(tmp_path, files)).read().gpu_clock_mhz == 5


def test_a_zone_that_gives_eagain_is_skipped(tmp_path):
    path = write_tree(tmp_path, ORIN) / f"{THERMAL}1/temp"
    path.unlink()
    os.mkfifo(path)
    writer = os.open(path, os.O_RDWR)
    try:
        assert SensorFiles(tmp_path).read().temp_c == 71.25
    finally:
        os.close(writer)


class Course:
    """A board whose reading is a function of a time that only waiting advances."""

    def __init__(self, reading_at):
        self.now_s, self._reading_at = 0.0, reading_at

    def read(self):
        return self._reading_at(self.now_s)

    def wait(self, seconds=0.05):
        self.now_s += seconds

    def clock(self):
        return self.now_s


@pytest.mark.parametrize(
    ("temp_at", "waited_s"),
    [(lambda t: 91, 0), (lambda t: 96 - t, 7), (lambda t: 96, COOL_PATIENCE_S), (lambda t: 96 - t / 100, 60)],
    ids=["cool enough", "cools", "never cools", "cools too slowly"],
)
def test_a_hot_board_is_waited_for_while_that_helps(temp_at, waited_s):
    board = Course(lambda t: Reading(temp_at(t), 97))
    assert cool_down(board.read, board.wait, board.clock, limit_s=60).temp_c == temp_at(waited_s)
    assert board.now_s == waited_s


@pytest.mark.parametrize(
    ("mhz_at", "spun_s"),
    [
        (lambda t: 921.6, 0),
        (lambda t: None, 0),
        (lambda t: min(921.6, 76.8 + 1000 * t), 0.85),
        (lambda t: 76.8, 0.3),
        (lambda t: 76.8 + t, WARM_LIMIT_S),
    ],
    ids=["pinned", "no sensor", "ramps", "too light a kernel", "creeps"],
)
def test_the_clock_is_warmed_while_that_helps(mhz_at, spun_s):
    board = Course(lambda t: Reading(gpu_clock_mhz=mhz_at(t), gpu_max_clock_mhz=921.6))
    warm_up(board.read, board.wait, board.clock)
    assert spun_s - 1e-6 <= board.now_s <= spun_s * 1.2


def test_throttling_is_heat_at_the_limit_or_a_falling_gpu_clock():
    cool, hot = Reading(60, 97, 921.6, 921.6), Reading(96.5, 97, 921.6, 921.6)
    slowed = cool._replace(gpu_clock_mhz=512)
    assert was_throttled(cool, hot, on_gpu=False) and was_throttled(hot, cool, on_gpu=False)
    assert was_throttled(cool, slowed, on_gpu=True)
    assert not was_throttled(cool, slowed, on_gpu=False)
    assert not was_throttled(slowed, cool, on_gpu=True)
    assert not was_throttled(Reading(), Reading(), on_gpu=True)


def test_a_trial_waits_for_a_hot_board_and_changes_none_of_its_files(start, library, tmp_path):
    root = write_tree(tmp_path / "root", {**NANO, f"{THERMAL}2/temp": 97000})
    with closing(start(env={"TUNEFARM_SYSROOT": str(root)}).client()) as client:
        assert client.sensors().throttled
        cooling = threading.Timer(1.5, write_tree, [root, {f"{THERMAL}2/temp": 60000}])
        cooling.start()
        measured = client.measure(request(library, "good", timeout_s=1))
        cooling.join()
    assert measured.outcome == "ok" and measured.phases_s["cool"] > 0.4
    assert (measured.sensors.temp_c, measured.sensors.power_mw, measured.sensors.power_mode) == (60, 3120, "5W")
    assert not measured.sensors.throttled
    unchanged = write_tree(tmp_path / "copy", {**NANO, f"{THERMAL}2/temp": 60000})
    assert all((root / name).read_bytes() == (unchanged / name).read_bytes() for name in NANO)


def test_over_current_is_counted_for_each_trial_and_never_timed_again(start, library, tmp_path, client):
    counter, done = "sys/class/hwmon/hwmon0/oc3_event_cnt", threading.Event()
    root = write_tree(tmp_path / "root", {counter: 7})

    def trip():
        for count in itertools.count(8):
            write_tree(root, {counter: count})
            if done.wait(0.002):
                return

    assert client.measure(request(library, "good")).sensors.over_current_events is None
    with closing(start(env={"TUNEFARM_SYSROOT": str(root)}).client()) as counting, ThreadPoolExecutor(1) as thread:
        assert counting.measure(request(library, "good")).sensors.over_current_events == 0
        thread.submit(trip)
        try:
            result = counting.measure(request(library, "good", timing=Timing(3, 50)))
        finally:
            done.set()
    assert result.sensors.over_current_events > 0 and not result.sensors.throttled and len(result.samples_ms) == 3
