"""Adds the table of the line, and to each record its account, its price and its user's id."""

from alembic import op
from sqlalchemy import Boolean, Column, Double, Integer, String, Text
from sqlalchemy.dialects.mysql import LONGTEXT

revision = "2"
down_revision = "1"

KEY = Text().with_variant(String(255), "mysql", "mariadb")
DOCUMENT = Text().with_variant(LONGTEXT(), "mysql", "mariadb")


def upgrade() -> None:
    op.add_column("gpu_spawner_records", Column("user_id", Text))
    op.add_column("gpu_spawner_records", Column("account", Text))
    op.add_column("gpu_spawner_records", Column("price", Double))
    op.create_table(
        "gpu_spawner_claims",
        Column("claim_id", KEY, primary_key=True),
        Column("user_name", Text, nullable=False),
        Column("user_id", Text),
        Column("server_name", Text, nullable=False),
        Column("gpus", Integer, nullable=False),
        Column("ask", DOCUMENT, nullable=False),
        Column("joined_at", Double, nullable=False),
        Column("deadline", Double),
        Column("held_until", Double),
        Column("is_change", Boolean, nullable=False),
        Column("starts_by", Double),
        Column("starts_on", Text),
        mysql_collate="utf8mb4_bin",
        mariadb_collate="utf8mb4_bin",
    )
