"""Real trackers, proxies and boards on loopback, and ways to harm them. For the tests and the fault benchmark."""

from tests.rig.farm import Rig
from tests.rig.processes import Process, eventually, free_port
from tests.rig.relay import Link, Relay

__all__ = ["Link", "Process", "Relay", "Rig", "eventually", "free_port"]
