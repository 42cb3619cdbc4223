"""The hub's own checks and drafts, for commands that have no hub."""

import asyncio
from collections.abc import Sequence
from importlib.metadata import version

from traitlets import TraitError
from traitlets.config import Config

from gpu_spawner.admission.candidates import Drafts
from gpu_spawner.cluster.pods import Demand
from gpu_spawner.cluster.snapshot import Snapshot
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.hub.checking import check_overrides, settings_of
from gpu_spawner.hub.drafts import site_drafts
from gpu_spawner.hub.setup import site_class, with_gpus
from gpu_spawner.k8s.documents import InputError


class OfflineSite:
    def __init__(self, spawner_class: str | None = None) -> None:
        """`spawner_class` is written as for `c.JupyterHub.spawner_class`."""
        try:
            found = site_class(Config(JupyterHub={"spawner_class": spawner_class}))
        except (TraitError, ImportError) as error:
            raise InputError(f"cannot use the spawner class {spawner_class}: {error}") from None
        self._class = with_gpus(found)
        self.title = f"{found.__name__} on " * bool(spawner_class)
        self.title += f"KubeSpawner {version('jupyterhub-kubespawner')}"

    def check(self, config: GpuConfig) -> None:
        check_overrides(settings_of(self._class, Config()), config)

    def drafts(self, pod: Demand, config: GpuConfig, snapshot: Snapshot) -> Drafts:
        """`pod` has the node selector, tolerations and priority class of the site's pods."""
        site = settings_of(self._class, Config())
        site.node_selector = {each.key: each.values[0] for each in pod.selector}
        site.tolerations = [each.to_manifest() for each in pod.tolerations]
        site.priority_class_name = pod.priority_class

        async def for_each_model() -> dict[str, Sequence[Demand]]:
            drafts = site_drafts(site, config).for_offers(snapshot)
            found = {model: drafts(model) for model in snapshot.models}
            await asyncio.sleep(0)  # This starts KubeSpawner's task that closes its client.
            return found

        # A draft is serialized by KubeSpawner's client, which exists only in an event loop.
        return asyncio.run(for_each_model()).__getitem__
