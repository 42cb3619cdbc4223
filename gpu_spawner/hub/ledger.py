"""Starts the hub's ledger, in the place that is configured or else beside the hub's own database."""

import logging
from pathlib import Path

from traitlets.config import Config

from gpu_spawner.broker.broker import Broker
from gpu_spawner.broker.ledger import Ledger
from gpu_spawner.store.database import Store
from gpu_spawner.store.location import FILE_NAME, SPARE_FILE_NAME, folder_of


def start_ledger(broker: Broker, config: Config, log: logging.Logger) -> Ledger:
    hub_db_url = config.JupyterHub.get("db_url")
    hubs_folder = folder_of(hub_db_url if isinstance(hub_db_url, str) else "jupyterhub.sqlite")
    folder = hubs_folder or Path.cwd()
    location = broker.config.ledger_url or str(folder / FILE_NAME)
    if not (hubs_folder or broker.config.ledger_url):
        log.warning(
            "gpu-spawner keeps its ledger in %s. The hub's own database is no file, so that folder may not "
            "outlast the hub: set ledger_url in gpu_config.",
            location,
        )
    return Ledger(Store(location), folder / SPARE_FILE_NAME, broker, log)
