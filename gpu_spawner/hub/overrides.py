"""KubeSpawner's overrides change the spawner itself. This makes them reversible, and adds the GPU's own.

The user's GPU goes into `extra_resource_limits`, as a profile's would, because that is how sites' hooks and
subclasses know a GPU server. The pod itself is edited later.
"""

import copy
from collections.abc import Collection, Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import Any, Self

from gpu_spawner.admission.placement import Manifest, withdraw_own_request
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.gpus import hardware
from gpu_spawner.hub.upstream import Settings, UpstreamSteps, apply_overrides, own_trait_values
from gpu_spawner.k8s.selectors import Requirement
from gpu_spawner.k8s.tree import get

_SETTINGS = ("extra_resource_limits", "extra_resource_guarantees")
_SIZES = (("cpu_guarantee", "cpu_limit"), ("mem_guarantee", "mem_limit"))


def copied(value: Any) -> Any:
    """Copies lists and dicts at every depth, and shares the rest: callables, clients, the user.

    It does not recurse, because a user's options may be nested deeper than Python's stack allows.
    """
    if type(value) not in (dict, list):
        return value
    result = [value]
    unfinished: list[Any] = [result]
    while unfinished:
        parent = unfinished.pop()
        for key in list(parent) if type(parent) is dict else range(len(parent)):
            if type(parent[key]) in (dict, list):
                parent[key] = parent[key].copy()
                unfinished.append(parent[key])
    return result[0]


class ReversibleOverrides(UpstreamSteps):
    is_rehearsal = False
    skips_callables = False
    _before_overrides: Mapping[str, Any] = MappingProxyType({})

    def on_overrides(self, overrides: Settings) -> None:
        if self.skips_callables:  # they may be slow, or need a spawn that is under way
            given, overrides = overrides, {key: v for key, v in overrides.items() if not callable(v)}
            for key in (key for key in _SETTINGS if callable(given.get(key))):
                with suppress(Exception):
                    overrides[key] = given[key](self)
        new = (key for key in overrides if key not in self._before_overrides and hasattr(self, key))
        self._before_overrides = {
            **self._before_overrides,
            **{key: copied(getattr(self, key)) for key in new},
        }
        super().on_overrides(copied(overrides))

    async def apply_group_overrides(self) -> None:
        """The first step of a spawn. The hub reuses a spawner after a cancelled one, overrides and all."""
        before, self._before_overrides = self._before_overrides, {}
        for key, value in before.items():
            setattr(self, key, value)
        await super().apply_group_overrides()

    def site_value(self, key: str) -> Any:
        """A setting as it is without any group's, profile's or GPU's overrides."""
        return self._before_overrides.get(key, getattr(self, key))

    def rehearsal(self) -> Self:
        """Returns a throwaway copy of the spawner, for finding out what pod the site would make."""
        twin = copy.copy(self)
        # The profiles can be large, and KubeSpawner copies them itself before it uses them.
        own_trait_values(
            twin, lambda values: {k: v if k == "profile_list" else copied(v) for k, v in values.items()}
        )
        twin._before_overrides = {}
        twin.is_rehearsal = True
        return twin

    def as_configured(self) -> Self:
        """Returns a throwaway copy with no overrides. It runs a callable one only if that may add a GPU."""
        twin = self.rehearsal()
        twin.skips_callables = True
        for key, value in self._before_overrides.items():
            setattr(twin, key, copied(value))
        return twin


class _Granted:
    """Marks an amount that the user asked for, so that it can be told from one that the site has set."""


class _GrantedNumber(int, _Granted):
    pass


class _GrantedText(str, _Granted):
    pass


class GpuOverrides(ReversibleOverrides):
    has_replaced_own_gpu = False
    overridden_image: str | None = None
    """The image that the user picked, if a GPU's override has replaced it."""
    has_amounts_as_text = False
    """Whether the site writes `"1"` for a GPU, and not `1`. Its hooks then expect text."""

    def set_gpu_resource(self, resource: str, count: int, config: GpuConfig) -> None:
        """Replaces the site's own GPUs. A count of 0 also removes those that we do not manage."""
        name = "nvidia.com/gpu" if hardware.is_dra_resource(resource) else resource
        for setting in _SETTINGS:
            amounts = getattr(self, setting) or {}
            self.has_replaced_own_gpu |= _has_own_gpu(amounts, config)
            replaced = [
                key
                for key in amounts
                if hardware.is_gpu_resource(key, config.resources)
                or (not count and hardware.may_be_gpu_resource(key))
            ]
            # KubeSpawner removes a key that an override sets to None.
            ours = (
                {name: (_GrantedText if self.has_amounts_as_text else _GrantedNumber)(count)} if count else {}
            )
            apply_overrides(self, {setting: dict.fromkeys(replaced) | ours})

    def apply_gpu_overrides(self, model_keys: tuple[str, ...], config: GpuConfig) -> None:
        """Kubernetes rejects a guarantee above its limit, so the one that no override set gives way."""
        picked = self.image
        for overrides in config.overrides(model_keys):
            apply_overrides(self, overrides)
            for guarantee, limit in _SIZES:
                least, most = getattr(self, guarantee), getattr(self, limit)
                if least and most and least > most and overrides.keys() & {guarantee, limit}:
                    apply_overrides(self, {limit: least} if guarantee in overrides else {guarantee: most})
        if picked not in (self.image, self.site_value("image")):
            apply_overrides(self, {"overridden_image": picked})  # so that the next spawn starts without it

    def had_own_gpu(self, pod: Manifest, config: GpuConfig) -> bool:
        """Whether the site would have given this pod a GPU by itself."""
        sides = (
            get(each, "resources", side)
            for each in pod["spec"]["containers"]
            for side in ("limits", "requests")
        )
        return self.has_replaced_own_gpu or any(_has_own_gpu(amounts or {}, config) for amounts in sides)

    def make_way(self, pod: Manifest, config: GpuConfig, kept: Collection[Requirement]) -> Manifest:
        return withdraw_own_request(pod, config, kept, had_gpu=self.had_own_gpu(pod, config))


def _has_own_gpu(amounts: Mapping[str, Any], config: GpuConfig) -> bool:
    return any(
        hardware.is_gpu_resource(name, config.resources) and not isinstance(n, _Granted) and str(n) != "0"
        for name, n in amounts.items()
    )
