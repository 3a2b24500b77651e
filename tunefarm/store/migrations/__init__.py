"""Alembic's migrations. Revisions are the numbers 1, 2, 3..., so that a newer database can be told at a glance."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from sqlalchemy import Connection


def upgrade(connection: Connection) -> None:
    """Runs inside the caller's transaction, so a failed upgrade leaves the database as it was."""
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    command.upgrade(config, "head")
