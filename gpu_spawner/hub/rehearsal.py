"""The pod that the site would make for one spawn, found out on copies of the spawner before it starts."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from gpu_spawner.core.config import GpuConfig
from gpu_spawner.core.placement import Manifest, withdraw_own_request
from gpu_spawner.core.pods import Demand, read_demand
from gpu_spawner.core.selectors import Requirement
from gpu_spawner.core.snapshot import Snapshot
from gpu_spawner.core.spots import Drafts
from gpu_spawner.hub.manifests import to_manifest
from gpu_spawner.hub.reach import Settings, plain_pod

ModelKeys = tuple[str, ...]


@dataclass(frozen=True)
class Draft:
    pod: Manifest
    demand: Demand
    start_timeout: int


class Rehearsals:
    """One spawn's drafts: one for each set of `models` overrides."""

    def __init__(
        self, spawner: Any, profiles: list[Settings], config: GpuConfig, site_wide: Collection[Requirement]
    ) -> None:
        self._rehearse = partial(_rehearse, spawner, profiles, config=config, site_wide=site_wide)
        self._config = config
        self._drafts: dict[ModelKeys, Draft] = {}

    @property
    def shape(self) -> object:
        return {keys: draft.demand for keys, draft in self._drafts.items()}

    def covers(self, models: Collection[str]) -> bool:
        return not self._missing(models)

    async def cover(self, models: Collection[str]) -> None:
        for keys in self._missing(models):
            self._drafts[keys] = await self._rehearse(keys)

    def of(self, keys: ModelKeys) -> Draft:
        """Another's stands in for a model that has turned up since `cover`."""
        return self._drafts.get(keys) or next(iter(self._drafts.values()))

    def drafts(self, snapshot: Snapshot) -> Drafts:
        return lambda model: [self.of(self._config.model_keys(model, snapshot.models)).demand]

    def _missing(self, models: Collection[str]) -> set[ModelKeys]:
        return {self._config.model_keys(model, models) for model in models} - self._drafts.keys()


async def _rehearse(
    spawner: Any,
    profiles: list[Settings],
    model_keys: ModelKeys,
    config: GpuConfig,
    site_wide: Collection[Requirement],
) -> Draft:
    """With the chosen profile, and the overrides of these `models` entries."""
    twin = spawner.rehearsal()
    twin.profile_list = profiles  # a callable may be slow, and has been called already
    # The site's code may rely on what its own `start` sets up. Then the settings alone have to do; and if
    # the fault is real, it comes again when the server starts.
    try:
        await twin.load_user_options()
    except Exception:
        spawner.log.debug("Cannot rehearse the profile of %s", spawner._log_name, exc_info=True)
    twin._apply_gpu_overrides(model_keys)
    try:
        pod = to_manifest(await twin.get_pod_manifest())
    except Exception:
        spawner.log.debug("Cannot rehearse the pod of %s", spawner._log_name, exc_info=True)
        pod = plain_pod(partial(getattr, twin))
    pod = withdraw_own_request(pod, config, site_wide)
    return Draft(pod, read_demand(pod["spec"]), twin.start_timeout)
