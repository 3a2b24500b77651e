"""What an agent keeps from one lease to the next: its cache, and a worker with operands and a CUDA context."""

import time
from pathlib import Path
from typing import Optional, Tuple

from tunefarm.device.agent.cache import Cache
from tunefarm.device.agent.engines import Engines
from tunefarm.device.agent.worker import Worker
from tunefarm.device.onboard.system_files import system_root
from tunefarm.device.shared.facts import configuration
from tunefarm.device.shared.settings import Settings

KERNELS_PER_WORKER = 500
"""Drivers and loaders leak a little with every library."""
IDLE_WORKER_S = 120.0


class AgentState:
    def __init__(self, settings: Settings, cache: Cache, instance: str) -> None:
        self.settings, self.cache, self.instance = settings, cache, instance
        self.root = system_root()
        self.engines = Engines(cache.folder / "engines")
        self.runtime = ""
        """The digest of the C runtime that the host sent."""
        self._configuration: Tuple[object, ...] = ()
        self._worker: Optional[Worker] = None
        self._used_at = time.monotonic()

    def use_runtime(self, digest: str) -> None:
        current = configuration(self.root)
        if (digest, current) != (self.runtime, self._configuration):
            self.end_worker()
        self.runtime, self._configuration = digest, current

    def worker(self) -> Worker:
        if self._worker is None or not self._worker.alive:
            self._worker = Worker(self.cache.data.path(self.runtime))
        self._used_at = time.monotonic()
        return self._worker

    def worker_for_kernel(self) -> Worker:
        if self.worker().kernels_run >= KERNELS_PER_WORKER:
            self.end_worker()
        return self.worker()

    def worker_for_bundle(self, folder: Path) -> Worker:
        """One that no candidate may have damaged, and that holds no other model."""
        if self.worker().kernels_run or self.worker().bundle not in (None, folder):
            self.end_worker()
        return self.worker()

    def end_worker(self) -> None:
        if self._worker is not None:
            self._worker.end()

    def rest(self) -> None:
        """Gives the memory and the GPU back to the board's owner when no host has come for a while."""
        if time.monotonic() - self._used_at > IDLE_WORKER_S:
            self.end_worker()
