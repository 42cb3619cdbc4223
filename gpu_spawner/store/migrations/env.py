"""Alembic runs this file, in the transaction of `schema.ensure_current`."""

from alembic import context

from gpu_spawner.store.schema import VERSION_TABLE

context.configure(context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
