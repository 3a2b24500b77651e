"""Stand-ins for hardware that we lack: boards whose timings come from a formula, and builds that compile nothing.

The tracker, the schedule spaces, the search, the store and the whole loop are the real ones.
"""

import json
import socket
import struct
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np

from tunefarm.boards.session.connect import why_no_board
from tunefarm.boards.tvm_rpc import tracker
from tunefarm.boards.tvm_rpc.handshake import receive_int, receive_sized, sized
from tunefarm.compiler.graph.definition import definition_of
from tunefarm.compiler.graph.plan import read_plan
from tunefarm.compiler.variants.known_answers import known_answer_task
from tunefarm.compiler.variants.registry import traits_of
from tunefarm.compiler.variants.space import space_for
from tunefarm.core.device import Cpu, Device, tvm_version
from tunefarm.core.errors import BoardLost, NoBoard
from tunefarm.core.operands import PackedAxis, Packing
from tunefarm.core.program import SelfTest
from tunefarm.core.runner import Board, Check, Checks, Expected, Measurement, Sensors, Turns
from tunefarm.core.tuning import Build, KernelCode, Outcome
from tunefarm.farm.builders import calls
from tunefarm.farm.builders.local import Builders
from tunefarm.farm.tuning.loop import Parts

DEVICE = Device(
    "synthetic board",
    Cpu("aarch64-linux-gnu", "cortex-a57", 4, "2.27", ("+neon",)),
    simulated=True,
    tvm_version=tvm_version(),
)
FLAT = Expected(b"flat")


def true_ms(task, schedule):
    """Each setting costs a fixed factor of its own, so there is something to learn."""
    factor = 1.0
    for setting in (schedule.variant, *sorted(schedule.knobs.items())):
        factor *= 1 + zlib.crc32(repr(setting).encode()) % 1000 / 2000
    return (1 + task.flops / 1e8) * factor


def planted_gain(task, schedule):
    """For tests that need a gain whatever the search picks: each other schedule takes under half the default's time."""
    return 4.0 if schedule == space_for(task, DEVICE).default() else 2 - 1 / true_ms(task, schedule)


def _packings(task, schedule, device):
    """Of the real size, with no layout."""
    definition, traits = definition_of(task), traits_of(task, schedule, device)
    if not (traits and traits.added_weights):
        return {}
    weights = definition.argument(next(iter(definition.convolutions)))
    return {weights.name: Packing((weights.size,), (PackedAxis(weights.size + traits.added_weights, 0, 1),))}


def _kernel(library):
    """Real code, from a saved results folder, takes a millisecond."""
    return json.loads(library) if library.startswith(b"{") else {"name": "real", "ms": 1.0}


class SyntheticBuilders(Builders):
    def __init__(self, workers=2, build_s=0.0, sabotage=None, ms=true_ms):
        self.workers, self._build_s, self._sabotage, self._ms = workers, build_s, sabotage, ms
        self._threads = ThreadPoolExecutor(workers)

    def submit(self, fn, /, *args):
        call = partial(fn, *args)
        return self._threads.submit(getattr(self, call.func.__name__), *call.args)

    def shutdown(self, wait=True, *, cancel_futures=False):
        self._threads.shutdown(wait, cancel_futures=cancel_futures)

    def build_candidate(self, task, schedule, device):
        time.sleep(self._build_s)
        if self._sabotage and task != known_answer_task():
            self._sabotage(task, schedule)
        name = f"{task.workload}-{schedule.hash}"
        library = json.dumps({"name": name, "ms": self._ms(task, schedule)}).encode()
        code = KernelCode(task.kernel, library, packings=_packings(task, schedule, device))
        return Build(code, library, "variant", "[]", {"build": self._build_s})

    def link_kept(self, code, device):
        return Build(code, code.host_object)

    def checks_of(self, task):
        return Checks(Check({}, (), (), 0), Check({}, (), (FLAT,), 0))

    float_offer = staticmethod(calls.float_offer)
    keep_in_float = staticmethod(calls.keep_in_float)

    def write_bundle(self, source, kernels, timing, folder):
        """The bundle is only a list of calls, with their times."""
        folder.mkdir(parents=True)
        by_workload = {task.workload: (task, one) for task, one in kernels.items()}
        listed = [by_workload[call.workload] for call in read_plan(source.plan).taking(by_workload).calls]
        timed = [{"kernel": task.kernel, **_kernel(one.code.host_object)} for task, one in listed]
        (folder / "graph.json").write_text(
            json.dumps({"calls": timed, "seeded": source.seeded, "memory": {"bytes": 1000}})
        )
        return SelfTest({}, {"output": np.ones(1)}, 0)


class SyntheticBoard:
    """`behave(board, name)` sees each candidate first, and may return a Measurement or raise BoardLost."""

    def __init__(self, name, device=DEVICE, trial_s=0.0, slowdown=1.0, behave=None):
        self.board = Board(name, name, name, "agent", device, is_host=False)
        self.trial_s, self.slowdown, self.behave = trial_s, slowdown, behave
        self.requests, self.busy = [], []
        self.register, self.wrong_when_flat = None, set()

    def in_model_ms(self, call):
        return call["ms"] * self.slowdown

    def take_turns(self, folders, inputs, span_ms, each_call):
        found = []
        for folder in folders:
            times_ms = [self.in_model_ms(call) for call in json.loads((folder / "graph.json").read_text())["calls"]]
            found.append(Turns({"output": np.ones(1)}, np.array([times_ms if each_call else [sum(times_ms)]])))
        return found

    def measure(self, request):
        kernel = _kernel(request.library)
        if FLAT in request.expected:
            return Measurement(Outcome.WRONG_RESULT if kernel["name"] in self.wrong_when_flat else Outcome.OK, (1.0,))
        if request.kernel != known_answer_task().kernel:
            started = time.monotonic()
            if self.behave and (result := self.behave(self, kernel["name"])):
                return result
            time.sleep(self.trial_s)
            self.requests.append((kernel["name"], request.timing, request.timeout_s))
            self.busy.append((started, time.monotonic()))
        samples = max(1, request.timing.samples)
        ratios = (kernel["ms"] / _kernel(request.incumbent.library)["ms"],) * samples if request.incumbent else ()
        return Measurement(Outcome.OK, (kernel["ms"] * self.slowdown,) * samples, ratios=ratios)


class _Lease:
    def __init__(self, source, lease_s):
        self._source, self.board = source, source.board
        self._ends_s = time.monotonic() + lease_s
        self._open = threading.Lock()

    def lease_left_s(self):
        return self._ends_s - time.monotonic()

    def sensors(self):
        return Sensors()

    def measure(self, request):
        if self._open.locked():
            raise BoardLost("The lease was closed.")
        return self._source.measure(request)

    def take_turns(self, folders, inputs, span_ms, each_call=False):
        return self._source.take_turns(folders, inputs, span_ms, each_call)

    def close(self):
        if self._open.acquire(blocking=False):
            with suppress(OSError):
                self._source.register()


class SyntheticFarm:
    """Registers its boards with a real tracker, and takes their leases from it."""

    def __init__(self, address, key):
        self.address, self.key = address, key
        self._boards, self._sockets = {}, []

    def add(self, board):
        sock = socket.create_connection(self.address)
        self._sockets.append(sock)
        sock.sendall(struct.pack("<i", 0x2F271))
        receive_int(sock, time.monotonic() + 10)
        port = len(self._sockets)
        self._boards[port] = board

        def tell(*message):
            sock.sendall(sized(json.dumps(message).encode()))
            receive_sized(sock, 1 << 16, time.monotonic() + 10)

        tell(5, {"key": f"server:{self.key}", "addr": ["127.0.0.1", port]})
        board.register = lambda: tell(3, self.key, (port, f"{self.key}:{time.monotonic_ns()}"), None)
        board.register()
        return board

    def connect(self, place, *, lease_s, wait_s, stop):
        grant = tracker.request(place.tracker, place.key, wait_s, stop)
        if grant is None:
            raise NoBoard(why_no_board(place.key, place.tracker, tracker.summary(place.tracker)))
        return _Lease(self._boards[grant.address.port], lease_s)

    def parts(self, **building):
        return Parts(self.connect, partial(SyntheticBuilders, **building))

    def close(self):
        for sock in self._sockets:
            sock.close()
