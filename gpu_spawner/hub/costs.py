"""What GPUs would cost, and how long a user's hours and their account's budget would last with them."""

from collections.abc import Mapping
from typing import NamedTuple

from gpu_spawner.admission.limits import Allowance, money
from gpu_spawner.admission.sizing import part_of_card
from gpu_spawner.cluster.snapshot import Snapshot
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.gpus.discovery import Gpu
from gpu_spawner.usage.meters import Meter
from gpu_spawner.usage.period import next_month, next_week
from gpu_spawner.usage.rules import price_of


class Lasting(NamedTuple):
    seconds: float
    reason: str
    """As in an `End`."""


def cost(gpu: Gpu, count: int, snapshot: Snapshot, config: GpuConfig) -> str:
    """Such as `1.50 an hour`, or empty if there is no price."""
    price = price_of(gpu.model, snapshot.models, config)
    if price is None or not (parts := _parts_of_card(snapshot).get(gpu)):
        return ""
    least, most = (money(count * price * pick(parts)) for pick in (min, max))
    return f"{least if least == most else f'{least} to {most}'} an hour"


def lasting(
    gpu: Gpu, count: int, allowance: Allowance, snapshot: Snapshot, config: GpuConfig, now: float
) -> Lasting | None:
    """It is the most, because other servers draw on them too. It is None if they are renewed first."""
    if not (allowance.needs_ledger and (parts := _parts_of_card(snapshot).get(gpu))):
        return None
    cards, price = count * min(parts), price_of(gpu.model, snapshot.models, config) or 0
    limits = (
        ("hours", Meter(allowance.hours_used, cards), allowance.gpu_hours_per_week, next_week),
        ("budget", Meter(allowance.spent, cards * price), allowance.budget_per_month, next_month),
    )
    found = (
        Lasting(at - now, reason)
        for reason, meter, limit, renewal in limits
        if limit is not None and (at := meter.runs_out(limit, now, renewal)) and at < renewal(now)
    )
    return min(found, default=None)


def _parts_of_card(snapshot: Snapshot) -> Mapping[Gpu, set[float]]:
    """Nodes may divide their cards into different numbers of shares."""

    def work_out() -> dict[Gpu, set[float]]:
        parts: dict[Gpu, set[float]] = {}
        for node in snapshot.gpu_nodes:
            for supply in node.supplies:
                part, is_known = part_of_card(node, supply)
                # The ledger counts a share of unknown size as a whole card, or a whole slice.
                parts.setdefault(supply.gpu, set()).add(part * (1 if is_known else supply.units))
        return parts

    return snapshot.fleet.cached(("parts of a card", snapshot.startable_nodes), work_out)
