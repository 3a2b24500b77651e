"""Telling a compiler's verdict on a candidate from a failure of the machine that it runs on."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from tunefarm.core.errors import CompileError, HostFault, TunefarmError

# TVM, NVRTC and ptxas report these as they report an error in the code, and differ only in their words.
_OUT_OF_ROOM = re.compile(r"bad_alloc|out.of.memory|memory allocation|cannot allocate|no space left", re.IGNORECASE)


def verdict(message: str) -> TunefarmError:
    """The error for what a compiler said when it failed."""
    return (HostFault if _OUT_OF_ROOM.search(message) else CompileError)(message)


@contextmanager
def compiler_verdicts() -> Iterator[None]:
    """Around TVM's work on a candidate, which raises every kind of exception."""
    try:
        yield
    except (TunefarmError, MemoryError, OSError, ImportError):
        raise
    except Exception as error:
        raise verdict(f"{type(error).__name__}: {str(error).strip()[-1500:]}") from error
