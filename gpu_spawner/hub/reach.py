"""Which nodes a user's pod could reach, before the user has chosen a profile."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from jupyterhub.utils import maybe_future
from kubespawner.objects import make_pod
from kubespawner.utils import recursive_update

from gpu_spawner.core.config import GpuConfig
from gpu_spawner.core.placement import Manifest, withdraw_own_request
from gpu_spawner.core.pods import Demand, read_demand
from gpu_spawner.core.selectors import Requirement
from gpu_spawner.core.snapshot import Snapshot
from gpu_spawner.core.spots import Drafts
from gpu_spawner.hub.manifests import to_manifest
from gpu_spawner.hub.overrides import copied

Settings = dict[str, Any]

_LISTS = ("node_affinity_required", "tolerations")
_KEYS = (*_LISTS, "node_selector", "extra_pod_config", "priority_class_name", "extra_resource_limits")
_SIZES = ("cpu_guarantee", "cpu_limit", "mem_guarantee", "mem_limit", "extra_resource_guarantees")


class Reach:
    """A GPU is offered if any one of the site's profiles can reach it."""

    def __init__(
        self,
        read: Callable[[str], Any],
        config: GpuConfig,
        group_overrides: Iterable[Settings] = (),
        profiles: Iterable[Settings] = (),
    ) -> None:
        """`read` gives a spawner's setting by name."""
        self._config = config
        self._site = site = _overridden(placing_settings(read), group_overrides)
        self._variants: list[Settings] = []
        for overrides in list(_choices(profiles)) or [[]]:
            if (variant := _overridden(site, overrides)) not in self._variants:
                self._variants.append(variant)
        self._drafts: dict[tuple[str, ...], list[Demand]] = {}

    def drafts(self, snapshot: Snapshot) -> Drafts:
        return lambda model: self._drafts_for(self._config.model_keys(model, snapshot.models))

    @cached_property
    def _site_wide(self) -> set[Requirement]:
        return node_requirements(self._site)

    def _drafts_for(self, model_keys: tuple[str, ...]) -> list[Demand]:
        if model_keys not in self._drafts:
            drafts = []
            for variant in self._variants:
                # A profile that KubeSpawner rejects fails its own spawns, and must not take the form with it.
                with suppress(Exception):
                    pod = _pod(_overridden(variant, self._config.overrides(model_keys)))
                    pod = withdraw_own_request(pod, self._config, self._site_wide)
                    drafts.append(read_demand(pod["spec"]))
            self._drafts[model_keys] = drafts or [Demand()]
        return self._drafts[model_keys]


def make_draft(settings: Settings) -> Any:
    """KubeSpawner's pod for just these settings. Raises what it would raise for them in a spawn."""
    return make_pod(name="draft", cmd=None, port=8888, image="draft", **settings)


def plain_pod(read: Callable[[str], Any]) -> Manifest:
    """The pod as far as placement goes, from a spawner's settings and with none of the site's code."""
    return _pod({key: read(key) for key in (*_KEYS, *_SIZES)})


def placing_settings(read: Callable[[str], Any]) -> Settings:
    """A copy of those of a spawner's settings that decide which nodes its pod can reach."""
    return {key: copied(read(key)) for key in _KEYS}


def node_requirements(settings: Settings) -> set[Requirement]:
    demand = read_demand(_pod(settings)["spec"])
    return {*demand.selector, *(requirement for term in demand.terms for requirement in term.labels)}


async def group_overrides_of(spawner: Any) -> list[Settings]:
    entries = spawner.group_overrides
    if callable(entries):
        entries = await maybe_future(entries(spawner))
    groups = {group.name for group in spawner.user.groups}
    return [
        entry["spawner_override"] for _, entry in sorted(entries.items()) if groups & set(entry["groups"])
    ]


async def profiles_of(spawner: Any) -> list[Settings]:
    profiles = spawner.profile_list
    if callable(profiles):
        profiles = await maybe_future(profiles(spawner))
    return _initialized(spawner, profiles)


def site_reach(site: Any, config: GpuConfig) -> Reach:
    """For nobody in particular, and so without a `profile_list` that is a function of the user."""
    profiles = [] if callable(site.profile_list) else _initialized(site, site.profile_list)
    return Reach(lambda key: getattr(site, key), config, (), profiles)


def _initialized(spawner: Any, profiles: Any) -> list[Settings]:
    initialized: list[Settings] = spawner._get_initialized_profile_list(spawner._sorted_dict_values(profiles))
    return initialized or []


def _choices(profiles: Iterable[Settings]) -> Iterator[list[Settings]]:
    """Each profile with its default options, and with each other choice of one option at a time."""
    for profile in profiles:
        options = [
            list(option.get("choices", {}).values()) for option in profile.get("profile_options", {}).values()
        ]
        defaults: list[Settings] = [
            next((choice for choice in choices if choice.get("default")), {}) for choices in options
        ]
        picks = [defaults] + [
            [*defaults[:i], choice, *defaults[i + 1 :]]
            for i, choices in enumerate(options)
            for choice in choices
        ]
        for pick in picks:
            yield [entry.get("kubespawner_override", {}) for entry in (profile, *pick)]


def _overridden(settings: Settings, overrides: Iterable[Mapping[str, Any]]) -> Settings:
    """As KubeSpawner applies them, but for callables, which may depend on a spawn under way."""
    result: Settings = copied(settings)
    for override in overrides:
        for key in _KEYS:
            if key not in override or callable(value := copied(override[key])):
                continue
            if isinstance(value, dict) and isinstance(result[key], dict):
                recursive_update(result[key], value)
            else:
                result[key] = value
    return result


def _pod(settings: Settings) -> Manifest:
    lists = {key: list(v.values()) for key in _LISTS if isinstance(v := settings[key], dict)}
    return to_manifest(make_draft(settings | lists))
