import pytest

from tunefarm.device.agent import trial
from tunefarm.device.agent.sensors import Reading
from tunefarm.device.agent.timing import is_hopeless, take_samples
from tunefarm.device.agent.wire import Message


class Kernel:
    def __init__(self, run_ms, wake_ms=0.0):
        self.runs, self._run_ms, self._wake_ms = 0, run_ms, wake_ms

    def __call__(self, count):
        self.runs += count
        return self._wake_ms + count * self._run_ms


@pytest.mark.parametrize(
    ("run_ms", "cutoff_ms", "samples", "runs"),
    [(2, None, 3, 15), (2, 3, 3, 16), (2, 1.5, 1, 2), (5, 1.5, 1, 1), (50, None, 3, 3), (50, 60, 3, 3), (50, 40, 1, 1)],
)
def test_only_contenders_are_repeated(run_ms, cutoff_ms, samples, runs):
    kernel = Kernel(run_ms)
    assert take_samples(kernel, run_ms * 1.5, 3, 10, cutoff_ms) == [run_ms] * samples
    assert kernel.runs == runs


def test_a_tiny_kernel_does_not_lose_by_the_cost_of_starting_it():
    samples_ms = take_samples(Kernel(0.01, wake_ms=0.05), 0.5, 3, 10, cutoff_ms=0.02)
    assert samples_ms == pytest.approx([0.01] * 3, rel=0.05)


def test_a_cold_start_is_not_taken_for_a_hopeless_kernel():
    assert not is_hopeless(15, 1) and not is_hopeless(250, 100) and not is_hopeless(1e6, None)
    assert is_hopeless(400, 100)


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
    timing = {"samples": 1, "min_sample_ms": 1, "cutoff_ms": None}
    samples_ms, _, throttled = trial.Steps(board, board, True, board).sample(timing, 1, 10)
    assert (board.attempts, samples_ms, throttled) == (attempts, [pytest.approx(ms)], flagged)


def test_a_contender_is_not_dropped_for_the_time_that_its_cores_took_to_wake():
    waking_ms = [0.9]

    def run(count):
        return count * 1.0 + (waking_ms.pop() if waking_ms else 0)

    assert take_samples(run, first_ms=2.0, samples=3, min_sample_ms=10, cutoff_ms=1.25) == [1.0] * 3
