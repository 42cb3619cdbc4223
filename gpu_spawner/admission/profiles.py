"""Which of a user's profiles can have the GPU that the user asks for."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gpu_spawner.admission.admit import admit
from gpu_spawner.admission.candidates import Candidate, by_kind, why_closed
from gpu_spawner.admission.grant import Grant
from gpu_spawner.admission.limits import Allowance
from gpu_spawner.admission.request import Request
from gpu_spawner.admission.verdicts import Verdict
from gpu_spawner.cluster.pods import Demand
from gpu_spawner.cluster.snapshot import Snapshot
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.gpus.discovery import Gpu


@dataclass(frozen=True)
class Profile:
    """A profile with its default options, or with one option changed."""

    slug: str = ""
    """Empty on a hub without profiles, where this stands for the site's own settings."""
    name: str = ""
    is_default: bool = True
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The default choice of each of its options."""
    changed: Mapping[str, Any] = field(default_factory=dict)
    changed_title: str = ""
    own: Demand = field(default_factory=Demand)
    """What the profile's pod asks of a node, as the site makes it."""
    gpus: int = 0
    """How many GPUs that pod asks for by itself."""
    drafts: Mapping[str, Demand] = field(default_factory=dict)
    """For each model, what the pod asks of a node once its own GPUs have been taken out."""

    @property
    def title(self) -> str:
        return f'"{self.name}" with {self.changed_title}' if self.changed else f'"{self.name}"'

    @property
    def options(self) -> dict[str, Any]:
        """The spawn options that choose it."""
        return {"profile": self.slug, **self.changed}


def chosen_by(options: Mapping[str, Any], profiles: Sequence[Profile]) -> Profile:
    """Returns the profile that these spawn options choose.

    If they change several of its options, one that adds or removes GPUs stands for them all.
    """
    slug = options.get("profile")
    if not any(profile.slug == slug for profile in profiles):
        slug = next(profile.slug for profile in profiles if profile.is_default)
    base, *others = (profile for profile in profiles if profile.slug == slug)
    picked = [each for each in others if all(options.get(k) == v for k, v in each.changed.items())]
    mattering = (each for each in reversed(picked) if _placement(each) != _placement(base))
    return max(mattering, key=lambda each: each.gpus != base.gpus, default=base)


def is_untouched(options: Mapping[str, Any], default: Profile) -> bool:
    """Whether these options say no more about profiles than the defaults do."""
    return options.get("profile") in (None, "", default.slug) and all(
        options.get(key) in (None, "", choice) and not options.get(f"{key}--unlisted-choice")
        for key, choice in default.defaults.items()
    )


def judge(
    request: Request, profile: Profile, snapshot: Snapshot, config: GpuConfig, allowance: Allowance
) -> Verdict:
    return admit(request, lambda model: [profile.drafts[model]], snapshot, config, allowance)


def better_profile(
    request: Request,
    current: Profile,
    profiles: Sequence[Profile],
    snapshot: Snapshot,
    config: GpuConfig,
    allowance: Allowance,
) -> Profile | None:
    """Returns a profile that can have the GPU sooner than `current` can, if there is one."""

    def prospect(profile: Profile) -> int:
        verdict = judge(request, profile, snapshot, config, allowance)
        return 2 if isinstance(verdict, Grant) else int(verdict.is_worth_waiting_for)

    def rank(profile: Profile) -> tuple[object, ...]:
        """A profile that was made for this GPU, or else for any GPU, is likely to have the right image."""
        as_made = replace(profile, drafts=dict.fromkeys(profile.drafts, profile.own))
        return (
            prospect(profile),
            bool(profile.gpus and prospect(as_made)),
            bool(profile.gpus),
            not profile.changed,
        )

    if (now := prospect(current)) == 2:
        return None
    return max((each for each in profiles if prospect(each) > now), key=rank, default=None)


def profile_without_gpu(profiles: Iterable[Profile]) -> Profile | None:
    """Prefers the default profile with its GPU turned off by an option, then any other."""
    without = (profile for profile in profiles if not profile.gpus)
    return min(without, key=lambda profile: (not profile.is_default, bool(profile.changed)), default=None)


def kinds_reached(
    profile: Profile, candidates: Iterable[Candidate], config: GpuConfig, allowance: Allowance
) -> tuple[set[Gpu], set[Gpu]]:
    """The kinds of GPU that the profile can have on request, and those that it gets by itself."""

    def reaches(demand: Demand, candidate: Candidate) -> bool:
        is_large_enough = all(n <= candidate.node.capacity(name) for name, n in demand.requests.items())
        return is_large_enough and not why_closed(candidate.node, demand, config, allowance)

    kinds = by_kind(candidate for candidate in candidates if candidate.is_open).items()
    asked = {
        gpu for gpu, each in kinds if any(reaches(profile.drafts[gpu.model], candidate) for candidate in each)
    }
    wanted = (kind for kind in kinds if profile.own.requests.get(kind[0].resource))
    return asked, {gpu for gpu, each in wanted if any(reaches(profile.own, candidate) for candidate in each)}


def _placement(profile: Profile) -> object:
    return profile.gpus, profile.own, profile.drafts
