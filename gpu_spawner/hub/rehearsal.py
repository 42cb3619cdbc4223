"""The pod that the site would make for one spawn, found out on copies of the spawner before it starts."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from gpu_spawner.core.config import GpuConfig
from gpu_spawner.core.placement import Manifest, withdraw_own_request
from gpu_spawner.core.pods import Demand, read_demand
from gpu_spawner.core.selectors import Requirement
from gpu_spawner.hub.manifests import to_manifest
from gpu_spawner.hub.reach import Settings, plain_pod

ModelKeys = tuple[str, ...]


@dataclass(frozen=True)
class Draft:
    pod: Manifest
    demand: Demand
    start_timeout: int


async def rehearse(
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
