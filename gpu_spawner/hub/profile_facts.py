"""What the selector's script needs to know of the user's profiles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpu_spawner.admission.admit import as_if_well
from gpu_spawner.admission.candidates import find_candidates
from gpu_spawner.admission.limits import Allowance
from gpu_spawner.admission.profiles import Profile, kinds_reached
from gpu_spawner.admission.request import Request
from gpu_spawner.admission.wording import gpus, kind_name, listing
from gpu_spawner.claims.controller import Controller
from gpu_spawner.claims.lending import with_loans
from gpu_spawner.claims.listings import Listing
from gpu_spawner.gpus.discovery import Gpu
from gpu_spawner.hub.drafts import FormDrafts


@dataclass(frozen=True)
class ProfileFacts:
    slug: str
    title: str
    is_default: bool
    changed: Mapping[str, Any]
    count: int
    gpu: str
    """The profile's own GPUs in words, or empty if it has none."""
    reaches: list[str]
    """The kinds that it can have on request, each as its `offer_key`."""
    gets: list[str]
    """The kinds that it may get by itself."""


def profile_facts(
    drafts: FormDrafts, controller: Controller, allowance: Allowance, listings: Sequence[Listing]
) -> list[ProfileFacts]:
    """Lists each profile, and each choice of an option that changes something about GPUs."""
    snapshot, config, constraints = controller.snapshot(), controller.config, controller.cluster.constraints
    profiles = drafts.profiles(snapshot, constraints)
    if len(profiles) == 1 and not profiles[0].gpus:
        return []
    allowance = with_loans(allowance, config) or allowance
    if allowance.accounts[1:] or any(
        each.booking for each in listings
    ):  # No one limit has all that is listed.
        kinds = frozenset(each.offer.gpu for each in listings)
        allowance = Allowance(reservations=allowance.reservations, kinds=kinds)
    candidates = find_candidates(snapshot, drafts.for_offers(snapshot, constraints), config, allowance)
    away = {each.offer.gpu for each in listings if each.offer.out_of_service}

    def work_out() -> list[ProfileFacts]:
        facts: list[ProfileFacts] = []
        listed = [each for each in candidates if each.is_open]
        listed += as_if_well([each for each in candidates if each.gpu in away], config, allowance)
        for profile in profiles:
            each = _facts(profile, *kinds_reached(profile, listed, config, allowance))
            if not profile.changed:
                facts.append(base := each)
            elif replace(each, title=base.title, changed={}) != base:
                facts.append(each)
        return facts

    return candidates.cached((profiles, away), work_out)


def _facts(profile: Profile, reached: set[Gpu], own: set[Gpu]) -> ProfileFacts:
    kinds = listing(sorted(map(kind_name, own)), "or") if len(own) <= 3 else ""
    gpu = gpus(profile.gpus, kinds) if profile.gpus else ""
    return ProfileFacts(
        profile.slug,
        profile.title,
        profile.is_default,
        profile.changed,
        profile.gpus,
        gpu,
        sorted(set(map(offer_key, reached))),
        sorted(set(map(offer_key, own))),
    )


def facts_of(profile: Profile, facts: Sequence[ProfileFacts]) -> ProfileFacts | None:
    """An option that changes nothing about GPUs has no facts of its own, so its profile's stand in."""
    fitting = (each for each in facts if each.slug == profile.slug and each.changed in ({}, profile.changed))
    return max(fitting, key=lambda each: bool(each.changed), default=None)


def offer_key(gpu: Gpu) -> str:
    """The value of an offer's radio button."""
    return f"{gpu.model}/{gpu.mode}/{gpu.mig_profile or ''}"


def key_of(request: Request) -> str:
    """The `offer_key` that the selector has read a request from."""
    return f"{request.model}/{request.mode}/{request.mig_profile or ''}"
