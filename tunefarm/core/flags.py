"""How a field of an option record appears on the command line."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Flag:
    """A field's annotation that makes it a flag of the same name."""

    metavar: str | None
    help: str
    panel: str | None = None
    """The heading under which `--help` lists it."""
    repeatable: bool = False
    negatable: bool = False
    """A switch that also has a `--no-` form."""


# Commands that make no job take these too, and must start without the records, which need pydantic.
KEY = Flag(None, "The key that the boards register under.")
TRACKER = Flag("HOST:PORT", "TVM's RPC tracker. Default: TVM_TRACKER_HOST and TVM_TRACKER_PORT, else 127.0.0.1:9190.")
SERVER_ADDRESS = Flag("HOST:PORT", "One board, with no tracker.")
TRUST_STOCK_SERVERS = Flag(None, "Send your weights and pictures to stock TVM servers too. Anyone can pose as one.")
