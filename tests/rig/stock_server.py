"""TVM's own listener loop on a socket that it is handed, without the import of TVM's compiler."""

import logging
import socket
import sys

from tunefarm.boards.tvm_rpc.rpc_only import import_rpc
from tunefarm.core.address import Address


def serve(descriptor, tracker, key, custom_host):
    import_rpc()
    from tvm.rpc.server import _listen_loop, logger

    logger.setLevel(logging.WARNING)
    listener = socket.socket(fileno=int(descriptor))
    listener.set_inheritable(False)
    address = tuple(Address.parse(tracker)) if tracker else None
    _listen_loop(listener, listener.getsockname()[1], key, address, None, custom_host or None)


if __name__ == "__main__":
    serve(*sys.argv[1:])
