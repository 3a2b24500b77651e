"""Builders on a Dask cluster. Calls and results travel as bytes, so the workers need no shared disk."""

import pickle
import queue
import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from importlib import metadata
from typing import Any, ParamSpec, TypeVar

from tunefarm.core.errors import InputError
from tunefarm.farm.builders.local import Builders, LocalBuilders

P = ParamSpec("P")
T = TypeVar("T")

_PACKAGES = ("apache-tvm", "tunefarm")
_CONNECT_S = 5
_LIST_EVERY_S = 1.0
_STEP_S = 0.2
_SLACK_S = 240
"""Beyond a call's own time-out, for starting a builder and for other jobs' calls. Then the worker counts as silent."""


@cache
def _worker_pool(thread: int, timeout_s: float) -> LocalBuilders:
    return LocalBuilders(1, timeout_s)


def _run_on_worker(call: bytes, timeout_s: float) -> bytes:
    """The call's own error comes back as a value, so that whatever Dask raises is a fault of the cluster."""
    future = _worker_pool(threading.get_ident(), timeout_s).submit(pickle.loads(call))
    error = future.exception()
    return pickle.dumps((None if error else future.result(), error))


def _fetch(remote: Any, answer: Future[Any]) -> None:
    try:
        answer.set_result(remote.result())
    except Exception as error:
        answer.set_exception(error)


@dataclass
class _Worker:
    client: Any
    address: str
    threads: int
    gone: threading.Event = field(default_factory=threading.Event)
    vetted: threading.Event = field(default_factory=threading.Event)
    refusal: str | None = None


class DaskBuilders(Builders):
    """Calls wait while the cluster has no usable worker, and `problem` says why. `say` is told of each change.

    Each worker thread is fed by a thread here, so that a call never reaches a worker that has not been checked.
    """

    def __init__(self, address: str, timeout_s: float, say: Callable[[str], None] = lambda message: None) -> None:
        try:
            import distributed
        except ImportError as error:
            raise InputError(f"--builders {address} needs Dask: pip install 'tunefarm[dask]'.") from error
        self._connect = partial(distributed.Client, address, timeout=_CONNECT_S, set_as_default=False)
        self._address, self._timeout_s, self._say = address, timeout_s, say
        self._calls: queue.SimpleQueue[tuple[Future[Any], bytes]] = queue.SimpleQueue()
        self._unfinished: set[Future[Any]] = set()
        self._known: dict[str, _Worker] = {}
        self._client: Any = None
        self._no_answer = ""
        self._lock, self._closed = threading.RLock(), threading.Event()
        self.workers = 1
        self.problem: str | None = None
        self._list_workers()
        deadline = time.monotonic() + 2 * _CONNECT_S
        for worker in self._known.values():
            worker.vetted.wait(max(0, deadline - time.monotonic()))
        if self._known and all(worker.refusal for worker in self._known.values()):
            refusals = " ".join(str(worker.refusal) for worker in self._known.values())
            self.shutdown()
            raise InputError(refusals)
        self._count()
        threading.Thread(target=self._follow_workers, daemon=True).start()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        call = pickle.dumps(partial(fn, *args, **kwargs))
        with self._lock:
            if self._closed.is_set():
                future.cancel()
            else:
                self._unfinished.add(future)
                self._calls.put((future, call))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Like the local pool, it abandons what is still running."""
        with self._lock:
            self._closed.set()
            unfinished = list(self._unfinished)
        for future in unfinished:
            self._finish(future, None, CancelledError())
        self._disconnect()

    def _follow_workers(self) -> None:
        while not self._closed.wait(_LIST_EVERY_S):
            self._list_workers()
            self._count()
        self._disconnect()

    def _list_workers(self) -> None:
        try:
            client = self._client = self._client or self._connect()
            threads = client.nthreads()
        except Exception as error:  # Dask has no root exception, and a closed client fails in many ways.
            self._no_answer = f"{type(error).__name__}: {error}"
            self._disconnect()
            return
        for address in self._known.keys() - threads.keys():
            self._known.pop(address).gone.set()
            self._say(f"The Dask worker {address} has left. Its builds are done elsewhere.")
        for address in threads.keys() - self._known.keys():
            self._known[address] = _Worker(client, address, threads[address])
            threading.Thread(target=self._admit, args=(self._known[address],), daemon=True).start()

    def _disconnect(self) -> None:
        with self._lock:
            client, known, self._client, self._known = self._client, self._known, None, {}
        for worker in list(known.values()):
            worker.gone.set()
        if client:
            with suppress(Exception):
                client.close(timeout=1)

    def _count(self) -> None:
        usable = [worker for worker in list(self._known.values()) if not worker.refusal]
        self.workers = max(1, sum(worker.threads for worker in usable))
        problem = None
        if not self._client:
            problem = f"No Dask scheduler answers at {self._address} ({self._no_answer}). Start `dask scheduler`."
        elif not usable:
            problem = f"The Dask cluster has no usable worker. Start one with `dask worker {self._address}`."
        if problem and problem != self.problem and not self._closed.is_set():
            self._say(problem)
        self.problem = problem

    def _ask(self, worker: _Worker, function: Callable[..., T], *arguments: object) -> T:
        remote = worker.client.submit(function, *arguments, workers=[worker.address], pure=False)
        # Dask abandons a transfer when `result` times out, so polling it would never fetch a large or distant answer.
        answer: Future[T] = Future()
        threading.Thread(target=_fetch, args=(remote, answer), daemon=True).start()
        deadline = time.monotonic() + self._timeout_s + _SLACK_S
        while not worker.gone.is_set() and time.monotonic() < deadline:
            if futures.wait([answer], _STEP_S).done:
                return answer.result()
        remote.cancel()
        raise ConnectionError("it has left or is silent")

    def _difference(self, worker: _Worker) -> str | None:
        for package in _PACKAGES:
            try:
                # A function of the standard library, which a worker without tunefarm can run too.
                theirs = self._ask(worker, metadata.version, package)
            except metadata.PackageNotFoundError:
                return f"it has no {package}"
            if theirs != metadata.version(package):
                return f"it has {package} {theirs}, and this host has {metadata.version(package)}"
        return None

    def _admit(self, worker: _Worker) -> None:
        complained = False
        while not worker.vetted.is_set():
            try:
                difference = self._difference(worker)
            except Exception as error:
                if not complained:
                    complained = True
                    self._say(f"The Dask worker {worker.address} cannot be reached yet: {error}")
                if worker.gone.wait(_LIST_EVERY_S):
                    return
                continue
            if difference:
                worker.refusal = f"The Dask worker {worker.address} is refused: {difference}. Install the same there."
                self._say(worker.refusal)
            worker.vetted.set()
        for _ in range(0 if worker.refusal else worker.threads):
            threading.Thread(target=self._feed, args=(worker,), daemon=True).start()

    def _feed(self, worker: _Worker) -> None:
        last_trouble = ""
        while not worker.gone.is_set():
            try:
                future, call = self._calls.get(timeout=_STEP_S)
            except queue.Empty:
                continue
            with self._lock:
                if future.done() or not (future.running() or future.set_running_or_notify_cancel()):
                    self._unfinished.discard(future)
                    continue
            try:
                answer = self._ask(worker, _run_on_worker, call, self._timeout_s)
            except Exception as error:
                self._calls.put((future, call))
                if not worker.gone.wait(2 * _LIST_EVERY_S) and type(error).__name__ != last_trouble:
                    last_trouble = type(error).__name__
                    self._say(f"The Dask worker {worker.address} could not take a build: {error}")
            else:
                self._finish(future, *pickle.loads(answer))

    def _finish(self, future: Future[Any], value: object, error: BaseException | None) -> None:
        with self._lock:
            if future not in self._unfinished:
                return
            self._unfinished.remove(future)
        if future.cancel():
            return
        if error:
            future.set_exception(error)
        else:
            future.set_result(value)
