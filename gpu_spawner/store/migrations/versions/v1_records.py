"""One record for each grant."""

from alembic import op
from sqlalchemy import Boolean, Column, Double, Integer, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "gpu_spawner_records",
        Column("claim_id", Text, primary_key=True),
        Column("user_name", Text, nullable=False, index=True),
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
    )
