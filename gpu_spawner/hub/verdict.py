"""`POST /hub/api/gpu/verdict`: judges a spawn's options as the spawn would, and starts and claims nothing."""

import json
import time
from contextlib import suppress
from typing import Any

from jupyterhub.user import User
from jupyterhub.utils import maybe_future
from tornado.web import HTTPError

from gpu_spawner.admission.own_gpus import goes_to_a_queue
from gpu_spawner.admission.placement import Manifest, own_gpu_resource, withdraw_own_request
from gpu_spawner.admission.request import MalformedRequest, Request
from gpu_spawner.admission.verdicts import Refusal
from gpu_spawner.admission.wording import granted
from gpu_spawner.claims.asks import Ask, OwnGpus
from gpu_spawner.claims.claim import Claim
from gpu_spawner.claims.routes import GpuApiHandler
from gpu_spawner.cluster.unmanaged import count_all_gpus, unmanaged_gpus
from gpu_spawner.hub.drafts import group_overrides_of, plain_pod, profiles_of
from gpu_spawner.hub.judging import why_uncountable
from gpu_spawner.hub.manifests import to_manifest
from gpu_spawner.hub.options import profile_of, read_options
from gpu_spawner.hub.placing import judge_unmanaged, place, why_no_cpu_node
from gpu_spawner.hub.profiles import name_better_profile, prepare_options
from gpu_spawner.hub.reasons import ErrorHasReason, reason_of, words_of
from gpu_spawner.hub.rehearsals import Rehearsals
from gpu_spawner.hub.runtime import Runtime
from gpu_spawner.hub.spawner import GPUSpawner
from gpu_spawner.hub.upstream import START_SCOPE, Settings, apply_overrides, scratch_spawner

MAX_BODY_BYTES = 16384
_MOST_BRACKETS = 64
_LONGEST_NAME = 255


class VerdictHandler(ErrorHasReason, GpuApiHandler[Runtime]):
    async def post(self) -> None:
        caller = self.current_user
        name = self.get_argument("user", caller.name if isinstance(caller, User) else "")
        server = self.get_argument("server", "")
        # A slash or a "!" would change the meaning of the scope.
        is_plain = name and len(server) <= _LONGEST_NAME and not set("/!") & set(name + server)
        if not (is_plain and self.has_scope(f"{START_SCOPE}!server={name}/{server}")):
            raise HTTPError(403, f"Judging a start of this server needs the scope {START_SCOPE}.")
        if not (user := self.find_user(name)):
            raise HTTPError(404, "There is no such user.")
        if server and not self.allow_named_servers:
            raise HTTPError(400, "Named servers are not enabled.")
        options = object_in_body(self)
        try:
            answer = await _judge(await about_to_start(self, user, server, options))
        except HTTPError as error:  # the site's own refusal
            answer = _answer(reason_of(error), words_of(error))
        except Exception as error:
            self.log.exception("Cannot judge a start of %s:%s", name, server)
            answer = _answer("pod_failed", f"The server could not be started. {words_of(error)}")
        self.write(json.dumps(answer))


def object_in_body(handler: GpuApiHandler[Runtime]) -> Settings:
    body = handler.request.body
    if len(body) > MAX_BODY_BYTES or body.count(b"[") + body.count(b"{") > _MOST_BRACKETS:
        raise HTTPError(413, f"The body is at most {MAX_BODY_BYTES} bytes and {_MOST_BRACKETS} brackets.")
    if not isinstance(found := handler.get_json_body() if body else {}, dict):
        raise HTTPError(400, "The body must be a JSON object.")
    return found


async def about_to_start(handler: Any, user: User, server: str, options: Settings) -> GPUSpawner:
    """A throwaway spawner, as it is before `pre_spawn_hook`. That hook may change things, and is not run."""
    twin: GPUSpawner = scratch_spawner(user, server, options)
    twin.is_rehearsal, twin.handler = True, handler
    await maybe_future(twin.run_auth_state_hook(await user.get_auth_state()))
    for overrides in await group_overrides_of(twin):
        apply_overrides(twin, overrides)
    await prepare_options(twin, twin.gpu_attempt)
    return twin


async def _judge(twin: GPUSpawner) -> dict[str, Any]:
    try:
        request = (await read_options(twin)).request
        profile_of(twin.user_options, await profiles_of(twin))
    except MalformedRequest as error:
        return _refused(await twin.gpu_refusal_of(error))
    launch, config = twin.gpu_attempt, twin.gpu_runtime.config
    launch.terms = request.terms
    if request.count:
        if refusal := await why_uncountable(launch):
            return _refused(refusal)
        ask: Ask = await Rehearsals(twin, await profiles_of(twin)).ask(request)
        claim = await _try(twin, ask, request, request.count)
        if claim.refusal and claim.refusal.reason != "line_full":
            return _refused(await name_better_profile(twin, request, claim.refusal))
        return _answer_for(claim)
    pod = await _pod_of(twin)
    if count_all_gpus(pod, config.resources) and (refusal := await why_uncountable(launch)):
        return _refused(refusal)
    if resource := own_gpu_resource(pod, config):
        constraints = launch.cluster.constraints
        demand = constraints.demand_of(pod, twin.namespace, config.pod.runtime_class)
        is_known = constraints.knows_all_of(pod, twin.namespace)
        ask = OwnGpus(resource, demand, goes_to_a_queue(pod, config), is_known, request.terms)
        return _answer_for(await _try(twin, ask, request, count_all_gpus(pod, config.resources)))
    if unmanaged_gpus(pod, config.resources):
        if isinstance(verdict := judge_unmanaged(launch, pod), Refusal):
            return _refused(verdict)
        return _answer(None, "The server would get its profile's GPUs.")
    refusal = why_no_cpu_node(place(launch, pod), launch.cluster) if launch.declines_gpu else None
    return _refused(refusal) if refusal else _answer(None, "The server would start without a GPU.")


async def _pod_of(twin: GPUSpawner) -> Manifest:
    """The site's code may rely on a spawn that is under way. Then the settings alone have to do."""
    config = twin.gpu_runtime.config
    with suppress(Exception):
        await twin.load_user_options()
    if own_gpu_resource(plain_pod(twin), config):
        twin.apply_gpu_overrides((), config)
    pod = plain_pod(twin)
    with suppress(Exception):
        pod = to_manifest(await twin.get_pod_manifest())
    if twin.gpu_attempt.declines_gpu:
        return withdraw_own_request(pod, config, (), for_cpu=True, had_gpu=True)
    return pod


async def _try(twin: GPUSpawner, ask: Ask, request: Request, gpus: int) -> Claim:
    launch, now = twin.gpu_attempt, time.time()
    await launch.controller.settle(ask, twin.server_key)
    deadline = now + launch.config.max_wait if request.wait else None
    return launch.controller.trial(
        Claim(
            launch.id,
            *twin.server_key,
            gpus,
            ask=ask,
            joined_at=now,
            deadline=deadline,
            may_linger=launch.has_slow_slot(),
        )
    )


def _answer_for(claim: Claim) -> dict[str, Any]:
    if claim.refusal:
        return _refused(claim.refusal)
    if claim.granted:
        what = granted({**claim.granted.grant.facts, "count": claim.gpus})
        return _answer(None, f"The server would get {what}.")
    assert claim.standing
    place = claim.standing.number
    return _answer(None, f"The server would be number {place} in line for {claim.standing.want.what}.", place)


def _refused(refusal: Refusal) -> dict[str, Any]:
    return _answer(refusal.reason, refusal.message)


def _answer(reason: str | None, message: str, place: int | None = None) -> dict[str, Any]:
    return {"admitted": reason is None, "reason": reason, "message": message, "place": place}


ROUTES = [("/api/gpu/verdict", VerdictHandler)]
