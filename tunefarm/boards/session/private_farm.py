"""Where a job with no key finds its board."""

from contextlib import AbstractContextManager, nullcontext

from tunefarm.boards.session.connect import THIS_MACHINE, Place


def private_farm() -> AbstractContextManager[Place]:
    return nullcontext(THIS_MACHINE)
