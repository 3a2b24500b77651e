"""The agent's command line."""

import argparse
import errno
import getpass
import hashlib
import os
import signal
import socket
import sys
from contextlib import ExitStack, suppress
from typing import List

from tunefarm.device.agent.cache import open_cache
from tunefarm.device.agent.registration import log
from tunefarm.device.agent.serving import serve_port, serve_proxy, serve_stdio
from tunefarm.device.agent.state import AgentState
from tunefarm.device.onboard.system_files import system_root
from tunefarm.device.shared.settings import Settings, check_settings

DRIVER_CACHE_BYTES = 64 << 20
UNIT = """\
[Unit]
Description=tunefarm agent
Wants=network-online.target
After=network-online.target nvpmodel.service

[Service]
User={user}
ExecStart={command}
Restart=always
RestartSec=5

[Install]
WantedBy=multi-user.target"""


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Offers this board to a tunefarm host. Flags override the settings at the top of this file.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--key", help="the key to register under")
    way = parser.add_mutually_exclusive_group()
    way.add_argument("--tracker", metavar="HOST:PORT", help="TVM's RPC tracker")
    way.add_argument("--proxy", metavar="HOST:PORT", help="TVM's RPC proxy, for a board that hosts cannot reach")
    way.add_argument("--no-tracker", action="store_true", help="only wait for hosts that use --server-address")
    parser.add_argument("--host", help="listen here (default: loopback, unless the tracker is on another machine)")
    parser.add_argument("--port", type=int, help="listen on this port (default: the first free one from 9090)")
    parser.add_argument("--custom-addr", help="the address at which hosts reach this board")
    parser.add_argument("--cpu-only", action="store_true", help="offer the CPU and leave the GPU alone")
    parser.add_argument(
        "--silence-limit", dest="silence_s", type=float, metavar="SECONDS", help="drop a host this silent (default: 30)"
    )
    parser.add_argument("--systemd", action="store_true", default=False, help="print a systemd unit and exit")
    parser.add_argument("--stdio", action="store_true", default=False, help="serve one lease on standard input")
    return parser


def settings_with_flags(written: Settings, flags: argparse.Namespace) -> Settings:
    if "proxy" in flags:
        written = written._replace(tracker="", host="", port=0, custom_addr="")
    elif "tracker" in flags or "no_tracker" in flags:
        written = written._replace(tracker="", proxy="")
    if os.environ.get("TUNEFARM_CPU_ONLY", "") not in ("", "0"):
        written = written._replace(cpu_only=True)
    return written._replace(**{name: value for name, value in vars(flags).items() if name in Settings._fields})


def systemd_unit(command: List[str], user: str) -> str:
    escapes = {ord("\\"): "\\\\", ord('"'): '\\"', ord("%"): "%%", ord("$"): "$$", ord("\n"): "\\n"}
    return UNIT.format(user=user, command=" ".join(f'"{word.translate(escapes)}"' for word in command))


def claim_instance(settings: Settings, held: ExitStack) -> str:
    """What sets this agent apart from others on its machine: its key, with its stated port or the first free number.

    A number is held as the name of a socket that accepts nothing, which needs no file and ends with the process.
    """
    if settings.port:
        return f"{settings.key} port {settings.port}"
    claim = held.enter_context(socket.socket(socket.AF_UNIX))
    number = 0
    while True:
        instance = f"{settings.key} number {number}"
        try:
            claim.bind("\0tunefarm-agent-" + hashlib.sha256(instance.encode()).hexdigest())
            return instance
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            number += 1


def restart_with_nvrtc_in_reach() -> None:
    """NVRTC opens its built-ins by name alone, and the loader reads its search path only when a process starts."""
    folder = system_root() / "usr/local/cuda/lib64"
    searched = list(filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")))
    if (folder / "libnvrtc-builtins.so").exists() and str(folder) not in searched:
        os.environ["LD_LIBRARY_PATH"] = ":".join([*searched, str(folder)])
        os.execv(sys.executable, [sys.executable, "-S", *sys.argv])


def keep_private(path: str) -> None:
    """The file holds a private key, and a copy by way of a memory stick or a download loses its mode."""
    with suppress(FileNotFoundError):
        found = os.stat(path)
        if not found.st_mode & 0o077:
            return
        try:
            os.chmod(path, found.st_mode & 0o700)
        except OSError as error:
            log(f"Others can read the key in {path}, and its mode cannot be changed to 600: {error.strerror}.")


def run_agent(settings: Settings, stdio: bool) -> None:
    if not settings.cpu_only:
        restart_with_nvrtc_in_reach()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    # A launcher may have left it ignored, which would hide how a worker ended.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with ExitStack() as held:
        instance = os.environ.get("TUNEFARM_INSTANCE", "") if stdio else claim_instance(settings, held)
        state = AgentState(settings, held.enter_context(open_cache()), instance)
        held.callback(state.end_worker)
        # The driver would keep every candidate that it compiles under ~/.nv, which may be read-only or on a small card.
        os.environ.setdefault("CUDA_CACHE_PATH", str(state.cache.folder / "driver"))
        os.environ.setdefault("CUDA_CACHE_MAXSIZE", str(DRIVER_CACHE_BYTES))
        (serve_stdio if stdio else serve_proxy if settings.proxy else serve_port)(state)


def main(written: Settings) -> int:
    flags = argument_parser().parse_args()
    settings = settings_with_flags(written, flags)
    try:
        if not flags.stdio:
            check_settings(settings)
            keep_private(sys.argv[0])
        if flags.systemd:
            command = [sys.executable, os.path.abspath(sys.argv[0])] + [a for a in sys.argv[1:] if a != "--systemd"]
            unit = systemd_unit(command, os.environ.get("SUDO_USER") or getpass.getuser())
            sys.stdout.buffer.write(os.fsencode(unit + "\n"))
        else:
            run_agent(settings, flags.stdio)
    except ValueError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0
