"""The two key pairs that a token stands for: one for hosts, and one for agents.

An agent's file holds the agents' private key and the hosts' certificate. So it gives away neither the token nor
the use of any other board.
"""

import hashlib
import ssl
import threading
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from tunefarm.device.shared.facts import hardware_identity
from tunefarm.device.shared.settings import Settings
from tunefarm.device.shared.tls import pinned_context

# The widest span that X.509 can state, so that no clock matters.
_VALID_FROM = datetime(1950, 1, 1, tzinfo=UTC)
_VALID_UNTIL = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)
_SEED_BYTES = 32
_deriving = threading.Lock()
"""A deploy meets all its boards at once, and one derivation serves them."""


class _KeyPair(NamedTuple):
    private_key: str
    certificate: str


class _Keys(NamedTuple):
    host: _KeyPair
    agent: _KeyPair


def _key_pair(seed: bytes, role: str) -> _KeyPair:
    """In PEM. Ed25519 signs without chance, so every host makes the very same certificate."""
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = Ed25519PrivateKey.from_private_bytes(seed)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"tunefarm {role}")])
    draft = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=1,
        not_valid_before=_VALID_FROM,
        not_valid_after=_VALID_UNTIL,
    )
    return _KeyPair(
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode(),
        draft.sign(key, None).public_bytes(Encoding.PEM).decode(),
    )


@lru_cache(maxsize=64)
def _derive(token: str, salt: str) -> _Keys:
    """Whoever calls an agent sees its certificate, so scrypt makes each guess of a weak token slow."""
    secret = token.encode("utf-8", "surrogateescape")
    seeds = hashlib.scrypt(
        secret, salt=f"tunefarm keys {salt}".encode(), n=1 << 15, r=8, p=1, maxmem=64 << 20, dklen=2 * _SEED_BYTES
    )
    return _Keys(_key_pair(seeds[:_SEED_BYTES], "host"), _key_pair(seeds[_SEED_BYTES:], "agent"))


def with_keys(settings: Settings, token: str) -> Settings:
    """An agent's settings with its keys. The salt is this machine's, so that no table of guesses serves two farms."""
    salt = hashlib.sha256(f"tunefarm salt {hardware_identity(Path('/'))}".encode()).hexdigest()[:32]
    keys = _derive(token, salt)
    return settings._replace(
        salt=salt,
        private_key=keys.agent.private_key,
        certificate=keys.agent.certificate,
        host_certificate=keys.host.certificate,
    )


def host_context(token: str, salt: str) -> ssl.SSLContext:
    """For an agent that greeted with `salt`. In TLS 1.3 the host shows nothing until the agent has proved itself."""
    with _deriving:
        keys = _derive(token, salt)
    context = pinned_context(False, keys.host.private_key, keys.host.certificate, keys.agent.certificate)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    return context
