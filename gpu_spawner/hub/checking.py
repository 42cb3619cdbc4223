"""The checks of `gpu_config` that need KubeSpawner. The hub and `gpu-spawner validate` share them."""

import copy
from typing import Any

from kubespawner import KubeSpawner
from traitlets import TraitError
from traitlets.config import Config, Configurable

from gpu_spawner.config.schema import ConfigError, GpuConfig, Place, nearest
from gpu_spawner.files import overrides_in
from gpu_spawner.hub.drafts import make_draft
from gpu_spawner.hub.overrides import GpuOverrides


def settings_of(spawner_class: type[GpuOverrides], config: Config) -> GpuOverrides:
    """A spawner that belongs to no user, and is good only for reading its configured traits."""
    settings = spawner_class.__new__(spawner_class)
    # Reading a value that was built with `.append` freezes it, hence the copy.
    Configurable.__init__(settings, config=copy.deepcopy(config))
    return settings


def check_overrides(spawner: KubeSpawner, config: GpuConfig) -> None:
    scratch = copy.copy(spawner)
    settable = spawner.trait_names(config=True)
    problems: list[tuple[Place, str]] = []
    for place, overrides in overrides_in(config).items():
        for key, value in overrides.items():
            if key not in settable:
                hint = f"not a KubeSpawner setting; the nearest valid one is {nearest(key, settable)}"
                problems.append(((*place, key), hint))
            elif problem := _why_not(scratch, key, value):
                problems.append(((*place, key), problem))
    if problems:
        raise ConfigError(problems)


def _why_not(scratch: KubeSpawner, key: str, value: Any) -> str | None:
    if callable(value):
        return None
    try:
        setattr(scratch, key, value)
        if key in ("extra_pod_config", "extra_container_config"):
            make_draft({key: value})  # KubeSpawner checks their keys only as it builds a pod
    except (TraitError, TypeError, ValueError, LookupError, AttributeError) as error:
        return str(error)
    return None
