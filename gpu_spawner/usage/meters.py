"""Adds up the week's hours and the month's costs from records in memory, and says when they run out."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gpu_spawner.admission.limits import Allowance
from gpu_spawner.claims.claim import Claim
from gpu_spawner.cluster.lease import End, Lease
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.usage.period import month_start, next_month, next_week
from gpu_spawner.usage.rules import HOUR, Record, week_start

_PERIODS_AHEAD = 3
"""The present month, and the next two. One of those has 31 days, so what lasts them lasts any month."""


class Meter(NamedTuple):
    used: float = 0
    per_hour: float = 0
    """How fast the running servers add to it."""

    def runs_out(
        self, limit: float, now: float, renewal: Callable[[float], float], not_before: float = 0
    ) -> float | None:
        """When the limit is reached at the present rate. `renewal` gives the end of a moment's period."""
        if not self.per_hour:
            return None
        start, used = now, self.used
        for _ in range(_PERIODS_AHEAD):
            at, end = max(start + (limit - used) / self.per_hour * HOUR, start, not_before), renewal(start)
            if at < end:
                # Whole seconds keep the answer the same from one call to the next.
                return math.ceil(round(at, 3)) if at > now else now
            start, used = end, 0
        return None


class Meters:
    """The state at one moment. Each sum is made when it is first asked for."""

    def __init__(self, records: Iterable[Record], now: float, earlier: "Meters | None" = None) -> None:
        """`earlier` has further records, all of which have ended."""
        self.now, self.week, self.month, self._earlier = now, week_start(now), month_start(now), earlier
        self._by_user: defaultdict[str, list[Record]] = defaultdict(list)
        self._by_account: defaultdict[str, list[Record]] = defaultdict(list)
        self._hours: dict[tuple[str, str | None], Meter] = {}
        self._costs: dict[str, Meter] = {}
        for record in records:
            self._by_user[record.user].append(record)
            if record.account:
                self._by_account[record.account].append(record)

    def hours(self, user: str, payer: str | None = None) -> Meter:
        """The user's GPU-hours this week. With `payer`, those that other accounts pay for are left out."""
        if (user, payer) not in self._hours:
            records = (each for each in self._by_user[user] if not payer or each.account in (None, payer))
            earlier = self._earlier.hours(user, payer).used if self._earlier else 0
            self._hours[user, payer] = self._sum(((each, 1) for each in records), self.week, earlier)
        return self._hours[user, payer]

    def cost(self, account: str) -> Meter:
        """What the account's servers have cost this month."""
        if account not in self._costs:
            priced = ((each, each.price) for each in self._by_account[account] if each.price)
            earlier = self._earlier.cost(account).used if self._earlier else 0
            self._costs[account] = self._sum(priced, self.month, earlier)
        return self._costs[account]

    def is_charged(self, claim: Claim) -> bool:
        return any(each.claim_id == claim.id and each.price for each in self._by_user[claim.user])

    def _sum(self, weighted: Iterable[tuple[Record, float]], since: float, used: float) -> Meter:
        per_hour = 0.0
        for record, weight in weighted:
            used += weight * record.hours(since, self.now)
            per_hour += weight * record.holding.cards * record.is_open
        return Meter(used, per_hour)


def end_of_use(
    claim: Claim, lease: Lease, allowance: Allowance, config: GpuConfig, meters: Meters
) -> End | None:
    """When the week's hours or the month's budget end a running server.

    A new or lower limit applies to new starts only. So a limit holds if both the lease and the present
    configuration have one, and then the larger counts.
    """
    ends: dict[str, float | None] = {}
    now, not_before = meters.now, lease.booked_until or 0
    allowance = next(iter(allowance.choices(lease.account)), allowance)
    payer = allowance.payer_for("gpu_hours_per_week")
    is_anothers = payer and lease.account not in (None, payer)  # The user has left the server's account.
    if lease.gpu_hours_per_week is not None and allowance.gpu_hours_per_week is not None and not is_anothers:
        weekly = max(lease.gpu_hours_per_week, allowance.gpu_hours_per_week)
        ends["hours"] = meters.hours(claim.user, payer).runs_out(weekly, now, next_week, not_before)
    if lease.account and lease.budget_per_month is not None and meters.is_charged(claim):
        account = config.accounts.get(lease.account)
        if account and account.budget_per_month is not None:
            budget = max(lease.budget_per_month, account.budget_per_month)
            ends["budget"] = meters.cost(lease.account).runs_out(budget, now, next_month, not_before)
    return min((End(at, reason) for reason, at in ends.items() if at is not None), default=None)
