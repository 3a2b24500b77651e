"""One trial, step by step, each step under its own time limit."""

import time
from contextlib import contextmanager
from typing import Dict, Iterator, Sequence, Tuple

from tunefarm.device.agent.health import cool_down, warm_up, was_throttled
from tunefarm.device.agent.link import Link
from tunefarm.device.agent.sensors import Reading, SensorFiles
from tunefarm.device.agent.state import AgentState
from tunefarm.device.agent.worker import BoardFault, Worker, WorkerDied, WorkerTimeout
from tunefarm.device.onboard.native import COMPILE_FAILED, NO_GPU, NO_MEMORY
from tunefarm.device.onboard.tensors import BundleError
from tunefarm.device.shared.wire import Bytes, Fields, Message

COMPILE_LIMIT_S = 120.0
PREPARE_LIMIT_S = 120.0
COOL_LIMIT_S = 60.0
SPIN_MS = 50.0
TIMING_ATTEMPTS = 3


class Steps:
    """Drives a worker, keeps the board fit for timing, and accounts for the time."""

    def __init__(self, link: Link, sensors: SensorFiles, on_gpu: bool, worker: Worker) -> None:
        self.worker, self.on_gpu = worker, on_gpu
        self.phases_s: Dict[str, float] = {}
        self.current = ""
        self._link, self._sensors = link, sensors

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self.current, started = name, time.monotonic()
        try:
            yield
        finally:
            self.phases_s[name] = self.phases_s.get(name, 0.0) + time.monotonic() - started

    def call(self, phase: str, limit_s: float, step: str, *blobs: Bytes, **fields: object) -> Message:
        with self.phase(phase):
            return self.worker.call(self._link.wait, limit_s, dict(fields, step=step), blobs)

    def cool(self) -> Reading:
        left_s = COOL_LIMIT_S - self.phases_s.get("cool", 0.0)
        with self.phase("cool"):
            return cool_down(self._sensors.read, self._link.wait, time.monotonic, left_s)

    def timed(self, limit_s: float, step: str, **fields: object) -> Tuple[Fields, Fields]:
        """The step's answer, and the sensors after it. It is taken again if the board was throttled meanwhile."""

        def spin() -> None:
            self.call("warm", limit_s + 3 * SPIN_MS / 1000, "run", fill_ms=SPIN_MS)

        for attempt in range(TIMING_ATTEMPTS):
            if attempt:
                self.cool()
            before = warm_up(self._sensors.read, spin, time.monotonic) if self.on_gpu else self._sensors.read()
            answer = self.call("run", limit_s, step, **fields).fields
            after = self._sensors.read()
            throttled = was_throttled(before, after, self.on_gpu)
            if not throttled:
                break
        return answer, dict(after._asdict(), throttled=throttled)


class TrialRun:
    def __init__(self, state: AgentState, link: Link, sensors: SensorFiles, on_gpu: bool, request: Fields) -> None:
        self._state, self._sensors, self._request = state, sensors, request
        self._steps = Steps(link, sensors, on_gpu, state.worker_for_kernel())

    def measure(self) -> Tuple[Fields, Sequence[Bytes]]:
        # An earlier kernel may have passed its own check and yet damaged the operands or the heap that it left behind.
        inherited = self._steps.worker.kernels_run > 0 or self._steps.worker.bundle is not None
        events_before = self._sensors.over_current_events()
        result, doubtful = self._attempt()
        if inherited and doubtful:
            self._steps.worker = self._state.worker()
            result, _ = self._attempt()
        if "sensors" not in result:
            result["sensors"] = self._sensors.read()._asdict()
        # Some boards count these all the time, so they are reported and never a reason to time again.
        events_after = self._sensors.over_current_events()
        if events_before is not None and events_after is not None:
            result["over_current_events"] = events_after - events_before
        return dict(result, phases_s=self._steps.phases_s), ()

    def _attempt(self) -> Tuple[Fields, bool]:
        """The result, and whether it is a failure that the worker's past could explain."""
        steps = self._steps
        steps.worker.kernels_run += 1
        try:
            result = self._check_and_time()
        except WorkerTimeout as error:
            outcome = "build_timeout" if steps.current == "compile" else "run_timeout"
            doing = {"compile": "Compiling on the board", "prepare": "Making the inputs"}.get(
                steps.current, "The kernel"
            )
            return {"outcome": outcome, "error": f"{doing} was stopped: {error}."}, False
        except WorkerDied as error:
            return {"outcome": "run_error", "error": f"The kernel's process {error}.", "killed": error.killed}, True
        except BundleError as error:
            if error.status == NO_GPU and steps.on_gpu:
                raise BoardFault(f"The GPU no longer opens: {error}") from error
            outcome = "build_error" if error.status == COMPILE_FAILED else "run_error"
            return {"outcome": outcome, "error": str(error)}, error.status == NO_MEMORY
        if result["outcome"] != "ok":
            steps.worker.end()
        return result, result["outcome"] != "ok"

    def _check_and_time(self) -> Fields:
        steps, request, cache = self._steps, self._request, self._state.cache
        kernels = [request, request["incumbent"]] if request.get("incumbent") else [request]
        paths = [str(cache.libraries.path(kernel["library"])) for kernel in kernels]
        steps.call("compile", COMPILE_LIMIT_S, "load", paths=paths, kernel=request["kernel"])
        inputs = [kernel["inputs"] for kernel in kernels]
        steps.call(
            "prepare", PREPARE_LIMIT_S, "prepare", inputs=inputs, outputs=request["outputs"], on_gpu=steps.on_gpu
        )
        steps.cool()
        first_ms = steps.call("run", request["timeout_s"], "run", fill_ms=0).fields["run_ms"]
        references = [str(cache.data.path(digest)) for digest in request["expected"]]
        errors = steps.call("check", PREPARE_LIMIT_S, "compare", paths=references).fields["errors"]
        for index, error in enumerate(errors):
            if not error <= request["tolerance"]:
                return {"outcome": "wrong_result", "error": describe_mismatch(index, error, request["tolerance"])}
        timing = request["timing"]
        if not timing["samples"]:
            return {"outcome": "ok", "samples_ms": [first_ms]}
        planned_s = len(kernels) * (timing["samples"] + 2) * max(first_ms, timing["min_sample_ms"]) / 1000
        samples, sensors = steps.timed(request["timeout_s"] + 3 * planned_s, "sample", **timing)
        return dict(samples, outcome="ok", sensors=sensors)


def describe_mismatch(index: int, error: float, tolerance: float) -> str:
    if error == float("inf"):
        return f"Output {index} has elements that were never written, or are not finite."
    return f"Output {index} is off by {error:.2g} of the reference's largest value; the limit is {tolerance:g}."
