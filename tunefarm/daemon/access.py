"""The daemon's credentials: its token, the session key, and the codes and cookie that sign a browser in."""

import os
import secrets
import threading
import time
from collections.abc import Callable

from tunefarm.daemon import handshake
from tunefarm.daemon.handshake import Greeting, same_secret

CODE_LIFE_S = 600
LINK_TERMS = f"works once, within {CODE_LIFE_S // 60} minutes"


class Access:
    """All but the token end with the daemon, so whoever takes its port afterwards collects nothing of use."""

    def __init__(self, token: str, clock: Callable[[], float] = time.time) -> None:
        self._token = token
        self._clock = clock
        self._session = secrets.token_hex(16)
        self._codes: dict[str, float] = {}
        self._lock = threading.Lock()
        self.key = handshake.session_key(token, self._session)
        self.cookie = secrets.token_urlsafe(32)
        """Browsers send a cookie to every port of its host, so this one shows pages and opens nothing of the API."""

    def accepts(self, bearer: str) -> bool:
        return same_secret(bearer, self._token) or same_secret(bearer, self.key)

    def greet(self, nonce: str, proof: str) -> Greeting | None:
        """The answer to a command's proof, if that is right."""
        if not same_secret(proof, handshake.client_proof(self._token, nonce)):
            return None
        uid = os.geteuid()
        return Greeting(self._session, uid, handshake.daemon_proof(self._token, nonce, self._session, uid))

    def new_code(self) -> str:
        """A code for a sign-in link. It works once and not for long, since links stay in logs and histories."""
        code = secrets.token_urlsafe(24)
        now = self._clock()
        with self._lock:
            self._codes = {kept: ends_at for kept, ends_at in self._codes.items() if ends_at > now}
            self._codes[code] = now + CODE_LIFE_S
        return code

    def redeem(self, code: str) -> bool:
        with self._lock:
            return self._codes.pop(code, 0) > self._clock()
