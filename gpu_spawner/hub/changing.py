"""Judges a running server's request for other GPUs. Nothing is stopped until those have been claimed."""

import time
import uuid
from dataclasses import replace
from typing import Any, NoReturn

from jupyterhub.handlers.base import BaseHandler

from gpu_spawner.admin.metrics import count_refusal
from gpu_spawner.admission.placement import place_on_cpu, withdraw_own_request
from gpu_spawner.admission.request import Request
from gpu_spawner.admission.verdicts import Refusal
from gpu_spawner.claims.asks import ChosenGpus
from gpu_spawner.claims.claim import Claim
from gpu_spawner.hub.drafts import group_overrides_of, plain_pod, profiles_of
from gpu_spawner.hub.judging import why_uncountable
from gpu_spawner.hub.launch import Launch
from gpu_spawner.hub.options import options_with
from gpu_spawner.hub.placing import why_no_cpu_node
from gpu_spawner.hub.profiles import name_better_profile
from gpu_spawner.hub.rehearsals import Rehearsals
from gpu_spawner.hub.spawner import GPUSpawner
from gpu_spawner.hub.switching import Switch
from gpu_spawner.hub.times import iso
from gpu_spawner.hub.upstream import Settings, apply_overrides

_NOT_RUNNING = Refusal("unavailable", "Only a running server can change its GPU.")
_UNDER_WAY = Refusal("unavailable", "This server is changing its GPU already.")
_HAS_RUN = Refusal(
    "unavailable",
    "This server is running a command for `gpu-spawner run`, which a change of GPU would end.",
    "To give the GPU back now, stop the server.",
)
_NOTHING_HELD = Refusal("unavailable", "No GPU is held for this server.")
_OWN_FORM = Refusal("impossible", "This hub's own form chooses GPUs. Stop your server, and start it again.")
_OUTAGE = Refusal("unavailable", "Kubernetes is not answering the hub. Try again in a moment.")
_BUSY = Refusal("unavailable", "The hub cannot start another server now. Try again in a few minutes.")
_LOG_IN = Refusal("unavailable", "The login of this server's user has expired. They must log in again.")


class ChangeRefused(Exception):
    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.message)
        self.refusal = refusal


def status_of(spawner: GPUSpawner) -> dict[str, Any]:
    """The answer of `GET /hub/api/gpu/change`."""
    runtime, key, switch = spawner.gpu_runtime, spawner.server_key, spawner.gpu_switch
    claim = None if switch else runtime.controller.change_of(key)
    standing, until = (claim.standing, claim.held_until) if claim else (None, None)
    if switch:
        news = spawner.gpu_attempt.news if switch.stage != "stopping" else []
        doing = {"stopping": "Your server is stopping.", "starting": "Your server is starting again."}
        falling_back = f"{switch.failure} Your server is starting without a GPU."
        message = news[-1]["message"] if news else doing.get(switch.stage, falling_back)
    else:
        message = (standing and (standing.note or standing.why)) or runtime.kept_places.ending_of(key)
    running = runtime.controller.running(key)
    end = runtime.time_limits.end_of(running) if running else None
    theirs = runtime.allowances()(key[0]).choices(running.account) if running and end else ()
    return {
        "state": "switching" if switch else claim.state if claim else "none",
        "place": standing.number if claim and standing and claim.state == "waiting" else None,
        "estimated_start": iso(claim.starts_by) if claim else None,
        "held_until": iso(until),
        "ends_at": iso(end.at) if end else None,
        "end_reason": end and end.reason,
        "max_duration": theirs[0].max_duration if theirs else None,
        "what": standing.want.what if standing else None,
        "message": message or None,
        "has_gpu": running is not None,
    }


async def change(handler: BaseHandler, spawner: GPUSpawner, request: Request | None) -> None:
    """Begins a switch, or joins the line. None takes the GPUs that are held. Raises ChangeRefused."""
    runtime, key = spawner.gpu_runtime, spawner.server_key
    controller = runtime.controller
    await runtime.first_list()
    _check_server(spawner)
    if (await spawner.site_keys()).taken:
        _refuse(_OWN_FORM)
    if request is None:
        if not ((held := controller.change_of(key)) and held.state == "held"):
            _refuse(_NOTHING_HELD)
        assert isinstance(held.ask, ChosenGpus)
        request = replace(held.ask.request, wait=False)
    options = await options_with(spawner, replace(request, wait=False))
    switch = Switch(options, await options_with(spawner, Request()), time.time())
    twin = await _as_if_starting(spawner, switch.options, request)
    if not request.wait:
        await _check_hub(handler, spawner)
    if request.count:
        await _claim(spawner, twin, request)
    else:
        await _check_cpu_node(twin)
        _check_server(spawner)
        controller.end_change(key)
    # There is no `await` from the last check to here, so two tabs cannot both begin a switch.
    runtime.kept_places.forget(key)
    if not request.wait:
        runtime.switches.begin(handler, spawner.user, spawner.name, switch)


def _check_server(spawner: GPUSpawner) -> None:
    if spawner.gpu_switch or not spawner.ready:
        _refuse(_UNDER_WAY if spawner.gpu_switch else _NOT_RUNNING)
    if spawner.gpu_run:
        _refuse(_HAS_RUN)


async def _check_hub(handler: BaseHandler, spawner: GPUSpawner) -> None:
    """Checks now what could refuse the new server once the old one has gone."""
    if not spawner.is_api_server_back():
        _refuse(_OUTAGE)
    if handler.authenticator.refresh_pre_spawn and not await handler.refresh_auth(spawner.user, force=True):
        _refuse(_LOG_IN)
    counts = handler.users.count_active_users()
    most_pending, most_active = handler.concurrent_spawn_limit, handler.active_server_limit
    if (
        0 < most_pending <= counts["spawn_pending"] + counts["proxy_pending"]
        or 0 < most_active < counts["active"]
    ):
        _refuse(_BUSY)


async def _check_cpu_node(twin: GPUSpawner) -> None:
    cluster, config = twin.gpu_runtime.cluster, twin.gpu_runtime.config
    try:
        await twin.load_user_options()
    except Exception:  # The site's code may rely on a spawn that is under way.
        twin.log.debug("Cannot rehearse the profile of %s", twin.user.name, exc_info=True)
    pod = withdraw_own_request(plain_pod(twin), config, (), for_cpu=True, had_gpu=True)
    if refusal := why_no_cpu_node(place_on_cpu(pod, config, cluster.nodes), cluster):
        _refuse(refusal)


async def _claim(spawner: GPUSpawner, twin: GPUSpawner, request: Request) -> None:
    controller, key = spawner.gpu_runtime.controller, spawner.server_key
    if refusal := await why_uncountable(twin.gpu_attempt):
        _refuse(refusal)
    ask = await Rehearsals(twin, await profiles_of(twin)).ask(request)
    await controller.settle(ask, key)
    _check_server(spawner)
    claim = Claim(uuid.uuid4().hex, *key, request.count, ask=ask, joined_at=time.time(), has_spawn=False)
    claim = replace(claim, is_change=True, is_switching=not request.wait, beside=spawner.running_pod())
    claim = controller.submit_change(claim)
    if refusal := claim.refusal:
        if (better := await name_better_profile(twin, request, refusal)) is not refusal:
            refusal = replace(
                better, instead=f"{better.instead} For that, stop your server and start it again."
            )
        _refuse(refusal)


async def _as_if_starting(spawner: GPUSpawner, options: Settings, request: Request) -> GPUSpawner:
    """Returns a throwaway copy of the spawner, as it will be when the new server is judged."""
    twin = spawner.as_configured()
    twin.undo_pre_spawn_hook()
    twin.skips_callables, twin.user_options, twin.gpu_attempt = False, options, Launch(twin)
    twin.gpu_attempt.resource = ("nvidia.com/gpu", request.count) if request.count else None
    twin.gpu_attempt.terms = request.terms
    twin.gpu_attempt.declines_gpu = not request.count
    for overrides in await group_overrides_of(spawner):
        apply_overrides(twin, overrides)
    return twin


def _refuse(refusal: Refusal) -> NoReturn:
    count_refusal(refusal.reason)
    raise ChangeRefused(refusal)
