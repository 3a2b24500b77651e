"""A farm of one: this machine, behind a loopback tracker and a stock server of our own."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tunefarm.boards.session.connect import Place
from tunefarm.boards.tvm_rpc.services import Service, start_tracker
from tunefarm.boards.tvm_rpc.tracker import summary
from tunefarm.core.address import Address
from tunefarm.core.errors import NoBoard, TunefarmError

KEY = "local"
_START_S = 120.0
_ANY_PORT = Address("127.0.0.1", 0)


def _await_registration(tracker: Service, server: Service) -> None:
    deadline = time.monotonic() + _START_S
    while time.monotonic() < deadline and tracker.restarts + server.restarts < 3:
        with suppress(NoBoard):
            if KEY in summary(tracker.address):
                return
        time.sleep(0.05)
    cause = tracker.last_words or server.last_words or "no answer"
    raise TunefarmError(
        f"TVM's tracker and server did not start on this machine: {cause}. "
        "Check that `python -c 'import tvm.rpc'` works."
    )


@contextmanager
def private_farm() -> Iterator[Place]:
    with (
        tempfile.TemporaryDirectory(prefix="tunefarm-", ignore_cleanup_errors=True) as folder,
        start_tracker(_ANY_PORT) as tracker,
        # The name keeps the board's identity the same from run to run, although its port changes.
        Service(
            "server", _ANY_PORT, [str(tracker.address), KEY], env={"TMPDIR": folder, "TUNEFARM_INSTANCE": "private"}
        ) as server,
    ):
        _await_registration(tracker, server)
        yield Place(KEY, tracker.address)
