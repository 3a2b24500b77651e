"""A builder process: runs the calls that its pool sends, until the pool closes the connection."""

import sys
import traceback
from multiprocessing.connection import Connection

from tunefarm.core.errors import TunefarmError


def _portable(error: Exception) -> Exception:
    """TVM's exceptions would make the parent import TVM, so they travel as text."""
    if type(error).__module__ == "tunefarm.core.errors" or isinstance(error, OSError):
        return error
    plain = TunefarmError(f"{type(error).__name__}: {str(error).strip()[-1500:]}")
    plain.add_note("".join(traceback.format_exception(error)))
    return plain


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
