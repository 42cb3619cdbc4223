"""The pods that the site would make for one spawn, with each model's overrides, before they have a GPU."""

from gpu_spawner.admission.placement import model_choices, withdraw_own_request
from gpu_spawner.admission.request import Request
from gpu_spawner.claims.asks import ChosenGpus, Draft, ModelKeys
from gpu_spawner.cluster.pods import read_demand
from gpu_spawner.hub.drafts import plain_pod
from gpu_spawner.hub.form_fields import OptionsReader
from gpu_spawner.hub.manifests import to_manifest
from gpu_spawner.hub.upstream import Settings, log_name


class Rehearsals:
    """There is one rehearsal for each set of `models` overrides."""

    def __init__(self, spawner: OptionsReader, profiles: list[Settings]) -> None:
        self._spawner, self._profiles = spawner, profiles
        self._config = spawner.gpu_runtime.config
        self._fixed = spawner.fixed_requirements()
        self._drafts: dict[ModelKeys, Draft] = {}
        self._start_timeouts: dict[ModelKeys, int] = {}

    async def ask(self, request: Request) -> ChosenGpus:
        controller = self._spawner.gpu_runtime.controller
        if self._config is not controller.config:
            self._config, self._drafts = controller.config, {}
        models = controller.cluster.snapshot().models
        for keys in sorted({self._config.model_keys(model, models) for model in models} or {()}):
            if keys not in self._drafts:
                await self._rehearse(keys)
        return ChosenGpus(request, tuple(self._drafts.values()))

    def covers(self, keys: ModelKeys) -> bool:
        """The configuration may have changed since the rehearsal, and the overrides with it."""
        return keys in self._drafts and self._config is self._spawner.gpu_runtime.config

    def start_timeout(self, keys: ModelKeys) -> int:
        return self._start_timeouts[keys]

    async def _rehearse(self, keys: ModelKeys) -> None:
        spawner, cluster = self._spawner, self._spawner.gpu_runtime.cluster
        twin, config = spawner.rehearsal(), self._config
        twin.profile_list = self._profiles  # a callable may be slow, and has been called already
        # The site's code may rely on what its own `start` sets up. Then the settings alone have to do; and if
        # the fault is real, it comes again when the server starts.
        try:
            await twin.load_user_options()
        except Exception:
            spawner.log.debug("Cannot rehearse the profile of %s", log_name(spawner), exc_info=True)
        twin.apply_gpu_overrides(keys, config)
        try:
            pod = to_manifest(await twin.get_pod_manifest())
        except Exception:
            spawner.log.debug("Cannot rehearse the pod of %s", log_name(spawner), exc_info=True)
            pod = plain_pod(twin)
        had_gpu = twin.had_own_gpu(pod, config)
        liftable = model_choices(read_demand(pod["spec"]), config) - self._fixed if had_gpu else ()
        pod = withdraw_own_request(pod, config, (), had_gpu=False)
        demand = cluster.constraints.demand_of(pod, twin.namespace, config.pod.runtime_class)
        self._drafts[keys] = Draft(keys, demand, frozenset(liftable))
        self._start_timeouts[keys] = twin.start_timeout
