"""The spawner's second half: judging the request, and writing the verdict into the pod."""

import asyncio
import uuid
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from jupyterhub.utils import maybe_future

from gpu_spawner.core.admission import Refusal, admit, adopt, confirm
from gpu_spawner.core.grant import Grant
from gpu_spawner.core.placement import (
    Manifest,
    may_use_unmanaged_gpu,
    own_gpu_resource,
    place_on_cpu,
    place_on_gpu,
    withdraw_own_request,
)
from gpu_spawner.core.pods import read_demand
from gpu_spawner.core.request import MalformedRequest, Request, is_request_key, parse_request
from gpu_spawner.core.selectors import Requirement
from gpu_spawner.core.snapshot import Snapshot
from gpu_spawner.hub import compat
from gpu_spawner.hub.form import GpuForm
from gpu_spawner.hub.manifests import to_manifest, write_back
from gpu_spawner.hub.reach import Settings, node_requirements, profiles_of
from gpu_spawner.hub.rehearsal import Draft, ModelKeys, rehearse

_MISCONFIGURED = Refusal(
    "unavailable",
    "GPUs are off because the hub's gpu_config has an error. Tell your admin: it is in the log.",
)


class GPUSpawner(GpuForm):
    """A KubeSpawner whose users pick from the cluster's real GPUs."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._broker = self.gpu_runtime.broker
        self._claim_id = ""
        self._grant: Grant | None = None
        self._model_keys: ModelKeys = ()
        self._site_wide: Collection[Requirement] = ()

    async def run_pre_spawn_hook(self) -> None:
        """Every way in passes here: the form, a link, the REST API and replayed options."""
        self._claim_id, self._grant = uuid.uuid4().hex, None
        await maybe_future(super().run_pre_spawn_hook())
        saved = self.user_options if isinstance(self.user_options, dict) else {}
        options = {key: value for key, value in saved.items() if is_request_key(key)}
        if options in ({}, Request().to_options()):
            return
        profiles = await profiles_of(self)
        try:
            if profiles:
                options = _without_profile_options(options, self._get_profile(saved.get("profile"), profiles))
            request = parse_request(options)
        except MalformedRequest as error:
            await self._refuse(await self._malformed(error))
        if request.count:
            await self._admit(request, profiles)

    async def _admit(self, request: Request, profiles: list[Settings]) -> None:
        broker, config = self._broker, self._broker.config
        if self.gpu_runtime.is_misconfigured:
            await self._refuse(_MISCONFIGURED)
        self._site_wide = node_requirements(partial(getattr, self))  # no profile has been applied yet
        await broker.first_list()
        drafts: dict[ModelKeys, Draft] = {}

        def unrehearsed(snapshot: Snapshot) -> set[ModelKeys]:
            return {config.model_keys(model, snapshot.models) for model in snapshot.models} - drafts.keys()

        def shape() -> object:
            return request, {keys: draft.demand for keys, draft in drafts.items()}

        # A loop, because a new model may turn up during any `await`.
        while missing := unrehearsed(snapshot := broker.snapshot()):
            for keys in missing:
                drafts[keys] = await rehearse(self, profiles, keys, config, self._site_wide)
            await broker.turn(shape())

        # No `await` from the snapshot to the claim: of two users in a race, the second sees the first.
        keys_of = partial(config.model_keys, all_models=snapshot.models)
        verdict = admit(request, lambda model: [drafts[keys_of(model)].demand], snapshot, config)
        if isinstance(verdict, Refusal):
            await self._refuse(verdict)
        assert verdict.gpu, "admission always names the kind"
        self._grant, self._model_keys = verdict, keys_of(verdict.gpu.model)
        draft = drafts[self._model_keys]
        placed = place_on_gpu(draft.pod, verdict, config, self._claim_id)
        broker.claim(self._claim_id, read_demand(placed["spec"]), shape())
        self.log.info("Granted to %s: %s", self._log_name, verdict.annotation)
        # The hub reads this before KubeSpawner applies any override.
        self._apply_overrides({"start_timeout": draft.start_timeout})

    async def _refuse(self, refusal: Refusal) -> NoReturn:
        # The hub polls as it cleans up, and meanwhile its progress route answers "not starting" instead of
        # with the refusal. Only the first poll has to wait, for KubeSpawner's pod list: get that done here.
        with suppress(Exception):
            await self.poll()
        compat.exempt_from_failure_limit(self)
        raise compat.refusal_error(refusal) from None

    async def _start_reflector(self, kind: str, *args: Any, **kwargs: Any) -> Any:
        """A refusal cancels `progress` at once. If that was starting the events reflector, which all spawners
        share, KubeSpawner would leave it half started, and every later spawn would wait for it in vain."""
        reflector = self.reflectors.get(self._get_reflector_key(kind))
        starting = super()._start_reflector(kind, *args, **kwargs)
        # A shield yields to the event loop, which the poll after a refusal must not do: see `_refuse`.
        is_loaded = reflector and reflector.first_load_future.done()
        return await (starting if is_loaded else asyncio.shield(starting))

    def _apply_gpu_overrides(self, model_keys: ModelKeys) -> None:
        for overrides in self._broker.config.overrides(model_keys):
            self._apply_overrides(overrides)

    async def load_user_options(self) -> None:
        await super().load_user_options()
        if self._grant:
            self._apply_gpu_overrides(self._model_keys)

    async def get_pod_manifest(self) -> Any:
        pod = await super().get_pod_manifest()
        if self.is_rehearsal:
            return pod
        config = self._broker.config
        if self._grant:
            write_back(pod, withdraw_own_request(to_manifest(pod), config, self._site_wide))
        elif config.pod.override and own_gpu_resource(to_manifest(pod), config):
            self._apply_gpu_overrides(())
            pod = await super().get_pod_manifest()
        # Without a grant, it is not known whether this is a CPU pod until the site's hook has had its say.
        if self._grant or not self.modify_pod_hook:
            self._place(pod)
        return pod

    async def _make_create_pod_request(self, pod: Any, request_timeout: float) -> Any:
        """The only step after `modify_pod_hook`, which may have added a GPU or replaced what we set."""
        placed = self._place(pod)
        if self._grant:
            if refusal := confirm(self._grant, read_demand(placed["spec"]), self._broker.snapshot()):
                await self._refuse(refusal)
        elif own_gpu_resource(placed, self._broker.config):
            self._broker.claim(self._claim_id, read_demand(placed["spec"]))
        return await super()._make_create_pod_request(pod, request_timeout)

    def _place(self, pod: Any) -> Manifest:
        """Uses whatever is known of the cluster now, and never waits for more."""
        manifest, config, snapshot = to_manifest(pod), self._broker.config, self._broker.snapshot()
        grant = self._grant
        if not grant and (resource := own_gpu_resource(manifest, config)):
            grant = adopt(resource, read_demand(manifest["spec"]), snapshot, config)
        if grant:
            manifest = place_on_gpu(manifest, grant, config, self._claim_id)
        elif not may_use_unmanaged_gpu(manifest):
            manifest = place_on_cpu(manifest, config, snapshot.nodes)
        write_back(pod, manifest)
        return manifest

    def run_post_stop_hook(self) -> Any:
        self._broker.release(self._claim_id)
        return super().run_post_stop_hook()


def _without_profile_options(options: dict[str, Any], profile: Settings) -> dict[str, Any]:
    """A profile's options are saved beside ours, and one of them may well be called `gpu_type`."""
    theirs = profile.get("profile_options", {})
    for key in options.keys() & theirs.keys():
        if options[key] and options[key] not in list(theirs[key].get("choices", ())):
            raise MalformedRequest(
                f"{key} is an option of this profile: use one of its choices, or another profile."
            )
    return {
        key: value for key, value in options.items() if key.removesuffix("--unlisted-choice") not in theirs
    }
