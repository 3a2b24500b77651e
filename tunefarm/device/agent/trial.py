"""One trial or one run of a bundle, step by step, each step under its own time limit."""

import time
from contextlib import contextmanager
from pathlib import Path
from typing import Dict, Iterator, List, Sequence, Tuple

from tunefarm.device.agent.health import clock_is_up, cool_down, warm_up, was_throttled
from tunefarm.device.agent.link import Link
from tunefarm.device.agent.native import COMPILE_FAILED, NO_GPU, NO_MEMORY, NativeError
from tunefarm.device.agent.sensors import Reading, SensorFiles
from tunefarm.device.agent.station import Station
from tunefarm.device.agent.timing import is_hopeless
from tunefarm.device.agent.wire import Bytes, Fields, Message
from tunefarm.device.agent.worker import BoardFault, Worker, WorkerDied, WorkerTimeout

COMPILE_LIMIT_S = 120.0
PREPARE_LIMIT_S = 120.0
BUNDLE_LOAD_LIMIT_S = 1800.0
"""A bundle that holds only source compiles every kernel on the board."""
BUNDLE_RUN_LIMIT_S = 600.0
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

    def sample(self, timing: Fields, run_ms: float, timeout_s: float) -> Tuple[List[float], Reading, bool]:
        """The samples, the reading after them, and whether even the last attempt was throttled."""
        planned_s = (timing["samples"] + 1) * max(run_ms, timing["min_sample_ms"]) / 1000

        def spin() -> None:
            self.call("warm", timeout_s + 3 * SPIN_MS / 1000, "run", fill_ms=SPIN_MS)

        for attempt in range(TIMING_ATTEMPTS):
            if attempt:
                self.cool()
            before = warm_up(self._sensors.read, spin, time.monotonic) if self.on_gpu else self._sensors.read()
            samples_ms = self.call("run", timeout_s + 3 * planned_s, "sample", **timing).fields["samples_ms"]
            after = self._sensors.read()
            if not was_throttled(before, after, self.on_gpu):
                return samples_ms, after, False
        return samples_ms, after, True


class TrialRun:
    def __init__(self, station: Station, link: Link, sensors: SensorFiles, on_gpu: bool, request: Fields) -> None:
        self._station, self._sensors, self._request = station, sensors, request
        self._steps = Steps(link, sensors, on_gpu, station.worker_for_kernel())

    def measure(self) -> Tuple[Fields, Sequence[Bytes]]:
        # An earlier kernel may have passed its own check and yet damaged the operands or the heap that it left behind.
        inherited = self._steps.worker.kernels_run > 0 or self._steps.worker.bundle is not None
        events_before = self._sensors.over_current_events()
        result, doubtful = self._attempt()
        if inherited and doubtful:
            self._steps.worker = self._station.worker()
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
        except NativeError as error:
            if error.status == NO_GPU and steps.on_gpu:
                raise BoardFault(f"The GPU no longer opens: {error}") from error
            outcome = "build_error" if error.status == COMPILE_FAILED else "run_error"
            return {"outcome": outcome, "error": str(error)}, error.status == NO_MEMORY
        if result["outcome"] != "ok":
            steps.worker.end()
        return result, result["outcome"] != "ok"

    def _check_and_time(self) -> Fields:
        steps, request, cache = self._steps, self._request, self._station.cache
        library = str(cache.libraries.path(request["library"]))
        steps.call("compile", COMPILE_LIMIT_S, "load", path=library, kernel=request["kernel"])
        tensors = {"inputs": request["inputs"], "outputs": request["outputs"], "on_gpu": steps.on_gpu}
        steps.call("prepare", PREPARE_LIMIT_S, "prepare", **tensors)
        before = steps.cool()
        first_ms = steps.call("run", request["timeout_s"], "run", fill_ms=0).fields["run_ms"]
        after = self._sensors.read()
        references = [str(cache.data.path(digest)) for digest in request["expected"]]
        errors = steps.call("check", PREPARE_LIMIT_S, "compare", paths=references).fields["errors"]
        for index, error in enumerate(errors):
            if not error <= request["tolerance"]:
                return {"outcome": "wrong_result", "error": describe_mismatch(index, error, request["tolerance"])}
        fit = (clock_is_up(before) or not steps.on_gpu) and not was_throttled(before, after, steps.on_gpu)
        if fit and is_hopeless(first_ms, request["timing"]["cutoff_ms"]):
            return {"outcome": "ok", "samples_ms": [first_ms], "sensors": after._asdict()}
        samples_ms, after, throttled = steps.sample(request["timing"], first_ms, request["timeout_s"])
        return {"outcome": "ok", "samples_ms": samples_ms, "sensors": dict(after._asdict(), throttled=throttled)}


def describe_mismatch(index: int, error: float, tolerance: float) -> str:
    if error == float("inf"):
        return f"Output {index} has elements that were never written, or are not finite."
    return f"Output {index} is off by {error:.2g} of the reference's largest value; the limit is {tolerance:g}."


def run_bundle_steps(steps: Steps, folder: Path, request: Message) -> Tuple[Fields, Sequence[Bytes]]:
    try:
        if steps.worker.bundle != folder:
            steps.call("compile", BUNDLE_LOAD_LIMIT_S, "load_bundle", folder=str(folder))
            steps.worker.bundle = folder
        steps.call("prepare", PREPARE_LIMIT_S, "prepare_bundle", *request.blobs, names=request.fields["names"])
        if request.fields["repeat"]:
            steps.cool()
        first_ms = steps.call("run", BUNDLE_RUN_LIMIT_S, "run", fill_ms=0).fields["run_ms"]
        outputs = steps.call("check", PREPARE_LIMIT_S, "bundle_outputs")
        timing = {"samples": request.fields["repeat"], "min_sample_ms": 0, "cutoff_ms": None}
        samples_ms = steps.sample(timing, first_ms, BUNDLE_RUN_LIMIT_S)[0] if request.fields["repeat"] else []
        answer = dict(outputs.fields, samples_ms=samples_ms, memory_bytes=steps.worker.peak_bytes(steps.on_gpu))
        rounds = request.fields.get("profile")
        if rounds:
            limit_s = BUNDLE_RUN_LIMIT_S + 6 * rounds * first_ms / 1000
            answer["profile"] = steps.call("run", limit_s, "profile", rounds=rounds).fields
        if request.fields.get("energy"):
            answer["energy"] = steps.call("run", BUNDLE_RUN_LIMIT_S, "energy").fields
        if request.fields.get("check_picture"):
            answer.update(steps.call("check", BUNDLE_RUN_LIMIT_S, "picture_error").fields)
    except WorkerTimeout as error:
        return {"error": f"The bundle was stopped: {error}."}, ()
    except WorkerDied as error:
        return {"error": f"The bundle's process {error}.", "killed": error.killed}, ()
    except NativeError as error:
        return {"error": str(error).replace(f"{folder}: ", "").replace(f"{folder}/", ""), "status": error.status}, ()
    return answer, outputs.blobs
