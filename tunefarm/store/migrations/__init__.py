"""Alembic's migrations. Revisions are the numbers 1, 2, 3..., so that a newer database can be told at a glance."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from sqlalchemy import Connection
from sqlalchemy.dialects.sqlite import insert

from tunefarm.store.database import Database
from tunefarm.store.schema import plans


def upgrade(connection: Connection) -> None:
    """Runs inside the caller's transaction, so a failed upgrade leaves the database as it was."""
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    command.upgrade(config, "head")


def add_plan(database: Database, job_id: int, plan: str) -> None:
    """Stores the plan of a job of format 1, unless another process has done so meanwhile."""
    with database.writing() as connection:
        connection.execute(insert(plans).values(job_id=job_id, plan=plan).on_conflict_do_nothing())
