from types import SimpleNamespace

import pytest

from tunefarm.device.agent import timing, trial
from tunefarm.device.agent.sensors import Reading
from tunefarm.device.shared.wire import Message


class Board:
    """Its clock follows the kernels that it runs. `slowdown(now_ms)` is its speed's course."""

    def __init__(self, monkeypatch, slowdown=lambda _: 1):
        self.now_ms, self.order, self._slowdown = 0.0, [], slowdown
        monkeypatch.setattr(timing, "time", SimpleNamespace(monotonic=lambda: self.now_ms / 1000))

    def kernel(self, name, run_ms):
        def run(count):
            took_ms = count * run_ms * self._slowdown(self.now_ms)
            self.now_ms += took_ms
            self.order += [name] * count
            return took_ms

        return run


@pytest.mark.parametrize(
    "slowdown",
    [lambda ms: 1 + ms / 200, lambda ms: 3 if 20 < ms < 26 else 1, lambda ms: 40 if 5 < ms < 6.5 else 1],
    ids=["heat", "a burst", "a stall"],
)
def test_a_boards_changes_of_speed_leave_the_ratio_alone(monkeypatch, slowdown):
    board = Board(monkeypatch, slowdown)
    _, ratios = timing.samples_in_pairs(board.kernel("C", 0.97), board.kernel("I", 1), 3, 10)
    assert ratios == pytest.approx([0.97] * 3, abs=0.005)
    assert "".join(board.order).startswith("II" + "CIIC" * 5)


@pytest.mark.parametrize(
    ("run_ms", "incumbent_ms", "samples", "runs"),
    [(1, 1, 3, 35), (1.2, 1, 1, 12), (2, 1, 1, 2), (99, 1, 1, 1), (600, 700, 1, 2)],
)
def test_only_contenders_are_repeated(monkeypatch, run_ms, incumbent_ms, samples, runs):
    board = Board(monkeypatch)
    found = timing.samples_in_pairs(board.kernel("C", run_ms), board.kernel("I", incumbent_ms), 3, 10)
    assert found == (pytest.approx([run_ms] * samples), pytest.approx([run_ms / incumbent_ms] * samples))
    assert board.order.count("C") == runs


def test_a_contender_is_not_dropped_for_the_time_that_its_cores_took_to_wake(monkeypatch):
    board = Board(monkeypatch, lambda ms: 5 if ms == 2 else 1)
    assert timing.samples_in_pairs(board.kernel("C", 1), board.kernel("I", 1), 3, 10)[1] == [1] * 3


def test_a_kernel_alone_fills_each_sample_and_a_very_slow_one_gets_one(monkeypatch):
    board = Board(monkeypatch)
    assert timing.samples_alone(board.kernel("quick", 2), 3, 3, 10) == [2] * 3 and board.order.count("quick") == 15
    assert timing.samples_alone(board.kernel("slow", 600), 600, 3, 10) == [600]


class ScriptedBoard:
    """Stands in for a hot GPU, its sensors and the worker on it: 1 ms a run at the full clock, 1.8 when throttled."""

    def __init__(self, throttled_attempts):
        self.attempts, self._throttled_attempts, self._mhz = 0, throttled_attempts, 76.8

    def read(self):
        return Reading(60, 97, self._mhz, 921.6)

    def wait(self, *_):
        raise AssertionError("the board is cool")

    def call(self, wait, limit_s, request, blobs):
        if request["step"] == "run":
            self._mhz = 921.6
            return Message({}, [])
        assert self._mhz == 921.6
        self.attempts += 1
        self._mhz = 512.0 if self.attempts <= self._throttled_attempts else 921.6
        return Message({"samples_ms": [921.6 / self._mhz]}, [])


@pytest.mark.parametrize(("bad", "attempts", "ms", "flagged"), [(0, 1, 1, False), (2, 3, 1, False), (9, 3, 1.8, True)])
def test_what_was_timed_while_throttled_is_timed_again(bad, attempts, ms, flagged):
    board = ScriptedBoard(bad)
    answer, sensors = trial.Steps(board, board, True, board).timed(10, "sample")
    assert (board.attempts, answer["samples_ms"], sensors["throttled"]) == (attempts, [pytest.approx(ms)], flagged)
