"""A builder process: runs the calls that its pool sends, until the pool closes the connection."""

import sys
import traceback
from multiprocessing.connection import Connection

from tunefarm.core.errors import HostFault


def _portable(error: Exception) -> Exception:
    """With its traceback as a note. TVM's exceptions would make the parent import TVM, so they travel as text."""
    trace = "".join(traceback.format_exception(error))
    if not (type(error).__module__ == HostFault.__module__ or isinstance(error, OSError)):
        cause = "it ran out of memory" if isinstance(error, MemoryError) else str(error).strip()[-1500:]
        error = HostFault(f"A builder failed with {type(error).__name__}: {cause}")
    error.add_note(trace)
    return error


def serve(connection: Connection) -> None:
    while True:
        try:
            call = connection.recv()
        except EOFError:
            return
        try:
            connection.send((call(), None))
        except Exception as error:
            connection.send((None, _portable(error)))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
