"""The spawner's last part: writing the verdict into the pod, and seeing the pod through."""

import asyncio
import json
import time
from contextlib import aclosing, suppress
from typing import Any

from aiohttp import ClientError
from jupyterhub.utils import maybe_future
from kubernetes_asyncio.client import ApiException
from kubespawner.clients import shared_client

from gpu_spawner.core import hardware
from gpu_spawner.core.admission import adopt, confirm
from gpu_spawner.core.dra import API as DRA_API
from gpu_spawner.core.dra_claims import claim_for, needs_claim
from gpu_spawner.core.grant import CLAIM_ANNOTATION, GROUPS_ANNOTATION, Grant
from gpu_spawner.core.pending import Explanation, explain_rejection
from gpu_spawner.core.placement import (
    Manifest,
    may_use_unmanaged_gpu,
    own_gpu_resource,
    place_on_cpu,
    place_on_gpu,
    withdraw_own_request,
)
from gpu_spawner.core.pods import read_demand
from gpu_spawner.core.servers import Server
from gpu_spawner.core.tolerations import close_reservations
from gpu_spawner.core.verdicts import Refusal, Verdict
from gpu_spawner.hub.attempt import Attempt
from gpu_spawner.hub.judging import GpuJudging
from gpu_spawner.hub.manifests import to_manifest, write_back
from gpu_spawner.hub.podwatch import PodWatch
from gpu_spawner.hub.progress import CANCELLED, POLL_SECONDS
from gpu_spawner.hub.rehearsal import ModelKeys
from gpu_spawner.kube.leftovers import clear_up

_QUOTA_AWAITED = Explanation("The hub's quota of GPUs is used up, or kept for those waiting in line.", "")


class GPUSpawner(GpuJudging):
    """A KubeSpawner whose users pick from the cluster's real GPUs."""

    def _apply_gpu_overrides(self, model_keys: ModelKeys) -> None:
        for overrides in self._broker.config.overrides(model_keys):
            self._apply_overrides(overrides)

    async def load_user_options(self) -> None:
        await super().load_user_options()
        if self.gpu_attempt.grant:
            self._apply_gpu_overrides(self.gpu_attempt.model_keys)
        self._override()

    async def get_pod_manifest(self) -> Any:
        pod = await super().get_pod_manifest()
        if self.is_rehearsal:
            return pod
        config, attempt = self._broker.config, self.gpu_attempt
        if attempt.grant:
            write_back(pod, withdraw_own_request(to_manifest(pod), config, attempt.site_wide))
        elif config.pod.override and own_gpu_resource(to_manifest(pod), config):
            self._apply_gpu_overrides(())
            pod = await super().get_pod_manifest()
        # Without a grant, it is not known whether this is a CPU pod until the site's hook has had its say.
        if attempt.grant or not self.modify_pod_hook:
            self._place(pod)
        return pod

    def _place(self, pod: Any) -> tuple[Manifest, Verdict | None]:
        """Uses whatever is known of the cluster now, and never waits for more."""
        manifest, broker, config = to_manifest(pod), self._broker, self._broker.config
        verdict: Verdict | None = self.gpu_attempt.grant
        if not verdict and (resource := own_gpu_resource(manifest, config)):
            verdict = self._cannot_judge() or adopt(
                resource, read_demand(manifest["spec"]), broker.snapshot(), config, self.gpu_allowance()
            )
        if isinstance(verdict, Grant):
            manifest = place_on_gpu(manifest, verdict, config, self.gpu_attempt.id, broker.nodes)
            groups = sorted(group.name for group in self.user.groups)
            manifest["metadata"]["annotations"][GROUPS_ANNOTATION] = json.dumps(groups)
        elif not verdict and not may_use_unmanaged_gpu(manifest):
            manifest = place_on_cpu(manifest, config, broker.nodes)
        elif not verdict and (config.limits or config.reservations):
            allowance = self.gpu_allowance()
            close_reservations(manifest["spec"], allowance.reservations, config, broker.nodes)
            # A ResourceClaim may be for another kind of device.
            if allowance.has_no_gpus and not manifest["spec"].get("resourceClaims"):
                verdict = Refusal("limit", allowance.why_not(1) or "")
        write_back(pod, manifest)
        return manifest, verdict

    async def _make_create_pod_request(self, pod: Any, request_timeout: float) -> Any:
        """The only step after `modify_pod_hook`, which may have added a GPU or replaced what we set."""
        attempt, broker = self.gpu_attempt, self._broker
        if broker.config.limits and own_gpu_resource(to_manifest(pod), broker.config):
            await self.gpu_runtime.first_list()
        placed, verdict = self._place(pod)
        if not verdict:
            return await super()._make_create_pod_request(pod, request_timeout)
        if isinstance(verdict, Refusal):
            await self._refuse(verdict)
        demand, attempt.placed_by = read_demand(placed["spec"]), verdict
        if verdict.is_sites_own:
            count = hardware.count_gpus(demand.requests, broker.config.resources)
            broker.claim(attempt.id, demand)
            broker.count(attempt.id, Server(self.user.name, self.name, count, demand))
        elif refusal := confirm(verdict, demand, broker.snapshot()):
            await self._refuse(refusal)
        quota = self.namespace, verdict.resource
        # Whether or not it would fit: what is free of the quota is for those who came earlier.
        rejection = _QUOTA_AWAITED if broker.line.ahead_for_quota(attempt.ticket, quota) else None
        while True:
            if rejection:
                await self._wait_for_quota(pod, quota, rejection)
            try:
                await self._create_claim(verdict, dry_run=True)
                if not await super()._make_create_pod_request(pod, request_timeout):
                    return False
                break
            except ApiException as error:
                if not (rejection := _rejection(error)):
                    raise
            if "status unknown for quota" in rejection.raw:  # a new quota that is still being counted
                return False
        try:
            await self._create_claim(verdict)
        except ApiException as error:
            if not (rejection := _rejection(error)):
                raise
            await self._refuse(Refusal("pod_failed", rejection.text))
        attempt.has_pod = True
        return True

    async def _create_claim(self, grant: Grant | None, dry_run: bool = False) -> None:
        """For a GPU that comes by DRA. The dry run meets quotas and permissions before there is a pod."""
        if not (grant and needs_claim(grant)):
            return
        async with asyncio.timeout(self.k8s_api_request_retry_timeout):
            pod = (
                None
                if dry_run
                else to_manifest(await self.api.read_namespaced_pod(self.pod_name, self.namespace))
            )
            claim, options = claim_for(grant, self.gpu_attempt.id, pod), {"dry_run": "All"} if dry_run else {}
            create = shared_client("CustomObjectsApi").create_namespaced_custom_object
            await create(*DRA_API, self.namespace, "resourceclaims", claim, **options)

    async def _wait_for_quota(self, pod: Any, quota: object, rejection: Explanation) -> None:
        attempt, broker = self.gpu_attempt, self._broker
        if rejection.outlook == "hopeless":
            await self._refuse(Refusal("pod_failed", rejection.text))
        broker.slow.discard(attempt.id)
        broker.line.quota_met_at = time.monotonic()
        if not attempt.ticket:  # a profile's own request
            await self._refuse(Refusal("quota", rejection.text))
        if refusal := self._cannot_wait(Refusal("quota", rejection.text)):
            await self._refuse(refusal)
        attempt.ticket.quota = quota
        async with aclosing(self._turns_in_line(rejection.sentence, rejection.raw)) as turns:
            async for _ in turns:
                if not broker.line.ahead_for_quota(attempt.ticket, quota) and await self._would_be_created(
                    pod
                ):
                    break
        broker.slow.add(attempt.id)

    async def _would_be_created(self, pod: Any) -> bool:
        """A dry run, because KubeSpawner logs the whole pod each time that it is rejected."""
        with suppress(ApiException, ClientError, OSError):
            async with asyncio.timeout(self.k8s_api_request_timeout):
                await self._create_claim(self.gpu_attempt.grant, dry_run=True)
                await self.api.create_namespaced_pod(self.namespace, pod, dry_run="All")
                return True
        await asyncio.sleep(1)
        return False

    def start(self) -> "asyncio.Future[Any]":
        watch = PodWatch(self.gpu_attempt, self.start_timeout, self._cancel_url)
        starting = asyncio.ensure_future(maybe_future(super().start()))
        watching = asyncio.ensure_future(self._see_through(starting, watch))
        watching.add_done_callback(lambda _: starting.cancel())
        return watching

    async def _see_through(self, starting: "asyncio.Future[Any]", watch: PodWatch) -> Any:
        attempt, refusal = self.gpu_attempt, None
        try:
            while not refusal and not (await asyncio.wait([starting], timeout=POLL_SECONDS))[0]:
                # Until then KubeSpawner may delete the pod and create it anew, after a slow answer.
                if attempt.has_pod:
                    pod = self._own_pod()
                    events = self.event_reflector.resources.values() if self.event_reflector else ()
                    refusal = CANCELLED if pod and attempt.is_cancelled else watch.look(pod, events)
                    if watch.is_placed:
                        self._broker.slow.discard(attempt.id)
            if not refusal:
                if not (watch.has_seen_pod and isinstance(starting.exception(), TimeoutError)):
                    return starting.result()
                refusal = watch.timed_out()
            starting.cancel()
            # Not left to the hub: its progress route has no answer while it cleans up, and KubeSpawner
            # takes a pod that the kubelet rejected for a stopped server, and would leave it.
            with suppress(ApiException, ClientError, OSError):
                await asyncio.wait_for(self.stop(now=True), watch.seconds_to_spare)
            await self._refuse(refusal)
        finally:
            attempt.is_over = True
            self._broker.slow.discard(attempt.id)

    def _own_pod(self) -> Manifest | None:
        """Not an earlier one of the same name."""
        pod = self.pod_reflector.pods.get(f"{self.namespace}/{self.pod_name}") if self.pod_reflector else None
        is_own = (
            pod and (pod["metadata"].get("annotations") or {}).get(CLAIM_ANNOTATION) == self.gpu_attempt.id
        )
        return pod if is_own else None

    def run_post_stop_hook(self) -> Any:
        attempt, server = self.gpu_attempt, self._broker.servers.get((self.user.name, self.name))
        # After a restart of the hub, only the pod knows its claim.
        if claim_id := attempt.id if attempt.placed_by else server and server.claim_id:
            clear_up(self.api, self.namespace, self.pod_name, claim_id, self.log)
        self._broker.release(attempt.id)
        self.gpu_attempt = Attempt()
        return super().run_post_stop_hook()


def _rejection(error: Any) -> Explanation | None:
    with suppress(ValueError, TypeError, LookupError):
        if error.status in (400, 403, 422):
            return explain_rejection(json.loads(error.body)["message"])
    return None
