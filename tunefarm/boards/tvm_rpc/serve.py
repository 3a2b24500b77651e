"""A child process that runs TVM's tracker or proxy on a listening socket that it is handed."""

import asyncio
import inspect
import secrets
import socket
import sys
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

from tunefarm.boards.tvm_rpc.handshake import WrongPeer, dial
from tunefarm.boards.tvm_rpc.rpc_only import import_rpc, prepare_tracker_import
from tunefarm.boards.tvm_rpc.tracker import greet_tracker
from tunefarm.core.address import Address

_TRACKER_ANSWER_S = 2.0
_PAIRING_S = 600
_RETURN_S = 7.0


def _tracker(listener: socket.socket) -> None:
    prepare_tracker_import()
    from tvm.rpc.tracker import TrackerServerHandler

    class Tracker(TrackerServerHandler):  # type: ignore[misc]
        def close(self, conn: Any) -> None:
            """Also forgets the connection's requests, which TVM would go on reporting as a queue."""
            super().close(conn)
            for scheduler in self._scheduler_map.values():
                scheduler._requests = sorted(
                    request
                    for request in scheduler._requests
                    if inspect.getclosurevars(request[-1]).nonlocals["self"] is not conn
                )

    Tracker(listener, stop_key=secrets.token_hex()).run()


def _proxy(listener: socket.socket, tracker: str) -> None:
    import_rpc()
    from tvm.rpc import base
    from tvm.rpc.proxy import ProxyServerHandler

    busy: dict[Any, float] = {}
    """The boards in a lease or just out of one, with when each was last seen connected."""

    def key_of(board: Any) -> str:
        return str(base.split_random_key(board.match_key)[0])

    class Proxy(ProxyServerHandler):  # type: ignore[misc]
        """TVM's proxy, with its registration mended so that boards outlast tracker restarts and unused grants."""

        _tracker_conn: socket.socket | None
        _waiting: tuple[Any, ...] = ()

        def _regenerate_server_keys(self, keys: Iterable[str]) -> list[str]:
            """TVM's own makes keys that no longer start with the board's key, and does not tell the handler."""
            handlers = [self._server_pool.pop(key) for key in tuple(keys)]
            for handler in handlers:
                handler.match_key = base.random_key(base.split_random_key(handler.match_key)[0])
                handler.alloc_time = None
                self._server_pool[handler.match_key] = handler
            return [handler.match_key for handler in handlers]

        def _pair_up(self, lhs: Any, rhs: Any) -> None:
            self._waiting = tuple(handler for handler in self._waiting if handler is not lhs)
            busy[lhs] = time.monotonic()
            super()._pair_up(lhs, rhs)

        def _handler_ready_tracker_mode(self, handler: Any) -> None:
            """After each lease, a board comes back as a new connection."""
            if handler.rpc_key.startswith("server:"):
                busy.pop(next((one for one in busy if one._done and key_of(one) == handler.match_key), None), None)
            super()._handler_ready_tracker_mode(handler)

        def _count_boards(self) -> Counter[str]:
            """A tracker sees only the free ones, and a deploy must wait for the others too."""
            now = time.monotonic()
            busy.update({board: now for board in busy if not board._done})
            for gone in [board for board, seen in busy.items() if now - seen > _RETURN_S]:
                del busy[gone]
            return Counter(map(key_of, (*self._waiting, *busy)))

        def _connect(self) -> socket.socket:
            # This is the proxy's only thread, so a silent tracker holds up every board's traffic.
            link = self._tracker_conn = dial(self._tracker_addr, _TRACKER_ANSWER_S)
            greet_tracker(link, time.monotonic() + _TRACKER_ANSWER_S)
            link.settimeout(_TRACKER_ANSWER_S)
            self._key_set.clear()
            self._tracker_pending_puts = list(self._server_pool)
            return link

        def _hang_up(self) -> None:
            if self._tracker_conn:
                self._tracker_conn.close()
            self._tracker_conn = None

        def _introduce(self) -> None:
            """TVM's own offers a board first, so that for a moment it is free, but on no server and uncounted."""
            try:
                link = self._tracker_conn or self._connect()
                boards = self._count_boards()
                self._key_set.update(boards)
                if self._key_set:
                    name = f"server:proxy[{','.join(sorted(self._key_set))}]"
                    info = {"key": name, "addr": [None, self._listen_port], "boards": boards}
                    base.sendjson(link, [base.TrackerCode.UPDATE_INFO, info])
                    base.recvjson(link)
            except WrongPeer:
                raise
            except OSError:
                self._hang_up()
                self._regenerate_server_keys(self._server_pool)

        def _update_tracker(self, period_update: bool = False) -> None:
            # A tracker forgets a free board only when the connection that announced it closes.
            if any(handler._done for handler in self._waiting):
                self._hang_up()
            if not (self._tracker_conn or period_update):
                # Otherwise each board that arrives while the tracker is away would add a wait for it.
                return
            self._waiting = tuple(self._server_pool.values())
            try:
                self._introduce()
                if self._tracker_conn:
                    super()._update_tracker(period_update)
                elif period_update:
                    self.loop.call_later(self.update_tracker_period, self._update_tracker, True)
            except Exception as error:
                # TVM would carry on, and never speak to the tracker again.
                raise SystemExit(f"It cannot use the tracker at {tracker}: {error}") from error

    port = listener.getsockname()[1]
    Proxy(listener, port, 0, _PAIRING_S, _PAIRING_S, Address.parse(tracker)).run()


def main(role: str, descriptor: str, *arguments: str) -> None:
    listener = socket.socket(fileno=int(descriptor))
    listener.set_inheritable(False)
    asyncio.set_event_loop(asyncio.new_event_loop())
    if role == "tracker":
        _tracker(listener)
    else:
        _proxy(listener, *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
