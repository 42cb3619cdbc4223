"""Where the ledger is, and how to connect to it."""

import re
from importlib.util import find_spec
from pathlib import Path

from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, event, make_url

from gpu_spawner.store import LedgerError

FILE_NAME = "gpu-spawner.sqlite"
SPARE_FILE_NAME = "gpu-spawner-unwritten.sqlite"
PATIENCE_SECONDS = 10
# Without these, libpq waits for ever to connect, and for hours on a server that has vanished.
_LIBPQ = {
    "connect_timeout": PATIENCE_SECONDS,
    "keepalives_idle": PATIENCE_SECONDS,
    "keepalives_interval": 5,
    "keepalives_count": 3,
}
_LIBPQ_DRIVERS = ("psycopg2", "psycopg")


def folder_of(hub_db_url: str) -> Path | None:
    """None if the hub's database is no file."""
    url = _parse(hub_db_url)
    if url.get_backend_name() != "sqlite" or url.query.get("mode") == "memory":
        return None
    path = (url.database or "").removeprefix("file:" if "uri" in url.query else "")
    return None if path in ("", ":memory:") else Path(path).absolute().parent


def describe(location: str) -> str:
    """For messages: without the password, which can also be among the parameters."""
    if "://" not in location:
        return location
    return re.sub(r"://.*@", "://", re.sub(r"\?\w+=.*", "", location))


def make_engine(location: str, must_exist: bool) -> Engine:
    """It keeps no connection, so a server that was restarted or a file that was replaced needs no care."""
    try:
        url = _parse(location)
    except Exception:  # whose message could quote the password
        raise LedgerError("that is not a database's URL") from None
    if url.get_backend_name() == "sqlite":
        if must_exist and not Path(url.database or "").is_file():
            raise LedgerError("there is no such file")
        engine = create_engine(url, poolclass=NullPool, connect_args={"timeout": PATIENCE_SECONDS})
        event.listen(engine, "begin", _begin_in_sqlite)
        return engine
    if url.get_backend_name() not in ("postgres", "postgresql"):
        raise LedgerError("only SQLite and PostgreSQL are supported")
    # SQLAlchemy 2.0 and 2.1 default to different drivers, and Zero to JupyterHub's image has only one.
    driver = url.drivername.partition("+")[2] or next(filter(find_spec, _LIBPQ_DRIVERS), None)
    if not driver:
        raise LedgerError("PostgreSQL needs a driver: pip install 'gpu-spawner[postgres]'")
    options = {key: value for key, value in _LIBPQ.items() if key not in url.query}
    engine = create_engine(
        url.set(drivername=f"postgresql+{driver}"),
        poolclass=NullPool,
        connect_args=options if driver in _LIBPQ_DRIVERS else {},
    )
    limit = f"SET LOCAL lock_timeout = '{PATIENCE_SECONDS}s'"
    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql(limit))
    return engine


def _begin_in_sqlite(connection: Connection) -> None:
    """Python's driver begins no transaction for a CREATE, so a crash could leave half a migration."""
    connection.exec_driver_sql("PRAGMA temp_store = MEMORY")  # so that a report needs no room on the disk
    # A transaction that has read already does not wait for its turn to write, but fails.
    is_write = connection.get_execution_options().get("is_write")
    connection.exec_driver_sql("BEGIN IMMEDIATE" if is_write else "BEGIN")


def _parse(location: str) -> URL:
    return make_url(location) if "://" in location else URL.create("sqlite", database=location)
