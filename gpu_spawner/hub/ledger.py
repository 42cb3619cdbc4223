"""Starts the hub's ledger, in the place that is configured or else beside the hub's own database."""

import logging
from pathlib import Path

from traitlets.config import Config

from gpu_spawner.broker.broker import Broker
from gpu_spawner.broker.ledger import Ledger
from gpu_spawner.store.database import Store
from gpu_spawner.store.location import FILE_NAME, beside


def start_ledger(broker: Broker, config: Config, log: logging.Logger) -> Ledger:
    hub_db_url = config.JupyterHub.get("db_url")
    location = broker.config.ledger_url or beside(
        hub_db_url if isinstance(hub_db_url, str) else "jupyterhub.sqlite"
    )
    if not location:
        location = str(Path(FILE_NAME).absolute())
        log.warning(
            "gpu-spawner keeps its ledger in %s. The hub's own database is no file, so that folder may not "
            "outlast the hub: set ledger_url in gpu_config.",
            location,
        )
    return Ledger(Store(location), broker, log)
