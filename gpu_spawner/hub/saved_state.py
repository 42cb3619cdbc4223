"""Finds the servers for which an earlier hub has saved something."""

from jupyterhub import orm
from sqlalchemy import Text, cast, literal_column
from sqlalchemy.orm import Session


def spawners_with(db: Session, key: str) -> list[orm.Spawner]:
    """Those whose saved state mentions this key. The database does the search, since a hub has many."""
    # SQLAlchemy logs a warning for any expression that has the type of `orm.Spawner.state`.
    state = cast(literal_column(f"{orm.Spawner.__tablename__}.state"), Text)
    return list(db.query(orm.Spawner).filter(state.contains(key)))
