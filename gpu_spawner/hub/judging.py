"""From a spawn's options to a grant, by way of the line if need be."""

import time
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from jupyterhub.utils import maybe_future

from gpu_spawner.broker.line import Ticket
from gpu_spawner.core import hardware
from gpu_spawner.core.admission import admit, awaits
from gpu_spawner.core.grant import Grant
from gpu_spawner.core.placement import place_on_gpu
from gpu_spawner.core.pods import read_demand
from gpu_spawner.core.request import MalformedRequest, Request, is_request_key, parse_request
from gpu_spawner.core.servers import Server
from gpu_spawner.core.snapshot import Snapshot
from gpu_spawner.core.verdicts import Refusal, Verdict
from gpu_spawner.core.wording import duration, gpus, kind_name
from gpu_spawner.hub.attempt import Attempt
from gpu_spawner.hub.reach import Settings, node_requirements, profiles_of
from gpu_spawner.hub.rehearsal import Rehearsals
from gpu_spawner.hub.waiting import GpuWaiting

_MISCONFIGURED = Refusal(
    "unavailable",
    "GPUs are off because the hub's gpu_config has an error. Tell your admin: it is in the log.",
)
_UNCOUNTED = Refusal("unavailable", "The hub cannot count your servers' GPUs yet. Try again in a moment.")
_TOO_MANY = Refusal("line_full", "Too many servers are waiting for GPUs. Try again in a few minutes.")


class GpuJudging(GpuWaiting):
    async def run_pre_spawn_hook(self) -> None:
        """Every way in passes here: the form, a link, the REST API and replayed options."""
        self.gpu_attempt = Attempt()
        await maybe_future(super().run_pre_spawn_hook())
        saved = self.user_options if isinstance(self.user_options, dict) else {}
        options = {key: value for key, value in saved.items() if is_request_key(key)}
        if options in ({}, Request().to_options()):
            await self._allow_time_for_profile()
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
        else:
            await self._allow_time_for_profile()

    def _cannot_judge(self) -> Refusal | None:
        if self.gpu_runtime.is_misconfigured:
            return _MISCONFIGURED
        return _UNCOUNTED if self.gpu_allowance().most and not self._broker.has_counted_servers else None

    async def _admit(self, request: Request, profiles: list[Settings]) -> None:
        attempt, config = self.gpu_attempt, self._broker.config
        await self.gpu_runtime.first_list()
        if refusal := self._cannot_judge():
            await self._refuse(refusal)
        attempt.site_wide = node_requirements(partial(getattr, self))  # no profile has been applied yet
        rehearsals = Rehearsals(self, profiles, config, attempt.site_wide)

        verdict, snapshot = await self._judge(request, rehearsals)
        attempt.wait_until = time.monotonic() + config.max_wait if request.wait else None
        attempt.ticket = Ticket(
            self.user.name,
            self.name,
            lambda now: awaits(request, rehearsals.drafts(now), now, config, self.gpu_allowance()),
        )
        if isinstance(verdict, Refusal):
            if not (verdict.is_worth_waiting_for or (verdict.reason == "out_of_service" and request.wait)):
                await self._refuse(verdict)
            if refusal := self._cannot_wait(verdict):
                await self._refuse(refusal)
            verdict, snapshot = await self._wait_for_turn(request, rehearsals)
        elif (verdict.starts_machine or verdict.queue) and not self._has_slow_slot:
            await self._refuse(_TOO_MANY)
        self._take(verdict, snapshot, request, rehearsals)

    async def _judge(self, request: Request, rehearsals: Rehearsals) -> tuple[Verdict, Snapshot]:
        """Claim, or join the line, with no `await` after this: of two users, the second sees the first."""
        broker, ticket = self._broker, self.gpu_attempt.ticket
        await rehearsals.cover(broker.snapshot().models)
        await broker.turn((request, rehearsals.shape))
        # A loop, because a new model may turn up during any `await`.
        while not rehearsals.covers((snapshot := broker.snapshot(ticket)).models):
            await rehearsals.cover(snapshot.models)
        verdict = admit(request, rehearsals.drafts(snapshot), snapshot, broker.config, self.gpu_allowance())
        return verdict, snapshot

    async def _wait_for_turn(self, request: Request, rehearsals: Rehearsals) -> tuple[Grant, Snapshot]:
        ticket = self.gpu_attempt.ticket
        assert ticket
        self._broker.count(self.gpu_attempt.id, Server(self.user.name, self.name, request.count))
        async with aclosing(self._turns_in_line()) as turns:
            while True:
                snapshot = await anext(turns)
                # Without counts everyone would be let through at once, and the order lost.
                if snapshot.coverage == "none" or (ticket.want.spots and not snapshot.may_serve(ticket.want)):
                    continue
                verdict, snapshot = await self._judge(request, rehearsals)
                if isinstance(verdict, Grant) and snapshot.coverage != "none":
                    return verdict, snapshot
                if isinstance(verdict, Refusal) and (verdict.reason == "limit" or not ticket.want.spots):
                    await self._refuse(verdict)

    def _take(self, grant: Grant, snapshot: Snapshot, request: Request, rehearsals: Rehearsals) -> None:
        attempt, broker, config = self.gpu_attempt, self._broker, self._broker.config
        assert grant.gpu, "admission always names the kind"
        attempt.grant = attempt.placed_by = grant
        attempt.model_keys = config.model_keys(grant.gpu.model, snapshot.models)
        draft = rehearsals.of(attempt.model_keys)
        demand = read_demand(place_on_gpu(draft.pod, grant, config, attempt.id, snapshot.nodes)["spec"])
        broker.claim(attempt.id, demand, (request, rehearsals.shape))
        broker.count(attempt.id, Server(self.user.name, self.name, grant.count, demand))
        self.log.info("Granted to %s: %s", self._log_name, grant.annotation)
        self._allow_time(draft.start_timeout, grant.startup_seconds)

        what = gpus(grant.count, kind_name(grant.gpu))
        if grant.starts_machine:
            verb, about = (
                "starts" if snapshot.nodes is not None else "may start",
                duration(grant.startup_seconds),
            )
            attempt.tell(
                f"For your {what}, a machine {verb}, which takes about {about}.", "", self._cancel_url
            )
        elif scheduler := config.pod.scheduler:
            sentence = f"Your server waits for {what} in the {scheduler.title} queue {grant.queue}."
            attempt.tell(sentence, "", self._cancel_url)
        elif attempt.news:
            attempt.tell(f"It is your turn: your server gets {what}.")

    async def _allow_time_for_profile(self) -> None:
        """A profile's own GPUs are judged once its pod is built, but the hub's timeout is fixed before."""
        config = self._broker.config
        if not (config.pools or config.pod.scheduler):
            return
        twin = self.rehearsal()
        with suppress(Exception):  # if the fault is real, it comes again when the server starts
            await twin.load_user_options()
        resources = (*twin.extra_resource_limits, *twin.extra_resource_guarantees)
        if any(hardware.is_gpu_resource(name, config.resources) for name in resources):
            twin._apply_gpu_overrides(())
            self._allow_time(twin.start_timeout, max((pool.startup for pool in config.pools), default=0))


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
