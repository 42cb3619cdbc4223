"""From a spawn's options to a grant, by way of the line if need be."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

from jupyterhub.utils import maybe_future

from gpu_spawner.broker.line import Ticket
from gpu_spawner.core.admission import admit, awaits
from gpu_spawner.core.grant import Grant
from gpu_spawner.core.placement import place_on_gpu
from gpu_spawner.core.pods import read_demand
from gpu_spawner.core.request import MalformedRequest, Request, is_request_key, parse_request
from gpu_spawner.core.servers import Server
from gpu_spawner.core.snapshot import Holds, Snapshot
from gpu_spawner.core.verdicts import Refusal, Verdict
from gpu_spawner.core.wording import duration, gpus, kind_name
from gpu_spawner.hub.attempt import Attempt
from gpu_spawner.hub.progress import CANCELLED, POLL_SECONDS, GpuProgress
from gpu_spawner.hub.reach import Settings, node_requirements, profiles_of
from gpu_spawner.hub.rehearsal import Rehearsals

_MISCONFIGURED = Refusal(
    "unavailable",
    "GPUs are off because the hub's gpu_config has an error. Tell your admin: it is in the log.",
)
_UNCOUNTED = Refusal("unavailable", "The hub cannot count your servers' GPUs yet. Try again in a moment.")
_TOO_MANY = Refusal("line_full", "Too many servers are waiting for GPUs. Try again in a few minutes.")
# KubeSpawner's own timeout strays by a tenth from `start_timeout`, and must not come before ours.
_TIMEOUT_MARGIN = 1.2


class GpuJudging(GpuProgress):
    async def run_pre_spawn_hook(self) -> None:
        """Every way in passes here: the form, a link, the REST API and replayed options."""
        self.gpu_attempt = Attempt()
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

    def _cannot_judge(self) -> Refusal | None:
        if self.gpu_runtime.is_misconfigured:
            return _MISCONFIGURED
        return _UNCOUNTED if self.gpu_allowance().most and not self._broker.has_counted_servers else None

    async def _admit(self, request: Request, profiles: list[Settings]) -> None:
        attempt, broker, config = self.gpu_attempt, self._broker, self._broker.config
        await self.gpu_runtime.first_list()
        if refusal := self._cannot_judge():
            await self._refuse(refusal)
        attempt.site_wide = node_requirements(partial(getattr, self))  # no profile has been applied yet
        rehearsals = Rehearsals(self, profiles, config, attempt.site_wide)

        async def judge(ticket: Ticket | None) -> tuple[Verdict, Snapshot]:
            await rehearsals.cover(broker.snapshot().models)
            await broker.turn((request, rehearsals.shape))
            # A loop, because a new model may turn up during any `await`.
            while not rehearsals.covers((snapshot := broker.snapshot(ticket)).models):
                await rehearsals.cover(snapshot.models)
            # No `await` from here to the claim, or to the line: of two users, the second sees the first.
            return admit(
                request, rehearsals.drafts(snapshot), snapshot, config, self.gpu_allowance()
            ), snapshot

        def find(snapshot: Snapshot) -> tuple[str, Holds]:
            return awaits(request, rehearsals.drafts(snapshot), snapshot, config, self.gpu_allowance())

        def take(grant: Grant, snapshot: Snapshot) -> None:
            assert grant.gpu, "admission always names the kind"
            attempt.model_keys = config.model_keys(grant.gpu.model, snapshot.models)
            draft = rehearsals.of(attempt.model_keys)
            demand = read_demand(place_on_gpu(draft.pod, grant, config, attempt.id, snapshot.nodes)["spec"])
            broker.claim(attempt.id, demand, (request, rehearsals.shape))
            broker.count(attempt.id, Server(self.user.name, self.name, grant.count, demand))
            self._begin(grant, draft.start_timeout)

        verdict, snapshot = await judge(None)
        attempt.ticket = ticket = Ticket(find)
        if request.wait or (isinstance(verdict, Grant) and verdict.queue):
            attempt.wait_until = time.monotonic() + config.max_wait
        if isinstance(verdict, Grant):
            if (verdict.starts_machine and not self._has_slow_slot) or (
                verdict.must_wait and not self._may_be_patient
            ):
                await self._refuse(_TOO_MANY)
            take(verdict, snapshot)
            return
        if not verdict.is_worth_waiting_for:
            await self._refuse(verdict)
        if refusal := self._cannot_wait(verdict):
            await self._refuse(refusal)
        broker.count(attempt.id, Server(self.user.name, self.name, request.count))
        async with aclosing(self._turns_in_line()) as turns:
            async for snapshot in turns:
                # Without counts everyone would be let through at once, and the order lost.
                if snapshot.coverage == "none" or (ticket.holds and ticket.holds <= snapshot.awaited):
                    continue
                verdict, snapshot = await judge(ticket)
                if isinstance(verdict, Grant) and snapshot.coverage != "none":
                    break
                if isinstance(verdict, Refusal) and (verdict.reason == "limit" or not ticket.holds):
                    await self._refuse(verdict)
        assert isinstance(verdict, Grant)
        take(verdict, snapshot)

    def _cannot_wait(self, refusal: Refusal) -> Refusal | None:
        """The refusal in full, unless the user will wait and may."""
        most = self._broker.config.max_waiting
        has_room = len(self._broker.line) < most and self._has_slow_slot
        if not self.gpu_attempt.wait_until:
            hint = " Or wait in line." if has_room and self.gpu_attempt.ticket else ""
            return replace(refusal, instead=f"{refusal.instead}{hint}".strip())
        if has_room:
            return None
        why = f"The line is full, with {len(self._broker.line)} waiting." if most else "This hub has no line."
        return Refusal("line_full", f"{refusal.cause} {why}", refusal.instead)

    @property
    def _has_slow_slot(self) -> bool:
        """Each pending spawn has one of the hub's slots. A quarter of them is kept for quick ones."""
        limit = getattr(self.user, "settings", {}).get("concurrent_spawn_limit")
        return not limit or len(self._broker.line) + len(self._broker.slow) < limit - max(1, limit // 4)

    @property
    def _may_be_patient(self) -> bool:
        broker = self._broker
        return len(broker.line) + len(broker.slow) < broker.config.max_waiting and self._has_slow_slot

    async def _turns_in_line(self, why: str = "", raw: str = "") -> AsyncGenerator[Snapshot, None]:
        """Stands in line, and yields after each change and at least every second. Ends only by refusing."""
        attempt, broker, ticket = self.gpu_attempt, self._broker, self.gpu_attempt.ticket
        assert ticket
        assert attempt.wait_until
        longest = duration(broker.config.max_wait)
        self._override(slow_spawn_message_threshold=0)  # KubeSpawner's plea for patience would hide the place
        broker.line.join(ticket)
        try:
            while not attempt.is_cancelled and (now := time.monotonic()) < attempt.wait_until:
                version, snapshot = broker.version, broker.snapshot(ticket)
                place = 1 + sum(not holds.isdisjoint(ticket.holds) for holds in snapshot.line)
                sentence = (
                    f"{why} You are number {place} in line for {ticket.what}. The wait ends after {longest}."
                )
                attempt.tell(sentence.strip(), raw, self._cancel_url, gpu_place_in_line=place)
                yield snapshot
                await asyncio.sleep(POLL_SECONDS)
                while version == broker.version and time.monotonic() < now + 1:  # noqa: ASYNC110
                    await asyncio.sleep(POLL_SECONDS)
        finally:
            broker.line.leave(ticket)
        cause = f"You waited {longest} for {ticket.what}, which is the longest that this hub allows. {why}"
        await self._refuse(
            CANCELLED if attempt.is_cancelled else Refusal("timed_out", cause.strip(), "Try again later.")
        )

    def _begin(self, grant: Grant, start_timeout: float) -> None:
        attempt, broker = self.gpu_attempt, self._broker
        assert grant.gpu
        attempt.grant = attempt.placed_by = grant
        self.log.info("Granted to %s: %s", self._log_name, grant.annotation)
        what = gpus(grant.count, kind_name(grant.gpu))
        if grant.starts_machine:
            verb = "starts" if broker.snapshot().nodes is not None else "may have to start"
            sentence = (
                f"For your {what}, a machine {verb}, which takes about {duration(grant.startup_seconds)}."
            )
            attempt.tell(sentence, cancel_url=self._cancel_url)
        elif scheduler := broker.config.pod.scheduler:
            sentence = f"Your server waits for {what} in the {scheduler.title} queue {grant.queue}."
            attempt.tell(sentence, cancel_url=self._cancel_url)
        elif attempt.news:
            attempt.tell(f"It is your turn: your server gets {what}.")

        # The pod may yet wait: for a quota, for a machine, or for a GPU that was not known to be taken.
        if not self._may_be_patient:
            attempt.wait_until = None
        if attempt.wait_until or grant.startup_seconds:
            broker.slow.add(attempt.id)
            attempt.start_timeout = start_timeout
            waiting = max(0, (attempt.wait_until or 0) - time.monotonic())
            start_timeout = round(_TIMEOUT_MARGIN * (waiting + grant.startup_seconds + 2 * start_timeout))
        # The hub reads the timeout before KubeSpawner applies any override.
        self._override(start_timeout=start_timeout, slow_spawn_message_threshold=0)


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
