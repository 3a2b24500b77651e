"""The secret that hosts and agents prove to each other."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from tunefarm.core.errors import InputError
from tunefarm.core.folders import config_folder


def token_path() -> Path:
    return config_folder() / "token"


def load_token() -> str:
    """TUNEFARM_TOKEN, else the user's own, which is made on first use."""
    if shared := os.environ.get("TUNEFARM_TOKEN", "").strip():
        return shared
    path = token_path()
    remedy = "Delete it to get a new token and write the agents again, or set TUNEFARM_TOKEN."
    try:
        if not path.exists():
            _create(path)
        token = path.read_text(encoding="utf-8-sig").strip()
    except OSError as error:
        raise InputError(f"The token {path} cannot be used: {error.strerror}. Set TUNEFARM_TOKEN instead.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"The token {path} is not UTF-8 text. {remedy}") from error
    if not token or not token.isprintable():
        raise InputError(f"{path} must hold the token on one line, and nothing else. {remedy}")
    return token


def _create(path: Path) -> None:
    """Appears whole and with mode 600. Of two processes that race, both end up with the first one's token."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        draft.write(f"tf1-{secrets.token_hex(24)}\n")
        draft.flush()
        os.fsync(draft.fileno())
        with suppress(FileExistsError):
            os.link(draft.name, path)
