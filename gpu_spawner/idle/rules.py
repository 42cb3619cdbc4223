"""Decides when a server's GPUs count as idle, and when that stops the server.

A server's state changes only when it reports, so a server that sends no reports is never stopped.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from gpu_spawner.cluster.pods import Demand
from gpu_spawner.cluster.snapshot import Snapshot
from gpu_spawner.config.idle import IdleSettings
from gpu_spawner.config.schema import GpuConfig

Use = Literal["busy", "open", "idle", "unknown"]
"""How a server uses its GPUs.

`open` counts as neither busy nor idle. A process has a shared GPU open but uses no CPU, and the load on that
GPU may be another user's.
"""

SLOWEST_REPORT_SECONDS, FASTEST_REPORT_SECONDS = 30, 0.5
GRACE_SECONDS = 2
"""A server counts as silent once it has sent no report for three intervals and this many seconds."""


class Report(BaseModel):
    """A server's activity since its last report. An image may be older than the hub, so only add keys."""

    model_config = ConfigDict(strict=True, frozen=True)

    use: Use
    utilization: Annotated[float, Field(ge=0, le=1)] | None = None
    """The mean utilization, or None if it is unknown or may include other users' work."""
    is_running: bool = True
    """Whether a cell, a terminal's command or any other process did work."""
    keep: bool = False


@dataclass(frozen=True, slots=True)
class Watch:
    """What the hub knows about one server's activity."""

    reported_at: float
    use: Use = "unknown"
    utilization: float | None = None
    idle_since: float | None = None
    ran_at: float | None = None
    """When the server last reported a running cell, a command or other work on the CPU."""
    kept_at: float | None = None
    """When its user last pressed "Keep my GPU"."""
    is_spared: bool = False
    """Whether the server has been idle for long enough, but may not be stopped."""
    stop_at: float | None = None
    """When the server will be stopped. It is set once the warning has begun."""

    @property
    def is_running(self) -> bool:
        return self.ran_at == self.reported_at

    @property
    def seconds_left(self) -> float | None:
        """What was left of the warning at the last report. At 0 the server is stopped."""
        return None if self.stop_at is None else max(0, self.stop_at - self.reported_at)

    def is_fresh(self, now: float, settings: IdleSettings | None) -> bool:
        return now - self.reported_at <= 3 * report_seconds(settings) + GRACE_SECONDS

    def idle_seconds(self, now: float) -> float | None:
        return None if self.idle_since is None else now - self.idle_since


def report_seconds(settings: IdleSettings | None) -> float:
    wanted = (
        min(settings.stop_after / 10, settings.warning_seconds / 4) if settings else SLOWEST_REPORT_SECONDS
    )
    return max(FASTEST_REPORT_SECONDS, min(wanted, SLOWEST_REPORT_SECONDS))


def advance(
    before: Watch | None,
    report: Report,
    now: float,
    settings: IdleSettings | None,
    may_stop: Callable[[], bool],
) -> Watch:
    if before is None or not before.is_fresh(now, settings):
        before = Watch(now)
    watch = Watch(
        reported_at=now,
        use=report.use,
        utilization=report.utilization,
        ran_at=now if report.is_running else before.ran_at,
        kept_at=now if report.keep else before.kept_at,
    )
    if report.use != "idle":
        return watch
    watch = replace(watch, idle_since=now if before.idle_since is None else before.idle_since)
    if not settings or report.is_running or report.keep:
        return watch
    # Work on the CPU restarts the clock. Its results may be only in memory, so the user gets all of
    # `stop_after` to come back to them.
    unused_since = max(at for at in (watch.idle_since, watch.ran_at, watch.kept_at) if at is not None)
    if now < unused_since + settings.stop_after - settings.warning_seconds:
        return watch
    if not may_stop():
        return replace(watch, is_spared=True)
    # However long the server has been idle, the user gets the whole warning.
    return replace(watch, stop_at=before.stop_at or now + settings.warning_seconds)


def is_needed(grant: Mapping[str, Any], pod: Demand, snapshot: Snapshot, config: GpuConfig) -> bool:
    """Whether the server's kind of GPU is known to be all in use, or someone is waiting for it."""
    facts = {key: grant.get(key) for key in ("model", "mode", "mig_profile")}
    places = [
        (node, supply.gpu.resource)
        for node in snapshot.gpu_nodes
        if not node.trouble and pod.may_run_on(node)
        for supply in node.supplies_of(grant["resource"])
        if all(value in (None, getattr(supply.gpu, key)) for key, value in facts.items())
    ]
    if any((node.name, resource) in snapshot.awaited for node, resource in places):
        return True
    # Free GPUs in a reservation do not count, because other users cannot have them.
    places = [
        (node, r) for node, r in places if not config.reservations_on(node.labels, node.taints)
    ] or places
    is_known = bool(places) and snapshot.coverage != "none"
    return is_known and not any(snapshot.room(node, resource, pod) for node, resource in places)
