"""The steps of a spawn, in the order in which JupyterHub and KubeSpawner take them."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

from jupyterhub.utils import maybe_future

from gpu_spawner.admission.placement import own_gpu_resource, withdraw_own_request
from gpu_spawner.admission.request import Request
from gpu_spawner.claims.asks import ChosenGpus
from gpu_spawner.claims.claim import RunningPod
from gpu_spawner.cluster.pods import read_demand
from gpu_spawner.cluster.servers import Server
from gpu_spawner.hub.creating import create_gpu_pod
from gpu_spawner.hub.failures import never_counted
from gpu_spawner.hub.form_fields import OptionsReader
from gpu_spawner.hub.judging import judge_options
from gpu_spawner.hub.launch import CANCELLED, Launch
from gpu_spawner.hub.manifests import to_manifest, write_back
from gpu_spawner.hub.options import options_with, read_options
from gpu_spawner.hub.outages import OutlastsOutages
from gpu_spawner.hub.placing import place, place_when_free
from gpu_spawner.hub.profiles import prepare_options
from gpu_spawner.hub.progress import Event, PodWatch, with_our_news
from gpu_spawner.hub.run_state import HostsRuns
from gpu_spawner.hub.stop_notice import StopNotice
from gpu_spawner.hub.switching import Switch
from gpu_spawner.hub.time_limits import TimeLimited
from gpu_spawner.hub.upstream import apply_overrides
from gpu_spawner.hub.users import note_pod


class GPUSpawner(HostsRuns, StopNotice, TimeLimited, OutlastsOutages, OptionsReader):
    """A KubeSpawner whose users pick from the cluster's real GPUs."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.gpu_attempt = Launch(self)
        # The hub saves a spawn's options before anything can refuse them.
        self._options_that_ran = self.orm_spawner and self.orm_spawner.user_options

    async def apply_group_overrides(self) -> None:
        self._renew_gpu_attempt()  # the hub stops a cancelled spawn a second late, or never if another begins
        self.gpu_runtime.kept_places.forget(self.server_key)
        await super().apply_group_overrides()

    async def on_user_options(self, user_options: dict[str, Any]) -> None:
        attempt, before = self.gpu_attempt, self.user_options
        async with never_counted(attempt):
            await prepare_options(self, attempt)
        async with never_counted(attempt, attempt.is_our_concern):
            await super().on_user_options(user_options if self.user_options is before else self.user_options)

    async def run_pre_spawn_hook(self) -> None:
        """Every way in passes here: the form, a link, the REST API and replayed options."""
        attempt = self.gpu_attempt
        async with never_counted(attempt):
            self._show_users_choice()
        async with never_counted(attempt, attempt.is_our_concern):
            with self.picking(self.has_site_options), self.noting_pre_spawn_hook():
                await maybe_future(super().run_pre_spawn_hook())
        async with never_counted(attempt):
            await judge_options(attempt)

    def start(self) -> "asyncio.Future[Any]":
        attempt, watch = self.gpu_attempt, PodWatch(self.gpu_attempt)
        starting = asyncio.ensure_future(maybe_future(super().start()))

        async def see_through() -> Any:
            async with never_counted(attempt, attempt.is_our_concern):
                address = await watch.see_through(starting)
            self.forget_choice()
            attempt.has_started = True
            if attempt.declines_gpu:  # It may be waiting for one in the background.
                self.note_running_pod()
            self._options_that_ran = self.orm_spawner and self.orm_spawner.user_options
            return address

        watching = asyncio.ensure_future(see_through())
        watching.add_done_callback(lambda _: starting.cancel())
        return watching

    async def load_user_options(self) -> None:
        self.note_settings_before_profile()  # a site's `pre_spawn_hook` may apply the profile early
        await super().load_user_options()
        self._show_users_choice()
        if chosen := self.gpu_attempt.chosen:
            self.apply_gpu_overrides(chosen.model_keys, self.gpu_attempt.config)
        apply_overrides(self, self.gpu_attempt.overrides)

    def _show_users_choice(self) -> None:
        attempt = self.gpu_attempt
        if attempt.resource or attempt.declines_gpu:
            self.set_gpu_resource(*attempt.resource or ("", 0), self.gpu_attempt.config)

    async def get_pod_manifest(self) -> Any:
        pod = await super().get_pod_manifest()
        if self.is_rehearsal:
            return pod
        attempt, config = self.gpu_attempt, self.gpu_attempt.config
        async with never_counted(attempt):
            manifest = to_manifest(pod)
            if chosen := attempt.chosen:
                manifest = self.make_way(manifest, config, self.fixed_requirements() | chosen.requirements)
            elif attempt.declines_gpu:
                manifest = withdraw_own_request(manifest, config, (), for_cpu=True, had_gpu=True)
            elif config.pod.override and own_gpu_resource(manifest, config):
                self.apply_gpu_overrides((), config)
                manifest = to_manifest(pod := await super().get_pod_manifest())
            # Without a grant, the pod is judged once the site's hook has had its say.
            is_known = chosen or not (self.modify_pod_hook or own_gpu_resource(manifest, config))
            write_back(pod, place(attempt, manifest) if is_known else manifest)
        return pod

    async def on_create_pod(self, pod: Any, request_timeout: float) -> bool:
        """`modify_pod_hook` has run, and may have added a GPU or replaced what we set."""
        attempt, send = self.gpu_attempt, partial(super().on_create_pod, pod, request_timeout)
        async with never_counted(attempt):
            write_back(pod, await place_when_free(attempt, to_manifest(pod)))
            note_pod(self)
            if grant := attempt.placed_by:
                await create_gpu_pod(attempt, grant, pod, send)
                return True
        return bool(await send())

    async def progress(self) -> AsyncIterator[Event]:
        async with aclosing(with_our_news(self, super().progress())) as events:
            async for event in events:
                yield event

    def running_pod(self) -> RunningPod | None:
        pod = self.pod_reflector and self.pod_reflector.pods.get(f"{self.namespace}/{self.pod_name}")
        node = pod and pod["spec"].get("nodeName")
        return RunningPod(node, read_demand(pod["spec"])) if node else None

    def note_running_pod(self) -> None:
        self.gpu_runtime.controller.note_beside(self.server_key, self.running_pod())

    async def switch_to_line(self) -> Switch | None:
        """A borrower whose GPUs are taken back is restarted without them, and waits in the background."""
        if self.gpu_run:  # Its command would not start again.
            return None
        request = (await read_options(self)).request
        change = self.gpu_runtime.controller.change_of(self.server_key)
        if change and isinstance(change.ask, ChosenGpus):  # Its user has asked for other GPUs since.
            request = change.ask.request
        if request.count:
            options = await options_with(self, replace(request, wait="background"))
        else:  # A profile's own GPUs can be waited for only on the progress page.
            options = self.saved_options() | {"gpu_wait": True}
        why = "The owners of your borrowed GPU needed it back, so your server was restarted without it."
        return Switch(options, await options_with(self, Request()), time.time(), why=why)

    def has_pod_of(self, server: Server) -> bool:
        """Whether that is the pod of the present server, and not one that an earlier start has left."""
        if self.pending == "spawn" and server.claim_id:
            return self.gpu_attempt.id == server.claim_id
        return self.is_present_pod(server)

    def run_post_stop_hook(self) -> Any:
        attempt = self.gpu_attempt
        if attempt.is_waiting:
            # A user's stop cancels the spawn first. So this is a hub that stops all servers as it exits.
            attempt.controller.keep_without_spawn(attempt.id)
            self.gpu_attempt = Launch(self)
        elif not attempt.has_started and (attempt.wants_gpu or attempt.is_refused) and self.orm_spawner:
            self.orm_spawner.user_options = self._options_that_ran  # for a REST call with no body
        if not self.gpu_switch:
            attempt.controller.end_change(self.server_key)
        self._renew_gpu_attempt()
        self.forget_last_spawn()
        return super().run_post_stop_hook()

    async def delete_forever(self) -> None:
        self.gpu_runtime.controller.end_kept(self.server_key)
        self.gpu_runtime.kept_places.forget(self.server_key)
        await super().delete_forever()

    def _renew_gpu_attempt(self) -> None:
        """Releases all that the last spawn holds, and prepares for the next."""
        self.gpu_attempt.controller.end(self.gpu_attempt.id, CANCELLED)
        self.gpu_attempt = Launch(self)
        self.has_replaced_own_gpu, self._before_profile = False, None
