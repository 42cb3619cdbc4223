"""When a server's GPUs count as idle, and when that ends the server.

Only a report moves a watch on, so a server that says nothing is never stopped.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from gpu_spawner.core.fields import Duration, Name, OneOrMany, Section

Use = Literal["busy", "open", "idle", "unknown"]
"""`open`: a process has a shared GPU open, with no sign of work. That is neither activity nor idleness."""

_USUAL_WARNING_SECONDS = 600
_SLOWEST_REPORTS, _FASTEST_REPORTS = 30, 0.5


class IdleSettings(Section):
    stop_after: Duration = Field(description="Stop a server whose GPUs have done nothing for this long.")
    warn_before: Duration | None = Field(
        None, description="How long JupyterLab counts down. Left out: `10m`, or half of a short `stop_after`."
    )
    exempt_groups: Annotated[list[Name], OneOrMany] = Field(
        [], description="Their servers are never stopped."
    )
    only_when_needed: bool = Field(False, description="Only while that kind of GPU is full or waited for.")
    dry_run: bool = Field(False, description="Only record what would be stopped, and warn nobody.")

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if (self.warn_before or 0) > self.stop_after:
            raise ValueError("warn_before is longer than stop_after")
        return self

    @property
    def warning_seconds(self) -> float:
        return self.warn_before or min(_USUAL_WARNING_SECONDS, self.stop_after / 2)


class Report(BaseModel):
    """What a server has seen since its last one. Images and hubs differ in age, so keys may only be added."""

    model_config = ConfigDict(strict=True, frozen=True)

    use: Use
    utilization: Annotated[float, Field(ge=0, le=1)] | None = None
    """The mean, where it is this server's own."""
    is_running: bool = True
    """Whether a kernel or a terminal's command ran."""
    keep: bool = False


@dataclass(frozen=True, slots=True)
class Watch:
    reported_at: float
    use: Use = "unknown"
    utilization: float | None = None
    idle_since: float | None = None
    kept_at: float = float("-inf")
    stop_at: float | None = None
    """Set from the warning on."""

    def is_fresh(self, now: float, settings: IdleSettings | None) -> bool:
        return now - self.reported_at <= 3 * report_seconds(settings) + 2

    def idle_seconds(self, now: float) -> float | None:
        return None if self.idle_since is None else now - self.idle_since


def report_seconds(settings: IdleSettings | None) -> float:
    wanted = min(settings.stop_after / 10, settings.warning_seconds / 4) if settings else _SLOWEST_REPORTS
    return max(_FASTEST_REPORTS, min(wanted, _SLOWEST_REPORTS))


def advance(
    before: Watch | None,
    report: Report,
    now: float,
    settings: IdleSettings | None,
    may_stop: Callable[[], bool],
) -> Watch:
    if before is None or not before.is_fresh(now, settings):
        before = Watch(now)
    # Results of a long run on the CPU are in memory, and their owner gets all of `stop_after` to come back.
    is_kept = report.keep or report.is_running
    watch = Watch(now, report.use, report.utilization, kept_at=now if is_kept else before.kept_at)
    if report.use != "idle":
        return watch
    idle_since = now if before.idle_since is None else before.idle_since
    watch = replace(watch, idle_since=idle_since)
    if not settings or is_kept:
        return watch
    due = max(idle_since, watch.kept_at) + settings.stop_after
    if now < due - settings.warning_seconds or not may_stop():
        return watch
    # However long it has been idle, the user gets the whole warning.
    return replace(watch, stop_at=before.stop_at or now + settings.warning_seconds)
