"""What follows from the claims: the room that they take, and the GPUs that count against limits."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpu_spawner.admission.limits import Allowance
from gpu_spawner.claims.claim import Claim, ServerKey
from gpu_spawner.cluster.room import Place, places_on
from gpu_spawner.cluster.snapshot import Promise, Snapshot

Claims = Mapping[str, Claim]
"""By id."""


def with_promises(snapshot: Snapshot, claims: Claims) -> Snapshot:
    """Adds the claims that have been granted, and whose pods the snapshot does not count yet."""
    promises = [
        replace(promise, node=claim.node) if (claim := claims.get(promise.claim_id or "")) else promise
        for promise in snapshot.promises
    ]
    promises += (
        Promise(claim.demand, claim.node, claim.state == "running")
        for claim in claims.values()
        if claim.id not in snapshot.counted and claim.demand and claim.state != "stopping"
    )
    return replace(snapshot, promises=promises)


def for_newcomer(snapshot: Snapshot, claims: Claims) -> Snapshot:
    """The cluster as it is for a request that would come after every claim."""
    line = [claim.standing for claim in claims.values() if claim.standing and not claim.quota]
    return replace(
        with_promises(snapshot, claims),
        line=Counter(standing.want for standing in line),
        kept=[place for standing in line for place in standing.keeps],
    )


def running_places(snapshot: Snapshot, claims: Sequence[Claim]) -> dict[ServerKey, Place]:
    """The room that each server's pod takes, which a change of its GPUs may use again."""
    nodes = snapshot.fleet.by_name
    without_gpus = {
        claim.key: Place(node, "", claim.beside.demand, is_shared=False)
        for claim in claims
        if claim.beside and (node := nodes.get(claim.beside.node))
        if not any(places_on(node, claim.beside.demand))
    }
    return without_gpus | {
        claim.key: place
        for claim in claims
        if claim.state == "running" or (claim.state == "stopping" and claim.id in snapshot.counted)
        if claim.demand and (node := nodes.get(claim.node or ""))
        for place in places_on(node, claim.demand)
    }


def lingering(claims: Iterable[Claim]) -> int:
    """How many spawns may stay pending for long: those in line, and those that may wait for a node."""
    return sum(
        (claim.is_in_line and not claim.is_change)
        or (claim.is_slow and claim.state in ("starting", "pending"))
        for claim in claims
    )


_ByAccount = Mapping[str | None, int]
"""The GPUs of one server's claims, by who pays. A change of GPU may name another account."""


class _Cap(NamedTuple):
    group: str
    pays: bool
    members: Container[str]

    def gpus_of(self, user: str, server: _ByAccount) -> int:
        """A server that names no account started before its groups paid, and counts for all of them."""
        if user in self.members:
            return _size(server, self.group if self.pays else None)
        return server.get(self.group, 0) if self.pays else 0


def _size(server: _ByAccount, payer: str | None) -> int:
    """A server counts once, by its largest claim, since one replaces the other."""
    return max(server.get(None, 0), server.get(payer, 0)) if payer else max(server.values(), default=0)


class Held:
    """The GPUs that count against users' limits."""

    def __init__(self, claims: Iterable[Claim]) -> None:
        self._by_user: defaultdict[str, dict[str, _ByAccount]] = defaultdict(dict)
        self._caps: dict[str, _Cap] = {}
        self._by_group: dict[str, int] = {}
        for claim in claims:
            self.add(claim)

    def add(self, claim: Claim) -> None:
        if claim.state in ("stopping", "ended"):
            return
        servers = self._by_user[claim.user]
        before = servers.get(claim.server, {})
        after = servers[claim.server] = {
            **before,
            claim.account: max(claim.gpus, before.get(claim.account, 0)),
        }
        for group, cap in self._caps.items():
            self._by_group[group] += cap.gpus_of(claim.user, after) - cap.gpus_of(claim.user, before)

    def against(self, allowance: Allowance, user: str, apart_from: str | None) -> Allowance:
        """Returns the user's allowance with what is held, apart from the server that has this name."""
        servers, payer = self._by_user[user], allowance.payer_for("max_gpus")
        own = {} if apart_from is None else servers.get(apart_from, {})
        caps = (self._cap_of(group, allowance) for group in allowance.group_caps)
        return replace(
            allowance,
            held=sum(_size(server, payer) for name, server in servers.items() if name != apart_from),
            group_held={cap.group: self._by_group[cap.group] - cap.gpus_of(user, own) for cap in caps},
            accounts=tuple(self.against(each, user, apart_from) for each in allowance.accounts),
        )

    def _cap_of(self, group: str, allowance: Allowance) -> _Cap:
        if group not in self._caps:
            cap = self._caps[group] = _Cap(
                group, group == allowance.account, allowance.members.get(group, ())
            )
            self._by_group[group] = sum(
                cap.gpus_of(user, server)
                for user, servers in self._by_user.items()
                if cap.pays or user in cap.members
                for server in servers.values()
            )
        return self._caps[group]
