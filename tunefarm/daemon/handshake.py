"""How a command and a daemon prove to each other that they hold one token, without sending it.

The token also opens the boards, and what answers at a URL may be anyone. So a command sends only a proof, checks the
daemon's, and then uses a session key that both derive. That key is worthless once the daemon has stopped.
"""

import hashlib
import hmac
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tunefarm.core.address import Address
from tunefarm.core.errors import InputError

HANDSHAKE_PATH = "/handshake"
CODE_PATH = "/sign-in-code"
_SHORTEST_TOKEN = 8
_LISTENING = "0A"


@dataclass(frozen=True)
class Greeting:
    """The daemon's half of the handshake."""

    session: str
    """Random, and new at each start of the daemon."""
    uid: int
    proof: str


@cache
def _stretched(token: str) -> bytes:
    """Makes it slow to guess a weak token from a proof."""
    return hashlib.scrypt(token.encode(errors="replace"), salt=b"tunefarm daemon", n=2**14, r=8, p=1)


def _signed(token: str, *words: object) -> str:
    message = " ".join(map(str, words))
    return hmac.new(_stretched(token), message.encode(errors="replace"), "sha256").hexdigest()


def checked_token(token: str) -> str:
    if len(token) < _SHORTEST_TOKEN or not (token.isascii() and token.isprintable()):
        raise InputError(f"The daemon's token must be one line of at least {_SHORTEST_TOKEN} ASCII characters.")
    return token


def read_token_file(path: str) -> str:
    try:
        return checked_token(Path(path).read_text(encoding="utf-8-sig", errors="replace").strip())
    except OSError as error:
        raise InputError(f"The token file {path} cannot be read: {error.strerror}.") from error


def from_this_machine(listener: Address) -> Address:
    """Where this machine reaches a server of its own, which may listen at every address."""
    return Address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listener.host, listener.host), listener.port)


def sign_in_link(url: str, code: str) -> str:
    return f"{url}/?code={code}"


def client_proof(token: str, nonce: str) -> str:
    return _signed(token, "client", nonce)


def daemon_proof(token: str, nonce: str, session: str, uid: int) -> str:
    return _signed(token, "server", session, uid, nonce)


def session_key(token: str, session: str) -> str:
    return _signed(token, "key", session)


def same_secret(offered: str, expected: str) -> bool:
    """Compares in constant time."""
    return hmac.compare_digest(offered.encode(errors="replace"), expected.encode())


def port_owners(port: int) -> set[int]:
    """The users who listen on this TCP port of this machine, at any address. Only Linux tells."""
    owners = set()
    for table in ("tcp", "tcp6"):
        with suppress(OSError):
            for line in Path("/proc/net", table).read_text().splitlines()[1:]:
                _, local, _, state, _, _, _, uid, *_ = line.split()
                if state == _LISTENING and local.endswith(f":{port:04X}"):
                    owners.add(int(uid))
    return owners
