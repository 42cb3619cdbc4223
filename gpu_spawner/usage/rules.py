"""The ledger's record of one grant. Times are in seconds since 1970, UTC."""

from collections.abc import Collection
from dataclasses import dataclass

from gpu_spawner.cluster.nodes import Node
from gpu_spawner.cluster.pods import Demand
from gpu_spawner.cluster.servers import Server
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.gpus import hardware
from gpu_spawner.gpus.cards import profile_in, replicas_of, slice_of_card

HOUR = 3600
DAY = 24 * HOUR
WEEK = 7 * DAY
UNKNOWN_MODEL = "unknown"
_FIRST_MONDAY = 4 * DAY  # 1970 began on a Thursday.


@dataclass(frozen=True, slots=True)
class Holding:
    model: str
    mode: str
    mig_profile: str | None
    count: int
    cards: float
    """The number of cards, with each share or slice counted as its fraction of a card."""


@dataclass(frozen=True, slots=True)
class Record:
    claim_id: str
    user: str
    server: str
    groups: tuple[str, ...]
    holding: Holding
    started_at: float
    ended_at: float
    """For an open record, when its pod was last seen. After a crash, the record can simply end there."""
    is_open: bool = False
    known_seconds: float = 0
    busy_seconds: float = 0
    idle_stop_at: float | None = None
    idle_dry_run_at: float | None = None
    user_id: str | None = None
    """The same id as `Server.user_id`. Records from the first release have none."""
    account: str | None = None
    price: float | None = None
    """What a whole card cost for an hour when the server started."""

    def hours(self, since: float, until: float) -> float:
        """Returns the GPU-hours within the period. An open record counts up to `until`."""
        end = until if self.is_open else min(self.ended_at, until)
        return self.holding.cards * max(0, end - max(self.started_at, since)) / HOUR

    def is_recent(self, week: float, month: float) -> bool:
        """Whether it counts against the hours of that week, or against a budget of that month."""
        return self.ended_at > week or (self.ended_at > month and None not in (self.account, self.price))


def week_start(now: float) -> float:
    """Returns the start of the week, which is Monday at 00:00 UTC."""
    return (now - _FIRST_MONDAY) // WEEK * WEEK + _FIRST_MONDAY


def price_of(model: str, all_models: Collection[str], config: GpuConfig) -> float | None:
    """The price of a whole card for an hour. It comes from the last entry of `models` that has one."""
    prices = (config.models[key].price_per_hour for key in config.model_keys(model, {model, *all_models}))
    return next((price for price in reversed(list(prices)) if price is not None), None)


def holding_of(server: Server, node: Node | None, site_resources: Collection[str]) -> Holding:
    """Works out which GPUs a server holds.

    The node is preferred to the grant, because a profile's grant may name no model, and no grant says into
    how many shares a card is divided.
    """
    demand = server.demand or Demand()
    parts = [
        _part(server, demand, resource, node)
        for resource, units in demand.requests.items()
        if units and hardware.is_gpu_resource(resource, site_resources)
    ]
    if cards := server.unmanaged_cards:
        models = {supply.gpu.model for supply in node.supplies} if node else set()
        model = models.pop() if len(models) == 1 else UNKNOWN_MODEL
        parts.append(Holding(model, "shared" if cards % 1 else "exclusive", None, server.gpus, cards))
    largest = max(parts, key=lambda part: part.cards)
    cards = sum(part.cards for part in parts)
    return Holding(largest.model, largest.mode, largest.mig_profile, server.gpus, cards)


def _part(server: Server, demand: Demand, resource: str, node: Node | None) -> Holding:
    if node and len(supplies := node.supplies_of(resource)) == 1:
        gpu = supplies[0].gpu
        model, profile, is_shared = gpu.model, gpu.mig_profile, bool(gpu.sharing)
        replicas = supplies[0].replicas or replicas_of(resource, node.labels, node.allocatable)
    else:
        grant = server.grant if server.grant and server.grant.get("resource") == resource else {}
        model = grant.get("model") or UNKNOWN_MODEL
        profile = grant.get("mig_profile") or profile_in(resource)
        is_shared = bool(grant.get("shared")) or resource.endswith(".shared")
        replicas = replicas_of(resource, _selected_labels(demand), {})
    units = demand.requests[resource]
    mode = "mig" if profile else "shared" if is_shared else "exclusive"
    cards = units * slice_of_card(model, profile) / (replicas if is_shared else 1)
    return Holding(model, mode, profile, units, cards)


def _selected_labels(demand: Demand) -> dict[str, str]:
    """Returns the labels that any node of this pod must have."""
    in_all_terms = set.intersection(*(set(term.labels) for term in demand.terms)) if demand.terms else set()
    return {
        each.key: each.values[0]
        for each in (*demand.selector, *in_all_terms)
        if each.operator == "In" and len(each.values) == 1
    }
