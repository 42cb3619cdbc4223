"""What a running hub makes of a changed `gpu_config`."""

from dataclasses import dataclass

from gpu_spawner.config.schema import GpuConfig

RESTART_KEYS = ("watch", "ledger_url")
"""They decide what the hub connects to. No other key's meaning depends on them, so they can lag behind."""


@dataclass(frozen=True, slots=True)
class ConfigStatus:
    """How the configuration in force compares with its file."""

    loaded_at: float
    """When the configuration in force was read, in seconds since 1970."""
    error: str | None = None
    """Why the file as it is now is not in force."""
    awaits_restart: tuple[str, ...] = ()
    """The keys that have changed in the file, and keep their old values until the hub restarts."""


def take_up(running: GpuConfig, new: GpuConfig) -> tuple[GpuConfig, tuple[str, ...]]:
    """Returns the configuration to go on with, and the keys whose new values it does not have."""
    kept = {key: getattr(running, key) for key in RESTART_KEYS if getattr(running, key) != getattr(new, key)}
    return new.model_copy(update=kept), tuple(kept)
