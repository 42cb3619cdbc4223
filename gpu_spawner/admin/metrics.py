"""Adds `gpu_spawner_*` to the hub's /hub/metrics. An unknown value is left out, never reported as zero."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from typing import get_args

from prometheus_client import REGISTRY, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpu_spawner.admin.overview import Kind, Overview, State, is_waiter
from gpu_spawner.admission.verdicts import Reason
from gpu_spawner.claims.claim import Transition
from gpu_spawner.claims.controller import Controller
from gpu_spawner.config.changes import ConfigStatus
from gpu_spawner.idle.reports import Reports
from gpu_spawner.usage.ledger import Ledger

_refusals = Counter("gpu_spawner_refusals", "Requests for GPUs that ended without a server.", ["reason"])
_reclaims = Counter("gpu_spawner_reclaims", "Servers stopped because their GPUs were idle.")
_dry_runs = Counter("gpu_spawner_dry_run_reclaims", "Times that a dry run would have stopped a server.")
_waits = Histogram(
    "gpu_spawner_wait_seconds",
    "Time spent in line, however the wait ended.",
    buckets=(5, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400),
)
# Each series starts at 0, because Prometheus's `increase` misses the first count of a new series.
for _reason in get_args(Reason):
    _refusals.labels(_reason)

_STATES: dict[State, str] = {
    "free": "GPUs on running nodes that can be had now.",
    "busy": "GPUs of servers that report work on them.",
    "idle": "GPUs of servers that report no work on them.",
    "unknown_use": "GPUs of servers that do not report, or cannot tell.",
    "foreign": "GPUs held by pods that are not this hub's servers.",
    "promised": "GPUs kept for servers that start or wait in line.",
    "hidden": "GPUs that nobody holds, on nodes that are not offered.",
}


def count_refusal(reason: Reason) -> None:
    _refusals.labels(reason).inc()


def _count_reclaim(dry_run: bool) -> None:
    (_dry_runs if dry_run else _reclaims).inc()


def _time_wait(transition: Transition) -> None:
    before, after = transition
    if before and is_waiter(before) and not is_waiter(after):
        _waits.observe(time.time() - before.joined_at)


def start_metrics(
    controller: Controller,
    ledger: Ledger,
    reports: Reports,
    look: Callable[[], Overview],
    config_status: Callable[[], ConfigStatus],
    log: logging.Logger,
) -> None:
    controller.listeners.append(_time_wait)
    reports.on_stop.append(_count_reclaim)
    _gauges.log = log
    _gauges.sources = [
        lambda: _health(controller, ledger),
        lambda: _config(config_status()),
        lambda: _line(controller),
        lambda: _gpus(controller, look()),
    ]


class _Gauges(Collector):
    """Computes the gauges at each scrape, so that a kind of GPU that is removed leaves no stale series."""

    def __init__(self) -> None:
        self.sources: list[Callable[[], Iterable[Metric]]] = []
        self.log = logging.getLogger(__name__)
        self._has_failed = False

    def collect(self) -> Iterator[Metric]:
        for source in self.sources:
            try:
                metrics = list(source())
            # An error here would otherwise fail the whole scrape, including the hub's own metrics.
            except Exception:
                if not self._has_failed:
                    self.log.exception("gpu-spawner leaves out some of its metrics. This is logged once.")
                self._has_failed = True
            else:
                yield from metrics


_gauges = _Gauges()
REGISTRY.register(_gauges)


def _gauge(name: str, about: str, value: float) -> Metric:
    return GaugeMetricFamily(f"gpu_spawner_{name}", about, value)


def _labelled(
    name: str, about: str, labels: Iterable[str], values: Iterable[tuple[Iterable[str], float | None]]
) -> Metric:
    family = GaugeMetricFamily(f"gpu_spawner_{name}", about, labels=list(labels))
    for key, value in values:
        if value is not None:
            family.add_metric(list(key), value)
    return family


def _health(controller: Controller, ledger: Ledger) -> Iterator[Metric]:
    watches = controller.cluster.watches.items()
    ages = [([name], watch.age) for name, watch in watches]
    yield _labelled("snapshot_age_seconds", "Since the API server last answered this watch.", ["watch"], ages)
    live = [([name], watch.is_live) for name, watch in watches]
    yield _labelled("watch_up", "1 while this watch is current.", ["watch"], live)
    # Before the first attempt to use the ledger, its state is unknown.
    if ledger.has_read or not ledger.is_writing:
        yield _gauge("ledger_writing", "0 from a write that fails until one succeeds.", ledger.is_writing)
    yield _gauge("ledger_unwritten_records", "Ended grants that are not in the ledger yet.", ledger.unwritten)


def _config(status: ConfigStatus) -> Iterator[Metric]:
    yield _gauge("config_valid", "0 while gpu_config has an error, and is not in force.", not status.error)
    about = "1 while a changed key keeps its old value until the hub restarts."
    yield _gauge("config_needs_restart", about, bool(status.awaits_restart))
    yield _gauge(
        "config_loaded_timestamp_seconds", "When the gpu_config in force was read.", status.loaded_at
    )


def _line(controller: Controller) -> Iterator[Metric]:
    now, line = time.time(), list(filter(is_waiter, controller.line()))
    waits = [now - claim.joined_at for claim in line]
    blocked = [now - claim.joined_at for claim in line if not claim.is_change]
    yield _gauge("waiting_servers", "Servers in line.", len(waits))
    yield _gauge("longest_wait_seconds", "Of those now in line; 0 with nobody.", max(waits, default=0))
    about = "Those of the servers in line that run meanwhile."
    yield _gauge("background_waiting_servers", about, len(line) - len(blocked))
    about = "Those of the servers in line whose turn has come, and whose GPUs are held."
    yield _gauge("held_servers", about, sum(claim.state == "held" for claim in line))
    about = "Of those now in line that cannot start until their turn; 0 with nobody."
    yield _gauge("longest_blocked_wait_seconds", about, max(blocked, default=0))


def _gpus(controller: Controller, overview: Overview) -> Iterator[Metric]:
    stocks, labels = overview.stocks, Kind._fields
    for state, about in _STATES.items():
        yield _labelled(f"{state}_gpus", about, labels, ((s.kind, s.counts[state]) for s in stocks))
    if overview.holders is not None:
        pending = sum(not holder.server.node for holder in overview.holders)
        yield _gauge("pending_servers", "GPU pods that wait for a machine or a scheduler.", pending)
    if controller.cluster.watches["nodes"].is_live:
        about = "Cards, shares or slices on the nodes that are there, hidden ones included."
        yield _labelled("capacity_gpus", about, labels, ((s.kind, s.total) for s in stocks))
        hidden = sum(map(len, (overview.hidden or {}).values()))
        yield _gauge("hidden_nodes", "GPU nodes that are not offered.", hidden)
