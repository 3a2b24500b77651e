"""One lease: the requests of a host that has the board, and their answers."""

import time
from pathlib import Path
from typing import Callable, Dict, List

from tunefarm.device.agent.deploying import DeploySteps
from tunefarm.device.agent.facts import board_facts
from tunefarm.device.agent.health import cool_down, was_throttled
from tunefarm.device.agent.link import Link
from tunefarm.device.agent.native_calls import Answer
from tunefarm.device.agent.programs import NoProgram, program_command, run_program
from tunefarm.device.agent.sensors import SensorFiles
from tunefarm.device.agent.station import Station
from tunefarm.device.agent.trial import COOL_LIMIT_S, Steps, TrialRun, run_bundle_steps
from tunefarm.device.agent.wire import Fields, Hangup, Message, Stream, pack_message
from tunefarm.device.agent.worker import BoardFault, WorkerDied, WorkerTimeout

OPEN_LIMIT_S = 60.0


class LeaseServer:
    def __init__(self, station: Station, stream: Stream) -> None:
        self._station, self._cache = station, station.cache
        self._link = Link(stream)
        self._sensors = SensorFiles(station.root)
        self._deploy = DeploySteps(station, self._sensors.rail, self._link.wait)
        self._on_gpu = False
        self._requests: Dict[str, Callable[[Message], Answer]] = {
            "hello": self._hello,
            "open": self._open,
            "put": self._put,
            "sensors": self._read_sensors,
            "measure": self._measure,
            "run_bundle": self._run_bundle,
            "run_program": self._run_program,
            "engine": self._engine,
            "deploy": lambda request: (self._deploy.answer(request), ()),
        }

    def serve(self) -> str:
        """Answers until the host is gone, and says why it is."""
        try:
            while True:
                self._link.reply(pack_message(*self._answer(self._link.receive())))
        except Hangup as error:
            return str(error)
        finally:
            self._deploy.close()

    def _answer(self, request: Message) -> Answer:
        try:
            return self._requests[request.fields["request"]](request)
        except BoardFault as error:
            return {"fault": str(error)}, ()
        except NoProgram as error:
            return {"no_program": str(error)}, ()
        except OSError as error:
            remedy = "Free some disk space or memory there, or set XDG_CACHE_HOME to another disk."
            return {"fault": f"It cannot keep files in {self._cache.folder} or start a process: {error}. {remedy}"}, ()
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise Hangup(f"a request is malformed: {error!r}") from error

    def _missing(self, digests: List[str]) -> List[str]:
        """The runtime is always needed, since any request may have to start a new worker."""
        needed = sorted({self._station.runtime, *digests})
        return [digest for digest in needed if not self._cache.data.holds(digest, self._link.wait)]

    def _hello(self, _: Message) -> Answer:
        station = self._station
        facts = dict(board_facts(station.root), instance=station.instance)
        return {"silence_s": station.settings.silence_s, "facts": facts}, ()

    def _read_sensors(self, _: Message) -> Answer:
        reading = self._sensors.read()
        return dict(reading._asdict(), throttled=was_throttled(reading, reading, self._on_gpu)), ()

    def _put(self, request: Message) -> Answer:
        self._cache.data.put(request.blobs[0], {self._station.runtime, *request.fields["needed"]}, self._link.wait)
        return {}, ()

    def _open(self, request: Message) -> Answer:
        station = self._station
        station.use_runtime(request.fields["runtime"])
        missing = self._missing([])
        if missing:
            return {"missing": missing}, ()
        found: Fields = {"gpu": None}
        if not station.settings.cpu_only:
            try:
                found = station.worker().call(self._link.wait, OPEN_LIMIT_S, {"step": "gpu"}).fields
            except (WorkerDied, WorkerTimeout) as error:
                found["gpu_error"] = f"The process that opened the CUDA driver failed ({error}). Reboot the board."
        try:
            found.update(station.worker().call(self._link.wait, OPEN_LIMIT_S, {"step": "threads"}).fields)
        except (WorkerDied, WorkerTimeout) as error:
            raise BoardFault(f"The process that loaded the runtime failed ({error}).") from error
        self._on_gpu = found["gpu"] is not None
        return found, ()

    def _measure(self, request: Message) -> Answer:
        self._require_quiet()
        fields, libraries = request.fields, self._cache.libraries
        if request.blobs:
            libraries.put(request.blobs[0], (), self._link.wait)
        missing = self._missing(fields["expected"])
        if not libraries.holds(fields["library"], self._link.wait):
            missing.append(fields["library"])
        if missing:
            return {"missing": missing}, ()
        answer = TrialRun(self._station, self._link, self._sensors, self._on_gpu, fields).measure()
        if answer[0]["outcome"] != "ok":
            libraries.drop(fields["library"])
        return answer

    def _run_bundle(self, request: Message) -> Answer:
        self._require_quiet()
        missing = self._missing(list(request.fields["files"].values()))
        if missing:
            return {"missing": missing}, ()
        folder = self._cache.bundle_folder(request.fields["files"])
        steps = Steps(self._link, self._sensors, request.fields["on_gpu"], self._station.worker_for_bundle(folder))
        return run_bundle_steps(steps, folder, request)

    def _require_quiet(self) -> None:
        if self._station.engines.building():
            raise BoardFault(
                "It is building a TensorRT engine, which would spoil any timing. Wait for that, or stop it with "
                "`tunefarm compare JOB --cancel`."
            )

    def _files(self, request: Message) -> Dict[str, Path]:
        return {name: self._cache.data.path(digest) for name, digest in request.fields["files"].items()}

    def _run_program(self, request: Message) -> Answer:
        station, fields = self._station, request.fields
        command, missing = program_command(station.root, fields), self._missing(list(fields["files"].values()))
        if missing:
            return {"missing": missing}, ()
        files = self._files(request)
        if fields.get("engine"):
            files.update((path.name, path) for path in station.engines.folder(fields["engine"]).glob("*.engine"))
        if fields["timed"]:
            self._require_quiet()
            station.end_worker()
            cool_down(self._sensors.read, self._link.wait, time.monotonic, COOL_LIMIT_S)
        return run_program(command, files, fields, self._sensors.rail, self._link.wait), ()

    def _engine(self, request: Message) -> Answer:
        station, fields, engines = self._station, request.fields, self._station.engines
        if fields["action"] == "cancel":
            key = fields.get("key") or engines.building()
            if key:
                engines.cancel(key)
            return {"cancelled": bool(key)}, ()
        if engines.look(fields["key"])["state"] == "absent":
            command, missing = program_command(station.root, fields), self._missing(list(fields["files"].values()))
            if missing:
                return {"missing": missing}, ()
            # The build needs all of a small board's memory.
            station.end_worker()
            engines.start(fields["key"], command, self._files(request))
            return dict(engines.look(fields["key"]), started=True), ()
        return engines.look(fields["key"]), ()
