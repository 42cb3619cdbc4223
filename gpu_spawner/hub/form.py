"""The spawner before a spawn: what it offers, and the form that shows it."""

import time
from contextlib import suppress
from dataclasses import replace
from functools import cache
from logging import Logger
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from jupyterhub.utils import maybe_future, url_path_join
from traitlets import Any as AnyTrait

from gpu_spawner import __version__
from gpu_spawner.admission.admit import refuse
from gpu_spawner.admission.limits import Allowance
from gpu_spawner.admission.offers import Offer
from gpu_spawner.admission.profiles import Profile, chosen_by
from gpu_spawner.admission.request import (
    REQUEST_KEYS,
    MalformedRequest,
    Request,
    parse_request,
)
from gpu_spawner.admission.verdicts import Refusal
from gpu_spawner.claims.asks import ChosenGpus
from gpu_spawner.claims.claim import ServerKey
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.hub.drafts import FormDrafts, group_overrides_of, profiles_of
from gpu_spawner.hub.overrides import GpuOverrides
from gpu_spawner.hub.profile_facts import facts_of, offer_key, profile_facts
from gpu_spawner.hub.runtime import runtime_for
from gpu_spawner.hub.selector import KeptChoice, Setting, render_selector
from gpu_spawner.hub.site_form import APART_KEY, SiteKeys
from gpu_spawner.hub.switching import Switchable
from gpu_spawner.hub.upstream import apply_overrides, has_own_form

SELECTOR_ROUTE = "/api/gpu/selector"
STATIC_ROUTE = "/gpu/static/"
# A callable profile_list may ask another service, and an open form refreshes every few seconds.
_DRAFTS_SECONDS = 60
# The hub may not read quotas, so after meeting one it offers the line for a while, even for free GPUs.
_QUOTA_SECONDS = 600
_CHOICE_SECONDS = 1800

_kept_choices: dict[str, tuple[KeptChoice, float]] = {}
"""By user, the last choice that has not led to a server. The hub shows a refusal with a new spawner's form,
or with the default server's, so the choice cannot be kept on the spawner."""
_last_gpus: dict[str, Request] = {}
"""By user, the last GPU in a server's saved options. A start without a GPU overwrites it there."""


class GpuForm(Switchable, GpuOverrides):
    has_gpu_routes = False

    gpu_config = AnyTrait(
        {},  # not None, to which `c.GPUSpawner.gpu_config.update(...)` would silently do nothing
        config=True,
        help="""
        Settings for gpu-spawner: a dict, or the path of a YAML file. Every key is optional, and with
        none the cluster's GPUs are discovered and offered to everyone. The hub takes up changes to a file
        while it runs. The settings are for the whole hub, so a profile or a group cannot override them.
        """,
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.gpu_runtime = runtime_for(self)
        self._drafts: tuple[FormDrafts, float, GpuConfig] | None = None
        self._site_keys: SiteKeys | None = None
        self._before_options: GpuOverrides | None = None

    @property
    def server_key(self) -> ServerKey:
        return self.user.name, self.name

    async def gpu_offers(self, is_change: bool = False) -> list[Offer] | None:
        """What this user can pick, or None if that cannot be known."""
        drafts, allowance = await self._form_drafts(), self.gpu_allowance(is_new=not is_change)
        key = self.server_key if is_change or not self.ready else None
        return await self.gpu_runtime.offers(drafts, allowance, key)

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

    def keep_settings_for_offers(self) -> None:
        """Call it before the site's code applies a user's options to the spawner."""
        self._before_options = self._before_options or self.as_configured()

    async def gpu_profiles(self) -> list[Profile]:
        drafts, controller = await self._form_drafts(), self.gpu_runtime.controller
        self.has_amounts_as_text = drafts.has_amounts_as_text
        return drafts.profiles(controller.snapshot(), controller.cluster.constraints)

    async def gets_own_gpu(self) -> bool:
        """Whether the profile that the options choose, or the site's own settings, have a GPU."""
        return bool(chosen_by(self.user_options, await self.gpu_profiles()).gpus)

    async def _form_drafts(self) -> FormDrafts:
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

    async def render_gpu_selector(self, is_change: bool = False, start: Request | None = None) -> str:
        """With `is_change` it is for the running server, whose own GPUs are free to it. `start` is picked."""
        controller, script, refresh = self.gpu_runtime.controller, None, None
        if self.has_gpu_routes:
            script = url_path_join(self.hub.base_url, STATIC_ROUTE, "selector.js")
            whose = urlencode({"user": self.user.name, "server": self.name, "change": "1" * is_change})
            refresh = f"{url_path_join(self.hub.base_url, SELECTOR_ROUTE)}?{whose}"
        elif _hub_serves_script(self.user):
            script = url_path_join(self.hub.base_url, "static/gpu-spawner/selector.js")
        replaces = is_change or self.pending == "spawn"  # after Back, the form replaces the waiting spawn
        offers, drafts = await self.gpu_offers(replaces), await self._form_drafts()
        allowance = self.gpu_allowance(is_new=not replaces)
        facts, count = profile_facts(drafts, controller, allowance), len(offers or ())
        kept, last = KeptChoice.of(start, {}) if start else None, self._note_last_gpu()
        if is_change:
            profile = facts_of(chosen_by(self.saved_options(), await self.gpu_profiles()), facts)
            if profile and offers:
                offers = [offer for offer in offers if offer_key(offer.gpu) in profile.reaches]
            if controller.pod_of(self.server_key):
                kept, last = kept or KeptChoice(Request(), {}), None
            facts = []
        else:
            kept = kept or self._kept_choice()
        setting = Setting(
            left=allowance.left,
            default_gpus=allowance.default_gpus,
            limit=allowance.summary(),
            ways=self._ways_to_wait(is_change),
            max_wait=controller.config.max_wait,
            is_quota_tight=time.monotonic() < controller.quota_met_at + _QUOTA_SECONDS,
            no_gpu_caveat="" if is_change else self._no_gpu_caveat(),
            is_change=is_change,
            has_left_out=len(offers or ()) < count,
        )
        script = script and f"{script}?v={__version__}"
        return render_selector(offers, facts, setting, kept, last, script, refresh)

    def _ways_to_wait(self, is_change: bool) -> tuple[str, ...]:
        config, on_page = self.gpu_runtime.config, () if is_change else ("true",)
        if config.pod.scheduler:  # its queue can only hold a pod
            return on_page
        if not config.max_waiting:
            return ()
        return ("background", *on_page) if self.has_gpu_routes else on_page

    def saved_options(self) -> dict[str, Any]:
        saved = self.orm_spawner and self.orm_spawner.user_options
        return saved if isinstance(saved, dict) else {}

    def _note_last_gpu(self) -> Request | None:
        saved = self.saved_options()
        with suppress(MalformedRequest):
            request = parse_request(apart if isinstance(apart := saved.get(APART_KEY), dict) else saved)
            if request.model:  # a count alone may be a profile's option, and names no offer
                _last_gpus[self.user.name] = request
        return _last_gpus.get(self.user.name)

    def _kept_choice(self) -> KeptChoice | None:
        if claim := self.gpu_runtime.controller.kept_for(self.server_key):
            request = claim.ask.request if isinstance(claim.ask, ChosenGpus) else Request()
            return KeptChoice.of(replace(request, wait=True), self.saved_options())
        choice, kept_until = _kept_choices.get(self.user.name, (None, 0))
        return choice if time.monotonic() < kept_until else None

    def _no_gpu_caveat(self) -> str:
        """The form cannot know of a GPU that the site's own code adds."""
        if has_own_form(self):
            return "unless you choose one further down"
        has_hook = self.pre_spawn_hook or self.modify_pod_hook
        return "unless your profile adds one" if self.profile_list and has_hook else ""

    async def get_options_form(self) -> str:
        # Before the site's form and outside it, because fancy-profiles replaces the element it is given.
        site_form = await self._site_form()
        if (await self.site_keys()).taken:
            return site_form
        if not self.gpu_allowance().has_no_gpus:
            selector = await self.render_gpu_selector()
            return self.gpu_runtime.kept_places.notice(self) + selector + site_form
        # With no form the hub replays the saved options, and a GPU among them would be refused for ever.
        saved = self.saved_options()
        if not site_form and saved.keys() & REQUEST_KEYS:
            sites = {key: value for key, value in saved.items() if key not in REQUEST_KEYS}
            self.orm_spawner.user_options = sites | Request().to_options()
        return site_form

    async def _site_form(self) -> str:
        form = str(await maybe_future(super().get_options_form()) or "")
        self._site_keys = SiteKeys.of(form) if has_own_form(self) else SiteKeys()
        if taken := self._site_keys.taken:
            _warn_of_taken_keys(self.log, taken)
        return form

    async def site_keys(self) -> SiteKeys:
        if not self._site_keys and has_own_form(self):
            with suppress(Exception):  # it may need what only a page's request sets up
                await self._site_form()
        return self._site_keys or SiteKeys()

    def keep_choice(self, request: Request, options: dict[str, Any]) -> None:
        """Keeps a choice for the form, which comes back if the server is refused or cancelled."""
        now = time.monotonic()
        for user in [user for user, (_, until) in _kept_choices.items() if until < now]:
            del _kept_choices[user]
        _kept_choices[self.user.name] = KeptChoice.of(request, options), now + _CHOICE_SECONDS

    def forget_choice(self) -> None:
        """The server has started, so its GPU is now only the last one."""
        _kept_choices.pop(self.user.name, None)
        self._note_last_gpu()

    async def gpu_refusal_of(self, error: MalformedRequest) -> Refusal:
        drafts, controller = await self._form_drafts(), self.gpu_runtime.controller
        snapshot = controller.snapshot()
        return refuse(
            "malformed",
            str(error),
            drafts.for_offers(snapshot, controller.cluster.constraints),
            snapshot,
            controller.config,
            self.gpu_allowance(),
        )


@cache
def _warn_of_taken_keys(log: Logger, keys: frozenset[str]) -> None:
    log.warning(
        "The GPU selector is hidden, because this hub's own form has a field %s. Rename it to have both.",
        min(keys),
    )


def _hub_serves_script(user: Any) -> bool:
    """The wheel puts a copy among the hub's own static files, if both are installed in one prefix."""
    folder = getattr(user, "settings", {}).get("static_path", "")
    return bool(folder) and Path(folder, "gpu-spawner", "selector.js").is_file()
