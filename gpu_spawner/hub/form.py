"""The spawner before a spawn: the form that shows what it offers."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from logging import Logger
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlencode

from jupyterhub.utils import maybe_future, url_path_join
from markupsafe import Markup
from traitlets import Any as AnyTrait

from gpu_spawner import __version__
from gpu_spawner.admission.admit import refuse
from gpu_spawner.admission.limits import Allowance
from gpu_spawner.admission.profiles import Profile, chosen_by
from gpu_spawner.admission.request import REQUEST_KEYS, MalformedRequest, Request, Terms, parse_request
from gpu_spawner.admission.verdicts import Refusal
from gpu_spawner.claims.asks import ChosenGpus
from gpu_spawner.claims.claim import Claim
from gpu_spawner.claims.listings import Listing
from gpu_spawner.claims.outlook import Outlook, Prospect
from gpu_spawner.hub.drafts import FormDrafts
from gpu_spawner.hub.offering import Offering
from gpu_spawner.hub.profile_facts import ProfileFacts, facts_of, key_of, offer_key, profile_facts
from gpu_spawner.hub.selector import KeptChoice, Picked, Setting, render_selector
from gpu_spawner.hub.selector_terms import Answer, answer_for, has_terms, limit_summary, terms_part
from gpu_spawner.hub.site_form import APART_KEY, TERM_KEYS, SiteKeys
from gpu_spawner.hub.upstream import has_own_form

SELECTOR_ROUTE = "/api/gpu/selector"
STATIC_ROUTE = "/gpu/static/"
# The hub may not read quotas, so after meeting one it offers the line for a while, even for free GPUs.
_QUOTA_SECONDS = 600
_CHOICE_SECONDS = 1800

_kept_choices: dict[str, tuple[KeptChoice, float]] = {}
"""By user, the last choice that has not led to a server. The hub shows a refusal with a new spawner's form,
or with the default server's, so the choice cannot be kept on the spawner."""
_last_gpus: dict[str, Request] = {}
"""By user, the last GPU in a server's saved options. A start without a GPU overwrites it there."""


class GpuForm(Offering):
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
        self._site_keys: SiteKeys | None = None

    async def render_gpu_selector(
        self, is_change: bool = False, start: Request | None = None, picked: Picked | None = None
    ) -> str:
        """With `is_change` it is for the running server, whose own GPUs are free to it.

        `start` is what to pick in a new form. `picked` is what an open form has picked by now.
        """
        controller, drafts = self.gpu_runtime.controller, await self.form_drafts()
        last = self._note_last_gpu(await self.site_terms(self.saved_options()))
        await self.gpu_runtime.first_list()
        replaces = is_change or self.pending == "spawn"  # after Back, the form replaces the waiting spawn
        allowance, outlook = self.gpu_allowance(is_new=not replaces), self.gpu_outlook(replaces)
        kept = (KeptChoice(start, {}) if start else None) if is_change else self._kept_choice()
        terms = picked.request.terms if picked else kept.request.terms if kept else Terms()
        if is_change and not picked:
            terms = self._terms_of_change(terms)
        if not allowance.choices(terms.account):
            terms = replace(terms, account=None)
        listings = self.gpu_listings(drafts, allowance.choices(terms.account), replaces)
        facts, count = profile_facts(drafts, controller, allowance, listings or ()), len(listings or ())
        options = self.saved_options() if is_change else picked.profile if picked else {}
        profiles = self._profiles(drafts)
        profile = facts_of(chosen_by(options, profiles), facts)
        if is_change:
            if profile and listings:
                listings = [each for each in listings if offer_key(each.offer.gpu) in profile.reaches]
            facts, last = [], None if controller.pod_of(self.server_key) else last
        setting = Setting(
            default_gpus=allowance.default_gpus,
            limit=limit_summary(allowance),
            ways=self._ways_to_wait(is_change),
            max_wait=controller.config.max_wait,
            is_quota_tight=time.monotonic() < controller.quota_met_at + _QUOTA_SECONDS,
            no_gpu_caveat="" if is_change else self._no_gpu_caveat(),
            is_change=is_change,
            has_left_out=len(listings or ()) < count,
        )
        answer = None
        if listings is not None and (terms.duration or has_terms(outlook, allowance)):
            prospect_of = partial(self._prospect_of, options, profiles, facts, allowance, setting)
            prospect = None
            if picked and (picked.request.count or picked.is_own):
                request = replace(picked.request, wait=_way_of(picked, setting), terms=terms)
                prospect = prospect_of(request)
                answer = _answer(request, prospect, listings, profile, outlook)
            setting = replace(
                setting, terms=terms_part(listings, outlook, allowance, terms, prospect_of, prospect)
            )
        return render_selector(listings, facts, setting, kept, last, answer, *self._urls(is_change))

    def _profiles(self, drafts: FormDrafts) -> list[Profile]:
        cluster = self.gpu_runtime.cluster
        return drafts.profiles(cluster.snapshot(), cluster.constraints)

    def _prospect_of(
        self,
        options: Mapping[str, Any],
        profiles: Sequence[Profile],
        facts: Sequence[ProfileFacts],
        allowance: Allowance,
        setting: Setting,
        request: Request,
    ) -> Prospect:
        """The form, or else the hub, switches to a profile that can have the GPU."""
        profile, key = chosen_by(options, profiles), key_of(request)
        if request.count and (its := facts_of(profile, facts)) and key not in its.reaches:
            other = next((each for each in facts if key in each.reaches), its)
            profile = chosen_by({"profile": other.slug, **other.changed}, profiles)
        if not request.wait and request.count and setting.ways:
            request = replace(request, wait=_as_wait(setting.ways[0]))
        return self.gpu_prospect(request, profile, allowance, setting.is_change)

    async def describe_held(self, claim: Claim) -> Markup:
        """Says how the server would end if it took the GPUs that are held for it."""
        drafts, allowance = await self.form_drafts(), self.gpu_allowance()
        outlook = self.gpu_outlook(replaces=True)
        if not (isinstance(claim.ask, ChosenGpus) and has_terms(outlook, allowance)):
            return Markup()
        request = replace(
            claim.ask.request, wait=False, terms=replace(claim.ask.terms, account=claim.account)
        )
        profile = chosen_by(self.saved_options(), self._profiles(drafts))
        prospect = self.gpu_prospect(request, profile, allowance, is_change=True)
        listings = self.gpu_listings(drafts, allowance.choices(claim.account), replaces=True) or ()
        return (
            _answer(request, prospect, listings, None, outlook).text if prospect.start == "now" else Markup()
        )

    def _terms_of_change(self, linked: Terms) -> Terms:
        """The account that pays goes on paying. Anyone can make a link, so none can agree to borrow."""
        running = self.gpu_runtime.controller.running(self.server_key)
        return Terms(linked.duration, False, linked.account or (running.account if running else None))

    def _urls(self, is_change: bool) -> tuple[str | None, str | None]:
        """The script's, and the one from which it refreshes the selector."""
        base, version = self.hub.base_url, f"?v={__version__}"
        if self.has_gpu_routes:
            whose = urlencode({"user": self.user.name, "server": self.name, "change": "1" * is_change})
            script = url_path_join(base, STATIC_ROUTE, "selector.js")
            return script + version, f"{url_path_join(base, SELECTOR_ROUTE)}?{whose}"
        script = url_path_join(base, "static/gpu-spawner/selector.js")
        return script + version if _hub_serves_script(self.user) else None, None

    def _ways_to_wait(self, is_change: bool) -> tuple[str, ...]:
        config = self.gpu_runtime.config
        if not (config.max_waiting or config.pod.scheduler):
            return ()
        return ("background",) * self.can_wait_in_background + ("true",) * (not is_change)

    def saved_options(self) -> dict[str, Any]:
        saved = self.orm_spawner and self.orm_spawner.user_options
        return saved if isinstance(saved, dict) else {}

    def _note_last_gpu(self, sites: frozenset[str] = frozenset()) -> Request | None:
        saved = self.saved_options()
        if not isinstance(ours := saved.get(APART_KEY), dict):
            ours = {key: value for key, value in saved.items() if key not in sites}
        with suppress(MalformedRequest):
            if (request := parse_request(ours)).model:  # a count alone may be a profile's option
                _last_gpus[self.user.name] = request
        return _last_gpus.get(self.user.name)

    def _kept_choice(self) -> KeptChoice | None:
        if claim := self.gpu_runtime.controller.kept_for(self.server_key):
            request = Request(terms=claim.ask.terms if claim.ask else Terms())
            request = claim.ask.request if isinstance(claim.ask, ChosenGpus) else request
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
        if self.may_have_gpus():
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

    async def site_terms(self, options: Mapping[str, Any]) -> frozenset[str]:
        """Those of `gpu_duration` and the like that are in these options, but are the site's own."""
        if not (found := TERM_KEYS.intersection(options)):
            return found
        of_profile = chosen_by(options, await self.gpu_profiles()).defaults
        return found & {*(await self.site_keys()).words, *of_profile}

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
        drafts, controller = await self.form_drafts(), self.gpu_runtime.controller
        snapshot = controller.snapshot()
        return refuse(
            "malformed",
            str(error),
            drafts.for_offers(snapshot, controller.cluster.constraints),
            snapshot,
            controller.config,
            self.gpu_allowance(),
        )


def _answer(
    request: Request,
    prospect: Prospect,
    listings: Sequence[Listing],
    profile: ProfileFacts | None,
    outlook: Outlook,
) -> Answer:
    """With a count of 0, the request is for the profile's own GPUs."""
    keys = [key_of(request)]
    if profile and not request.count:
        request, keys = replace(request, count=profile.count), profile.gets
    listing = next((each for each in listings if [offer_key(each.offer.gpu)] == keys), None)
    return answer_for(request, prospect, listing, outlook)


def _way_of(picked: Picked, setting: Setting) -> bool | Literal["background"]:
    """The way in which the form would wait, if the choice turns out to be taken."""
    ways = [_as_wait(way) for way in setting.ways if way == "true" or not picked.is_own]
    return picked.request.wait if picked.request.wait in ways else next(iter(ways), False)


def _as_wait(way: str) -> bool | Literal["background"]:
    return "background" if way == "background" else True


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
