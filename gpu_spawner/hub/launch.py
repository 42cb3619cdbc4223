"""One spawn as JupyterHub knows it. It follows its claim, tells the user the news, and raises any refusal."""

import asyncio
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from markupsafe import Markup

from gpu_spawner.admin.metrics import count_refusal
from gpu_spawner.admission.grant import Grant
from gpu_spawner.admission.request import Request, Terms
from gpu_spawner.admission.verdicts import Refusal
from gpu_spawner.admission.wording import duration
from gpu_spawner.claims.asks import Ask, ChosenGpus, Granted
from gpu_spawner.claims.claim import Claim
from gpu_spawner.claims.counts import lingering
from gpu_spawner.cluster.annotations import CLAIM_ANNOTATION
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.gpus import hardware
from gpu_spawner.hub import upstream
from gpu_spawner.hub.costs import lasting
from gpu_spawner.hub.form_fields import OptionsReader
from gpu_spawner.hub.kept_places import cancel_url
from gpu_spawner.hub.selector_terms import describe_stop
from gpu_spawner.hub.times import clock, iso, next_minute, time_tag
from gpu_spawner.k8s.tree import Object, get

CANCELLED = Refusal("cancelled", "You cancelled the start of this server.")
POLL_SECONDS = 0.2
ABANDONED_SECONDS = 5

# KubeSpawner's own timeout strays by a tenth from `start_timeout`, and must not come before ours.
_TIMEOUT_MARGIN = 1.2
_RAW = Markup('<details class="small text-body-secondary"><summary>Kubernetes says</summary>{}</details>')
_ESTIMATE = Markup('<span data-gpu-estimate="{}"></span>')
_CANCEL = Markup(' <a href="{}" class="gpu-cancel">Cancel</a>')


class Launch:
    def __init__(self, spawner: OptionsReader) -> None:
        self.spawner, self.id = spawner, uuid.uuid4().hex
        self.controller, self.cluster = spawner.gpu_runtime.controller, spawner.gpu_runtime.cluster
        self._config_of_grant: GpuConfig | None = None
        self.claim: Claim | None = None
        """As the controller last had it."""
        self.will_wait = False
        self.terms = Terms()
        self.wants_gpu = False
        """Whether the user or the site has asked for a GPU, by any means."""
        self.declines_gpu = False
        """Whether the user wants no GPU, though the site's settings have one."""
        self.has_changed_sites_pod = False
        """Whether a CPU server may fail because we took away its GPU or its tolerations."""
        self.resource: tuple[str, int] | None = None
        """The resource and amount that hooks see on the spawner. Until there is a grant, it is a guess."""
        self.start_timeout: float | None = None
        """The site's own `start_timeout`, if we have lengthened the hub's to allow for a wait."""
        self.overrides: dict[str, Any] = {}
        self.is_waiting = self.has_pod = self.has_started = self.is_refused = self.is_over = False
        self.news: list[dict[str, Any]] = []
        """Progress events."""
        self.estimate = ""
        """How long a new machine takes. The progress page keeps it in view until the pod has a node."""
        self._changed = asyncio.Event()

    @property
    def config(self) -> GpuConfig:
        """It may change during a spawn. The pod is built with the one that its grant came from."""
        return self._config_of_grant or self.cluster.config

    @property
    def granted(self) -> Granted | None:
        return self.claim.granted if self.claim else None

    @property
    def placed_by(self) -> Grant | None:
        """The grant that the pod carries: the user's, or one for a profile's own GPUs."""
        return self.granted.grant if self.granted else None

    @property
    def chosen(self) -> Granted | None:
        """What was granted, if the user chose the GPUs."""
        return self.granted if self.granted and not self.granted.grant.is_sites_own else None

    async def claim_gpus(
        self,
        ask: Ask,
        gpus: int,
        may_linger: bool = True,
        is_change: bool = False,
        is_outdated: Callable[[], bool] = lambda: False,
    ) -> Claim:
        """Returns the claim once it has been granted or has ended, after a wait in line if need be.

        With `is_change`, a claim that has to wait is returned at once. So is one whose ask `is_outdated`.
        """
        await self.controller.settle(ask, self.spawner.server_key)
        now, spawner = time.time(), self.spawner
        claim = Claim(
            self.id,
            spawner.user.name,
            spawner.name,
            gpus,
            ask=ask,
            joined_at=now,
            deadline=now + self.config.max_wait if self.will_wait and not is_change else None,
            is_change=is_change,
            has_spawn=not (is_change and self.declines_gpu),
            may_linger=may_linger and self.has_slow_slot(),
        )
        spawner.gpu_runtime.users.note(spawner.user)
        self.controller.submit(claim, self._follow)
        if spawn := upstream.spawn_future(spawner):
            spawn.add_done_callback(self._note_end_of_spawn)
        assert self.claim
        with self.waiting():
            while self.claim.state in ("waiting", "held") and not is_change and not is_outdated():
                self.tell_place()
                await self.next_change()
        return self.claim

    def is_background_wait(self, request: Request) -> bool:
        return request.wait == "background" and self.spawner.can_wait_in_background

    def go_on_without_gpu(self) -> None:
        """Leaves the claim in line for the running server, and makes this a spawn that has none."""
        assert self.claim
        assert self.claim.standing
        number, what = self.claim.standing.number, self.claim.standing.want.what
        self.tell(f"Your server starts without a GPU. You are number {number} in line for {what}.")
        self.controller.keep_without_spawn(self.id)
        self.id, self.claim, self.resource = uuid.uuid4().hex, None, None
        self.wants_gpu, self.will_wait, self.declines_gpu = False, False, True

    def give_way(self) -> None:
        """Ends this spawn for another of the same server, which keeps its place if it wants the same GPUs."""
        assert self.claim
        if self.claim.state == "waiting":
            self.controller.keep_without_spawn(self.id)
            self.id = uuid.uuid4().hex
            self._follow(self.claim.ended(CANCELLED))
        else:
            self.controller.end(self.id, CANCELLED)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self.is_waiting = True
        try:
            yield
        finally:
            self.is_waiting = False

    def _note_end_of_spawn(self, spawn: "asyncio.Future[None]") -> None:
        """A busy hub may cancel a spawn and then fail to stop it, so that no hook ever ends the claim.

        An exiting hub cancels spawns too. It is gone before the delay ends, so their places are kept.
        """

        def end_claim() -> None:
            if self.claim and self.claim.state in ("waiting", "held", "starting") and self.claim.has_spawn:
                self.controller.end(self.id)

        if spawn.cancelled():
            asyncio.get_running_loop().call_later(ABANDONED_SECONDS, end_claim)

    def _follow(self, claim: Claim) -> None:
        if claim.granted is not self.granted:
            self._config_of_grant = self.cluster.config if claim.granted else None
        self.claim = claim
        self._changed.set()

    async def next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def tell_place(self, raw: str = "") -> None:
        assert self.claim
        if not (standing := (claim := self.claim).standing):
            return
        self.override(slow_spawn_message_threshold=0)  # KubeSpawner's plea for patience would hide this
        place = f"You are number {standing.number} in line for {standing.want.what}."
        end = f"The wait ends after {duration((claim.deadline or 0) - claim.joined_at)}."
        if at := claim.starts_by and next_minute(claim.starts_by):
            is_in_time = (claim.starts_by or 0) < (claim.deadline or 0)
            late = f" {end}"
            has_choice = isinstance(claim.ask, ChosenGpus) and not self.spawner.gpu_run
            if has_choice and self.spawner.can_wait_in_background:
                late += ' To wait longer, cancel, and choose "Start without a GPU and wait in line".'
            end = f"Your turn comes by about {clock(at)}.{'' if is_in_time else late}"
        more: dict[str, Any] = {
            "gpu_place_in_line": standing.number,
            "gpu_estimated_start": iso(claim.starts_by),
        }
        self.tell(
            f"{standing.note or standing.why} {place} {end}".strip(), raw, may_cancel=True, at=at, **more
        )

    def tell_terms(self) -> None:
        """Says before the server starts when it will be stopped."""
        if not (lease := self.claim and self.claim.lease):
            return
        if lease.borrowed_at:
            notice = duration(self.config.warn_before)
            self.tell(f"Your GPUs are borrowed. Their owners can take them back, with a warning of {notice}.")
        end, now, grant, use = lease.latest_end, time.time(), self.placed_by, None
        if grant and grant.gpu and not lease.booked_until:
            for allowance in self.spawner.gpu_allowance().choices(lease.account)[:1]:
                use = lasting(grant.gpu, grant.count, allowance, self.cluster.snapshot(), self.config, now)
        if stop := describe_stop(lease.seconds, end, use, now):
            self.tell(f"Your server {stop.striptags()}", at=end.at if end else None)

    def tell(
        self, sentence: str, raw: str = "", may_cancel: bool = False, at: float | None = None, **more: object
    ) -> None:
        """`at` is a time that the sentence has, as `clock` words it."""
        if self.news and self.news[-1]["message"] == sentence:
            return
        html = Markup.escape(sentence).replace(clock(at), time_tag(at)) if at else Markup.escape(sentence)
        html += _CANCEL.format(cancel_url(self.spawner, self.id)) if may_cancel else ""
        html += _RAW.format(raw) if raw else ""
        html += _ESTIMATE.format(sentence if "gpu_place_in_line" in more else self.estimate * may_cancel)
        self.news.append({"message": sentence, "html_message": str(html), **more})

    def has_slow_slot(self) -> bool:
        """A pending spawn counts toward two limits of the hub. Some of each is kept for quick ones."""
        settings = getattr(self.spawner.user, "settings", {})
        slow = lingering(self.controller.claims.values())
        if (pending := settings.get("concurrent_spawn_limit")) and slow >= pending - max(1, pending // 4):
            return False
        active = settings.get("active_server_limit")
        return not active or slow < active - settings["users"].count_active_users()["active"]

    def allow_time(self, start_timeout: float, more_seconds: float | None) -> None:
        """Sets the hub's timeout, which it reads before KubeSpawner applies any override."""
        if more_seconds is not None:
            self.start_timeout = start_timeout
            start_timeout = round(_TIMEOUT_MARGIN * (more_seconds + 2 * start_timeout))
        self.override(start_timeout=start_timeout, slow_spawn_message_threshold=0)

    def is_our_concern(self) -> bool:
        """Whether a failure may have to do with GPUs or with us, and so must not count against the hub."""
        if self.wants_gpu or self.has_changed_sites_pod or self.spawner.has_skipped_site_form:
            return True
        # A profile's GPU shows in the spawner's settings long before there is a pod.
        amounts = (self.spawner.extra_resource_limits or {}) | (self.spawner.extra_resource_guarantees or {})
        return any(
            hardware.may_be_gpu_resource(name) or name in self.config.resources
            for name, amount in amounts.items()
            if str(amount) != "0"
        )

    def own_pod(self) -> Object | None:
        """As KubeSpawner's watch has it. Never an earlier pod of the same name."""
        spawner = self.spawner
        pod: Object | None = spawner.pod_reflector.pods.get(f"{spawner.namespace}/{spawner.pod_name}")
        return pod if get(pod, "metadata", "annotations", CLAIM_ANNOTATION) == self.id else None

    def override(self, **settings: object) -> None:
        """Sets the spawner's settings for the rest of this spawn, whatever its profile says."""
        self.overrides |= {key: value for key, value in settings.items() if self.spawner.has_trait(key)}
        upstream.apply_overrides(self.spawner, self.overrides)

    def with_hint_of_line(self, refusal: Refusal) -> Refusal:
        has_room = len(self.controller.line()) < self.config.max_waiting and self.has_slow_slot()
        if self.will_wait or not (has_room or self.config.pod.scheduler):
            return refusal
        return Refusal(refusal.reason, refusal.why, f"{refusal.instead} Or wait in line.".strip())

    async def refuse_if_ended(self) -> None:
        if self.claim and self.claim.refusal:
            await self.refuse(self.claim.refusal)

    async def refuse(self, refusal: Refusal) -> NoReturn:
        count_refusal(refusal.reason)
        self.controller.end(self.id, refusal)
        # The hub polls as it cleans up, and meanwhile its progress route answers "not starting" instead of
        # with the refusal. Only the first poll has to wait, for KubeSpawner's pod list: get that done here.
        with suppress(Exception):
            async with asyncio.timeout(1):
                await self.spawner.poll()
        self.exempt_from_failure_limit()
        raise upstream.refusal_error(refusal) from None

    def exempt_from_failure_limit(self) -> None:
        if not self.is_refused:
            self.is_refused = True
            upstream.exempt_from_failure_limit(self.spawner)
