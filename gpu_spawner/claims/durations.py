"""How long a server may hold its GPUs, and when it ends."""

from math import inf

from gpu_spawner.admission.limits import Allowance
from gpu_spawner.admission.verdicts import Refusal
from gpu_spawner.admission.wording import exact_duration
from gpu_spawner.claims.claim import Claim
from gpu_spawner.cluster.lease import End, Lease

NO_END = End(inf, "")
"""As a claim's `end`, it lifts the one in its lease."""
_LONGEST_TURNOVER = 120
_TURNOVER = 1 / 20


def duration_of(asked: float | None, allowance: Allowance) -> float | Refusal:
    """In seconds, and infinite if there is no end."""
    most = allowance.max_duration or inf
    if asked is None:
        return min(allowance.default_duration or inf, most)
    if asked > most:
        cause = f"You asked for {exact_duration(asked)}, but your limit is {exact_duration(most)} at a time."
        return Refusal(
            "limit", allowance.naming_group(cause, "max_duration"), "Ask for less, and extend it later."
        )
    return asked


def with_turnover(seconds: float) -> float:
    """A server takes its GPUs for a little longer than it runs, because it has to start and to stop."""
    return seconds + min(_LONGEST_TURNOVER, seconds * _TURNOVER)


def without_turnover(seconds: float) -> float:
    """The longest duration that fits into this time."""
    return max(seconds - _LONGEST_TURNOVER, seconds / (1 + _TURNOVER))


def round_down(seconds: float) -> int:
    """To a time that people would say."""
    unit = 900 if seconds >= 7200 else 60 if seconds >= 120 else 1
    return max(0, int(seconds // unit * unit))


def lease_under(allowance: Allowance, seconds: float) -> Lease:
    return Lease(
        seconds if seconds < inf else None,
        account=allowance.account,
        gpu_hours_per_week=allowance.gpu_hours_per_week,
        budget_per_month=allowance.budget_per_month,
    )


def end_of(claim: Claim, now: float) -> End | None:
    """The end that others can count on. Until the server is ready, it is as if that were now."""
    if claim.end or not (lease := claim.lease):
        return None if claim.end == NO_END else claim.end
    own = End(now + lease.seconds, "time_limit") if lease.seconds else None
    return min(filter(None, (own, lease.latest_end)), default=None)
