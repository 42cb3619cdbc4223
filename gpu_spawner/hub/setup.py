"""`gpu_spawner.configure(c)`."""

import asyncio
import gc
from contextlib import suppress
from functools import partial
from typing import Any

from jupyterhub.app import JupyterHub
from kubespawner import KubeSpawner
from traitlets import TraitError
from traitlets.config import Config
from traitlets.config.loader import LazyConfigValue

from gpu_spawner.files import load_config
from gpu_spawner.hub.checking import check_overrides, settings_of
from gpu_spawner.hub.handlers import extend_handlers
from gpu_spawner.hub.routes import ROUTES
from gpu_spawner.hub.runtime import runtime_of_hub
from gpu_spawner.hub.spawner import GPUSpawner
from gpu_spawner.hub.templating import add_templates
from gpu_spawner.k8s.documents import InputError


class BadConfiguration(InputError, TraitError):
    """JupyterHub reports a TraitError from a configuration file in a few lines, and exits."""


def configure(c: Config) -> None:
    """Turn gpu-spawner on. Call it last in `jupyterhub_config.py`.

    It checks `c.GPUSpawner.gpu_config`, adds the selector to the site's own KubeSpawner class, and adds
    the routes and the admin's page.
    """
    spawner_class = site_class(c)
    is_first_call = not getattr(spawner_class, "has_gpu_routes", False)
    if is_first_call:
        spawner_class = with_gpus(spawner_class)
    settings = settings_of(spawner_class, c)
    try:
        load_config(settings.gpu_config, partial(check_overrides, settings))
    except InputError as error:
        raise BadConfiguration(str(error)) from None
    if is_first_call:
        c.JupyterHub.spawner_class = spawner_class
        c.JupyterHub.extra_handlers.extend(ROUTES)
        add_templates(c)
        extend_handlers()
        with suppress(RuntimeError):  # no event loop: this is not a hub that is starting
            asyncio.get_running_loop().call_soon(_start_watching)


def with_gpus(spawner_class: Any) -> Any:
    # GPUSpawner goes first, so that it edits the pod that the site's class has finished with.
    bases = (spawner_class,) if issubclass(spawner_class, GPUSpawner) else (GPUSpawner, spawner_class)
    attributes = {"has_gpu_routes": True, "__module__": "gpu_spawner"}
    return type(f"{spawner_class.__name__}WithGPUs", bases, attributes)


def site_class(c: Config) -> Any:
    configured = c.JupyterHub.get("spawner_class")
    if configured is None or isinstance(configured, LazyConfigValue):
        return KubeSpawner
    found = JupyterHub.class_traits()["spawner_class"].validate(None, configured)
    if not issubclass(found, KubeSpawner):
        raise BadConfiguration(f"gpu-spawner needs a KubeSpawner, but spawner_class is {found.__name__}")
    return found


def _start_watching() -> None:
    """Runs once the hub has read all of its configuration, so that the first user finds the counts ready."""
    if not JupyterHub.initialized():
        return
    hub = JupyterHub.instance()
    if not issubclass(hub.spawner_class, GPUSpawner):
        hub.log.error("gpu-spawner is off: spawner_class was set again after gpu_spawner.configure(c).")
        return
    # Listing a cluster sets off full garbage collections, and each would hold the event loop for a fifth
    # of a second to walk what the hub's imports made. That stays for good, so take it out of them.
    gc.freeze()
    try:
        runtime_of_hub(hub.spawner_class, hub.config)
    except Exception as error:
        hub.log.warning("gpu-spawner cannot connect to Kubernetes yet: %s", error)
