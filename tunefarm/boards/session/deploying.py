"""The host's end of a deploy to one board."""

import hashlib
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from tunefarm.boards.catalog.fit import misfit
from tunefarm.bundle import our_errors, read_graph, target_of
from tunefarm.core.device import Device
from tunefarm.core.errors import BoardLost, BoardRefused, InputError
from tunefarm.core.runner import Runner
from tunefarm.device.onboard import members
from tunefarm.device.shared.bundle_folder import bundle_id, is_plain_path
from tunefarm.device.shared.wire import CHUNK_BYTES

Result = Literal["deployed", "rolled back", "unchanged", "other kind", "away", "not trusted", "failed"]
Verdict = Literal["passed", "inconclusive", "failed"]

_TRANSFERS_AT_ONCE = 4
"""More would only share the same link, and each would near its deadline for silence."""


class CheckedBundle:
    """A bundle, read once and checked, so that an export meanwhile cannot mix two."""

    def __init__(self, folder: Path) -> None:
        self.graph = read_graph(folder)
        self.target = target_of(self.graph)
        with our_errors():
            names = members.read_sums(str(folder))
            if stray := next((name for name in names if not is_plain_path(name)), None):
                raise InputError(f"{folder}: {members.SUMS} lists {stray!r}, which no bundle has. {members.REMEDY}")
            self.files = {name: members.read_checked(str(folder), name) for name in names}
        self.files[members.SUMS] = "".join(f"{digest}  {name}\n" for name, digest in names.items()).encode()
        self.digests = {**names, members.SUMS: hashlib.sha256(self.files[members.SUMS]).hexdigest()}
        self.id = bundle_id(self.digests)
        self.label = str(self.graph.get("job") or self.graph["name"])
        self.at = time.time()
        self.turns = threading.Semaphore(_TRANSFERS_AT_ONCE)


@dataclass(frozen=True)
class Outcome:
    board: str
    result: Result
    note: str = ""
    path: str | None = None
    has: str | None = None
    selftest: Verdict | None = None
    """Of the bundle that was just tried there, or else of the one that it has as asked."""

    @property
    def ok(self) -> bool:
        return self.result in ("deployed", "rolled back", "unchanged")


class _Refused(Exception):
    pass


class Recipient:
    """A leased board's stable path. Whatever goes wrong there is an outcome."""

    def __init__(self, runner: Runner, name: str) -> None:
        self._runner, self._name, self.board = runner, name, runner.board
        self._state: dict[str, Any] = {}

    def deploy(self, bundle: CheckedBundle, force: bool = False) -> Outcome:
        """With `force`, an inconclusive self-test will do."""
        try:
            if cause := misfit(bundle.target, self.board.device):
                self._ask("look")
                return self._outcome("other kind", other_kind(self.board.device, cause))
            sizes = {name: len(content) for name, content in bundle.files.items()}
            lacking = self._ask("offer", files=bundle.digests, sizes=sizes)["lacking"]
            if self._id("current") == bundle.id and not lacking:
                self._ask("look")
                return self._outcome("unchanged")
            with bundle.turns:
                sent = sum(self._send(name, bundle.files[name], *arrived) for name, arrived in lacking.items())
            verdict = self._ask("switch", label=bundle.label, at=bundle.at, force=force)["selftest"]
            ended = "passed" if verdict == "passed" else f"was {verdict}"
            return self._outcome("deployed", f"Sent {sent:,} bytes, and the self-test {ended}.")
        except (_Refused, BoardLost, BoardRefused) as error:
            return self._failure(error)

    def latest(self) -> tuple[float, str] | None:
        """The time and the bundle of the last deploy here, also if it has been taken back."""
        try:
            state = self._ask("look")
        except (_Refused, BoardLost, BoardRefused):
            return None
        last = state["undone"] or state["current"]
        return (last["at"], last["id"]) if last else None

    def roll_back(self, undone_id: str) -> Outcome:
        try:
            self._ask("look")
            if self._id("current") == undone_id:
                if not self._id("previous"):
                    raise _Refused("It keeps no earlier bundle. Deploy the one that you want.")
                self._ask("roll_back", undone=undone_id)
                return self._outcome("rolled back")
            if self._id("previous") == undone_id:
                raise _Refused("That is its previous bundle. To go back to it, deploy it without --rollback.")
            done = self._id("undone") == undone_id
            return self._outcome("unchanged", "It was rolled back before." if done else "It does not have that bundle.")
        except (_Refused, BoardLost, BoardRefused) as error:
            return self._failure(error)

    def _send(self, name: str, content: bytes, arrived: int, digest: str) -> int:
        start = arrived if hashlib.sha256(content[:arrived]).hexdigest() == digest else 0
        for offset in range(start, max(len(content), start + 1), CHUNK_BYTES):
            end = offset + CHUNK_BYTES
            self._ask("write", [content[offset:end]], file=name, offset=offset, last=end >= len(content))
        return len(content) - start

    def _ask(self, step: str, blobs: Sequence[bytes] = (), **fields: Any) -> dict[str, Any]:
        self._state = self._runner.ask(
            {"request": "deploy", "name": self._name, "step": step, **fields}, blobs, {}
        ).fields
        if "refused" in self._state:
            raise _Refused(self._state["refused"])
        return self._state

    def _id(self, which: str) -> str | None:
        return str(self._state[which]["id"]) if self._state.get(which) else None

    def _failure(self, error: Exception) -> Outcome:
        return self._outcome("failed", f"{error} Run this again." if isinstance(error, BoardLost) else str(error))

    def _outcome(self, result: Result, note: str = "") -> Outcome:
        outcome = Outcome(self.board.name, result, note, selftest=self._state.get("selftest"))
        current = self._state.get("current")
        if not current:
            return outcome
        selftest = outcome.selftest or (current.get("selftest") if outcome.ok else None)
        return replace(
            outcome, path=self._state["path"], has=f"{current['label']} ({current['id']})", selftest=selftest
        )


def other_kind(device: Device, cause: str) -> str:
    return f"It is a {device.label}: {cause}."
