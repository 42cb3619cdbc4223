"""Which borrowers have to give their GPUs back, so that an owner of a lending reservation can start."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from gpu_spawner.admission.limits import Allowance
from gpu_spawner.claims.claim import Claim
from gpu_spawner.claims.counts import Claims
from gpu_spawner.claims.plan import SOON_SECONDS
from gpu_spawner.cluster.room import Place, Places, places_on
from gpu_spawner.cluster.snapshot import Snapshot
from gpu_spawner.config.schema import GpuConfig

_Holder = tuple[Claim, Place]


class Recall(NamedTuple):
    place: Place
    """Where the owner's pod will fit."""
    leaving: Sequence[_Holder]
    at: float
    """When the last of them is stopped."""


def with_loans(allowance: Allowance, config: GpuConfig) -> Allowance | None:
    """The allowance of a user who agrees to borrow. It is None if there is nothing for them to borrow."""
    lent = frozenset(each.name for each in config.reservations if each.lend) - allowance.reservations
    return replace(allowance, reservations=allowance.reservations | lent) if lent else None


def is_lender(allowance: Allowance, config: GpuConfig) -> bool:
    """`lend` does not matter: owners can still take back what was borrowed before it was turned off."""
    return any(each.name in allowance.reservations for each in config.reservations)


class Recalls:
    """They are worked out anew in each step, so a borrower is spared once no owner needs its GPUs."""

    def __init__(self, claims: Claims, snapshot: Snapshot, config: GpuConfig, now: float) -> None:
        self._claims, self._snapshot, self._config, self._now = claims, snapshot, config, now
        self.times: dict[str, float] = {}
        """By claim id, when each borrower that is needed so far will be stopped."""

    def options(self, places: Places, allowance: Allowance) -> list[Recall]:
        """The ways to make room, best first: those that warn the fewest more borrowers, and the newest."""
        found = [
            recall
            for node, holders in self._by_node.items()
            for place in places.on(node)
            if self._is_owned(place, allowance) and (recall := self._make_room(place, holders))
        ]
        return sorted(found, key=self._cost)

    def take(self, recall: Recall) -> None:
        self.times |= {c.id: self.time_of(c) for c, _ in recall.leaving if c.state != "stopping"}

    def time_of(self, claim: Claim) -> float:
        """A borrower that has been warned keeps its time, even if another owner now gets its GPUs."""
        if claim.state == "stopping":
            return self._now
        return claim.recalled_at or self._now + self._config.warn_before

    def _is_owned(self, place: Place, allowance: Allowance) -> bool:
        reservations = self._config.reservations_on(place.node.labels, place.node.taints)
        return bool(reservations) and all(each.name in allowance.reservations for each in reservations)

    @cached_property
    def _by_node(self) -> dict[str, list[_Holder]]:
        """On each node that has a borrower: those, and the servers that are stopping anyway."""
        nodes, found = self._snapshot.fleet.by_name, dict[str, list[_Holder]]()
        borrowed = {c.node for c in self._claims.values() if c.lease and c.lease.borrowed_at}
        for claim in self._claims.values() if borrowed else ():
            if claim.node in borrowed and claim.demand and (node := nodes.get(claim.node or "")):
                owners = {
                    g for each in self._config.reservations_on(node.labels, node.taints) for g in each.groups
                }
                is_borrower = claim.lease and claim.lease.borrowed_at and owners.isdisjoint(claim.groups)
                is_counted = claim.id in self._snapshot.counted
                if is_counted if claim.state == "stopping" else is_borrower:
                    found.setdefault(node.name, []).extend((claim, p) for p in places_on(node, claim.demand))
        return found

    def _make_room(self, place: Place, holders: Sequence[_Holder]) -> Recall | None:
        room, demand = self._snapshot.left, place.demand
        lack = {
            key: n - room.on(place.node, key, demand.priority_class) for key, n in demand.requests.items()
        }

        def is_enough(leaving: Sequence[_Holder]) -> bool:
            return all(
                sum(its.demand.requests.get(key, 0) for _, its in leaving) >= n for key, n in lack.items()
            )

        if is_enough(()) or not is_enough(holders):
            return None
        leaving = sorted(holders, key=lambda holder: self._claim_to_stay(holder[0]))
        for holder in reversed(leaving[:]):
            if is_enough(others := [each for each in leaving if each is not holder]):
                leaving = others
        at = max(self.time_of(claim) for claim, _ in leaving)
        return Recall(place, leaving, at if at > self._now else self._now + SOON_SECONDS)

    def _claim_to_stay(self, claim: Claim) -> tuple[bool, bool, float]:
        """Those that are leaving already go first, then those that have been warned, and then the newest."""
        is_leaving = claim.state == "stopping" or claim.id in self.times
        return not is_leaving, claim.recalled_at is None, -((claim.lease and claim.lease.borrowed_at) or 0)

    def _cost(self, recall: Recall) -> tuple[int, int, float]:
        ranks = list(self._ranks(recall))
        return sum(rank[1] for rank in ranks), len(ranks), max((rank[2] for rank in ranks), default=0)

    def _ranks(self, recall: Recall) -> Iterator[tuple[bool, bool, float]]:
        return (rank for claim, _ in recall.leaving if (rank := self._claim_to_stay(claim))[0])
