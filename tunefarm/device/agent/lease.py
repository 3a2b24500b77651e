"""One lease: the requests of a host that has the board, and their answers."""

import time
from pathlib import Path
from typing import Callable, Dict, Iterable

from tunefarm.device.agent.bundle_runs import answer_or_error, run_bundle, take_turns
from tunefarm.device.agent.deploying import DeploySteps
from tunefarm.device.agent.health import cool_down, was_throttled
from tunefarm.device.agent.link import Link
from tunefarm.device.agent.native_calls import Answer
from tunefarm.device.agent.programs import NoProgram, program_command, run_program
from tunefarm.device.agent.sensors import SensorFiles
from tunefarm.device.agent.state import AgentState
from tunefarm.device.agent.trial import COOL_LIMIT_S, Steps, TrialRun
from tunefarm.device.agent.worker import BoardFault, WorkerDied, WorkerTimeout
from tunefarm.device.shared.facts import board_facts
from tunefarm.device.shared.wire import Fields, Hangup, Message, Stream, pack_message

OPEN_LIMIT_S = 60.0


class FilesMissing(Exception):
    """With the digests that the host must send before it asks again."""


class LeaseServer:
    def __init__(self, state: AgentState, stream: Stream) -> None:
        self._state, self._cache = state, state.cache
        self._link = Link(stream)
        self._sensors = SensorFiles(state.root)
        self._deploy = DeploySteps(state, self._sensors.rail, self._link.wait)
        self._on_gpu = False
        self._requests: Dict[str, Callable[[Message], Answer]] = {
            "hello": self._hello,
            "open": self._open,
            "put": self._put,
            "sensors": self._read_sensors,
            "measure": self._measure,
            "run_bundle": self._run_bundle,
            "take_turns": self._take_turns,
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
        except FilesMissing as error:
            return {"missing": error.args}, ()
        except BoardFault as error:
            return {"fault": str(error)}, ()
        except NoProgram as error:
            return {"no_program": str(error)}, ()
        except OSError as error:
            remedy = "Free some disk space or memory there, or set XDG_CACHE_HOME to another disk."
            return {"fault": f"It cannot keep files in {self._cache.folder} or start a process: {error}. {remedy}"}, ()
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise Hangup(f"a request is malformed: {error!r}") from error

    def _require_files(self, digests: Iterable[str], libraries: Iterable[str] = ()) -> None:
        """The runtime is always needed, since any request may have to start a new worker."""
        needed = sorted({self._state.runtime, *digests})
        missing = [digest for digest in needed if not self._cache.data.holds(digest, self._link.wait)]
        missing += [digest for digest in libraries if not self._cache.libraries.holds(digest, self._link.wait)]
        if missing:
            raise FilesMissing(*missing)

    def _hello(self, _: Message) -> Answer:
        state = self._state
        facts = dict(board_facts(state.root), instance=state.instance)
        return {"silence_s": state.settings.silence_s, "facts": facts}, ()

    def _read_sensors(self, _: Message) -> Answer:
        reading = self._sensors.read()
        return dict(reading._asdict(), throttled=was_throttled(reading, reading, self._on_gpu)), ()

    def _put(self, request: Message) -> Answer:
        self._cache.data.put(request.blobs[0], {self._state.runtime, *request.fields["needed"]}, self._link.wait)
        return {}, ()

    def _open(self, request: Message) -> Answer:
        state = self._state
        state.use_runtime(request.fields["runtime"])
        self._require_files([])
        found: Fields = {"gpu": None}
        if not state.settings.cpu_only:
            try:
                found = state.worker().call(self._link.wait, OPEN_LIMIT_S, {"step": "gpu"}).fields
            except (WorkerDied, WorkerTimeout) as error:
                found["gpu_error"] = f"The process that opened the CUDA driver failed ({error}). Reboot the board."
        try:
            found.update(state.worker().call(self._link.wait, OPEN_LIMIT_S, {"step": "threads"}).fields)
        except (WorkerDied, WorkerTimeout) as error:
            raise BoardFault(f"The process that loaded the runtime failed ({error}).") from error
        self._on_gpu = found["gpu"] is not None
        return found, ()

    def _measure(self, request: Message) -> Answer:
        self._require_quiet()
        fields, libraries = request.fields, self._cache.libraries
        needed = [kernel["library"] for kernel in (fields, fields.get("incumbent")) if kernel]
        for library in request.blobs:
            libraries.put(library, needed, self._link.wait)
        self._require_files(fields["expected"], needed)
        answer = TrialRun(self._state, self._link, self._sensors, self._on_gpu, fields).measure()
        if answer[0]["outcome"] != "ok":
            libraries.drop(fields["library"])
        return answer

    def _run_bundle(self, request: Message) -> Answer:
        self._require_quiet()
        self._require_files(request.fields["files"].values())
        (folder,) = self._cache.bundle_folders([request.fields["files"]])
        steps = Steps(self._link, self._sensors, request.fields["on_gpu"], self._state.worker_for_bundle(folder))
        return answer_or_error(lambda: run_bundle(steps, folder, request), [folder])

    def _take_turns(self, request: Message) -> Answer:
        """In a process of its own, since where one puts a bundle in memory can favour it for as long as it lives."""
        self._require_quiet()
        bundles = request.fields["bundles"]
        self._require_files(digest for files in bundles for digest in files.values())
        folders = self._cache.bundle_folders(bundles)
        self._state.end_worker()
        steps = Steps(self._link, self._sensors, request.fields["on_gpu"], self._state.worker())
        try:
            return answer_or_error(lambda: take_turns(steps, folders, request), folders)
        finally:
            self._state.end_worker()

    def _require_quiet(self) -> None:
        if self._state.engines.building():
            raise BoardFault(
                "It is building a TensorRT engine, which would spoil any timing. Wait for that, or stop it with "
                "`tunefarm compare JOB --cancel`."
            )

    def _files(self, request: Message) -> Dict[str, Path]:
        self._require_files(request.fields["files"].values())
        return {name: self._cache.data.path(digest) for name, digest in request.fields["files"].items()}

    def _run_program(self, request: Message) -> Answer:
        state, fields = self._state, request.fields
        command = program_command(state.root, fields)
        files = self._files(request)
        if fields.get("engine"):
            files.update((path.name, path) for path in state.engines.folder(fields["engine"]).glob("*.engine"))
        if fields["timed"]:
            self._require_quiet()
            state.end_worker()
            cool_down(self._sensors.read, self._link.wait, time.monotonic, COOL_LIMIT_S)
        return run_program(command, files, fields, self._sensors.rail, self._link.wait), ()

    def _engine(self, request: Message) -> Answer:
        state, fields, engines = self._state, request.fields, self._state.engines
        if fields["action"] == "cancel":
            key = fields.get("key") or engines.building()
            if key:
                engines.cancel(key)
            return {"cancelled": bool(key)}, ()
        if engines.look(fields["key"])["state"] == "absent":
            command = program_command(state.root, fields)
            files = self._files(request)
            # The build needs all of a small board's memory.
            state.end_worker()
            engines.start(fields["key"], command, files)
            return dict(engines.look(fields["key"]), started=True), ()
        return engines.look(fields["key"]), ()
