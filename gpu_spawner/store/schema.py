"""The tables of the ledger and the line, and their version. To change them, add a migration."""

import threading
from functools import cache
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.script import ScriptDirectory
from sqlalchemy import (
    Boolean,
    Column,
    Connection,
    Double,
    Integer,
    MetaData,
    String,
    Table,
    Text,
    column,
    inspect,
    select,
    table,
)
from sqlalchemy.dialects.mysql import LONGTEXT

from gpu_spawner.store import LedgerError

# The ledger may share a database with JupyterHub, which uses the default name `alembic_version`.
VERSION_TABLE = "gpu_spawner_version"
MIGRATIONS = Path(__file__).with_name("migrations")
_migrating = threading.Lock()  # Alembic keeps a migration's state in globals.
_KEY = Text().with_variant(String(255), "mysql", "mariadb")  # MySQL cannot index a TEXT column.

_METADATA = MetaData()

records = Table(
    "gpu_spawner_records",
    _METADATA,
    Column("claim_id", _KEY, primary_key=True),
    Column("user_name", _KEY, nullable=False, index=True),
    Column("server_name", Text, nullable=False),
    Column("group_names", Text, nullable=False),
    Column("model", Text, nullable=False),
    Column("mode", Text, nullable=False),
    Column("mig_profile", Text),
    Column("count", Integer, nullable=False),
    Column("cards", Double, nullable=False),
    Column("started_at", Double, nullable=False),
    Column("ended_at", Double, nullable=False, index=True),
    Column("is_open", Boolean, nullable=False, index=True),
    Column("known_seconds", Double, nullable=False),
    Column("busy_seconds", Double),
    Column("idle_stop_at", Double),
    Column("idle_dry_run_at", Double),
    Column("user_id", Text),
    Column("account", Text),
    Column("price", Double),
)
claims = Table(
    "gpu_spawner_claims",
    _METADATA,
    Column("claim_id", _KEY, primary_key=True),
    Column("user_name", Text, nullable=False),
    Column("user_id", Text),
    Column("server_name", Text, nullable=False),
    Column("gpus", Integer, nullable=False),
    Column("ask", Text().with_variant(LONGTEXT(), "mysql", "mariadb"), nullable=False),
    Column("joined_at", Double, nullable=False),
    Column("deadline", Double),
    Column("held_until", Double),
    Column("is_change", Boolean, nullable=False),
    Column("starts_by", Double),
    Column("starts_on", Text),
)


def version_of(connection: Connection) -> str | None:
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    return connection.scalar(select(table(VERSION_TABLE, column("version_num"))))


def ensure_current(connection: Connection, may_migrate: bool, may_be_older: bool = False) -> bool:
    """Creates or migrates the ledger, and returns whether it was created. A newer schema is refused."""
    versions, found = _versions(MIGRATIONS), version_of(connection)
    if found == versions[0]:
        return False
    if found and found not in versions:
        raise LedgerError(
            f"its schema has version {found}, and this release knows only up to {versions[0]}: "
            "upgrade gpu-spawner"
        )
    if not may_migrate:
        if found and may_be_older:
            return False
        raise LedgerError(
            "its schema is older than this release: upgrade the hub, which migrates it"
            if found
            else "there is no ledger in that database"
        )
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    with _migrating:
        command.upgrade(config, "head")
    return not found


@cache
def _versions(folder: Path) -> list[str]:
    """Returns the known schema versions, newest first."""
    return [script.revision for script in ScriptDirectory(str(folder)).walk_revisions()]
