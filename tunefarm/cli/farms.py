"""Which farm a command works on: a results folder here, or the daemon that `--server` names."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TypeAlias

import typer

from tunefarm.core.errors import InputError

if TYPE_CHECKING:
    from tunefarm.daemon.client import RemoteFarm
    from tunefarm.daemon.farms import LocalFarm

Farm: TypeAlias = "LocalFarm | RemoteFarm"
Server = Annotated[
    str | None,
    typer.Option("--server", metavar="URL", help="Work through the daemon at this URL. Default: TUNEFARM_SERVER."),
]


def server_url(results: Path | None, server: str | None) -> str | None:
    if results and server:
        raise InputError("--results and --server both say where the jobs are. Give one of them.")
    return None if results else server or os.environ.get("TUNEFARM_SERVER") or None


@contextmanager
def open_farm(
    results: Path | None, server: str | None, mode: Literal["read", "write", "create", "tidy"], attended: bool = False
) -> Iterator[Farm]:
    """`tidy` writes even on a full disk. With `attended`, the command will stay with the jobs that it queues."""
    if url := server_url(results, server):
        from tunefarm.daemon.client import RemoteFarm

        with RemoteFarm(url) as farm:
            yield farm
        return
    from tunefarm.core.config import results_folder
    from tunefarm.daemon.farms import LocalFarm
    from tunefarm.store.database import Database
    from tunefarm.store.tidying import opened_to_tidy

    folder = results_folder(results)
    with opened_to_tidy(folder) if mode == "tidy" else Database(folder, mode) as database:
        yield LocalFarm(database, attended)


def index_bytes(results: Path | None, server: str | None) -> int:
    """The room that closing the farm may free. A daemon's stays open."""
    from tunefarm.core.config import results_folder
    from tunefarm.store import tidying

    return 0 if server_url(results, server) else tidying.index_bytes(results_folder(results))
