"""The spawner as a form is posted or a link is followed: our fields are read beside the site's own."""

import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from jupyterhub.spawner import Spawner
from jupyterhub.utils import maybe_future
from tornado.web import HTTPError

from gpu_spawner.admin.metrics import count_refusal
from gpu_spawner.admission.profiles import chosen_by
from gpu_spawner.admission.request import (
    REQUEST_KEYS,
    MalformedRequest,
    Request,
    check_spelling,
    parse_form,
    parse_request,
)
from gpu_spawner.admission.wording import HUB_TERMS, worded
from gpu_spawner.gpus.names import select_models
from gpu_spawner.hub import upstream
from gpu_spawner.hub.drafts import node_requirements, placing_settings
from gpu_spawner.hub.form import GpuForm
from gpu_spawner.hub.overrides import copied
from gpu_spawner.hub.selector import Picked
from gpu_spawner.hub.site_form import (
    APART_KEY,
    CHOOSING_KEYS,
    TERM_KEYS,
    SiteKeys,
    SiteOptions,
    may_read_options,
)
from gpu_spawner.hub.upstream import Settings
from gpu_spawner.k8s.selectors import Requirement

SCRIPT_FIELD = "gpu-selector-script"
"""The selector's script posts this. It has then shown the profile that the server will have."""
OFFER_FIELD, COUNT_FIELD = "gpu-offer", "gpu-count"
_TERM_FIELDS = {key.replace("_", "-"): key for key in TERM_KEYS}
"""The selector's own names, because the site's form may have a `gpu_duration` too."""
_SELECTOR_FIELDS = {OFFER_FIELD, COUNT_FIELD, *_TERM_FIELDS}
_OFFER = re.compile("(?P<gpu_model>.+?)/(?P<gpu_mode>exclusive|shared|mig)/(?P<gpu_mig_profile>.*)")
_FORM_TERMS = {**HUB_TERMS, "gpu_count": "The number of GPUs", "gpu_duration": "The duration"}
_NO_GPU = Request().to_options()

Fields = dict[str, list[str]]


def request_from_selector(fields: Fields, ours: frozenset[str] = REQUEST_KEYS) -> Request:
    """Reads what the selector posted by itself, with no form of the site's. Raises MalformedRequest."""
    request = _read_request(fields, ours)[0]
    return request if request.count else Request()


def _read_request(fields: Fields, ours: frozenset[str]) -> tuple[Request, Fields]:
    """Also returns our fields as a link would have them, with request keys in place of the selector's."""
    posted, fields = fields, {key: values for key, values in fields.items() if key in ours}
    if not posted.keys() & {OFFER_FIELD, COUNT_FIELD}:
        return parse_form(fields), fields
    fields |= {
        key: fields.get(key, []) + posted[name] for name, key in _TERM_FIELDS.items() if name in posted
    }
    offers, counts = posted.get(OFFER_FIELD, []), posted.get(COUNT_FIELD, [])
    if offers in (["none"], ["own"]):
        fields["gpu_count"] = ["0"] if offers == ["none"] else []
        if fields.get("gpu_wait") == ["background"]:  # a server cannot start without its profile's own GPU
            fields["gpu_wait"] = ["true"]
    elif len(offers) == 1 and (offer := _OFFER.fullmatch(offers[0])):
        fields |= {key: [value] for key, value in offer.groupdict().items()} | {"gpu_count": counts}
    else:
        raise MalformedRequest('Pick one of the GPUs in the list, or "No GPU".')
    try:
        return parse_form(fields), fields
    except MalformedRequest as error:
        raise MalformedRequest(worded(error.why, _FORM_TERMS)) from None


class OptionsReader(GpuForm):
    has_skipped_site_form = False
    """Whether the options came by a link that has too little for the site's `options_from_form`."""
    has_left_profile_open = False
    """Whether they came by a form without its script, which posts a profile even if the user chose none."""
    keys_from_site_form: frozenset[str] = frozenset()
    site_fields: Fields | None = None
    """What the site's own form posted. A change of GPU has it read again, since the reader may set things on
    the spawner. It is never saved, as it may hold secrets."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._picks: list[tuple[Settings, Settings]] = []
        self._before_profile: Settings | None = None
        self._before_hook: Settings = {}

    def run_options_from_form(self, form_data: Fields) -> Awaitable[dict[str, Any]]:
        self.has_left_profile_open = SCRIPT_FIELD not in form_data
        fields = {key: values for key, values in form_data.items() if key != SCRIPT_FIELD}
        return self._read_options(fields, super().run_options_from_form)

    async def options_from_query(self, query_data: Fields) -> dict[str, Any]:
        self.has_left_profile_open = False
        site = await self.site_keys()
        ours = {key: name for key in query_data if (name := upstream.strip_option_prefix(key)) in site.ours}
        fields = {ours.get(key, key): values for key, values in query_data.items()}
        read = super().options_from_query
        if getattr(read, "__func__", None) is Spawner.options_from_query:
            read = super().run_options_from_form  # the same, but it also passes `spawner` if that is wanted
        return await self._read_options(fields, read)

    async def refreshed_gpu_selector(self, fields: Fields) -> str:
        """For an open form, whose script sends what is picked in it."""
        picked, is_change = None, any(fields.get("change", ()))
        if OFFER_FIELD in fields:
            prefix = f"profile-option-{''.join(fields.get('profile', ()))}--"
            theirs = (key for key in fields if key == "profile" or key.startswith(prefix))
            profile = {key.removeprefix(prefix): fields[key][0] for key in theirs}
            with suppress(MalformedRequest):
                picked = Picked(
                    _read_request(fields, REQUEST_KEYS)[0], fields[OFFER_FIELD] == ["own"], profile
                )
        return await self.render_gpu_selector(is_change, picked=picked)

    async def _read_options(self, fields: Fields, read_site: Callable[[Fields], Any]) -> dict[str, Any]:
        """Checks only that the request is well formed. Admission comes later, when the server starts."""
        site = await self.site_keys()
        self.keep_settings_for_offers()
        if site.taken:
            return await self._read_site_fields(fields, read_site)
        try:
            ours = site.ours | _SELECTOR_FIELDS if fields.keys() & {OFFER_FIELD, COUNT_FIELD} else site.ours
            site_fields = {key: values for key, values in fields.items() if key not in ours}
            request, fields = _read_request(fields, site.ours)
            try:
                options = await self._read_site_fields(site_fields, read_site)
            except Exception:
                self._check_spelling(site_fields, site.words)  # the likelier cause
                raise
            # JupyterHub's own reader passes each field on as a list, whether or not anything uses it.
            self.keys_from_site_form = frozenset(k for k, v in options.items() if v is not site_fields.get(k))
            self._check_spelling(site_fields, site.words | self.keys_from_site_form)
            options = await self._merged(request, fields, options)
        except MalformedRequest as error:
            count_refusal("malformed")
            raise upstream.refusal_error(await self.gpu_refusal_of(error)) from None
        self.keep_choice(request, options)
        self.site_fields = site_fields if upstream.has_own_form(self) and site_fields else None
        return options

    async def _merged(self, request: Request, fields: Fields, sites: dict[str, Any]) -> dict[str, Any]:
        """The site's reader may give our keys too. If they make sense to us, they count as a request."""
        ours, has_our_keys = request.to_options(), bool(sites.keys() & CHOOSING_KEYS)
        of_profile = chosen_by(sites, await self.gpu_profiles()).defaults if ours != _NO_GPU else {}
        known = (await self.site_keys()).words | await self.site_terms(sites)
        # Saved beside ours, a term of the site's could not be told from one of ours later on.
        is_clash = bool(TERM_KEYS & (sites.keys() - known) or TERM_KEYS & ours.keys() & {*known, *of_profile})
        if request.count:
            is_clash = is_clash or has_our_keys or bool(of_profile.keys() & ours.keys())
            return sites | ({APART_KEY: ours} if is_clash else ours)
        if has_our_keys or not any(map(str.strip, fields.get("gpu_count", ()))):
            del ours["gpu_count"]
        theirs = {key: value for key, value in sites.items() if key in CHOOSING_KEYS}
        if has_our_keys and upstream.has_own_form(self) and not self._makes_sense(theirs):
            return sites | {APART_KEY: ours}
        if is_clash:
            return sites | {APART_KEY: ours | {k: v for k, v in theirs.items() if k not in of_profile}}
        return ours | sites

    def _makes_sense(self, options: dict[str, Any]) -> bool:
        """A site's own `gpu_model` may well be "none", or a name that only its hook knows."""
        try:
            model = parse_request(options).model
        except MalformedRequest:
            return False
        return not model or bool(select_models(model, self.gpu_runtime.cluster.snapshot().models))

    def _check_spelling(self, fields: Fields, sites: frozenset[str]) -> None:
        check_spelling(map(upstream.strip_option_prefix, fields.keys() - sites), may_read_options(self))

    async def _read_site_fields(self, fields: Fields, read: Callable[[Fields], Any]) -> dict[str, Any]:
        self.has_skipped_site_form = False
        try:
            with self.picking():
                return await maybe_future(read(fields)) or {}
        except Exception as error:
            if fields or isinstance(error, HTTPError):
                raise
        # A link with only our keys starts the server as a REST call with only them would.
        self.log.debug("The site's options_from_form cannot read a link without its fields", exc_info=True)
        self.has_skipped_site_form = True
        return {}

    async def on_user_options(self, user_options: dict[str, Any]) -> None:
        """Keep our keys from the site's `apply_user_options`, which would warn of them or refuse them."""
        self.keep_settings_for_offers()
        # Hub 5 takes any JSON as the REST body.
        has_ours = isinstance(user_options, dict) and user_options.keys() & {*REQUEST_KEYS, APART_KEY}
        with self.picking():
            if not has_ours or (await self.site_keys()).taken:
                await super().on_user_options(user_options)
                return
            mapped = self.apply_user_options if isinstance(self.apply_user_options, dict) else ()
            site_options = SiteOptions(user_options, {*mapped, *await self.site_terms(user_options)})
            await super().on_user_options(site_options)
        user_options.update(site_options)

    @contextmanager
    def picking(self, is_picking: bool = True) -> Iterator[None]:
        """The code in here applies the user's own options, so the selector may lift what it requires."""
        before = placing_settings(self)
        yield
        if is_picking:
            self._picks.append((before, placing_settings(self)))

    @contextmanager
    def noting_pre_spawn_hook(self) -> Iterator[None]:
        before = placing_settings(self)
        yield
        after = placing_settings(self)
        self._before_hook = {key: value for key, value in before.items() if after[key] != value}

    def undo_pre_spawn_hook(self) -> None:
        """A hook may have confined the server by its GPU, or its lack of one. Tolerations confine nothing."""
        for key in self._before_hook.keys() - {"tolerations"}:
            setattr(self, key, copied(self._before_hook[key]))
        self._before_profile = None

    @property
    def has_site_options(self) -> bool:
        options = self.user_options
        return (
            isinstance(options, dict)
            and "profile" not in options
            and bool(options.keys() - (self._site_keys or SiteKeys()).ours)
        )

    def note_settings_before_profile(self) -> None:
        self._before_profile = self._before_profile or placing_settings(self)

    def forget_last_spawn(self) -> None:
        self._picks = []
        self.has_skipped_site_form = self.has_left_profile_open = False

    def fixed_requirements(self) -> set[Requirement]:
        """Returns what the site, a group or a hook requires of a node. The selector may not lift these."""
        self.note_settings_before_profile()
        assert self._before_profile
        fixed = node_requirements(self._before_profile)
        for before, after in self._picks:
            with suppress(Exception):  # the settings may have been incomplete at the time
                fixed -= node_requirements(after) - node_requirements(before) if after != before else set()
        return fixed
