"""Output files. Each is written beside its place and then renamed, so an older file gives way only to a whole one."""

import errno
import os
import shutil
import uuid
from contextlib import contextmanager, suppress
from typing import Iterable, Iterator, Tuple

from .members import SUMS, read_sums
from .tensors import BundleError


class Draft:
    """A file that is to become `target`, or what that links to. A pipe or a device is written to directly."""

    def __init__(self, target: str) -> None:
        is_descriptor = os.path.abspath(target).startswith(("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/"))
        self.is_direct = is_descriptor or (os.path.exists(target) and not os.path.isfile(target))
        self.target = target if self.is_direct else os.path.realpath(target)
        self.path = self.target
        if self.is_direct:
            return
        if os.path.exists(target) and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        # OpenCV goes by the suffix. The target's own name may be too long to add to.
        name = f"tunefarm-partial-{uuid.uuid4().hex[:8]}{os.path.splitext(target)[1]}"
        self.path = os.path.join(os.path.dirname(self.target), name)
        open(self.path, "xb").close()
        with suppress(OSError):
            shutil.copymode(self.target, self.path)

    def commit(self) -> None:
        if self.is_direct:
            return
        if os.path.exists(self.target):
            # A loss of power must not leave an empty file in place of the older one.
            with open(self.path, "rb") as file:
                os.fsync(file.fileno())
        os.replace(self.path, self.target)

    def discard(self) -> None:
        if not self.is_direct:
            with suppress(FileNotFoundError):
                os.remove(self.path)


@contextmanager
def replacing(target: str) -> Iterator[str]:
    """Gives the path to write to. After any failure, `target` is as it was."""
    draft = Draft(target)
    try:
        yield draft.path
        draft.commit()
    finally:
        draft.discard()


def _identity(path: str) -> Tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def overwritten(outputs: Iterable[str], inputs: Iterable[str]) -> str:
    """The first output that is one of the inputs, by any name or link; empty if none is."""
    identities = {_identity(path) for path in inputs if os.path.exists(path)}
    return next((path for path in outputs if os.path.exists(path) and _identity(path) in identities), "")


def check_outputs_file(path: str, bundle: str, inputs: str = "") -> None:
    """Refuses an --outputs that names the run's inputs, or a file of its bundle."""
    bundle_files = [os.path.join(bundle, name) for name in (SUMS, *read_sums(bundle))]
    if overwritten([path], [inputs, *bundle_files]):
        raise BundleError(f"{path} is an input of this run, and would be overwritten. Give --outputs another path.")
