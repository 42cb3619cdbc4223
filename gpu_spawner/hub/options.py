"""Reads the request in a spawn's options, among the site's own keys, which may start with `gpu_` too."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from jupyterhub.apihandlers.base import APIHandler

from gpu_spawner.admission.profiles import chosen_by
from gpu_spawner.admission.request import (
    REQUEST_KEYS,
    MalformedRequest,
    Request,
    check_spelling,
    has_gpu_prefix,
    parse_request,
    quote,
)
from gpu_spawner.admission.wording import listing
from gpu_spawner.hub.drafts import profiles_of
from gpu_spawner.hub.form_fields import OptionsReader
from gpu_spawner.hub.site_form import APART_KEY, CHOOSING_KEYS, TERM_KEYS, may_read_options
from gpu_spawner.hub.upstream import Settings


@dataclass(frozen=True)
class Asked:
    request: Request = Request()  # noqa: RUF009 (it is frozen)
    declines_gpu: bool = False
    """`gpu_count` is 0, and no profile is named. Beside a named profile, 0 means an untouched selector."""


async def read_options(spawner: OptionsReader) -> Asked:
    """Raises MalformedRequest. A CPU server's options are read without a call of `profile_list`."""
    saved = spawner.user_options if isinstance(spawner.user_options, dict) else {}
    options = {key: value for key, value in saved.items() if has_gpu_prefix(key)}
    if not options or (site := await spawner.site_keys()).taken:
        return Asked()
    if isinstance(apart := options.get(APART_KEY), dict):
        # A site's hook may guard GPUs by the request keys, and would not look under this one.
        body = handler.get_json_body() if isinstance(handler := spawner.handler, APIHandler) else None
        # JupyterHub 6 also takes the options under `user_options`.
        if body and any(
            APART_KEY in each for each in (body, body.get("user_options")) if isinstance(each, dict)
        ):
            raise MalformedRequest(
                f"{APART_KEY} is set by the form only. Send the request's keys by themselves."
            )
        options = apart
    elif options != {"gpu_count": 0}:
        profile = profile_of(saved, await profiles_of(spawner))
        options = _without_profile_options(options, profile)
        options = {key: value for key, value in options.items() if key not in REQUEST_KEYS - site.ours}
        check_spelling(options.keys() - site.words - spawner.keys_from_site_form, may_read_options(spawner))
    request = parse_request(options)
    has_count = str(options.get("gpu_count", "")).strip() not in ("", "None")
    if request.wait and not (request.count or has_count or await spawner.gets_own_gpu()):
        request = replace(request, count=1)
    return Asked(request, has_count and not request.count and not saved.get("profile"))


async def options_with(spawner: OptionsReader, request: Request) -> Settings:
    """The server's saved options, with this request in place of the last."""
    saved = spawner.saved_options()
    of_profile = chosen_by(saved, await spawner.gpu_profiles()).defaults.keys()
    asked = request.to_options()
    site_terms = await spawner.site_terms(saved | asked)
    ours = {APART_KEY} if APART_KEY in saved else REQUEST_KEYS - of_profile - site_terms
    sites = {key: value for key, value in saved.items() if key not in ours}
    is_clash = (sites.keys() | of_profile) & CHOOSING_KEYS or (sites.keys() & TERM_KEYS) - site_terms
    return sites | ({APART_KEY: asked} if is_clash or site_terms & asked.keys() else asked)


def profile_of(options: Mapping[str, Any], profiles: list[Settings]) -> Settings:
    """KubeSpawner raises a bare ValueError or KeyError for a profile or a choice that it does not know."""
    slug = options.get("profile")
    profile = next((each for each in profiles if (each["slug"] == slug if slug else each.get("default"))), {})
    if profiles and not profile:
        slugs = listing((each["slug"] for each in profiles), "or")
        raise MalformedRequest(f"You have no profile {quote(slug)}: choose {slugs}.")
    for key, option in profile.get("profile_options", {}).items():
        choices = list(option.get("choices", ()))
        if options.get(key) and options[key] not in choices and not options.get(f"{key}--unlisted-choice"):
            valid = listing(map(str, choices), "or") or "one of its choices"
            raise MalformedRequest(f"{key} is an option of this profile: use {valid}, or another profile.")
    return profile


def _without_profile_options(options: dict[str, Any], profile: Settings) -> dict[str, Any]:
    """A profile's options are saved beside ours, and one of them may well be called `gpu_count`."""
    theirs = profile.get("profile_options", {})
    return {
        key: value for key, value in options.items() if key.removesuffix("--unlisted-choice") not in theirs
    }
