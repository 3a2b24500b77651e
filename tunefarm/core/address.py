"""HOST:PORT, as people write it."""

from typing import NamedTuple

from tunefarm.core.errors import InputError


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.strip().rpartition(":")
        if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise InputError(f"{text!r} is not an address. Write HOST:PORT, such as 192.168.1.20:9190.")
        return cls(host.strip("[]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


DEFAULT_TRACKER = Address("127.0.0.1", 9190)
