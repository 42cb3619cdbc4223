"""Users' limits, by the groups that they are in now and the hours and money that they have used."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from jupyterhub import orm

from gpu_spawner.admission.limits import Allowance, allowance_of
from gpu_spawner.claims.claim import Claim
from gpu_spawner.cluster.lease import End
from gpu_spawner.cluster.users import Roster
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.usage.ledger import Ledger
from gpu_spawner.usage.meters import Meters, end_of_use


class Users:
    """Finds users by name. The hub's session keeps the groups of a user that it has loaded up to date."""

    def __init__(self, db: Any, roster: Roster) -> None:
        self._db = db
        self._found: dict[str, Any] = {}
        roster.listeners.append(self._found.clear)

    def note(self, user: Any) -> None:
        """Saves a query, and is the only way to know the user of a spawner that has no hub."""
        self._found[user.name] = user

    def find(self, name: str) -> Any:
        if name not in self._found and self._db:
            self._found[name] = orm.User.find(self._db, name)
        return self._found.get(name)


class Allowances:
    """It reads each group, and the hours and costs, only once. So make a new one for each decision."""

    def __init__(self, config: GpuConfig, ledger: Ledger, find_user: Callable[[str], Any]) -> None:
        self._config, self._ledger, self._find_user = config, ledger, find_user
        self._members: dict[str, frozenset[str]] = {}
        self._alike: dict[tuple[str, ...], Allowance] = {}

    def __call__(self, name: str) -> Allowance:
        groups = self._groups_of(name)
        allowance = self._by_rules(name, groups)
        choices = tuple(self._with_use(each, name, groups) for each in allowance.choices(None))
        return replace(choices[0], accounts=choices) if allowance.accounts else choices[0]

    def ends(self, claims: Iterable[Claim], now: float) -> dict[str, End]:
        """When hours or a budget run out for each running claim, by id. It is never earlier than `now`.

        None is known while the ledger is unread, since only that has the prices that servers started with.
        """
        leases = [
            (claim, lease)
            for claim in claims
            if claim.state == "running" and (lease := claim.lease)
            if lease.gpu_hours_per_week is not None or lease.budget_per_month is not None
        ]
        if not (leases and self._ledger.has_read):
            return {}
        meters, ends = self._ledger.meters(now), {}
        for claim, lease in leases:
            allowance = self._by_rules(claim.user, self._groups_of(claim.user))
            if end := end_of_use(claim, lease, allowance, self._config, meters):
                ends[claim.id] = end
        return ends

    def _groups_of(self, name: str) -> dict[str, Any]:
        user = self._find_user(name)
        return {group.name: group for group in user.groups} if user else {}

    def _by_rules(self, name: str, groups: Mapping[str, Any]) -> Allowance:
        """Users whom no rule names have the same limits if they have the same groups."""
        key = (name if name.casefold() in self._named else "", *groups)
        if key not in self._alike:
            self._alike[key] = allowance_of(name, groups, self._config)
        return self._alike[key]

    @cached_property
    def _named(self) -> set[str]:
        return {name.casefold() for rule in self._config.limits for name in rule.users or ()}

    def _with_use(self, allowance: Allowance, name: str, groups: Mapping[str, Any]) -> Allowance:
        use: dict[str, Any] = {}
        for group in allowance.group_caps.keys() - self._members.keys():
            self._members[group] = frozenset(member.name for member in groups[group].users)
        if allowance.group_caps:
            use["members"] = {group: self._members[group] for group in allowance.group_caps}
        if allowance.needs_ledger:
            use["knows_all_hours"] = self._ledger.has_read
        if allowance.gpu_hours_per_week is not None:
            use["hours_used"] = self._meters.hours(name, allowance.payer_for("gpu_hours_per_week")).used
        if allowance.account and allowance.budget_per_month is not None:
            use["spent"] = self._meters.cost(allowance.account).used
        return replace(allowance, **use) if use else allowance

    @cached_property
    def _meters(self) -> Meters:
        return self._ledger.meters(time.time())
