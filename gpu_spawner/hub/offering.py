"""What a spawner can offer its user, and what would come of a request for it."""

import time
from dataclasses import replace
from typing import Any

from gpu_spawner.admission.limits import Allowance
from gpu_spawner.admission.offers import Offer
from gpu_spawner.admission.profiles import Profile, chosen_by
from gpu_spawner.admission.request import Request
from gpu_spawner.claims.asks import Ask, ChosenGpus, Draft, OwnGpus
from gpu_spawner.claims.claim import Claim, ServerKey
from gpu_spawner.claims.listings import Listing, find_listings
from gpu_spawner.claims.outlook import Outlook, Prospect
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.gpus.hardware import is_gpu_resource
from gpu_spawner.hub.drafts import FormDrafts, group_overrides_of, profiles_of
from gpu_spawner.hub.overrides import GpuOverrides
from gpu_spawner.hub.runtime import runtime_for
from gpu_spawner.hub.switching import Switchable
from gpu_spawner.hub.upstream import apply_overrides

# A callable profile_list may ask another service, and an open form refreshes every few seconds.
_DRAFTS_SECONDS = 60


class Offering(Switchable, GpuOverrides):
    has_gpu_routes = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.gpu_runtime = runtime_for(self)
        self._drafts: tuple[FormDrafts, float, GpuConfig] | None = None
        self._before_options: GpuOverrides | None = None

    @property
    def server_key(self) -> ServerKey:
        return self.user.name, self.name

    @property
    def can_wait_in_background(self) -> bool:
        """A turn is taken by a route of ours, and a scheduler's queue can only hold a pod."""
        return self.has_gpu_routes and not self.gpu_runtime.config.pod.scheduler

    async def gpu_offers(self) -> list[Offer] | None:
        """What this user can have without borrowing, or None if that cannot be known."""
        drafts = await self.form_drafts()
        await self.gpu_runtime.first_list()
        listings = self.gpu_listings(drafts, self.gpu_allowance(is_new=True).choices(None), replaces=False)
        return None if listings is None else [each.offer for each in listings if each.offer.total]

    def gpu_listings(
        self, drafts: FormDrafts, allowances: tuple[Allowance, ...], replaces: bool
    ) -> list[Listing] | None:
        """With `replaces`, what this server has now is free to it."""
        runtime, outlook = self.gpu_runtime, self.gpu_outlook(replaces)
        if runtime.is_misconfigured or not outlook.snapshot.is_readable:
            return None
        for_offers = drafts.for_offers(outlook.snapshot, runtime.cluster.constraints)
        key = self.server_key if replaces or not self.ready else (self.user.name, "/")  # no server's name
        return find_listings(outlook, for_offers, allowances, key)

    def gpu_outlook(self, replaces: bool) -> Outlook:
        return self.gpu_runtime.controller.outlook(self.server_key if replaces or not self.ready else None)

    def gpu_allowance(self, is_new: bool = False) -> Allowance:
        """Returns the user's limits for this server, or with `is_new` for one more beside all the others."""
        runtime = self.gpu_runtime
        runtime.users.note(self.user)
        allowance = runtime.allowances()(self.user.name)
        if not allowance.counts_gpus:
            return allowance
        # A place that is kept for this server is given up for whatever it starts with.
        is_apart = not is_new or runtime.controller.kept_for(self.server_key)
        return runtime.controller.with_held(allowance, self.user.name, self.name if is_apart else None)

    def may_have_gpus(self, is_for_now: bool = False) -> bool:
        """Whether any of the user's accounts or bookings allows one. Even a later booking can be awaited."""
        allowance, now = self.gpu_allowance(), time.time()
        if not all(each.has_no_gpus for each in allowance.choices(None)):
            return True
        bookings = self.gpu_runtime.controller.calendar.of_member(allowance.groups, now)
        return any(each.start <= now or not is_for_now for each in bookings)

    def gpu_prospect(
        self, request: Request, profile: Profile, allowance: Allowance, is_change: bool = False
    ) -> Prospect:
        """What would come of a start. With a count of 0, the request's terms are for the profile's GPUs.

        If it cannot start at once, the answer is for the way of waiting that the request names.
        """
        outlook = self.gpu_outlook(replaces=True)
        if not (ask := _ask_of(request, profile, outlook)):
            return Prospect("never", allowance)
        claim = Claim("", *self.server_key, request.count or profile.gpus, ask=ask, joined_at=outlook.now)
        in_background = replace(claim, is_change=True, has_spawn=False)
        at_once = outlook.of(replace(in_background, is_switching=True) if is_change else claim, allowance)
        if at_once.start in ("now", "soon") or not request.wait:
            return at_once
        on_page = replace(claim, deadline=outlook.now + outlook.config.max_wait)
        if is_change:  # While it waits, its own GPUs are in use like any others.
            outlook = self.gpu_runtime.controller.outlook()
        later = outlook.of(in_background if request.wait == "background" else on_page, allowance)
        if later.start == "never":
            return later
        return later._replace(start="in_line", free_for=at_once.free_for)

    def keep_settings_for_offers(self) -> None:
        """Call it before the site's code applies a user's options to the spawner."""
        self._before_options = self._before_options or self.as_configured()

    async def gpu_profiles(self) -> list[Profile]:
        drafts, cluster = await self.form_drafts(), self.gpu_runtime.cluster
        self.has_amounts_as_text = drafts.has_amounts_as_text
        return drafts.profiles(cluster.snapshot(), cluster.constraints)

    async def gets_own_gpu(self) -> bool:
        """Whether the profile that the options choose, or the site's own settings, have a GPU."""
        return bool(chosen_by(self.user_options, await self.gpu_profiles()).gpus)

    async def form_drafts(self) -> FormDrafts:
        config = self.gpu_runtime.config
        if self._drafts is None or time.monotonic() > self._drafts[1] or self._drafts[2] is not config:
            site = (self._before_options or self).as_configured()
            try:
                for overrides in await group_overrides_of(self):
                    apply_overrides(site, overrides)
                drafts = FormDrafts(site, config, await profiles_of(self))
            except Exception:
                # Such callables often need what `auth_state_hook` sets, which an API request does not run.
                self.log.debug(
                    "Offering GPUs to %s without the site's profiles", self.user.name, exc_info=True
                )
                return FormDrafts(site, config)
            self._drafts = drafts, time.monotonic() + _DRAFTS_SECONDS, config
        return self._drafts[0]


def _ask_of(request: Request, profile: Profile, outlook: Outlook) -> Ask | None:
    config, models = outlook.config, outlook.snapshot.models
    if request.count:
        by_keys = {config.model_keys(model, models): demand for model, demand in profile.drafts.items()}
        drafts = tuple(Draft(keys, demand) for keys, demand in by_keys.items())
        return ChosenGpus(replace(request, wait=False), drafts) if drafts else None
    own = (name for name in profile.own.requests if is_gpu_resource(name, config.resources))
    return OwnGpus(resource, profile.own, terms=request.terms) if (resource := next(own, None)) else None
