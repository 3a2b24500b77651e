"""The Runner: one lease of a board that runs the agent, by itself or under a stock TVM server."""

import hashlib
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from tunefarm.boards.catalog.description import Facts, Probed, describe_board, describe_cpu
from tunefarm.boards.session.bundle_files import BundleFiles
from tunefarm.boards.session.conversation import Conversation
from tunefarm.core.arrays import Array
from tunefarm.core.errors import BoardLost, BoardRefused, InputError, OutOfRange, TunefarmError, Untrusted
from tunefarm.core.operands import Operand
from tunefarm.core.runner import Board, BundleRun, Measurement, MeasureRequest, Sensors, Transport
from tunefarm.core.tuning import Outcome
from tunefarm.device.agent.asking import Files, FilesLost, ask_supplying
from tunefarm.device.agent.native import OVERFLOW
from tunefarm.device.agent.wire import Bytes, Fields, Message
from tunefarm.target.runtime import runtime_library

_USER_ERRORS = (1, 2, 3)
"""The runtime's statuses for a bad argument, a damaged bundle, and a bundle for another machine."""
_REMEMBERED_LIBRARIES = 8


def _operand_fields(operand: Operand) -> Fields:
    """What `asdict` gives, without its deep copy of every number, which each trial would pay for."""
    if operand.packing is None:
        return vars(operand)
    axes = [vars(axis) for axis in operand.packing.axes]
    return {**vars(operand), "packing": {**vars(operand.packing), "axes": axes}}


def distrust(address: str) -> Untrusted:
    return Untrusted(
        f"{address} is a stock TVM server, which anyone can pose as, so it gets none of your weights or pictures. "
        "Run the file from `tunefarm agent` there, or add --trust-stock-servers if you trust the whole network.",
        address,
    )


class BoardClient:
    """Takes the transport over. BoardRefused from any method means a fault of the board itself, such as a full disk.

    All that goes to a board passes `ask`, or is a trial, whose inputs are seeds. So this is where a board that is not
    `trusted` is kept from the user's data, whoever the caller is.
    """

    def __init__(
        self, transport: Transport, address: str, kind: Literal["agent", "stock"], lease_s: float, trusted: bool = False
    ) -> None:
        self._trusted = trusted
        self._address = str(address)
        self._ends_at = time.monotonic() + lease_s
        self._conversation = Conversation(transport, self._address)
        self._libraries: deque[str] = deque(maxlen=_REMEMBERED_LIBRARIES)
        self._bundles: dict[Path, BundleFiles] = {}
        try:
            self._board = self._open(kind)
        except BaseException:
            self.close()
            raise

    @property
    def board(self) -> Board:
        return self._board

    def lease_left_s(self) -> float:
        return max(0.0, self._ends_at - time.monotonic())

    def sensors(self) -> Sensors:
        answer = self._ask({"request": "sensors"})
        with self._understanding():
            return Sensors(**answer.fields)

    def measure(self, request: MeasureRequest) -> Measurement:
        if request.expected and len(request.expected) != len(request.outputs):
            raise ValueError(f"{len(request.outputs)} outputs cannot be checked by {len(request.expected)} references")
        library = hashlib.sha256(request.library).hexdigest()
        fields = {
            "request": "measure",
            "library": library,
            "kernel": request.kernel,
            "inputs": [
                {**_operand_fields(operand), "reuse_bytes": request.reuse_bytes.get(position, 0)}
                for position, operand in enumerate(request.inputs)
            ],
            "outputs": [vars(output) for output in request.outputs],
            "expected": [expected.digest for expected in request.expected],
            "tolerance": request.tolerance,
            "timing": vars(request.timing),
            "timeout_s": request.timeout_s,
        }
        answer = self._ask(fields) if library in self._libraries else None
        if answer is None or "missing" in answer.fields:
            references = {expected.digest: partial(bytes, expected.data) for expected in request.expected}
            self._libraries.append(library)
            answer = self.ask(fields, [request.library], references, public=True)
        with self._understanding():
            found = answer.fields
            return Measurement(
                Outcome(found["outcome"]),
                tuple(map(float, found.get("samples_ms", ()))),
                found.get("error"),
                Sensors(**found["sensors"], over_current_events=found.get("over_current_events")),
                dict(found["phases_s"]),
                bool(found.get("killed")),
            )

    def run_bundle(
        self, folder: Path, inputs: Mapping[str, Array], repeat: int, *, profile: int = 0, energy: bool = False
    ) -> BundleRun:
        if folder not in self._bundles or not self._bundles[folder].is_current():
            self._bundles[folder] = BundleFiles(folder)
        bundle = self._bundles[folder]
        tensors = bundle.input_bytes(inputs)
        fields = {
            "request": "run_bundle",
            "files": bundle.digests,
            "on_gpu": bundle.on_gpu,
            "names": list(tensors),
            "repeat": repeat,
            "profile": profile,
            "energy": energy,
        }
        files = {digest: partial(bundle.read, digest) for digest in bundle.digests.values()}
        public = not self._trusted and bundle.is_seeded(tensors)
        answer = self.ask(fields, list(tensors.values()), files, public=public)
        with self._understanding():
            if answer.fields.get("killed"):
                raise BoardLost(f"{folder} was stopped on {self._board.name}: {answer.fields['error']}")
            if answer.fields.get("status") == OVERFLOW:
                raise OutOfRange(answer.fields["error"])
            if "error" in answer.fields:
                kind = InputError if answer.fields.get("status") in _USER_ERRORS else TunefarmError
                raise kind(f"{folder} does not run on {self._board.name}: {answer.fields['error']}")
            outputs = {
                port["name"]: np.frombuffer(data, port["dtype"]).reshape(port["shape"]).copy()
                for port, data in zip(answer.fields["outputs"], answer.blobs, strict=True)
            }
            extras = {
                name: answer.fields[name] for name in ("memory_bytes", "energy", "profile") if name in answer.fields
            }
            return BundleRun(outputs, tuple(map(float, answer.fields["samples_ms"])), **extras)

    def ask(self, fields: Fields, blobs: Sequence[Bytes], files: Files, *, public: bool = False) -> Message:
        if not (public or self._trusted):
            raise distrust(self._address)
        try:
            return ask_supplying(self._ask, fields, blobs, {self._runtime_digest: lambda: self._runtime, **files})
        except FilesLost as error:
            raise BoardRefused(
                f"The board at {self._address} loses the files that it is sent. Check its card or disk.", self._address
            ) from error

    def close(self) -> None:
        self._conversation.close()

    def _open(self, kind: Literal["agent", "stock"]) -> Board:
        hello = self._ask({"request": "hello"}).fields
        with self._understanding():
            facts = Facts.model_validate(hello["facts"])
            self._conversation.keep_alive(float(hello["silence_s"]) / 4)
            cpu = describe_cpu(facts, self._address)
        self._runtime = runtime_library(cpu)
        self._runtime_digest = hashlib.sha256(self._runtime).hexdigest()
        answer = self.ask({"request": "open", "runtime": self._runtime_digest}, (), {}, public=True)
        with self._understanding():
            board = describe_board(facts, Probed.model_validate(answer.fields), self._address, kind)
            return replace(board, trusted=self._trusted)

    def _ask(self, fields: Fields, blobs: Sequence[Bytes] = ()) -> Message:
        answer = self._conversation.ask(fields, blobs)
        if "fault" in answer.fields:
            raise BoardRefused(f"The board at {self._address} cannot be used. {answer.fields['fault']}", self._address)
        return answer

    @contextmanager
    def _understanding(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError) as error:
            self.close()
            raise BoardLost(f"The board at {self._address} sent an answer that makes no sense: {error}") from error
