"""From a spawn's options to a grant, by way of the line if need be."""

import time
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from gpu_spawner.broker.line import Ticket
from gpu_spawner.core.admission import admit, awaits
from gpu_spawner.core.grant import Grant
from gpu_spawner.core.placement import own_gpu_resource, place_on_gpu
from gpu_spawner.core.pods import read_demand
from gpu_spawner.core.request import MalformedRequest, Request, is_request_key, parse_request
from gpu_spawner.core.servers import Server
from gpu_spawner.core.snapshot import Snapshot, Want
from gpu_spawner.core.verdicts import Refusal, Verdict
from gpu_spawner.core.wording import duration, gpus, kind_name
from gpu_spawner.hub.attempt import Attempt
from gpu_spawner.hub.reach import Settings, plain_pod, profiles_of
from gpu_spawner.hub.rehearsal import Rehearsals
from gpu_spawner.hub.waiting import allow_time, has_slow_slot, refuse_unless_waiting, turns_in_line

_MISCONFIGURED = Refusal(
    "unavailable",
    "GPUs are off because the hub's gpu_config has an error. Tell your admin: it is in the log.",
)
_UNCOUNTED = Refusal("unavailable", "The hub cannot count your servers' GPUs yet. Try again in a moment.")
_TOO_MANY = Refusal("line_full", "Too many servers are waiting for GPUs. Try again in a few minutes.")


async def judge_options(attempt: Attempt) -> None:
    """Returns once the attempt has its grant, or needs none. Otherwise it refuses."""
    spawner = attempt.spawner
    saved = spawner.user_options if isinstance(spawner.user_options, dict) else {}
    options = {key: value for key, value in saved.items() if is_request_key(key)}
    if options not in ({}, Request().to_options()):
        profiles = await profiles_of(spawner)
        profile = spawner._get_profile(saved.get("profile"), profiles) if profiles else {}
        try:
            request = parse_request(_without_profile_options(options, profile))
        except MalformedRequest as error:
            await attempt.refuse(await spawner.gpu_refusal_of(error))
        if request.count:
            await _Judging(attempt, request, profiles).run()
            return
    await _allow_time_for_profile(attempt)


def cannot_judge(attempt: Attempt) -> Refusal | None:
    if attempt.spawner.gpu_runtime.is_misconfigured:
        return _MISCONFIGURED
    is_uncounted = not attempt.broker.has_counted_servers and attempt.spawner.gpu_allowance().most
    return _UNCOUNTED if is_uncounted else None


class _Judging:
    def __init__(self, attempt: Attempt, request: Request, profiles: list[Settings]) -> None:
        self._attempt, self._request = attempt, request
        self._spawner, self._broker, self._config = attempt.spawner, attempt.broker, attempt.broker.config
        self._rehearsals = Rehearsals(self._spawner, profiles, self._config, attempt.site_wide)

    async def run(self) -> None:
        attempt, spawner, request = self._attempt, self._spawner, self._request
        await spawner.gpu_runtime.first_list()
        if refusal := cannot_judge(attempt):
            await attempt.refuse(refusal)

        verdict, snapshot = await self._judge()
        attempt.wait_until = time.monotonic() + self._config.max_wait if request.wait else None
        attempt.ticket = Ticket(spawner.user.name, spawner.name, self._want)
        if isinstance(verdict, Refusal):
            if not (verdict.is_worth_waiting_for or (verdict.reason == "out_of_service" and request.wait)):
                await attempt.refuse(verdict)
            await refuse_unless_waiting(attempt, verdict)
            verdict, snapshot = await self._wait_for_turn(attempt.ticket)
        elif (verdict.starts_machine or verdict.queue) and not has_slow_slot(attempt):
            await attempt.refuse(_TOO_MANY)
        self._take(verdict, snapshot)
        self._announce(verdict, snapshot)

    async def _judge(self) -> tuple[Verdict, Snapshot]:
        """Claim, or join the line, with no `await` after this: of two users, the second sees the first."""
        broker, rehearsals = self._broker, self._rehearsals
        await rehearsals.cover(broker.snapshot().models)
        await broker.turn((self._request, rehearsals.shape))
        # A loop, because a new model may turn up during any `await`.
        while not rehearsals.covers((snapshot := broker.snapshot(self._attempt.ticket)).models):
            await rehearsals.cover(snapshot.models)
        allowance = self._spawner.gpu_allowance()
        return admit(self._request, rehearsals.drafts(snapshot), snapshot, self._config, allowance), snapshot

    def _want(self, snapshot: Snapshot) -> Want:
        drafts = self._rehearsals.drafts(snapshot)
        return awaits(self._request, drafts, snapshot, self._config, self._spawner.gpu_allowance())

    async def _wait_for_turn(self, ticket: Ticket) -> tuple[Grant, Snapshot]:
        self._broker.count(self._attempt.id, Server(ticket.user, ticket.server, self._request.count))
        async with aclosing(turns_in_line(self._attempt)) as turns:
            while True:
                snapshot = await anext(turns)
                # Without counts everyone would be let through at once, and the order lost.
                if snapshot.coverage == "none" or (ticket.want.spots and not snapshot.may_serve(ticket.want)):
                    continue
                verdict, snapshot = await self._judge()
                if isinstance(verdict, Grant) and snapshot.coverage != "none":
                    return verdict, snapshot
                if isinstance(verdict, Refusal) and (verdict.reason == "limit" or not ticket.want.spots):
                    await self._attempt.refuse(verdict)

    def _take(self, grant: Grant, snapshot: Snapshot) -> None:
        attempt, spawner, config = self._attempt, self._spawner, self._config
        assert grant.gpu, "admission always names the kind"
        attempt.grant = attempt.placed_by = grant
        attempt.model_keys = config.model_keys(grant.gpu.model, snapshot.models)
        draft = self._rehearsals.of(attempt.model_keys)
        demand = read_demand(place_on_gpu(draft.pod, grant, config, attempt.id, snapshot.nodes)["spec"])
        self._broker.claim(attempt.id, demand, (self._request, self._rehearsals.shape))
        self._broker.count(attempt.id, Server(spawner.user.name, spawner.name, grant.count, demand))
        spawner.log.info("Granted to %s: %s", spawner._log_name, grant.annotation)
        allow_time(attempt, draft.start_timeout, grant.startup_seconds)

    def _announce(self, grant: Grant, snapshot: Snapshot) -> None:
        assert grant.gpu
        attempt, what = self._attempt, gpus(grant.count, kind_name(grant.gpu))
        if grant.starts_machine:
            starts = "starts" if snapshot.nodes is not None else "may start"
            about = duration(grant.startup_seconds)
            attempt.tell(f"For your {what}, a machine {starts}, which takes about {about}.", may_cancel=True)
        elif scheduler := self._config.pod.scheduler:
            queue = f"{scheduler.title} queue {grant.queue}"
            attempt.tell(f"Your server waits for {what} in the {queue}.", may_cancel=True)
        elif attempt.news:
            attempt.tell(f"It is your turn: your server gets {what}.")


async def _allow_time_for_profile(attempt: Attempt) -> None:
    """A profile's own GPUs are judged once its pod is built, but the hub's timeout is fixed before."""
    config = attempt.broker.config
    if not (config.pools or config.pod.scheduler):
        return
    twin = attempt.spawner.rehearsal()
    with suppress(Exception):  # if the fault is real, it comes again when the server starts
        await twin.load_user_options()
        if own_gpu_resource(plain_pod(partial(getattr, twin)), config):
            twin._apply_gpu_overrides(())
            allow_time(attempt, twin.start_timeout, max((pool.startup for pool in config.pools), default=0))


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
