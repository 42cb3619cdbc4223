"""Which nodes a user's pod could reach, before the user has chosen a profile."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from jupyterhub.utils import maybe_future
from kubespawner.objects import make_pod
from kubespawner.utils import recursive_update

from gpu_spawner.core.config import GpuConfig
from gpu_spawner.core.offers import Drafts
from gpu_spawner.core.placement import withdraw_own_request
from gpu_spawner.core.pods import Demand, read_demand
from gpu_spawner.core.snapshot import Snapshot
from gpu_spawner.hub.manifests import to_manifest
from gpu_spawner.hub.overrides import copied

Settings = dict[str, Any]

_LISTS = ("node_affinity_required", "tolerations")
_KEYS = (*_LISTS, "node_selector", "extra_pod_config", "priority_class_name", "extra_resource_limits")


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
        site = _overridden({key: read(key) for key in _KEYS}, group_overrides)
        self._variants: list[Settings] = []
        for overrides in list(_choices(profiles)) or [[]]:
            if (variant := _overridden(site, overrides)) not in self._variants:
                self._variants.append(variant)
        self._site_wide_keys = selected_labels(site.__getitem__)
        self._drafts: dict[tuple[str, ...], list[Demand]] = {}

    def drafts(self, snapshot: Snapshot) -> Drafts:
        return lambda model: self._drafts_for(self._config.model_keys(model, snapshot.models))

    def _drafts_for(self, model_keys: tuple[str, ...]) -> list[Demand]:
        if model_keys not in self._drafts:
            pods = (_pod(_overridden(v, self._config.overrides(model_keys))) for v in self._variants)
            self._drafts[model_keys] = [
                read_demand(withdraw_own_request(pod, self._config, self._site_wide_keys)["spec"])
                for pod in pods
            ]
        return self._drafts[model_keys]


def selected_labels(read: Callable[[str], Any]) -> set[str]:
    """The node labels that a spawner's settings select by."""
    demand = read_demand(_pod({key: read(key) for key in _KEYS})["spec"])
    return {r.key for r in demand.selector} | {r.key for term in demand.terms for r in term.labels}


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


def _pod(settings: Settings) -> dict[str, Any]:
    lists = {key: list(v.values()) for key in _LISTS if isinstance(v := settings[key], dict)}
    return to_manifest(make_pod(name="draft", cmd=None, port=8888, image="draft", **(settings | lists)))
