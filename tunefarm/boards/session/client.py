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
from tunefarm.core.runner import Board, BundleRun, Measurement, MeasureRequest, Sensors, Transport, Turns
from tunefarm.core.tuning import Outcome
from tunefarm.device.onboard.native import BAD_INPUT, OVERFLOW
from tunefarm.device.shared.asking import Files, FilesLost, ask_supplying
from tunefarm.device.shared.wire import Bytes, Fields, Message
from tunefarm.target.runtime import runtime_library

_REMEMBERED_LIBRARIES = 8


def _operand_fields(operand: Operand) -> Fields:
    """What `asdict` gives, without its deep copy of every number, which each trial would pay for."""
    if operand.packing is None:
        return vars(operand)
    axes = [vars(axis) for axis in operand.packing.axes]
    return {**vars(operand), "packing": {**vars(operand.packing), "axes": axes}}


def _kernel_fields(request: MeasureRequest) -> Fields:
    inputs = [
        {**_operand_fields(operand), "reuse_bytes": request.reuse_bytes.get(position, 0)}
        for position, operand in enumerate(request.inputs)
    ]
    return {"library": hashlib.sha256(request.library).hexdigest(), "inputs": inputs}


def _outputs(answer: Message, bundles: int) -> list[dict[str, Array]]:
    """Of each bundle that ran."""
    ports = answer.fields["outputs"]
    arrays = (
        np.frombuffer(data, port["dtype"]).reshape(port["shape"]).copy()
        for port, data in zip(ports * bundles, answer.blobs, strict=True)
    )
    return [{port["name"]: next(arrays) for port in ports} for _ in range(bundles)]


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
        kernels = [request, request.incumbent] if request.incumbent else [request]
        own, *incumbent = described = [_kernel_fields(kernel) for kernel in kernels]
        fields = {
            "request": "measure",
            **own,
            "incumbent": incumbent[0] if incumbent else None,
            "kernel": request.kernel,
            "outputs": [vars(output) for output in request.outputs],
            "expected": [expected.digest for expected in request.expected],
            "tolerance": request.tolerance,
            "timing": vars(request.timing),
            "timeout_s": request.timeout_s,
        }
        libraries = {one["library"]: kernel.library for one, kernel in zip(described, kernels, strict=True)}
        answer = self._ask(fields, [library for digest, library in libraries.items() if digest not in self._libraries])
        self._libraries += libraries
        if "missing" in answer.fields:
            references = {expected.digest: partial(bytes, expected.data) for expected in request.expected}
            answer = self.ask(fields, list(libraries.values()), references, public=True)
        with self._understanding():
            found = answer.fields
            return Measurement(
                Outcome(found["outcome"]),
                tuple(map(float, found.get("samples_ms", ()))),
                found.get("error"),
                Sensors(**found["sensors"], over_current_events=found.get("over_current_events")),
                dict(found["phases_s"]),
                bool(found.get("killed")),
                tuple(map(float, found.get("ratios", ()))),
            )

    def run_bundle(
        self, folder: Path, inputs: Mapping[str, Array], repeat: int, *, profile: int = 0, energy: bool = False
    ) -> BundleRun:
        fields = {"request": "run_bundle", "repeat": repeat, "profile": profile, "energy": energy}
        answer = self._ask_about([folder], inputs, {**fields, "files": self._files_of(folder).digests})
        with self._understanding():
            extras = {
                name: answer.fields[name] for name in ("memory_bytes", "energy", "profile") if name in answer.fields
            }
            (outputs,) = _outputs(answer, 1)
            return BundleRun(outputs, tuple(map(float, answer.fields["samples_ms"])), **extras)

    def take_turns(
        self, folders: Sequence[Path], inputs: Mapping[str, Array], span_ms: float, each_call: bool = False
    ) -> list[Turns]:
        bundles = [self._files_of(folder).digests for folder in folders]
        fields = {"request": "take_turns", "bundles": bundles, "span_ms": span_ms, "each_call": each_call}
        answer = self._ask_about(folders, inputs, fields)
        with self._understanding():
            parts = zip(_outputs(answer, len(folders)), answer.fields["turns_ms"], strict=True)
            return [Turns(outputs, np.array(turns_ms, float)) for outputs, turns_ms in parts]

    def _files_of(self, folder: Path) -> BundleFiles:
        if folder not in self._bundles or not self._bundles[folder].is_current():
            self._bundles[folder] = BundleFiles(folder)
        return self._bundles[folder]

    def _ask_about(self, folders: Sequence[Path], inputs: Mapping[str, Array], fields: Fields) -> Message:
        """Sends the bundles and their inputs with a request, and raises what went wrong with them."""
        bundles = [self._files_of(folder) for folder in folders]
        tensors = bundles[0].input_bytes(inputs)
        fields = {**fields, "on_gpu": bundles[0].on_gpu, "names": list(tensors)}
        files = {digest: partial(bundle.read, digest) for bundle in bundles for digest in bundle.digests.values()}
        public = not self._trusted and all(bundle.is_seeded(tensors) for bundle in bundles)
        answer = self.ask(fields, list(tensors.values()), files, public=public)
        named, error = " or ".join(map(str, folders)), answer.fields.get("error")
        if answer.fields.get("killed"):
            raise BoardLost(f"{named} was stopped on {self._board.name}: {error}")
        if answer.fields.get("status") == OVERFLOW:
            raise OutOfRange(error)
        if error:
            kind = InputError if answer.fields.get("status") in BAD_INPUT else TunefarmError
            raise kind(f"{named} does not run on {self._board.name}: {error}")
        return answer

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
