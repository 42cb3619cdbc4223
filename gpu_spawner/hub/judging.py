"""Judges a spawn's options before it starts, and claims the GPUs that they ask for."""

import asyncio
import time
from contextlib import suppress

from gpu_spawner.admission.grant import Grant
from gpu_spawner.admission.placement import own_gpu_resource
from gpu_spawner.admission.request import MalformedRequest, Request
from gpu_spawner.admission.verdicts import Refusal
from gpu_spawner.admission.wording import duration, gpus, kind_name
from gpu_spawner.claims.claim import Claim
from gpu_spawner.claims.lending import is_lender
from gpu_spawner.hub import upstream
from gpu_spawner.hub.drafts import plain_pod, profiles_of
from gpu_spawner.hub.launch import Launch
from gpu_spawner.hub.options import read_options
from gpu_spawner.hub.profiles import name_better_profile
from gpu_spawner.hub.rehearsals import Rehearsals

LEDGER_SECONDS = 15
"""How long a user with a weekly limit waits for a hub that has not been able to read its ledger yet."""

_MISCONFIGURED = Refusal(
    "unavailable",
    "GPUs are off because the hub's gpu_config has an error. Tell your admin: it is in the log.",
)
_UNCOUNTED = Refusal("unavailable", "The hub cannot count your servers' GPUs yet. Try again in a moment.")


async def judge_options(launch: Launch) -> None:
    """Returns once the launch has its grant, or needs none yet. Otherwise it refuses."""
    spawner = launch.spawner
    try:
        request = (await read_options(spawner)).request
    except MalformedRequest as error:
        await launch.refuse(await spawner.gpu_refusal_of(error))
    launch.will_wait, launch.terms = bool(request.wait), request.terms
    if not request.count:
        launch.resource = None
        await _allow_time_for_profile(launch)
        return
    launch.wants_gpu = True
    with_gpu = spawner
    if launch.declines_gpu:  # It will wait in the background, and the site's hook has seen it without a GPU.
        (with_gpu := spawner.rehearsal()).undo_pre_spawn_hook()
    rehearsals = Rehearsals(with_gpu, await profiles_of(spawner))
    await refuse_unless_countable(launch)
    claim = await _claim(launch, request, rehearsals)
    if claim.is_change:
        launch.go_on_without_gpu()
        spawner.set_gpu_resource("", 0, launch.config)
        return
    assert claim.granted
    grant = claim.granted.grant
    launch.resource = grant.resource, grant.count
    more = max(0, (claim.deadline or 0) - time.time()) + grant.startup_seconds
    launch.allow_time(rehearsals.start_timeout(claim.granted.model_keys), more if claim.is_slow else None)
    _announce(launch, grant, claim.has_waited)
    launch.tell_terms()
    spawner.set_gpu_resource(grant.resource, grant.count, launch.config)
    spawner.log.info("Granted to %s: %s", upstream.log_name(spawner), grant.annotation)


async def refuse_unless_countable(launch: Launch) -> None:
    if refusal := await why_uncountable(launch):
        await launch.refuse(refusal)


async def why_uncountable(launch: Launch) -> Refusal | None:
    """Waits for what the user's limits are checked against. That takes time only just after start-up."""
    runtime = launch.spawner.gpu_runtime
    await runtime.first_list()
    if runtime.is_misconfigured:
        return _MISCONFIGURED
    allowance = launch.spawner.gpu_allowance()
    if allowance.counts_gpus and not launch.cluster.server_pods.has_listed:
        return _UNCOUNTED
    if all(
        each.knows_all_hours or each.why_not(1)
        for each in allowance.choices(launch.terms.account) or [allowance]
    ):
        return None
    has_hours = any(each.gpu_hours_per_week is not None for each in allowance.choices(None))
    what = "how many of your GPU-hours are left" if has_hours else "how much of your account's budget is left"
    launch.tell(f"The hub is reading {what}.")
    with suppress(TimeoutError):
        await asyncio.wait_for(runtime.ledger.until_read(), LEDGER_SECONDS)
    return None if runtime.ledger.has_read else _unknown(f"{what} this {'week' if has_hours else 'month'}")


def _unknown(what: str) -> Refusal:
    instead = "Start without a GPU, or try again in a moment; if this lasts, tell your admin."
    return Refusal("unavailable", f"The hub cannot read {what}.", instead)


async def _claim(launch: Launch, request: Request, rehearsals: Rehearsals) -> Claim:
    is_change = launch.is_background_wait(request)

    def has_other_overrides() -> bool:
        return (config.pod, config.models) != (launch.cluster.config.pod, launch.cluster.config.models)

    # A loop, because the overrides may change during the wait, or a model with overrides of its own may turn
    # up. The claim keeps its turn.
    while True:
        config, ask = launch.cluster.config, await rehearsals.ask(request)
        claim = await launch.claim_gpus(ask, request.count, True, is_change, has_other_overrides)
        if claim.state in ("waiting", "held") and not is_change:
            continue
        if refusal := claim.refusal:
            if not claim.has_waited and refusal.reason != "line_full":
                refusal = await name_better_profile(launch.spawner, request, refusal)
            await launch.refuse(
                launch.with_hint_of_line(refusal) if refusal.is_worth_waiting_for else refusal
            )
        if not claim.granted or rehearsals.covers(claim.granted.model_keys):
            return claim


def _announce(launch: Launch, grant: Grant, has_waited: bool) -> None:
    assert grant.gpu
    what = gpus(grant.count, kind_name(grant.gpu))
    if grant.starts_machine:
        starts = "starts" if launch.cluster.nodes is not None else "may start"
        about = duration(grant.startup_seconds)
        launch.estimate = f"For your {what}, a machine {starts}, which takes about {about}."
        launch.tell(launch.estimate, may_cancel=True)
    elif scheduler := launch.config.pod.scheduler:
        queue = f"{scheduler.title} queue {grant.queue}"
        launch.tell(f"Your server waits for {what} in the {queue}.", may_cancel=True)
    elif has_waited:
        launch.tell(f"It is your turn: your server gets {what}.")


def _may_be_made_to_wait(launch: Launch) -> bool:
    """An owner waits for borrowers to be stopped, and a booking's member for those who came before."""
    config, calendar = launch.config, launch.controller.calendar
    if not (calendar.bookings or any(each.lend for each in config.reservations)):
        return False
    allowance = launch.spawner.gpu_allowance()
    return is_lender(allowance, config) or bool(calendar.of_member(allowance.groups, time.time()))


async def _allow_time_for_profile(launch: Launch) -> None:
    """A profile's own GPUs are judged once its pod is built, but the hub's timeout is fixed before."""
    config, spawner = launch.config, launch.spawner
    kept = launch.controller.kept_for(spawner.server_key)
    may_wait = launch.will_wait or kept
    is_made_to_wait = _may_be_made_to_wait(launch)
    if not (config.pools or config.pod.scheduler or may_wait or is_made_to_wait):
        return
    twin = spawner.rehearsal()
    with suppress(Exception):  # if the fault is real, it comes again when the server starts
        await twin.load_user_options()
        # The site's own code may yet add the GPU that the user would wait for.
        if own_gpu_resource(plain_pod(twin), config) or may_wait:
            twin.apply_gpu_overrides((), config)
            more = max((pool.startup for pool in config.pools), default=0)
            more += config.max_wait if may_wait or config.pod.scheduler or is_made_to_wait else 0
            more += config.warn_before * is_made_to_wait
            launch.allow_time(twin.start_timeout, more if kept or launch.has_slow_slot() else None)
