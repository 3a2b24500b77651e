"""What an agent is told: written into its file by `tunefarm agent`, and open to flags on the board."""

import ipaddress
import re
import socket
from typing import NamedTuple, Tuple


class Settings(NamedTuple):
    key: str = ""
    tracker: str = ""
    """HOST:PORT. With neither this nor a proxy, the agent waits for hosts that know its address."""
    proxy: str = ""
    host: str = ""
    """The address to listen on; see `listen_host`."""
    port: int = 0
    """0 takes the first free one from 9090."""
    custom_addr: str = ""
    """The address that the tracker gives to hosts, where the one it sees cannot be reached."""
    cpu_only: bool = False
    silence_s: float = 30.0
    """A host that says nothing for this long loses the board."""
    salt: str = ""
    """With this, a host makes the keys below from its token."""
    private_key: str = ""
    certificate: str = ""
    host_certificate: str = ""


def split_address(text: str) -> Tuple[str, int]:
    host, _, port = text.strip().rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError(f"{text!r} is not an address. Write HOST:PORT, such as 192.168.1.20:9190.")
    return host.strip("[]"), int(port)


def check_settings(settings: Settings) -> None:
    """Raises ValueError for what an agent on the network cannot work with."""
    # TVM's handshake splits on spaces.
    if not re.fullmatch(r"[!-~]{1,100}", settings.key):
        raise ValueError(f"{settings.key!r} cannot be a key. Use up to 100 ASCII characters with no spaces.")
    if not settings.private_key:
        raise ValueError("This file holds no keys. Write it again with `tunefarm agent`.")
    if not 0 <= settings.port < 65536:
        raise ValueError(f"{settings.port} is not a port. Use one from 1 to 65535.")
    if not 2 <= settings.silence_s <= 86400:
        raise ValueError("The silence limit must be from 2 to 86400 seconds.")
    if settings.proxy and (settings.host or settings.port or settings.custom_addr):
        raise ValueError("Behind a proxy the agent does not listen. Leave out --host, --port and --custom-addr.")
    for address in filter(None, (settings.tracker, settings.proxy)):
        split_address(address)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(socket.getaddrinfo(host, None)[0][4][0]).is_loopback
    except (OSError, ValueError):
        return False


def listen_host(settings: Settings) -> str:
    """Other machines can reach the agent only when told so, or when its tracker is on another machine."""
    if settings.host or not settings.tracker:
        return settings.host or "127.0.0.1"
    tracker = split_address(settings.tracker)[0]
    if is_loopback(tracker):
        return "::1" if ":" in tracker else "127.0.0.1"
    return "::" if ":" in tracker else "0.0.0.0"
