"""Starts the parts of a farm on loopback, and ends them all on leaving.

    with Rig(folder) as rig:
        tracker = rig.tracker()
        board = rig.agent("nano", tracker, relayed=True)
        rig.wait_until_free(tracker, "nano")
        board.link.stall(); board.suspend(); tracker.restart()

With `official=True` a part is started by TVM's own command line, which imports the whole compiler twice. Otherwise
the tracker and the proxy are those of `tunefarm tracker` and `tunefarm proxy`, and a stock server is TVM's listener
loop, unchanged, without that import.
"""

import sys
from contextlib import suppress
from pathlib import Path

from tests.rig.processes import Process, eventually, free_port
from tests.rig.relay import Link, Relay
from tunefarm.boards.agent_file import agent_source
from tunefarm.boards.session.keys import with_keys
from tunefarm.boards.session.token import load_token
from tunefarm.boards.tvm_rpc.tracker import Queue, summary
from tunefarm.core.address import Address
from tunefarm.core.errors import NoBoard
from tunefarm.device.shared.settings import Settings

LOOPBACK = "127.0.0.1"
RELAYED_HOST = "127.0.0.2"
"""A board behind a relay registers this address; its relay listens there on the board's own port."""
_SERVE = (sys.executable, "-m", "tunefarm.boards.tvm_rpc.serve")


def queue_of(tracker, key):
    with suppress(NoBoard):
        return summary(tracker.address).get(key, Queue())
    return None


class Rig:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.processes, self._relays = [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        for process in reversed(self.processes):
            process.kill()
        for relay in self._relays:
            relay.close()

    def process(self, name, command, **options):
        self.processes.append(Process(command, self.folder / f"{name}{len(self.processes)}", **options))
        return self.processes[-1]

    def relay(self, target, listen=(LOOPBACK, 0)):
        self._relays.append(Relay(target, listen))
        return self._relays[-1]

    def logs(self):
        return "".join(f"\n--- {process.folder.name}\n{process.log[-2000:]}" for process in self.processes)

    def wait_until_free(self, tracker, key, count=1):
        eventually(
            lambda: (queue := queue_of(tracker, key)) and queue.free >= count,
            lambda: f"{count} free of key {key}{self.logs()}",
        )

    def tracker(self, *, port=None, official=False):
        """Returns once it answers."""
        address = Address(LOOPBACK, port or free_port())
        command = [*_SERVE, "tracker", "{fd}"]
        if official:
            command = [sys.executable, "-m", "tvm.exec.rpc_tracker", *_binding(address)]
        tracker = self.process("tracker", command, address=address, listens=not official)
        eventually(lambda: queue_of(tracker, ""), lambda: f"the tracker{self.logs()}")
        return tracker

    def proxy(self, tracker):
        address = Address(LOOPBACK, free_port())
        return self.process("proxy", [*_SERVE, "proxy", "{fd}", tracker.address], address=address, listens=True)

    def stock_server(self, key, tracker=None, *, proxy=None, relayed=False, custom_addr="", official=False, env=None):
        address = Address(LOOPBACK, free_port())
        upstream, custom_addr, link = self._wire(address, tracker, proxy, relayed, custom_addr)
        command = [sys.executable, "-m", "tvm.exec.rpc_server", "--key", key]
        if proxy:
            command += ["--through-proxy", *_binding(upstream)]
        elif official:
            command += [*_binding(address), *_flags(tracker=upstream, custom_addr=custom_addr)]
        else:
            command = [
                sys.executable,
                "-P",
                Path(__file__).with_name("stock_server.py"),
                "{fd}",
                upstream or "",
                key,
                custom_addr,
            ]
        server = self.process("stock", command, address=address, listens=not (proxy or official), env=env)
        server.link = link
        return server

    def agent(self, key, tracker=None, *, proxy=None, relayed=False, custom_addr="", python=None, env=None, token=""):
        """`env` can put it on a simulated GPU. Its files are all under its `folder`."""
        address = Address(LOOPBACK, free_port())
        upstream, custom_addr, link = self._wire(address, tracker, proxy, relayed, custom_addr)
        home = self.folder / f"home{len(self.processes)}"
        home.mkdir(parents=True)
        (home / "agent.py").write_text(agent_source(with_keys(Settings(key), token or load_token())), encoding="utf-8")
        flags = _flags(host=address.host, port=address.port, tracker=upstream, custom_addr=custom_addr)
        command = [python or sys.executable, "-S", home / "agent.py", *(_flags(proxy=upstream) if proxy else flags)]
        agent = self.process("agent", command, address=address, env=env)
        agent.link = link
        return agent

    def _wire(self, address, tracker, proxy, relayed, custom_addr):
        """What the board connects to, the host that it registers, and the link that carries both."""
        upstream = (proxy or tracker).address if proxy or tracker else None
        if not relayed:
            return upstream, custom_addr, None
        relays = [self.relay(upstream)] if upstream else []
        if not proxy:
            relays.append(self.relay(address, (RELAYED_HOST, address.port)))
        return upstream and relays[0].address, RELAYED_HOST, Link(relays)


def _binding(address):
    return _flags(host=address.host, port=address.port, port_end=address.port + 1)


def _flags(**values):
    return [word for name, value in values.items() if value for word in (f"--{name.replace('_', '-')}", value)]
